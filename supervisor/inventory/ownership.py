"""Keeps one piece of hardware from being offered by two resources at once.

Hardware passes from one resource to another only after the kubelet has been told that the first
one no longer has it.
"""

import math
from collections.abc import Callable, Iterable

# A device in a resource: the resource's name, and the device's key.
Ref = tuple[str, str]

# Seconds by which the list that gives hardware up goes ahead of the list that takes it.
HEAD_START = 0.1


class Ownership:
    """Which devices want each piece of hardware, and which resource has it for now."""

    def __init__(self) -> None:
        self._wishes: dict[Ref, tuple[str, ...]] = {}
        # These are by hardware key. The devices are in order of arrival.
        self._wanted_by: dict[str, dict[Ref, None]] = {}
        self._owners: dict[str, str] = {}
        self._given_up_at: dict[str, float] = {}
        self._changed: set[str] = set()

    def want(self, device: Ref, hardware: tuple[str, ...]) -> None:
        """Say what a device occupies from now on: nothing, once it has gone."""
        last = self._wishes.pop(device, ())
        if hardware:
            self._wishes[device] = hardware
        if hardware == last:
            return
        for key in set(last).difference(hardware):
            del self._wanted_by[key][device]
            if not self._wanted_by[key]:
                del self._wanted_by[key]
        for key in hardware:
            self._wanted_by.setdefault(key, {})[device] = None
        self._changed.update(last, hardware)

    def devices_on(self, hardware: Iterable[str]) -> set[Ref]:
        return {device for key in hardware for device in self._wanted_by.get(key, ())}

    def settle(self, in_effect: Callable[[str], bool], now: float) -> set[Ref]:
        """Hand hardware over where that is safe. Return the devices that this concerns."""
        passed = []
        for key in self._changed.union(self._given_up_at):
            resources = [resource for resource, _ in self._wanted_by.get(key, ())]
            owner = self._owners.get(key)
            if owner is None or owner in resources:
                self._given_up_at.pop(key, None)
            elif key not in self._given_up_at or not in_effect(owner):
                self._given_up_at[key] = now
            elif now >= self._given_up_at[key] + HEAD_START:
                del self._owners[key], self._given_up_at[key]
            if resources and key not in self._owners:
                self._owners[key] = resources[0]
                passed.append(key)
        self._changed.clear()
        return self.devices_on(passed)

    def next_change(self) -> float:
        return min(self._given_up_at.values(), default=math.inf) + HEAD_START

    def obstacle(self, resource: str, hardware: Iterable[str]) -> str:
        """Why the resource cannot offer this hardware yet, or ""."""
        for key in hardware:
            if self._owners[key] != resource:
                return f"{key} is still offered by {self._owners[key]}"
        return ""
