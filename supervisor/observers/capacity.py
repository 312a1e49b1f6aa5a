"""What is served and what is held, for the worker that decides when a static pod can start."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from devwarden.proto.facts import Capacity, Held, Served
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.reports import Reports


class CapacitySource(Struct):
    """A source of facts. `is_registered` tells whether the kubelet watches a resource."""

    inventory: Inventory
    record: Allocations
    reports: Reports
    is_registered: Callable[[str], bool]
    # Every worker has reported at some time.
    _complete: bool = False

    def facts(self, topics: set[str]) -> Iterator[Capacity]:
        if Capacity.topic_of() not in topics:
            return
        self._complete |= self.reports.settled
        # A static pod can have no claim.
        records = (r for r in self.inventory.resources.values() if r.resource.api != "dra")
        served = {each.resource.name: self._served(each.snapshot) for each in records}
        grants = self.record.grants().values()
        held = tuple(Held(a.pod, a.pod_uid, a.container, a.resource, a.ids) for a in grants)
        yield Capacity(self._complete, served, held)

    def _served(self, snapshot: Snapshot) -> Served:
        resource = snapshot.resource
        entries = snapshot.entries if resource.ids_name_devices else ()
        keys = {entry.device.id: entry.device.key for entry in entries}
        names = {entry.device.key: entry.device.name for entry in entries}
        return Served(self.is_registered(resource.name), keys, names, resource.role)
