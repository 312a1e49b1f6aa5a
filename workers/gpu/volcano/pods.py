"""What each pod on the node asks for, which cards it names, and which it has been granted."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightkube.utils.quantity import parse_quantity
from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.facts import AllocationSummary, Listed
from devwarden.proto.kinds.nvidia import VOLCANO_MEMORY

INDEX, ASSIGNED = "volcano.sh/gpu-index", "volcano.sh/gpu-assigned"
# This annotation is ours. It counts a pod's served GPU containers while some are still unserved.
SERVED = "devwarden-gpu-containers-served"
# This index stands for a card that the node does not have.
UNKNOWN = -1
# This annotation of a mirror pod holds the UID by which the kubelet knows the static pod.
_MIRROR = "kubernetes.io/config.mirror"


class Gpus(Struct, frozen=True):
    resource: str
    # One unit of memory is this many MiB.
    factor: int
    cards: tuple[Listed, ...]

    @property
    def shared(self) -> bool:
        return self.resource == VOLCANO_MEMORY

    @property
    def by_index(self) -> dict[int, Listed]:
        return {c.attributes.index: c for c in self.cards if c.attributes.index is not None}

    def indices(self, holding: AllocationSummary) -> tuple[int, ...]:
        """Return the cards of a grant. Ours name them by UUID, and Volcano's plugin's by index."""
        known = {name: i for i, card in self.by_index.items() for name in (card.key, str(i))}
        names = holding.env.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
        return tuple(known.get(name, UNKNOWN) for name in names)


class GpuContainer(Struct, frozen=True):
    name: str
    limit: int
    init: bool = False
    sidecar: bool = False
    # These are the indices of its granted cards, and the MiB in one unit at the time of the grant.
    cards: tuple[int, ...] = ()
    factor: float = 0.0

    @property
    def lasts(self) -> bool:
        """Return whether it keeps its share. A plain init container passes it to later ones."""
        return self.sidecar or not self.init


def peak_of(amounts: Iterable[tuple[GpuContainer, float]]) -> float:
    """Return the most that these containers, each with its amount, have at one time."""
    kept = peak = 0.0
    for container, amount in amounts:
        peak = max(peak, kept + amount)
        kept += amount * container.lasts
    return peak


class Pod(Struct, frozen=True):
    """Describes a pod that asks for the resource and has not ended."""

    namespace: str
    name: str
    uid: str
    version: int
    annotations: dict[str, str]
    # They are in the order in which the kubelet allocates for them.
    containers: tuple[GpuContainer, ...]
    # A kubelet has written its status. One that is starting leaves a pod that it rejects Pending.
    reported: bool
    # One of its containers has been started.
    has_run: bool
    # Its containers' cards come from the record of allocations, and not from its annotations.
    recorded: bool

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def named(self) -> tuple[int, ...]:
        """Return the cards in the scheduler's annotation."""
        texts = text.split(",") if (text := self.annotations.get(INDEX)) else []
        return tuple(dict.fromkeys(_number(each.strip(), UNKNOWN) for each in texts))

    @property
    def held(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(index for each in self.containers for index in each.cards))

    @property
    def unserved(self) -> tuple[GpuContainer, ...]:
        """Return the containers that the kubelet has yet to ask about."""
        return () if self.has_run else tuple(each for each in self.containers if not each.cards)

    @property
    def peak(self) -> int:
        """Return the most that its containers ask for at one time."""
        return int(peak_of((each, each.limit) for each in self.containers))

    @property
    def peak_as_scheduled(self) -> int:
        """Return the peak that the scheduler sees: to it a sidecar is a plain init container."""
        main = sum(each.limit for each in self.containers if not each.init)
        return max([main, *(each.limit for each in self.containers if each.init)])

    def next_cards(self, cards: Sequence[int], gpus: Gpus) -> tuple[int, ...]:
        """Return the part of the pod's cards that goes to its first container without any."""
        limit = next(each.limit for each in self.containers if not each.cards)
        kept = {index for each in self.containers if each.lasts for index in each.cards}
        return tuple(index for index in cards if gpus.shared or index not in kept)[:limit]

    def with_next_served(self, cards: Sequence[int], gpus: Gpus) -> "Pod":
        containers = list(self.containers)
        at = next(n for n, each in enumerate(containers) if not each.cards)
        containers[at] = replace(containers[at], cards=self.next_cards(cards, gpus) or (UNKNOWN,))
        return replace(self, containers=tuple(containers))

    def __str__(self) -> str:
        return f"pod {self.full_name}"


def read(
    objects: Iterable[Mapping[str, Any]], holdings: Iterable[AllocationSummary] | None, gpus: Gpus
) -> list[Pod]:
    """Join the API server's pods with the record, which is None while it cannot be trusted.

    The record says what a pod has, because annotations can be edited or rest on a wrong guess.
    The API server says which pods have ended, because the record hears of that later.
    """
    granted = {(h.pod_uid, h.container): h for h in holdings or () if h.resource == gpus.resource}
    live = (o for o in objects if o.get("status", {}).get("phase") not in ("Succeeded", "Failed"))
    pods = (pod for each in live if (pod := _pod(each, granted, gpus)).containers)
    return [
        pod if pod.recorded or not (pod.has_run or holdings is None) else _as_annotated(pod, gpus)
        for pod in pods
    ]


def _pod(
    pod: Mapping[str, Any], granted: Mapping[tuple[str, str], AllocationSummary], gpus: Gpus
) -> Pod:
    meta, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    states = *status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())
    annotations = meta.get("annotations", {})
    containers = []
    for part, init in (("initContainers", True), ("containers", False)):
        for each in spec.get(part, []):
            text = each.get("resources", {}).get("limits", {}).get(gpus.resource, "0")
            if limit := _limit(text):
                holding = granted.get((annotations.get(_MIRROR, meta["uid"]), each["name"]))
                given = (gpus.indices(holding), holding.unit_size) if holding else ((), 0.0)
                sidecar = init and each.get("restartPolicy") == "Always"
                containers.append(GpuContainer(each["name"], limit, init, sidecar, *given))
    return Pod(
        meta["namespace"],
        meta["name"],
        meta["uid"],
        _number(meta.get("resourceVersion", ""), 0),
        annotations,
        tuple(containers),
        reported="startTime" in status,
        has_run=any(each.get("containerID") for each in states),
        recorded=any(each.cards for each in containers),
    )


def _as_annotated(pod: Pod, gpus: Gpus) -> Pod:
    """Fill in a pod's cards from its annotations, for when the record cannot supply them."""
    complete = pod.has_run or pod.annotations.get(ASSIGNED, "false") != "false"
    served = None if complete else _number(pod.annotations.get(SERVED, ""), 0)
    for _ in pod.containers[:served]:
        pod = pod.with_next_served(pod.named, gpus)
    return pod


def _limit(text: str) -> int:
    """Read a limit, which the API server may have rewritten, as from 2000 to "2k"."""
    try:
        return int(parse_quantity(text) or 0)
    except ValueError:
        return 0  # It is too large to read, so the kubelet rejects the pod without asking us.


def _number(text: str, otherwise: int) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else otherwise
