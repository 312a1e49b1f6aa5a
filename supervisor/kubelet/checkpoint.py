"""The kubelet's own record of allocations, and the annotation by which it keeps ours for us.

The kubelet stores each grant whole. So a grant that says what its IDs stand for can be understood
again after any change of the config, even if our state folder has been lost.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct

from devwarden.proto.claims import note_prefix, state_path
from devwarden.proto.devices import DeviceNode, Grant
from devwarden.proto.files import checkpoint
from devwarden.proto.settings import RUN_DIR
from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from devwarden.supervisor.inventory.allocation import Allocation, Share

ANNOTATION = "devwarden.local/allocation"


class _Annotation(Struct, frozen=True, omit_defaults=True):
    """The annotation's value. It is a stored format, and lasts for as long as a pod does."""

    version: int
    kind: str
    boot_id: str
    shares: tuple[Share, ...]
    # Says whose grant it is, where one kubelet has several daemons.
    run_dir: str = RUN_DIR


class _Entry(Struct, frozen=True):
    """One container's share of one resource, under the kubelet's own field names."""

    PodUID: str
    ContainerName: str
    ResourceName: str
    # By NUMA node, which is "-1" for none.
    DeviceIDs: dict[int, list[str]]
    AllocResp: bytes | None


class _Data(Struct, frozen=True):
    """The part of the checkpoint that its checksum covers."""

    PodDeviceEntries: list[_Entry] | None


class _File(Struct, frozen=True):
    """The whole checkpoint."""

    Data: _Data


class Reading(NamedTuple):
    """One look at the checkpoint."""

    stamp: tuple[int, ...]
    # None if the file is missing or broken.
    allocations: list[Allocation] | None = None
    problem: str = ""


def annotation(kind: str, boot_id: str, shares: tuple[Share, ...], run_dir: str) -> str:
    return msgspec.json.encode(_Annotation(1, kind, boot_id, shares, run_dir)).decode()


def read(plugin_dir: str, run_dir: str) -> Reading:
    """It may block."""
    path, stamp = checkpoint.path(plugin_dir), checkpoint.stamp(plugin_dir)
    try:
        with open(path, "rb") as file:
            return Reading(stamp, parse(file.read(), run_dir))
    except FileNotFoundError:
        return Reading(stamp)  # A kubelet that has never run has granted nothing.
    except (OSError, ValueError) as error:
        fix = "look for checkpoint errors in the kubelet's log"
        return Reading(stamp, None, f"{path} cannot be read ({error}); {fix}")


def has_our_claims(kubelet_root: str, run_dir: str) -> bool:
    """Whether the kubelet will have us unprepare any, whatever the config says. It may block."""
    with suppress(OSError), open(state_path(kubelet_root), "rb") as file:
        return note_prefix(run_dir).encode() in file.read()
    return False


def parse(data: bytes, run_dir: str) -> list[Allocation]:
    """Raise ValueError on a file that is not a checkpoint."""
    try:
        entries = msgspec.json.decode(data, type=_File).Data.PodDeviceEntries or []
        return [_allocation(entry, run_dir) for entry in entries]
    except (msgspec.MsgspecError, DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _allocation(entry: _Entry, run_dir: str) -> Allocation:
    given = ContainerGrant.FromString(entry.AllocResp or b"")
    ours = _parse_annotation(given.annotations.get(ANNOTATION, ""), run_dir)
    placed = {} if ours else {i: n for n, ids in entry.DeviceIDs.items() if n >= 0 for i in ids}
    return Allocation(
        entry.ResourceName,
        tuple(sorted({device_id for ids in entry.DeviceIDs.values() for device_id in ids})),
        ours.shares if ours else (),
        Grant(
            tuple(DeviceNode(node.host_path, node.permissions) for node in given.devices),
            tuple(mount.host_path for mount in given.mounts),
            dict(given.envs),
        ),
        tuple(device.name for device in given.cdi_devices),
        pod_uid=entry.PodUID,
        container=entry.ContainerName,
        kind=ours.kind if ours else "",
        inferred=not ours,
        numa_nodes=placed,
        boot_id=ours.boot_id if ours else "",
    )


def _parse_annotation(text: str, run_dir: str) -> _Annotation | None:
    try:
        parsed = msgspec.json.decode(text, type=_Annotation)
    except msgspec.MsgspecError:
        return None
    return parsed if parsed.version == 1 and parsed.run_dir == run_dir else None
