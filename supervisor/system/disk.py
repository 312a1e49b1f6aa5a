"""Writing files so that neither a crash nor a disk that hangs hurts."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# Seconds before a write that failed is tried again.
RETRY = 5.0


class NotSynced(OSError):
    """The new file is in place, but a loss of power may bring the old one back."""


def replace_file(path: str, data: bytes | None, mode: int) -> None:
    """Atomically and durably. None removes the file."""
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
    entry = os.open(folder, os.O_RDONLY)
    try:
        os.replace(draft, path)
        try:
            os.fsync(entry)
        except OSError as error:
            raise NotSynced(error.errno, error.strerror) from None
    finally:
        os.close(entry)


class SerialThread:
    """Runs calls that may hang, in order. A hang holds up later calls of its own, and no others."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    def run(self, call: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._executor, call, *arguments)


async def done_within(seconds: float, *jobs: asyncio.Future[T]) -> bool:
    """Wait for the jobs, which go on either way. A pause of this process counts for little."""
    for _ in range(4):
        if not all(job.done() for job in jobs):
            await asyncio.wait(jobs, timeout=seconds / 4)
    return all(job.done() for job in jobs)
