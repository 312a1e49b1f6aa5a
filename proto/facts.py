"""What workers tell each other, and the supervisor tells them, on named topics."""

from typing import Literal

from msgspec import Struct

from devwarden.proto.claims import SliceDevice
from devwarden.proto.devices import Attributes, Place, Role
from devwarden.proto.settings import EventKind
from devwarden.proto.status import Holder, StaticPodStatus


class BaseFact(Struct, frozen=True, tag=True):
    """A unit is sent the facts whose topics it `needs`. A newer one replaces the last."""

    @classmethod
    def topic_of(cls, subject: str = "") -> str:
        """Some kinds of fact have one topic for each subject, such as a resource."""
        return f"{cls.__name__}:{subject}"

    @property
    def topic(self) -> str:
        return self.topic_of(getattr(self, "subject", ""))


class NodeLabels(BaseFact, frozen=True):
    """The Node's labels, as the API server has them."""

    # None: they have never been fetched, and the last try has failed.
    labels: dict[str, str] | None


class Alike(Struct, frozen=True):
    """The devices of one resource that differ only in where they are."""

    resource: str
    kind: str
    attributes: Attributes
    slots: int
    count: int
    # The keys of the cards that they are parts of.
    cut_from: tuple[str, ...] = ()


class Census(BaseFact, frozen=True):
    """What the node has, for its labels, and what of that has failed."""

    groups: tuple[Alike, ...]
    # Each device's name, and the reason.
    failed: tuple[tuple[str, str], ...]


class MigStrategy(BaseFact, frozen=True):
    """The one in force, which the file of NVIDIA's plugin can set."""

    name: str


class Slices(BaseFact, frozen=True):
    """The ResourceSlices that the node should have."""

    serial: int
    slices: tuple[tuple[SliceDevice, ...], ...]


class SlicesPublished(BaseFact, frozen=True):
    """The `Slices` that the API server last had in full."""

    serial: int


class RuntimeCdi(BaseFact, frozen=True):
    """Whether the container runtime acts on our CDI specs."""

    # Why it does not. Empty: it does.
    objection: str

    @property
    def ignores_cdi(self) -> bool:
        """Whether it is known not to, rather than not known to. Only the text is stored."""
        phrases = " has no CDI", " has CDI off", " reads no CDI specs"
        return any(phrase in self.objection for phrase in phrases)


class Drained(BaseFact, frozen=True):
    """The keys of the drained devices, whose workers let go of their drivers."""

    keys: tuple[str, ...]
    # When each was last drained, as Unix time.
    times: tuple[float, ...] = ()


class GpuCard(BaseFact, frozen=True):
    """The NVIDIA card at one place, for the workers of the others."""

    subject: str
    uuid: str
    address: str
    model: str
    minor: int | None
    index: int | None
    # Since when it has had that index, on the monotonic clock.
    since: float
    # The far end of each NVLink that is up. None: it is not being watched, or is in MIG mode.
    links: tuple[str, ...] | None
    # Of its MIG instances. None: it is not in MIG mode.
    profiles: tuple[str, ...] | None

    @property
    def in_mig_mode(self) -> bool:
        return self.profiles is not None


class Listed(Struct, frozen=True):
    """A device as the inventory publishes it."""

    name: str
    key: str
    healthy: bool
    attributes: Attributes


class Listing(BaseFact, frozen=True):
    """The devices of one resource, once all its workers have reported."""

    subject: str
    devices: tuple[Listed, ...]


class Holding(Struct, frozen=True):
    """One allocation, as far as a worker needs it. The holder is empty until it is known."""

    pod_uid: str
    container: str
    resource: str
    # Empty for a resource that has never been ours.
    kind: str
    # Of IDs, and how much each stood for when it was granted; 0 where that is not known.
    count: int
    unit_size: float
    env: dict[str, str]
    # The paths of its device nodes, and whether CDI brings more.
    nodes: tuple[str, ...] = ()
    has_cdi: bool = False


class Granted(BaseFact, frozen=True):
    """The record of allocations."""

    # Of the kubelet's checkpoint, when the record last took it in.
    stamp: tuple[int, ...]
    # None while there is a checkpoint and it has never been readable.
    holdings: tuple[Holding, ...] | None
    # The same stamp of the kubelet's record of claims. None: DRA is off.
    claims_stamp: tuple[int, ...] | None = None
    # The UIDs of pods with a claim, of which it is not known which container has what.
    undecided_pods: tuple[str, ...] = ()


class KubeletPods(BaseFact, frozen=True):
    """The pods that the kubelet wants running. It is renewed only when a report asks for that."""

    # On the monotonic clock.
    asked: float
    # As "namespace/name". None: the kubelet did not answer.
    names: tuple[str, ...] | None


