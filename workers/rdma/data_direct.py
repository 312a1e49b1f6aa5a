"""Finds the DMA function through which a ConnectX-8 reaches its GPU on a Grace machine.

The card's ports lie under another root complex than that GPU, and the DMA function beside it.
All functions of one card have the same value under the keyword V3 in their VPD.
"""

from collections.abc import Iterable

from devwarden.workers.adapter.function import paths_of
from devwarden.workers.host import pci, sysfs
from devwarden.workers.rdma.hca import Hca

# These are the device IDs of ConnectX-8 and ConnectX-9.
_CARDS = ("1023", "1025")


def dma_paths(
    tree: sysfs.Tree, hcas: Iterable[Hca], known: dict[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """Return the PCIe path of each PF's DMA function, by the PF's address. It is () for none.

    Reading VPD enters the firmware and is slow, so no PF in `known` is looked up again.
    """
    paths = dict(known)
    for hca in hcas:
        if hca.vendor == pci.MELLANOX and hca.pf_pci not in paths:
            paths[hca.pf_pci] = _find(tree, paths_of(tree.path(hca.device)).physical)
    return paths


def _find(tree: sysfs.Tree, pf: str) -> tuple[str, ...]:
    functions = pci.dma_functions(tree) if sysfs.hex_id(f"{pf}/device") in _CARDS else []
    if not (card := functions and pci.vpd_value(pf, b"V3")):
        return ()
    return sysfs.pcie_path(next((f for f in functions if pci.vpd_value(f, b"V3") == card), ""))
