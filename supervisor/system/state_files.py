"""Each file of the state folder has versions, and one thread that reads and writes it."""

import asyncio
import errno
import fcntl
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from devwarden.proto.atomic import NotSynced, replace_file
from devwarden.proto.settings import Paths
from devwarden.supervisor.system.disk import RETRY, SerialThread, done_within
from devwarden.supervisor.system.problems import Problems

T = TypeVar("T")
# After this many seconds, the state folder is taken to hang.
PATIENCE = 5.0
# This part of the run folder, which is in memory, has a copy of each file for when the state folder
# hangs.
COPIES = "state"
# Any other error may pass, and says nothing of the file.
_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG
_UNUSABLE = errno.EISDIR, errno.ELOOP, errno.EACCES, errno.EPERM
_DAMAGE = OSError, ValueError, RecursionError, msgspec.MsgspecError


def read_boot_id(host_root: str) -> str:
    for root in (host_root, "/"):
        with suppress(OSError), open(os.path.join(root, "proc/sys/kernel/random/boot_id")) as file:
            return file.read().strip()
    return "unknown"


def running_mark(paths: Paths) -> str:
    """A file that exists while a daemon runs. One that is killed leaves it behind."""
    return os.path.join(paths.run_dir, COPIES, f"running-{read_boot_id(paths.host_root)}")


