"""Which pod an Allocate is for. The call itself says only how many IDs a container needs."""

from collections.abc import Collection, Iterable

from devwarden.workers.gpu.volcano.pods import Pod


def candidates(
    pods: Iterable[Pod], count: int, heard_of: Collection[str] | None, refused: Collection[str]
) -> list[Pod]:
    """Return the pods that the kubelet may be admitting, with the likeliest first.

    The kubelet takes in one pod at a time, and admits or rejects it before it looks at the next.
    So of the pods that it has `heard_of`, only one is still waiting. Any other has just been
    rejected, which its status will show in a moment. `refused` has the UIDs of those that we
    meant to reject. A rejected pod still counts if no other does, because we may have guessed
    wrongly, and because the next kubelet admits it afresh if it is still Pending.
    """
    matching = [
        pod
        for pod in pods
        if pod.unserved
        and pod.unserved[0].limit == count
        and (heard_of is None or f"{pod.namespace}/{pod.name}" in heard_of)
    ]
    matching = [pod for pod in matching if not (pod.reported or pod.uid in refused)] or matching
    # A pod's version rises when it is bound, which is the order in which the kubelet hears of
    # pods. It is at the last that it has heard of, or else at the first that is waiting.
    direction = 1 if heard_of is None else -1
    return sorted(matching, key=lambda pod: (not pod.held, direction * pod.version))
