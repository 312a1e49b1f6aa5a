"""Speaks to Volcano's scheduler through the API server, as a duty of the kube worker."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from devwarden.proto.devices import Grant
from devwarden.proto.facts import Listed, Listing
from devwarden.proto.kinds import VOLCANO_RESOURCES
from devwarden.proto.messages import Answer, Ask
from devwarden.proto.problems import Problem
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.volcano import handshake
from devwarden.workers.gpu.volcano import names as volcano
from devwarden.workers.gpu.volcano.handshake import Refusal
from devwarden.workers.kube.apiserver import ApiTrouble
from devwarden.workers.kube.duty import Context, Duty
from devwarden.workers.kube.node import NodeFollower

T = TypeVar("T")
# Seconds for which an Allocate tries a failing API server, and that one of its requests may take.
RETRY_FOR, REQUEST_LIMIT = 10.0, 5.0


class VolcanoDelegate(Duty):
    """Tells the scheduler of the cards, and decides each Allocate by the scheduler's choice."""

    purpose = "cannot tell Volcano of the GPUs"

    def __init__(self, context: Context, follower: NodeFollower, table: Nvidia) -> None:
        super().__init__(context)
        self.table = table
        self._follower = follower
        # None: the cards are not known yet, which is not to say that there are none.
        self._cards: list[Listed] | None = None
        # A refused pod stays Pending for a moment, and must not be taken for the next one.
        self._refused: set[str] = set()
        # How many admissions have ended since the scheduler's lock was last lifted.
        self._ended = 0
        # A kubelet's restart can rob the Node of the patched capacity.
        follower.listeners.append(self)

    @property
    def resource(self) -> str:
        return VOLCANO_RESOURCES[self.table.strategy]

    def show(self, listing: Listing | None) -> None:
        if (cards := list(listing.devices) if listing else None) != self._cards:
            self._cards = cards
            self.poke()

    def problems(self) -> Iterator[Problem]:
        sizes = {card.attributes.memory_mib for card in self._cards or ()}
        if self.resource == volcano.MEMORY and len(sizes) > 1:
            uneven = (
                "the GPUs differ in memory, but Volcano's scheduler takes each to have the mean: "
                "it can overfill the smaller ones"
            )
            yield Problem("resource", uneven, self.resource)

    async def sync(self) -> None:
        cards, seen, ended = self._cards, self._follower.node, self._ended
        if cards is None or not (
            ended or (seen and handshake.node_patch(seen, self.resource, cards, False))
        ):
            return
        node = await self.api.node()
        if patch := handshake.node_patch(node, self.resource, cards, ended > 0):
            node = await self.api.patch_node(patch)
        self._ended -= ended
        self._follower.take(node)

    async def answer(self, ask: Ask) -> Answer:
        count = sum(ask.picked.values())
        until = min(ask.expires - 1, time.monotonic() + RETRY_FOR)
        try:
            cards = await self._assign(count, until)
        except Refusal as refusal:
            self._end_admission()
            return Answer(ask.serial, refusal=str(refusal))
        env = {volcano.ALLOCATED: str(count * self.table.memory_factor)}
        return Answer(ask.serial, tuple(card.key for card in cards), Grant(env=env))

    async def _assign(self, count: int, until: float) -> list[Listed]:
        pod = await self._retry(lambda: self._find(count), until)
        try:
            cards = handshake.cards_for(
                pod, self.resource, self._cards or (), self.table.memory_factor
            )
            # Retried apart from the search: a patch can land although its reply is lost.
            notes = handshake.progress(pod)
            await self._retry(
                lambda: self.api.annotate_pod(pod.namespace, pod.name, pod.uid, notes), until
            )
        except Refusal:
            self._refused.add(pod.uid)
            raise
        if pod.on_last:
            self._end_admission()
        return cards

    async def _find(self, count: int) -> handshake.Waiting:
        pending = await self.api.pods(phase="Pending")
        pods = [pod for each in pending if (pod := handshake.waiting(each, self.resource))]
        self._refused &= {pod.uid for pod in pods}
        chosen = handshake.choose((pod for pod in pods if pod.uid not in self._refused), count)
        if not chosen:
            raise Refusal(
                f"no Pending pod on node {self.api.name} awaits {count} of {self.resource}; "
                "with a kubeconfig, only pods that Volcano has scheduled are served"
            )
        return chosen

    async def _retry(self, request: Callable[[], Awaitable[T]], until: float) -> T:
        why = "the time for this Allocate has run out"
        while (left := until - time.monotonic()) > 0:
            try:
                return await asyncio.wait_for(request(), min(left, REQUEST_LIMIT))
            except TimeoutError:
                why = f"{self.api} does not answer"
            except ApiTrouble as trouble:
                why = str(trouble)
                await asyncio.sleep(0.5)
        raise Refusal(f"cannot complete the handshake with Volcano: {why}")

    def _end_admission(self) -> None:
        """The next sync lifts the scheduler's lock, and retries that."""
        self._ended += 1
        self.poke()
