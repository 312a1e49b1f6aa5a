"""This module reads the kubelet's checkpoint, and the annotation that it keeps for us.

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
from devwarden.supervisor.allocations.allocation import Allocation, Share

ANNOTATION = "devwarden.local/allocation"
# It maps the text of each entry of the checkpoint to its allocation.
Parsed = dict[bytes, Allocation]


class _Annotation(Struct, frozen=True, omit_defaults=True):
    """This is the annotation's value.

    It is a stored format, and lasts for as long as a pod does.
    """

    version: int
    kind: str
    boot_id: str
    shares: tuple[Share, ...]
    # It says whose grant it is, where one kubelet has several daemons.
    run_dir: str = RUN_DIR


class _Entry(Struct, frozen=True):
    """An entry is one container's share of one resource, under the kubelet's field names."""

    PodUID: str
    ContainerName: str
    ResourceName: str
    # The keys are NUMA nodes, with -1 for none.
    DeviceIDs: dict[int, list[str]]
    AllocResp: bytes | None


class _Data(Struct, frozen=True):
    """The checksum covers this part of the checkpoint."""

    PodDeviceEntries: list[msgspec.Raw] | None


class _File(Struct, frozen=True):
    """This is the whole checkpoint."""

    Data: _Data


class CheckpointReading(NamedTuple):
    """This is the result of one look at the checkpoint."""

    stamp: tuple[int, ...]
    # It is None if the file is missing or broken.
    allocations: list[Allocation] | None = None
    problem: str = ""


def annotation(kind: str, boot_id: str, shares: tuple[Share, ...], run_dir: str) -> str:
    return msgspec.json.encode(_Annotation(1, kind, boot_id, shares, run_dir)).decode()


def read(plugin_dir: str, run_dir: str, known: Parsed | None = None) -> CheckpointReading:
    """It may block."""
    path, stamp = checkpoint.path(plugin_dir), checkpoint.stamp(plugin_dir)
    try:
        with open(path, "rb") as file:
            return CheckpointReading(stamp, parse(file.read(), run_dir, known))
    except FileNotFoundError:
        return CheckpointReading(stamp)  # A kubelet that has never run has granted nothing.
    except (OSError, ValueError) as error:
        fix = "look for checkpoint errors in the kubelet's log"
        return CheckpointReading(stamp, None, f"{path} cannot be read ({error}); {fix}")


def has_our_claims(kubelet_root: str, run_dir: str) -> bool:
    """Return whether the kubelet will have us unprepare any, whatever the config says.

    It may block.
    """
    with suppress(OSError), open(state_path(kubelet_root), "rb") as file:
        return note_prefix(run_dir).encode() in file.read()
    return False


def parse(data: bytes, run_dir: str, known: Parsed | None = None) -> list[Allocation]:
    """Raise ValueError on a file that is not a checkpoint.

    The entries in `known` are not decoded again, and it is left with those of this file.
    """
    known = {} if known is None else known
    try:
        texts = map(bytes, msgspec.json.decode(data, type=_File).Data.PodDeviceEntries or [])
        found = {text: known.get(text) or _allocation(text, run_dir) for text in texts}
    except (msgspec.MsgspecError, DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error
    known.clear()
    known.update(found)
    return list(found.values())


def _allocation(text: bytes, run_dir: str) -> Allocation:
    entry = msgspec.json.decode(text, type=_Entry)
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
