"""The devices that are served through DRA at one moment, by their names there."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from devwarden.proto.devices import Resource, ResourceId
from devwarden.supervisor.inventory.ids import Ids
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot

# This limit is for all resources together. Each slot of a device counts as a device.
MAX_DEVICES = 4096


class Item(NamedTuple):
    """One device, or one slot of it."""

    resource: Resource
    entry: Entry
    # It says why no claim may have the device, and is empty if one may.
    reason: str


class Catalog:
    """It never changes. Both the slices and Prepare go by it, so that they agree."""

    def __init__(self, snapshots: Mapping[ResourceId, Snapshot]) -> None:
        self.items: dict[str, Item] = {}
        # It says why each of these resources is not served.
        self.refusals: dict[ResourceId, str] = {}
        self._snapshots = snapshots
        ours = [snapshot for snapshot in snapshots.values() if snapshot.resource.api == "dra"]
        room = MAX_DEVICES
        for snapshot in sorted(ours, key=_size):
            if (size := _size(snapshot)) > room:
                self.refusals[snapshot.resource.id] = _too_many(snapshot, room)
            else:
                room -= size
        for snapshot in sorted(ours, key=lambda each: each.resource.name):
            for name, item in () if snapshot.resource.id in self.refusals else _items(snapshot):
                # While hardware passes from one resource to another, both have it.
                if name not in self.items or not item.reason:
                    self.items[name] = item

    def one_slot_only(self, resource: ResourceId) -> bool:
        return resource in self._snapshots and self._snapshots[resource].resource.one_unit_only

    def find(self, key: str, resource: ResourceId) -> tuple[Resource, Entry] | None:
        """A claim's hardware, in the resource that gave it, or wherever it has gone since."""
        others = (each for each in self._snapshots.values() if not each.resource.bundle)
        for snapshot in filter(None, (self._snapshots.get(resource), *others)):
            if entry := snapshot.by_key.get(key):
                return snapshot.resource, entry
        return None


def _size(snapshot: Snapshot) -> int:
    return sum(entry.device.units or 1 for entry in snapshot.entries)


def _too_many(snapshot: Snapshot, room: int) -> str:
    scale, fit = snapshot.resource.scale, room // len(snapshot.entries)
    fix = f"set {scale.setting} to {fit} or less" if scale and fit else "serve fewer"
    limit = f"the node's limit of {MAX_DEVICES} has room for {room}"
    return f"its slices would have {_size(snapshot)} devices, and {limit}: {fix}"


def _items(snapshot: Snapshot) -> Iterator[tuple[str, Item]]:
    ids = Ids(snapshot)
    for entry in snapshot.entries:
        device = entry.device
        for name in [f"{device.id}{n}" for n in range(device.units)] or [device.id]:
            run = ids.find(name)
            yield name, Item(snapshot.resource, entry, run.reason if run else entry.reason)
