"""Says which pools exist, and reports what is wrong with the pool files."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from devwarden.proto import cpulist
from devwarden.proto.devices import Skipped
from devwarden.proto.facts import NodeLabels, ReservedCpus, TunedPools
from devwarden.proto.kinds.cpu import CpuSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.problems import of_kind
from devwarden.workers.cpu.choice import Accepted, options, reach
from devwarden.workers.cpu.pinning.spec import PinningSpec, pinning_units
from devwarden.workers.cpu.pool import PoolSpec, resource_name
from devwarden.workers.cpu.source import PoolSource
from devwarden.workers.cpu.topology import CpuInfo
from devwarden.workers.host.files import any_file
from devwarden.workers.runtime.base import Scanner, recall


class Memo(Struct, frozen=True):
    """Holds the last good pools, and the CPUs' topology. This is a stored format."""

    accepted: Accepted | None
    # `cpus` is only valid in this boot.
    boot_id: str
    cpus: tuple[CpuInfo, ...]


class CpuScanner(Scanner[CpuSpec]):
    """Reads the pool files, and asks for a worker for each pool and one for pinning."""

    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: CpuSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._source = PoolSource(self)
        self._report: Report | None = None
        if last := recall(memo, Memo):
            self._source.accepted = last.accepted
            self._source.topology.learn(last.cpus if last.boot_id == host.boot_id else ())

    def reconfigure(self, spec: CpuSpec) -> None:
        self.spec, self._report = spec, None

    def probe(self) -> Report:
        labels = self._labels()
        if self._source.refresh(self.spec.table.pool_files, labels) or not self._report:
            self._report = self._describe()
        return self._report

    def _labels(self) -> dict[str, str]:
        node, last = self.spec.node, self._source.accepted
        if node.kubeconfig and not (last or self._report) and any_file(self.spec.table.pool_files):
            # Wait for the labels at the very first start, or the wrong pools could be offered.
            self.await_fact(NodeLabels, self.host.deadline / 2)
        fetched = (self.fact(NodeLabels) or NodeLabels(None)).labels
        if node.kubeconfig and fetched is None and last:
            return last.labels | node.labels  # The Node's real labels are still being fetched.
        return (fetched or {}) | node.labels

    def _describe(self) -> Report:
        source, spec = self._source, self.spec
        cpus = source.topology.known()
        tuned = options(source.pools, source.topology)
        units = []
        for pool in (pool for pool in source.pools if pool.role in ("exclusive", "shared")):
            own = PoolSpec(spec.table, pool, source.topology.known(reach(pool, source.topology)))
            units.append(Unit(f"cpu/{pool.name}", "cpu.pool:PoolWorker", own))
        if source.pools:
            shared = (resource_name(spec.table, p) for p in source.pools if p.role == "shared")
            sets = self._cpus_of("shared"), self._cpus_of("default"), self._cpus_of("exclusive")
            follows = (cpu for cpu in cpus if spec.table.pin_memory)
            nodes = tuple((cpu.number, cpu.numa) for cpu in follows if cpu.numa is not None)
            unbalanced = tuple(
                cpu for pool in tuned if not pool.load_balancing for cpu in pool.cpus
            )
            pinning = PinningSpec(spec, next(shared, ""), *sets, nodes, unbalanced=unbalanced)
            units += pinning_units(pinning, self.tree.real)
        found = bool(source.accepted or source.problems)
        problems = list(source.problems)
        if spec.table.pinning == "off":
            wrong = 'loadBalancing: false has no effect while [cpu] pinning is "off"'
            problems += (f"pool {pool.name}: {wrong}" for pool in tuned if not pool.load_balancing)
        if spec.configured and not found:
            patterns = ", ".join(spec.table.pool_files)
            problems.append(f"no pool file matches {patterns}; write one, or set [cpu] pool_files")
        return Report(
            units=tuple(units),
            skipped=tuple(self._skipped()),
            problems=of_kind("pool_file", problems),
            memo=Memo(source.accepted, self.host.boot_id, cpus) if found else None,
            facts=(ReservedCpus(self._cpus_of("exclusive")), TunedPools(tuned)),
        )

    def _cpus_of(self, role: str) -> tuple[int, ...]:
        pools = (pool for pool in self._source.pools if pool.role == role)
        return tuple(sorted(cpu for pool in pools for cpu in reach(pool, self._source.topology)))

    def _skipped(self) -> Iterator[Skipped]:
        source = self._source
        rest, servable = set(source.topology.present), {pool.name for pool in source.pools}
        for pool in source.accepted.file.pools if source.accepted else ():
            rest -= reach(pool, source.topology)
            if pool.name not in servable:
                reason = f"pool {pool.name} has an error"
            elif pool.role == "default":
                reason = f"pool {pool.name} is where containers run that ask for no pool"
            elif pool.role == "other":
                reason = f"pool {pool.name}: only pools named exclusive* or shared* are offered"
            else:
                continue
            yield Skipped(f"cpu{cpulist.render(pool.cpus)}" if pool.cpus else pool.name, "", reason)
        if rest:
            reason = "in no pool" if source.accepted else "no pool file is in force"
            yield Skipped(f"cpu{cpulist.render(rest)}", "", reason)
