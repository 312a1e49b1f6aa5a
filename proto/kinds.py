"""Which scanner each config table starts, and what that scanner is told."""

from msgspec import Struct

from devwarden.proto.facts import NodeLabels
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
from devwarden.proto.worker_classes import WorkerClass


class RdmaSpec(Struct, frozen=True):
    """What the RDMA scanner is told."""

    tables: tuple[Rdma, ...]
    compat: Compat | None
    # The config asks for this kind, so finding none of it is worth showing.
    configured: bool


class CpuSpec(Struct, frozen=True):
    """What the CPU scanner is told."""

    table: Cpu
    node: NodeInfo
    plugin_dir: str
    configured: bool


class IntelSpec(Struct, frozen=True):
    """What the scanner of Intel GPUs is told."""

    tables: tuple[IntelGpu, ...]
    configured: bool


class NvidiaSpec(Struct, frozen=True):
    """What the scanner of NVIDIA GPUs is told."""

    table: Nvidia
    node: NodeInfo
    # That of NVIDIA's plugin.
    compat_file: str = ""
    # Containers' cpusets may be updated.
    pinning: bool = False


class MetricsSpec(Struct, frozen=True):
    """What the metrics worker is told."""

    table: Metrics
    run_dir: str


class CheckSpec(Struct, frozen=True):
    """The kinds of device that `devwarden check` looks at the node for."""

    rdma: RdmaSpec | None
    cpu: CpuSpec | None
    nvidia: NvidiaSpec | None
    kubelet_root: str


def scanners(s: Settings) -> list[Unit]:
    configured = bool(s.rdma or s.compat or s.cpu or s.intel_gpu or s.nvidia)
    rdma, cpu, intel = (
        (s.rdma, s.cpu, s.intel_gpu) if configured else ((Rdma(),), Cpu(), (IntelGpu(),))
    )
    units = []
    nvidia_file = s.compat.nvidia_config if s.compat else ""
    if rdma or (
        s.compat and (s.compat.rdma_shared_config or s.compat.sriov_config or not nvidia_file)
    ):
        units.append(
            Unit(
                "rdma", WorkerClass.RDMA_SCANNER, RdmaSpec(rdma, s.compat, configured), durable=True
            )
        )
    if cpu:
        spec = CpuSpec(cpu, s.node, s.paths.plugin_dir, configured)
        units.append(
            Unit("cpu", WorkerClass.CPU_SCANNER, spec, needs=(NodeLabels.topic_of(),), durable=True)
        )
    if intel:
        units.append(Unit("intel", WorkerClass.INTEL_SCANNER, IntelSpec(intel, configured)))
    if s.nvidia or nvidia_file:
        pinning = bool(cpu and cpu.pinning != "off")
        gpus = NvidiaSpec(s.nvidia or Nvidia(), s.node, nvidia_file, pinning)
        units.append(Unit("nvidia", WorkerClass.NVIDIA_SCANNER, gpus, durable=True))
    if s.node.topology_file:
        units.append(Unit("topology", WorkerClass.TOPOLOGY, s.node.topology_file))
    return units


def helpers(s: Settings) -> list[Unit]:
    """The daemon's units that serve no devices."""
    if not (s.metrics.listen or s.metrics.textfile):
        return []
    spec = MetricsSpec(s.metrics, s.paths.run_dir)
    return [Unit("metrics", WorkerClass.METRICS, spec, acts=True)]


def checker(s: Settings) -> Unit:
    specs = {unit.name: unit.spec for unit in scanners(s)}
    spec = CheckSpec(specs.get("rdma"), specs.get("cpu"), specs.get("nvidia"), s.node.kubelet_root)
    return Unit("check", WorkerClass.CHECK, spec, patience=10)
