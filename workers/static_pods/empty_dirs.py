"""Keeps a static pod's emptyDir volumes when the pod gets a new UID, as it does after a reboot.

The kubelet deletes the volumes of a UID that has no manifest. So once it has set a volume up, the
folder is moved into a store and a link is left in its place. Containers do not notice, and the
kubelet deletes only the link. Later runs of the same manifest mount the store as a hostPath.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.atomic import replace_file
from devwarden.workers.static_pods.manifest import Manifest

# This is in the kubelet's folder, since a volume in use can move only within its file system.
FOLDER = "devwarden-empty-dirs"
_PLUGIN = "kubernetes.io~empty-dir"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Owner(Struct, frozen=True):
    """Says whose volumes a store has. This is a stored format."""

    version: Literal[1]
    pod: str
    # This is their manifest's digest. If it is empty, they are deleted once no pod uses them.
    digest: str
    # These are the UIDs of the pod that they came from, and of the last that mounted them.
    linked_by: str
    mounted_by: str


class EmptyDirs:
    """Manages the stores, each with the volumes of one pod. Its methods raise OSError."""

    def __init__(self, kubelet_root: str) -> None:
        """With an empty `kubelet_root` there are no stores."""
        self.kubelet_root = kubelet_root

    def owners(self) -> dict[str, Owner]:
        """Return the owner of each store. A store whose file makes no sense is left alone."""
        found = {}
        for store in _names(self._path(FOLDER)) if self.kubelet_root else ():
            with (
                suppress(FileNotFoundError, NotADirectoryError, msgspec.MsgspecError),
                open(self._path(FOLDER, store, "record.json"), "rb") as file,
            ):
                found[store] = msgspec.json.decode(file.read(), type=Owner)
        return found

    def find(self, manifest: Manifest) -> str:
        """Return the store that an earlier run of this manifest has left, or ""."""
        return next(
            (s for s, owner in self.owners().items() if owner.digest == manifest.digest), ""
        )

    def volumes(self, store: str) -> dict[str, str]:
        """Return the path of each volume in the store, by its name."""
        paths = {name: self._kept(store, name) for name in _names(self._kept(store))}
        # A link is left of a move that was cut short.
        return {name: path for name, path in paths.items() if not os.path.islink(path)}

    def has_pod(self, uid: str) -> bool:
        """Return whether the kubelet has a folder for the pod, as it does until that has ended."""
        return bool(self.kubelet_root and uid) and os.path.isdir(self._path("pods", uid))

    def keep(self, manifest: Manifest, uid: str, mounted: str) -> None:
        """Move a pod's new volumes into its store. `mounted` is the store that its file names."""
        if not self.has_pod(uid):
            return
        owners = self.owners()
        store = mounted or self._begun_for(uid, owners)
        new = [name for name in self._ready(uid) if name not in manifest.volumes_in_memory]
        if not (store or new):
            return
        store = store or os.urandom(8).hex()
        old = owners.get(store)
        owner = old or Owner(1, manifest.pod, "", linked_by=uid, mounted_by="")
        mounted_by = uid if mounted else owner.mounted_by
        self._write(store, replace(owner, digest=manifest.digest, mounted_by=mounted_by), old)
        for name in new:
            self._move(self._volume(uid, name), self._kept(store, name))
        for other, owner in owners.items():
            if other != store and owner.digest == manifest.digest:
                self._write(other, replace(owner, digest=""), owner)

    def give_up(self, is_wanted: Callable[[Owner], bool]) -> None:
        """Mark for deletion each store that no pod wants any more."""
        for store, owner in self.owners().items():
            if not is_wanted(owner):
                self._write(store, replace(owner, digest=""), owner)

    def delete_unused(self) -> None:
        """Hand each store that is given up, and out of use, to the kubelet to delete.

        It clears a folder in `pods` that is no pod's. Unlike us, it may delete any user's files.
        """
        for store, owner in self.owners().items():
            if owner.digest or self._is_linked(store, owner):
                continue
            if owner.mounted_by not in os.listdir(self._path("pods")):
                os.rename(self._path(FOLDER, store), self._path("pods", f"devwarden-{store}"))

    def _begun_for(self, uid: str, owners: dict[str, Owner]) -> str:
        """Return the store that this pod has links to, or that still waits for its volumes."""
        for store, owner in owners.items():
            if owner.linked_by == uid and (
                self._is_linked(store, owner) or (owner.digest and not self.volumes(store))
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

    def _is_linked(self, store: str, owner: Owner) -> bool:
        return any(
            os.path.realpath(self._volume(owner.linked_by, name)) == path
            for name, path in self.volumes(store).items()
        )

    def _write(self, store: str, owner: Owner, old: Owner | None) -> None:
        if owner == old:
            return
        folder = self._path(FOLDER, store)
        for path in (self._path(FOLDER), folder, self._kept(store)):
            os.makedirs(path, 0o700, exist_ok=True)
        replace_file(f"{folder}/record.json", msgspec.json.encode(owner), 0o600)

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
