"""Decides which variables a claim's CDI devices set. These are pure functions.

A container gets the CDI devices of each request or whole claim that it names. Where two set one
variable, the last wins. Within a claim they come in the container's own order, but its claims come
in any order. So in each claim, the last device that sets a variable for a container sets the value
for all that the container has. If it is the last for containers that need different values, it does
not set the variable.

A claim whose requests set one variable has one more CDI device, which comes last, and which only a
container with the whole claim gets.
"""

from collections.abc import Collection, Iterable, Mapping

from devwarden.proto.claims import ClaimUser
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice, given_to, joined

# It stands for the whole claim. No request can be called so.
WHOLE = "*"
# CUDA's images set this variable to "all", which would give a container every GPU of the node.
_INSTEAD_OF_UNSET = {"NVIDIA_VISIBLE_DEVICES": "void"}

Env = dict[str, str]


def decide(claims: Collection[Claim]) -> tuple[dict[str, dict[str, Env]], list[str]]:
    """Return what each claim sets, by UID and request or WHOLE, and who goes without a variable."""
    given: dict[tuple[str, str], list[ClaimedDevice]] = {}
    for claim in claims:
        for user in claim.users:
            given.setdefault(_who(user), []).extend(given_to(user, claim.devices))
    right = {who: joined(devices).env for who, devices in given.items()}
    envs = {claim.ref.uid: _agreed(claim, right) for claim in claims}
    gets: dict[tuple[str, str], Env] = {who: {} for who in right}
    for claim in claims:
        for user in claim.users:
            for request in _in_order(user, envs[claim.ref.uid]):
                gets[_who(user)] |= envs[claim.ref.uid][request]
    problems = []
    for who, devices in given.items():
        wrong = {name for name, value in right[who].items() if gets[who].get(name) != value}
        # A device that another program's CDI spec delivers does not depend on its variables.
        dependent = (each for each in devices if not each.grant.cdi)
        if lacking := wrong and wrong.intersection(joined(dependent).env):
            problems.append(_problem(*who, lacking))
    return envs, problems


def has_whole_device(claim: Claim) -> bool:
    return WHOLE in _on_its_own(claim)


def _on_its_own(claim: Claim) -> dict[str, Env]:
    """Return the variables for a container that has just one request, or just the whole claim.

    A variable on which the claim's devices disagree is in none of its requests either.
    """
    whole, envs = dict(claim.grant.env), {}
    for request, grant in claim.request_grants.items():
        envs[request] = {name: value for name, value in grant.env.items() if name in whole}
    clash = any(value != whole[name] for env in envs.values() for name, value in env.items())
    return envs | {WHOLE: whole} if clash else envs


def _agreed(claim: Claim, right: Mapping[tuple[str, str], Env]) -> dict[str, Env]:
    """`right` has the variables for all that each container has."""
    envs = _on_its_own(claim)
    for name in {name for env in envs.values() for name in env}:
        while True:
            wanted: dict[str, set[str | None]] = {}
            for user in claim.users:
                if setting := [each for each in _in_order(user, envs) if name in envs[each]]:
                    wanted.setdefault(setting[-1], set()).add(right[_who(user)].get(name))
            for request, values in wanted.items():
                value = values.pop() if len(values) == 1 else None
                if (value := _INSTEAD_OF_UNSET.get(name) if value is None else value) is None:
                    del envs[request][name]
                else:
                    envs[request][name] = value
            # Where a request has lost the variable, an earlier one is the last to set it.
            if all(name in envs[request] for request in wanted):
                break
    return envs


def _in_order(user: ClaimUser, requests: Collection[str]) -> list[str]:
    """Return those that a container gets, in the order in which the kubelet passes them on."""
    named = (each for each in dict.fromkeys(user.requests or requests) if each in requests)
    return list(named) if user.container else []


def _who(user: ClaimUser) -> tuple[str, str]:
    return user.pod, user.container


def _problem(pod: str, container: str, names: Iterable[str]) -> str:
    return (
        f"container {container} of pod {pod} goes without {', '.join(sorted(names))}, since it "
        "shares a request with a container that needs another value; give both the same requests"
    )
