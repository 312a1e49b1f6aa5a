"""The decisions of the handshake with Volcano's scheduler."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightkube.utils.quantity import parse_quantity
from msgspec import Struct

from devwarden.proto.facts import Listed
from devwarden.workers.gpu.volcano.names import (
    ASSIGNED,
    INDEX,
    LOCK,
    MEMORY,
    NUMBER,
    PREDICATE_TIME,
    SERVED,
    UNHEALTHY,
)


class Refusal(Exception):
    """Why an Allocate cannot be served. Its text goes into the pod's events."""


class Need(Struct, frozen=True):
    """One container's limit."""

    count: int
    # False for a plain init container, whose cards pass on to the containers after it.
    keeps: bool


class Waiting(Struct, frozen=True):
    """A pod with a GPU container that the kubelet has yet to ask about."""

    namespace: str
    name: str
    uid: str
    # The scheduler's annotation, as it stands.
    indices: str
    since: float
    # In the order in which the kubelet asks.
    needs: tuple[Need, ...]
    served: int

    @property
    def on_last(self) -> bool:
        return self.served == len(self.needs) - 1

    def __str__(self) -> str:
        return f"pod {self.namespace}/{self.name}"


def _natural_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None


def waiting(pod: Mapping[str, Any], resource: str) -> Waiting | None:
    meta, spec = pod["metadata"], pod["spec"]
    notes = meta.get("annotations", {})
    if (
        meta.get("deletionTimestamp")
        or pod.get("status", {}).get("reason") == "UnexpectedAdmissionError"
        or notes.get(ASSIGNED, "false") != "false"
    ):
        return None
    containers = [(c, c.get("restartPolicy") == "Always") for c in spec.get("initContainers", [])]
    containers += [(c, True) for c in spec["containers"]]
    needs = tuple(
        Need(count, keeps)
        for container, keeps in containers
        if (count := quantity(container.get("resources", {}).get("limits", {}).get(resource, "0")))
    )
    served = _natural_number(notes.get(SERVED, "")) or 0
    if served >= len(needs):
        return None
    since = _natural_number(notes.get(PREDICATE_TIME, ""))
    return Waiting(
        meta["namespace"],
        meta["name"],
        meta["uid"],
        notes.get(INDEX, ""),
        math.inf if since is None else since,
        needs,
        served,
    )


def quantity(text: str) -> int:
    """The API server rewrites a limit of 2000 as "2k"."""
    return int(parse_quantity(text) or 0)


def choose(pods: Iterable[Waiting], count: int) -> Waiting | None:
    """Allocate names no pod. The kubelet finishes one pod before it starts on the next."""
    matching = [pod for pod in pods if pod.needs[pod.served].count == count]
    return min(matching, key=lambda pod: (not pod.served, pod.since), default=None)


def by_index(cards: Iterable[Listed]) -> dict[int, Listed]:
    return {card.attributes.index: card for card in cards if card.attributes.index is not None}


def cards_for(pod: Waiting, resource: str, cards: Sequence[Listed], factor: int) -> list[Listed]:
    """The cards of the pod's next container, out of those that the scheduler gave the pod."""
    if not pod.indices:
        raise Refusal(f"{pod} has no {INDEX}; set schedulerName: volcano, with GPU sharing on")
    said = f"{pod} has {INDEX}={pod.indices}"
    indices = [_natural_number(text.strip()) for text in pod.indices.split(",")]
    known = by_index(cards)
    given = [known[index] for index in indices if index in known]
    if len(given) < len(indices):
        raise Refusal(f"{said}, but this node's GPUs are {sorted(known)}")
    if len(set(indices)) < len(indices):
        raise Refusal(f"{said}, which names a GPU twice")
    kept = sum(need.count for need in pod.needs[: pod.served] if need.keeps)
    total = kept + pod.needs[pod.served].count
    if resource == NUMBER:
        if total > len(given):
            raise Refusal(f"{said}, but its containers need {total} GPUs at once")
        given = given[kept:total]
    elif len(given) > 1:
        raise Refusal(f"{said}, but {MEMORY} comes from one GPU")
    elif total * factor > (size := given[0].attributes.memory_mib or 0):
        raise Refusal(f"{said} and needs {total * factor} MiB, but that GPU has {size} MiB")
    for card in given:
        if not card.healthy:
            raise Refusal(f"{said}, but {card.name} is Unhealthy; see devwarden status")
    return given


def progress(pod: Waiting) -> dict[str, str | None]:
    """The pod's annotations once its next container is served."""
    return {ASSIGNED: "true", SERVED: None} if pod.on_last else {SERVED: str(pod.served + 1)}


def node_patch(
    node: Mapping[str, Any], resource: str, cards: Sequence[Listed], unlock: bool
) -> dict[str, Any]:
    """What must change for the scheduler to see these cards. Empty when nothing must."""
    known = by_index(cards)
    # The scheduler takes the indices to run from 0 without a gap, so a gap counts as a bad card.
    count = max(max(known, default=-1) + 1, len(cards))
    bad = [str(i) for i in range(count) if i not in known or not known[i].healthy]
    wanted = {UNHEALTHY: ",".join(bad) or None, **({LOCK: None} if unlock else {})}
    notes = node["metadata"].get("annotations", {})
    patch: dict[str, Any] = {}
    if changes := {key: value for key, value in wanted.items() if notes.get(key) != value}:
        patch["metadata"] = {"annotations": changes}
    # It ignores a node that lacks either resource, and the kubelet publishes only the served one.
    other, amount = (NUMBER, str(count)) if resource == MEMORY else (MEMORY, "0")
    status = node.get("status", {})
    if any(status.get(part, {}).get(other) != amount for part in ("capacity", "allocatable")):
        patch["status"] = {"capacity": {other: amount}, "allocatable": {other: amount}}
    return patch
