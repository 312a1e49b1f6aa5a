"""What selectors know of a PF, a VF or an SF, whatever it is used for, and how that is read."""

import os
import re
from functools import cache
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Attributes, Location
from devwarden.workers.host import sysfs
from devwarden.workers.host.netdevs import Lister, burned_in_address

# These are the SR-IOV plugin's words.
DeviceType = Literal["netDevice", "accelerator", "auxNetDevice"]


class Function(Struct, frozen=True):
    """Describes one function of a card. The card's memo stores it, as a pod hides some of this."""

    name: str
    key: str
    role: Literal["pf", "vf", "sf", "virtual"]
    # This is the device's sysfs folder, relative to the host root.
    device: str = ""
    pci: str = ""
    vendor: str = ""
    device_id: str = ""
    driver: str = ""
    numa: int | None = None
    acpi_index: str = ""
    is_accelerator: bool = False
    has_hca: bool = False
    link_layers: tuple[str, ...] = ()
    # These are its netdevs as last seen on the host, and the bonds that they belong to.
    netdevs: tuple[str, ...] = ()
    bonds: tuple[str, ...] = ()
    netdev_in_pod: bool = False
    # These describe the PF of a VF, an SF or soft-RoCE on a VF. A PF names itself.
    pf_pci: str = ""
    pf_netdevs: tuple[str, ...] = ()
    # The PF's burned-in address tells it from another card that takes its slot.
    pf_serial: str = ""
    vf_index: int | None = None
    has_vfs: bool = False
    # A virtual HCA runs on the netdev of the PCI function in this folder, and has its place.
    runs_on: str = ""
    # This is the first partition key. It is read only if a rule selects by it.
    pkey: int | None = None

    @property
    def is_vf_or_sf(self) -> bool:
        """Return whether this is a VF or SF, which has no cable and sends through a PF."""
        return self.role == "sf" or self.vf_index is not None

    @property
    def parent(self) -> str:
        return self.pf_pci if self.is_vf_or_sf else ""

    @property
    def index(self) -> int | None:
        """Return its number among its PF's VFs, or the `sfnum` of an SF."""
        number = re.search(r"-sf(\d+)", self.key) if self.role == "sf" else None
        return int(number[1]) if number else self.vf_index

    @property
    def device_type(self) -> DeviceType:
        if self.role == "sf":
            return "auxNetDevice"
        return "accelerator" if self.is_accelerator else "netDevice"

    @property
    def cni_id(self) -> str:
        """Return an SF's name on its bus, such as mlx5_core.sf.4, which a reboot can change."""
        return os.path.basename(self.device) if self.role == "sf" else ""

    @property
    def bus_id(self) -> str:
        """Return its ID in a pool of the SR-IOV plugin."""
        return self.cni_id or self.pci

    @property
    def ethernet(self) -> bool:
        return "Ethernet" in self.link_layers

    @property
    def netdev_folders(self) -> list[str]:
        """Return host paths that go through the device, as another netdev may now have the name."""
        folder = f"{self.device}/net" if self.device else "/sys/class/net"
        return [f"{folder}/{name}" for name in self.netdevs]

    @property
    def unnamed(self) -> bool:
        """Return whether an HCA's name is unknown, as it has been in a pod since it was found."""
        return self.name == self.key and self.role != "virtual"

    def folders(self, tree: sysfs.Tree) -> tuple[str, str]:
        """Return the folders of its own PCI function and of its PF."""
        own = sysfs.pci_function(tree.path(self.device))
        return own, f"{os.path.dirname(own)}/{self.pf_pci}"

    def location(self, *, with_numa: bool) -> Location:
        path = sysfs.pcie_path(sysfs.pci_function(self.device or self.runs_on))
        numa = self.numa if with_numa else None
        return Location(numa, path and (*path[:-1], self.pf_pci), self.parent)

    def attributes(self, rate: float) -> Attributes:
        """`rate` is its link's Gb/s, or 0 if that is unknown."""
        layer, gbps = "".join(self.link_layers[:1]), int(rate) if 1 <= rate < 1e6 else None
        return Attributes(
            self.pci, self.vendor, self.device_id, self.driver, link_layer=layer, rate_gbps=gbps
        )


F = TypeVar("F", bound=Function)


