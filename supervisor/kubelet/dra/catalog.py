"""The devices that are served through DRA at one moment, by their names there."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from devwarden.proto.claims import CpuOffer
from devwarden.proto.devices import Device, Resource, ResourceId, numbered
from devwarden.proto.kinds import scanned_as
from devwarden.proto.settings import Dra
from devwarden.supervisor.allocations.allocation import DIGITS
from devwarden.supervisor.allocations.claim import ClaimedDevice
from devwarden.supervisor.inventory.ids import Ids
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.kubelet.dra import cpus

# This limit is for all resources together. Each slot of a device counts as a device.
MAX_DEVICES = 4096


class Item(NamedTuple):
    """One device, or one slot of it."""

    resource: Resource
    entry: Entry
    # It says why no claim may have the device, and is empty if one may.
    reason: str
    slot: int = 0


class Catalog:
    """It never changes. Both the slices and Prepare go by it, so that they agree."""

    def __init__(self, snapshots: Mapping[ResourceId, Snapshot], table: Dra) -> None:
        self.table = table
        self.items: dict[str, Item] = {}
        # Where CPUs are not offered one by one, they are here and not among the items. Amounts come
        # with the blocks that may have to stand in for them.
        self.groups: dict[str, cpus.CpuGroup] = {}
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
        served = (each for each in ours if each.resource.id not in self.refusals)
        self._served = sorted(served, key=lambda each: each.resource.name)
        for snapshot in self._served:
            if snapshot.resource.role == "cpu" and table.cpus != "single":
                self._add_groups(snapshot)
                continue
            for name, item in _items(snapshot):
                # While hardware passes from one resource to another, both have it.
                if name not in self.items or not item.reason:
                    self.items[name] = item

    def _add_groups(self, snapshot: Snapshot) -> None:
        amounts = cpus.amounts(snapshot) if self.table.cpus == "amount" else ()
        for name, group in (*amounts, *cpus.blocks(snapshot, self.table.cpu_block)):
            if name not in self.groups or not all(entry.reason for entry in group.entries):
                self.groups[name] = group

    def cpu_offers(self, *, drops_amounts: bool) -> dict[ResourceId, CpuOffer]:
        form = "blocks" if drops_amounts and self.table.cpus == "amount" else self.table.cpus
        offers = {}
        for snapshot in (each for each in self._served if each.resource.role == "cpu"):
            entries, step = snapshot.entries, cpus.step(snapshot.entries)
            if form == "blocks":
                step = self.table.cpu_block
                entries = tuple(e for _, b in cpus.blocks(snapshot, step) for e in b.entries)
            nodes = Counter(e.device.location.numa or 0 for e in entries for _ in e.device.hardware)
            per_node = tuple(nodes[numa] for numa in range(max(nodes, default=-1) + 1))
            offers[snapshot.resource.id] = CpuOffer(form, step, per_node)
        return offers

    def one_slot_only(self, resource: ResourceId) -> bool:
        return resource in self._snapshots and self._snapshots[resource].resource.one_unit_only

    def find(self, claimed: ClaimedDevice) -> tuple[Resource, Entry] | None:
        """Return a claim's device, in the resource that gave it or wherever it has gone since."""
        others = (each for each in self._snapshots.values() if not each.resource.bundle)
        for snapshot in filter(None, (self._snapshots.get(claimed.resource), *others)):
            entry = snapshot.by_key.get(claimed.share.key)
            if entry and _means_the_same(claimed, snapshot.resource, entry.device):
                return snapshot.resource, entry
        return None


def _means_the_same(claimed: ClaimedDevice, resource: Resource, device: Device) -> bool:
    """A function is no substitute for its HCA, nor for itself under another sort of driver."""
    kind, naming = device.kind_in(resource), device.naming
    if claimed.choice.admin or (kind == claimed.kind and not naming.has_all_nodes):
        return True
    # An HCA has all that its function has. A pool that selects two drivers takes them to be alike.
    is_rebound = claimed.driver not in ("", device.attributes.driver)
    if kind not in (claimed.kind, scanned_as(claimed.kind)) or (
        is_rebound and resource.id != claimed.resource
    ):
        return False
    given = {node.rstrip(DIGITS) for node in numbered(claimed.grant.nodes)}
    own = {node.rstrip(DIGITS) for node in device.own_nodes}
    return given == own if naming.needs_nodes else given <= own


def _size(snapshot: Snapshot) -> int:
    return sum(entry.device.units or 1 for entry in snapshot.entries)


def _too_many(snapshot: Snapshot, room: int) -> str:
    scale, fit = snapshot.resource.scale, room // len(snapshot.entries)
    fix = f"set {scale.setting} to {fit} or less" if scale and fit else "serve fewer"
    limit = f"the node's limit of {MAX_DEVICES} has room for {room}"
    return f"its slices would have {_size(snapshot)} devices, and {limit}: {fix}"


def _items(snapshot: Snapshot) -> Iterator[tuple[str, Item]]:
    """Yield every card's first slot, then every card's second, and so on.

    The scheduler takes the first device that is free, so this spreads the claims.
    """
    ids = Ids(snapshot)
    slots = ((slot, e) for e in snapshot.entries for slot in range(e.device.units or 1))
    for slot, entry in sorted(slots, key=lambda pair: pair[0]):
        name = f"{entry.device.id}{slot}" if entry.device.units else entry.device.id
        run = ids.find(name)
        yield name, Item(snapshot.resource, entry, run.reason if run else entry.reason, slot)
