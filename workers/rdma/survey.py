"""Reads from sysfs what an HCA is."""

import os
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from devwarden.workers.adapter.function import FunctionPaths, FunctionReader, completed, first_pkey
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.host.sysfs import follow
from devwarden.workers.rdma import gids
from devwarden.workers.rdma.hca import NODES, Hca
from devwarden.workers.rdma.layout import CLASS, parent_netdev

# Only this many of a VF's GIDs are read: it has few, and a node can have 1000 VFs of 255 entries.
_VF_GIDS = 16


class Survey:
    """Reads some HCAs. What they have in common is read once, and only if a rule needs it."""

    def __init__(self, tree: sysfs.Tree, rules: Sequence[Rule], lister: netdevs.Lister) -> None:
        self._tree = tree
        self._rules = rules
        self._lister = lister
        self._reader = FunctionReader(tree, lister)
        self._class_owners = cache(_owners)

    def describe(
        self, name: str, paths: FunctionPaths, last: Hca | None, smis: Sequence[str] = ()
    ) -> Hca:
        """Read one HCA. `last` supplies what sysfs now hides, and `smis` add their nodes to it."""
        folder = self._tree.path(f"{CLASS}/{name}")
        on_pci = paths.function and self._reader.read(Hca, name, paths, last)
        hca = on_pci or self._virtual(name, paths)
        ports = sorted(int(port) for port in sysfs.names(f"{folder}/ports") if port.isdigit())
        if self._is_switch(hca, paths, len(ports)):
            ports = ports[:1]
        layers = tuple(sysfs.read(f"{folder}/ports/{port}/link_layer") for port in ports)
        hca = replace(hca, ports=tuple(ports), link_layers=layers)
        hca = self._with_nodes(hca, paths, smis)
        if hca.ethernet:
            hca = replace(hca, bonds=self._bonds(hca, folder), gids=self._gids(hca, folder))
            hca = replace(hca, named_netdevs=self._named_netdevs(hca))
        elif ports and any(rule.pkeys for rule in self._rules):
            hca = replace(hca, pkey=first_pkey(f"{folder}/ports/{ports[0]}"))
        return completed(hca, last)

    def describe_moved(
        self, name: str, paths: FunctionPaths, last: Hca | None, pf: Hca | None
    ) -> Hca:
        """Describe an HCA in a pod's namespace. Its PCI function and nodes stay visible."""
        if last and not last.unnamed:
            # A move makes the nodes anew, possibly under other numbers.
            return self._with_nodes(replace(last, name=name), paths) if name else last
        hca = self._reader.read(Hca, name, paths, last)
        layer = pf.link_layers[:1] if pf else netdevs.link_layer(paths.physical, hca.pf_netdevs)
        hca = replace(hca, name=name or hca.key, ports=(1,), link_layers=layer, netdev_in_pod=True)
        return self._with_nodes(hca, paths)

    def nodes(self, name: str, paths: FunctionPaths, kind: str) -> list[str]:
        """Return an HCA's nodes. Prefer the device's folder, as the class may list 1000 VFs."""
        beside = f"{paths.device}/{kind}"
        if paths.device and sysfs.is_folder(beside):
            return _owners(beside).get(name, [])
        return self._class_owners(self._tree.path(f"/sys/class/{kind}")).get(name, [])

    def _virtual(self, name: str, paths: FunctionPaths) -> Hca:
        hca = Hca(name, name, "virtual")
        parent, device = parent_netdev(self._tree, name)
        if not parent:
            return replace(hca, netdevs=self._reader.netdevs(paths.device))
        hca = replace(hca, key=f"on-{parent}", netdevs=(parent,))
        if not (function := sysfs.pci_function(device)):
            return hca
        runs_on, numa = function.removeprefix(self._tree.prefix), sysfs.numa_node(function)
        hca = replace(hca, runs_on=runs_on, numa=numa, pf_pci=os.path.basename(function))
        pf = follow(f"{function}/physfn")
        return self._reader.under(hca, function, pf, None) if pf else hca

    def _is_switch(self, hca: Hca, paths: FunctionPaths, ports: int) -> bool:
        """Detect switchdev mode: an mlx5 PF has a port per VF and SF, and port 1 is the uplink."""
        if ports < 2 or not hca.driver.startswith("mlx5"):
            return False
        return ports > 2 or self._lister.has_representors(paths.function)

    def _with_nodes(self, hca: Hca, paths: FunctionPaths, smis: Sequence[str] = ()) -> Hca:
        wanted = any(rule.table.umad or rule.table.issm for rule in self._rules)
        owners = (*smis, hca.name) if wanted else ()
        mads = [node for owner in owners for node in self.nodes(owner, paths, "infiniband_mad")]
        mads = [node for node in mads if self._tree.exists(node)]
        return replace(
            hca,
            uverbs=next(iter(self.nodes(hca.name, paths, "infiniband_verbs")), ""),
            umads=tuple(node for node in mads if "umad" in node),
            issms=tuple(node for node in mads if "issm" in node),
        )

    def _bonds(self, hca: Hca, folder: str) -> tuple[str, ...]:
        found = [netdevs.bond_of(self._tree.path(each)) for each in hca.netdev_folders]
        # A bonded HCA's first GID is the bond's.
        first = sysfs.read(f"{folder}/ports/1/gid_attrs/ndevs/0") if hca.netdevs else ""
        if hca.role == "pf" and first not in hca.netdevs:
            found.append(first)
        return tuple(dict.fromkeys(filter(None, found)))

    def _named_netdevs(self, hca: Hca) -> tuple[str, ...]:
        """Return the netdevs in udev's database. udev enters one once it has chosen the name."""
        if not sysfs.is_folder(database := self._tree.path("/run/udev/data")):
            return hca.netdevs
        indexes = (sysfs.read(self._tree.path(f"{each}/ifindex")) for each in hca.netdev_folders)
        pairs = zip(hca.netdevs, indexes, strict=True)
        return tuple(name for name, index in pairs if sysfs.exists(f"{database}/n{index}"))

    def _gids(self, hca: Hca, folder: str) -> tuple[gids.Gid, ...] | None:
        if not any(netdevs.is_up(self._tree.path(each)) for each in hca.netdev_folders):
            return None
        if "RNIC" in sysfs.read(f"{folder}/node_type"):
            return None  # It is an iWARP device.
        found: list[gids.Gid] = []
        for port in hca.ports:
            size = len(sysfs.names(f"{folder}/ports/{port}/gids"))
            if not size:
                return None  # RoCE is switched off, as on a switchdev PF.
            indexes = range(min(size, _VF_GIDS) if hca.is_vf_or_sf else size)
            found += gids.read(self._tree, f"{folder}/ports/{port}", port, indexes)
        return tuple(found)


def _owners(folder: str) -> dict[str, list[str]]:
    """Return node paths by HCA name. Their numbers need not match the HCA's."""
    nodes: dict[str, list[str]] = {}
    for node in sysfs.names(folder):
        nodes.setdefault(sysfs.read(f"{folder}/{node}/ibdev"), []).append(f"{NODES}/{node}")
    return nodes