class FunctionPaths(Struct, frozen=True):
    """Holds a function's resolved sysfs folders. Each is "" where there is none."""

    # This is a PCI function, or an SF beneath one. An HCA's `device` link leads here.
    device: str
    function: str
    # This is the function itself, or the PF if the function is a VF.
    physical: str
    # This names the card that all its functions share: "0000:3b:00". A virtual HCA is its own card.
    adapter: str

    @property
    def key(self) -> str:
        """Return an ID that survives renames and reboots, for a device on PCI."""
        pci = os.path.basename(self.function)
        sf = sysfs.read(f"{self.device}/sfnum") if self.device != self.function else ""
        return f"{pci}-sf{sf}" if sf else pci


def paths_of(device: str, name: str = "") -> FunctionPaths:
    function = sysfs.pci_function(device)
    physical = function and (sysfs.link_target(f"{function}/physfn") or function)
    adapter = os.path.basename(physical).rpartition(".")[0] or name
    return FunctionPaths(device, function, physical, adapter)


class FunctionReader:
    """Reads some functions at one moment. What they have in common is read once."""

    def __init__(self, tree: sysfs.Tree, lister: Lister) -> None:
        self._tree = tree
        self.netdevs = cache(lister.of)
        self._vfs = cache(_vfs)
        self._address = cache(burned_in_address)

    def read(self, kind: type[F], name: str, paths: FunctionPaths, last: Function | None) -> F:
        """Read a function on PCI. No file that is read enters its driver."""
        function, pci, key = paths.function, os.path.basename(paths.function), paths.key
        holder = paths.device if key != pci or self.netdevs(paths.device) else function
        own = self.netdevs(holder)
        found = kind(
            name,
            key,
            "sf" if key != pci else "pf" if paths.physical == function else "vf",
            device=holder.removeprefix(self._tree.prefix),
            pci=pci,
            vendor=sysfs.hex_id(f"{function}/vendor"),
            device_id=sysfs.hex_id(f"{function}/device"),
            driver=sysfs.link_name(f"{function}/driver"),
            numa=sysfs.numa_node(function),
            # Reading it runs a method of the firmware's, and it never changes.
            acpi_index=(last and last.acpi_index) or sysfs.read(f"{function}/acpi_index"),
            netdevs=own,
            # The kernel removes this folder with its last entry, but only hides a moved entry.
            netdev_in_pod=not own and sysfs.is_folder(f"{holder}/net"),
            pf_pci=pci,
            pf_netdevs=self.netdevs(function),
            pf_serial=self._address(paths.physical, self.netdevs(paths.physical)),
            # Reading `sriov_numvfs` instead would block for as long as VFs are being made.
            has_vfs=bool(sysfs.link_name(f"{function}/virtfn0")),
        )
        return self.under(found, function, paths.physical, last) if found.role == "vf" else found

    def under(self, found: F, function: str, pf: str, last: Function | None) -> F:
        """Add what the PF in the folder `pf` says of its VF in the folder `function`."""
        pci, index = os.path.basename(function), last.vf_index if last else None
        if index is None or sysfs.link_name(f"{pf}/virtfn{index}") != pci:
            index = self._vfs(pf).get(pci, -1)
        return replace(
            found, pf_pci=os.path.basename(pf), pf_netdevs=self.netdevs(pf), vf_index=index
        )


def completed(found: F, last: Function | None) -> F:
    """Fill in what sysfs hides from `last`. A missing netdev is in a pod, and still counts."""
    if not last:
        return found
    if last.netdevs and not found.netdevs:
        found = replace(found, netdevs=last.netdevs, bonds=last.bonds)
    # A port that is down shows no key, and a pod's own key must not move its VF to another pool.
    keeps_pkey = found.pkey is None or (found.netdev_in_pod and last.pkey is not None)
    return replace(
        found,
        pf_netdevs=found.pf_netdevs or last.pf_netdevs,
        pf_serial=found.pf_serial or last.pf_serial,
        pkey=last.pkey if keeps_pkey else found.pkey,
    )


def first_pkey(port: str) -> int | None:
    text = sysfs.read(f"{port}/pkeys/0")
    return int(text, 16) or None if re.fullmatch(r"0x[0-9a-f]+", text) else None


def with_vfs_and_sfs(pf: str) -> list[str]:
    """Return the folders of a PF, its VFs and its SFs."""
    vfs = (f"{os.path.dirname(pf)}/{address}" for address in _vfs(pf))
    return [pf, *vfs, *(f"{pf}/{name}" for name in sysfs.names(pf) if ".sf." in name)]


def _vfs(pf: str) -> dict[str, int]:
    """Return the index of each VF, by PCI address."""
    links = (name for name in sysfs.names(pf) if name.startswith("virtfn"))
    return {sysfs.link_name(f"{pf}/{link}"): int(link.removeprefix("virtfn")) for link in links}
