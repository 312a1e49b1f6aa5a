"""Where each HCA sits, found from names and links alone."""

import os
from collections.abc import Iterable
from contextlib import suppress

from devwarden.workers.adapter.function import FunctionPaths, paths_of
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.host.sysfs import follow

CLASS = "/sys/class/infiniband"
VERBS_CLASS = "/sys/class/infiniband_verbs"


def locate(tree: sysfs.Tree, name: str) -> FunctionPaths:
    return paths_of(follow(tree.path(f"{CLASS}/{name}/device")), name)


def parent_netdev(tree: sysfs.Tree, name: str) -> tuple[str, str]:
    """Return the netdev that a soft-RoCE HCA runs on, and its device's folder. Each may be ""."""
    parent = sysfs.read(tree.path(f"{CLASS}/{name}/parent"))
    return parent, parent and follow(tree.path(f"{netdevs.CLASS}/{parent}/device"))


def hidden_hcas(tree: sysfs.Tree, visible: Iterable[FunctionPaths]) -> list[FunctionPaths]:
    """Find the HCAs that are in pods, by their uverbs devices, which no network namespace hides."""
    folder, seen = tree.path(VERBS_CLASS), {paths.device for paths in visible}
    targets = (sysfs.link_target(f"{folder}/{node}") for node in sysfs.names(folder))
    devices = {target.rpartition("/infiniband_verbs/")[0] for target in targets}
    return [paths for paths in map(paths_of, sorted(devices - seen)) if paths.function]


class HcaFinder:
    """Finds all HCAs by name. Only a new or replaced entry costs more than listing one folder."""

    def __init__(self, tree: sysfs.Tree) -> None:
        self._tree = tree
        self._known: dict[tuple[str, int], FunctionPaths] = {}
        self._changed_at = 0

    def scan(self) -> dict[str, FunctionPaths]:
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
