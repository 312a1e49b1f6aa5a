"""Defines what the supervisor and a worker say to each other."""

from typing import Any, TypeVar

from msgspec import Struct

from devwarden.proto.claims import AllocatedClaim, ClaimRef
from devwarden.proto.devices import Grant, Offer, Skipped
from devwarden.proto.evictions import Eviction
from devwarden.proto.facts import AllocationSummary, BaseFact, Fact
from devwarden.proto.problems import Problem
from devwarden.proto.status import Sample

F = TypeVar("F", bound=BaseFact)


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
    # It stops watching a drained device, and probes that once more on a `Reprobe`.
    reprobes: bool = False
    # It remembers faults, which a `Reprobe` can clear. A unit that `reprobes` always does.
    clears: bool = False
    # Its memo is stored under this name, if that is not the unit's.
    memo_name: str = ""
    # A scanner has the kind of the resources that are offered beneath it.
    kind: str = ""
    # It reports `Occupied`, so no allocation of its kind may end before the first has come.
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
    # Repair is on, so no fault's text may advise a drain, which would stop it.
    repairs: bool = False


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


class BaseQuestion(Struct, frozen=True, tag=True):
    """Something that the supervisor asks of one worker, and waits for."""


class Admission(BaseQuestion, frozen=True):
    """Has a delegate decide the Allocate of the container that the kubelet is admitting."""

    # The kubelet has picked this many IDs.
    count: int
    # This is the record up to the container before, or None if the checkpoint cannot be read.
    holdings: tuple[AllocationSummary, ...] | None
    # It has heard of these pods, as "namespace/name". This is None if it could not be asked.
    pods: frozenset[str] | None
    # It only wants advice, and its Allocate is still to come. The delegate changes nothing.
    dry_run: bool = False


class FetchClaim(BaseQuestion, frozen=True):
    """Has the `kube` worker fetch a claim from the API server."""

    claim: ClaimRef


class Reprobe(BaseQuestion, frozen=True):
    """Has a worker look at its drained device once more, before an undrain."""

    # If this key is given, that device's remembered faults are forgotten if it probes clean.
    clear: str


class CatchUp(BaseQuestion, frozen=True):
    """Has a worker answer once it has reported on things as they are now."""


class Restart(BaseQuestion, frozen=True):
    """Asks for a static pod, given by its name or its file's, to be run anew."""

    pod: str
    # It may take other adapters if its own are not to be had.
    may_move: bool
    # Only its edit that was taken back is tried again.
    retry_edit: bool


class Evict(BaseQuestion, frozen=True):
    """Asks for a pod to leave a failed device. A static pod is run anew on other devices."""

    # Only the UID picks the pod. Its "namespace/name" narrows the search, and may be empty.
    uid: str
    pod: str = ""
    # It has the failed device through this claim, given as "namespace/name", if through any.
    claim: str = ""
    # Nothing is changed, and the answer says what would happen.
    dry_run: bool = False


Question = Admission | FetchClaim | Reprobe | CatchUp | Restart | Evict


class Ask(Struct, frozen=True):
    """Carries a question. The worker sends an `Answer` with the same serial number."""

    serial: int
    # After this time on the monotonic clock the asker has been told no, so nothing may change.
    expires: float
    question: Question


# A worker sends the messages from here on.


class Hello(Struct, frozen=True):
    """An Assign has arrived and the worker's code is loaded. Hardware comes next."""


class Report(Struct, frozen=True):
    """Holds a whole snapshot, which replaces the unit's last one."""

    offers: tuple[Offer, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    # These units should exist beneath this one.
    units: tuple[Unit, ...] = ()
    # Each is logged once, and shown by `status` for as long as it is reported.
    problems: tuple[Problem, ...] = ()
    # This line says what the worker does at present, and is logged when it changes.
    note: str = ""
    # These are for the supervisor, and for the units that need them.
    facts: tuple[Fact, ...] = ()
    # The unit's next worker gets this, also after a restart. It is written to the state folder on
    # every change, so it is a stored format: JSON data, in which new fields must be optional.
    memo: Any = None

    def fact(self, kind: type[F]) -> F:
        """Return the report's fact of this kind, or else one with the kind's defaults."""
        return next((each for each in self.facts if isinstance(each, kind)), None) or kind()


class Preview(Struct, frozen=True):
    """Lists the devices that the first probe is about to look at, in case it never returns."""

    offers: tuple[Offer, ...]


class Beat(Struct, frozen=True):
    """A probe has finished. A Report precedes it when anything changed."""

    seconds: float


class Busy(Struct, frozen=True):
    """What the worker does next is slow by nature, and may take this long beyond the deadline.

    The worker sends 0 when that step is over.
    """

    seconds: float
    # It only waits for another worker's fact, so a first list waits that much longer too.
    awaits_fact: bool = False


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
    eviction: Eviction | None = None


class Crash(Struct, frozen=True):
    """A worker sends this as it dies, so that a crash loop costs one log line and no tracebacks."""

    reason: str


Message = Assign | Facts | Ask | Hello | Report | Preview | Beat | Busy | Samples | Answer | Crash
