"""This module runs calls on a disk that may hang, so that the event loop never waits for them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# A write that failed is tried again after this many seconds.
RETRY = 5.0


class SerialThread:
    """This class runs calls that may hang, in order.

    A hang holds up later calls of its own, and no others.
    """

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


async def write_failure(writing: asyncio.Future[None], seconds: float) -> str:
    """Wait for a write, and return why it has not succeeded in that time, or ""."""
    # asyncio would log an error that comes too late for anyone to look at it.
    writing.add_done_callback(lambda done: done.cancelled() or done.exception())
    if not await done_within(seconds, writing):
        return "the disk does not answer"
    try:
        writing.result()
    except OSError as error:
        return str(error.strerror)
    return ""
