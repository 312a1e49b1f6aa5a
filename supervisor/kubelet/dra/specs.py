"""One CDI spec for each claim, and the names in it that the kubelet is given.

A container gets the whole claim, or some of its requests. Where two CDI devices set one variable,
the last wins. So each device has the variables of its whole request, and a claim whose requests
would clash ends with one more device that has those of all. That one is in no request, which makes
the kubelet give it only to a container that has the whole claim.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from glob import glob
from typing import NamedTuple

from devwarden.proto.atomic import replace_file
from devwarden.proto.devices import Grant
from devwarden.supervisor.allocations.allocation import VENDOR
from devwarden.supervisor.allocations.claim import Claim, given_to, joined
from devwarden.supervisor.kubelet.cdi import container_edits

# No request can be called so.
_WHOLE = "*"
_KIND = f"{VENDOR}/claim"
_FILE = f"{VENDOR}-claim-{{}}.json"


class Part(NamedTuple):
    """One device of the answer to Prepare. They are in the order of the claim's."""

    request: str
    device: str
    # The spec calls it this.
    cdi_name: str
    grant: Grant
    stale: bool

    @property
    def cdi_ids(self) -> list[str]:
        """A pod's status shows a device's health under the first."""
        return [f"{_KIND}={self.cdi_name}", *self.grant.cdi]


def _safe(uid: str) -> str:
    return re.sub("[^A-Za-z0-9-]", "_", uid)


def whole_name(claim: Claim) -> str:
    return f"claim-{_safe(claim.ref.uid)}"


def _by_request(claim: Claim) -> dict[str, dict[str, str]]:
    """A variable on which the claim's devices disagree is in none of its requests either."""
    whole, envs = joined(claim.devices).env, {}
    for request in dict.fromkeys(device.choice.request for device in claim.devices):
        env = joined(each for each in claim.devices if each.choice.request == request).env
        envs[request] = {name: value for name, value in env.items() if name in whole}
    return envs


def parts(claim: Claim) -> list[Part]:
    uid, envs, found = _safe(claim.ref.uid), _by_request(claim), []
    names = joined(claim.devices).cdi
    for device in claim.devices:
        choice, own = device.choice, device.grant
        cdi = tuple(name for name in own.cdi if name in names)
        grant = Grant(own.nodes, own.mounts, envs[choice.request], cdi)
        # With admin access, two requests can have one device.
        name = f"{choice.device}_{uid}" + f"_{choice.request}" * choice.admin
        found.append(Part(choice.request, choice.device, name, grant, device.stale))
    if _clashing(envs.values()):
        grant, stale = Grant(env=joined(claim.devices).env), any(part.stale for part in found)
        found.append(Part(_WHOLE, whole_name(claim), whole_name(claim), grant, stale))
    return found


def _clashing(envs: Iterable[Mapping[str, str]]) -> list[str]:
    values: dict[str, set[str]] = {}
    for env in envs:
        for name, value in env.items():
            values.setdefault(name, set()).add(value)
    return sorted(name for name, found in values.items() if len(found) > 1)


def clashes(claims: Iterable[Claim]) -> Iterator[str]:
    """Yield a problem for each container that has devices which its variables cannot name."""
    given: dict[tuple[str, str], list[dict[str, str]]] = {}
    for claim in claims:
        for user in claim.users:
            # A device that another program's CDI spec delivers does not depend on its variables.
            devices = [each for each in given_to(user, claim.devices) if not each.grant.cdi]
            groups = [[d for d in devices if d.choice.request == r] for r in user.requests]
            envs = (joined(group).env for group in groups or [devices])
            given.setdefault((user.pod, user.container), []).extend(envs)
    for (pod, container), found in given.items():
        if names := _clashing(found):
            yield (
                f"container {container} of pod {pod} has several claims or requests that set "
                f"{', '.join(names)}, and sees only the last; give it one whole claim"
            )


def render(claim: Claim) -> bytes | None:
    """A stale device is left out. Its container cannot start then, and gets no other card."""
    devices = [
        {"name": part.cdi_name, "containerEdits": _edits(part)}
        for part in parts(claim)
        if not part.stale
    ]
    spec = {"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices}
    return json.dumps(spec).encode() + b"\n" if devices else None


def _edits(part: Part) -> dict[str, object]:
    env = [f"{name}={value}" for name, value in part.grant.env.items()]
    return container_edits(part.grant) | {"env": env}


def write(folder: str, wanted: Mapping[str, bytes | None]) -> None:
    """Make the claims' files these, by UID, whatever has become of them. It may block."""
    files = {_FILE.format(_safe(uid)): spec for uid, spec in wanted.items()}
    for name in {*files, *glob(_FILE.format("*"), root_dir=folder)}:
        path = os.path.join(folder, name)
        with suppress(OSError), open(path, "rb") as file:
            if file.read() == files.get(name):
                continue
        replace_file(path, files.get(name), 0o644)
