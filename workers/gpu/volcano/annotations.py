"""What the scheduler is told, in the pods' annotations and on the Node."""

from collections.abc import Mapping, Sequence
from typing import Any

from devwarden.proto.kinds.nvidia import VOLCANO_MEMORY, VOLCANO_NUMBER
from devwarden.workers.gpu.volcano.pods import ASSIGNED, INDEX, SERVED, UNKNOWN, Gpus, Pod

# These annotations are the Node's.
UNHEALTHY, LOCK = "volcano.sh/gpu-unhealthy-ids", "gpu"


def progress(pod: Pod, cards: Sequence[int] | None) -> dict[str, str | None]:
    """Return the annotations that say how far a pod has been served, and its cards if given."""
    served = str(len(pod.containers) - len(pod.unserved)) if pod.unserved else None
    notes = {ASSIGNED: None if served else "true", SERVED: served}
    if cards is not None:
        same = set(cards) == set(pod.named)
        notes[INDEX] = pod.annotations[INDEX] if same else ",".join(map(str, cards))
    return notes


def correction(pod: Pod) -> dict[str, str | None]:
    """Return what must change for a served pod's annotations to agree with the record."""
    if not (pod.recorded and all(each.cards for each in pod.containers)) or UNKNOWN in pod.held:
        return {}
    return _changes(pod.annotations, progress(pod, pod.held))


def _changes(present: Mapping[str, str], wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    return {key: value for key, value in wanted.items() if present.get(key) != value}


def node_patch(node: Mapping[str, Any], gpus: Gpus, unlock: bool) -> dict[str, Any]:
    """Return the Node patch that shows these cards to the scheduler, empty if none is needed."""
    known = gpus.by_index
    # The scheduler takes the indices to run from 0 without a gap, so a gap counts as a bad card.
    count = max(max(known, default=-1) + 1, len(gpus.cards))
    bad = [str(i) for i in range(count) if i not in known or not known[i].healthy]
    wanted = {UNHEALTHY: ",".join(bad) or None, **({LOCK: None} if unlock else {})}
    patch: dict[str, Any] = {}
    if changes := _changes(node["metadata"].get("annotations", {}), wanted):
        patch["metadata"] = {"annotations": changes}
    # The scheduler ignores a node without both resources, and the kubelet publishes only one.
    other, amount = (VOLCANO_NUMBER, str(count)) if gpus.shared else (VOLCANO_MEMORY, "0")
    status = node.get("status", {})
    if any(status.get(part, {}).get(other) != amount for part in ("capacity", "allocatable")):
        patch["status"] = {"capacity": {other: amount}, "allocatable": {other: amount}}
    return patch
