"""Dynamic Resource Allocation as plain data: what the API server says of a claim, and is told."""

import os
import zlib
from typing import Literal

from msgspec import Struct

from devwarden.proto.files.checkpoint import file_stamp

DRIVER = "devwarden.local"
# The kubelet keeps its record of claims in this file, beneath its root.
KUBELET_STATE = "dra_manager_state"
# A claim asks for an amount of CPUs under the name of this capacity.
CAPACITY = "cpus"
# The API server takes no more devices in one claim.
MAX_CLAIMED = 32

# A pool's CPUs are offered one by one, as an amount on each NUMA node, or in blocks of whole cores.
CpuForm = Literal["single", "amount", "blocks"]


def state_path(kubelet_root: str) -> str:
    return os.path.join(kubelet_root, KUBELET_STATE)


def state_stamp(kubelet_root: str) -> tuple[int, ...]:
    return file_stamp(state_path(kubelet_root))


def note_prefix(run_dir: str) -> str:
    """Return how our notes in that record start. It tells apart the daemons of one kubelet."""
    return f"{DRIVER}/{zlib.crc32(run_dir.encode(errors='replace')):08x}:"


def socket_path(kubelet_root: str) -> str:
    return f"{kubelet_root}/plugins_registry/{DRIVER}-reg.sock"


def dropped_amounts(block: int) -> str:
    return (
        f"the API server drops consumable capacity, so CPUs are offered in blocks of {block}; "
        'turn on its gate DRAConsumableCapacity, or set [dra] cpus = "blocks"'
    )


class ClaimRef(Struct, frozen=True):
    """A ResourceClaim, as the kubelet names it. This is a stored format."""

    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class ClaimUser(Struct, frozen=True, omit_defaults=True):
    """A container that is given a claim. This is a stored format."""

    # It is "namespace/name".
    pod: str
    pod_uid: str
    # It is empty if the pod has the claim and none of its containers asks for it.
    container: str = ""
    # It asks for these of the claim's requests, or for all of them if this is empty.
    requests: tuple[str, ...] = ()


class Choice(Struct, frozen=True, omit_defaults=True):
    """One of our devices that the scheduler has given to a claim. This is a stored format."""

    request: str
    device: str
    # With admin access, a claim gets a device beside its holder, and does not hold it.
    admin: bool = False
    # Of a device that is an amount, the claim has this many CPUs, as the share with this UID.
    amount: int = 0
    share: str = ""


class AllocatedClaim(Struct, frozen=True):
    """A claim's devices, and its users on this node."""

    choices: tuple[Choice, ...]
    users: tuple[ClaimUser, ...]


class SliceDevice(Struct, frozen=True, gc=False, array_like=True):
    """One device of a ResourceSlice."""

    name: str
    attributes: dict[str, str | int]
    # One word says why it must not be scheduled. It is empty if it may be.
    taint: str = ""
    # Claims may share this many CPUs of it, in multiples of `step`. With 0, a claim has it whole.
    amount: int = 0
    step: int = 1


class CpuOffer(Struct, frozen=True):
    """Says how the slices offer a pool of CPUs. `--json` prints these field names."""

    form: CpuForm
    # A claim gets a multiple of this many CPUs.
    step: int
    # It can have this many on each NUMA node, from node 0 on, while all are Healthy and free.
    per_node: tuple[int, ...]
