"""This module steers a static pod back to its former devices, and other pods away from them."""

from collections import Counter
from collections.abc import Sequence

from devwarden.proto.facts import DevicePreference, DevicePreferences
from devwarden.supervisor.inventory.snapshot import Snapshot


class Steering:
    """This class keeps the requests of the static pod in admission, until each is granted."""

    def __init__(self) -> None:
        self._fact = DevicePreferences(0, (), {})
        self._open: list[DevicePreference] = []

    def update(self, fact: DevicePreferences | None) -> None:
        fact = fact or DevicePreferences(0, (), {})
        if fact.serial != self._fact.serial:
            self._open = list(fact.preferences)
        self._fact = fact

    def apply(
        self, snapshot: Snapshot, available: Sequence[str], must: Sequence[str], size: int
    ) -> tuple[Sequence[str], Sequence[str]]:
        """Return the IDs that the policy may choose from, and those that it must include."""
        resource = snapshot.resource.name
        request = self._next(resource, size)
        # These count, by device key, the IDs to take and the IDs to leave for other requests.
        take = Counter(request.keys if request else {})
        leave = Counter(self._fact.kept.get(resource))
        for later in self._open:
            if later.resource == resource and later is not request:
                leave.update(later.keys)
        if not (take or leave):
            return available, must
        take.subtract(entry.device.key for entry in map(snapshot.find, must) if entry)
        chosen, left = dict.fromkeys(must), set()
        for device_id in available:
            entry = snapshot.find(device_id)
            if not entry or entry.reason or device_id in chosen:
                continue
            if take[key := entry.device.key] > 0 and len(chosen) < size:
                take[key] -= 1
                chosen[device_id] = None
            elif leave[key] > 0:
                leave[key] -= 1
                left.add(device_id)
        rest = [device_id for device_id in available if device_id not in left]
        return rest if len({*rest, *chosen}) >= size else available, list(chosen)

    def granted(self, resource: str, size: int) -> None:
        if request := self._next(resource, size):
            self._open.remove(request)

    def _next(self, resource: str, size: int) -> DevicePreference | None:
        """The kubelet's calls name no container, but come in the order of the manifest."""
        return next((r for r in self._open if (r.resource, r.count) == (resource, size)), None)
