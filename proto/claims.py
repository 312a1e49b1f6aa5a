"""Dynamic Resource Allocation as plain data: what the API server says of a claim, and is told."""

import os
import zlib

from msgspec import Struct

from devwarden.proto.files.checkpoint import file_stamp

DRIVER = "devwarden.local"
# The kubelet keeps its record of claims in this file, beneath its root.
KUBELET_STATE = "dra_manager_state"


def state_path(kubelet_root: str) -> str:
    return os.path.join(kubelet_root, KUBELET_STATE)


def state_stamp(kubelet_root: str) -> tuple[int, ...]:
    return file_stamp(state_path(kubelet_root))


def note_prefix(run_dir: str) -> str:
    """Return how our notes in that record start. It tells apart the daemons of one kubelet."""
    return f"{DRIVER}/{zlib.crc32(run_dir.encode(errors='replace')):08x}:"


def socket_path(kubelet_root: str) -> str:
    return f"{kubelet_root}/plugins_registry/{DRIVER}-reg.sock"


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


class Choice(Struct, frozen=True):
    """One of our devices that the scheduler has given to a claim."""

    request: str
    device: str
    # With admin access, a claim gets a device beside its holder, and does not hold it.
    admin: bool = False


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
