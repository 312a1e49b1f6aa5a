"""This module says how each container's devices lie, and why an aligned set was not given."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from devwarden.proto.devices import Place, ResourceId, Role
from devwarden.proto.status import Layout, Miss, Sample
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.record import GRACE, Allocations
from devwarden.supervisor.placement.alignment import Alignment, spread
from devwarden.supervisor.placement.groups import GROUP_LIMIT, Group
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.placement.placer import Placer
from devwarden.supervisor.system.log import log

_WORDS: dict[Miss, str] = {
    "": "",
    "request": "the machine has no aligned set of these sizes",
    "none_free": "no aligned set was free, of the devices that the kubelet offered",
    "order": "the first resource was placed before the others' sizes were known",
    "kubelet": "the kubelet chose without advice: see its Topology Manager, or an init container",
    "policy": "joint placement was off, or a resource has a placement of its own",
    "interrupted": "the kubelet's calls for it could not be told to belong together",
    "claim": "the scheduler chose for a claim; give that constraints on pcieSwitch and numaNode",
    "unknown": "it was placed before this daemon started, or its topology file changed",
}
# It names a container, and the IDs that it has of each resource.
_Identity = tuple[str, str, tuple[tuple[ResourceId, tuple[str, ...]], ...]]


def _by_role(
    machine: Machine, keys: Iterable[tuple[ResourceId, Iterable[str]]]
) -> dict[Role, list[str]]:
    """`keys` are by resource. Those that it no longer has are left out."""
    found: dict[Role, dict[str, None]] = {role: {} for role in machine.keys}
    for name, each in keys:
        snapshot = machine.snapshots[name]
        if role := snapshot.resource.role:
            found[role] |= dict.fromkeys(key for key in each if key in snapshot.by_key)
    return {role: list(each) for role, each in found.items()}


def _given(machine: Machine, allocations: Sequence[Allocation]) -> dict[Role, list[str]]:
    keys = (
        (a.resource_id, [share.key for share in a.shares if share.hardware]) for a in allocations
    )
    return _by_role(machine, keys)


def _miss(machine: Machine, held: Sequence[Allocation], groups: Sequence[Group | None]) -> Miss:
    everything = _by_role(
        machine, ((a.resource_id, machine.snapshots[a.resource_id].by_key) for a in held)
    )
    alignment = Alignment(machine, _given(machine, held), everything)
    if alignment.fewest_nodes is None:
        return "request"
    if alignment.is_met:
        return ""
    if any(allocation.claim for allocation in held):
        return "claim"
    advice = {}
    for allocation, group in zip(held, groups, strict=True):
        if not group:
            return "unknown"
        if not group.joint:
            return "policy"
        advice[allocation.resource_id] = group.advice.get(allocation.resource_id)
    known = {name: each for name, each in advice.items() if each}
    if any(a.resource_id not in known or known[a.resource_id].ids != set(a.ids) for a in held):
        return "kubelet"
    if not alignment.was_possible(_by_role(machine, ((n, each.free) for n, each in known.items()))):
        return "none_free"
    if not all(each.joint for each in known.values()):
        return "policy"
    return "order" if all(group is groups[0] for group in groups) else "interrupted"


class Layouts:
    """This class judges each container once, when the kubelet's checkpoint has named it."""

    def __init__(self, placer: Placer, allocations: Allocations) -> None:
        self._placer = placer
        self._allocations = allocations
        self._misses: dict[_Identity, Miss] = {}
        # The topology file said this when those were judged.
        self._declared: Mapping[str, Place] = {}
        self._counts = Counter[tuple[str, Miss]]()

    def current(self) -> tuple[Layout, ...]:
        machine = self._placer.machine()
        found = self._containers(machine).items()
        return tuple(self._layout(machine, identity, held) for identity, held in found)

    def samples(self) -> Iterable[Sample]:
        for (how, miss), count in self._counts.items():
            labels = {"spread": how, "miss": miss or "none"}
            yield Sample("placements_total", "Containers placed, by how they lie", labels, count)

    def observe(self, now: float) -> float:
        """Count and log the containers whose admission is over. Return when to call again."""
        origins = self._placer.origins
        if not origins:
            return math.inf
        if now < (due := min(group.last_call for group in origins.values()) + GROUP_LIMIT):
            return due
        machine = self._placer.machine()
        containers = self._containers(machine)
        self._misses = {each: miss for each, miss in self._misses.items() if each in containers}
        done: list[tuple[ResourceId, tuple[str, ...]]] = []
        for identity, held in containers.items():
            groups = [origins[grant] for grant in identity[2] if grant in origins]
            if groups and all(now >= group.last_call + GROUP_LIMIT for group in groups):
                self._misses.pop(identity, None)
                layout = self._layout(machine, identity, held)
                self._misses[identity] = layout.miss
                self._counts[layout.spread, layout.miss] += 1
                done += identity[2]
                if layout.miss and machine.is_mixed and self._placer.joint:
                    who = f"{held[0].holder}, container {layout.container}"
                    log.info("%s is not aligned: %s", who, layout.reason)
        # What no container has claimed was a bundle's, or a rejected pod's.
        for grant in [*done, *(g for g, group in origins.items() if now > group.last_call + GRACE)]:
            origins.pop(grant, None)
        return now + GROUP_LIMIT if origins else math.inf

    def _containers(self, machine: Machine) -> dict[_Identity, list[Allocation]]:
        found: dict[tuple[str, str], list[Allocation]] = {}
        for each in self._allocations.live():
            snapshot = machine.snapshots.get(each.resource_id)
            if each.pod_uid and snapshot and not snapshot.resource.bundle:
                found.setdefault((each.pod_uid, each.container), []).append(each)
        return {
            (*who, tuple(sorted((each.resource_id, each.ids) for each in held))): held
            for who, held in found.items()
        }

    def _layout(self, machine: Machine, identity: _Identity, held: list[Allocation]) -> Layout:
        groups = [self._placer.origins.get((each.resource_id, each.ids)) for each in held]
        if machine.declared != self._declared:
            self._misses, self._declared = {}, machine.declared
        if (miss := self._misses.get(identity)) is None:
            miss = _miss(machine, held, groups)
            keys = (share.key for each in held for share in each.shares if share.hardware)
            if not any(groups) and all(key in machine.places for key in keys):
                self._misses[identity] = miss
        given = _given(machine, held)
        names = (machine.devices[key].name for keys in given.values() for key in keys)
        pod = next((each.pod for each in held if each.pod), "")
        how = spread(machine, given)
        return Layout(pod, *identity[:2], tuple(names), how, not miss, miss, _WORDS[miss])
