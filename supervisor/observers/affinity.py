"""Keeps devwarden's own threads off the CPUs that are sold as exclusive."""

import os
from collections.abc import Iterable
from contextlib import suppress


class Affinity:
    """Moves the supervisor and its children when the set of exclusive CPUs changes."""

    def __init__(self) -> None:
        # What systemd's CPUAffinity= or isolcpus left us.
        self._allowed = os.sched_getaffinity(0)
        self._applied: dict[int, set[int]] = {}

    def avoid(self, reserved: set[int], children: Iterable[int]) -> None:
        cpus = self._allowed - reserved or self._allowed
        applied, self._applied = self._applied, dict.fromkeys((os.getpid(), *children), cpus)
        # A new worker too: it may have been forked just before the forkserver was moved.
        for pid in (pid for pid in self._applied if applied.get(pid) != cpus):
            with suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with suppress(OSError):
                        os.sched_setaffinity(int(thread), cpus)
