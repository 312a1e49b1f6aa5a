"""Defines what workers tell each other, and the supervisor tells them, on named topics."""

from typing import TYPE_CHECKING, Literal, Union

from msgspec import Struct

from devwarden.proto.claims import SliceDevice
from devwarden.proto.devices import Attributes, Place, Remedy, Role
from devwarden.proto.kernel_log import KernelEvent
from devwarden.proto.settings import EventKind
from devwarden.proto.status import Holder, RemedyOrNone, StaticPodStatus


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
    # This is None if the labels have never been fetched, and the last try has failed.
    labels: dict[str, str] | None


class DeviceGroup(Struct, frozen=True):
    """Counts the devices of one resource that differ only in where they are."""

    resource: str
    kind: str
    attributes: Attributes
    slots: int
    count: int
    # They are parts of the cards with these keys.
    cut_from: tuple[str, ...] = ()


class Failure(Struct, frozen=True):
    """Names a device that has failed, or a resource that is short of devices."""

    name: str
    reason: str
    remedy: Remedy = "inspect"


class Census(BaseFact, frozen=True):
    """Says what the node has, for its labels, and what of that has failed."""

    groups: tuple[DeviceGroup, ...]
    failed: tuple[Failure, ...]


class MigStrategy(BaseFact, frozen=True):
    """Names the strategy in force, which the file of NVIDIA's plugin can set."""

    name: str


class Slices(BaseFact, frozen=True):
    """Lists the ResourceSlices that the node should have."""

    serial: int
    slices: tuple[tuple[SliceDevice, ...], ...]
    # These slices follow them. With no amounts, or where the API server drops those, the blocks do.
    amounts: tuple[tuple[SliceDevice, ...], ...] = ()
    blocks: tuple[tuple[SliceDevice, ...], ...] = ()


class SlicesPublished(BaseFact, frozen=True):
    """Names the `Slices` that the API server last had in full."""

    serial: int
    drops_amounts: bool = False


class RuntimeCdi(BaseFact, frozen=True):
    # This says why the container runtime does not act on our CDI specs, or is "" if it does.
    objection: str

    @property
    def ignores_cdi(self) -> bool:
        """Return whether it surely ignores them. This reads the text, as only that is stored."""
        phrases = " has no CDI", " has CDI off", " reads no CDI specs"
        return any(phrase in self.objection for phrase in phrases)


class RuntimeSetup(BaseFact, frozen=True):
    """Says how the container runtime is set up. This is a stored format.

    There is no such fact while a runtime has a socket, and has never answered.
    """

    # This is its name and version, or "" if the node has none that could say.
    runtime: str = ""
    # This says why it acts on no CDI names at all, or is "" if it does.
    no_cdi: str = ""
    # It reads specs in these folders, of which a later one wins. With none, it has the usual ones.
    cdi_dirs: tuple[str, ...] = ()
    # It cannot read version 0.7 of CDI's format.
    reads_only_old_cdi: bool = False
    # A pod that names no RuntimeClass gets this handler.
    default_handler: str = ""
    # This gives the program that runs each handler's containers, or "" where that is not known.
    programs: dict[str, str] = {}


class KubeletCdi(BaseFact, frozen=True):
    """Says whether the kubelet passes CDI names on. One that does not drops them in silence."""

    passes_names: bool = True


class Drained(BaseFact, frozen=True):
    """Lists the keys of the drained devices, whose workers let go of their drivers."""

    keys: tuple[str, ...]
    # Each was last drained at this Unix time.
    times: tuple[float, ...] = ()


class KernelLog(BaseFact, frozen=True):
    """Holds the latest lines of the kernel's log that concern devices, the oldest first.

    A line stays here after it has been dealt with, so a worker must remember how far it has got.
    """

    events: tuple[KernelEvent, ...] = ()


class GpuCard(BaseFact, frozen=True):
    """Describes one NVIDIA card to the workers of the others."""

    subject: str
    uuid: str
    address: str
    model: str
    minor: int | None
    index: int | None
    # It has had that index since this time, on the monotonic clock.
    since: float
    # These are the far ends of the NVLinks that are up, or None if it is closed or in MIG mode.
    links: tuple[str, ...] | None
    # These are the profiles of its MIG instances, or None if it is not in MIG mode.
    profiles: tuple[str, ...] | None
    # Its links lead to NVSwitches.
    switched: bool = False
    # Its last probe found no fault.
    sound: bool = False

    @property
    def in_mig_mode(self) -> bool:
        return self.profiles is not None


