"""Speaks to Volcano's scheduler through the API server, so that nothing else has to wait on it."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from devwarden.proto.devices import Grant
from devwarden.proto.facts import Listed, Listing
from devwarden.proto.kinds import NvidiaSpec
from devwarden.proto.messages import Answer, Ask, Host, Report
from devwarden.proto.problems import Problem
from devwarden.workers.gpu.volcano import handshake
from devwarden.workers.gpu.volcano import names as volcano
from devwarden.workers.gpu.volcano.handshake import Refusal
from devwarden.workers.kube import apiserver
from devwarden.workers.runtime.base import Worker

T = TypeVar("T")
# Polls between looks at the Node, which a kubelet's restart can rob of the patched capacity.
_REFRESH = 30
_RETRY = 3


class VolcanoWorker(Worker[NvidiaSpec]):
    """Tells the scheduler of the cards, and decides each Allocate by the scheduler's choice."""

    spec_type = NvidiaSpec
    niceness = 0  # Allocate waits for it.

    def __init__(self, host: Host, spec: NvidiaSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        # A refused pod stays Pending for a moment, and must not be taken for the next one.
        self._refused: set[str] = set()
        self._unlock = False
        self._published: list[Listed] | None = None
        self._publish_at = 0.0
        self._trouble = ""
        self._started = False

    def reconfigure(self, spec: NvidiaSpec) -> None:
        super().reconfigure(spec)
        self._publish_at = 0.0

    @property
    def _resource(self) -> str:
        return volcano.MEMORY if self.spec.table.strategy == "share" else volcano.NUMBER

    def _cards(self) -> list[Listed]:
        listing = self.fact(Listing, self._resource)
        return list(listing.devices) if listing else []

    def probe(self) -> Report:
        cards = self._cards()
        if not self._started:
            # The kubelet starts once every worker has reported, and may host the API server.
            self._started = True
            self.probe_within(0)
        elif not self.fact(Listing, self._resource):
            pass  # The cards are not known yet, which is not to say that there are none.
        elif cards != self._published or time.monotonic() >= self._publish_at:
            self._publish(cards)
        problems = []
        if self._trouble:
            untold = f"cannot tell Volcano of the GPUs: {self._trouble}"
            problems.append(Problem("api_server", untold))
        sizes = {card.attributes.memory_mib for card in cards}
        if self._resource == volcano.MEMORY and len(sizes) > 1:
            uneven = (
                "the GPUs differ in memory, but Volcano's scheduler takes each to have the mean: "
                "it can overfill the smaller ones"
            )
            problems.append(Problem("resource", uneven, self._resource))
        return Report(problems=tuple(problems))

    def _publish(self, cards: list[Listed]) -> None:
        try:
            with apiserver.connect(self.spec.node) as api:
                if patch := handshake.node_patch(api.node(), self._resource, cards, self._unlock):
                    api.patch_node(patch)
            self._trouble, self._unlock = "", False
        except apiserver.ApiTrouble as trouble:
            self._trouble = str(trouble)
        self._published = cards
        polls = _RETRY if self._trouble else _REFRESH
        self._publish_at = time.monotonic() + polls * self.host.interval

    def answer(self, ask: Ask) -> Answer:
        count = sum(ask.picked.values())
        until = min(ask.expires - 1, time.monotonic() + volcano.RETRY_FOR)
        try:
            cards = self._assign(count, until)
        except Refusal as refusal:
            self._end_admission()
            return Answer(ask.serial, refusal=str(refusal))
        env = {volcano.ALLOCATED: str(count * self.spec.table.memory_factor)}
        return Answer(ask.serial, tuple(card.key for card in cards), Grant(env=env))

    def _assign(self, count: int, until: float) -> list[Listed]:
        pod = self._retry(lambda api: self._find(api, count), until)
        try:
            factor = self.spec.table.memory_factor
            cards = handshake.cards_for(pod, self._resource, self._cards(), factor)
            # Retried apart from the search: a patch can land although its reply is lost.
            notes = handshake.progress(pod)
            self._retry(
                lambda api: api.annotate_pod(pod.namespace, pod.name, pod.uid, notes), until
            )
        except Refusal:
            self._refused.add(pod.uid)
            raise
        if pod.on_last:
            self._end_admission()
        return cards

    def _find(self, api: apiserver.ApiServer, count: int) -> handshake.Waiting:
        pods = [
            pod for each in api.pending_pods() if (pod := handshake.waiting(each, self._resource))
        ]
        self._refused &= {pod.uid for pod in pods}
        chosen = handshake.choose((pod for pod in pods if pod.uid not in self._refused), count)
        if not chosen:
            raise Refusal(
                f"no Pending pod on node {self.spec.node.name} awaits {count} of {self._resource}; "
                "with a kubeconfig, only pods that Volcano has scheduled are served"
            )
        return chosen

    def _retry(self, request: Callable[[apiserver.ApiServer], T], until: float) -> T:
        why = "the time for this Allocate has run out"
        while (left := until - time.monotonic()) > 0:
            try:
                with apiserver.connect(self.spec.node, min(left, apiserver.TIMEOUT)) as api:
                    return request(api)
            except apiserver.ApiTrouble as trouble:
                why = str(trouble)
                time.sleep(0.5)
        raise Refusal(f"cannot complete the handshake with Volcano: {why}")

    def _end_admission(self) -> None:
        """The probe that follows every answer lifts the scheduler's lock, and retries that."""
        self._unlock, self._publish_at = True, 0.0
