"""This module decodes the kubelet's checkpoint, and the annotation that it keeps for us.

The kubelet stores each grant whole. So a grant that says what its IDs stand for can be understood
again after any change of the config, even if our state folder has been lost.
"""

import msgspec
from msgspec import Struct

from devwarden.proto.devices import DeviceNode, Grant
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


def annotation(kind: str, boot_id: str, shares: tuple[Share, ...], run_dir: str) -> str:
    return msgspec.json.encode(_Annotation(1, kind, boot_id, shares, run_dir)).decode()


def parse(data: bytes, run_dir: str, known: Parsed | None = None) -> list[Allocation]:
    """The entries in `known` are not decoded again, and it is left with those of this file."""
    known = {} if known is None else known
    texts = map(bytes, msgspec.json.decode(data, type=_File).Data.PodDeviceEntries or [])
    found = {text: known.get(text) or _allocation(text, run_dir) for text in texts}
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
