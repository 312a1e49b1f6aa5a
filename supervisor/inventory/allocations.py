"""Who has what: keeps one piece of hardware from being Healthy under two names at once.

A claim passes from one resource to another only after the kubelet has had the first one's list
without it, and only when no pod holds it any more.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from devwarden.proto.devices import Device
from devwarden.supervisor.inventory.snapshot import View

# Pod names, by resource and by ID or stem of numbered IDs.
Holders = Mapping[str, Mapping[str, tuple[str, ...]]]

# How long PodResources may be silent about a pod after a grant, or after the kubelet starts.
GRACE = 10.0
# The head start that the list which gives a claim up has on the list which takes it.
HANDOVER = 0.1


@dataclass(frozen=True)
class Hold:
    """A device as it was when it was granted. This is a stored format."""

    resource: str
    key: str
    id: str
    numbered: bool
    claims: tuple[str, ...]
    pods: tuple[str, ...] = ()
    # By ID: the variables of its last grant that can go wrong later.
    variables: dict[str, dict[str, str]] = field(default_factory=dict)


class Ledger:
    def __init__(self, holds: Iterable[Hold], now: float) -> None:
        self.holds = {(hold.resource, hold.key): hold for hold in holds}
        self._trusted_until: dict[tuple[str, str], float] = {}
        self._owners: dict[str, str] = {}
        self._given_up: dict[str, float] = {}
        self._held: dict[str, list[Hold]] = {}
        self._holders: Holders = {}
        self.doubt(now)

    def doubt(self, now: float) -> None:
        """A kubelet that has just started lists no pods for a while, though they run."""
        self._trusted_until = dict.fromkeys(self.holds, now + GRACE)

    def grant(self, resource: str, device: Device, now: float) -> bool:
        """True if the holds have changed."""
        place = resource, device.key
        self._trusted_until[place] = now + GRACE
        old = self.holds.get(place)
        if old and (old.id, old.claims) == (device.id, device.claims):
            return False
        claims = tuple(dict.fromkeys((*device.claims, *(old.claims if old else ()))))
        kept = (old.pods, old.variables) if old else ((), {})
        self.holds[place] = Hold(*place, device.id, device.units > 0, claims, *kept)
        return self.holds[place] != old

    def note_variables(self, resource: str, key: str, device_id: str, env: dict[str, str]) -> bool:
        """Record what an ID was just granted with. True if the holds have changed."""
        old = self.holds[resource, key]
        self.holds[resource, key] = replace(old, variables=old.variables | {device_id: env})
        return self.holds[resource, key] != old

    def outdated_grants(self, resource: str, device: Device) -> Iterator[str]:
        """What the device's holders were told that is no longer so."""
        if not (hold := self.holds.get((resource, device.key))):
            return
        for device_id, env in hold.variables.items():
            pods = self._holders.get(resource, {}).get(device_id, ())
            wrong = [name for name, value in env.items() if device.grant.env.get(name) != value]
            if wrong and (pods or not self._holders.get(resource)):
                holder = f"pod {', '.join(pods)}" if pods else f"the pod that holds {device_id}"
                told = ", ".join(f"{name}={env[name]}" for name in wrong)
                right = device.grant.env.get(wrong[0], "none")
                yield f"{holder} was given {told}, but {device.name} now has {right}; re-create it"

    def confirm(self, holders: Holders, views: Iterable[View], in_use: set[str], at: float) -> bool:
        """Take in what PodResources said when asked at the time `at`. True if holds changed."""
        before = dict(self.holds), self._holders
        self._holders = holders
        for view in views:
            name = view.resource.name
            for entry in view.entries if tracked(view) and name in holders else ():
                if entry.device.id in holders[name] and (name, entry.device.key) not in self.holds:
                    self.grant(name, entry.device, -math.inf)
        for place, hold in list(self.holds.items()):
            trusted_until = self._trusted_until.get(place, -math.inf)
            if pods := holders.get(hold.resource, {}).get(hold.id):
                self.holds[place] = replace(hold, pods=pods)
                if pods != hold.pods and trusted_until - GRACE < at:
                    self._trusted_until.pop(place, None)
            elif at >= trusted_until and in_use.isdisjoint(hold.claims):
                del self.holds[place]
                self._trusted_until.pop(place, None)
        return (self.holds, self._holders) != before

    def arbitrate(
        self, wanted: Mapping[str, list[str]], delivered: Callable[[str], bool], now: float
    ) -> float:
        """Settle who owns each claim; `wanted` lists resources by claim. Return when to look again.

        `delivered` says whether the kubelet has been sent a resource's present list.
        """
        for claim, owner in list(self._owners.items()):
            if owner in wanted.get(claim, ()):
                self._given_up.pop(claim, None)
            elif claim not in self._given_up or not delivered(owner):
                self._given_up[claim] = now
            elif now >= self._given_up[claim] + HANDOVER:
                del self._owners[claim], self._given_up[claim]
        for claim, resources in wanted.items():
            self._owners.setdefault(claim, resources[0])
        self._held = {}
        for hold in self.holds.values():
            for claim in hold.claims:
                self._held.setdefault(claim, []).append(hold)
        return min(self._given_up.values(), default=math.inf) + HANDOVER

    def served_id(self, resource: str, device: Device) -> str:
        """A device that was renamed under a pod keeps the ID by which the kubelet knows it."""
        hold = self.holds.get((resource, device.key))
        return hold.id if hold and hold.pods and hold.numbered == (device.units > 0) else device.id

    def obstacle(self, resource: str, device: Device) -> str:
        """Why the device cannot be offered yet, or ""."""
        for claim in device.claims:
            for hold in self._held.get(claim, ()):
                same = (hold.resource, hold.key) == (resource, device.key)
                if not same or (hold.pods and hold.id != device.id):
                    holder = f"pod {', '.join(hold.pods)}" if hold.pods else "a recent grant"
                    return f"{claim} is still held by {holder}, through {hold.resource}"
            if self._owners[claim] != resource:
                return f"{claim} is still offered by {self._owners[claim]}"
        return ""


def tracked(view: View) -> bool:
    """Whether an ID says which device a pod has. In a bundle, or with a delegate, it does not."""
    return not (view.resource.bundle or view.resource.delegate)
