"""Accounts for the second PF of a bond, which has no HCA but can have VFs."""

from collections.abc import Collection, Iterable, Iterator

from devwarden.proto.devices import Skipped
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.rdma.hca import Hca


def bonded_pfs(tree: sysfs.Tree, hcas: Iterable[Hca], seen: Collection[str]) -> Iterator[Skipped]:
    """Yield the PFs for which another PF's HCA works. `seen` has the keys that have had an HCA.

    In a bond that the card does not offload, each PF keeps its HCA, and one that goes has failed.
    """
    for hca in (each for each in hcas if each.role == "pf"):
        for bond in hca.bonds:
            for member in sysfs.read(tree.path(f"{netdevs.CLASS}/{bond}/bonding/slaves")).split():
                pci = sysfs.link_name(tree.path(f"{netdevs.CLASS}/{member}/device"))
                is_sibling = pci != hca.pci and pci[:-1] == hca.pci[:-1]
                if is_sibling and (pci not in seen or "_bond_" in hca.name):
                    yield Skipped(pci, pci, f"it is in {bond}, and {hca.name} is the HCA of both")
