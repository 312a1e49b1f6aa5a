"""Follows files that people edit in place, and hands over only what they have finished writing."""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from devwarden.proto.files.checkpoint import file_stamp
from devwarden.proto.files.documents import BadFile, find_files, text_or_error
from devwarden.workers.host.events import FolderWatch
from devwarden.workers.runtime.base import Worker

# This many seconds are enough for an editor to move the old file away and write the new one.
SETTLE = 0.25
# A writer that has been idle this long is taken to be done. NFS refuses leases with no writer.
WRITER_LIMIT = 60.0


def any_file(patterns: Sequence[str]) -> bool:
    with suppress(BadFile):
        return any(map(find_files, patterns))
    return False


def _being_written(path: str) -> bool:
    """Try a read lease, which the kernel refuses while anyone has the file open for writing."""
    try:
        with open(path, "rb") as file:
            if time.time() - os.fstat(file.fileno()).st_mtime < WRITER_LIMIT:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read(path: str) -> str | BadFile:
    text = text_or_error(path)
    if isinstance(text, str) and _being_written(path):
        return BadFile(path, "is still open for writing, and ends here", text.count("\n") + 1)
    return text


class EditedFiles:
    """A worker that uses this needs the LEASE capability, for files that root does not own."""

    def __init__(self, worker: Worker[Any]) -> None:
        self.texts: dict[str, str | BadFile] = {}
        self._worker = worker
        self._watch = FolderWatch(worker)
        self._read: dict[str, tuple[int, ...]] | None = None
        self._seen: dict[str, tuple[int, ...]] | None = None
        self._settles_at = 0.0

    @property
    def changing(self) -> bool:
        return self._seen != self._read

    def refresh(self, paths: Sequence[str], folders: Sequence[str]) -> bool:
        """Update `texts`, unless the files are changing. Return whether they were read."""
        self._watch.add(folders)
        stamps = {path: file_stamp(path) for path in paths}
        if stamps != self._seen and self._seen is not None:
            self._settles_at, self._read = time.monotonic() + SETTLE, None
        self._seen = stamps
        if (left := self._settles_at - time.monotonic()) > 0:
            self._worker.probe_within(left)
            return False
        if stamps == self._read and all(isinstance(t, str) for t in self.texts.values()):
            return False
        texts = {path: _read(path) for path in paths}
        if {path: file_stamp(path) for path in paths} != stamps:
            self._worker.probe_within(0)
            return False
        self._read, self.texts = stamps, texts
        return True

    def forget(self) -> None:
        """Have the next refresh read the files at once."""
        self._read = self._seen = None
        self._settles_at = 0.0
