"""What the ResourceSlices say: each device's attributes, and whether it may be scheduled."""

from collections.abc import Iterator

from devwarden.proto.claims import SliceDevice
from devwarden.proto.devices import Attributes, Device, Resource
from devwarden.proto.text import clipped
from devwarden.supervisor.kubelet.dra.catalog import Catalog, Item
from devwarden.supervisor.placement.machine import Machine

# The API server takes 128 devices in a slice, and half as many once any has a taint.
PER_SLICE = 64
_LONGEST_TEXT = 64
_STANDARD = "resource.kubernetes.io"


class Slicer:
    """Describes a device again only when it has changed."""

    def __init__(self) -> None:
        # Each description is kept by name, beside what it was made from.
        self._described: dict[str, tuple[object, SliceDevice | None]] = {}

    def slices(self, catalog: Catalog, machine: Machine) -> tuple[tuple[SliceDevice, ...], ...]:
        """A device that is left out keeps its place, so that a fault changes one slice alone."""
        switches, last, self._described = _switches(machine), self._described, {}
        for name, item in catalog.items.items():
            key = item.entry.device.key
            inputs = item, machine.places[key].numa, switches.get(key)
            known = name in last and last[name][0] == inputs
            self._described[name] = last[name] if known else (inputs, _describe(name, *inputs))
        listed = [device for _, device in self._described.values()]
        chunks = (listed[start : start + PER_SLICE] for start in range(0, len(listed), PER_SLICE))
        return tuple(tuple(filter(None, chunk)) for chunk in chunks)


def _describe(name: str, item: Item, numa: int | None, switch: str | None) -> SliceDevice | None:
    if item.reason and not _taint(item):
        return None
    return SliceDevice(name, dict(_attributes(item, numa, switch)), _taint(item))


def _taint(item: Item) -> str:
    """Return the taint. A device that only waits for a pod to end gets none, and is left out."""
    return "drained" if item.entry.drained else "unhealthy" if item.entry.faulty else ""


def _switches(machine: Machine) -> dict[str, str]:
    """Return each device's nearest switch that another kind shares, or else its outermost.

    A constraint can only ask for equal values, and a card can have a switch of its own inside it.
    """
    beneath: dict[str, set[str]] = {}
    for role, keys in machine.keys.items():
        for switch in {switch for key in keys for switch in machine.places[key].switches}:
            beneath.setdefault(switch, set()).add(role)
    return {
        key: next((s for s in reversed(above) if len(beneath.get(s, ())) > 1), above[0])
        for key, place in machine.places.items()
        if (above := place.switches)
    }


def _attributes(
    item: Item, numa: int | None, switch: str | None
) -> Iterator[tuple[str, str | int]]:
    device = item.entry.device
    # These are left out where they are not known, or two such devices would match by them.
    where = {
        f"{_STANDARD}/numaNode": numa,
        # Other drivers read it from sysfs, so a topology file has no say.
        f"{_STANDARD}/pcieRoot": next(iter(device.location.pcie_path), None),
        f"{_STANDARD}/pciBusID": device.attributes.pci_address or None,
        "pcieSwitch": switch,
        "cacheID": device.location.cache,
        "coreID": device.location.core,
        "clique": device.attributes.clique or None,
    }
    for name, value in (_what(item.resource, device) | where).items():
        if isinstance(value, str):
            yield name, clipped(value, _LONGEST_TEXT)
        elif value is not None:
            yield name, value


def _what(resource: Resource, device: Device) -> dict[str, str | int | None]:
    """What is not known is empty or 0: a selector that meets a missing one fails the whole pod."""
    named: dict[str, str | int | None] = {
        "resource": resource.name,
        "kind": resource.kind,
        "role": resource.role or "",
        "name": device.name,
        "key": device.key,
        "parent": device.location.parent,
    }
    if (card := device.attributes) == Attributes():
        return named
    if resource.role == "gpu":
        named |= _of_gpu(device)
    return named | {
        "vendor": card.vendor,
        "deviceID": card.device_id,
        "model": card.model,
        "profile": card.profile,
        "memoryMiB": card.memory_mib or 0,
        "linkLayer": card.link_layer,
        "rateGbps": card.rate_gbps or 0,
    }


def _of_gpu(device: Device) -> dict[str, str | int | None]:
    card = device.attributes
    cuda, compute = card.cuda_version or (0, 0), card.compute_capability or (0, 0)
    return {
        "driverVersion": card.driver_version,
        "driverMajor": card.driver_major or 0,
        "cudaMajor": cuda[0],
        "cudaMinor": cuda[1],
        "computeMajor": compute[0],
        "computeMinor": compute[1],
        "family": card.family,
        "replicas": device.units or 1,
    }
