"""Every kind of worker, named as text so that the supervisor never imports one."""

from enum import StrEnum


class WorkerClass(StrEnum):
    """Each value is "module:Class", beneath `devwarden.workers`."""

    RDMA_SCANNER = "rdma.scanner:RdmaScanner"
    RDMA_ADAPTER = "rdma.adapter:AdapterWorker"
    RDMA_DEVICE_INFO = "rdma.devinfo:DeviceInfoWorker"
    CPU_SCANNER = "cpu.scanner:CpuScanner"
    CPU_POOL = "cpu.pool:PoolWorker"
    CPU_PINNING = "cpu.pinning.worker:PinningWorker"
    INTEL_SCANNER = "gpu.intel.scanner:IntelScanner"
    INTEL_CARD = "gpu.intel.card:IntelCardWorker"
    NVIDIA_SCANNER = "gpu.nvidia.scanner:NvidiaScanner"
    NVIDIA_CARD = "gpu.nvidia.card:NvidiaCardWorker"
    KUBE = "kube.worker:KubeWorker"
    CONTAINER_RUNTIME = "containers.worker:RuntimeWorker"
    TOPOLOGY = "topology.worker:TopologyWorker"
    STATIC_POD_SCANNER = "static_pods.scanner:StaticPodScanner"
    STATIC_POD_PUBLISHER = "static_pods.publisher:Publisher"
    HOOK = "hooks.worker:HookWorker"
    METRICS = "metrics.worker:MetricsWorker"
    CHECK = "checks.worker:CheckWorker"
