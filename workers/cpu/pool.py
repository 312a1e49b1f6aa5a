"""The worker of one exclusive or shared pool."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from devwarden.proto import cpulist
from devwarden.proto.devices import (
    Bundle,
    Device,
    Grant,
    Location,
    Marker,
    Offer,
    Resource,
    Scale,
    Skipped,
    env_name,
)
from devwarden.proto.kinds.cpu import KIND
from devwarden.proto.messages import Host, Report
from devwarden.proto.settings import Cpu
from devwarden.workers.cpu.poolfile import Pool
from devwarden.workers.cpu.topology import CpuInfo, Topology
from devwarden.workers.host import events
from devwarden.workers.runtime import health
from devwarden.workers.runtime.base import Worker
from devwarden.workers.runtime.health import HealthFinding


class PoolSpec(Struct, frozen=True):
    table: Cpu
    pool: Pool
    # The scanner passes on each CPU's topology, since sysfs forgets it while the CPU is offline.
    cpus: tuple[CpuInfo, ...]


def resource_name(table: Cpu, pool: Pool) -> str:
    return f"{table.resource_prefix}/{pool.name}"


def _resource(table: Cpu, pool: Pool, **fields: Any) -> Resource:
    return Resource(resource_name(table, pool), KIND.name, role="cpu", **fields)


def _device(cpu: CpuInfo, threads: tuple[int, ...], names: list[str]) -> Device:
    return Device(
        name=f"cpu{cpu.number}",
        key=f"cpu{cpu.number}",
        id=str(cpu.number),
        location=Location(cpu.numa, cache=cpu.cache, core=cpu.siblings[0]),
        hardware=tuple(f"cpu{thread}" for thread in threads),
        markers=tuple(Marker(f"EXCLUSIVE_CPUS={thread}", f"cpu{thread}") for thread in threads),
        grant=Grant(env=dict.fromkeys(names, cpulist.render(threads))),
        details={"probe": "sysfs"},
    )


def _skip(number: int, reason: str) -> Skipped:
    return Skipped(f"cpu{number}", f"cpu{number}", reason)


def _findings(cpu: int, threads: tuple[int, ...], topology: Topology) -> Iterator[HealthFinding]:
    # Someone has taken the CPU offline, or the kernel has. A person must find out why.
    if cpu not in topology.online:
        yield HealthFinding("fail", "offline", "inspect", topology.online.isdisjoint(threads))
    elif offline := cpulist.render(set(threads) - topology.online):
        yield HealthFinding("fail", f"its sibling, CPU {offline}, is offline", "inspect")


def exclusive(table: Cpu, pool: Pool, topology: Topology) -> Report:
    # Where two resources set one variable a random one wins, so each pool has its own too.
    names = ["EXCLUSIVE_CPUS", f"EXCLUSIVE_CPUS_{env_name(pool.name)}"]
    devices, skipped, listed = [], [], set(pool.cpus)
    for cpu in map(topology.info, pool.cpus):
        threads = cpu.siblings if pool.multi_threaded else (cpu.number,)
        first = min(listed.intersection(threads))
        if first != cpu.number:
            skipped.append(_skip(cpu.number, f"granted together with its sibling cpu{first}"))
            continue
        findings = list(_findings(first, threads, topology))
        devices.append(health.judged(_device(cpu, threads, names), findings))
    resource = _resource(table, pool, placement="compact", joins=dict.fromkeys(names, "ranges"))
    return Report(offers=(Offer(resource, tuple(devices)),), skipped=tuple(skipped))


def shared(table: Cpu, pool: Pool, topology: Topology) -> Report:
    bundle = Bundle(table.units_per_cpu, per_device=True)
    scale = Scale("[cpu] units_per_cpu", table.units_per_cpu)
    resource = _resource(table, pool, joins={"SHARED_CPUS": "ranges"}, bundle=bundle, scale=scale)
    online = [topology.info(cpu) for cpu in pool.cpus if cpu in topology.online]
    devices = tuple(_device(cpu, (cpu.number,), ["SHARED_CPUS"]) for cpu in online)
    reason = f"offline, so it adds nothing to {pool.name}"
    skipped = tuple(_skip(cpu, reason) for cpu in pool.cpus if cpu not in topology.online)
    return Report(offers=(Offer(resource, devices),), skipped=skipped)


class PoolWorker(Worker[PoolSpec]):
    def __init__(self, host: Host, spec: PoolSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._topology = Topology(self.tree)
        self.reconfigure(spec)
        events.on_uevent(self, lambda event: event.get("SUBSYSTEM") == "cpu")

    def reconfigure(self, spec: PoolSpec) -> None:
        self.spec = spec
        self._topology.learn(spec.cpus)
        self._report: Report | None = None

    def period(self) -> float:
        return self.slow_period()

    def probe(self) -> Report:
        table, pool = self.spec.table, self.spec.pool
        if self._topology.refresh(pool.cpus) or not self._report:
            build = exclusive if pool.role == "exclusive" else shared
            self._report = build(table, pool, self._topology)
        return self._report
