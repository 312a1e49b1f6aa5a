"""The facts that every run gives its workers: the drains, and how each resource is listed."""

from collections.abc import Iterator
from typing import NamedTuple

from devwarden.proto.facts import Drained, Fact, Listed, Listing
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory


class InventoryFacts(NamedTuple):
    """A source of facts."""

    inventory: Inventory
    drains: Drains

    def facts(self, topics: set[str]) -> Iterator[Fact]:
        drains = self.drains.by_key
        yield Drained(tuple(drains), tuple(drain.time for drain in drains.values()))
        for resource, snapshot in self.inventory.snapshots().items():
            if Listing.topic_of(str(resource)) in topics:
                devices = ((entry.device, not entry.reason) for entry in snapshot.entries)
                listed = (Listed(d.name, d.key, healthy, d.attributes) for d, healthy in devices)
                yield Listing(str(resource), tuple(listed))
