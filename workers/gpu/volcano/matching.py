"""Which pod an Allocate is for. The call itself says only how many IDs a container needs."""

from collections.abc import Collection, Iterable

from devwarden.workers.gpu.volcano.pods import Pod


def candidates(
    pods: Iterable[Pod],
    count: int,
    heard_of: Collection[str] | None,
    refused: Collection[str],
    heard_before: Collection[str] = (),
) -> list[Pod]:
    """Return the pods that the kubelet may be admitting, with the likeliest first.

    The kubelet takes in one pod at a time, and admits or rejects it before it looks at the next.
    So of the pods that it has `heard_of`, only one is still waiting. Any other has just been
    rejected, which its status will show in a moment. `refused` has the UIDs of those that we
    meant to reject. A rejected pod still counts if no other does, because we may have guessed
    wrongly, and because the next kubelet admits it afresh if it is still Pending.

    `heard_before` is what it had heard of at the last Allocate. A name that has come since is
    likelier than an older one, which may be a deleted pod's that a queued pod has taken.
    """
    matching = [
        pod
        for pod in pods
        if pod.unserved
        and pod.unserved[0].limit == count
        and (heard_of is None or pod.full_name in heard_of)
    ]
    not_rejected = [pod for pod in matching if not (pod.reported or pod.uid in refused)]
    # A pod's version rises when it is bound, which is the order in which the kubelet hears of pods.
    # It is admitting the last that it has heard of or, if those are unknown, the first that waits.
    if heard_of is not None:
        return sorted(
            not_rejected or matching,
            key=lambda pod: (pod.full_name in heard_before, not pod.held, -pod.version),
        )
    # A container that reuses an init container's IDs comes with no GetPreferredAllocation. Its pod
    # is the one that we patched last, even if an earlier kubelet has reported on it.
    begun = [pod for pod in matching if pod.held and pod.uid not in refused]
    if begun:
        return sorted(begun, key=lambda pod: (pod.reported, -pod.version))
    return sorted(not_rejected or matching, key=lambda pod: (not pod.held, pod.version))
