"""This module keeps one piece of hardware from being offered by two resources at once.

Hardware passes from one resource to another only after the kubelet has been told that the first
one no longer has it.
"""

import math
from collections.abc import Callable, Iterable

from devwarden.proto.devices import Device, Resource, ResourceId, Sharing, may_overlap

# A device in a resource is referred to by that resource and the device's key.
Ref = tuple[ResourceId, str]

# The list that gives hardware up is sent this many seconds before the list that takes it.
HEAD_START = 0.1


class Ownership:
    """This class knows which devices want each piece of hardware, and which resources own it."""

    def __init__(self) -> None:
        self._hardware: dict[Ref, tuple[str, ...]] = {}
        # These are by hardware key. Devices are in order of arrival; owners are resources.
        self._wanted_by: dict[str, dict[Ref, Sharing]] = {}
        self._owners: dict[str, dict[ResourceId, Sharing]] = {}
        self._changed: set[str] = set()
        # The keys are a hardware key and an owner.
        self._given_up_at: dict[tuple[str, ResourceId], float] = {}

    def want(self, ref: Ref, device: Device | None) -> None:
        """Say what a device occupies from now on: nothing, once it has gone."""
        last, hardware = self._hardware.pop(ref, ()), device.hardware if device else ()
        for key in set(last).difference(hardware):
            del self._wanted_by[key][ref]
            if not self._wanted_by[key]:
                del self._wanted_by[key]
        if device:
            self._hardware[ref] = hardware
            for key in hardware:
                self._wanted_by.setdefault(key, {})[ref] = device.sharing
        self._changed.update(last, hardware)

    def devices_on(self, hardware: Iterable[str]) -> set[Ref]:
        return {ref for key in hardware for ref in self._wanted_by.get(key, ())}

    def settle(self, in_effect: Callable[[ResourceId], bool], now: float) -> set[Ref]:
        """Hand hardware over where that is safe. Return the devices that this concerns."""
        passed = []
        for key in self._changed.union(key for key, _ in self._given_up_at):
            wanted = {owner: how for (owner, _), how in self._wanted_by.get(key, {}).items()}
            before, owners = self._owners.pop(key, {}), {}
            for owner, how in before.items():
                since = self._given_up_at.pop((key, owner), now)
                if wanted.get(owner) == how:
                    owners[owner] = how
                elif now < (since := since if in_effect(owner) else now) + HEAD_START:
                    owners[owner], self._given_up_at[key, owner] = how, since
            for owner, how in wanted.items():
                if all(may_overlap(how, its) for other, its in owners.items() if other != owner):
                    owners[owner] = how
                    self._given_up_at.pop((key, owner), None)
            if owners:
                self._owners[key] = owners
            if owners != before:
                passed.append(key)
        self._changed.clear()
        return self.devices_on(passed)

    def next_change(self) -> float:
        return min(self._given_up_at.values(), default=math.inf) + HEAD_START

    def obstacle(self, resource: Resource, device: Device) -> str:
        """Return why the resource cannot offer the device yet, or ""."""
        for key in device.hardware:
            owners = self._owners[key]
            # The scheduler knows nothing of what the kubelet gives out, so DRA shares nothing.
            races = resource.api == "dra" and len(owners) > 1
            if races or owners.get(resource.id) != device.sharing:
                others = ", ".join(str(owner) for owner in owners if owner != resource.id)
                return f"{key} is still offered by {others}"
        return ""
