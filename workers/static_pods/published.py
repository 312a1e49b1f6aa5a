"""The folder that the kubelet reads its static pods from. A reboot empties it.

The kubelet makes a pod's UID from its manifest and that file's path. So a file that is written
again under its own name leaves an unchanged pod running, and a new name makes a new pod.
"""

import fcntl
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from devwarden.proto.documents import BadFile, read_verbatim
from devwarden.workers.static_pods import manifest
from devwarden.workers.static_pods.manifest import Manifest

FOLDER = "/run/devwarden-static-pods"
TRIAL = ".trial"


def file_name(source: str, serial: int) -> str:
    return f"{source}.{serial}" if serial > 1 else source


class Published:
    """The folder, locked so that only one process changes it. Its methods raise OSError."""

    def __init__(self, path: str) -> None:
        """Raise BlockingIOError while another process has it."""
        self._path = path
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
        self.write(name, new.text)
        self.manifests[name] = new

    def write(self, name: str, text: str) -> None:
        draft = os.path.join(self._path, ".draft")  # The kubelet skips hidden files.
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        os.rename(draft, os.path.join(self._path, name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self._path, name))
        self.manifests.pop(name, None)

    def _names(self) -> list[str]:
        with os.scandir(self._path) as entries:
            names = [entry.name for entry in entries if entry.is_file()]
        return [name for name in names if name[0] != "." and name.isprintable()]

    def _read(self, name: str) -> Manifest:
        try:
            text = read_verbatim(os.path.join(self._path, name))
            return manifest.summarize(manifest.parse(name, text), text)
        except BadFile:
            return Manifest("", "")
