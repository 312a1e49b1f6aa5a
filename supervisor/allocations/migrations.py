"""Converts the formats that earlier releases stored, as they are read."""

from msgspec import Struct, convert

from devwarden.supervisor.allocations.allocation import Allocation, Share


class _HoldV1(Struct, frozen=True):
    """An entry of `holds.json` in format version 1."""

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
