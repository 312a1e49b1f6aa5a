"""What the ResourceSlices say: each device's attributes, and whether it may be scheduled."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from devwarden.proto.claims import SliceDevice
from devwarden.proto.devices import Attributes, Device, Resource
from devwarden.proto.facts import Slices
from devwarden.proto.kinds import dra_role
from devwarden.proto.text import clipped
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.inventory.snapshot import Entry
from devwarden.supervisor.kubelet.dra import cpus
from devwarden.supervisor.kubelet.dra.catalog import Catalog, Item
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.placement.switches import shared_switches

# The API server takes 128 devices in a slice, and half as many once any has a taint.
PER_SLICE = 64
_LONGEST_TEXT = 64
_STANDARD = "resource.kubernetes.io"
_MULTUS = "k8s.cni.cncf.io"

_Values = dict[str, str | int | None]


def held_names(claims: Iterable[Claim]) -> dict[str, str]:
    """Return, for the hardware that claims hold, the name under which the scheduler counts it."""
    held = (device for claim in claims for device in claim.held if not device.share.numbered)
    return {key: device.choice.device for device in held for key in device.share.hardware}


def of_catalog(catalog: Catalog, machine: Machine, held: Mapping[str, str]) -> Slices:
    """Return the slices, with no serial number. `held` is from `held_names`."""
    described = _described(catalog, machine)
    listed = [described[n] if _counts(i.entry, n, held) else None for n, i in catalog.items.items()]
    amounts, blocks = [], []
    for name, group in catalog.groups.items():
        numa = machine.places[group.entries[0].device.key].numa
        if group.is_amount:
            amounts.append(_amount(name, group, numa, held))
        else:
            blocks.append(_block(name, group, numa, held))
    # Kubernetes 1.34 checks a request against the capacity of a slice's first device.
    return Slices(0, _chunks(listed, PER_SLICE), _chunks(amounts, 1), _chunks(blocks, PER_SLICE))


@lru_cache(maxsize=1)
def _described(catalog: Catalog, machine: Machine) -> dict[str, SliceDevice | None]:
    """Describe each of the catalog's items. A new claim does not change this."""
    by_role = {role: [machine.places[k] for k in keys] for role, keys in machine.keys.items()}
    switches, described = shared_switches(by_role), {}
    for name, item in catalog.items.items():
        place = machine.places[item.entry.device.key]
        described[name] = _describe(name, item, place.numa, switches.get(place))
    return described


def _chunks(listed: list[SliceDevice | None], size: int) -> tuple[tuple[SliceDevice, ...], ...]:
    """A device that is left out keeps its place, so that a fault changes one slice alone."""
    chunks = (listed[start : start + size] for start in range(0, len(listed), size))
    return tuple(tuple(filter(None, chunk)) for chunk in chunks)


def _counts(entry: Entry, name: str, held: Mapping[str, str]) -> bool:
    """Return False for a CPU that is held under another name, and so seems free to a scheduler."""
    return all(held.get(key, name) == name for key in entry.device.hardware)


def _describe(name: str, item: Item, numa: int | None, switch: str | None) -> SliceDevice | None:
    if item.reason and not _taint(item.entry):
        return None
    return SliceDevice(name, _typed(_attributes(item, numa, switch)), _taint(item.entry))


def _amount(
    name: str, group: cpus.CpuGroup, numa: int | None, held: Mapping[str, str]
) -> SliceDevice | None:
    """A CPU that fails lowers the amount even while it is held.

    Its holder's end would otherwise let a waiting claim be promised it.
    """
    good = (entry for entry in group.entries if not entry.reason and _counts(entry, name, held))
    # Since the pool became multiThreaded, a claim may hold half a core. The rest is of no use.
    cores = (entry.device.hardware for entry in good)
    amount = sum(sum(key in held for key in core) or len(core) for core in cores)
    step = cpus.step(group.entries)
    attributes = _typed(_of_group(name, group, "cpu-amount", numa))
    return SliceDevice(name, attributes, "", amount, step) if amount >= step else None


def _block(
    name: str, group: cpus.CpuGroup, numa: int | None, held: Mapping[str, str]
) -> SliceDevice | None:
    taint = max(map(_taint, group.entries))
    if not all(
        _counts(entry, name, held) and (taint or not entry.reason) for entry in group.entries
    ):
        return None
    caches = {entry.device.location.cache for entry in group.entries}
    own = {
        "cpus": cpus.threads(group.entries),
        "cacheID": caches.pop() if len(caches) == 1 else None,
    }
    return SliceDevice(name, _typed(_of_group(name, group, "cpu-block", numa) | own), taint)


def _of_group(name: str, group: cpus.CpuGroup, role: str, numa: int | None) -> _Values:
    """A group has a role of its own, so that a claim for so many single CPUs never gets one."""
    named = _named(group.resource, name, name) | {"role": role}
    return named | {f"{_STANDARD}/numaNode": numa}


def _taint(entry: Entry) -> str:
    """Return the taint. A device that only waits for a pod to end gets none, and is left out."""
    return "drained" if entry.drained else "unhealthy" if entry.faulty else ""


def _typed(values: _Values) -> dict[str, str | int]:
    return {
        name: clipped(value, _LONGEST_TEXT) if isinstance(value, str) else value
        for name, value in values.items()
        if value is not None
    }


def _attributes(item: Item, numa: int | None, switch: str | None) -> _Values:
    device = item.entry.device
    # These are left out where they are not known, or two such devices would match by them.
    where: _Values = {
        f"{_STANDARD}/numaNode": numa,
        # Other drivers read it from sysfs, so a topology file has no say.
        f"{_STANDARD}/pcieRoot": next(iter(device.location.pcie_path), None),
        f"{_STANDARD}/pciBusID": device.attributes.pci_address or None,
        "pcieSwitch": switch,
        "cacheID": device.location.cache,
        "coreID": device.location.core,
        "clique": device.attributes.clique or None,
        "hive": device.attributes.hive or None,
    }
    # Multus fails a pod if any device that it has through `limits` lacks these.
    multus = {
        f"{_MULTUS}/deviceID": device.naming.cni_id or device.key,
        f"{_MULTUS}/resourceName": item.resource.name,
    }
    slot = {"slots": device.units or 1, "slot": item.slot}
    return _what(item.resource, device) | slot | where | multus


def _named(resource: Resource, name: str, key: str) -> _Values:
    """Return what every device has. A selector that meets a missing one fails the whole pod."""
    role = dra_role(resource.kind, resource.role)
    of_resource = {"resource": resource.name, "kind": resource.kind, "role": role}
    return {**of_resource, "name": name, "key": key, "parent": "", "slots": 1, "slot": 0}


def _what(resource: Resource, device: Device) -> _Values:
    """What is not known is empty or 0."""
    named = _named(resource, device.name, device.key) | {"parent": device.location.parent}
    if (card := device.attributes) == Attributes():
        return named
    if resource.role == "gpu":
        named |= _of_gpu(device)
    else:
        named["driver"] = card.driver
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
        "computeUnits": card.compute_units or 0,
        "replicas": device.units or 1,
    }
