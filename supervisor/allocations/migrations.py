"""This module converts the formats that earlier releases stored, as they are read."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct, convert
from msgspec.structs import replace

from devwarden.supervisor.allocations.allocation import Allocation, Share
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.events import CheckpointRead, Event, PodsListed
from devwarden.supervisor.allocations.record import Allocations


class _HoldV1(Struct, frozen=True):
    """This is an entry of `holds.json` in format version 1."""

    resource: str
    key: str
    id: str
    numbered: bool
    claims: tuple[str, ...]
    pods: tuple[str, ...] = ()


def holds_from_version_1(data: object) -> list[Allocation]:
    """Version 1 had no slot numbers, sizes or NUMA nodes, so those are left as not known."""
    return [
        Allocation(
            hold.resource,
            () if hold.numbered else (hold.id,),
            (Share(hold.key, hold.id, hold.numbered, hardware=hold.claims),),
            pod=pod,
            kind="unknown",
            inferred=True,
        )
        for hold in convert(data, list[_HoldV1])
        for pod in hold.pods or ("",)
    ]


def open_record(
    grants: Sequence[Allocation], claims: Iterable[Claim], boot_id: str, now: float
) -> Allocations:
    """Return the record that has these stored grants and claims."""
    if all(each.ids for each in grants):
        return Allocations(grants, claims, boot_id, now)
    return _RecordFromVersion1(grants, claims, boot_id, now)


class _RecordFromVersion1(Allocations):
    """This class finishes the conversion of the slots whose numbers only the kubelet knows.

    Until the kubelet names them, such a grant withholds its hardware. It expires like any other.
    """

    def __init__(
        self, grants: Sequence[Allocation], claims: Iterable[Claim], boot_id: str, now: float
    ) -> None:
        super().__init__((each for each in grants if each.ids), claims, boot_id, now)
        for number, each in enumerate(grants):
            if not each.ids:
                self._set((each.resource, "", f"version 1, {number}"), each.in_boot(boot_id))

    def apply(self, event: Event) -> bool:
        before = self.version
        if isinstance(event, CheckpointRead):
            self._number([(entry.resource, "", entry.ids) for entry in event.entries])
        elif isinstance(event, PodsListed):
            listed = event.pods.ids
            self._number([(name, *each) for name in listed for each in listed[name].items()])
        return super().apply(event) or self.version != before

    def _number(self, listings: Sequence[tuple[str, str, Collection[str]]]) -> None:
        """Each listing has a resource, a pod's name if that is known, and IDs."""
        grants = self.grants()
        for key, old in grants.items():
            for resource, pod, ids in () if old.ids else listings:
                if resource == old.resource and (not pod or old.pod in ("", pod)):
                    known = (each.ids for each in grants.values() if each.resource == resource)
                    if found := set(filter(old.shares[0].covers, ids)).difference(*known):
                        new = replace(old, ids=tuple(sorted(found)), pod=pod)
                        if other := self.grants().get(new.key):
                            new = new.with_shares_of(other)
                        self._set(key, None)
                        self._set(new.key, new)
