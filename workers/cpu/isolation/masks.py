"""The host's CPU masks: the settings that say which CPUs something may run on."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from devwarden.proto import cpulist
from devwarden.workers.cpu.isolation import cgroups, host
from devwarden.workers.cpu.isolation.plan import Cpus
from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import Tree

NEW_IRQS = "new IRQs"


class Mask(NamedTuple):
    # The name is unique, and can be shown in a message.
    name: str
    cpus: Cpus
    # This sets the mask, or raises OSError.
    write: Callable[[Cpus], None]
    # Pods run beneath it, so narrowing it would take their CPUs from them.
    has_pods: bool = False
    # This is the number of the IRQ whose mask it is.
    irq: int | None = None
    # The kernel takes the CPUs of isolated partitions out of it, for as long as those last.
    follows_partitions: bool = False


def from_hex(text: str) -> Cpus:
    bits = int(text.replace(",", "") or "0", 16)
    return frozenset(cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1)


def _write_hex(path: str, cpus: Cpus) -> None:
    # The kernel wants a comma after every 32 bits.
    words = sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 8 + 1).hex(",", 4)
    host.write(path, words.lstrip("0"))


def _file(name: str, path: str) -> Iterator[Mask]:
    # Newer kernels make the file read-only for an IRQ that cannot be moved.
    with suppress(OSError):
        if (cpus := from_hex(sysfs.read(path))) and os.stat(path).st_mode & 0o200:
            yield Mask(name, cpus, partial(_write_hex, path))


def irqs(tree: Tree) -> Iterator[Mask]:
    folder = tree.path("/proc/irq")
    for number in sorted(filter(str.isdigit, sysfs.names(folder)), key=int):
        for mask in _file(f"IRQ {number}", f"{folder}/{number}/smp_affinity"):
            yield mask._replace(irq=int(number))
    yield from _file(NEW_IRQS, f"{folder}/default_smp_affinity")


def workqueues(tree: Tree) -> Iterator[Mask]:
    for mask in _file("unbound workqueues", tree.path("/sys/devices/virtual/workqueue/cpumask")):
        yield mask._replace(follows_partitions=True)


def _task(proc: str, tid: int) -> Iterator[Mask]:
    if (name := cgroups.movable_name(proc, tid)) and (cpus := cgroups.affinity(proc, tid)):
        yield Mask(name, cpus, partial(os.sched_setaffinity, tid), follows_partitions=True)


def kernel_threads(tree: Tree) -> Iterator[Mask]:
    """Yield each kernel thread's affinity. They are in the root cgroup, which has no cpuset."""
    for tid in cgroups.own_threads(tree.path(cgroups.ROOT)):
        yield from _task(tree.path("/proc"), tid)


def pause_containers(tree: Tree) -> Iterator[Mask]:
    for folder in cgroups.containers(tree.path(cgroups.ROOT)).values():
        if tid := cgroups.pause_process(tree.path("/proc"), folder):
            yield from _task(tree.path("/proc"), tid)


def slices(tree: Tree) -> Iterator[Mask]:
    """Yield the cpusets of systemd's top-level units, which also confine tasks yet to start."""
    every = cpulist.parse(sysfs.read(tree.path("/sys/devices/system/cpu/possible")))
    for folder in cgroups.beneath(tree.path(cgroups.ROOT), 1):
        unit = os.path.basename(folder)
        if unit.endswith((".slice", ".scope")) and cgroups.PODS not in unit:
            cpus = cpulist.parse(sysfs.read(f"{folder}/cpuset.cpus")) or every
            yield Mask(unit, cpus, partial(_allow, unit, every), cgroups.has_pods(folder))


def _allow(unit: str, every: Cpus, cpus: Cpus) -> None:
    """Set a unit's CPUs through systemd, which would undo a write to the cgroup itself."""
    # A cpuset that has tasks cannot be emptied, so all CPUs are named before it is cleared.
    for text in (cpulist.render(cpus), "")[: 2 if cpus == every else 1]:
        host.set_property(unit, f"AllowedCPUs={text}")
