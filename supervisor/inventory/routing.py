"""This module decides which kubelet API serves a resource, and names devices for DRA."""

import re
import zlib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec.structs import replace

from devwarden.proto.devices import Device, Offer, Resource, may_overlap
from devwarden.supervisor.inventory.sources import UnitDevices

# It stands between a device's name and the number of one of its slots.
_SLOT = "-slot-"
# A DNS label has 63 characters, and a slot takes some of them.
_LONGEST = 48
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@lru_cache(maxsize=1 << 13)
def dra_name(key: str) -> str:
    """Return a device's name under DRA. The scheduler counts by it, so it follows the hardware."""
    plain = re.sub("[^a-z0-9]", "-", key.lower())
    if _PCI_ADDRESS.fullmatch(key):
        return f"pci-{plain}"
    # The letters of a UUID lose nothing in lower case.
    exact = plain == key or re.fullmatch("[A-Z]{3}-[-0-9a-f]{36}", key)
    if exact and len(plain) <= _LONGEST and plain == plain.strip("-") and _SLOT not in plain:
        return plain
    digest = f"{zlib.crc32(key.encode(errors='replace')):08x}"
    return f"{plain.replace(_SLOT, '-')[: _LONGEST - 9].strip('-')}x{digest}"


def _under_dra(device: Device) -> Device:
    return replace(device, id=dra_name(device.key) + _SLOT * (device.units > 0))


def _objection(resource: Resource) -> str:
    if resource.bundle:
        return "its IDs are shares of all its devices, which a claim cannot ask for"
    return "another scheduler picks its devices" if resource.delegate else ""


def _shared_by(device: Device, offers: Iterable[Offer]) -> list[str]:
    """Return the bundles that have its hardware too."""
    return [
        offer.resource.name
        for offer in offers
        if offer.resource.bundle
        for other in offer.devices
        if other.key == device.key and may_overlap(other.sharing, device.sharing)
    ]


def routed(unit: UnitDevices, patterns: Sequence[str]) -> UnitDevices:
    """Apply `[dra] resources` to the unit's offers. What DRA cannot serve stays as it is."""
    offers, problems, stays = [], [], "stays with the device plugin API"
    for offer in unit.offers:
        resource, name = offer.resource, offer.resource.name
        # A glob passes over a resource that DRA cannot serve. Naming one is a mistake.
        if (why := _objection(resource)) and name in patterns:
            problems.append(f"{name} {stays}: {why}; take it out of [dra] resources")
        if why or not any(fnmatchcase(name, pattern) for pattern in patterns):
            offers.append(offer)
            continue
        sharers = {device.key: _shared_by(device, unit.offers) for device in offer.devices}
        for other in sorted({other for found in sharers.values() for other in found}):
            race = "the scheduler and the kubelet could each give one out"
            fix = "leave them out of either resource"
            problems.append(f"what {name} shares with {other} {stays}: {race}; {fix}")
        staying = tuple(device for device in offer.devices if sharers[device.key])
        moving = tuple(_under_dra(device) for device in offer.devices if not sharers[device.key])
        if staying:
            offers.append(Offer(resource, staying))
        if moving or not staying:
            offers.append(Offer(replace(resource, api="dra"), moving))
    return replace(unit, offers=tuple(offers), problems=tuple(problems))
