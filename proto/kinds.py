"""Which scanner each config table starts, and what that scanner is told."""

import os
from collections import Counter

from msgspec import Struct

from devwarden.proto.facts import DeviceEvents, NodeLabels
from devwarden.proto.messages import Unit
from devwarden.proto.settings import (
    Compat,
    Cpu,
    Hook,
    IntelGpu,
    Metrics,
    NodeInfo,
    Nvidia,
    Rdma,
    Settings,
    StaticPodSettings,
)
from devwarden.proto.worker_classes import WorkerClass

STATIC_POD_PUBLISHER = "static-pods/publisher"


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


class StaticPodsSpec(Struct, frozen=True):
    """What the scanner of static pods is told."""

    table: StaticPodSettings
    plugin_dir: str
    node_name: str
    # Seconds that a pod waits for the devices that it had, while it could run on others.
    patience: float


class CheckSpec(Struct, frozen=True):
    """The kinds of device that `devwarden check` looks at the node for."""

    rdma: RdmaSpec | None
    cpu: CpuSpec | None
    nvidia: NvidiaSpec | None
    kubelet_root: str
    static_pods: StaticPodsSpec | None
    hooks: tuple[Hook, ...]
    run_dir: str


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
    units = []
    if s.metrics.listen or s.metrics.textfile:
        metrics = MetricsSpec(s.metrics, s.paths.run_dir)
        units.append(Unit("metrics", WorkerClass.METRICS, metrics, acts=True))
    if s.static_pods and s.static_pods.enabled:
        pods = StaticPodsSpec(s.static_pods, s.paths.plugin_dir, s.node.name, s.health.boot_hold)
        scanner = WorkerClass.STATIC_POD_SCANNER
        units.append(Unit("static-pods", scanner, pods, patience=10, durable=True))
    programs = Counter[str]()
    for hook in s.hooks:
        programs[program := os.path.basename(hook.command[0])[:50]] += 1
        name = f"hook/{program}" + (f"/{programs[program]}" if programs[program] > 1 else "")
        units.append(Unit(name, WorkerClass.HOOK, hook, (DeviceEvents.topic_of(name),), acts=True))
    return units


def checker(s: Settings) -> Unit:
    specs = {unit.name: unit.spec for unit in (*scanners(s), *helpers(s))}.get
    kinds, pods = (specs("rdma"), specs("cpu"), specs("nvidia")), specs("static-pods")
    spec = CheckSpec(*kinds, s.node.kubelet_root, pods, s.hooks, s.paths.run_dir)
    return Unit("check", WorkerClass.CHECK, spec, patience=10)
