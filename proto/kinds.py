"""Which scanner each config table starts, and what that scanner is told."""

from dataclasses import dataclass

from devwarden.proto.messages import Unit
from devwarden.proto.settings import (
    Compat,
    Cpu,
    IntelGpu,
    Metrics,
    NodeInfo,
    Nvidia,
    Rdma,
    Settings,
)

# The topic of the Node's labels, as the API server has them.
NODE_LABELS = "node-labels"
# The topic of what the checker finds.
FINDINGS = "findings"


@dataclass(frozen=True)
class RdmaSpec:
    tables: tuple[Rdma, ...]
    compat: Compat | None
    # The config asks for this kind, so finding none of it is worth showing.
    configured: bool


@dataclass(frozen=True)
class CpuSpec:
    table: Cpu
    node: NodeInfo
    plugin_dir: str
    configured: bool


@dataclass(frozen=True)
class IntelSpec:
    tables: tuple[IntelGpu, ...]
    configured: bool


@dataclass(frozen=True)
class NvidiaSpec:
    table: Nvidia
    node: NodeInfo


@dataclass(frozen=True)
class MetricsSpec:
    table: Metrics
    run_dir: str


@dataclass(frozen=True)
class CheckSpec:
    rdma: RdmaSpec | None
    cpu: CpuSpec | None


def scanners(s: Settings) -> list[Unit]:
    configured = bool(s.rdma or s.compat or s.cpu or s.intel_gpu or s.nvidia)
    rdma, cpu, intel = (
        (s.rdma, s.cpu, s.intel_gpu) if configured else ((Rdma(),), Cpu(), (IntelGpu(),))
    )
    units = []
    if rdma or s.compat:
        worker = "devwarden.workers.rdma.scanner:RdmaScanner"
        units.append(Unit("rdma", worker, RdmaSpec(rdma, s.compat, configured), durable=True))
    if cpu:
        worker = "devwarden.workers.cpu.scanner:CpuScanner"
        spec = CpuSpec(cpu, s.node, s.paths.plugin_dir, configured)
        units.append(Unit("cpu", worker, spec, needs=(NODE_LABELS,), durable=True))
    if intel:
        worker = "devwarden.workers.gpu.intel.scanner:IntelScanner"
        units.append(Unit("intel", worker, IntelSpec(intel, configured)))
    if s.nvidia:
        worker = "devwarden.workers.gpu.nvidia.scanner:NvidiaScanner"
        units.append(Unit("nvidia", worker, NvidiaSpec(s.nvidia, s.node)))
    return units


def helpers(s: Settings) -> list[Unit]:
    """The daemon's units that serve no devices."""
    if not (s.metrics.listen or s.metrics.textfile):
        return []
    spec = MetricsSpec(s.metrics, s.paths.run_dir)
    return [Unit("metrics", "devwarden.workers.metrics:MetricsWorker", spec, acts=True)]


def checker(s: Settings) -> Unit:
    specs = {unit.name: unit.spec for unit in scanners(s)}
    spec = CheckSpec(specs.get("rdma"), specs.get("cpu"))
    return Unit("check", "devwarden.workers.checks:CheckWorker", spec, patience=10)
