"""Describes devices as plain data, which is all that the supervisor knows of any hardware."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from msgspec import Struct


class DeviceNode(Struct, frozen=True, gc=False):
    """A device node is known by its path on the host."""

    path: str
    permissions: str = "rw"

    @property
    def container_path(self) -> str:
        """Return the same path, except that a VFIO group with no IOMMU goes by its plain number."""
        return self.path.replace("/dev/vfio/noiommu-", "/dev/vfio/")


def numbered(nodes: Iterable[DeviceNode]) -> set[str]:
    """Return the paths that can pass from one card to another. The rest, as rdma_cm, are common."""
    return {node.path for node in nodes if node.path[-1:].isdigit()}


class Grant(Struct, frozen=True, gc=False):
    """Lists what a container receives. Mounts are read-only and keep their host path."""

    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[str, ...] = ()
    env: dict[str, str] = {}
    # These are qualified names from other programs' CDI specs.
    cdi: tuple[str, ...] = ()


class Location(Struct, frozen=True, gc=False, omit_defaults=True):
    """Says where a worker found a device in the machine."""

    numa: int | None = None
    # This lists the root complex, each bridge beneath it, and the function. A VF has its PF's.
    pcie_path: tuple[str, ...] = ()
    # This is the key of the device that it is a part of, as a VF is of its PF.
    parent: str = ""
    # CPUs with equal numbers share a last-level cache, or a core.
    cache: int | None = None
    core: int | None = None
    # These are the PCI addresses at the far ends of its NVLinks.
    peers: tuple[str, ...] = ()
    # An HCA's traffic to GPUs goes through the function with this path, if it has such a one.
    dma_path: tuple[str, ...] = ()
    # GPUs in one domain are all linked to each other. These go from the widest to the closest, such
    # as an xGMI hive and then a card. It is in none where one is "".
    domains: tuple[str, ...] = ()


class Place(Struct, frozen=True, gc=False):
    """Places a device in the model of the machine. `--json` prints these field names."""

    numa: int | None = None
    # The root complex is "" where it is not known.
    root: str = ""
    # These are the upstream ports of the PCIe switches above it, from the outermost.
    switches: tuple[str, ...] = ()


class Attributes(Struct, frozen=True, gc=False, omit_defaults=True):
    """Says what a device is, for programs to select by. Each kind fills in what it has."""

    pci_address: str = ""
    # The two IDs have four lower-case hex digits.
    vendor: str = ""
    device_id: str = ""
    driver: str = ""
    model: str = ""
    link_layer: str = ""
    # This is its number among its kind, as its driver or a scheduler counts.
    index: int | None = None
    memory_mib: int | None = None
    # This is the rate of its fastest port that is up, or last was. A VF has its PF's.
    rate_gbps: int | None = None
    # A part of a device has a profile, such as "1g.10gb", and knows the memory of the whole.
    profile: str = ""
    whole_memory_mib: int | None = None
    # A GPU's driver has a version like "570.86.15", whose first number is also given alone.
    driver_version: str = ""
    driver_major: int | None = None
    # Each is a major and a minor number. The driver supports CUDA up to that version.
    cuda_version: tuple[int, int] | None = None
    compute_capability: tuple[int, int] | None = None
    # This names a GPU's architecture, such as "hopper".
    family: str = ""
    # GPUs with the same clique reach each other over NVLink, even from different nodes.
    clique: str = ""
    # GPUs of one node with the same hive reach each other over xGMI.
    hive: str = ""
    compute_units: int | None = None
    # These pairs of a name and a value are for its own kind's labels.
    traits: tuple[tuple[str, str], ...] = ()


# This says which other resources may offer a device's hardware beside it, from the strictest:
#   never         none
#   with_bundles  only bundles
#   bundle        it is itself a member of a bundle that any number of pods use at once
Sharing = Literal["never", "with_bundles", "bundle"]


def may_overlap(one: Sharing, other: Sharing) -> bool:
    return "bundle" in (one, other) and "never" not in (one, other)


class Marker(Struct, frozen=True, gc=False, array_like=True):
    """Shows that a grant, made by another plugin or an earlier release, includes some hardware.

    The text is "<node> <permissions>", "=<a value of any variable, or a CDI device's name>", or
    "<variable>=<a number in its list>".
    """

    text: str
    hardware: str
    sharing: Sharing = "never"


class Naming(Struct, frozen=True, gc=False, omit_defaults=True):
    """Helps to tell whether the variables and nodes of an old grant still mean a device."""

    # These are its own network interfaces, once udev has given them their lasting names.
    netdevs: tuple[str, ...] = ()
    # This variable lists the names of the only devices that a library will use.
    selector: str = ""
    # The kernel chose its name, so udev may be about to change it.
    provisional: bool = False
    # A CNI finds it by this ID, if that is not its key.
    cni_id: str = ""
    # Under its present driver, no module that loads later adds to its numbered nodes.
    has_all_nodes: bool = False
    # Under its present driver, a pod can use it only through its own nodes.
    needs_nodes: bool = False


# A remedy says what ends a fault. They are listed from the mildest:
#   wait     nothing; the fault is a hold that will pass
#   inspect  a person, who looks at what is outside the device, such as a cable or the fabric
#   reset    a reset of the device
#   reboot   a reboot of the node
#   replace  new hardware
Remedy = Literal["wait", "inspect", "reset", "reboot", "replace"]
REMEDIES: tuple[Remedy, ...] = get_args(Remedy)


class ResetScope(Struct, frozen=True, gc=False, omit_defaults=True):
    """Says what a reset of a device acts on. That reset also hits the function's own parts."""

    # This is the PCI function to reset, which for a part is its card. "" means that there is none.
    pci_address: str = ""
    # These other functions are reset with it, as the cards of one xGMI hive are.
    peers: tuple[str, ...] = ()
    # This tells the card from another that takes its slot. It is "" where it is not known.
    serial: str = ""


