"""Keeps a static pod's emptyDir volumes when the pod gets a new UID, as it does after a reboot.

The kubelet deletes the volumes of a UID that has no manifest. So once it has set a volume up, the
folder is moved into a store and a link is left in its place. Containers do not notice, and the
kubelet deletes only the link. Later runs of the same manifest mount the store as a hostPath.
"""

import ctypes
import hashlib
import json
import os
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from devwarden.workers.static_pods import manifest
from devwarden.workers.static_pods.manifest import Manifest, field

# In the kubelet's folder, since a volume that is in use can move only within its file system.
FOLDER = "devwarden-empty-dirs"
# devwarden-static-pods.service reads no config, so it finds stores only in this kubelet's folder.
USUAL_ROOT = "/var/lib/kubelet"
_PLUGIN = "kubernetes.io~empty-dir"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Record(Struct, frozen=True):
    """Whose volumes a store has. This is a stored format."""

    version: Literal[1]
    pod: str
    # Of the manifest that they belong to. Empty: they are deleted once no pod uses them.
    digest: str
    # The UID of the pod that they were moved from, and of the last that had them as hostPaths.
    linked_by: str
    mounted_by: str


class Run(NamedTuple):
    """A pod that the kubelet has admitted."""

    manifest: Manifest
    uid: str
    # The store that its published file names, if any.
    store: str
    # False: its volumes are left to the kubelet, unless it has a store already.
    needs_store: bool
    finished: bool


class _Summary(NamedTuple):
    """What a manifest means for its volumes."""

    digest: str
    in_memory: frozenset[str]
    can_finish: bool


@lru_cache(maxsize=256)
def _summarize(text: str) -> _Summary:
    root = manifest.parse("", text)
    volumes = field(root, "spec", "volumes").items()
    in_memory = (field(v, "name").text() for v in volumes if field(v, "emptyDir", "medium").text())
    return _Summary(
        hashlib.sha256(json.dumps(root.plain(), sort_keys=True).encode()).hexdigest(),
        frozenset(in_memory),
        field(root, "spec", "restartPolicy").text() in ("OnFailure", "Never"),
    )


def digest(pod: Manifest) -> str:
    """Return a hash of the manifest that its comments and its layout do not change."""
    return _summarize(pod.text).digest


