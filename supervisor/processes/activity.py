"""This module tells a process that waits for a CPU from one that is blocked, or that spins."""

import os
from contextlib import suppress
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class Activity(NamedTuple):
    """The scheduler says this of a process."""

    # One of its threads has a CPU, or is in the queue for one.
    runnable: bool
    cpu_seconds: float


def stat_fields(folder: str) -> list[bytes]:
    """Return a process's or a thread's fields, from its state on. Reading them enters no driver."""
    with open(f"{folder}/stat", "rb", buffering=0) as stat:
        return stat.read().rpartition(b")")[2].split()


def activity(pid: int) -> Activity:
    runnable, ticks = False, 0
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError, IndexError):
                fields = stat_fields(f"/proc/{pid}/task/{thread}")
                runnable |= fields[0] == b"R"
                ticks += int(fields[11]) + int(fields[12])
    return Activity(runnable, ticks / _TICKS_PER_SECOND)


def time_starved(before: Activity, after: Activity, seconds: float) -> float:
    """Return how much of the time between two looks it may have spent waiting for a CPU."""
    if not (before.runnable or after.runnable):
        return 0.0
    return max(seconds - max(after.cpu_seconds - before.cpu_seconds, 0), 0)
