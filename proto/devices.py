"""Devices as plain data: all that the supervisor knows about any kind of hardware."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Struct


class DeviceNode(Struct, frozen=True, gc=False):
    """A device node, at the same path on the host and in the container."""

    path: str
    permissions: str = "rw"


def numbered(nodes: Iterable[DeviceNode]) -> set[str]:
    """Return the paths that can pass from one card to another. The rest, as rdma_cm, are common."""
    return {node.path for node in nodes if node.path[-1:].isdigit()}


class Grant(Struct, frozen=True, gc=False):
    """What a container receives. Mounts are read-only and keep their host path."""

    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[str, ...] = ()
    env: dict[str, str] = {}
    # Qualified names from other programs' CDI specs.
    cdi: tuple[str, ...] = ()


class Location(Struct, frozen=True, gc=False, omit_defaults=True):
    """Where a device sits in the machine."""

    numa: int | None = None
    # The root complex, each bridge beneath it, and the PCI function. A VF has its PF's.
    pcie_path: tuple[str, ...] = ()
    # The key of the device that this is a part of, as a VF is of its PF.
    parent: str = ""
    # CPUs with equal numbers share a last-level cache, or a core.
    cache: int | None = None
    core: int | None = None
    # The PCI address at the far end of each of its NVLinks.
    peers: tuple[str, ...] = ()


class Place(Struct, frozen=True, gc=False):
    """A place in the model of the machine. The field names are those of the `--json` output."""

    numa: int | None = None
    # Empty where it is not known.
    root: str = ""
    # The PCIe switches above it, from the outermost, each by its upstream port's address.
    switches: tuple[str, ...] = ()


class Attributes(Struct, frozen=True, gc=False, omit_defaults=True):
    """What a device is, for programs to go by. Each kind fills in what it has."""

    pci_address: str = ""
    # Four lower-case hex digits.
    vendor: str = ""
    device_id: str = ""
    driver: str = ""
    model: str = ""
    link_layer: str = ""
    # Its number among its kind, as its driver or a scheduler counts.
    index: int | None = None
    memory_mib: int | None = None
    # Of its fastest port that is up, or last was. A VF has its PF's.
    rate_gbps: int | None = None
    # Of a part of a device, such as a MIG instance's "1g.10gb"; and the memory of the whole.
    profile: str = ""
    whole_memory_mib: int | None = None


# Which other resources may offer a device's hardware beside it, from the strictest:
#   never         none
#   with_bundles  only bundles
#   bundle        it is itself a member of a bundle that any number of pods use at once
Sharing = Literal["never", "with_bundles", "bundle"]


def may_overlap(one: Sharing, other: Sharing) -> bool:
    return "bundle" in (one, other) and "never" not in (one, other)


class GrantMarker(Struct, frozen=True, gc=False, array_like=True):
    """What shows that a grant, made by another plugin or an earlier release, includes hardware.

    The text is "<node> <permissions>", "=<a value of any variable, or a CDI device's name>", or
    "<variable>=<a number in its list>".
    """

    text: str
    hardware: str
    sharing: Sharing = "never"


class Naming(Struct, frozen=True, gc=False, omit_defaults=True):
    """What it takes to tell whether the variables of an old grant still name a device."""

    # Its own network interfaces, once udev has given them their lasting names.
    netdevs: tuple[str, ...] = ()
    # The variable that lists the names of the only devices that a library will use.
    selector: str = ""
    # Its name is of the kernel's making, so udev may be about to change it.
    provisional: bool = False


class Device(Struct, frozen=True, gc=False):
    """One piece of hardware, as one resource offers it."""

    # What an operator calls it: "mlx5_0", "cpu4", "card1".
    name: str
    # What stays the same through renames and reboots: a PCI address, a UUID.
    key: str
    # The kubelet's ID. With `units`, the IDs are `id` + "0", `id` + "1" and so on,
    # so it must not end in a digit then.
    id: str
    units: int = 0
    # How much one of those IDs stands for, in any measure that stays the same: slots, or MiB.
    unit_size: float = 1.0
    # Why it cannot be used. Empty when it is good.
    fault: str = ""
    # That fault is a state which someone has chosen, and so no failure.
    set_aside: bool = False
    # That fault is only the lack of a link, which is normal for a port that never had a cable.
    unplugged: bool = False
    warnings: tuple[str, ...] = ()
    location: Location = Location()
    attributes: Attributes = Attributes()
    # The keys of the hardware that it occupies, each of which is Healthy in one resource at a time.
    hardware: tuple[str, ...] = ()
    sharing: Sharing = "never"
    # The key of the hardware that it is cut from, which no pod may have whole meanwhile.
    part_of: str = ""
    markers: tuple[GrantMarker, ...] = ()
    grant: Grant = Grant()
    # The paths of the numbered nodes that lead to it, whether or not they are granted.
    own_nodes: tuple[str, ...] = ()
    naming: Naming = Naming()
    # For people only. `status` shows them, and gives "link" and "probe" columns of their own.
    details: dict[str, str] = {}

    @property
    def drained_by(self) -> tuple[str, ...]:
        """The keys whose drain covers it: its own hardware, and then the card that it is on."""
        # A card that its driver could not identify was drained by its PCI address.
        card = self.part_of, self.location.parent, self.attributes.pci_address
        return self.key, *self.hardware, *card


class Bundle(Struct, frozen=True):
    """Makes a resource's IDs plain numbers, each of which grants all of its devices."""

    units: int
    # `units` counts for each device, and only the Healthy devices are granted.
    per_device: bool = False
    # Fixed units are Healthy while any device is; with this, only while all are.
    needs_all: bool = False

    @property
    def unit_size(self) -> float:
        """How much one ID stands for: a part of a device, or one pod's use of them all."""
        return 1 / self.units if self.per_device else 1.0


