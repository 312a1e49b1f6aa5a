"""Defines what the commands and the metrics are told. `--json` prints these field names."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from devwarden.proto.claims import CpuOffer
from devwarden.proto.devices import Api, Attributes, Grant, Place, Remedy, Role, Skipped
from devwarden.proto.problems import Problem
from devwarden.proto.repairs import RepairEvent, Repairs

# These are the upper bounds, in seconds, of all but the last of `Latency.buckets`.
LATENCY_BOUNDS = (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0)
# Where nothing is wrong, the remedy is "".
RemedyOrNone = Literal[Remedy, ""]


class Change(Struct, frozen=True, gc=False):
    """Records one change of a device's health. This is a stored format."""

    # This is Unix time, like every time here.
    time: float
    healthy: bool
    reason: str


class DeviceHistory(Struct, frozen=True):
    name: str
    key: str
    changes: tuple[Change, ...]
    repairs: tuple[RepairEvent, ...] = ()


class Holder(Struct, frozen=True, order=True):
    """Names a container that holds a device. A name is empty while it is not known."""

    # A pod or a claim is named as "namespace/name", here and below.
    pod: str
    pod_uid: str
    container: str
    resource: str


class DeviceStatus(Struct, frozen=True):
    name: str
    key: str
    resource: str
    # This is the kubelet's ID or, with `units` above 0, the start of that many numbered IDs.
    id: str
    units: int
    healthy: bool
    reason: str
    since: float
    transitions: int
    drained: bool
    warnings: tuple[str, ...]
    numa: int | None
    details: dict[str, str]
    worker: str
    pods: tuple[str, ...]
    pcie_path: tuple[str, ...]
    parent: str
    attributes: Attributes
    # This is its place in the model of the machine, which a topology file can add to.
    place: Place = Place()
    # CPUs with equal numbers share a last-level cache.
    cache: int | None = None
    # NVLinks lead straight to the GPUs with these names.
    nvlink_peers: tuple[str, ...] = ()
    # These prepared claims have it.
    claims: tuple[str, ...] = ()
    # It is good again, and will be Healthy in this many seconds if it stays so.
    recovers_in: float | None = None
    # These two are filled in only when the request names the device, and the grant in `discover`.
    history: tuple[Change, ...] = ()
    grant: Grant | None = None
    # This would end its fault. A drain is no fault, and hides none.
    remedy: RemedyOrNone = ""
    # That fault leaves it of no use to a pod that holds it.
    useless: bool = False
    # These are the last events of its card's repairs. They are filled in when `history` is.
    repairs: tuple[RepairEvent, ...] = ()


class ResourceStatus(Struct, frozen=True):
    name: str
    kind: str
    registered: bool
    # This says why it is not registered, or not served whole.
    reason: str
    # These two count IDs, as the kubelet does.
    healthy: int
    total: int
    # Every ID grants all the devices.
    bundled: bool
    # The IDs that a pod holds say which devices it has.
    tracked: bool
    list_bytes: int
    registrations: int = 0
    lists_sent: int = 0
    pods: tuple[str, ...] = ()
    # This says in words what is listed only because a pod holds it.
    retired: tuple[str, ...] = ()
    role: Role | None = None
    api: Api = "deviceplugin"
    # A running daemon gives this for a pool of CPUs under DRA.
    cpus: CpuOffer | None = None


class WorkerStatus(Struct, frozen=True):
    name: str
    state: str
    pid: int | None
    restarts: int
    hangs: int
    probe_seconds: float
    note: str


class Latency(Struct):
    """Holds a histogram of how long one RPC of one resource has taken."""

    resource: str
    method: str
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0
    refusals: int = 0

    def observe(self, seconds: float) -> None:
        self.seconds += seconds
        self.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1


class Sample(Struct, frozen=True):
    """Holds a measurement for the metrics. A name that ends in "_total" is a counter."""

    name: str
    help: str
    labels: dict[str, str]
    value: float


class Drain(Struct, frozen=True):
    """Records an operator's drain of one piece of hardware. This is a stored format."""

    key: str
    name: str
    reason: str
    time: float


class AllocationStatus(Struct, frozen=True):
    """Says what one container holds of one resource. The holder is empty until it is known."""

    resource: str
    pod: str
    pod_uid: str
    container: str
    id_count: int
    # No other resource may offer the hardware with these keys meanwhile.
    hardware: tuple[str, ...]
    # It is held through this claim.
    claim: str = ""


