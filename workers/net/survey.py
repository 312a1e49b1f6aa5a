"""Reads from sysfs what a network function is, and which nodes lead to it."""

import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from devwarden.workers.adapter.function import (
    Function,
    FunctionReader,
    completed,
    first_pkey,
    paths_of,
)
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.net.bus import ACCELERATOR, NETWORK

VFIO = "/dev/vfio/vfio"
# The SR-IOV plugin grants nodes with these drivers, and with no others.
VFIO_DRIVER, UIO_DRIVERS = "vfio-pci", ("uio", "igb_uio")
# These drivers, like VFIO's own, leave an IOMMU group free to be opened.
_NO_DMA = ("", "pci-stub", "pcieport")


class Member(Struct, frozen=True):
    """Describes one function of an IOMMU group."""

    pci: str
    driver: str

    @property
    def is_vfio(self) -> bool:
        return "vfio" in self.driver

    @property
    def blocks_group(self) -> bool:
        return not self.is_vfio and self.driver not in _NO_DMA


class NetFunction(Function, frozen=True):
    """Describes a network function. This is a stored format."""

    # It has no driver just now. The other fields are from when it last had one, if it ever did.
    unbound: bool = False
    # Its driver has removed the netdev that it had.
    lost_netdev: bool = False
    # The host has built this bond, bridge, VLAN or the like on its netdev.
    upper: str = ""
    # This is the host's path of its VFIO group's or its uio node, which need not exist.
    node: str = ""
    has_node: bool = False
    # These two are read only under a VFIO driver. It is itself among the members.
    group: str = ""
    members: tuple[Member, ...] = ()


class Survey:
    """Reads some network functions at one moment."""

    def __init__(self, tree: sysfs.Tree, rules: Sequence[Rule], lister: netdevs.Lister) -> None:
        self._tree = tree
        self._reader = FunctionReader(tree, lister)
        self._wants_pkey = any(rule.pkeys for rule in rules)

    def describe(self, device: str, last: NetFunction | None) -> NetFunction | None:
        """Return None if the folder has gone, or is no network function's or accelerator's."""
        paths = paths_of(device)
        pci_class = sysfs.hex_id(f"{paths.function}/class")[:2]
        found = self._reader.read(NetFunction, "", paths, last)
        is_sf = device != paths.function
        if pci_class not in (NETWORK, ACCELERATOR) or is_sf != (found.role == "sf"):
            return None
        last = last if last and last.key == found.key else None
        if not found.driver and last:
            # Its group is then free for the other members.
            return replace(last, unbound=True, has_node=False, has_vfs=found.has_vfs, members=())
        hca = f"{device}/infiniband"
        found = replace(
            found,
            name=found.bus_id,
            is_accelerator=pci_class == ACCELERATOR,
            has_hca=sysfs.is_folder(hca),
            unbound=not found.driver,
            link_layers=netdevs.link_layer(device, found.netdevs)
            or netdevs.link_layer(paths.physical, found.pf_netdevs)
            or (last.link_layers if last else ()),
            upper=self._upper(found),
        )
        if self._wants_pkey and not found.ethernet:
            ports = (f"{hca}/{name}/ports/1" for name in sysfs.names(hca))
            found = replace(found, pkey=next(map(first_pkey, ports), None))
        found = self._with_node(found, paths.function)
        if not last or last.driver != found.driver:
            return found
        has_netdev = found.netdevs or found.netdev_in_pod
        had_netdev = last.netdevs or last.netdev_in_pod or last.lost_netdev
        return replace(completed(found, last), lost_netdev=bool(had_netdev and not has_netdev))

    def _upper(self, found: NetFunction) -> str:
        folders = [self._tree.path(each) for each in found.netdev_folders]
        # The netdev of a virtio function belongs to a device beneath it.
        if found.driver == "virtio-pci":
            own = self._tree.path(found.device)
            nets = (f"{own}/{name}/net" for name in sysfs.names(own) if name.startswith("virtio"))
            folders += (f"{net}/{name}" for net in nets for name in sysfs.names(net))
        names = (name for folder in folders for name in sysfs.names(folder))
        return next((n.removeprefix("upper_") for n in names if n.startswith("upper_")), "")

    def _with_node(self, found: NetFunction, function: str) -> NetFunction:
        if found.driver in UIO_DRIVERS:
            names = sysfs.names(f"{function}/uio")
            found = replace(found, node=f"/dev/{names[0]}" if names else "")
        elif "vfio" in found.driver and (folder := sysfs.link_target(f"{function}/iommu_group")):
            group = os.path.basename(folder)
            unsafe = "noiommu-" if sysfs.read(f"{folder}/name") == "vfio-noiommu" else ""
            members = tuple(
                Member(name, sysfs.link_name(f"{folder}/devices/{name}/driver"))
                for name in sysfs.names(f"{folder}/devices")
            )
            found = replace(found, node=f"/dev/vfio/{unsafe}{group}", group=group, members=members)
        return replace(found, has_node=bool(found.node) and self._tree.exists(found.node))
