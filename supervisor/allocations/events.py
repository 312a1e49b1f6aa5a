"""These events change the record of allocations. Times are on the monotonic clock."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from devwarden.proto.claims import ClaimUser
from devwarden.supervisor.allocations.allocation import Allocation, Key, Share
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice


class PodList(Struct, frozen=True):
    """This is one answer of PodResources, which calls each pod "namespace/name"."""

    names: frozenset[str] = frozenset()
    # It maps each resource, and then each pod, to the IDs that the pod holds.
    ids: dict[str, dict[str, frozenset[str]]] = {}


class Allocated(Struct, frozen=True):
    """We have answered an Allocate. The allocation's IDs are sorted."""

    allocation: Allocation
    time: float


class KubeletSeen(Struct, frozen=True):
    """A kubelet's socket was found. `identity` differs for each start of the kubelet."""

    identity: str
    started: float


class CheckpointRead(Struct, frozen=True):
    """The kubelet's checkpoint was read. A missing or broken one causes no event."""

    entries: Sequence[Allocation]


class PodsNamed(Struct, frozen=True):
    """The pods' log folders gave "namespace/name" for these UIDs."""

    names: Mapping[str, str]


class PodsListed(Struct, frozen=True):
    """The running kubelet has answered a PodResources call that began at the time `asked`."""

    pods: PodList
    asked: float


class ContainersInspected(Struct, frozen=True):
    """The runtime has said which device nodes containers have, by pod UID and container name."""

    nodes: Mapping[str, Mapping[str, Collection[str]]]


class SharesFound(Struct, frozen=True):
    """The inventory has worked out more of what an allocation stands for."""

    key: Key
    shares: tuple[Share, ...]
    kind: str


class CardsSeen(Struct, frozen=True):
    """The inventory has compared an allocation with its cards, which now have these nodes."""

    key: Key
    nodes: set[str]
    # Every worker has reported, and the grant is fit to be replayed.
    is_valid: bool


class TimePassed(Struct, frozen=True):
    """A refresh is under way. `in_use` has the hardware that containers run on."""

    now: float
    in_use: Collection[str] = ()


class ClaimPrepared(Struct, frozen=True):
    """Prepare has accepted a claim."""

    claim: Claim


class ClaimUnprepared(Struct, frozen=True):
    """The kubelet has called Unprepare, which alone does not end a claim."""

    uid: str


class ClaimRenewed(Struct, frozen=True):
    """A claim's devices have been given the grants that their cards have now."""

    uid: str
    devices: tuple[ClaimedDevice, ...]


class ClaimUsersFound(Struct, frozen=True):
    """The API server has said which containers use a claim."""

    uid: str
    users: tuple[ClaimUser, ...]


class KubeletClaimsRead(Struct, frozen=True):
    """The kubelet's `dra_manager_state` and its pods' folders were read."""

    # The keys are UIDs. It is None if the file is missing or broken.
    claims: Mapping[str, Claim] | None
    # These pods have a folder, and those have ended according to the runtime.
    pod_uids: frozenset[str] = frozenset()
    ended: frozenset[str] = frozenset()


Event = (
    Allocated
    | KubeletSeen
    | CheckpointRead
    | PodsNamed
    | PodsListed
    | ContainersInspected
    | SharesFound
    | CardsSeen
    | TimePassed
    | ClaimPrepared
    | ClaimUnprepared
    | ClaimRenewed
    | ClaimUsersFound
    | KubeletClaimsRead
)
