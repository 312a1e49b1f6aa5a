"""The folder that the kubelet reads its static pods from. A reboot empties it.

Each file is JSON with a UID that devwarden has chosen, so no file's name plays a part. A file is
never changed: it is removed, and the pod's next run gets a new one.
"""

import fcntl
import os
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from devwarden.proto.atomic import replace_file
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import reading
from devwarden.workers.static_pods.empty_dirs import EmptyDirs
from devwarden.workers.static_pods.manifest import Json, Manifest
from devwarden.workers.static_pods.records import FILE, Record, RecordFile, Run

FOLDER = "/run/devwarden-static-pods"
TRIAL = ".trial"
# The kubelet passes over this key of a file.
_ORIGIN = "devwarden"


class _Origin(Struct, frozen=True):
    """Lets the manifest be recovered from its published file. This is a stored format."""

    version: Literal[1]
    store: str
    # These are the volumes as the operator wrote them, if some are now hostPaths in the store.
    volumes: list[Any] | None


class Entry(NamedTuple):
    file: str
    manifest: Manifest
    # It is empty in a file from release 0.1.0, which left the UID to the kubelet.
    uid: str
    store: str


class Published:
    """Gives one process at a time the folder and the pods' records. Its methods raise OSError."""

    def __init__(self, tree: Tree) -> None:
        """Raise BlockingIOError while another process has it."""
        self._path = tree.path(FOLDER)
        self._lock = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # This has each file by its pod's name, and leaves out the trials.
            self.entries: dict[str, Entry] = {}
            for name in sorted(self._names()):
                entry = None if name.endswith(TRIAL) else self._read(name)
                if not entry or self.entries.setdefault(entry.manifest.pod, entry) is not entry:
                    self.write(name, None)
            self.file = RecordFile(tree.path(FILE))
        except OSError:
            self.close()
            raise
        self.stored, self.records = self.file.stored, self.file.stored.pods

    @property
    def empty_dirs(self) -> EmptyDirs:
        return EmptyDirs(self.stored.kubelet_root)

    def close(self) -> None:
        os.close(self._lock)

    def is_current(self) -> bool:
        """Return False once someone else has added or removed a file, or replaced the folder."""
        names = {name for name in self._names() if not name.endswith(TRIAL)}
        same = os.path.samestat(os.stat(self._path), os.fstat(self._lock))
        return same and names == {entry.file for entry in self.entries.values()}

    def adopt(self) -> None:
        """Bring the records in line with the files, which another process may have published."""
        records = self.records
        for pod, entry in self.entries.items():
            owners = [record for record in records if record.run and record.run.pod == pod]
            owners += (record for record in records if any(m.pod == pod for m in record.manifests))
            if not (record := next(iter(owners), None)):
                records.append(record := Record(entry.file, entry.manifest))
            if self.live(record) != entry.manifest:
                record.run = Run(pod, entry.manifest.digest, entry.uid, entry.store)

    def live(self, record: Record) -> Manifest | None:
        """Return the manifest of the pod's last run, if that is still published."""
        if not ((run := record.run) and (entry := self.entries.get(run.pod))):
            return None
        is_own = entry.manifest.digest == run.digest and entry.uid in ("", run.uid)
        return entry.manifest if is_own else None

    def put(self, record: Record, manifest: Manifest) -> None:
        """Publish a run of the pod, with the volumes that this manifest's last run has left.

        With a new UID, the kubelet replays no old grant or rejection. The record is saved first,
        or a job that ran just before a power cut could be run again.
        """
        uid = record.uid_to_keep(manifest) or os.urandom(16).hex()
        pod, store = manifest.to_json(), self.empty_dirs.find(manifest)
        pod["metadata"]["uid"] = uid
        pod[_ORIGIN] = _Origin(1, store, pod["spec"].get("volumes") if store else None)
        if pod[_ORIGIN].volumes:
            paths = self.empty_dirs.volumes(store)
            pod["spec"]["volumes"] = [
                {"name": name, "hostPath": {"path": paths[name], "type": "Directory"}}
                if (name := volume["name"]) in paths
                else volume
                for volume in pod["spec"]["volumes"]
            ]
        record.run = Run(manifest.pod, manifest.digest, uid, store)
        with suppress(OSError):  # The pod runs all the same, and the next save reports the error.
            self.file.save()
        self.write(file := self._free_name(manifest), pod)
        self.entries[manifest.pod] = Entry(file, manifest, uid, store)

    def withdraw(self, record: Record) -> None:
        if live := self.live(record):
            self.write(self.entries[live.pod].file, None)
            del self.entries[live.pod]

    def write(self, name: str, pod: Json | None) -> None:
        """Write a file, or remove it. The kubelet skips the draft, whose name starts with a dot."""
        data = None if pod is None else msgspec.json.format(msgspec.json.encode(pod))
        replace_file(os.path.join(self._path, name), data, 0o600)

    def _free_name(self, manifest: Manifest) -> str:
        stem = manifest.pod.replace("/", "_")[:200]
        is_taken = any(entry.file == f"{stem}.json" for entry in self.entries.values())
        return f"{stem}.{manifest.digest[:8]}.json" if is_taken else f"{stem}.json"

    def _names(self) -> list[str]:
        with os.scandir(self._path) as entries:
            names = [entry.name for entry in entries if entry.is_file()]
        return [name for name in names if name[0] != "." and name.isprintable()]

    def _read(self, name: str) -> Entry | None:
        path = os.path.join(self._path, name)
        with suppress(ValueError, LookupError, msgspec.MsgspecError), open(path, "rb") as file:
            pod = msgspec.json.decode(file.read(), type=Json)
            origin = msgspec.convert(pod.pop(_ORIGIN), _Origin)
            uid = pod["metadata"].pop("uid")
            if origin.volumes:
                pod["spec"]["volumes"] = origin.volumes
            return Entry(name, Manifest.of(pod), uid, origin.store)
        with suppress(BadFile):
            return Entry(name, reading.released_manifest(read_text(path)), "", "")
        return None
