"""What the supervisor and a worker say to each other."""

from typing import Any

from msgspec import Struct

from devwarden.proto.claims import AllocatedClaim, ClaimRef
from devwarden.proto.devices import Grant, Offer, Skipped
from devwarden.proto.facts import Fact, Holding
from devwarden.proto.problems import Problem
from devwarden.proto.status import Sample


class Unit(Struct, frozen=True):
    """A job that should always have one worker. Units form trees: any report can ask for more."""

    # Unique and readable, such as "rdma/0000:3b:00".
    name: str
    # This names the worker's class as "module:Class", beneath `devwarden.workers`.
    worker: str
    # The worker's own settings. When they change, the running worker is told.
    spec: Any = None
    # The topics of the facts that it is sent.
    needs: tuple[str, ...] = ()
    # Seconds of silence that it is allowed beyond the deadline, for work that is slow by nature.
    patience: float = 0.0
    # Its memo outlives a reboot.
    durable: bool = False
    # It changes the node or the cluster, so commands that only look do not start it.
    acts: bool = False
    # The devices that it looks after, by the names that an operator knows, where `name` lacks them.
    subject: str = ""
    # It stops watching a drained device, and takes an Ask as the order to probe that once more.
    reprobes: bool = False
    # The name that its memo is stored under, where that is not the unit's.
    memo_name: str = ""
    # A scanner has the kind of the resources that are offered beneath it.
    kind: str = ""
    # Its reports have `in_use`, so no allocation of its kind may end before the first has come.
    sees_containers: bool = False


class Host(Struct, frozen=True):
    """What every worker is told."""

    root: str
    boot_id: str
    interval: float
    deadline: float
    # Metrics are on, so samples are worth collecting.
    sampling: bool = False
    # For `devwarden report`: the folder in which to keep a copy of the host's files that are read.
    capture: str = ""


# From the supervisor.


class Assign(Struct, frozen=True):
    """The first message, sent again when settings change."""

    host: Host
    spec: Any
    memo: Any
    facts: tuple[Fact, ...]


class Facts(Struct, frozen=True):
    """All the facts that the unit needs, sent when any of them changes."""

    facts: tuple[Fact, ...]


class Admission(Struct, frozen=True):
    """What the kubelet shows of its state while it admits a container."""

    # The record of allocations, up to the container before. None: the checkpoint cannot be read.
    holdings: tuple[Holding, ...] | None
    # The pods that it has heard of, as "namespace/name". None: it could not be asked.
    pods: frozenset[str] | None
    # It only wants advice, and its Allocate is still to come. The delegate changes nothing.
    dry_run: bool = False


class Restart(Struct, frozen=True):
    """A request to run a static pod anew."""

    # Its name, or its file's.
    pod: str
    # It may take other adapters if its own are not to be had.
    may_move: bool


class Ask(Struct, frozen=True):
    """An Allocate for one container, for a delegate to decide. See also `Unit.reprobes`."""

    serial: int
    # How many IDs the kubelet picked, by device key.
    picked: dict[str, int]
    # On the monotonic clock. After this the kubelet has been told no: change nothing.
    expires: float
    # The key of a device whose remembered faults are to be forgotten, if it probes clean.
    clear: str = ""
    # In place of an Allocate: a claim to fetch from the API server.
    claim: ClaimRef | None = None
    admission: Admission | None = None
    restart: Restart | None = None


# From a worker.


class Hello(Struct, frozen=True):
    """An Assign has arrived and the worker's code is loaded. Hardware comes next."""


class Report(Struct, frozen=True):
    """A whole snapshot, which replaces the unit's last one."""

    offers: tuple[Offer, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    # The units that should exist beneath this one.
    units: tuple[Unit, ...] = ()
    # Each is logged once, and shown by `status` for as long as it is reported.
    problems: tuple[Problem, ...] = ()
    # One line on what the worker does at present, logged when it changes.
    note: str = ""
    # For the units that need them.
    facts: tuple[Fact, ...] = ()
    # Handed to this unit's next worker, also after a restart. It is written to the state folder
    # on every change, so it is a stored format: JSON data, with new fields optional.
    memo: Any = None
    # The keys of hardware that running containers still occupy, whatever PodResources says.
    in_use: tuple[str, ...] = ()
    # CPUs that devwarden's own processes must keep off.
    reserved_cpus: tuple[int, ...] = ()
    # It waits for a `KubeletPods` that was asked for after this time, on the monotonic clock.
    pods_wanted_after: float = 0.0
    # It waits for a pod to let go of devices, so the record of allocations must be kept fresh.
    awaits_release: bool = False
    # The serial number of the last of its `DeviceEvents` that it is done with.
    events_done: int = 0
    # How many devices it has found, in words, if the config expects more.
    shortfall: str = ""


class Preview(Struct, frozen=True):
    """The devices that the first probe is about to look at, to list if it never returns."""

    offers: tuple[Offer, ...]


class Beat(Struct, frozen=True):
    """A probe has finished. A Report precedes it when anything changed."""

    seconds: float


class Busy(Struct, frozen=True):
    """What the worker does next is slow by nature, and may take this long beyond the deadline."""

    seconds: float


class Samples(Struct, frozen=True):
    """The worker's measurements, sent when they change and only while metrics are on."""

    samples: tuple[Sample, ...]


class Answer(Struct, frozen=True):
    """A delegate's decision on an Ask."""

    serial: int
    # The keys of the devices to grant. They must be Healthy.
    keys: tuple[str, ...] = ()
    # Added to the devices' own grants, over whose variables it wins.
    grant: Grant = Grant()
    refusal: str = ""
    claim: AllocatedClaim | None = None


class Crash(Struct, frozen=True):
    """Last words, so that a crash loop costs one log line and not a traceback a time."""

    reason: str


Message = Assign | Facts | Ask | Hello | Report | Preview | Beat | Busy | Samples | Answer | Crash
