"""This module says what is free of the resources that the kubelet is not asking about just now."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from devwarden.proto.devices import ResourceId, Role
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.placement.machine import Area, Machine


def free_keys(machine: Machine, allocations: Iterable[Allocation]) -> dict[Role, list[str]]:
    """Return the Healthy devices that have an ID left, by the record of allocations."""
    # The IDs are kept by resource, and by ID or stem. A pod's containers can have the same ones.
    held: dict[ResourceId, dict[str, set[str]]] = {name: {} for name in machine.snapshots}
    for allocation in allocations:
        snapshot = machine.snapshots.get(allocation.resource_id)
        for each in allocation.held_ids if snapshot and not snapshot.resource.bundle else ():
            held[allocation.resource_id].setdefault(each.share.id, set()).update(each.ids)

    def free(snapshot: Snapshot) -> list[str]:
        taken = held[snapshot.resource.id]
        healthy = (entry.device for entry in snapshot.entries if not entry.reason)
        found = [d for d in healthy if d.id not in taken or len(taken[d.id]) < d.units]
        if snapshot.resource.role == "gpu" and snapshot.resource.placement == "spread":
            loads = {device.key: len(taken.get(device.id, ())) for device in found}
            least = min(loads.values(), default=0)
            return [key for key in loads if loads[key] == least]  # No other would be advised.
        return [device.key for device in found]

    return {role: [k for s in machine.of_role(role) for k in free(s)] for role in machine.keys}


class FreeDevices:
    """This class has the free devices of each role, by key."""

    def __init__(self, machine: Machine, free: Mapping[Role, list[str]]) -> None:
        self.machine = machine
        self.free = free

    @cached_property
    def with_hca(self) -> set[Area]:
        return self.machine.areas(self.free["hca"])

    @cached_property
    def gpu_homes(self) -> set[Area]:
        return {self.machine.homes[key] for key in self.free["gpu"]}

    @cached_property
    def on_nodes(self) -> dict[Role, Counter[int]]:
        return {role: self.machine.nodes(keys) for role, keys in self.free.items()}

    def is_paired(self, gpu: str) -> bool:
        """Return whether an HCA is free in the GPU's home, or the machine has no HCA at all."""
        area = self.machine.homes[gpu]
        return not self.machine.keys["hca"] or (bool(area) and area in self.with_hca)

    def shortage(self, role: Role, nodes: Iterable[int], wanted: int) -> int:
        counts = [self.on_nodes[role][node] for node in nodes]
        return max(wanted - sum(counts), 0) if counts else 0
