"""The folder that the kubelet reads its static pods from. A reboot empties it.

The kubelet makes a pod's UID from its manifest and that file's path. So a file that is written
again under its own name leaves an unchanged pod running, and a new name makes a new pod.
"""

import fcntl
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from devwarden.proto.documents import BadFile, read_verbatim
from devwarden.workers.static_pods import manifest
from devwarden.workers.static_pods.empty_dirs import EmptyDirs, digest
from devwarden.workers.static_pods.manifest import Manifest

FOLDER = "/run/devwarden-static-pods"
TRIAL = ".trial"
_MARK = "# devwarden: "


class _Origin(Struct, frozen=True):
    """The first line of a file whose emptyDir volumes are hostPaths. This is a stored format."""

    version: Literal[1]
    store: str
    # The manifest as the operator wrote it.
    text: str


def file_name(source: str, serial: int) -> str:
    return f"{source}.{serial}" if serial > 1 else source


class Published:
    """The folder, locked so that only one process changes it. Its methods raise OSError."""

    def __init__(self, path: str, empty_dirs: EmptyDirs) -> None:
        """Raise BlockingIOError while another process has it."""
        self._path = path
        self.empty_dirs = empty_dirs
        # By file name: the store of volumes that the file names.
        self.stores: dict[str, str] = {}
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # By file name, without trials.
            self.manifests: dict[str, Manifest] = {}
            for name in self._names():
                if name.endswith(TRIAL):
                    self.remove(name)
                else:
                    self.manifests[name] = self._read(name)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    def is_current(self) -> bool:
        """False once someone else has added or removed a file, or replaced the folder."""
        names = {name for name in self._names() if not name.endswith(TRIAL)}
        same = os.path.samestat(os.stat(self._path), os.fstat(self._lock))
        return same and names == self.manifests.keys()

    def by_source(self, sources: Mapping[str, Manifest | None]) -> dict[str, str]:
        """Which file stands for which source: by its pod if that is in one, or else by name."""
        with_pod = {each.pod: source for source, each in sources.items() if each}
        found = {with_pod[m.pod]: name for name, m in self.manifests.items() if m.pod in with_pod}
        for name in sorted(self.manifests.keys() - found.values()):
            found[name if (stem := re.sub(r"\.\d+$", "", name)) in found else stem] = name
        return found

    def put(self, name: str, new: Manifest) -> None:
        """Publish a pod with the volumes that its last run has left, unless it is an edit."""
        if name not in self.manifests:
            store = self.empty_dirs.find(new)
        elif (store := self.stores.get(name, "")) and digest(new) != digest(self.manifests[name]):
            store = ""
        text = new.text
        if store:
            origin = json.dumps(msgspec.to_builtins(_Origin(1, store, text)))
            text = manifest.with_host_paths(text, self.empty_dirs.volumes(store))
            text = f"{_MARK}{origin}\n{text}"
        self.write(name, text)
        self.manifests[name], self.stores[name] = new, store

    def write(self, name: str, text: str) -> None:
        draft = os.path.join(self._path, ".draft")  # The kubelet skips hidden files.
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        os.rename(draft, os.path.join(self._path, name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self._path, name))
        self.manifests.pop(name, None)
        self.stores.pop(name, None)

    def _names(self) -> list[str]:
        with os.scandir(self._path) as entries:
            names = [entry.name for entry in entries if entry.is_file()]
        return [name for name in names if name[0] != "." and name.isprintable()]

    def _read(self, name: str) -> Manifest:
        path = os.path.join(self._path, name)
        origin = _origin(path)
        self.stores[name] = origin.store if origin else ""
        try:
            text = origin.text if origin else read_verbatim(path)
            return manifest.summarize(manifest.parse(name, text), text)
        except BadFile:
            return Manifest("", "")


def _origin(path: str) -> _Origin | None:
    with suppress(OSError, msgspec.MsgspecError), open(path, "rb") as file:
        if file.read(len(_MARK)) == _MARK.encode():
            return msgspec.json.decode(file.readline(), type=_Origin)
    return None
