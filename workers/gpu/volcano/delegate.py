"""Speaks to Volcano's scheduler through the API server, as a controller of the kube worker."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import Any, TypeVar

import msgspec

from devwarden.proto.devices import Grant
from devwarden.proto.facts import Granted, Listing
from devwarden.proto.kinds.nvidia import VOLCANO_ALLOCATED, VOLCANO_RESOURCES
from devwarden.proto.messages import Admission, Answer, Ask
from devwarden.proto.problems import Problem
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.volcano import annotations, cards, matching, pods
from devwarden.workers.gpu.volcano.cards import Refusal
from devwarden.workers.gpu.volcano.corrector import Corrector
from devwarden.workers.gpu.volcano.pods import Gpus, Pod
from devwarden.workers.kube.apiserver import ApiTrouble, Object
from devwarden.workers.kube.controller import Context, Delegate
from devwarden.workers.kube.node import NodeFollower
from devwarden.workers.runtime.base import Worker

T = TypeVar("T")
# An Allocate retries a failing API server for RETRY_FOR seconds. One request gets REQUEST_LIMIT.
RETRY_FOR, REQUEST_LIMIT = 10.0, 5.0
# The kubelet gets REJECTION_DELAY seconds to report a pod that it has rejected. Meanwhile the pods
# are listed again every LOOK_AGAIN seconds.
REJECTION_DELAY, LOOK_AGAIN = 2.0, 0.1
# The pods listed for GetPreferredAllocation also serve an Allocate within this many seconds.
LISTING_LIFE = 0.5
# A patch gets these codes if its pod has been deleted, or another pod has taken its name.
POD_IS_GONE = 404, 409, 422


class VolcanoDelegate(Delegate):
    """Tells the scheduler of the cards, and decides each Allocate by the scheduler's choice."""

    purpose = "cannot tell Volcano of the GPUs"

    def __init__(self, context: Context, follower: NodeFollower) -> None:
        super().__init__(context)
        self.table: Nvidia
        self._follower = follower
        self._corrector = Corrector(context)
        # This is None while the cards are unknown, which does not mean that there are none.
        self._gpus: Gpus | None = None
        # A refused pod stays Pending for a moment, and must not be taken for the next one.
        self._refused: set[str] = set()
        # These are the names of the kubelet's pods at the last Allocate for which they were known.
        self._heard_before: Collection[str] = ()
        # This holds the pods listed for the last GetPreferredAllocation, and when they expire.
        self._listed: tuple[list[Object], float] = [], 0.0
        # This counts the admissions that have ended since the scheduler's lock was last lifted.
        self._ended = 0
        # A kubelet's restart can remove the patched capacity from the Node.
        follower.listeners.append(self)

    @property
    def resource(self) -> str:
        return VOLCANO_RESOURCES[self.table.strategy]

    def update(self, spec: Any, worker: Worker[Any]) -> None:
        self.table = msgspec.convert(spec, Nvidia)
        listing, granted = worker.fact(Listing, self.resource), worker.fact(Granted)
        gpus = Gpus(self.resource, self.table.memory_factor, listing.devices) if listing else None
        if gpus != self._gpus:
            self._gpus = gpus
            self.trigger()
        if gpus and granted:
            self._corrector.show(gpus, granted.holdings or ())

    def problems(self) -> Iterator[Problem]:
        gpus, trouble = self._gpus, self._corrector.trouble
        if gpus and gpus.shared and len({card.attributes.memory_mib for card in gpus.cards}) > 1:
            uneven = (
                "the GPUs differ in memory, but Volcano's scheduler takes each to have the mean: "
                "it sends no pod that is larger, and may send one for which no card has room"
            )
            yield Problem("resource", uneven, self.resource)
        if trouble and trouble != self._follower.trouble:
            yield Problem("api_server", f"{self._corrector.purpose}: {trouble}")

    async def run(self) -> None:
        await asyncio.gather(super().run(), self._corrector.run())

    async def sync(self) -> None:
        gpus, seen, ended = self._gpus, self._follower.node, self._ended
        if not gpus or not (ended or (seen and annotations.node_patch(seen, gpus, False))):
            return
        node = await self.api.node()
        if patch := annotations.node_patch(node, gpus, ended > 0):
            node = await self.api.patch_node(patch)
        self._ended -= ended
        self._follower.take(node)

    async def answer(self, ask: Ask) -> Answer:
        admission = ask.question
        assert isinstance(admission, Admission)
        until = min(ask.expires - 1, time.monotonic() + RETRY_FOR)
        gpus = self._gpus or Gpus(self.resource, self.table.memory_factor, ())
        decide = self._advise if admission.dry_run else self._assign
        try:
            indices = await decide(admission, gpus, until)
        except Refusal as refusal:
            if not admission.dry_run:
                self._end_admission()
            return Answer(ask.serial, refusal=str(refusal))
        keys = tuple(gpus.by_index[index].key for index in indices)
        grant = Grant(env={VOLCANO_ALLOCATED: str(admission.count * gpus.factor)})
        return Answer(ask.serial, keys, grant)

    async def _advise(self, admission: Admission, gpus: Gpus, until: float) -> tuple[int, ...]:
        """Return the cards that `_assign` will choose, and change nothing."""
        until = min(until, time.monotonic() + REJECTION_DELAY + LISTING_LIFE)
        pod, present, objects = await self._find(admission, gpus, until)
        self._listed = objects, time.monotonic() + LISTING_LIFE
        return pod.next_cards(cards.choose(pod, present, gpus, self._refused), gpus)

    async def _assign(self, admission: Admission, gpus: Gpus, until: float) -> tuple[int, ...]:
        """Return the cards of the container that is being admitted, once its pod is annotated."""
        pod, present, _ = await self._find(admission, gpus, until)
        self._heard_before = admission.pods or self._heard_before
        try:
            chosen = cards.choose(pod, present, gpus, self._refused)
            served = pod.with_next_served(chosen, gpus)
            # After a guess, the corrector writes the cards once the checkpoint has named the pod.
            guessed = admission.pods is None and admission.holdings is not None
            notes = annotations.progress(served, None if guessed else chosen)
            # Retry the patch without a new search, since it can land although its reply is lost.
            await self._retry(
                lambda: self.api.annotate_pod(pod.namespace, pod.name, pod.uid, notes), until
            )
        except Refusal:
            self._refused.add(pod.uid)
            raise
        self._refused.discard(pod.uid)
        self._corrector.expect(None if guessed else served, present)
        if not served.unserved:
            self._end_admission()
        return pod.next_cards(chosen, gpus)

    async def _find(
        self, admission: Admission, gpus: Gpus, until: float
    ) -> tuple[Pod, list[Pod], list[Object]]:
        """Return the pod that is being admitted, all pods with GPUs, and the server's own list."""
        (objects, usable_until), self._listed = self._listed, ([], 0.0)
        reused = not admission.dry_run and time.monotonic() < usable_until
        patience = min(time.monotonic() + REJECTION_DELAY, until - 2 * LOOK_AGAIN)
        while True:
            objects = objects if reused else await self._retry(self.api.pods, until)
            present = pods.read(objects, admission.holdings, gpus)
            self._refused &= {pod.uid for pod in present}
            found = matching.candidates(
                present, admission.count, admission.pods, self._refused, self._heard_before
            )
            if not found:
                wanted = f"{admission.count} of {self.resource}"
                raise Refusal(
                    f"no Pending pod on node {self.api.name} awaits {wanted}; "
                    "with a kubeconfig, only pods that Volcano has scheduled are served"
                )
            # If several of the kubelet's pods match, it has just rejected some of them.
            if len(found) == 1 or admission.pods is None or reused or time.monotonic() > patience:
                return found[0], present, objects
            await asyncio.sleep(LOOK_AGAIN)

    async def _retry(self, request: Callable[[], Awaitable[T]], until: float) -> T:
        why = ""
        while (left := until - time.monotonic()) > 0:
            try:
                return await asyncio.wait_for(request(), min(left, REQUEST_LIMIT))
            except TimeoutError:
                # The last request may have had only a moment, and must not hide an earlier answer.
                if left >= REQUEST_LIMIT or not why:
                    why = f"{self.api} does not answer"
            except ApiTrouble as trouble:
                why = str(trouble)
                if trouble.code in POD_IS_GONE:
                    break
                await asyncio.sleep(0.5)
        why = why or "the time for this Allocate has run out"
        raise Refusal(f"cannot complete the handshake with Volcano: {why}")

    def _end_admission(self) -> None:
        """Have the next sync lift the scheduler's lock, and retry until that works."""
        self._ended += 1
        self.trigger()