class Device(Struct, frozen=True, gc=False):
    """Describes one piece of hardware, as one resource offers it."""

    # An operator calls it by this name, such as "mlx5_0", "cpu4" or "card1".
    name: str
    # No other device has its key, such as a PCI address or a UUID. The key stays the same through
    # renames and reboots.
    key: str
    # This is the kubelet's ID. A device that pods share has `units` IDs, one for each slot or piece
    # of memory. They are `id` + "0", `id` + "1" and so on, so `id` must not end in a digit then.
    id: str
    units: int = 0
    # One of those IDs stands for this much, in any measure that stays the same, such as MiB.
    unit_size: float = 1.0
    # This says why it cannot be used, and is "" while it is good.
    fault: str = ""
    remedy: Remedy = "inspect"
    # That fault leaves the device of no use to a pod that holds it, as a slow link does not.
    useless: bool = False
    # That fault is a state which someone has chosen, and so no failure.
    set_aside: bool = False
    # That fault is only the lack of a link, which is normal for a port that never had a cable.
    unplugged: bool = False
    # This says why no new pod may have it for now. That is no fault, and its holders keep it.
    withheld: str = ""
    warnings: tuple[str, ...] = ()
    location: Location = Location()
    attributes: Attributes = Attributes()
    # It occupies the hardware with these keys. Each is Healthy in one resource at a time.
    hardware: tuple[str, ...] = ()
    sharing: Sharing = "never"
    # It is cut from the hardware with this key, which no pod may have whole meanwhile.
    part_of: str = ""
    markers: tuple[Marker, ...] = ()
    grant: Grant = Grant()
    # These numbered nodes lead to it, whether or not they are granted.
    own_nodes: tuple[str, ...] = ()
    naming: Naming = Naming()
    reset: ResetScope = ResetScope()
    # Only people read these. `status` gives "link" and "probe" columns of their own.
    details: dict[str, str] = {}
    # This is its own kind, where its resource may have another. It is judged and repaired as that.
    kind: str = ""

    def kind_in(self, resource: "Resource") -> str:
        return self.kind or resource.kind

    @property
    def drained_by(self) -> tuple[str, ...]:
        """Return the keys whose drain covers it: its own hardware's, and then its card's."""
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
        """Return how much one ID stands for: a part of a device, or one pod's use of them all."""
        return 1 / self.units if self.per_device else 1.0