class Served(Struct, frozen=True):
    """One of our resources."""

    # The kubelet is watching it.
    registered: bool
    # Each device's key, by its ID or the start of its numbered IDs. Empty where IDs name no device.
    keys: dict[str, str]
    # Each of those devices' names, by its key.
    names: dict[str, str]
    role: Role | None


class Held(Struct, frozen=True):
    """The IDs of one allocation, of any plugin. The holder is empty until it is known."""

    pod: str
    pod_uid: str
    container: str
    resource: str
    ids: tuple[str, ...]


class Capacity(BaseFact, frozen=True):
    """What it takes to tell whether a pod would fit."""

    # Every resource that we serve is in it.
    complete: bool
    served: dict[str, Served]
    held: tuple[Held, ...]


class Wish(Struct, frozen=True):
    """One container's request of one resource."""

    resource: str
    count: int
    # How many IDs of each device it had before, by key.
    keys: dict[str, int]


class Wishes(BaseFact, frozen=True):
    """The devices that static pods had, and should get again."""

    # Tells one admission from the next.
    serial: int
    # Those of the pod that the kubelet is about to admit.
    wishes: tuple[Wish, ...]
    # Those of the pods that are still waiting: how many IDs, by resource and key.
    kept: dict[str, dict[str, int]]


class DeviceEvent(Struct, frozen=True):
    """What a hook is told. The field names are those of its JSON. This is a stored format."""

    event: EventKind
    # Unix time.
    time: float
    device: str
    key: str
    resources: tuple[str, ...]
    # Why it is Unhealthy now. Empty: it is not.
    reason: str
    pods: tuple[Holder, ...]
    # It is the same when the event is repeated, and no other event has it.
    id: str = ""


class StaticPods(BaseFact, frozen=True):
    """How the static pods are doing."""

    pods: tuple[StaticPodStatus, ...]
    # Their events, which are repeated here until they are among the `PodEventsTaken`.
    events: tuple[DeviceEvent, ...] = ()


class PodEventsTaken(BaseFact, frozen=True):
    """The IDs of the static pods' events that the supervisor has stored."""

    ids: tuple[str, ...]


class DeviceEvents(BaseFact, frozen=True):
    """The next events for the unit with this name, each after its serial number."""

    subject: str
    events: tuple[tuple[int, DeviceEvent], ...]


class Confined(BaseFact, frozen=True):
    """The containers that may have lost CPUs to the affinity that they inherit from the runtime."""

    runtime_cpus: frozenset[int] = frozenset()
    # By ID.
    containers: tuple[str, ...] = ()


class PodQuestions(BaseFact, frozen=True):
    """The pods, by UID, that the container runtime is to be asked about."""

    serial: int
    # The kubelet has let go of their claims, but they may still run.
    ending: tuple[str, ...]
    # Their containers may still have these nodes, which their cards no longer have. With none,
    # it is not known which nodes they started with.
    renumbered: dict[str, tuple[str, ...]]


class PodAnswers(BaseFact, frozen=True):
    """What the container runtime has just said about the `PodQuestions` with this serial."""

    serial: int
    # The pods that have neither a container nor a sandbox.
    ended: tuple[str, ...]
    # For each renumbered pod, the device nodes of each of its containers, by name.
    nodes: dict[str, dict[str, tuple[str, ...]]]


class DeclaredPlaces(BaseFact, frozen=True):
    """What the topology file says, by PCI address."""

    places: dict[str, Place]


# The subject of a finding that matters only on a node with several kinds of device.
TOPOLOGY_MANAGER = "Topology Manager"


class Finding(Struct, frozen=True):
    """One line of `devwarden check`."""

    level: Literal["ok", "warning", "error"]
    subject: str
    message: str
    fix: str = ""


class Findings(BaseFact, frozen=True):
    """What the worker of `devwarden check` has found on the node."""

    findings: tuple[Finding, ...]
    # The resources that static pods ask for, each with a file and line; those that the kubelet has.
    asked: dict[str, str] = {}
    known_to_kubelet: tuple[str, ...] = ()
    # None of the findings quotes a user's file or program, so a report may keep them whole.
    about_node: bool = False


Fact = (
    NodeLabels
    | Census
    | MigStrategy
    | Slices
    | SlicesPublished
    | RuntimeCdi
    | Drained
    | GpuCard
    | Listing
    | Granted
    | KubeletPods
    | DeclaredPlaces
    | Findings
    | Capacity
    | Wishes
    | StaticPods
    | PodEventsTaken
    | DeviceEvents
    | Confined
    | PodQuestions
    | PodAnswers
)
