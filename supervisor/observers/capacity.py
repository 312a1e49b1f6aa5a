"""What is served and what is held, for the worker that decides when a static pod can start."""

from collections.abc import Callable, Iterator

from devwarden.proto.facts import Capacity, Held, Served
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.reports import Reports


class CapacitySource:
    """Makes the fact again only when something in it may have changed."""

    def __init__(
        self,
        inventory: Inventory,
        allocations: Allocations,
        reports: Reports,
        is_watched: Callable[[str], bool],
    ) -> None:
        self._inventory = inventory
        self._allocations = allocations
        self._is_watched = is_watched
        self._reports = reports
        self._complete = False
        self._last: tuple[object, Capacity] | None = None

    def facts(self, topics: set[str]) -> Iterator[Capacity]:
        if Capacity.topic_of() not in topics:
            return
        self._complete |= self._reports.settled
        # A static pod can have no claim.
        records = (r for r in self._inventory.resources.values() if r.resource.api != "dra")
        snapshots = {record.resource.name: record.snapshot for record in records}
        watched = set(filter(self._is_watched, snapshots))
        inputs = self._complete, self._allocations.version, watched, snapshots
        if not self._last or self._last[0] != inputs:
            served = {}
            for name, snapshot in snapshots.items():
                entries = snapshot.entries if snapshot.resource.ids_name_devices else ()
                keys = {entry.device.id: entry.device.key for entry in entries}
                names = {entry.device.key: entry.device.name for entry in entries}
                served[name] = Served(name in watched, keys, names, snapshot.resource.role)
            held = tuple(
                Held(a.pod, a.pod_uid, a.container, a.resource, a.ids)
                for a in self._allocations.grants().values()
            )
            self._last = inputs, Capacity(self._complete, served, held)
        yield self._last[1]
