"""Follows the pool files and the CPUs."""

import os
from collections.abc import Sequence
from typing import Any

from devwarden.proto.files.documents import BadFile, find_files
from devwarden.workers.cpu import choice, poolfile
from devwarden.workers.cpu.choice import Accepted
from devwarden.workers.cpu.poolfile import Pool, PoolFile
from devwarden.workers.cpu.topology import Topology
from devwarden.workers.host import events
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.runtime.base import Worker


class PoolSource:
    def __init__(self, worker: Worker[Any]) -> None:
        self.topology = Topology(worker.tree)
        self.accepted: Accepted | None = None
        self.pools: list[Pool] = []
        self.problems: Sequence[str] = ()
        self._edited = EditedFiles(worker)
        self._files: dict[str, PoolFile | BadFile] | None = None
        self._labels: dict[str, str] | None = None
        events.on_uevent(worker, lambda event: event.get("SUBSYSTEM") == "cpu")

    def refresh(self, patterns: Sequence[str], labels: dict[str, str]) -> bool:
        """Read the files and the CPUs again. Return whether anything may have changed."""
        changed = self.topology.refresh() | (labels != self._labels)
        self._labels = labels
        try:
            paths = sorted({path for pattern in patterns for path in find_files(pattern)})
        except BadFile as error:
            self._edited.forget()
            self._files, self.problems, changed = None, [str(error)], True
        else:
            if self._edited.refresh(paths, [os.path.dirname(pattern) for pattern in patterns]):
                self._files = poolfile.parse_all(self._edited.texts)
                changed = True
        if changed:
            # While an edit settles, the text in hand is no longer the file's.
            if self._files is not None and not self._edited.changing:
                chosen = choice.choose(self._files, labels, self.topology, self.accepted)
                self.accepted, self.problems = chosen
            self.pools = choice.servable(self.accepted, self.topology)
        return changed
