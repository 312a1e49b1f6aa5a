"""The HCAs of one adapter, including those that are in a pod or between two drivers."""

import os
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from devwarden.proto.grouping import grouped
from devwarden.workers.adapter.function import FunctionPaths, paths_of, with_vfs_and_sfs
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.rdma.hca import Hca
from devwarden.workers.rdma.layout import CLASS, VERBS_CLASS, HcaFinder, locate
from devwarden.workers.rdma.survey import Survey


class HcaTracker:
    """Tracks which HCAs a card has, and where each is. Its tables are keyed by HCA key."""

    def __init__(self, tree: sysfs.Tree, remembered: Iterable[Hca]) -> None:
        # This holds every HCA seen in this boot whose PCI function is still there.
        self.known = {hca.key: hca for hca in remembered}
        self.present: dict[str, Hca] = {}
        # These HCAs are in another network namespace.
        self.moved: dict[str, Hca] = {}
        # These VFs and SFs have no HCA just now, and no other driver has taken them.
        self.unbound: dict[str, Hca] = {}
        self._tree = tree
        self._finder = HcaFinder(tree)
        self._lister = netdevs.Lister()
        # For each present HCA, this holds its paths and the names of the SMIs beside it.
        self._found_at: dict[str, tuple[FunctionPaths, list[str]]] = {}
        # The scanner has seen these names, but the last refresh did not find them.
        self._awaited: set[str] = set()

    def refresh(
        self, adapter: str, names: Sequence[str], functions: Sequence[str], rules: Sequence[Rule]
    ) -> None:
        """Find the card's HCAs. `names` and `functions` are the scanner's HCAs and PF folders."""
        survey = Survey(self._tree, rules, self._lister)
        self._find_present(self._locate_all(adapter, names), survey)
        smis = (name for _, beside in self._found_at.values() for name in beside)
        self._awaited = set(names).difference((hca.name for hca in self.present.values()), smis)
        self.moved = {}
        absent = {
            key: hca
            for key, hca in self.known.items()
            if key not in self.present and hca.device and self._tree.exists(hca.device)
        }
        # An HCA in a pod can be on any function that shows none, even if it has never been seen.
        devices = {each for pf in functions for each in with_vfs_and_sfs(self._tree.path(pf))}
        devices -= {paths.device for paths, _ in self._found_at.values()}
        devices |= {self._tree.path(hca.device) for hca in absent.values()}
        for paths in map(paths_of, sorted(devices)):
            last = absent.get(paths.key)
            name = self._hidden_name(paths)
            if paths.key not in self.present and (name or self._looks_moved(paths, last)):
                pf = self.present.get(os.path.basename(paths.physical))
                self.moved[paths.key] = survey.describe_moved(name, paths, last, pf)
        self.unbound = {
            key: hca
            for key, hca in absent.items()
            if key not in self.moved and self.may_return(hca)
        }
        self.known = absent | self.moved | self.present

    def outdated(self, keys: Iterable[str], rules: Sequence[Rule]) -> bool:
        """Return whether a refresh would find any of these HCAs changed. Read no others."""
        survey = Survey(self._tree, rules, self._lister)
        for key in keys:
            if hca := self.present.get(key):
                paths, smis = self._found_at[key]
                if replace(survey.describe(hca.name, paths, hca, smis), key=key) != hca:
                    return True
            elif hca := self.known.get(key):
                paths = paths_of(self._tree.path(hca.device))
                moved = bool(self._hidden_name(paths) or self._looks_moved(paths, hca))
                if moved != (key in self.moved) or not self._tree.exists(hca.device):
                    return True
                if key in self.unbound and not self.may_return(hca):
                    return True  # Another driver has taken it.
        return False

    def any_has_returned(self) -> bool:
        """Return whether a missing HCA is back. The scanner can miss a quick reload of a driver."""
        return any(map(self._is_visible, self._awaited))

    def may_return(self, hca: Hca) -> bool:
        """Return whether a VF or SF without an HCA may just be in the middle of a rebind."""
        function = sysfs.pci_function(self._tree.path(hca.device))
        ours = sysfs.link_name(f"{function}/driver") in ("", hca.driver)
        return hca.is_vf_or_sf and ours and self._tree.exists(hca.device) and not self._reused(hca)

    def _locate_all(self, adapter: str, names: Sequence[str]) -> dict[str, FunctionPaths]:
        located = {name: locate(self._tree, name) for name in names if self._is_visible(name)}
        if sum(paths.adapter == adapter for paths in located.values()) < len(names):
            # Scan without waiting for the scanner, so that a rename never looks like a removal.
            located = self._finder.scan()
        return {name: paths for name, paths in located.items() if paths.adapter == adapter}

    def _find_present(self, located: dict[str, FunctionPaths], survey: Survey) -> None:
        smis: dict[str, list[str]] = {}
        for device, names in grouped(located, lambda name: located[name].device).items():
            # An SMI manages its card's ports. It has no uverbs, so no job can use it by itself.
            if device and (len(names) > 1 or names[0].startswith("smi")):
                bare = [n for n in names if not survey.nodes(n, located[n], "infiniband_verbs")]
                smis[device] = [n for n in bare if bare != names or n.startswith("smi")]
        self.present, self._found_at = {}, {}
        for name, paths in located.items():
            beside = smis.get(paths.device, [])
            if name in beside:
                continue
            key = paths.key
            if key in self.present:
                key = f"{key}-{name}"
            hca = survey.describe(name, paths, self.known.get(key), beside)
            hca = replace(hca, key=key) if paths.function else hca
            if self._is_visible(name):
                self.present[hca.key], self._found_at[hca.key] = hca, (paths, beside)

    def _hidden_name(self, paths: FunctionPaths) -> str:
        """Return the name that a uverbs device gives its HCA, if that HCA is not visible here."""
        folder = f"{paths.device}/infiniband_verbs"
        names = (sysfs.read(f"{folder}/{node}/ibdev") for node in sysfs.names(folder))
        return next((name for name in names if name and not self._is_visible(name)), "")

    def _looks_moved(self, paths: FunctionPaths, last: Hca | None) -> bool:
        """Detect a move to another namespace at the moment when the HCA has no uverbs device."""
        # The kernel removes this folder with its last entry, but only hides a moved entry.
        folder = f"{paths.device}/infiniband"
        if not sysfs.is_folder(folder) or sysfs.names(folder):
            return False
        if paths.device != paths.physical:
            return True
        # VFs are moved all the time. A PF seldom is, so it needs more evidence.
        return bool(
            last and last.uverbs and self._tree.exists(last.uverbs) and not self._reused(last)
        )

    def _reused(self, hca: Hca) -> bool:
        """Return whether the HCA's uverbs node now belongs to another device, on any adapter."""
        node = self._tree.path(f"{VERBS_CLASS}/{os.path.basename(hca.uverbs)}")
        target = sysfs.link_target(node) if hca.uverbs else ""
        return bool(target) and not target.startswith(f"{self._tree.path(hca.device)}/")

    def _is_visible(self, name: str) -> bool:
        return self._tree.exists(f"{CLASS}/{name}")
