"""Which kubelet API each resource is served through, and what its devices are called under DRA."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec.structs import replace

from devwarden.proto.devices import DRA_PREFIX, Device, Offer, Resource

# Between a device's name and the number of one of its slots.
SLOT = "-slot-"
# A DNS label has 63 characters, and a slot takes some of them.
_LONGEST = 48
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


@lru_cache(maxsize=1 << 13)
def dra_name(key: str) -> str:
    """The scheduler counts by it, so it follows the hardware, whatever that is called or is in."""
    plain = re.sub("[^a-z0-9]", "-", key.lower())
    if _PCI_ADDRESS.fullmatch(key):
        return f"pci-{plain}"
    # The letters of a UUID lose nothing in lower case.
    exact = plain == key or re.fullmatch("[A-Z]{3}-[-0-9a-f]{36}", key)
    if exact and len(plain) <= _LONGEST and plain == plain.strip("-") and SLOT not in plain:
        return plain
    digest = f"{zlib.crc32(key.encode(errors='replace')):08x}"
    return f"{plain.replace(SLOT, '-')[: _LONGEST - 9].strip('-')}x{digest}"


def under_dra(device: Device) -> Device:
    return replace(device, id=dra_name(device.key) + SLOT * (device.units > 0))


def _objection(resource: Resource) -> str:
    if resource.bundle:
        return "its IDs are shares of all its devices, which a claim cannot ask for"
    return "another scheduler picks its devices" if resource.delegate else ""


class Routing:
    """Applies `[dra] resources`."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.patterns = tuple(patterns)

    def apply(self, offers: tuple[Offer, ...]) -> tuple[Offer, ...]:
        return tuple(map(self._routed, offers)) if self.patterns else offers

    def problems(self, resources: Iterable[Resource]) -> Iterator[str]:
        """A glob passes over a resource that DRA cannot serve. Naming one is a mistake."""
        for resource in resources:
            if resource.name in self.patterns and (why := _objection(resource)):
                fix = "take it out of [dra] resources"
                yield f"{resource.name} stays with the device plugin API: {why}; {fix}"

    def _routed(self, offer: Offer) -> Offer:
        resource = offer.resource
        if _objection(resource) or not any(fnmatchcase(resource.name, p) for p in self.patterns):
            return offer
        renamed = replace(resource, name=DRA_PREFIX + resource.name)
        return Offer(renamed, tuple(map(under_dra, offer.devices)))