class ClaimStatus(Struct, frozen=True):
    """Describes a ResourceClaim that the kubelet has asked us to prepare."""

    name: str
    uid: str
    # These are the devices' names. There are none until it is prepared.
    devices: tuple[str, ...]
    pods: tuple[str, ...]
    # This says why it is not prepared.
    reason: str = ""


# A container's devices lie under one PCIe switch, on one NUMA node, or on several.
Spread = Literal["switch", "numa", "split"]
# A miss says why a container is not aligned. Scripts go by these: see docs/placement.md.
Miss = Literal[
    "", "request", "none_free", "order", "kubelet", "policy", "interrupted", "claim", "unknown"
]


class Layout(Struct, frozen=True):
    """Says how one container's devices lie. Bundles, such as the shared pool, play no part."""

    pod: str
    pod_uid: str
    container: str
    devices: tuple[str, ...]
    spread: Spread
    aligned: bool
    miss: Miss
    # This explains the miss in words.
    reason: str


# A pod is "published" if the kubelet has its manifest, and cannot be asked what became of it.
PodState = Literal["waiting", "running", "rejected", "finished", "failed", "published"]


class StaticPodStatus(Struct, frozen=True):
    # The name is empty while the file has never been valid.
    name: str
    file: str
    state: PodState
    reason: str
    # This says why an edit of the file is not in force yet.
    edit: str
    # These give the kubelet's Ready condition, and how often it has restarted the containers.
    ready: bool = False
    restarts: int = 0
    # The pod is what its file says, and it runs steadily or has finished.
    settled: bool = False
    # This says why its file, as that is now, will not come into force.
    error: str = ""
    # Other names that it has in its manifests, and other files that say the same.
    aliases: tuple[str, ...] = ()

    @property
    def needs_attention(self) -> bool:
        return bool(self.edit) or self.state in ("waiting", "rejected", "failed")

    def describe(self) -> str:
        how = "is not in force" if self.edit == self.error else "waits"
        edit = f"; its edit {how}: {self.edit}" if self.edit else ""
        state = "has failed" if self.state == "failed" else f"is {self.state}"
        return f"{self.name or self.file} {state}{self.reason and ': '}{self.reason}{edit}"


def find_static_pod(pods: Sequence[StaticPodStatus], word: str) -> StaticPodStatus:
    """Return the pod with this name or file, or raise LookupError. A namespace may be left out."""
    word = word.removeprefix("/etc/devwarden/static-pods/")
    spellings = {word, f"default/{word}"} - {""}
    exact = [pod for pod in pods if pod.name in spellings]
    exact += (pod for pod in pods if not spellings.isdisjoint((pod.file, *pod.aliases)))
    found = exact[:1] or [pod for pod in pods if word and pod.name.partition("/")[2] == word]
    if len(found) != 1:
        names = ", ".join(pod.name or pod.file for pod in found or pods) or "none"
        wrong = "can mean several static pods" if found else "is no static pod"
        raise LookupError(f"{word} {wrong} (these are: {names})")
    return found[0]


class Status(Struct, frozen=True):
    resources: tuple[ResourceStatus, ...]
    devices: tuple[DeviceStatus, ...]
    skipped: tuple[Skipped, ...]
    workers: tuple[WorkerStatus, ...]
    problems: tuple[str, ...]
    # This has each problem with its kind, each failed device, and each resource that is unusable.
    problem_details: tuple[Problem, ...] = ()
    drains: tuple[Drain, ...] = ()
    allocations: tuple[AllocationStatus, ...] = ()
    claims: tuple[ClaimStatus, ...] = ()
    containers: tuple[Layout, ...] = ()
    static_pods: tuple[StaticPodStatus, ...] = ()
    # This is None while repair is not configured, and has nothing left to show.
    repair: Repairs | None = None
    pid: int = 0
    ready: bool = True
    # PodResources answers, so a device with no pods really has none.
    pods_known: bool = False
    # If the request names devices, these are their keys and their holders.
    keys: tuple[str, ...] = ()
    holders: tuple[Holder, ...] = ()
    # These of them have failed and are not drained, whether or not they are listed.
    failed_keys: tuple[str, ...] = ()
    # After a drain or an undrain, this says whether it has changed anything.
    changed: bool = False
    # This is filled in only for a report, and the last two only for the metrics.
    histories: tuple[DeviceHistory, ...] = ()
    latencies: tuple[Latency, ...] = ()
    samples: tuple[Sample, ...] = ()