class GpuNodes(BaseFact, frozen=True):
    """Says which numbered nodes lead to one NVIDIA card, whether or not that card is served."""

    subject: str
    # The keys are the UUIDs of the card and of its MIG instances.
    nodes: dict[str, tuple[str, ...]]


class GpuPeering(BaseFact, frozen=True):
    """Lists the pairs of NVIDIA cards, by PCI address, that have links and no peer-to-peer."""

    broken: tuple[tuple[str, str], ...] = ()


class Listed(Struct, frozen=True):
    name: str
    key: str
    healthy: bool
    attributes: Attributes


class Listing(BaseFact, frozen=True):
    """Lists the devices of one resource, once all its workers have reported."""

    subject: str
    devices: tuple[Listed, ...]


class AllocationSummary(Struct, frozen=True):
    """Describes one allocation to a worker. The holder is empty until it is known."""

    pod_uid: str
    container: str
    resource: str
    # The kind is "" for a resource that has never been ours.
    kind: str
    # It has this many IDs, and each stood for `unit_size` when granted, or 0 if that is unknown.
    count: int
    unit_size: float
    env: dict[str, str]
    # These are the paths of its device nodes. CDI may bring more.
    nodes: tuple[str, ...] = ()
    # These are all its CDI names.
    cdi: tuple[str, ...] = ()
    # This is "namespace/name", once that is known.
    pod: str = ""
    of_claim: bool = False


class Granted(BaseFact, frozen=True):
    """Passes on the record of allocations."""

    # The kubelet's checkpoint had this stamp when the record last read it.
    stamp: tuple[int, ...]
    # This is None while there is a checkpoint and it has never been readable.
    holdings: tuple[AllocationSummary, ...] | None
    # This is the same stamp of the kubelet's record of claims, or None while DRA is off.
    claims_stamp: tuple[int, ...] | None = None
    # These pods have a claim, and it is not known which of their containers has what.
    undecided_pods: tuple[str, ...] = ()


class Occupied(BaseFact, frozen=True):
    """Lists the hardware that running containers still use, whatever PodResources says."""

    keys: tuple[str, ...] = ()


class ReservedCpus(BaseFact, frozen=True):
    """Lists the CPUs that devwarden's own processes must keep off."""

    cpus: tuple[int, ...] = ()


class PodsWanted(BaseFact, frozen=True):
    """Says that a worker needs the kubelet to be asked about its pods."""

    # It waits for a `KubeletPods` that was asked for after this time, on the monotonic clock.
    after: float = 0.0
    # It waits for a pod to let go of devices, so the record of allocations must be kept fresh.
    for_release: bool = False


class KubeletPods(BaseFact, frozen=True):
    """Lists the pods that the kubelet wants running. It is renewed only when a report asks."""

    # The kubelet was asked at this time, on the monotonic clock.
    asked: float
    # Each is "namespace/name". This is None if the kubelet did not answer.
    names: tuple[str, ...] | None


class Served(Struct, frozen=True):
    # The kubelet is watching it.
    registered: bool
    # This maps each ID, or the start of numbered IDs, to its device's key, where IDs name devices.
    keys: dict[str, str]
    # This maps each of those keys to the device's name.
    names: dict[str, str]
    role: Role | None


class AllocatedIds(Struct, frozen=True):
    """Lists the IDs of one allocation, of any plugin. The holder is empty until it is known."""

    pod: str
    pod_uid: str
    container: str
    resource: str
    ids: tuple[str, ...]


class Capacity(BaseFact, frozen=True):
    """Holds what it takes to tell whether a pod would fit."""

    # Every resource that we serve is in it.
    complete: bool
    served: dict[str, Served]
    held: tuple[AllocatedIds, ...]


class DevicePreference(Struct, frozen=True):
    """Describes one container's request of one resource."""

    resource: str
    count: int
    # It had this many IDs of each device before, by key.
    keys: dict[str, int]


class DevicePreferences(BaseFact, frozen=True):
    """Lists the devices that static pods had, and should get again."""

    # This tells one admission from the next.
    serial: int
    # These belong to the pod that the kubelet is about to admit.
    preferences: tuple[DevicePreference, ...]
    # The pods that are still waiting had this many IDs, by resource and key.
    kept: dict[str, dict[str, int]]


