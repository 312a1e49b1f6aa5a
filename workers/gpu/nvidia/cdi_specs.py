"""Reads the Container Toolkit's CDI specs as the container runtime would, and sees if they hold.

A spec is made for one driver and one numbering of the cards. After an upgrade it names libraries
that have gone, and no container can start with it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from devwarden.proto.facts import RuntimeSetup
from devwarden.proto.files import yamltree
from devwarden.proto.files.checkpoint import file_stamp
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.proto.files.yamltree import Item
from devwarden.proto.text import clipped
from devwarden.workers.host import sysfs

KIND = "nvidia.com/gpu"
REFRESH = (
    "run `systemctl restart nvidia-cdi-refresh`, "
    "or before toolkit 1.18 `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
)
_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_OWN_NODE = re.compile(r"/dev/nvidia(-caps/nvidia-cap)?\d+")
_TOO_NEW = (
    "the container runtime is too old for the spec's cdiVersion; "
    "upgrade to containerd 1.7.16 or CRI-O 1.30"
)


class SpecDevice(Struct, frozen=True):
    # These are the numbered nodes that the spec gives for it.
    nodes: tuple[str, ...]
    # This says why no container could start with it, and what to do, or is "".
    flaw: str = ""


class _Entry(NamedTuple):
    uuid: str
    nodes: tuple[str, ...]
    # A container can start only if the host has these paths.
    needs: tuple[str, ...]
    # The spec's format is newer than version 0.6.
    is_recent: bool


def _host_path(item: Item) -> str:
    return item.get("hostPath").text() or item.get("path").text()


def _needs(edits: Item) -> Iterator[str]:
    # The runtime looks a node up only if the spec lacks its numbers.
    nodes = (node for node in edits.get("deviceNodes").items() if not node.get("major").text())
    paths = map(_host_path, (*nodes, *edits.get("mounts").items(), *edits.get("hooks").items()))
    # The service has a /tmp of its own, so it cannot see the folder of MPS.
    return (path for path in paths if path.startswith("/") and not path.startswith("/tmp/"))


def _entries(path: str) -> Iterator[_Entry]:
    if KIND not in (text := read_text(path)):
        return
    spec = yamltree.parse(path, text)
    version = tuple(map(int, re.findall(r"[0-9]{1,9}", spec.get("cdiVersion").text())))
    common = tuple(_needs(spec.get("containerEdits")))
    for device in spec.get("devices").items() if spec.get("kind").text() == KIND else ():
        edits, name = device.get("containerEdits"), device.get("name").text()
        if name.startswith(("GPU-", "MIG-")):
            nodes = filter(_OWN_NODE.fullmatch, map(_host_path, edits.get("deviceNodes").items()))
            yield _Entry(name, tuple(sorted(nodes)), (*common, *_needs(edits)), version >= (0, 7))


@lru_cache(maxsize=1024)
def _read(path: str, _stamp: object) -> list[_Entry]:
    """The file's stamp is in the cache's key, so a file is parsed only when it has changed."""
    try:
        return list(_entries(path))
    except BadFile:
        return []  # The runtime passes over such a file too.


def read_devices(tree: sysfs.Tree, setup: RuntimeSetup) -> dict[str, SpecDevice]:
    """Return the devices by UUID. A later folder wins, and two files in one folder clash."""
    found: dict[str, _Entry | None] = {}
    for folder in _resolved(tree, setup.cdi_dirs or _FOLDERS):
        here: dict[str, _Entry | None] = {}
        for name in sysfs.names(folder):
            if name.endswith((".json", ".yaml")) and not name.startswith("devwarden.local-"):
                for entry in _read(path := f"{folder}/{name}", file_stamp(path)):
                    here[entry.uuid] = None if entry.uuid in here else entry
        found |= here
    needs = {path for entry in found.values() if entry for path in entry.needs}
    gone = {path for path in needs if not os.path.exists(tree.path(path))}
    return {uuid: _device(entry, gone, setup) for uuid, entry in found.items()}


def preferred_folder(tree: sysfs.Tree, setup: RuntimeSetup) -> str:
    """Return the folder whose specs win."""
    return tree.path(_in_run((setup.cdi_dirs or _FOLDERS)[-1]))


def _in_run(folder: str) -> str:
    """Under another host root, the link from /var/run to /run may be missing."""
    return re.sub("^/var/run/", "/run/", folder)


def _resolved(tree: sysfs.Tree, folders: Sequence[str]) -> list[str]:
    both = (each for folder in folders for each in (_in_run(folder), folder))
    return list(dict.fromkeys(os.path.realpath(tree.path(each)) for each in both))


def _device(entry: _Entry | None, gone: set[str], setup: RuntimeSetup) -> SpecDevice:
    if not entry:
        return SpecDevice((), "two CDI specs in one folder name it; remove the older one")
    if entry.is_recent and setup.reads_only_old_cdi:
        return SpecDevice(entry.nodes, _TOO_NEW)
    if lost := gone.intersection(entry.needs):
        wrong = f"its CDI spec needs {clipped(min(lost), 120)}, which is missing"
        return SpecDevice(entry.nodes, f"{wrong}; {REFRESH}")
    return SpecDevice(entry.nodes)
