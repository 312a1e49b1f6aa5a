"""Looks at the nodes and ports of one card's HCAs, and tells an idle HCA from a failed one."""

import math
import os
from collections.abc import Container, Iterable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.settings import Rdma
from devwarden.workers.adapter.link_rules import PortHistory
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.rdma.condition import Condition
from devwarden.workers.rdma.hca import Hca
from devwarden.workers.rdma.layout import CLASS
from devwarden.workers.rdma.monitor import Monitor
from devwarden.workers.rdma.verbs import Verbs, VerbsError

# A new InfiniBand VF's GUID is all zeros. ib-sriov-cni sets it to all ones when a pod ends.
_UNASSIGNED_GUIDS = ("0000:0000:0000:0000", "ffff:ffff:ffff:ffff")
_NO_PROVIDER = (
    "the host's libibverbs has no provider for it, so it is probed through sysfs; "
    "a pod that brings its own library can use it"
)


class Prober(Struct):
    """Owns a monitor for each HCA, and the verbs contexts where pyverbs is installed."""

    tree: sysfs.Tree
    verbs: Verbs | None
    # The keys are HCA keys. A PF has a further one, "key resource", for VFs with other link rules.
    monitors: dict[str, Monitor]

    def examine(self, hca: Hca, rule: Rule, now: float, *, drained: bool) -> Condition:
        """Return the HCA's own condition, without regard to its PF's link."""
        # A context on a VF would stand in the way of the CNI, which rebinds and moves it.
        verbs = None if hca.is_vf_or_sf or drained else self.verbs
        method = "pyverbs" if verbs else "sysfs"
        if fault := self._node_fault(hca):
            if verbs:
                verbs.close(hca.key)  # Whoever is removing the HCA waits for this.
            return Condition(fault, details={"probe": method}, has_node=False, unreachable=True)
        monitor, warnings = self._monitor(hca.key), []
        try:
            query = partial(verbs.query, hca) if verbs and verbs.open(hca) else None
            if verbs and not query:
                method, warnings = "sysfs", [_NO_PROVIDER]
            monitor.read(hca, rule.table, now, query)
        except (OSError, VerbsError) as error:
            fault = _unreadable(error) if isinstance(error, OSError) else str(error)
            failed = Condition(fault, details={"probe": method}, unreachable=True)
            # Without the driver's word, the trouble may be ours alone, as a lack of descriptors is.
            is_dead = verbs and hca.key in verbs.fatal
            return replace(failed, remedy="reset", useless=True) if is_dead else failed
        condition = monitor.judge(rule.table, method)
        if monitor.all_down and (why := self._why_idle(hca, rule)):
            monitor.forget()  # Going idle does not count as a flap.
            return Condition(details={"probe": method, "link": "idle", "idle": why}, idle=True)
        return replace(condition, warnings=(*condition.warnings, *warnings))

    def uplink(self, vf: Hca, pf: Hca | None, table: Rdma, now: float) -> Condition:
        """Judge the link that a VF or SF sends through, by the link rules of its own table."""
        folders = [self.tree.path(f"{netdevs.CLASS}/{name}") for name in vf.pf_netdevs]
        if not pf:
            return self._netdev_uplink(vf, folders)
        monitor = self._monitor(pf.key)
        if monitor.read_at == now and monitor.read_by != table.link:
            # A history holds what one set of rules has counted, so other rules need their own.
            monitor = self._monitor(f"{pf.key} {table.resource}")
        try:
            if monitor.read_at != now:
                monitor.read(pf, table, now)
        except OSError as error:
            return Condition(f"its PF {pf.name}: {_unreadable(error)}", unreachable=True)
        condition = monitor.judge(table, "sysfs")
        if pf.ethernet and monitor.all_down and not pf.bonds and _switched_off(folders):
            return _switched_off_uplink(vf)
        warnings = tuple(f"{pf.name} {text}" for text in condition.warnings)
        fault = condition.fault and f"its PF {pf.name}: {condition.fault}"
        return replace(condition, fault=fault, warnings=warnings)

    def unchanged(self, hcas: Iterable[Hca]) -> bool:
        """Check quickly that HCAs which were just read still have their nodes and port states."""
        try:
            return all(
                self.monitors[hca.key].same_states() and self.tree.exists(hca.uverbs)
                for hca in hcas
            )
        except (OSError, VerbsError):
            return False

    def histories(self) -> dict[str, dict[str, PortHistory]]:
        return {key: dict(m.histories) for key, m in self.monitors.items() if m.histories}

    def next_change(self, now: float) -> float:
        """Return when time alone could next change a condition."""
        changes = (m.next_change(now) for m in self.monitors.values() if m.histories)
        return min(changes, default=math.inf)

    def keep_only(self, keys: Container[str]) -> None:
        self.monitors = {k: m for k, m in self.monitors.items() if k.partition(" ")[0] in keys}

    def _monitor(self, key: str) -> Monitor:
        if key not in self.monitors:
            self.monitors[key] = Monitor(self.tree, {})
        return self.monitors[key]

    def _node_fault(self, hca: Hca) -> str:
        if not hca.uverbs:
            return "it has no uverbs device: is the ib_uverbs module loaded?"
        missing = not self.tree.exists(hca.uverbs)
        return f"its device node {hca.uverbs} does not exist" if missing else ""

    def _why_idle(self, hca: Hca, rule: Rule) -> str:
        """Return why it is normal that no port is up, or "". A CNI brings one up after Allocate."""
        if not (hca.is_vf_or_sf or rule.style == "sriov"):
            return ""
        if not hca.ethernet:
            guid = sysfs.read(self.tree.path(f"{CLASS}/{hca.name}/node_guid"))
            unassigned = hca.is_vf_or_sf and guid in _UNASSIGNED_GUIDS
            return "it has no GUID until a CNI gives it one" if unassigned else ""
        folders = [self.tree.path(folder) for folder in hca.netdev_folders]
        if _switched_off(folders):
            return "its netdev is down until a CNI raises it"
        in_pod = (folders or hca.netdev_in_pod) and not any(map(os.path.isdir, folders))
        return "its netdev is in a pod, and down" if in_pod else ""

    def _netdev_uplink(self, vf: Hca, folders: list[str]) -> Condition:
        """Judge the link by its netdev, for a PF with no HCA, such as a bond's second member."""
        # The PF's "net" and "infiniband" folders stay while their entries are in a pod, and go with
        # the PF's driver.
        held = sysfs.names(self.tree.path(f"{os.path.dirname(vf.device)}/{vf.pf_pci}"))
        if folders and held and {"net", "infiniband"}.isdisjoint(held):
            fault = f"its PF {vf.pf_pci} has neither an HCA nor a netdev: has its driver failed?"
            return Condition(fault, switched_off=True)
        # While the PF's netdev is in a pod, another one can have its name.
        folders = [f for f in folders if sysfs.link_name(f"{f}/device") == vf.pf_pci]
        links = [f"{f}/master" if netdevs.bond_of(f) else f for f in folders]
        if not links or not all(map(netdevs.has_no_link, links)):
            return Condition()
        if links == folders and _switched_off(folders):
            return _switched_off_uplink(vf)
        name = netdevs.bond_of(folders[0]) or os.path.basename(folders[0])
        fault = f"its PF's netdev {name} has no link: check the cable and the switch port"
        return Condition(fault, unplugged=True, useless=True)


def _switched_off(folders: list[str]) -> bool:
    visible = list(filter(os.path.isdir, folders))
    return bool(visible) and not any(map(netdevs.is_up, visible))


def _switched_off_uplink(vf: Hca) -> Condition:
    fault = f"its PF's netdev is down: ip link set {vf.pf_netdevs[0]} up"
    return Condition(fault, switched_off=True, unplugged=True)


def _unreadable(error: OSError) -> str:
    return f"its port state cannot be read: {error.strerror}"
