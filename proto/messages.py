"""Defines what the supervisor and a worker say to each other."""

from typing import Any

from msgspec import Struct

from devwarden.proto.claims import AllocatedClaim, ClaimRef
from devwarden.proto.devices import Grant, Offer, Skipped
from devwarden.proto.facts import Fact, Holding
from devwarden.proto.problems import Problem
from devwarden.proto.status import Sample


class Unit(Struct, frozen=True):
    """A unit is a job that should always have one worker. Any report can ask for more units."""

    # The name is unique and readable, such as "rdma/0000:3b:00".
    name: str
    # This names the worker's class as "module:Class", beneath `devwarden.workers`.
    worker: str
    # These are the worker's own settings. When they change, the running worker is told.
    spec: Any = None
    # It is sent the facts on these topics.
    needs: tuple[str, ...] = ()
    # It may be silent for this many seconds beyond the deadline, as its work is slow by nature.
    patience: float = 0.0
    # Its memo outlives a reboot.
    durable: bool = False
    # It changes the node or the cluster, so commands that only look do not start it.
    acts: bool = False
    # This names the devices that it looks after, as an operator knows them, if `name` does not.
    subject: str = ""
    # It stops watching a drained device, and takes an Ask as the order to probe that once more.
    reprobes: bool = False
    # Its memo is stored under this name, if that is not the unit's.
    memo_name: str = ""
    # A scanner has the kind of the resources that are offered beneath it.
    kind: str = ""
    # Its reports have `in_use`, so no allocation of its kind may end before the first has come.
    sees_containers: bool = False


class Host(Struct, frozen=True):
    root: str
    boot_id: str
    interval: float
    deadline: float
    # Metrics are on, so samples are worth collecting.
    sampling: bool = False
    # `devwarden report` has a copy of each host file that is read kept in this folder.
    capture: str = ""


# The supervisor sends the messages from here to `Ask`.


class Assign(Struct, frozen=True):
    """This is the first message, and it is sent again when settings change."""

    host: Host
    spec: Any
    memo: Any
    facts: tuple[Fact, ...]


class Facts(Struct, frozen=True):
    """Carries all the facts that the unit needs, whenever any of them changes."""

    facts: tuple[Fact, ...]


class Admission(Struct, frozen=True):
    """Holds what the kubelet shows of its state while it admits a container."""

    # This is the record up to the container before, or None if the checkpoint cannot be read.
    holdings: tuple[Holding, ...] | None
    # It has heard of these pods, as "namespace/name". This is None if it could not be asked.
    pods: frozenset[str] | None
    # It only wants advice, and its Allocate is still to come. The delegate changes nothing.
    dry_run: bool = False


class Restart(Struct, frozen=True):
    """Asks for a static pod, given by its name or its file's, to be run anew."""

    pod: str
    # It may take other adapters if its own are not to be had.
    may_move: bool
    # Only its edit that was taken back is tried again.
    retry_edit: bool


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


# A worker sends the messages from here on.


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
    """Lists the devices that the first probe is about to look at, in case it never returns."""

    offers: tuple[Offer, ...]


class Beat(Struct, frozen=True):
    """A probe has finished. A Report precedes it when anything changed."""

    seconds: float


class Busy(Struct, frozen=True):
    """What the worker does next is slow by nature, and may take this long beyond the deadline."""

    seconds: float


class Samples(Struct, frozen=True):
    """Carries the worker's measurements whenever they change, while metrics are on."""

    samples: tuple[Sample, ...]


class Answer(Struct, frozen=True):
    serial: int
    # The devices with these keys are granted. They must be Healthy.
    keys: tuple[str, ...] = ()
    # This is added to the devices' own grants, and wins over their variables.
    grant: Grant = Grant()
    refusal: str = ""
    claim: AllocatedClaim | None = None


class Crash(Struct, frozen=True):
    """A worker sends this as it dies, so that a crash loop costs one log line and no tracebacks."""

    reason: str


Message = Assign | Facts | Ask | Hello | Report | Preview | Beat | Busy | Samples | Answer | Crash
