"""Where each HCA sits, found from names and links alone."""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import follow

CLASS = "/sys/class/infiniband"
VERBS_CLASS = "/sys/class/infiniband_verbs"


class HcaPaths(Struct, frozen=True):
    """Holds an HCA's resolved sysfs folders. Each is "" where there is none."""

    # The `device` link leads here: to a PCI function, or to an SF beneath one.
    device: str
    function: str
    # This is the function itself, or the PF if the function is a VF.
    physical: str
    # This names the card that all its functions share: "0000:3b:00". A virtual HCA is its own card.
    adapter: str

    @property
    def key(self) -> str:
        """Return an ID that survives renames and reboots, for a device on PCI."""
        pci = os.path.basename(self.function)
        sf = sysfs.read(f"{self.device}/sfnum") if self.device != self.function else ""
        return f"{pci}-sf{sf}" if sf else pci


def paths_of(device: str, name: str = "") -> HcaPaths:
    function = sysfs.pci_function(device)
    physical = function and (follow(f"{function}/physfn") or function)
    adapter = os.path.basename(physical).rpartition(".")[0] or name
    return HcaPaths(device, function, physical, adapter)


def locate(tree: sysfs.Tree, name: str) -> HcaPaths:
    return paths_of(follow(tree.path(f"{CLASS}/{name}/device")), name)


def hidden_hcas(tree: sysfs.Tree, visible: Iterable[HcaPaths]) -> list[HcaPaths]:
    """Find the HCAs that are in pods, by their uverbs devices, which no network namespace hides."""
    folder, seen = tree.path(VERBS_CLASS), {paths.device for paths in visible}
    targets = (sysfs.link_target(f"{folder}/{node}") for node in sysfs.names(folder))
    devices = {target.rpartition("/infiniband_verbs/")[0] for target in targets}
    return [paths for paths in map(paths_of, sorted(devices - seen)) if paths.function]


class HcaFinder:
    """Finds all HCAs by name. Only a new or replaced entry costs more than listing one folder."""

    def __init__(self, tree: sysfs.Tree) -> None:
        self._tree = tree
        self._known: dict[tuple[str, int], HcaPaths] = {}
        self._changed_at = 0

    def scan(self) -> dict[str, HcaPaths]:
        folder = self._tree.path(CLASS)
        if not self._tree.real:
            # A disk, unlike sysfs, gives a new entry the inode of one that was just removed.
            with suppress(OSError):
                last, self._changed_at = self._changed_at, os.stat(folder).st_ctime_ns
                self._known = self._known if last == self._changed_at else {}
        found = sysfs.entries(folder)
        located = {entry: self._known.get(entry) or locate(self._tree, entry[0]) for entry in found}
        # An HCA's `device` link appears just after the HCA does.
        self._known = {entry: paths for entry, paths in located.items() if paths.device}
        return {name: paths for (name, _), paths in located.items()}
