"""A container inherits the runtime's CPU affinity, as set by tuned or `CPUAffinity=`.

Since Linux 6.2 it then runs only where that and its cpuset overlap, unless they do not overlap at
all. Setting its affinity to every CPU leaves the cpuset alone to decide. That takes a privilege
which devwarden lacks, so the runtime does it in a hook, or else the isolation service.
"""

import os
from collections.abc import Iterable

from devwarden.proto import cpulist
from devwarden.proto.facts import Confined
from devwarden.proto.stubs import nri_pb2 as pb
from devwarden.workers.cpu.pinning.plan import Container

HOOK_NAME = "devwarden-affinity"
# The container's state comes as JSON on standard input. A hook that fails would fail the container.
_SCRIPT = (
    """pid=$(sed -n 's/.*"pid": *\\([0-9]*\\).*/\\1/p'); """
    f'taskset --all-tasks --pid --cpu-list 0-{cpulist.MAX_CPU} "$pid" >/dev/null 2>&1; exit 0'
)
HOOK = pb.Hook(path="/bin/sh", args=("sh", "-c", _SCRIPT, HOOK_NAME), env=("PATH=/usr/bin:/bin",))


def cpus_of(runtime_pid: int) -> frozenset[int]:
    """Return the runtime's CPU affinity, or an empty set if it cannot be read."""
    try:
        return frozenset(os.sched_getaffinity(runtime_pid) if runtime_pid else ())
    except OSError:
        return frozenset()


def would_lose(cpuset: frozenset[int], runtime_cpus: frozenset[int]) -> bool:
    return frozenset() < cpuset & runtime_cpus < cpuset


def confined(containers: Iterable[Container], runtime_cpus: frozenset[int]) -> Confined:
    ids = sorted(
        each.id
        for each in containers
        if each.started and not each.has_hook and would_lose(each.limits.cpus, runtime_cpus)
    )
    return Confined(runtime_cpus, tuple(ids)) if ids else Confined()
