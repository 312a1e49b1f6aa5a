"""This module withholds what pods hold, so that a change applies to what is free."""

import math
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from devwarden.proto.devices import Device, Resource, ResourceId, may_overlap
from devwarden.proto.status import Holder
from devwarden.proto.text import first_few
from devwarden.supervisor.allocations.allocation import Allocation, HeldIds, Key, Share
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.nodes import Mismatch


class AllocationIndex:
    """This class indexes the allocations of one moment for the inventory's questions."""

    def __init__(self, allocations: Allocations, mismatches: Mapping[Key, Mismatch]) -> None:
        self.version = allocations.version
        self.mismatches = mismatches
        self._by_key = allocations.everything()
        self._readmitting = allocations.readmitting
        # These have only the resources that are, or were, ours.
        self.kinds: dict[ResourceId, str] = {}
        self.held_ids: dict[ResourceId, list[HeldIds]] = {}
        # The first two are keyed by resource and by ID, stem or device key, and the third by
        # hardware.
        self._by_id: dict[tuple[ResourceId, str], list[HeldIds]] = {}
        self._by_device: dict[tuple[ResourceId, str], list[tuple[Allocation, Share]]] = {}
        self._by_hardware: dict[str, list[tuple[Allocation, Share]]] = {}
        # These hold parts of the hardware with that key.
        self._with_parts: dict[str, list[Allocation]] = {}
        # These hold VFs or SFs of the PF with that key.
        self._beneath: dict[str, list[Allocation]] = {}
        # These have a node of the card with that key, though they do not hold the card.
        self._reaching: dict[str, list[tuple[Allocation, str]]] = {}
        self._without_hardware: dict[ResourceId, list[Allocation]] = {}
        for key, allocation in self._by_key.items():
            resource_id, mismatch = allocation.resource_id, mismatches.get(key)
            for card, node in mismatch.reaches.items() if mismatch else ():
                self._reaching.setdefault(card, []).append((allocation, node))
            if not any(share.hardware for share in allocation.shares):
                self._without_hardware.setdefault(resource_id, []).append(allocation)
            for share in allocation.shares:
                self._by_device.setdefault((resource_id, share.key), []).append((allocation, share))
                if share.part_of:
                    self._with_parts.setdefault(share.part_of, []).append(allocation)
                if share.parent and share.hardware:
                    self._beneath.setdefault(share.parent, []).append(allocation)
                for hardware in share.hardware:
                    self._by_hardware.setdefault(hardware, []).append((allocation, share))
            if allocation.kind:
                self.kinds[resource_id] = allocation.kind
                for held in allocation.held_ids:
                    held = replace(held, readmitting=True) if key in self._readmitting else held
                    if mismatch:
                        void = f"{held.holder} {mismatch.wrong}" if mismatch.void else ""
                        held = replace(held, misdirected=True, void=void)
                    self.held_ids.setdefault(resource_id, []).append(held)
                    self._by_id.setdefault((resource_id, held.share.id), []).append(held)

    def changed_since(self, last: "AllocationIndex") -> Iterator[Allocation]:
        """Yield each allocation that differs, as it was and as it is."""
        keys: set[Key] = {*self._by_key, *last._by_key}
        readmitted = self._readmitting ^ last._readmitting
        for key in keys:
            old, new = last._by_key.get(key), self._by_key.get(key)
            if old is not new or key in readmitted:
                yield from filter(None, (old, new))

    def problems(self) -> Iterator[str]:
        for key, mismatch in self.mismatches.items():
            allocation = self._by_key[key]
            fix = "the kubelet is told to reject it" if mismatch.void else "re-create it"
            yield f"{allocation.resource_id}: {allocation.holder} {mismatch.wrong}; {fix}"

    def holds(self, resource: ResourceId, key: str) -> bool:
        return (resource, key) in self._by_device

    def pods(self, resource: ResourceId, key: str | None = None) -> tuple[str, ...]:
        """Return the named pods that have any device of the resource, or the one with this key."""
        if key is None:
            found = [a for a in self._by_key.values() if a.resource_id == resource]
        else:
            found = [a for a, share in self._by_device.get((resource, key), ()) if share.hardware]
            found += (a for a, _ in self._reaching.get(key, ()))
        return tuple(sorted({allocation.pod for allocation in found if allocation.pod}))

    def claims(self, resource: ResourceId, key: str) -> tuple[str, ...]:
        return tuple(sorted({a.claim for a, _ in self._by_device.get((resource, key), ())} - {""}))

    def holders(
        self, keys: Iterable[str], hardware: Iterable[str], resources: Iterable[ResourceId]
    ) -> tuple[Holder, ...]:
        """Return who has this hardware, parts of `keys`, or unknown devices of `resources`."""
        found = [a for key in hardware for a, _ in self._by_hardware.get(key, ())]
        found += (a for key in hardware for a, _ in self._reaching.get(key, ()))
        found += (a for key in keys for a in self._with_parts.get(key, ()))
        found += (a for key in keys for a in self._beneath.get(key, ()))
        found += (
            a for resource_id in resources for a in self._without_hardware.get(resource_id, ())
        )
        return tuple(
            sorted({Holder(a.pod, a.pod_uid, a.container, str(a.resource_id)) for a in found})
        )

    def served_id(self, resource: ResourceId, device: Device) -> str:
        """A device that was renamed under a pod keeps the ID by which the kubelet knows it."""
        for _, share in self._by_device.get((resource, device.key), ()):
            if share.has_ids and share.numbered == (device.units > 0):
                return share.id
        return device.id

    def obstacle(self, resource: Resource, device: Device) -> str:
        """Return why the device cannot be offered at all, or ""."""
        for hardware in device.hardware:
            sharers = self._by_hardware.get(hardware, ())
            if found := [a for a, share in sharers if _in_the_way(a, share, resource, device)]:
                holders = _names(allocation.holder for allocation in found)
                return f"{hardware} is still held by {holders}, through {found[0].resource_id}"
        if whole := self._by_hardware.get(device.part_of):
            return f"the whole card is still held by {_names(a.holder for a, _ in whole)}"
        if parts := self._with_parts.get(device.key):
            return f"parts of it are still held by {_names(a.holder for a in parts)}"
        if resource.bundle:
            return ""
        with_its_id = self._by_id.get((resource.id, device.id), ())
        if holders := _names(held.holder for held in with_its_id if held.share.key != device.key):
            return f"its ID is still held by {holders}, for other hardware"
        return "" if device.units else next((held.void for held in with_its_id if held.void), "")

    def node_obstacle(self, resource: Resource, device: Device) -> str:
        """Say which pods have one of the device's nodes from when that was another card's.

        The holders of a bundle are in nobody's way in that bundle, whose pods all share its cards.
        That is not so for a pod that got its card before the resource became a bundle.
        """
        found = [
            (allocation.holder, node)
            for key in dict.fromkeys((device.key, *device.hardware, device.part_of))
            for allocation, node in self._reaching.get(key, ())
            if not (resource.bundle and allocation.resource_id == resource.id)
            or any(share.hardware and share.sharing != "bundle" for share in allocation.shares)
        ]
        holders = _names(holder for holder, _ in found)
        return holders and f"its node {found[0][1]} is still held by {holders}, for another card"

    def room(self, resource: ResourceId, device: Device) -> tuple[int, str]:
        """Return how many IDs the device's former ones leave room for, and who holds those."""
        held, shape = self._by_id.get((resource, device.id), ()), (device.units, device.unit_size)
        if not any(each.share.numbered for each in held):
            return device.units, ""
        holders = (each.holder for each in held if retired_numbers(each, *shape))
        return max(device.units - retired_units(held, *shape), 0), _names(holders)

    def outdated_grants(self, resource: Resource, device: Device) -> Iterator[str]:
        """Yield what the device's holders were told that is no longer so."""
        for allocation, _ in self._by_device.get((resource.id, device.key), ()):
            env, now = allocation.grant.env, device.grant.env
            alike = [v for v, how in resource.joins.items() if how == "same" and v in env]
            wrong = [variable for variable in alike if now.get(variable) != env[variable]]
            if wrong:
                told = ", ".join(f"{variable}={env[variable]}" for variable in wrong)
                right = f"{device.name} now has {now.get(wrong[0], 'none')}"
                yield f"{allocation.holder} was given {told}, but {right}; re-create it"


