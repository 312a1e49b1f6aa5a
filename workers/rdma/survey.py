"""Reads from sysfs what an HCA is."""

import os
import re
from collections.abc import Sequence
from functools import cache, cached_property

from msgspec.structs import replace

from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import follow
from devwarden.workers.rdma import gids, netdevs
from devwarden.workers.rdma.hca import NODES, Hca
from devwarden.workers.rdma.layout import CLASS, HcaPaths
from devwarden.workers.rdma.rules import Rule

# Only this many of a VF's GIDs are read: it has few, and a node can have 1000 VFs of 255 entries.
_VF_GIDS = 16
# The keys are values of a netdev's `type` file.
_LINK_LAYERS = {"1": "Ethernet", "32": "InfiniBand"}


class Survey:
    """Reads some HCAs. What they have in common is read once, and only if a rule needs it."""

    def __init__(self, tree: sysfs.Tree, rules: Sequence[Rule], lister: netdevs.Lister) -> None:
        self._tree = tree
        self._rules = rules
        self._lister = lister
        self._netdevs = cache(lister.of)
        self._class_owners = cache(_owners)
        self.vfs = cache(_vfs)

    def describe(
        self, name: str, paths: HcaPaths, last: Hca | None, smis: Sequence[str] = ()
    ) -> Hca:
        """Read one HCA. `last` supplies what sysfs now hides, and `smis` add their nodes to it."""
        folder = self._tree.path(f"{CLASS}/{name}")
        hca = self._on_pci(name, paths, last) if paths.function else self._virtual(name, paths)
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
            hca = replace(hca, pkey=_pkey(f"{folder}/ports/{ports[0]}"))
        return _completed(hca, last)

    def describe_moved(self, name: str, paths: HcaPaths, last: Hca | None, pf: Hca | None) -> Hca:
        """Describe an HCA in a pod's namespace. Its PCI function and nodes stay visible."""
        if last and not last.unnamed:
            # A move makes the nodes anew, possibly under other numbers.
            return self._with_nodes(replace(last, name=name), paths) if name else last
        hca = self._on_pci(name, paths, last)
        types = (sysfs.read(f"{paths.physical}/net/{each}/type") for each in hca.pf_netdevs)
        layer = pf.link_layers[:1] if pf else tuple(filter(None, map(_LINK_LAYERS.get, types)))[:1]
        hca = replace(hca, name=name or hca.key, ports=(1,), link_layers=layer, netdev_in_pod=True)
        return self._with_nodes(hca, paths)

    def nodes(self, name: str, paths: HcaPaths, kind: str) -> list[str]:
        """Return an HCA's nodes. Prefer the device's folder, as the class may list 1000 VFs."""
        beside = f"{paths.device}/{kind}"
        if paths.device and sysfs.is_folder(beside):
            return _owners(beside).get(name, [])
        return self._class_owners(self._tree.path(f"/sys/class/{kind}")).get(name, [])

    def _virtual(self, name: str, paths: HcaPaths) -> Hca:
        hca = Hca(name, name, "virtual")
        if not (parent := sysfs.read(self._tree.path(f"{CLASS}/{name}/parent"))):
            return replace(hca, netdevs=self._netdevs(paths.device))
        function = sysfs.pci_function(follow(self._tree.path(f"{netdevs.CLASS}/{parent}/device")))
        hca = replace(hca, key=f"on-{parent}", netdevs=(parent,))
        pf = function and follow(f"{function}/physfn")
        return self._under(hca, function, pf, None) if pf else hca

    def _on_pci(self, name: str, paths: HcaPaths, last: Hca | None) -> Hca:
        function, pci = paths.function, os.path.basename(paths.function)
        sf = paths.key != pci
        holder = paths.device if sf or self._netdevs(paths.device) else function
        own = self._netdevs(holder)
        hca = Hca(
            name,
            paths.key,
            "sf" if sf else "pf" if paths.physical == function else "vf",
            device=holder.removeprefix(self._tree.prefix),
            pci=pci,
            vendor=sysfs.hex_id(f"{function}/vendor"),
            device_id=sysfs.hex_id(f"{function}/device"),
            driver=sysfs.link_name(f"{function}/driver"),
            numa=sysfs.numa_node(function),
            netdevs=own,
            # The kernel removes this folder with its last entry, but only hides a moved entry.
            netdev_in_pod=not own and sysfs.is_folder(f"{holder}/net"),
            pf_pci=pci,
            pf_netdevs=self._netdevs(function),
            # Reading `sriov_numvfs` instead would block for as long as VFs are being made.
            has_vfs=bool(sysfs.link_name(f"{function}/virtfn0")),
            default_route=bool(own) and not self._routed.isdisjoint(own),
        )
        return self._under(hca, function, paths.physical, last) if hca.role == "vf" else hca

    def _under(self, hca: Hca, function: str, pf: str, last: Hca | None) -> Hca:
        pci, index = os.path.basename(function), last.vf_index if last else None
        if index is None or sysfs.link_name(f"{pf}/virtfn{index}") != pci:
            index = self.vfs(pf).get(pci, -1)
        return replace(
            hca, pf_pci=os.path.basename(pf), pf_netdevs=self._netdevs(pf), vf_index=index
        )

    def _is_switch(self, hca: Hca, paths: HcaPaths, ports: int) -> bool:
        """Detect switchdev mode: an mlx5 PF has a port per VF and SF, and port 1 is the uplink."""
        if ports < 2 or not hca.driver.startswith("mlx5"):
            return False
        return ports > 2 or self._lister.has_representors(paths.function)

    def _with_nodes(self, hca: Hca, paths: HcaPaths, smis: Sequence[str] = ()) -> Hca:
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

    @cached_property
    def _routed(self) -> set[str]:
        if not any(rule.style == "sriov" for rule in self._rules):
            return set()
        rows = [line.split() for line in sysfs.read(self._tree.path("/proc/net/route")).split("\n")]
        return {row[0] for row in rows if len(row) > 7 and row[1] == row[7] == "00000000"}


def _completed(hca: Hca, last: Hca | None) -> Hca:
    """Fill in what sysfs hides from `last`. A missing netdev is in a pod, and still counts."""
    if not last:
        return hca
    if last.netdevs and not hca.netdevs:
        hca = replace(hca, netdevs=last.netdevs, bonds=last.bonds)
    # A port that is down shows no key, and a pod's own key must not move its VF to another pool.
    keeps_pkey = hca.pkey is None or (hca.netdev_in_pod and last.pkey is not None)
    return replace(
        hca,
        pf_netdevs=hca.pf_netdevs or last.pf_netdevs,
        pkey=last.pkey if keeps_pkey else hca.pkey,
    )


def _pkey(port: str) -> int | None:
    text = sysfs.read(f"{port}/pkeys/0")
    return int(text, 16) or None if re.fullmatch(r"0x[0-9a-f]+", text) else None


def _owners(folder: str) -> dict[str, list[str]]:
    """Return node paths by HCA name. Their numbers need not match the HCA's."""
    nodes: dict[str, list[str]] = {}
    for node in sysfs.names(folder):
        nodes.setdefault(sysfs.read(f"{folder}/{node}/ibdev"), []).append(f"{NODES}/{node}")
    return nodes


def _vfs(pf: str) -> dict[str, int]:
    """Return the index of each VF, by PCI address."""
    links = (name for name in sysfs.names(pf) if name.startswith("virtfn"))
    return {sysfs.link_name(f"{pf}/{link}"): int(link.removeprefix("virtfn")) for link in links}
