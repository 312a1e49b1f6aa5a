"""What the kubelet granted each container, from its device manager's checkpoint.

The kubelet writes it when it admits a pod, so before any container exists, and unlike a
container's variables and annotations, nothing in it comes from the pod's author.
"""

import os

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct

from devwarden.proto import cpulist
from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant

CHECKPOINT = "kubelet_internal_checkpoint"


class Entitlement(Struct, frozen=True):
    """What one container was granted of the CPU pools."""

    exclusive: frozenset[int] = frozenset()
    shared_units: int = 0


# By pod UID and container name.
Grants = dict[tuple[str, str], Entitlement]


class _Entry(msgspec.Struct):
    """One container's share of one resource, under the kubelet's own field names."""

    PodUID: str
    ContainerName: str
    ResourceName: str
    # By NUMA node.
    DeviceIDs: dict[str, list[str]]
    AllocResp: bytes | None


class _Data(msgspec.Struct):
    """The part of the checkpoint that its checksum covers."""

    PodDeviceEntries: list[_Entry] | None


class _File(msgspec.Struct):
    """The whole checkpoint."""

    Data: _Data


def parse(data: bytes, resource_prefix: str) -> Grants:
    """Raise ValueError on a file that is not a checkpoint."""
    grants: Grants = {}
    try:
        for entry in msgspec.json.decode(data, type=_File).Data.PodDeviceEntries or ():
            prefix, _, pool = entry.ResourceName.partition("/")
            if prefix != resource_prefix:
                continue
            env = ContainerGrant.FromString(entry.AllocResp or b"").envs
            key = entry.PodUID, entry.ContainerName
            had = grants.get(key, Entitlement())
            if pool.startswith("exclusive") and "EXCLUSIVE_CPUS" in env:
                # The IDs would miss the siblings that a multiThreaded pool adds.
                cpus = had.exclusive | cpulist.parse(env["EXCLUSIVE_CPUS"])
                grants[key] = Entitlement(cpus, had.shared_units)
            elif pool.startswith("shared") and "SHARED_CPUS" in env:
                units = len({unit for ids in entry.DeviceIDs.values() for unit in ids})
                grants[key] = Entitlement(had.exclusive, had.shared_units + units)
    except (msgspec.MsgspecError, DecodeError) as error:
        raise ValueError(str(error)) from error
    return grants


class Checkpoint:
    """Parses the file again only once it has changed: it also lists every ID of a shared pool."""

    def __init__(self, plugin_dir: str, resource_prefix: str) -> None:
        self._path = os.path.join(plugin_dir, CHECKPOINT)
        self._prefix = resource_prefix
        self._stamp: tuple[int, ...] = ()
        self._grants: Grants | None = None
        self.problem = ""

    def grants(self) -> Grants | None:
        """The last good reading. None while there is a file and it has never been readable."""
        try:
            stat = os.stat(self._path)
            stamp = stat.st_ino, stat.st_ctime_ns, stat.st_size
            if stamp != self._stamp:
                with open(self._path, "rb") as file:
                    data = file.read()
                self._stamp = stamp
                self._grants, self.problem = parse(data, self._prefix), ""
        except FileNotFoundError:
            # A kubelet that has never run has granted nothing.
            self._grants, self._stamp, self.problem = self._grants or {}, (), ""
        except (OSError, ValueError) as error:
            self.problem = (
                f"{self._path} cannot be read ({error}), so new grants are not pinned; "
                "look for checkpoint errors in the kubelet's log"
            )
        return self._grants
