"""One CDI spec for each claim, and the names in it that the kubelet is given.

Each of the scheduler's choices is one CDI device, with the variables of its whole request. A claim
whose requests would clash ends with one more. That one is in no request, which makes the kubelet
give it only to a container that has the whole claim.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from glob import glob
from typing import NamedTuple

from devwarden.proto.atomic import replace_file
from devwarden.proto.claims import Choice
from devwarden.supervisor.allocations.allocation import VENDOR
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice, by_choice, joined
from devwarden.supervisor.kubelet.cdi import container_edits
from devwarden.supervisor.kubelet.dra import variables

_KIND = f"{VENDOR}/claim"
_FILE = f"{VENDOR}-claim-{{}}.json"


class Part(NamedTuple):
    """One device of the answer to Prepare."""

    choice: Choice
    # The spec calls it this.
    cdi_name: str
    # An amount or a block has several of the claim's devices, and the whole claim's part has none.
    devices: list[ClaimedDevice]
    # These are from other programs' CDI specs.
    foreign_names: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The kubelet knows health only by this name, so each share of an amount has its own."""
        return _name(self.choice)

    @property
    def cdi_ids(self) -> list[str]:
        """A pod's status shows a device's health under the first."""
        return [f"{_KIND}={self.cdi_name}", *self.foreign_names]


def _safe(uid: str) -> str:
    return re.sub("[^A-Za-z0-9-]", "_", uid)


def _name(choice: Choice) -> str:
    return f"{choice.device}-{_safe(choice.share)}" if choice.share else choice.device


def parts(claim: Claim) -> list[Part]:
    uid, names, found = _safe(claim.ref.uid), claim.grant.cdi, []
    for choice, devices in by_choice(claim.devices).items():
        # With admin access, two requests can have one device.
        cdi_name = f"{_name(choice)}_{uid}" + f"_{choice.request}" * choice.admin
        foreign = tuple(name for each in devices for name in each.grant.cdi if name in names)
        found.append(Part(choice, cdi_name, devices, foreign))
    if variables.has_whole_device(claim):
        found.append(Part(Choice(variables.WHOLE, f"claim-{uid}"), f"claim-{uid}", []))
    return found


def render(claim: Claim, envs: Mapping[str, variables.Env]) -> bytes | None:
    """A stale device is left out. Its container cannot start then, and gets no other card."""
    devices = [
        {"name": part.cdi_name, "containerEdits": _edits(part, envs[part.choice.request])}
        for part in parts(claim)
        if not any(device.stale for device in part.devices or claim.devices)
    ]
    spec = {"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices}
    return json.dumps(spec).encode() + b"\n" if devices else None


def _edits(part: Part, env: variables.Env) -> dict[str, object]:
    grant = joined(part.devices)
    # The runtime refuses a whole spec in which one device changes nothing.
    if not (env or grant.nodes or grant.mounts):
        env = {"DEVWARDEN_CLAIMED": "1"}
    return container_edits(grant) | {"env": [f"{name}={value}" for name, value in env.items()]}


def write(folder: str, wanted: Mapping[str, bytes | None]) -> None:
    """Make the claims' files these, by UID, whatever has become of them. It may block."""
    files = {_FILE.format(_safe(uid)): spec for uid, spec in wanted.items()}
    for name in {*files, *glob(_FILE.format("*"), root_dir=folder)}:
        path = os.path.join(folder, name)
        with suppress(OSError), open(path, "rb") as file:
            if file.read() == files.get(name):
                continue
        replace_file(path, files.get(name), 0o644)
