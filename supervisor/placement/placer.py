"""The placer advises the kubelet, one container at a time, and remembers what it advised."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from devwarden.proto.devices import ResourceId, Role
from devwarden.proto.facts import DeclaredPlaces, DevicePreferences
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.placement import gpus, policies
from devwarden.supervisor.placement.groups import Advice, Group, GroupGrant, RequestHistory
from devwarden.supervisor.placement.joint import Joint
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.placement.policies import Candidate, Chooser
from devwarden.supervisor.placement.room import FreeDevices, free_keys
from devwarden.supervisor.placement.steering import Steering
from devwarden.supervisor.system.log import log

# A container's next call is expected within this many seconds of its last.
NEXT_CALL = 0.1


class Question(Struct):
    """This class answers one GetPreferredAllocation."""

    _snapshot: Snapshot
    _machine: Machine
    _group: Group
    _allocations: Sequence[Allocation]
    _requests: RequestHistory
    _steering: Steering

    def answer(self, available: Sequence[str], must: Sequence[str], size: int) -> list[str]:
        """It is advice, and an error would fail the pod."""
        try:
            return self._answer(available, must, size)
        except Exception:
            log.exception("%s is placed without advice", self._snapshot.resource.id)
            return []

    def _answer(self, available: Sequence[str], must: Sequence[str], size: int) -> list[str]:
        snapshot, resource = self._snapshot, self._snapshot.resource
        available, must = self._steering.apply(snapshot, available, must, size)
        if resource.bundle or not resource.role:
            return policies.prefer(snapshot, available, must, size)
        offered = set(available).difference(must)
        candidates = policies.candidates(snapshot, offered, must)
        free = tuple(c.device.key for c in candidates if c.free or c.taken)
        own_policy = resource.delegate or resource.placement not in ("spread", "compact")
        joint = self._group.joint and self._machine.is_mixed and not own_policy
        if joint:
            chooser, balanced = self._joint_chooser(offered, size)
        else:
            chooser = self._gpus_alone if resource.role == "gpu" else policies.nearest
            balanced = True
        ids = policies.prefer(snapshot, available, must, size, candidates, chooser, balanced)
        self._group.advice[resource.id] = Advice(frozenset(ids), free, joint)
        return ids

    def _gpus_alone(
        self, free: list[Candidate], need: int, held: list[Candidate]
    ) -> list[Candidate]:
        room = FreeDevices(self._machine, {"gpu": [], "hca": [], "cpu": []})
        keys, others = ([each.device.key for each in among] for among in (free, held))
        chosen = gpus.choose(room, keys, need, others, gpus.Context())
        return [each for each in free if each.device.key in chosen]

    def _joint_chooser(self, offered: set[str], size: int) -> tuple[Chooser, bool]:
        """Return the chooser, and whether it is to choose only among the least used devices."""
        machine, resource, ended = self._machine, self._snapshot.resource, self._group.ended
        # The record can be behind: a pod whose IDs are on offer has let go of all its devices.
        own = (each for each in self._allocations if each.resource_id == resource.id)
        ended.update(a.pod_uid for a in own if a.pod_uid and not offered.isdisjoint(a.ids))
        held = (
            each
            for each in self._allocations
            if each.pod_uid not in ended
            and (each.resource_id != resource.id or offered.isdisjoint(each.ids))
        )
        has: dict[Role, list[str]] = {role: [] for role in machine.keys}
        for granted in self._group.granted.values():
            if granted.role:
                has[granted.role] += (key for key in granted.keys if key in machine.places)
        has["gpu"] = [key for key in has["gpu"] if key in machine.homes]
        unwanted = self._requests.unwanted(resource.id, size)
        if any(has[role] for role in unwanted):
            unwanted = set()  # This one is different.
        joint = Joint(FreeDevices(machine, free_keys(machine, held)), has, unwanted)
        choosers = {"gpu": joint.choose_gpus, "hca": joint.choose_hcas, "cpu": joint.choose_cpus}
        return choosers[resource.role or "cpu"], resource.role != "hca" or not joint.has_a_place


class Placer:
    """This class has the model of the machine, and the group of calls that is open.

    The time is handed in.
    """

    def __init__(
        self,
        allocations: Allocations,
        snapshots: Callable[[], Mapping[ResourceId, Snapshot]],
        fact: Callable[[type[Any]], Any],
    ) -> None:
        """`fact` returns the fact of a type that a worker has published, or None."""
        self.joint = True
        # Each grant's group is kept, by resource and IDs, until `layouts` has explained it.
        self.origins: dict[tuple[ResourceId, tuple[str, ...]], Group] = {}
        self._allocations = allocations
        self._snapshots, self._fact = snapshots, fact
        self._machine = Machine((), {})
        self._group = Group(None, -math.inf)
        self._requests = RequestHistory()
        self._steering = Steering()

    def machine(self, served: Snapshot | None = None) -> Machine:
        """`served` stands in for its resource's snapshot, from which a front end's may differ."""
        snapshots = {**self._snapshots(), **({served.resource.id: served} if served else {})}
        declared = fact.places if (fact := self._fact(DeclaredPlaces)) else {}
        if not self._machine.describes(snapshots, declared):
            self._machine = Machine(snapshots.values(), declared)
        return self._machine

    def question(self, snapshot: Snapshot, stamp: object, now: float) -> Question:
        """`stamp` is that of the kubelet's checkpoint."""
        machine, group = self.machine(snapshot), self._group_for(snapshot, stamp, now)
        held = self._allocations.live()
        return Question(snapshot, machine, group, held, self._requests, self._steering)

    def granted(
        self, snapshot: Snapshot, allocation: Allocation, stamp: object, now: float
    ) -> None:
        """Note a grant, for which the kubelet may not have asked for advice."""
        resource, group = snapshot.resource, self._group_for(snapshot, stamp, now)
        role = None if resource.bundle else resource.role
        keys = tuple(share.key for share in allocation.shares if share.hardware)
        group.granted[resource.id] = GroupGrant(role, allocation.ids, keys)
        self.origins[resource.id, allocation.ids] = group
        self._steering.granted(resource.name, len(allocation.ids))

    def is_admitting(self, stamp: object, now: float) -> bool:
        """Return whether a container is half-way through calls that belong together."""
        expected = now < self._group.last_call + NEXT_CALL and stamp == self._group.stamp
        return expected and self.joint and self._machine.is_mixed

    def _group_for(self, snapshot: Snapshot, stamp: object, now: float) -> Group:
        if not self._group.takes(snapshot.resource.id, stamp, now):
            self._requests.learn(self._group)
            self._group = Group(stamp, now, self.joint)
        self._group.last_call = now
        self._steering.update(self._fact(DevicePreferences))
        return self._group
