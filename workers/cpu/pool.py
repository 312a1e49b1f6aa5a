"""The worker of one exclusive or shared pool."""

from dataclasses import dataclass
from typing import Any

from devwarden.proto import cpulist
from devwarden.proto.devices import Bundle, Device, Grant, Offer, Resource, Scale, Skipped, env_name
from devwarden.proto.messages import Host, Report
from devwarden.proto.settings import Cpu
from devwarden.workers.cpu.choice import Accepted
from devwarden.workers.cpu.poolfile import Pool
from devwarden.workers.cpu.source import PoolSource
from devwarden.workers.cpu.topology import CpuInfo, Topology
from devwarden.workers.runtime.base import Worker


@dataclass(frozen=True)
class PoolSpec:
    name: str
    table: Cpu
    labels: dict[str, str]
    # What the scanner knows, for a worker that starts while the file is broken or a CPU offline.
    accepted: Accepted | None
    cpus: tuple[CpuInfo, ...]


def resource_name(table: Cpu, pool: Pool) -> str:
    return f"{table.resource_prefix}/{pool.name}"


def _device(cpu: CpuInfo, threads: tuple[int, ...], names: list[str], fault: str = "") -> Device:
    return Device(
        name=f"cpu{cpu.number}",
        key=f"cpu{cpu.number}",
        id=str(cpu.number),
        fault=fault,
        numa=cpu.numa,
        cache=cpu.cache,
        core=cpu.siblings[0],
        claims=tuple(f"cpu{thread}" for thread in threads),
        grant=Grant(env=dict.fromkeys(names, cpulist.render(threads))),
        details={"probe": "sysfs"},
    )


def _skip(number: int, reason: str) -> Skipped:
    return Skipped(f"cpu{number}", f"cpu{number}", reason)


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
        fault, offline = "", cpulist.render(set(threads) - topology.online)
        if offline:
            fault = (
                f"its sibling, CPU {offline}, is offline" if first in topology.online else "offline"
            )
        devices.append(_device(cpu, threads, names, fault))
    resource = Resource(
        resource_name(table, pool), "cpu", "compact", dict.fromkeys(names, "ranges"), hotplug=False
    )
    return Report(offers=(Offer(resource, tuple(devices)),), skipped=tuple(skipped))


def shared(table: Cpu, pool: Pool, topology: Topology) -> Report:
    resource = Resource(
        resource_name(table, pool),
        "cpu",
        joins={"SHARED_CPUS": "ranges"},
        bundle=Bundle(table.units_per_cpu, per_device=True),
        scale=Scale("[cpu] units_per_cpu", table.units_per_cpu),
        hotplug=False,
    )
    online = [topology.info(cpu) for cpu in pool.cpus if cpu in topology.online]
    devices = tuple(_device(cpu, (cpu.number,), ["SHARED_CPUS"]) for cpu in online)
    reason = f"offline, so it adds nothing to {pool.name}"
    skipped = tuple(_skip(cpu, reason) for cpu in pool.cpus if cpu not in topology.online)
    return Report(offers=(Offer(resource, devices),), skipped=skipped)


class PoolWorker(Worker[PoolSpec]):
    spec_type = PoolSpec
    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: PoolSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._source = PoolSource(self)
        self._report = Report()
        self.reconfigure(spec)

    def reconfigure(self, spec: PoolSpec) -> None:
        self.spec = spec
        self._source.seed(spec.accepted, spec.cpus)

    def probe(self) -> Report:
        source, spec = self._source, self.spec
        if source.refresh(spec.table.pool_files, spec.labels):
            # The scanner reports what is wrong with the file, and retires a pool that has left it.
            for pool in source.pools:
                if pool.name == spec.name:
                    build = exclusive if pool.role == "exclusive" else shared
                    self._report = build(spec.table, pool, source.topology)
                    break
            else:
                self._report = Report()
        return self._report
