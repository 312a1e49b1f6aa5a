"""Accounts for the PFs that have no HCA, though their VFs have."""

import os
from collections.abc import Iterable, Iterator, Mapping

from devwarden.proto.devices import PARENT, Skipped
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.rdma.hca import Hca
from devwarden.workers.rdma.tracker import HcaTracker


class Parents:
    """A VF that goes while such a PF stays has been destroyed on purpose, and has not failed."""

    def __init__(self, tree: sysfs.Tree) -> None:
        self._tree = tree
        # HCAs have been seen on the VFs or SFs of the PFs with these addresses.
        self._seen: set[str] = set()

    def without_hca(self, tracker: HcaTracker, pf_folders: Iterable[str]) -> Iterator[Skipped]:
        """A PF that has lost its HCA is not among them, unless a bond explains that."""
        self._seen.update(hca.parent for hca in tracker.present.values() if hca.parent)
        there = {os.path.basename(folder) for folder in pf_folders if self._tree.exists(folder)}
        reasons = dict.fromkeys((there & self._seen) - tracker.known.keys(), "it has no HCA")
        for pci, reason in sorted((reasons | dict(self._bonded(tracker.present))).items()):
            yield Skipped(pci, pci, reason, only_as=PARENT)

    def _bonded(self, hcas: Mapping[str, Hca]) -> Iterator[tuple[str, str]]:
        """A card that offloads a bond has one HCA for both its PFs."""
        netdev_class = self._tree.path(netdevs.CLASS)
        for hca in (each for each in hcas.values() if each.role == "pf"):
            for bond in hca.bonds:
                for member in sysfs.read(f"{netdev_class}/{bond}/bonding/slaves").split():
                    pci = sysfs.link_name(f"{netdev_class}/{member}/device")
                    if pci not in hcas and pci[:-1] == hca.pci[:-1]:
                        yield pci, f"it has no HCA, and is in {bond} with {hca.name}"