def retired_numbers(held: HeldIds, units: float, unit_size: float) -> frozenset[int]:
    """Return the held IDs that are no longer among `units` IDs of this size."""
    if not held.share.numbered:
        return frozenset()
    if held.share.size not in (0, unit_size):
        return held.numbers
    return (
        frozenset(n for n in held.numbers if n >= units) if held.highest >= units else frozenset()
    )


def retired_units(held: Iterable[HeldIds], units: int, unit_size: float) -> int:
    """Return how many IDs of this size the retired ones are worth.

    A pod's containers can share IDs.
    """
    sizes = {
        number: each.share.size or unit_size
        for each in held
        for number in retired_numbers(each, units, unit_size)
    }
    # It is rounded up, but not for an error in the last digits.
    return math.ceil(round(math.fsum(sizes.values()) / unit_size, 6))


def _in_the_way(allocation: Allocation, share: Share, resource: Resource, device: Device) -> bool:
    if (allocation.resource_id, share.key) != (resource.id, device.key):
        return allocation.api != resource.api or not may_overlap(share.sharing, device.sharing)
    # It is the same device in the same resource, so the kubelet keeps count if the IDs are alike.
    if not resource.ids_name_devices:
        # A delegate would count the holder's larger units as today's, and so see too much room.
        return share.has_ids or share.sharing != device.sharing or share.size > device.unit_size
    return not share.has_ids or (share.id, share.numbered) != (device.id, device.units > 0)


def _names(holders: Iterable[str]) -> str:
    return first_few(sorted(set(holders)), 3)
