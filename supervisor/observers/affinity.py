"""This module keeps devwarden's own threads off the CPUs that are sold as exclusive."""

import math
import os
from contextlib import suppress

from devwarden.supervisor.processes.unit_tree import UnitTree


class Affinity:
    """This observer moves the supervisor and its children when the exclusive CPUs change."""

    def __init__(self, units: UnitTree) -> None:
        self._units = units
        # systemd's CPUAffinity= or isolcpus has left us these CPUs.
        self._allowed = os.sched_getaffinity(0)
        self._applied: dict[int, set[int]] = {}

    def observe(self, now: float) -> float:
        cpus = self._allowed - self._units.reserved_cpus() or self._allowed
        pids = os.getpid(), *self._units.pids()
        applied, self._applied = self._applied, dict.fromkeys(pids, cpus)
        # A new worker is moved too, since it may have been forked just before the forkserver was.
        for pid in (pid for pid in self._applied if applied.get(pid) != cpus):
            with suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with suppress(OSError):
                        os.sched_setaffinity(int(thread), cpus)
        return math.inf
