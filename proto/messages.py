"""What the supervisor and a worker say to each other."""

from dataclasses import dataclass, field
from typing import Any

from devwarden.proto.devices import Grant, Offer, Skipped


@dataclass(frozen=True)
class Unit:
    """A job that should always have one worker. Units form trees: any report can ask for more."""

    # Unique and readable, such as "rdma/0000:3b:00".
    name: str
    # "module:Class". A string, so that the supervisor never imports a worker.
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


@dataclass(frozen=True)
class Host:
    """What every worker is told."""

    root: str
    boot_id: str
    interval: float
    deadline: float
    # Metrics are on, so samples are worth collecting.
    sampling: bool = False


@dataclass(frozen=True)
class Sample:
    """A measurement for the metrics. A name that ends in "_total" is a counter."""

    name: str
    help: str
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class Listed:
    """A device as the kubelet is told of it. The facts of `listed_topic` are lists of these."""

    name: str
    key: str
    healthy: bool
    details: dict[str, str]


# The topic of the keys of drained devices, whose workers let go of their drivers.
DRAINED = "drained"


def listed_topic(resource: str) -> str:
    return f"listed:{resource}"


# From the supervisor.


@dataclass(frozen=True)
class Assign:
    """The first message, sent again when settings change."""

    host: Host
    spec: Any
    memo: Any
    facts: dict[str, Any]


@dataclass(frozen=True)
class Facts:
    facts: dict[str, Any]


@dataclass(frozen=True)
class Ask:
    """An Allocate for one container, for the resource's delegate to decide."""

    serial: int
    # How many IDs the kubelet picked, by device key.
    picked: dict[str, int]
    # On the monotonic clock. After this the kubelet has been told no: change nothing.
    expires: float


# From a worker.


@dataclass(frozen=True)
class Hello:
    """An Assign has arrived and the worker's code is loaded. Hardware comes next."""


@dataclass(frozen=True)
class Report:
    """A whole snapshot, which replaces the unit's last one."""

    offers: tuple[Offer, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    # The units that should exist beneath this one.
    units: tuple[Unit, ...] = ()
    # Each is logged once, and shown by `status` for as long as it is reported.
    problems: tuple[str, ...] = ()
    # One line on what the worker does at present, logged when it changes.
    note: str = ""
    # By topic, for the units that need them.
    facts: dict[str, Any] = field(default_factory=dict)
    # Handed to this unit's next worker, also after a restart. It is written to the state folder
    # on every change, so it is a stored format: JSON data, with new fields optional.
    memo: Any = None
    # Claims that running containers still occupy, whatever PodResources says.
    in_use: tuple[str, ...] = ()
    # CPUs that devwarden's own processes must keep off.
    reserved_cpus: tuple[int, ...] = ()


@dataclass(frozen=True)
class Preview:
    """The devices that the first probe is about to look at, to list if it never returns."""

    offers: tuple[Offer, ...]


@dataclass(frozen=True)
class Beat:
    """A probe has finished. A Report precedes it when anything changed."""

    seconds: float


@dataclass(frozen=True)
class Samples:
    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class Answer:
    serial: int
    # The keys of the devices to grant. They must be Healthy.
    keys: tuple[str, ...] = ()
    # Added to the devices' own grants, over whose variables it wins.
    grant: Grant = field(default_factory=Grant)
    refusal: str = ""


@dataclass(frozen=True)
class Crash:
    """Last words, so that a crash loop costs one log line and not a traceback a time."""

    reason: str


Message = Assign | Facts | Ask | Hello | Report | Preview | Beat | Samples | Answer | Crash
