"""What the commands and the metrics are told. The field names are those of the `--json` output."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from devwarden.proto.devices import Api, Attributes, Grant, Place, Role, Skipped
from devwarden.proto.problems import Problem

# The upper bounds, in seconds, of all but the last of `Latency.buckets`.
LATENCY_BOUNDS = (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0)


class Change(Struct, frozen=True, gc=False):
    """One change of a device's health. This is a stored format."""

    # Unix time, like every time here.
    time: float
    healthy: bool
    reason: str


class DeviceHistory(Struct, frozen=True):
    """All that is stored of one device, listed or not."""

    name: str
    key: str
    changes: tuple[Change, ...]


class Holder(Struct, frozen=True, order=True):
    """A container that holds a device. Its names are empty as far as they are not known."""

    # "namespace/name".
    pod: str
    pod_uid: str
    container: str
    resource: str


class DeviceStatus(Struct, frozen=True):
    """One device in one resource."""

    name: str
    key: str
    resource: str
    # The kubelet's ID; with `units` above 0, the start of that many numbered IDs.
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
    # In the model of the machine, which a topology file and the neighbours add to.
    place: Place = Place()
    # CPUs with equal numbers share a last-level cache.
    cache: int | None = None
    # The names of the GPUs that NVLinks lead straight to.
    nvlink_peers: tuple[str, ...] = ()
    # The prepared claims that have it, as "namespace/name".
    claims: tuple[str, ...] = ()
    # Only when the request names the device.
    history: tuple[Change, ...] = ()
    # Likewise, and in `discover`.
    grant: Grant | None = None


class ResourceStatus(Struct, frozen=True):
    """One resource, and how its front end is serving it."""

    name: str
    kind: str
    registered: bool
    # Why it is not registered, or not served whole.
    reason: str
    # Counted in IDs, as the kubelet counts.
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
    # What is listed only because a pod holds it, in words.
    retired: tuple[str, ...] = ()
    role: Role | None = None
    api: Api = "deviceplugin"


class WorkerStatus(Struct, frozen=True):
    """One unit, and its present worker."""

    name: str
    state: str
    pid: int | None
    restarts: int
    hangs: int
    probe_seconds: float
    note: str


class Latency(Struct):
    """How long one RPC of one resource has taken, as a histogram."""

    resource: str
    method: str
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0
    refusals: int = 0

    def observe(self, seconds: float) -> None:
        self.seconds += seconds
        self.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1


class Sample(Struct, frozen=True):
    """A measurement for the metrics. A name that ends in "_total" is a counter."""

    name: str
    help: str
    labels: dict[str, str]
    value: float


class Drain(Struct, frozen=True):
    """An operator's drain of one piece of hardware. This is a stored format."""

    key: str
    name: str
    reason: str
    time: float


class AllocationStatus(Struct, frozen=True):
    """What one container holds of one resource. The holder is empty as far as it is not known."""

    resource: str
    pod: str
    pod_uid: str
    container: str
    id_count: int
    # The keys of what no other resource may offer meanwhile.
    hardware: tuple[str, ...]
    # "namespace/name" of the claim through which it is held.
    claim: str = ""


class ClaimStatus(Struct, frozen=True):
    """A ResourceClaim that the kubelet has asked us to prepare."""

    # "namespace/name".
    name: str
    uid: str
    # By name. Empty until it is prepared.
    devices: tuple[str, ...]
    pods: tuple[str, ...]
    # Why it is not prepared.
    reason: str = ""


# Under one PCIe switch, on one NUMA node, or on several.
Spread = Literal["switch", "numa", "split"]
# Why a container is not aligned. Scripts go by these, and docs/placement.md explains each.
Miss = Literal[
    "", "request", "none_free", "order", "kubelet", "policy", "interrupted", "claim", "unknown"
]


class Layout(Struct, frozen=True):
    """How one container's devices lie. Bundles, such as the shared pool, play no part."""

    pod: str
    pod_uid: str
    container: str
    # By name.
    devices: tuple[str, ...]
    spread: Spread
    aligned: bool
    miss: Miss
    # The same in words.
    reason: str


# "published": the kubelet has the manifest, and cannot be asked what became of it.
PodState = Literal["waiting", "running", "rejected", "finished", "failed", "published"]


class StaticPodStatus(Struct, frozen=True):
    """One manifest of the static pods' folder."""

    # "namespace/name". Empty while the file has never been valid.
    name: str
    file: str
    state: PodState
    reason: str
    # Why an edit of the file is not in force yet.
    edit: str
    # The kubelet's Ready condition, and how often it has restarted the pod's containers.
    ready: bool = False
    restarts: int = 0
    # The pod is what its file says, and it runs steadily or has finished.
    settled: bool = False
    # Why its file, as that is now, will not come into force.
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
    """All that the daemon knows, at one moment."""

    resources: tuple[ResourceStatus, ...]
    devices: tuple[DeviceStatus, ...]
    skipped: tuple[Skipped, ...]
    workers: tuple[WorkerStatus, ...]
    problems: tuple[str, ...]
    # Each of those with its kind, and each failed device and unregistered or empty resource.
    problem_details: tuple[Problem, ...] = ()
    drains: tuple[Drain, ...] = ()
    allocations: tuple[AllocationStatus, ...] = ()
    claims: tuple[ClaimStatus, ...] = ()
    containers: tuple[Layout, ...] = ()
    static_pods: tuple[StaticPodStatus, ...] = ()
    pid: int = 0
    ready: bool = True
    # PodResources answers, so a device with no pods really has none.
    pods_known: bool = False
    # Only when the request names devices: their keys, and who holds them.
    keys: tuple[str, ...] = ()
    holders: tuple[Holder, ...] = ()
    # Only after a drain or an undrain: whether it has changed anything.
    changed: bool = False
    # Only when the request is for a report.
    histories: tuple[DeviceHistory, ...] = ()
    # Only when the request asks for metrics.
    latencies: tuple[Latency, ...] = ()
    samples: tuple[Sample, ...] = ()
