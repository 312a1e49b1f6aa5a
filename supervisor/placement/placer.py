"""The placer advises the kubelet, one container at a time, and remembers what it advised."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devwarden.proto.devices import ROLES, ResourceId, Role
from devwarden.proto.facts import DeclaredPlaces, DevicePreferences
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.placement import policies
from devwarden.supervisor.placement.groups import Advice, Group, RequestHistory
from devwarden.supervisor.placement.joint import Joint
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.placement.room import FreeDevices, free_keys
from devwarden.supervisor.placement.steering import Steering
from devwarden.supervisor.system.log import log

# A container's next call is expected within this many seconds of its last.
NEXT_CALL = 0.1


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

    def advise(
        self,
        snapshot: Snapshot,
        available: Sequence[str],
        must: Sequence[str],
        size: int,
        stamp: object,
        now: float,
    ) -> list[str]:
        """Answer one GetPreferredAllocation. `stamp` is that of the kubelet's checkpoint."""
        machine, group = self.machine(snapshot), self._group_for(snapshot, stamp, now)
        resource = snapshot.resource
        try:
            available, must = self._steering.apply(snapshot, available, must, size)
            if resource.bundle or not resource.role:
                return policies.prefer(snapshot, available, must, size)
            offered = set(available).difference(must)
            candidates = policies.candidates(snapshot, offered, must)
            free = tuple(c.device.key for c in candidates if c.free or c.taken)
            own_policy = resource.delegate or resource.placement not in ("spread", "compact")
            is_joint = group.joint and machine.is_mixed and not own_policy
            choose: policies.Chooser = policies.nearest
            balanced = True
            if is_joint:
                joint = self._joint(resource.id, resource.role, offered, size)
                choose, balanced = joint.choose, joint.goes_by_load
            elif resource.role == "gpu":
                choose = Joint.alone(machine, "gpu").choose
            ids = policies.prefer(snapshot, available, must, size, candidates, choose, balanced)
        except Exception:
            # This is only advice, and an error would fail the pod.
            log.exception("%s is placed without advice", resource.id)
            return []
        group.advice[resource.id] = Advice(frozenset(ids), free, is_joint)
        return ids

    def _joint(self, resource: ResourceId, role: Role, offered: set[str], size: int) -> Joint:
        """Gather what is free, what the container has, and what it is unlikely to ask for."""
        machine, ended, live = self._machine, self._group.ended, self._allocations.live()
        # The record can be behind: a pod whose IDs are on offer has let go of all its devices.
        own = (each for each in live if each.resource_id == resource)
        ended.update(a.pod_uid for a in own if a.pod_uid and not offered.isdisjoint(a.ids))
        held = (
            each
            for each in live
            if each.pod_uid not in ended
            and (each.resource_id != resource or offered.isdisjoint(each.ids))
        )
        # A device may have gone since it was granted.
        has = {r: [k for k in self._group.keys.get(r, ()) if k in machine.places] for r in ROLES}
        has["gpu"] = [key for key in has["gpu"] if key in machine.homes]
        unwanted = self._requests.unwanted(resource, size)
        if any(has[each] for each in unwanted):
            unwanted = set()  # This container differs from the last ones.
        return Joint(FreeDevices(machine, free_keys(machine, held)), role, has, unwanted)

    def granted(
        self, snapshot: Snapshot, allocation: Allocation, stamp: object, now: float
    ) -> None:
        """Note a grant, for which the kubelet may not have asked for advice."""
        resource, group = snapshot.resource, self._group_for(snapshot, stamp, now)
        group.sizes[resource.id] = len(allocation.ids)
        if resource.role and not resource.bundle:
            keys = (share.key for share in allocation.shares if share.hardware)
            group.keys.setdefault(resource.role, []).extend(keys)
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
