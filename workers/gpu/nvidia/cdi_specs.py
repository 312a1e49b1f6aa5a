"""Reads the Container Toolkit's CDI specs as the container runtime would, and sees if they hold.

A spec is made for one driver and one numbering of the cards. After an upgrade it names libraries
that have gone, and no container can start with it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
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


class SpecReader:
    """Parses a file only when it has changed."""

    def __init__(self, tree: sysfs.Tree) -> None:
        self._tree = tree
        # This holds each file's stamp and entries, by its path.
        self._files: dict[str, tuple[object, list[_Entry]]] = {}

    def devices(self, setup: RuntimeSetup) -> dict[str, SpecDevice]:
        """Return the devices by UUID. A later folder wins, and two files in one folder clash."""
        last, self._files = self._files, {}
        found: dict[str, _Entry | None] = {}
        for folder in self._folders(setup.cdi_dirs or _FOLDERS):
            here: dict[str, _Entry | None] = {}
            for name in sysfs.names(folder):
                if name.endswith((".json", ".yaml")) and not name.startswith("devwarden.local-"):
                    for entry in self._read(path := f"{folder}/{name}", last.get(path)):
                        here[entry.uuid] = None if entry.uuid in here else entry
            found |= here
        needs = {path for entry in found.values() if entry for path in entry.needs}
        gone = {path for path in needs if not os.path.exists(self._tree.path(path))}
        return {uuid: _device(entry, gone, setup) for uuid, entry in found.items()}

    def preferred_folder(self, setup: RuntimeSetup) -> str:
        """Return the folder whose specs win."""
        return self._tree.path((setup.cdi_dirs or _FOLDERS)[-1].replace("/var/run", "/run"))

    def _folders(self, folders: Sequence[str]) -> list[str]:
        # Under another host root, the link from /var/run to /run may be missing.
        both = (each for folder in folders for each in (folder.replace("/var/run", "/run"), folder))
        return list(dict.fromkeys(os.path.realpath(self._tree.path(each)) for each in both))

    def _read(self, path: str, last: tuple[object, list[_Entry]] | None) -> list[_Entry]:
        stamp = file_stamp(path)
        if not last or last[0] != stamp:
            last = stamp, []
            with suppress(BadFile):  # The runtime passes over such a file too.
                last = stamp, list(_entries(path))
        self._files[path] = last
        return last[1]


def _device(entry: _Entry | None, gone: set[str], setup: RuntimeSetup) -> SpecDevice:
    if not entry:
        return SpecDevice((), "two CDI specs in one folder name it; remove the older one")
    if entry.is_recent and setup.reads_only_old_cdi:
        return SpecDevice(entry.nodes, _TOO_NEW)
    if lost := gone.intersection(entry.needs):
        wrong = f"its CDI spec needs {clipped(min(lost), 120)}, which is missing"
        return SpecDevice(entry.nodes, f"{wrong}; {REFRESH}")
    return SpecDevice(entry.nodes)
