"""The kubelet's own record of claims, and what it means for ours.

It has a claim from just before Prepare until just after Unprepare, with all the pods that share it.
We ourselves hear of no pod but the first.

It also keeps each answer to Prepare. So among the names of a device's requests, which it only
compares with those that a container asks for, goes a note that says what the device stands for.
That is all there is to know of a claim if our state folder is lost.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from glob import glob
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.claims import DRIVER, ClaimRef, note_prefix, state_path, state_stamp
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice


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


class Reading(NamedTuple):
    """One look at the kubelet's folder."""

    stamp: tuple[int, ...]
    # By UID, without their users. None if the file is missing or broken.
    claims: dict[str, Claim] | None = None
    # The UIDs of the pods that have a folder.
    pods: frozenset[str] = frozenset()
    problem: str = ""


def note(device: ClaimedDevice, boot_id: str, run_dir: str) -> str:
    return note_prefix(run_dir) + msgspec.json.encode(_Note(1, boot_id, device)).decode()


def _notes(driver: _Driver) -> Iterator[_Note]:
    for name in (name for device in driver.Devices or () for name in device.RequestNames or ()):
        with suppress(msgspec.MsgspecError):
            yield msgspec.json.decode(name.partition(":")[2], type=_Note)


def read(kubelet_root: str) -> Reading:
    """It may block."""
    path, at = state_path(kubelet_root), state_stamp(kubelet_root)
    pods = frozenset(glob("*", root_dir=f"{kubelet_root}/pods"))
    try:
        with open(path, "rb") as file:
            return Reading(at, parse(file.read()), pods)
    except FileNotFoundError:
        return Reading(at, None, pods)
    except (OSError, msgspec.MsgspecError, RecursionError) as error:
        fix = "look for checkpoint errors in the kubelet's log"
        return Reading(at, None, pods, f"{path} cannot be read ({error}); {fix}")


def parse(content: bytes) -> dict[str, Claim]:
    data = msgspec.json.decode(msgspec.json.decode(content, type=_File).Data, type=_Data)
    claims = {}
    for each in data.ClaimInfoStateList or ():
        if ours := (each.DriverState or {}).get(DRIVER):
            notes = [note for note in _notes(ours) if note.version == 1]
            claims[each.ClaimUID] = Claim(
                ClaimRef(each.Namespace, each.ClaimName, each.ClaimUID),
                # A kubelet that prepares a claim again adds the new answer to the last.
                tuple({note.device.choice: note.device for note in notes}.values()),
                pod_uids=tuple(sorted(each.PodUIDs or ())),
                boot_id=notes[-1].boot_id if notes else "",
            )
    return claims


def ending_pods(claims: Mapping[str, Claim], reading: Reading) -> set[str]:
    """Return the UIDs of the pods that keep a claim only for as long as they run."""
    ending: set[str] = set()
    for uid, claim in claims.items():
        theirs = (reading.claims or {}).get(uid)
        if theirs or claim.unprepared:
            ending.update(set(claim.pod_uids).difference(theirs.pod_uids if theirs else ()))
    return ending


def merge(
    ours: Mapping[str, Claim], reading: Reading, ended: Collection[str], boot_id: str
) -> dict[str, Claim]:
    """Return the claims that remain. Any pod with a folder may run, unless it has `ended`.

    Unprepare does not prove that a claim is over. While another driver has yet to unprepare it, the
    kubelet lets new pods join it. And as it ends a second pod of the claim that it never started,
    Kubernetes 1.34 unprepares the claim under the first.
    """
    alive = reading.pods.difference(ended)
    merged = {}
    for uid, claim in ours.items():
        in_this_boot = claim.boot_id == boot_id
        if claim.unprepared:
            if in_this_boot and (pods := alive.intersection(claim.pod_uids)):
                merged[uid] = claim.for_pods(pods)
        # A kubelet that has lost its file never unprepares a claim, whose pods may still run.
        elif reading.claims is None or (in_this_boot and reading.pods.intersection(claim.pod_uids)):
            merged[uid] = claim
    for uid, theirs in (reading.claims or {}).items():
        claim = ours.get(uid) or Claim(theirs.ref)
        pods = alive.intersection(claim.pod_uids)
        rejoined = claim.unprepared and not set(theirs.pod_uids) <= set(claim.pod_uids)
        if not claim.devices or (rejoined and not pods):
            claim = theirs.in_boot(boot_id)
        elif rejoined:
            claim = replace(claim, unprepared=False)
        merged[uid] = claim.for_pods(pods.union(theirs.pod_uids))
    return merged