class DeviceEvent(Struct, frozen=True):
    """A hook gets this as JSON, with these field names. It is a stored format."""

    event: EventKind
    # This is Unix time.
    time: float
    device: str
    key: str
    resources: tuple[str, ...]
    # This says why it is Unhealthy now, or is "" if it is not. A warning has its text here.
    reason: str
    pods: tuple[Holder, ...]
    # It is the same when the event is repeated, and no other event has it.
    id: str = ""
    # This would end the device's fault.
    remedy: RemedyOrNone = ""
    # For an event of a repair, that had taken this many seconds by then.
    seconds: float | None = None


class StaticPods(BaseFact, frozen=True):
    pods: tuple[StaticPodStatus, ...]
    # Each event is repeated here until it is among the `PodEventsTaken`.
    events: tuple[DeviceEvent, ...] = ()


class PodEventsTaken(BaseFact, frozen=True):
    """Lists the IDs of the static pods' events that the supervisor has stored."""

    ids: tuple[str, ...]


class DeviceEvents(BaseFact, frozen=True):
    """Holds the next events for the unit with this name, each after its serial number."""

    subject: str
    events: tuple[tuple[int, DeviceEvent], ...]


class EventsDone(BaseFact, frozen=True):
    """Gives the serial number of the last of its `DeviceEvents` that a worker is done with."""

    serial: int = 0


class Shortfall(BaseFact, frozen=True):
    """Says how many devices a scanner has found, if the config expects more."""

    text: str = ""


class Confined(BaseFact, frozen=True):
    """Lists the IDs of containers that may have lost CPUs by inheriting the runtime's affinity."""

    runtime_cpus: frozenset[int] = frozenset()
    containers: tuple[str, ...] = ()


class Dedicated(BaseFact, frozen=True):
    """Says what containers on exclusive CPUs need of the host. This is a stored format."""

    # The containers with these IDs have no CFS quota. Their pods are to have none either, for as
    # long as the containers are on these CPUs.
    unthrottled: dict[str, tuple[int, ...]] = {}
    # The containers with these IDs are to have no load balancing while they are on these CPUs.
    unbalanced: dict[str, tuple[int, ...]] = {}


class PoolOptions(Struct, frozen=True):
    """Holds what one CPU pool asks of the kernel."""

    name: str
    cpus: tuple[int, ...]
    load_balancing: bool = True
    idle_latency_us: int | None = None
    governor: str = ""


class TunedPools(BaseFact, frozen=True):
    """Lists the CPU pools that have any options."""

    pools: tuple[PoolOptions, ...] = ()


class PodQuestions(BaseFact, frozen=True):
    """Lists the pods, by UID, that the container runtime is to be asked about."""

    serial: int
    # The kubelet has let go of their claims, but they may still run.
    ending: tuple[str, ...]
    # Their containers may still have these nodes, which their cards no longer have. With none,
    # it is not known which nodes they started with.
    renumbered: dict[str, tuple[str, ...]]


class PodAnswers(BaseFact, frozen=True):
    """Holds what the container runtime has just said about the `PodQuestions` with this serial."""

    serial: int
    # These pods have neither a container nor a sandbox.
    ended: tuple[str, ...]
    # This gives the device nodes of each renumbered pod's containers, by container name.
    nodes: dict[str, dict[str, tuple[str, ...]]]


class DeclaredPlaces(BaseFact, frozen=True):
    """Holds what the topology file says, by PCI address."""

    places: dict[str, Place]


# A finding with this subject matters only on a node with several kinds of device.
TOPOLOGY_MANAGER = "Topology Manager"
# One with this subject matters only where both GPUs and HCAs are served.
GPUDIRECT = "GPUDirect RDMA"


class Finding(Struct, frozen=True):
    """`devwarden check` prints each of these as one line."""

    level: Literal["ok", "warning", "error"]
    subject: str
    message: str
    fix: str = ""


class Findings(BaseFact, frozen=True):
    findings: tuple[Finding, ...]
    # Static pods ask for these resources, each at a file and line. The kubelet has the next ones.
    asked: dict[str, str] = {}
    known_to_kubelet: tuple[str, ...] = ()
    # None of the findings quotes a user's file or program, so a report may keep them whole.
    about_node: bool = False


if TYPE_CHECKING:
    Fact = BaseFact
else:
    # msgspec decodes a fact only as a member of a union, so every fact must be defined above.
    Fact = Union[*BaseFact.__subclasses__()]
