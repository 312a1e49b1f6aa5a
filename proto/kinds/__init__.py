"""Which scanner each config table starts, and what that scanner is told."""

from typing import Literal

from msgspec import Struct

from devwarden.proto.facts import (
    Census,
    DeviceEvents,
    Granted,
    Listing,
    MigStrategy,
    NodeLabels,
    PodQuestions,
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

STATIC_POD_SCANNER, STATIC_POD_PUBLISHER = "static-pods", "static-pods/publisher"
KUBE = "kube"
CONTAINER_RUNTIME = "runtime-cdi"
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


class RuntimeSpec(Struct, frozen=True):
    """What the worker that asks the container runtime about CDI and about pods is told."""

    # Empty: the one that the kubelet uses, or else the usual ones.
    cri_socket: str
    cdi_dir: str
    plugin_dir: str
    kubelet_root: str
    serves_claims: bool
    # The config demands CDI names, whatever the runtime says.
    forced: bool

    @property
    def needed_for(self) -> str:
        """What goes wrong without CDI. It is empty where plain device nodes will do."""
        if self.serves_claims:
            return "nothing is offered through DRA"
        return "with [cdi] enabled = true, pods get no device nodes" if self.forced else ""


class HookSpec(Struct, frozen=True):
    """What the worker of one hook is told."""

    table: Hook
    # Its unit's name, and the folder in which that names the lock of its runs.
    name: str
    run_dir: str


class MetricsSpec(Struct, frozen=True):
    """What the metrics worker is told."""

    table: Metrics
    run_dir: str


class StaticPodsSpec(Struct, frozen=True):
    """What the scanner of static pods is told."""

    table: StaticPodSettings
    plugin_dir: str
    kubelet_root: str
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
    runtime: RuntimeSpec | None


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
                "rdma",
                WorkerClass.RDMA_SCANNER,
                RdmaSpec(rdma, s.compat, configured),
                durable=True,
                kind="rdma",
            )
        )
    if cpu:
        spec = CpuSpec(cpu, s.node, s.paths.plugin_dir, configured)
        units.append(
            Unit(
                "cpu",
                WorkerClass.CPU_SCANNER,
                spec,
                needs=(NodeLabels.topic_of(),),
                durable=True,
                kind="cpu",
            )
        )
    if intel:
        units.append(
            Unit("intel", WorkerClass.INTEL_SCANNER, IntelSpec(intel, configured), kind="intel_gpu")
        )
    if s.nvidia or nvidia_file:
        pinning = bool(cpu and cpu.pinning != "off")
        gpus = NvidiaSpec(s.nvidia or Nvidia(), s.node, nvidia_file, pinning)
        units.append(Unit("nvidia", WorkerClass.NVIDIA_SCANNER, gpus, durable=True, kind="nvidia"))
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


def _container_runtime(s: Settings) -> list[Unit]:
    """Return the unit that asks the runtime, unless there is none to ask or nothing to ask it."""
    socket = s.cdi.cri_socket or next(
        (table.cri_socket for table in (s.dra, s.cpu) if table and table.cri_socket), ""
    )
    serves_claims = bool(s.dra and s.dra.resources)
    # Claims outlive [dra], and only a node with a kubeconfig can have any.
    is_of_use = s.cdi.enabled is not False or s.node.kubeconfig
    if not (serves_claims or (is_of_use and (socket or s.paths.is_real_root))):
        return []
    folders = s.cdi.dir, s.paths.plugin_dir, s.node.kubelet_root
    spec = RuntimeSpec(socket, *folders, serves_claims, forced=bool(s.cdi.enabled))
    needs = (PodQuestions.topic_of(),)
    return [Unit(CONTAINER_RUNTIME, WorkerClass.CONTAINER_RUNTIME, spec, needs, patience=10)]


def helpers(s: Settings) -> list[Unit]:
    """The daemon's units that serve no devices, but for the hooks', which its log names."""
    units = [*kube(s, "serve"), *_container_runtime(s)]
    if s.metrics.listen or s.metrics.textfile:
        metrics = MetricsSpec(s.metrics, s.paths.run_dir)
        units.append(Unit("metrics", WorkerClass.METRICS, metrics, acts=True))
    if s.static_pods and s.static_pods.enabled:
        pods = StaticPodsSpec(
            s.static_pods, s.paths.plugin_dir, s.node.kubelet_root, s.node.name, s.health.boot_hold
        )
        scanner = WorkerClass.STATIC_POD_SCANNER
        units.append(Unit(STATIC_POD_SCANNER, scanner, pods, patience=10, durable=True))
    return units


def checkers(s: Settings) -> list[Unit]:
    specs = {unit.name: unit.spec for unit in (*scanners(s), *helpers(s))}.get
    kinds, pods = (specs("rdma"), specs("cpu"), specs("nvidia")), specs(STATIC_POD_SCANNER)
    spec = CheckSpec(
        *kinds, s.node.kubelet_root, pods, s.hooks, s.paths.run_dir, specs(CONTAINER_RUNTIME)
    )
    return [Unit("check", WorkerClass.CHECK, spec, patience=10), *kube(s, "check")]
