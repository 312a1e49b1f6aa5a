"""Who has what: hardware that a pod holds is offered under no other name."""

import math
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Device
from devwarden.supervisor.inventory.snapshot import Snapshot

# Pod names, by resource and by ID or stem of numbered IDs.
Holders = Mapping[str, Mapping[str, tuple[str, ...]]]

# How long PodResources may be silent about a pod after a grant, or after the kubelet starts.
GRACE = 10.0


class Hold(Struct, frozen=True):
    """A device as it was when it was granted. This is a stored format."""

    resource: str
    key: str
    id: str
    numbered: bool
    claims: tuple[str, ...]
    pods: tuple[str, ...] = ()
    # By ID: the variables of its last grant that can go wrong later.
    variables: dict[str, dict[str, str]] = {}


class Ledger:
    """The devices that have been granted, and not yet seen released."""

    def __init__(self, holds: Iterable[Hold], now: float) -> None:
        self.holds = {(hold.resource, hold.key): hold for hold in holds}
        self._trusted_until: dict[tuple[str, str], float] = {}
        self._published: dict[tuple[str, str], Hold] = {}
        self._published_holders: Holders = {}
        self._held: dict[str, list[Hold]] = {}
        self._holders: Holders = {}
        self.distrust_silence(now)

    def distrust_silence(self, now: float) -> None:
        """A kubelet that has just started lists no pods for a while, though they run."""
        self._trusted_until = dict.fromkeys(self.holds, now + GRACE)

    def grant(self, resource: str, device: Device, now: float) -> bool:
        """True if the holds have changed."""
        place = resource, device.key
        self._trusted_until[place] = now + GRACE
        old = self.holds.get(place)
        if old and (old.id, old.claims) == (device.id, device.hardware):
            return False
        claims = tuple(dict.fromkeys((*device.hardware, *(old.claims if old else ()))))
        kept = (old.pods, old.variables) if old else ((), {})
        self.holds[place] = Hold(*place, device.id, device.units > 0, claims, *kept)
        return self.holds[place] != old

    def note_variables(self, resource: str, key: str, device_id: str, env: dict[str, str]) -> bool:
        """Record what an ID was just granted with. True if the holds have changed."""
        old = self.holds[resource, key]
        self.holds[resource, key] = replace(old, variables=old.variables | {device_id: env})
        return self.holds[resource, key] != old

    def outdated_grants(self, resource: str, device: Device) -> Iterator[str]:
        """What the device's holders were told that is no longer so."""
        if not (hold := self.holds.get((resource, device.key))):
            return
        for device_id, env in hold.variables.items():
            pods = self._holders.get(resource, {}).get(device_id, ())
            wrong = [name for name, value in env.items() if device.grant.env.get(name) != value]
            if wrong and (pods or not self._holders.get(resource)):
                holder = f"pod {', '.join(pods)}" if pods else f"the pod that holds {device_id}"
                told = ", ".join(f"{name}={env[name]}" for name in wrong)
                right = device.grant.env.get(wrong[0], "none")
                yield f"{holder} was given {told}, but {device.name} now has {right}; re-create it"

    def confirm(
        self, holders: Holders, snapshots: Iterable[Snapshot], in_use: set[str], at: float
    ) -> bool:
        """Take in what PodResources said when asked at the time `at`. True if holds changed."""
        before = dict(self.holds), self._holders
        self._holders = self._holders if holders == self._holders else holders
        for snapshot in snapshots:
            name = snapshot.resource.name
            for entry in snapshot.entries if snapshot.ids_name_devices and name in holders else ():
                if entry.device.id in holders[name] and (name, entry.device.key) not in self.holds:
                    self.grant(name, entry.device, -math.inf)
        for place, hold in list(self.holds.items()):
            trusted_until = self._trusted_until.get(place, -math.inf)
            if pods := holders.get(hold.resource, {}).get(hold.id):
                self.holds[place] = replace(hold, pods=pods)
                if pods != hold.pods and trusted_until - GRACE < at:
                    self._trusted_until.pop(place, None)
            elif at >= trusted_until and in_use.isdisjoint(hold.claims):
                del self.holds[place]
                self._trusted_until.pop(place, None)
        return (self.holds, self._holders) != before

    def take_changes(self) -> list[Hold]:
        """The holds that have begun, changed or ended since the last call."""
        last, self._published = self._published, dict(self.holds)
        if self._holders is self._published_holders and last == self.holds:
            return []
        self._published_holders = self._holders
        self._held = {}
        for hold in self.holds.values():
            for claim in hold.claims:
                self._held.setdefault(claim, []).append(hold)
        return [*last.values(), *self.holds.values()]

    def served_id(self, resource: str, device: Device) -> str:
        """A device that was renamed under a pod keeps the ID by which the kubelet knows it."""
        hold = self.holds.get((resource, device.key))
        return hold.id if hold and hold.pods and hold.numbered == (device.units > 0) else device.id

    def obstacle(self, resource: str, device: Device) -> str:
        """Why the device cannot be offered yet, or ""."""
        for claim in device.hardware:
            for hold in self._held.get(claim, ()):
                same = (hold.resource, hold.key) == (resource, device.key)
                if not same or (hold.pods and hold.id != device.id):
                    holder = f"pod {', '.join(hold.pods)}" if hold.pods else "a recent grant"
                    return f"{claim} is still held by {holder}, through {hold.resource}"
        return ""
