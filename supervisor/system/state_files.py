"""Files that are replaced whole, by a thread, so that neither a crash nor a slow disk hurts."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from devwarden.supervisor.system.log import Problems

T = TypeVar("T")
RETRY = 5.0
# Enough for every file, so that a state folder which hangs does not hold up the CDI specs.
_disk = ThreadPoolExecutor(5, "disk")


def _replace(path: str, data: bytes | None, mode: int) -> None:
    folder, name = os.path.split(path)
    if data is None:
        if os.path.lexists(path):
            os.unlink(path)
        return
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name}.tmp")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    entry = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(entry)
    finally:
        os.close(entry)


async def write(path: str, data: bytes | None, mode: int = 0o600) -> None:
    """Replace the file atomically and durably. None removes it."""
    await asyncio.get_running_loop().run_in_executor(_disk, _replace, path, data, mode)


class StateFile(Generic[T]):
    """`{"version": N, "data": ...}` in the state folder."""

    def __init__(
        self,
        folder: str,
        name: str,
        kind: type[T],
        problems: Problems,
        encodable: Callable[[T], object] = lambda value: value,
        migrations: Sequence[Callable[[Any], T]] = (),
    ) -> None:
        """Values are encoded on another thread, through `encodable`, so they must never change.

        Every release must open what earlier ones stored. `migrations` has a function for each
        earlier version, from 1, which makes today's value of that version's data.
        """
        self._readers: list[Callable[[Any], T]] = [*migrations, partial(msgspec.convert, type=kind)]
        self._encodable = encodable
        self.path = os.path.join(folder, name)
        self._problems = problems
        # What is there could be neither read nor moved, so it must not be written over.
        self._blocked = ""
        self._pending: T | None = None
        self._task: asyncio.Task[None] | None = None

    def load(self) -> T | None:
        value = None
        if os.path.lexists(self.path):
            try:
                with open(self.path, "rb") as file:
                    stored = msgspec.json.decode(file.read(), type=dict[str, Any])
                version, newest = stored.get("version"), len(self._readers)
                if not isinstance(version, int) or not 1 <= version <= newest:
                    raise ValueError(f"its format version is {version}, not {newest}")
                value = self._readers[version - 1](stored.get("data"))
            except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
                self._set_aside(error)
        return value

    async def save(self, value: T) -> None:
        """Return once the value is on disk, or raise OSError."""
        if self._blocked:
            raise OSError(0, self._blocked)
        await asyncio.get_running_loop().run_in_executor(_disk, self._write, value)

    def save_soon(self, value: T) -> None:
        """Write in the background, the newest value only, and keep trying."""
        self._pending = value
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._flush())

    async def flushed(self) -> None:
        if self._task:
            await self._task

    def _write(self, value: T) -> None:
        stored = {"version": len(self._readers), "data": self._encodable(value)}
        _replace(self.path, msgspec.json.encode(stored) + b"\n", 0o600)

    async def _flush(self) -> None:
        while (value := self._pending) is not None:
            try:
                await self.save(value)
            except OSError as error:
                wrong = f"{self.path} cannot be written: {error.strerror}; a restart would lose it"
                self._problems.set(self.path, [wrong])
                await asyncio.sleep(RETRY)
            else:
                self._problems.set(self.path)
                if self._pending is value:
                    self._pending = None

    def _set_aside(self, why: Exception) -> None:
        aside = f"{self.path}.damaged-{time.time_ns()}"
        try:
            os.rename(self.path, aside)
        except OSError as error:
            self._blocked = "it is damaged and still in the way"
            outcome = f"it cannot be moved ({error.strerror}): move it, then restart"
        else:
            outcome = f"it was set aside as {aside}, and what it held is not in force"
        self._problems.set(aside, [f"{self.path} is damaged ({why}); {outcome}"])
