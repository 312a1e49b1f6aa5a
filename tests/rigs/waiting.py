"""Waiting on a condition, because a busy host stretches every delay."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(
    probe: Callable[[], T],
    what: str,
    timeout: float = 60,
    every: float = 0.1,
    longest_rest: float = 0,
) -> T:
    """The first true value that `probe` returns.

    After a slow probe it rests for twice as long, up to `longest_rest`. A probe that starts a
    program would otherwise take a whole CPU from what it is waiting for.
    """
    deadline = time.monotonic() + timeout
    while True:
        started = time.monotonic()
        if value := probe():
            return value
        if (now := time.monotonic()) > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(max(every, min(2 * (now - started), longest_rest)))
