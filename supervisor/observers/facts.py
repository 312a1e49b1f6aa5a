"""The facts that every run gives its workers: the drains, and how each resource is listed."""

from collections.abc import Iterator

from devwarden.proto.devices import ResourceId
from devwarden.proto.facts import Drained, Fact, Listed, Listing
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.snapshot import Snapshot


class InventoryFacts:
    """Makes a resource's listing again only when its snapshot has changed."""

    def __init__(self, inventory: Inventory, drains: Drains) -> None:
        self._inventory = inventory
        self._drains = drains
        self._listings: dict[ResourceId, tuple[Snapshot, Listing]] = {}

    def facts(self, topics: set[str]) -> Iterator[Fact]:
        drains = self._drains.by_key
        yield Drained(tuple(drains), tuple(drain.time for drain in drains.values()))
        last, self._listings = self._listings, {}
        for name, snapshot in self._inventory.snapshots().items():
            if Listing.topic_of(str(name)) in topics:
                known = name in last and last[name][0] is snapshot
                self._listings[name] = last[name] if known else (snapshot, _listing(snapshot))
                yield self._listings[name][1]


def _listing(snapshot: Snapshot) -> Listing:
    devices = ((entry.device, not entry.reason) for entry in snapshot.entries)
    listed = (Listed(d.name, d.key, healthy, d.attributes) for d, healthy in devices)
    return Listing(str(snapshot.resource.id), tuple(listed))