class EmptyDirs:
    """The stores, each with the volumes of one pod. Its methods raise OSError."""

    def __init__(self, kubelet_root: str) -> None:
        """With an empty `kubelet_root` there are no stores."""
        self.kubelet_root = kubelet_root

    @property
    def is_in_usual_root(self) -> bool:
        return self._path() == os.path.realpath(USUAL_ROOT)

    def records(self) -> dict[str, Record]:
        """Return the record of each store. A store whose record makes no sense is left alone."""
        found = {}
        for store in _names(self._path(FOLDER)) if self.kubelet_root else ():
            with (
                suppress(FileNotFoundError, NotADirectoryError, msgspec.MsgspecError),
                open(self._path(FOLDER, store, "record.json"), "rb") as file,
            ):
                found[store] = msgspec.json.decode(file.read(), type=Record)
        return found

    def find(self, pod: Manifest) -> str:
        """Return the store that an earlier run of this manifest has left, or ""."""
        own = ((store, r) for store, r in self.records().items() if r.pod == pod.pod)
        return next((store for store, record in own if record.digest == digest(pod)), "")

    def volumes(self, store: str) -> dict[str, str]:
        """Return the path of each volume in the store, by its name."""
        paths = {name: self._kept(store, name) for name in _names(self._kept(store))}
        # A link is left of a move that was cut short.
        return {name: path for name, path in paths.items() if not os.path.islink(path)}

    def keep(self, run: Run, records: dict[str, Record]) -> None:
        """Move the pod's new volumes into its store, and give up the stores that it replaces."""
        if not self.kubelet_root or run.uid not in _names(self._path("pods")):
            return
        summary, pod = _summarize(run.manifest.text), run.manifest.pod
        own = {store: record for store, record in records.items() if record.pod == pod}
        store = run.store or self._begun_for(run.uid, own)
        new = [name for name in self._ready(run.uid) if name not in summary.in_memory]
        # A pod that always restarts shows as finished only while the node shuts down.
        is_over = run.finished and summary.can_finish
        for other, record in own.items():
            if is_over or (other != store and (store or new or record.digest != summary.digest)):
                self._write(other, replace(record, digest=""), record)
        if is_over or not (store or (new and run.needs_store)):
            return
        store = store or os.urandom(8).hex()
        old = own.get(store)
        record = old or Record(1, pod, "", linked_by=run.uid, mounted_by="")
        mounted_by = run.uid if run.store else record.mounted_by
        self._write(store, replace(record, digest=summary.digest, mounted_by=mounted_by), old)
        for name in new:
            self._move(self._volume(run.uid, name), self._kept(store, name))

    def give_up_others(self, pods: Container[str], records: dict[str, Record]) -> None:
        """Mark the volumes of all pods but these for deletion."""
        for store, record in records.items():
            if record.pod not in pods:
                self._write(store, replace(record, digest=""), record)

    def delete_unused(self) -> None:
        """Hand each store that is given up, and out of use, to the kubelet to delete.

        It clears a folder in `pods` that is no pod's. Unlike us, it may delete any user's files.
        """
        for store, record in self.records().items():
            if record.digest or self._is_linked(store, record):
                continue
            if record.mounted_by not in os.listdir(self._path("pods")):
                os.rename(self._path(FOLDER, store), self._path("pods", f"devwarden-{store}"))

    def _begun_for(self, uid: str, records: dict[str, Record]) -> str:
        """Return the store that this pod has links to, or that still waits for its volumes."""
        for store, record in records.items():
            if record.linked_by == uid and (
                self._is_linked(store, record) or (record.digest and not self.volumes(store))
            ):
                return store
        return ""

    def _ready(self, uid: str) -> list[str]:
        """Return the volumes that the kubelet has finished setting up, and that it still has."""
        return [
            name
            for name in _names(self._volume(uid))
            if not os.path.islink(self._volume(uid, name))
            and os.path.exists(self._path("pods", uid, "plugins", _PLUGIN, name, "ready"))
        ]

    def _is_linked(self, store: str, record: Record) -> bool:
        return any(
            os.path.realpath(self._volume(record.linked_by, name)) == path
            for name, path in self.volumes(store).items()
        )

    def _write(self, store: str, record: Record, old: Record | None) -> None:
        if record == old:
            return
        folder = self._path(FOLDER, store)
        for path in (self._path(FOLDER), folder, self._kept(store)):
            os.makedirs(path, 0o700, exist_ok=True)
        with open(f"{folder}/.draft", "wb") as file:
            file.write(msgspec.json.encode(record))
            file.flush()
            os.fsync(file.fileno())
        os.rename(f"{folder}/.draft", f"{folder}/record.json")
        _sync(folder)

    @staticmethod
    def _move(volume: str, kept: str) -> None:
        """Swap the folder for a link in one step, so that the kubelet never finds it missing."""
        if not os.path.islink(kept):
            os.symlink(kept, kept)
        swap = ctypes.CDLL(None, use_errno=True).renameat2
        if swap(_AT_FDCWD, os.fsencode(volume), _AT_FDCWD, os.fsencode(kept), _RENAME_EXCHANGE):
            raise OSError(number := ctypes.get_errno(), os.strerror(number), volume)
        _sync(os.path.dirname(kept))

    def _volume(self, uid: str, *name: str) -> str:
        return self._path("pods", uid, "volumes", _PLUGIN, *name)

    def _kept(self, store: str, *name: str) -> str:
        return self._path(FOLDER, store, "data", *name)

    def _path(self, *names: str) -> str:
        return os.path.join(os.path.realpath(self.kubelet_root), *names)


def _names(folder: str) -> list[str]:
    """Only a folder that is missing counts as empty, and not one that cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