class Scale(Struct, frozen=True):
    """The setting that decides how many IDs there are, to name when a list is too large."""

    setting: str
    value: int
    # A larger value gives fewer IDs.
    divides: bool = False


# How the values that several granted devices give one variable become one value:
#   list    the distinct values, with commas (the default)
#   exact   the same after "=", as NCCL marks exact names
#   ranges  the union of CPU lists
#   json    the union of JSON objects
#   sum     the total, with each device's value counted once for every ID granted
#   same    the value that every device gives; where they differ or one gives none, it is not set.
#           The kubelet replays a grant, so a holder whose value no longer holds is reported.
Join = Literal["list", "exact", "ranges", "json", "sum", "same"]

# Which IDs GetPreferredAllocation advises:
#   spread   distinct devices, the least used first, on few NUMA nodes
#   pack     the most used devices first
#   compact  whole cores, one cache, one NUMA node
#   single   the one device that fits best; Allocate refuses IDs of several devices
Placement = Literal["none", "spread", "pack", "compact", "single"]
# The part that a resource's devices play in joint placement.
Role = Literal["gpu", "hca", "cpu"]
ROLES: tuple[Role, ...] = ("gpu", "hca", "cpu")

# The kubelet API through which a resource is served.
Api = Literal["deviceplugin", "dra"]
# Under DRA a resource is a different one, with this before its name. So a move from one API to the
# other is a rename, and what pods hold stays behind under the name that they got it by.
DRA_PREFIX = "dra:"


class Resource(Struct, frozen=True):
    """A name that pods ask for, and how its IDs are counted, placed and joined into a grant."""

    name: str
    # A label for people and metrics.
    kind: str
    placement: Placement = "none"
    joins: dict[str, Join] = {}
    bundle: Bundle | None = None
    scale: Scale | None = None
    # A device that goes missing, and is not reported as skipped, has failed and stays listed.
    hotplug: bool = True
    # The unit whose worker decides Allocate. Empty: it is answered from memory.
    delegate: str = ""
    role: Role | None = None
    # A container may have only one ID, if that is one of a device's several.
    one_unit_only: bool = False
    # With fewer devices, some are missing.
    expected: int = 0

    @property
    def api(self) -> Api:
        return "dra" if self.name.startswith(DRA_PREFIX) else "deviceplugin"

    @property
    def ids_name_devices(self) -> bool:
        """Whether an ID says which device a pod has. In a bundle or under a delegate, no."""
        return not (self.bundle or self.delegate)


class Offer(Struct, frozen=True):
    """One worker's share of a resource. With no devices it says only that the resource exists."""

    resource: Resource
    devices: tuple[Device, ...] = ()


class Skipped(Struct, frozen=True):
    """A device that was found and is not offered."""

    name: str
    key: str
    reason: str
    # Its worker has it open, and lets go of it when it is drained.
    drainable: bool = False
    # With an address it can be drained by name, which covers its VFs.
    pci_address: str = ""
    own_nodes: tuple[str, ...] = ()
    # It is too broken to be offered at all, and `reason` is its fault.
    failed: bool = False
    # The key of a VF's or SF's PF.
    parent: str = ""
    naming: Naming = Naming()


_DOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def check_resource_name(resource: str) -> None:
    """Raise ValueError unless the kubelet accepts this as an extended resource."""
    domain, slash, name = resource.partition("/")
    if not slash:
        wrong = "write it as domain/name, such as example.com/rdma"
    elif len(domain) > 244 or not _DOMAIN.fullmatch(domain):
        wrong = "the domain must be a lower-case DNS name of at most 244 characters"
    elif domain.endswith("kubernetes.io") or domain.startswith("requests."):
        wrong = "Kubernetes reserves that domain; use your own"
    elif not _NAME.fullmatch(name):
        wrong = "the name takes 1 to 63 letters, digits and inner '-', '_' or '.'"
    else:
        return
    raise ValueError(f"{resource!r} is not a resource name: {wrong}")


def env_name(text: str) -> str:
    return re.sub(r"[^A-Z0-9]", "_", text.upper())


@lru_cache(maxsize=1 << 14)
def natural(text: str) -> str:
    """A sort key that puts mlx5_2 before mlx5_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)
