"""Which scanner each config table starts, and what that scanner is told."""

import os
from collections import Counter
from typing import Literal

from msgspec import Struct

from devwarden.proto.facts import (
    Census,
    DeviceEvents,
    Granted,
    Listing,
    MigStrategy,
    NodeLabels,
    Slices,
)
from devwarden.proto.messages import Unit
from devwarden.proto.settings import (
    Cluster,
    Compat,
    Cpu,
    Dra,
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
KUBE = "kube"
# The resource of each strategy of Volcano's.
VOLCANO_RESOURCES = {"share": "volcano.sh/gpu-memory", "number": "volcano.sh/gpu-number"}
# Seconds beyond the deadline. An Allocate for Volcano tries a failing API server for 10.
_KUBE_PATIENCE = 25.0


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


class KubeSpec(Struct, frozen=True):
    """What the worker that talks to the API server is told."""

    # Only "serve" changes anything.
    purpose: Literal["serve", "look", "check"]
    node: NodeInfo
    # Once any of them exists, the Node's labels are needed.
    pool_files: tuple[str, ...]
    # Only while Volcano's scheduler picks the cards.
    volcano: Nvidia | None
    cluster: Cluster | None
    dra: Dra | None


class RuntimeCdiSpec(Struct, frozen=True):
    """What the worker that asks the container runtime about CDI is told."""

    # Empty: the usual ones.
    cri_socket: str
    cdi_dir: str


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
    runtime_cdi: RuntimeCdiSpec | None


def _has_device_table(s: Settings) -> bool:
    return bool(s.rdma or s.compat or s.cpu or s.intel_gpu or s.nvidia)


def scanners(s: Settings) -> list[Unit]:
    configured = _has_device_table(s)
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


def kube(s: Settings, purpose: Literal["serve", "look", "check"]) -> list[Unit]:
    """The one unit that talks to the API server, or none."""
    if not s.node.kubeconfig:
        return []
    cpu = s.cpu if _has_device_table(s) else Cpu()
    volcano = s.nvidia if s.nvidia and s.nvidia.strategy in VOLCANO_RESOURCES else None
    needs = [Slices.topic_of()]
    if volcano:
        needs += Listing.topic_of(VOLCANO_RESOURCES[volcano.strategy]), Granted.topic_of()
    if s.cluster and (s.cluster.labels or s.cluster.condition):
        needs += Census.topic_of(), MigStrategy.topic_of()
    if s.cluster and s.cluster.events:
        needs.append(DeviceEvents.topic_of(KUBE))
    spec = KubeSpec(purpose, s.node, cpu.pool_files if cpu else (), volcano, s.cluster, s.dra)
    memo = "cpu/labels"  # The stored format has this name.
    return [
        Unit(KUBE, WorkerClass.KUBE, spec, (*needs,), _KUBE_PATIENCE, durable=True, memo_name=memo)
    ]


def helpers(s: Settings) -> list[Unit]:
    """The daemon's units that serve no devices."""
    units = kube(s, "serve")
    if s.dra and s.dra.resources:
        socket = s.dra.cri_socket or (s.cpu.cri_socket if s.cpu else "")
        runtime = RuntimeCdiSpec(socket, s.cdi.dir)
        units.append(Unit("runtime-cdi", WorkerClass.RUNTIME_CDI, runtime, patience=10))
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


def checkers(s: Settings) -> list[Unit]:
    specs = {unit.name: unit.spec for unit in (*scanners(s), *helpers(s))}.get
    kinds, pods = (specs("rdma"), specs("cpu"), specs("nvidia")), specs("static-pods")
    spec = CheckSpec(
        *kinds, s.node.kubelet_root, pods, s.hooks, s.paths.run_dir, specs("runtime-cdi")
    )
    return [Unit("check", WorkerClass.CHECK, spec, patience=10), *kube(s, "check")]
