"""The health of the claims' devices, which the kubelet puts into their pods' status."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.dra.specs import whole_name


class DeviceHealth(NamedTuple):
    """Of one device. `healthy` is None while nothing watches it."""

    healthy: bool | None
    reason: str = ""


def of_claims(claims: Iterable[Claim], catalog: Catalog) -> Iterator[tuple[str, DeviceHealth]]:
    """Yield each device's health, under its name in the answer to Prepare."""
    for claim in claims:
        found = {device.choice.device: _health(device, catalog) for device in claim.devices}
        yield from found.items()
        if len({device.choice.request for device in claim.devices}) > 1:
            worst = min(found.values(), key=lambda each: (False, None, True).index(each.healthy))
            yield whole_name(claim), worst


def _health(device: ClaimedDevice, catalog: Catalog) -> DeviceHealth:
    """A device that waits for this very claim to end, to go to another resource, is a sound one."""
    found = catalog.find(device.share.key, device.resource)
    if not found or (found[1].starting and not found[1].drained):
        return DeviceHealth(None)
    entry = found[1]
    return (
        DeviceHealth(False, f"{device.name}: {entry.reason}")
        if entry.faulty or entry.drained
        else DeviceHealth(True)
    )
