"""Finds the ConnectX slots that manage a node's NVLink switches, and so reach no other node."""

import os
from collections.abc import Iterable

from devwarden.workers.adapter.rules import NVLINK_MARK
from devwarden.workers.host import pci, sysfs
from devwarden.workers.rdma.hca import Hca


def read_marks(tree: sysfs.Tree, hcas: Iterable[Hca], known: dict[str, bool]) -> dict[str, bool]:
    """Return whether each function of the slot has the mark in its VPD. Not all of them carry it.

    Reading VPD enters the firmware and is slow, so no function in `known` is read again.
    """
    marks = dict(known)
    for hca in hcas:
        if hca.role == "pf" and hca.vendor == pci.MELLANOX and not hca.ethernet:
            slot = tree.path(hca.device).rpartition(".")[0]
            for function in (f"{slot}.{number}" for number in range(8)):
                address = os.path.basename(function)
                if address in marks or any(marks.values()) or sysfs.link_name(f"{function}/physfn"):
                    continue
                if sysfs.is_folder(function):
                    marks[address] = NVLINK_MARK.encode() in pci.vpd(function)
    return marks
