"""Decides which variables a claim's CDI devices set. These are pure functions.

A container gets the CDI devices of each request or whole claim that it names. Where two set one
variable, the last wins. So a device sets a variable to the value for all that its containers have,
through any claim. If they need different values, it does not set it.

A claim whose requests set one variable has one more CDI device, which comes last, and which only a
container with the whole claim gets. Such a container has no say in what the requests set.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from devwarden.proto.claims import ClaimUser
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice, given_to, joined

# It stands for the whole claim. No request can be called so.
WHOLE = "*"
# CUDA's images set this variable to "all", which would give a container every GPU of the node.
_INSTEAD_OF_UNSET = {"NVIDIA_VISIBLE_DEVICES": "void"}

Env = dict[str, str]


class Variables(NamedTuple):
    """What all claims set, and which containers go without a variable."""

    # The keys are a claim's UID, and then a request or WHOLE.
    envs: dict[str, dict[str, Env]]
    problems: list[str]


def decide(claims: Collection[Claim]) -> Variables:
    given: dict[tuple[str, str], list[ClaimedDevice]] = {}
    for claim in claims:
        for user in claim.users:
            given.setdefault(_who(user), []).extend(given_to(user, claim.devices))
    right = {who: joined(devices).env for who, devices in given.items()}
    envs = {claim.ref.uid: _agreed(claim, right) for claim in claims}
    gets: dict[tuple[str, str], Env] = {who: {} for who in right}
    for claim in claims:
        for user in claim.users:
            for request, env in envs[claim.ref.uid].items():
                if _has(user, request):
                    gets[_who(user)] |= env
    lacking = {
        who: [name for name, value in env.items() if gets[who].get(name) != value]
        for who, env in right.items()
    }
    return Variables(envs, [_problem(*who, names) for who, names in lacking.items() if names])


def has_whole_device(claim: Claim) -> bool:
    return WHOLE in _on_its_own(claim)


def _on_its_own(claim: Claim) -> dict[str, Env]:
    """Return the variables for a container that has just one request, or just the whole claim.

    A variable on which the claim's devices disagree is in none of its requests either.
    """
    whole, envs = joined(claim.devices).env, {}
    for request in dict.fromkeys(device.choice.request for device in claim.devices):
        env = joined(each for each in claim.devices if each.choice.request == request).env
        envs[request] = {name: value for name, value in env.items() if name in whole}
    clash = any(value != whole[name] for env in envs.values() for name, value in env.items())
    return envs | {WHOLE: whole} if clash else envs


def _agreed(claim: Claim, right: Mapping[tuple[str, str], Env]) -> dict[str, Env]:
    envs: dict[str, Env] = {}
    # The whole claim's come first, since the requests' depend on them.
    for request, own in reversed(_on_its_own(claim).items()):
        envs[request] = {}
        for name, value in own.items():
            overridden = name in envs.get(WHOLE, ())
            users = (u for u in claim.users if _has(u, request) and (u.requests or not overridden))
            wanted = {right[_who(user)].get(name) for user in users} or {value}
            agreed = wanted.pop() if len(wanted) == 1 else None
            if (agreed := _INSTEAD_OF_UNSET.get(name) if agreed is None else agreed) is not None:
                envs[request][name] = agreed
    return dict(reversed(envs.items()))


def _who(user: ClaimUser) -> tuple[str, str]:
    return user.pod, user.container


def _has(user: ClaimUser, request: str) -> bool:
    return bool(user.container) and (request in user.requests or not user.requests)


def _problem(pod: str, container: str, names: Iterable[str]) -> str:
    return (
        f"container {container} of pod {pod} goes without {', '.join(sorted(names))}, since it "
        "shares a request with a container that needs another value; give both the same requests"
    )
