"""The kubelet's own record of claims, and what it means for ours.

It has a claim from just before Prepare until just after Unprepare, with all the pods that share it.
We ourselves hear of no pod but the first.

It also keeps each answer to Prepare. So among the names of a device's requests, which it only
compares with those that a container asks for, goes a note that says what the device stands for.
An amount or a block has one for each CPU. That is all there is to know of a claim if our state
folder is lost.
"""

from collections.abc import Iterator
from contextlib import suppress
from glob import glob

import msgspec
from msgspec import Struct

from devwarden.proto.claims import DRIVER, ClaimRef, note_prefix, state_path
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice
from devwarden.supervisor.kubelet import files


class _Note(Struct, frozen=True):
    """This is a stored format, and lasts for as long as a claim does."""

    version: int
    boot_id: str
    device: ClaimedDevice


class _Device(Struct, frozen=True):
    """One device of our answer to Prepare, under the kubelet's own field names."""

    RequestNames: list[str] | None = None


class _Driver(Struct, frozen=True):
    """One driver's part of a claim."""

    Devices: list[_Device] | None = None


class _Claim(Struct, frozen=True):
    """One claim."""

    ClaimUID: str
    ClaimName: str
    Namespace: str
    PodUIDs: dict[str, object] | None = None
    DriverState: dict[str, _Driver] | None = None


class _Data(Struct, frozen=True):
    """The part of the file that its checksum covers."""

    ClaimInfoStateList: list[_Claim] | None = None


class _File(Struct, frozen=True):
    """The whole file. Its data is JSON again, as text."""

    Data: str


def note(device: ClaimedDevice, boot_id: str, run_dir: str) -> str:
    return note_prefix(run_dir) + msgspec.json.encode(_Note(1, boot_id, device)).decode()


def _notes(driver: _Driver) -> list[_Note]:
    """A kubelet that prepares a claim again adds the new answer to the last, which it replaces."""
    latest = {}
    for device in driver.Devices or ():
        if notes := [note for note in _decoded(device) if note.version == 1]:
            latest[notes[0].device.choice] = notes
    return [note for notes in latest.values() for note in notes]


def _decoded(device: _Device) -> Iterator[_Note]:
    for name in device.RequestNames or ():
        with suppress(msgspec.MsgspecError):
            yield msgspec.json.decode(name.partition(":")[2], type=_Note)


def read(kubelet_root: str) -> tuple[files.Reading[dict[str, Claim]], frozenset[str]]:
    """Return the claims, and the UIDs of the pods that have a folder. It may block."""
    claims = files.read(state_path(kubelet_root), parse)
    # The folders are listed last, so that none is missed of a pod that the file has.
    return claims, frozenset(glob("*", root_dir=f"{kubelet_root}/pods"))


def parse(content: bytes) -> dict[str, Claim]:
    """Return our claims by UID. They lack their users."""
    data = msgspec.json.decode(msgspec.json.decode(content, type=_File).Data, type=_Data)
    claims = {}
    for each in data.ClaimInfoStateList or ():
        if ours := (each.DriverState or {}).get(DRIVER):
            notes = _notes(ours)
            claims[each.ClaimUID] = Claim(
                ClaimRef(each.Namespace, each.ClaimName, each.ClaimUID),
                tuple(note.device for note in notes),
                pod_uids=tuple(sorted(each.PodUIDs or ())),
                boot_id=notes[-1].boot_id if notes else "",
            )
    return claims
