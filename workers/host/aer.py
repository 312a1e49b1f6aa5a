"""Reads PCIe's error counters. The kernel keeps them itself, so a read touches no hardware."""

import re
from collections.abc import Iterable, Iterator

from devwarden.proto.kernel_log import KernelEventKind
from devwarden.workers.host import sysfs

_FILES: dict[KernelEventKind, str] = {
    "pcie_corrected": "aer_dev_correctable",
    "pcie_nonfatal": "aer_dev_nonfatal",
    "pcie_fatal": "aer_dev_fatal",
}
_TOTAL = re.compile(r"^TOTAL_ERR_\w+ (\d{1,20})$", re.MULTILINE)


def with_bridges(function: str) -> dict[str, str]:
    """Return the folders of a function and of the bridges above it, by PCI address.

    `function` is a resolved folder. An error is counted and logged for the port that saw it.
    """
    parts = function.split("/")
    named = ((n, part) for n, part in enumerate(parts, 1) if sysfs.PCI_ADDRESS.fullmatch(part))
    return {address: "/".join(parts[:n]) for n, address in named}


class AerCounters:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, KernelEventKind], int] = {}

    def risen(self, functions: Iterable[str]) -> Iterator[tuple[str, KernelEventKind]]:
        """Yield where each kind of error has been counted since the last call."""
        last, self._totals = self._totals, {}
        folders = {address: f for each in functions for address, f in with_bridges(each).items()}
        for address, folder in folders.items():
            for kind, name in _FILES.items():
                if not (found := _TOTAL.search(sysfs.read(f"{folder}/{name}"))):
                    continue
                self._totals[address, kind] = total = int(found[1])
                if total > last.get((address, kind), total):
                    yield address, kind