class StateFile(Generic[T]):
    """A state file holds `{"version": N, "data": ...}`. It is read as soon as this is made."""

    # Every release must open what earlier ones stored. This has a function for each earlier
    # version, from 1, which makes today's value of that version's data.
    migrations: Sequence[Callable[[Any], T]] = ()

    def __init__(self, paths: Paths, name: str, kind: type[T], problems: Problems) -> None:
        """Values are encoded on another thread, so they must never change."""
        self.path = os.path.join(paths.state_dir, name)
        self._copy = os.path.join(paths.run_dir, COPIES, name)
        self._readers: list[Callable[[Any], T]] = [
            *self.migrations,
            partial(msgspec.convert, type=kind),
        ]
        self._problems = problems
        self._loop = asyncio.get_running_loop()
        self._thread = SerialThread(name)
        # The file should hold this. Only the thread sets it, so it follows the order of the writes.
        self._content: bytearray | None = None
        # What is there could be neither read nor moved, so it must not be written over.
        self._blocked = ""
        self.was_damaged = False
        self._pending: T | None = None
        self._task: asyncio.Task[None] | None = None
        self._last_was_killed = os.path.exists(running_mark(paths))
        self.reading = self._thread.run(self._read)

    def initial(self) -> T | None:
        """Return what was stored.

        While the state folder hangs, return this boot's copy if there is one.
        """
        if self.reading.done():
            return self.reading.result()
        with suppress(*_DAMAGE), open(self._copy, "rb") as file:
            return self._decode(file.read())
        return None

    @property
    def has_copy(self) -> bool:
        """An empty one says that there was no file."""
        return os.path.exists(self._copy)

    @property
    def is_known(self) -> bool:
        """Return whether `initial` can say what was stored."""
        return self.reading.done() or self.has_copy

    def save(self, value: T) -> asyncio.Future[None]:
        """It is done once the value is on disk, or fails with OSError."""
        return self._thread.run(self._write, value)

    def save_soon(self, value: T, delay: float = 0.0) -> asyncio.Task[None]:
        """Write in the background, the newest value only, and keep trying until the task ends.

        Changes that come within `delay` seconds of the first share one write.
        """
        self._pending = value
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._flush(delay))
        return self._task

    def is_missing(self) -> bool:
        """It may block."""
        return self._content is not None and not os.path.lexists(self.path)

    def restore(self) -> asyncio.Future[None]:
        """Write it again if it has been removed. That may fail with OSError."""
        return self._thread.run(self._restore)

    async def flushed(self) -> None:
        if self._task:
            await self._task
        with suppress(OSError):
            await self.restore()

    def _decode(self, content: bytes) -> T:
        return self._convert(msgspec.json.decode(content, type=dict[str, Any]))

    def _convert(self, stored: dict[str, Any]) -> T:
        version, newest = stored.get("version"), len(self._readers)
        if not isinstance(version, int) or not 1 <= version <= newest:
            raise ValueError(f"its format version is {version}, not {newest}")
        return self._readers[version - 1](stored.get("data"))

    def _read(self) -> T | None:
        self._wait_for_last_writer()
        value = None
        try:
            content = self._read_patiently()
            if content is None and self._last_was_killed:
                # It may have been removed while that one ran. It is written again.
                with suppress(OSError), open(self._copy, "rb") as file:
                    content = file.read() or None
            value = None if content is None else self._decode(content)
        except _DAMAGE as error:
            content, self.was_damaged = None, True
            if os.path.lexists(self.path):
                self._set_aside(error)
        self._keep(content)
        return value

    def _wait_for_last_writer(self) -> None:
        """An earlier daemon's thread may be stuck in a write. The lock goes with the process."""
        with suppress(OSError):
            os.makedirs(os.path.dirname(self._copy), exist_ok=True)
            fcntl.lockf(os.open(f"{self._copy}.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)

    def _read_patiently(self) -> bytes | None:
        """A disk that fails is waited for, like one that hangs."""
        while True:
            try:
                with open(self.path, "rb") as file:
                    return file.read()
            except OSError as error:
                if error.errno in _ABSENT:
                    return None
                if error.errno in _UNUSABLE:
                    raise
            time.sleep(1)

    def _encode(self, data: object) -> bytes:
        return msgspec.json.Encoder().encode_lines([{"version": len(self._readers), "data": data}])

    def _write(self, value: T) -> None:
        self._store(self._encode(value))

    def _restore(self) -> None:
        if self._content and self.is_missing():
            self._store(bytes(self._content))

    def _store(self, content: bytes) -> None:
        if self._blocked:
            raise OSError(0, self._blocked)
        try:
            replace_file(self.path, content, 0o600)
        except NotSynced:
            self._keep(content)
            raise
        self._keep(content)

    def _keep(self, content: bytes | None) -> None:
        self._content = None if content is None else bytearray(content)
        # A start leaves the folder of copies untouched, so its time tells when a daemon last ran.
        with suppress(OSError), open(self._copy, "rb") as file:
            is_as_long = os.fstat(file.fileno()).st_size == len(content or b"")
            if is_as_long and file.read() == (content or b""):
                return
        try:
            replace_file(self._copy, content or b"", 0o600, sync=False)
        except OSError:
            with suppress(OSError):
                os.unlink(self._copy)  # No copy is better than one that is out of date.

    async def _flush(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while (value := self._pending) is not None:
            writing = self.save(value)
            if not await done_within(PATIENCE, writing):
                self._report_unwritten("the disk does not answer")
            try:
                await writing
            except OSError as error:
                self._report_unwritten(str(error.strerror))
                await asyncio.sleep(RETRY)
            else:
                self._problems.clear(self.path)
                if self._pending is value:
                    self._pending = None

    def _report_unwritten(self, why: str) -> None:
        wrong = f"{self.path} cannot be written: {why}; a restart would lose it"
        self._problems.set(self.path, "state", [wrong])

    def _set_aside(self, why: Exception) -> None:
        aside = f"{self.path}.damaged-{time.time_ns()}"
        try:
            os.rename(self.path, aside)
        except OSError as error:
            self._blocked = "it is damaged and still in the way"
            outcome = f"it cannot be moved ({error.strerror}): move it, then restart"
        else:
            outcome = f"it was set aside as {aside}, and what it held may be lost"
        wrong = f"{self.path} is damaged ({why}); {outcome}"
        self._loop.call_soon_threadsafe(self._problems.set, aside, "state", [wrong])
