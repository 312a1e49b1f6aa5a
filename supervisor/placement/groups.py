"""Tells which of the kubelet's calls are for one container, and what its like have asked for."""

from collections import deque

from msgspec import Struct, field

from devwarden.proto.devices import ROLES, ResourceId, Role

# Seconds without a call, after which the container is taken to have been rejected.
GROUP_LIMIT = 2.0
# How many containers with the same request it takes to tell what the next will not want.
HABIT = 8
_KINDS_OF_REQUEST = 256


class Advice(Struct, frozen=True):
    """One answer to GetPreferredAllocation."""

    ids: frozenset[str]
    # The keys of the devices that the kubelet had free.
    free: tuple[str, ...]
    # The other resources had a say in it.
    joint: bool


class Granted(Struct, frozen=True):
    """What a container was given of one resource."""

    role: Role | None
    ids: tuple[str, ...]
    keys: tuple[str, ...]


class Group(Struct):
    """The calls for one container, by resource. They name no pod, and come one at a time."""

    # Of the kubelet's checkpoint, which is written anew after each container.
    stamp: object
    last_call: float
    # Joint placement was on.
    joint: bool = True
    advice: dict[ResourceId, Advice] = field(default_factory=dict)
    granted: dict[ResourceId, Granted] = field(default_factory=dict)
    # The UIDs of pods whose IDs the kubelet has shown to be free.
    ended: set[str] = field(default_factory=set)

    def takes(self, resource: ResourceId, stamp: object, now: float) -> bool:
        recent = now < self.last_call + GROUP_LIMIT
        return recent and stamp == self.stamp and resource not in self.granted


class Habits:
    """For each request, such as 2 of some GPU: the roles that its last containers asked for."""

    def __init__(self) -> None:
        self._seen: dict[tuple[ResourceId, int], deque[set[Role]]] = {}

    def learn(self, group: Group) -> None:
        roles = {each.role for each in group.granted.values() if each.role}
        for resource, each in group.granted.items():
            request = resource, len(each.ids)
            if request not in self._seen and len(self._seen) >= _KINDS_OF_REQUEST:
                del self._seen[next(iter(self._seen))]
            self._seen.setdefault(request, deque(maxlen=HABIT)).append(roles)

    def unwanted(self, resource: ResourceId, size: int) -> set[Role]:
        """The roles that none of them asked for, once there have been enough of them."""
        seen = list(self._seen.get((resource, size), ()))
        return set(ROLES).difference(*seen) if len(seen) == HABIT else set()