class Scale(Struct, frozen=True):
    """Names the setting that decides how many IDs there are, for when a list is too large."""

    setting: str
    value: int
    # A larger value gives fewer IDs.
    divides: bool = False


# A join turns the values that several granted devices give one variable into one value:
#   list    the distinct values, with commas (the default)
#   exact   the same after "=", as NCCL marks exact names
#   ranges  the union of CPU lists
#   json    the union of JSON objects
#   sum     the total, with each device's value counted once for every ID granted
#   same    the value that every device gives; where they differ or one gives none, it is not set.
#           The kubelet replays a grant, so a holder whose value no longer holds is reported.
Join = Literal["list", "exact", "ranges", "json", "sum", "same"]

# A placement says which IDs GetPreferredAllocation advises:
#   spread   distinct devices, the least used first, on few NUMA nodes
#   pack     the most used devices first
#   compact  whole cores, one cache, one NUMA node
#   single   the one device that fits best; Allocate refuses IDs of several devices
Placement = Literal["none", "spread", "pack", "compact", "single"]
# A resource's devices play one of these parts in joint placement.
Role = Literal["gpu", "hca", "cpu"]
ROLES: tuple[Role, ...] = ("gpu", "hca", "cpu")

Api = Literal["deviceplugin", "dra"]
# Where a resource under DRA is stored or shown, this comes before its name.
DRA_PREFIX = "dra:"


class ResourceId(NamedTuple):
    """What tells resources apart. What a pod holds stays with the API that gave it out."""

    name: str
    api: Api = "deviceplugin"

    def __str__(self) -> str:
        """Return the form in which it is stored and shown."""
        return DRA_PREFIX + self.name if self.api == "dra" else self.name

    @classmethod
    def parse(cls, text: str) -> "ResourceId":
        name = text.removeprefix(DRA_PREFIX)
        return cls(name, "deviceplugin" if name == text else "dra")


class Resource(Struct, frozen=True):
    """Says how the IDs of a name that pods ask for are counted, placed and joined into a grant."""

    name: str
    # This is the `name` of its kind in the table of kinds.
    kind: str
    placement: Placement = "none"
    joins: dict[str, Join] = {}
    bundle: Bundle | None = None
    scale: Scale | None = None
    # This unit's worker decides Allocate. If it is "", Allocate is answered from memory.
    delegate: str = ""
    role: Role | None = None
    # A container may have only one ID, if that is one of a device's several.
    one_unit_only: bool = False
    # With fewer devices, some are missing.
    expected: int = 0
    # Workers leave it alone. The supervisor sets it from `[dra] resources`.
    api: Api = "deviceplugin"

    @property
    def id(self) -> ResourceId:
        return ResourceId(self.name, self.api)

    @property
    def ids_name_devices(self) -> bool:
        """Return whether an ID says which device a pod has."""
        return not (self.bundle or self.delegate)


class Offer(Struct, frozen=True):
    """Holds one worker's share of a resource. With no devices it only declares the resource."""

    resource: Resource
    devices: tuple[Device, ...] = ()


PARENT = "parent"


class Skipped(Struct, frozen=True):
    """Describes a device that was found and is not offered."""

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
    # This is the key of a VF's or SF's PF.
    parent: str = ""
    naming: Naming = Naming()
    # `Device` explains these two. One that has `failed` and names no remedy is to be inspected.
    remedy: Literal[Remedy, ""] = ""
    useless: bool = False
    # It is found only as this kind of device, or only as the PARENT of others. A device of another
    # kind with its key has still gone.
    only_as: str = ""
    # A card in MIG mode has the keys of its instances here, if all of them are known.
    parts: tuple[str, ...] | None = None


DNS_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def check_resource_name(resource: str) -> None:
    """Raise ValueError unless the kubelet accepts this as an extended resource."""
    domain, slash, name = resource.partition("/")
    if not slash:
        wrong = "write it as domain/name, such as example.com/rdma"
    elif len(domain) > 244 or not DNS_NAME.fullmatch(domain):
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
    """Return a sort key that puts mlx5_2 before mlx5_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)
