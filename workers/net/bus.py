"""Finds the cards that the pools of network functions could select from."""

from collections.abc import Iterable, Sequence

from devwarden.workers.adapter.function import FunctionPaths, paths_of
from devwarden.workers.adapter.rules import Rule, selects_vendor
from devwarden.workers.host import pci, sysfs

# These are the first two digits of a PCI class.
NETWORK, ACCELERATOR = "02", "12"


class CardFinder:
    """Only a new or replaced function costs more than listing one folder."""

    def __init__(self, tree: sysfs.Tree, earlier: Iterable[str]) -> None:
        """`earlier` has the PFs that the last scanner has handed on."""
        # A pool could select from the PFs with these addresses.
        self.selectable: tuple[str, ...] = ()
        self.followed = set(earlier)
        self._bus = pci.Bus(tree, 0, (NETWORK, ACCELERATOR))
        self._wanted: list[Rule] = []

    def may_be_card(self, event: dict[str, str]) -> bool:
        """Return whether a uevent of the PCI bus could add or remove a card."""
        # At "add", a VF has no link to its PF yet, and would be taken for a card.
        return bool(self._wanted) and event.get("ACTION") in ("bind", "remove")

    def scan(self, rules: Sequence[Rule]) -> list[FunctionPaths]:
        """Return the physical functions, with or without a driver.

        One that no pool wants any more is still returned, so that its worker says why its
        functions are left out. They would otherwise seem to have vanished.
        """
        self._wanted = [rule for rule in rules if not (rule.rdma or rule.unserved)]
        found = self._bus.scan() if self._wanted else {}
        self.selectable = tuple(address for address, ids in found.items() if self._is_wanted(*ids))
        self.followed.update(self.selectable)
        folders = (sysfs.link_target(f"{self._bus.folder}/{a}") for a in sorted(self.followed))
        found_paths = (paths_of(folder) for folder in folders if folder)
        return [paths for paths in found_paths if paths.function == paths.physical]

    def _is_wanted(self, pci_class: str, vendor: str) -> bool:
        is_accelerator = pci_class.startswith(ACCELERATOR)
        # Some GPUs have the class of accelerators, so only a pool for those may bring a worker.
        alike = (r for r in self._wanted if (r.device_type == "accelerator") == is_accelerator)
        return any(selects_vendor(rule, vendor) for rule in alike)
