"""The health of the claims' devices, which the kubelet puts into their pods' status."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from devwarden.proto.stubs.dra_pb2 import HealthResponse
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice
from devwarden.supervisor.kubelet.dra import specs
from devwarden.supervisor.kubelet.dra.catalog import Catalog

# It tells whether a device that no resource lists has gone, and is not merely left out.
IsGone = Callable[[ClaimedDevice], bool]

_WORST_FIRST = HealthResponse.UNHEALTHY, HealthResponse.UNKNOWN, HealthResponse.HEALTHY


class DeviceHealth(NamedTuple):
    """This is one device's health, which is unknown while nothing watches the device."""

    code: "HealthResponse.Health"
    reason: str = ""


def of_claim(claim: Claim, catalog: Catalog, is_gone: IsGone) -> dict[str, DeviceHealth]:
    """Return the health of each device in the answer to Prepare. Of several, the worst counts."""
    by_name = {}
    for part in specs.parts(claim):
        found = (_health(device, catalog, is_gone) for device in part.devices or claim.devices)
        by_name[part.name] = min(found, key=lambda each: _WORST_FIRST.index(each.code))
    return by_name


def problems(claims: Iterable[Claim], catalog: Catalog) -> Iterator[str]:
    """Name the claims whose devices no longer show in any list. A listed one has its own reason."""
    for claim in claims:
        for device in (each for each in claim.devices if each.stale and not catalog.find(each)):
            yield (
                f"claim {claim.ref} has {device.name}, which is gone or is no longer offered as it "
                "was, so its containers cannot restart; bring the device back, or re-create the pod"
            )


def _health(device: ClaimedDevice, catalog: Catalog, is_gone: IsGone) -> DeviceHealth:
    """A device that waits for this very claim to end, to go to another resource, is a sound one."""
    found = catalog.find(device)
    if not found and is_gone(device):
        return DeviceHealth(HealthResponse.UNHEALTHY, f"{device.name}: gone, or no longer offered")
    if not found or (found[1].starting and not found[1].drained):
        return DeviceHealth(HealthResponse.UNKNOWN)
    entry = found[1]
    if entry.faulty or entry.drained:
        return DeviceHealth(HealthResponse.UNHEALTHY, f"{device.name}: {entry.reason}")
    return DeviceHealth(HealthResponse.HEALTHY)
