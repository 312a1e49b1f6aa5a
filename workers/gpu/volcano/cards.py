"""Which cards a pod gets: those that the scheduler named, unless that would overfill one."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from devwarden.proto.kinds.nvidia import VOLCANO_MEMORY
from devwarden.workers.gpu.volcano.pods import INDEX, Gpus, Pod, peak_of


class Refusal(Exception):
    """An Allocate cannot be served. The text goes into the pod's events."""


def choose(pod: Pod, pods: Sequence[Pod], gpus: Gpus, refused: Collection[str] = ()) -> list[int]:
    """Return the indices of the cards for all of the pod's containers, or raise Refusal.

    A pod stays on the cards that it has, and then takes the named ones that have room. For the rest
    it takes the fullest cards that fit, but never room that a waiting pod has been promised.
    `refused` has the UIDs of rejected pods, which will not take the room promised to them.
    """
    _check(pod, gpus)
    others = [each for each in pods if each.uid != pod.uid]
    room = _room(others, gpus)
    count, amount = _demand(pod, gpus)
    spare = dict(room)
    for other in others:
        if other.unserved and not other.held and other.uid not in refused:
            its_count, its_amount = _demand(other, gpus)
            for index in [i for i in other.named if spare.get(i, 0) >= its_amount][:its_count]:
                spare[index] -= its_amount
    # The scheduler has promised a pod nothing for its sidecars, so they must not crowd out others.
    if gpus.shared and not pod.held and pod.peak > pod.peak_as_scheduled:
        room = spare
    own = [index for index in (*pod.held, *pod.named) if room.get(index, 0) >= amount]
    free = sorted((i for i in spare if spare[i] >= amount), key=lambda i: (spare[i], i))
    chosen = list(dict.fromkeys(own + free))[:count]
    if len(chosen) < count or not set(pod.held) <= set(chosen):
        raise Refusal(_shortage(pod, gpus, room, len(chosen)))
    return chosen


def moves(pods: Sequence[Pod], gpus: Gpus) -> list[tuple[Pod, list[int]]]:
    """Return the waiting pods that will not fit on their named cards, and the cards that do."""
    planned, found = list(pods), []
    for at, pod in enumerate(pods):
        if pod.unserved and not pod.held:
            with suppress(Refusal):
                chosen = choose(pod, planned, gpus)
                for _ in pod.containers:
                    planned[at] = planned[at].with_next_served(chosen, gpus)
                if set(chosen) != set(pod.named):
                    found.append((pod, chosen))
    return found


def _check(pod: Pod, gpus: Gpus) -> None:
    """Refuse a pod whose cards are wrong for any other reason than a lack of room."""
    known, indices = gpus.by_index, pod.held or pod.named
    if not indices:
        raise Refusal(f"{pod} has no {INDEX}; set schedulerName: volcano, with GPU sharing on")
    said = f"{pod} has {INDEX}={pod.annotations.get(INDEX, '')}"
    if not known.keys() >= set(indices):
        raise Refusal(f"{said}, but this node's GPUs are {sorted(known)}")
    if gpus.shared and len(indices) > 1:
        raise Refusal(f"{said}, but {VOLCANO_MEMORY} comes from one GPU")
    for index in indices:
        if not known[index].healthy:
            raise Refusal(f"{said}, but {known[index].name} is Unhealthy; see devwarden status")


def _demand(pod: Pod, gpus: Gpus) -> tuple[int, int]:
    """Return how many cards the pod needs, and how much of each. A whole card counts as 1."""
    return (1, pod.peak * gpus.factor) if gpus.shared else (pod.peak, 1)


def _room(pods: Sequence[Pod], gpus: Gpus) -> dict[int, float]:
    """Return what the pods leave of each Healthy card, by its index."""
    return {
        index: ((card.attributes.memory_mib or 0) if gpus.shared else 1)
        - sum(_use(pod, index, gpus) for pod in pods)
        for index, card in gpus.by_index.items()
        if card.healthy
    }


def _use(pod: Pod, index: int, gpus: Gpus) -> float:
    """Return the most of one card that the pod's containers have at one time."""
    on_it = (each for each in pod.containers if index in each.cards)
    return peak_of((c, c.limit * (c.factor or gpus.factor) if gpus.shared else 1) for c in on_it)


def _shortage(pod: Pod, gpus: Gpus, room: Mapping[int, float], found: int) -> str:
    count, amount = _demand(pod, gpus)
    sidecars = ", ".join(each.name for each in pod.containers if each.sidecar)
    needs = f"{amount} MiB" if gpus.shared else f"{count} whole GPU{'s' * (count > 1)}"
    if sidecars and len(pod.containers) > 1:
        needs += f" with its sidecar {sidecars}, which Volcano's scheduler does not add in"
    if gpus.shared:
        (index,) = pod.held or pod.named
        no_other = "an earlier container is on it" if pod.held else "no other GPU has room"
        lack = f"{gpus.by_index[index].name} has {max(room[index], 0):.0f} MiB free, and {no_other}"
    else:
        lack = f"other pods hold or await {f'all but {found}' if found else 'all'} of the GPUs"
    return f"{pod} needs {needs}, but {lack}"
