"""What is remembered of each static pod through reboots.

The daemon and devwarden-static-pods.service both use the file, while they have the lock on the
kubelet's folder. Its path is fixed, since that unit reads no config.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from devwarden.proto.atomic import replace_file
from devwarden.proto.facts import DeviceEvent
from devwarden.workers.static_pods import reading
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.sources import Refused, Source, Sources

FILE = "/var/lib/devwarden-static-pods/pods.json"
INTERRUPTED = "it was interrupted or ended unseen, and its restartPolicy is Never"
# This counts IDs by resource and device key.
Devices = dict[str, dict[str, int]]


class Run(Struct):
    """Describes one publication of a manifest, which the kubelet knows by its UID."""

    pod: str
    digest: str
    # It is empty until it is found out, for a file that release 0.1.0 published.
    uid: str
    # The file names this store of emptyDir volumes, if any.
    store: str = ""
    # A program of the pod has run.
    began: bool = False
    # It was rejected or is to be restarted, so the next run needs a new UID.
    spent: bool = False


class Ending(Struct, frozen=True):
    """Describes a withdrawn run, whose containers may still be using their devices."""

    pod: str
    uid: str
    # It came from the file of this name.
    file: str
    # It should have ended by this Unix time.
    deadline: float
    # These are its device IDs, by resource.
    ids: dict[str, list[str]]

    @property
    def is_overdue(self) -> bool:
        return time.time() > self.deadline

    def precedes(self, file: str, pod: str) -> bool:
        """Return whether a pod of this file and name has to wait for it."""
        return (file == self.file or pod == self.pod) and not self.is_overdue


class Record(Struct, omit_defaults=True, eq=False):
    """Describes one static pod, and equals only itself. This is a stored format."""

    # Its file had this name when it was last seen.
    file: str
    # This manifest is in force.
    current: Manifest
    # A program of `current` has run, so it may have data.
    started: bool = False
    # `current` has run well, so it comes back if an edit does not start.
    proven: bool = False
    # This says how `current` has ended, if it is not to run again.
    ended: Literal["", "finished", "failed"] = ""
    end_reason: str = ""
    # These hold a newer valid manifest, whether it has passed its trial, and why it was taken back.
    edit: Manifest | None = None
    passed: bool = False
    failure: str = ""
    run: Run | None = None
    # `current` last had these devices, in all, and by container.
    devices: Devices = {}
    by_container: dict[str, Devices] = {}
    # The operator lets its next run have other adapters.
    may_move: bool = False
    # It has been evicted from these of its devices, and has yet to be given others.
    leaving: Devices = {}
    # Hooks have been told of this trouble, and it has not passed yet.
    alarm: Literal["", "pod_rejected", "pod_crashing"] = ""

    @property
    def manifests(self) -> list[Manifest]:
        return [self.current, self.edit] if self.edit else [self.current]

    @property
    def manifest_of_run(self) -> Manifest | None:
        return next((m for m in self.manifests if self.run and m.digest == self.run.digest), None)

    @property
    def staying(self) -> Devices:
        """Return the devices that its next run should have again."""
        return {
            resource: dict(Counter(keys) - Counter(self.leaving.get(resource)))
            for resource, keys in self.devices.items()
        }

    def take(self, source: Source) -> None:
        self.file, edit = source.file, None if source.manifest == self.current else source.manifest
        if edit != self.edit:
            self.edit, self.passed, self.failure = edit, False, ""

    def put_in_force(self, manifest: Manifest) -> None:
        if manifest != self.current:
            self.current, self.started, self.proven = manifest, False, False
            self.ended, self.end_reason = "", ""
        if manifest == self.edit:
            self.edit, self.passed, self.failure = None, False, ""

    def end(self, how: Literal["finished", "failed"], reason: str) -> None:
        """Note that `current` is not to run again. Its devices are no longer kept for it."""
        self.ended, self.end_reason, self.devices, self.by_container = how, reason, {}, {}
        self.leaving = {}

    def note_lost_run(self, *, has_logs: bool) -> None:
        """Take in that a reboot or a rejection has ended the last run, however far it had got."""
        run, manifest = self.run, self.manifest_of_run
        if not (run and manifest) or run.spent or not (run.began or has_logs):
            return
        self.started |= manifest == self.current
        if manifest.restart_policy != "Never" or (self.ended and manifest == self.current):
            return
        if manifest == self.edit and self.current.restart_policy != "Never":
            self.failure = self.failure or f"it did not start: {INTERRUPTED}"
        else:
            self.put_in_force(manifest)
            self.started = True
            self.end("failed", INTERRUPTED)

    def uid_to_keep(self, manifest: Manifest) -> str:
        """Return the last run's UID, if the next run of this manifest can have it too.

        The kubelet would give a pod with devices its old nodes without asking, and after a reboot
        those can be another card's.
        """
        run = self.run
        is_same = run and run.digest == manifest.digest and not (run.spent or manifest.needs)
        return run.uid if run and is_same else ""


def match(records: list[Record], found: Sources) -> dict[Record, Source | Refused]:
    """Bring the records up to date, adding those of new pods. Return the file of each that has one.

    A pod is known by its name. Its file's name counts only where no pod's name decides: when an
    edit has renamed the pod, or has broken the file.
    """
    files: dict[str, Source | Refused] = {each.file: each for each in found.valid}
    files |= {each.file: each for each in found.refused}
    by_pod = {each.manifest.pod: each.file for each in found.valid}
    rules: tuple[Callable[[Record], Iterable[str]], ...] = (
        lambda record: [by_pod.get(record.current.pod, "")],
        lambda record: [by_pod.get(record.edit.pod, "")] if record.edit else [],
        lambda record: [record.file],
        lambda record: (each.file for each in found.refused if each.may_hold(record.current.pod)),
    )
    matched: dict[Record, Source | Refused] = {}
    for candidates in rules:
        for record in (each for each in records if each not in matched):
            if name := next((name for name in candidates(record) if name in files), ""):
                matched[record] = file = files.pop(name)
                if isinstance(file, Source):
                    record.take(file)
    new = {Record(f.file, f.manifest): f for f in files.values() if isinstance(f, Source)}
    records += new
    return matched | new


class Stored(Struct):
    """Holds the whole file. This is a stored format."""

    version: Literal[1]
    pods: list[Record] = []
    # The pods' emptyDir volumes are kept in this folder of the kubelet's.
    kubelet_root: str = "/var/lib/kubelet"
    ending: list[Ending] = []
    # The supervisor has yet to take over these events.
    events: list[DeviceEvent] = []


class RecordFile:
    """Reads the file when it is made. Its methods raise OSError."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.stored = Stored(1)
        self.damage = ""
        try:
            with open(path, "rb") as file:
                self.stored = msgspec.json.decode(file.read(), type=Stored)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (ValueError, msgspec.MsgspecError):
            os.rename(path, aside := f"{path}.damaged-{time.time_ns()}")
            self.damage = f"{path} is damaged; it was set aside as {aside}"
        self._written = msgspec.json.encode(self.stored)

    def save(self) -> None:
        """Write the file if anything has changed, or if someone has removed it."""
        content = msgspec.json.encode(self.stored)
        if content != self._written or (self.stored.pods and not os.path.exists(self._path)):
            replace_file(self._path, content, 0o600)
            self._written = content


class _ReleasedManifest(Struct):
    text: str


class ReleasedRecord(Struct):
    """Describes a pod as release 0.1.0 stored it, by its file's name, in the publisher's memo."""

    proven: _ReleasedManifest | None = None
    devices: Devices = {}
    by_container: dict[str, Devices] = {}
    # This is "<boot>/<UID>" of the run in which it ran to its end.
    ended: str = ""

    def convert(self, file: str) -> Record | None:
        if not self.proven:
            return None
        current = reading.released_manifest(self.proven.text)
        record = Record(file, current, started=True, proven=True)
        record.devices, record.by_container = self.devices, self.by_container
        if self.ended and current.restart_policy != "Always":
            record.run = Run(current.pod, current.digest, self.ended.partition("/")[2])
            record.end("finished", "")
        return record
