"""This module groups the kubelet's calls by container, and learns what containers ask for."""

from collections import deque

from msgspec import Struct, field

from devwarden.proto.devices import ROLES, ResourceId, Role

# After this many seconds without a call, the container is taken to have been rejected.
GROUP_LIMIT = 2.0
# It takes this many containers with the same request to tell what the next will not want.
ENOUGH_REQUESTS = 8
_KINDS_OF_REQUEST = 256


class Advice(Struct, frozen=True):
    """This is one answer to GetPreferredAllocation."""

    ids: frozenset[str]
    # The kubelet had the devices with these keys free.
    free: tuple[str, ...]
    # The other resources had a say in it.
    joint: bool


class Group(Struct):
    """A group has one container's calls, by resource. They name no pod, and come one at a time."""

    # It identifies the kubelet's checkpoint, which is written anew after each container.
    stamp: object
    last_call: float
    # Joint placement was on.
    joint: bool = True
    advice: dict[ResourceId, Advice] = field(default_factory=dict)
    # The container was granted so many IDs, and the devices with these keys.
    sizes: dict[ResourceId, int] = field(default_factory=dict)
    keys: dict[Role, list[str]] = field(default_factory=dict)
    # The kubelet has shown the IDs of the pods with these UIDs to be free.
    ended: set[str] = field(default_factory=set)

    def takes(self, resource: ResourceId, stamp: object, now: float) -> bool:
        recent = now < self.last_call + GROUP_LIMIT
        return recent and stamp == self.stamp and resource not in self.sizes


class RequestHistory:
    """This class remembers which roles came with each request, such as one for 2 GPUs."""

    def __init__(self) -> None:
        self._seen: dict[tuple[ResourceId, int], deque[set[Role]]] = {}

    def learn(self, group: Group) -> None:
        for request in group.sizes.items():
            if request not in self._seen and len(self._seen) >= _KINDS_OF_REQUEST:
                del self._seen[next(iter(self._seen))]
            self._seen.setdefault(request, deque(maxlen=ENOUGH_REQUESTS)).append(set(group.keys))

    def unwanted(self, resource: ResourceId, size: int) -> set[Role]:
        """Return the roles that none of the last few containers with this request asked for."""
        seen = list(self._seen.get((resource, size), ()))
        return set(ROLES).difference(*seen) if len(seen) == ENOUGH_REQUESTS else set()
