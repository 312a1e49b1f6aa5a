"""The controllers that one config calls for, side by side on one event loop."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TypeVar

from devwarden.proto.facts import Census, DeviceEvents, EventsDone, Fact, Finding, Slices
from devwarden.proto.jobs import KUBE, KubeSpec
from devwarden.proto.kinds import KINDS
from devwarden.proto.messages import Answer, Ask, Evict, FetchClaim
from devwarden.proto.problems import Problem
from devwarden.proto.settings import Cluster, Dra, NodeInfo
from devwarden.proto.status import Sample
from devwarden.workers.kube import checks, claims, condition, eviction, labels
from devwarden.workers.kube.apiserver import ApiServer, ApiTrouble, Object
from devwarden.workers.kube.controller import Context, Controller, Delegate
from devwarden.workers.kube.events import EventWriter
from devwarden.workers.kube.node import NodeFollower, NodeWriter
from devwarden.workers.kube.slices import SliceWriter
from devwarden.workers.runtime.base import Worker, load

D = TypeVar("D", bound=Controller)
_NOTHING = Cluster(events=False, condition=False, labels=False)


class ApiSession:
    """Runs the controllers while the worker waits, so one that blocks stops the heartbeat."""

    def __init__(self, worker: Worker[KubeSpec]) -> None:
        self._worker = worker
        self._loop = asyncio.new_event_loop()
        self._changed = asyncio.Event()
        self._running: dict[Controller, asyncio.Task[None]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._spec: KubeSpec | None = None
        self._delegate: Delegate | None = None
        self._events: EventWriter | None = None
        self._label_facts: list[Fact] = []
        self._slices: SliceWriter | None = None

    def node_labels(self) -> tuple[dict[str, str], bool] | None:
        """Return the Node's labels, and whether it has labels or a condition of ours."""
        if not (node := self._follower.node):
            return None
        marked = bool(labels.ours(node) or condition.present(node))
        return node["metadata"].get("labels", {}), marked

    @property
    def has_tried(self) -> bool:
        """Return whether reading the Node has either worked or failed."""
        return self._follower.trouble is not None

    def facts(self) -> Iterator[Fact]:
        if self._slices and self._slices.published:
            yield self._slices.published
        yield EventsDone(self._events.done if self._events else 0)

    def update(self) -> None:
        worker = self._worker
        if worker.spec != self._spec:
            self._configure(worker.spec)
        if worker.spec.purpose != "serve":
            return
        topics = {Census.topic_of(), *(t for kind in KINDS.values() for t in kind.labels_need)}
        if (facts := [fact for fact in worker.facts if fact.topic in topics]) != self._label_facts:
            self._label_facts = facts
            for writer in (each for each in self._running if isinstance(each, NodeWriter)):
                writer.trigger()
        if self._delegate and worker.spec.delegate:
            self._delegate.update(worker.spec.delegate.spec, worker)
        if self._events and (fact := worker.fact(DeviceEvents, KUBE)):
            self._events.add(fact.events)
        if wanted := worker.fact(Slices):
            # Slices can come without [dra], to remove the slices of a config that had it.
            self._slices = self._slices or self._start(SliceWriter(self._context))
            self._slices.want(wanted, may_taint=(worker.spec.dra or Dra()).taints)

    def wait(self, fds: Iterable[int], until: float) -> None:
        """Run the tasks until `until`, or until one has news or any of `fds` is readable."""
        for fd in fds:
            self._loop.add_reader(fd, self._changed.set)
        news = self._loop.create_task(self._changed.wait())
        tasks, left = {news, *self._running.values(), *self._answering}, until - time.monotonic()
        done, _ = self._loop.run_until_complete(
            asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        )
        news.cancel()
        self._changed.clear()
        self._answering -= done
        for task in done:
            task.result()  # A task that has crashed takes the worker with it.

    def read_node_within(self, seconds: float) -> None:
        """Wait this long for the Node, then report the server as silent, before any timeout."""
        until = time.monotonic() + seconds
        while not self.has_tried and time.monotonic() < until:
            self.wait((), until)
        if not self.has_tried:
            self._follower.trouble = f"{self._context.api} does not answer"

    def answer(self, ask: Ask) -> None:
        async def send() -> None:
            self._worker.send(await self._answer(ask))

        self._answering.add(self._loop.create_task(send()))

    def check(self) -> tuple[Finding, ...]:
        return self._loop.run_until_complete(checks.findings(self._context.api, self._worker.spec))

    def problems(self, of_node: str) -> Iterator[Problem]:
        """Yield the controllers' problems. `of_node` can say what an unread Node means."""
        told = set()
        for controller in self._running:
            # While the server is down all controllers fail alike, and that is reported once.
            if controller.trouble and controller.trouble not in told:
                told.add(controller.trouble)
                purpose = (
                    of_node if of_node and controller is self._follower else controller.purpose
                )
                yield Problem("api_server", f"{purpose}: {controller.trouble}")
        yield from self._delegate.problems() if self._delegate else ()

    def samples(self) -> Iterator[Sample]:
        for method, count in sorted(self._context.api.connection.requests.items()):
            yield Sample(
                "api_requests_total", "Requests to the API server", {"method": method}, count
            )

    def _connect(self, node: NodeInfo) -> None:
        """Start afresh, with the controllers that every config has."""
        self._stop(*self._running)
        if self._spec:
            self._loop.call_soon(self._context.api.connection.retire)
        tick = min(self._worker.host.interval, 1.0)
        self._context: Context = Context(ApiServer(node), tick, self._changed.set)
        self._follower = follower = self._start(NodeFollower(self._context))
        self._delegate = self._events = self._slices = None
        if self._worker.spec.purpose == "serve":
            # These also run while they are switched off, and then remove what they have written.
            write = partial(NodeWriter, self._context, follower)
            self._start(write("cannot label the Node", self._label_patch))
            self._start(write("cannot set the Node's condition", self._condition_patch))

    def _configure(self, spec: KubeSpec) -> None:
        """Start and stop controllers to match the spec. One that stays keeps its pending work."""
        last = self._spec.node if self._spec else NodeInfo()
        if (last.name, last.kubeconfig) != (spec.node.name, spec.node.kubeconfig):
            self._connect(spec.node)
        self._spec, context, serves = spec, self._context, spec.purpose == "serve"
        if serves and spec.delegate:
            make = load(spec.delegate.name)
            self._delegate = self._delegate or self._start(make(context, self._follower))
        else:
            self._stop(self._delegate)
            self._delegate = None
        if serves and spec.cluster and spec.cluster.events:
            self._events = self._events or self._start(EventWriter(context))
        else:
            self._stop(self._events)
            self._events = None
        for controller in self._running:
            controller.trigger()

    def _label_patch(self, node: Object) -> Object:
        if not (self._worker.spec.cluster or _NOTHING).labels:
            return labels.patch(node, {})
        if not (census := self._worker.fact(Census)):
            return {}
        return labels.patch(
            node, labels.wanted(census.groups, self._label_facts, labels.ours(node))
        )

    def _condition_patch(self, node: Object) -> Object:
        if not (self._worker.spec.cluster or _NOTHING).condition:
            return condition.patch(node, None)
        return condition.patch(node, census.failed) if (census := self._worker.fact(Census)) else {}

    async def _answer(self, ask: Ask) -> Answer:
        if isinstance(ask.question, FetchClaim):
            try:
                claim = await claims.fetch(self._context.api, ask.question.claim)
                return Answer(ask.serial, claim=claim)
            except ApiTrouble as trouble:
                return Answer(ask.serial, refusal=str(trouble))
        if isinstance(ask.question, Evict):
            outcome = await eviction.evict(self._context.api, ask.question, ask.expires)
            return Answer(ask.serial, eviction=outcome)
        if self._delegate:
            return await self._delegate.answer(ask)
        return Answer(ask.serial, refusal="Volcano's scheduler no longer picks the cards")

    def _start(self, controller: D) -> D:
        self._running[controller] = self._loop.create_task(controller.run())
        return controller

    def _stop(self, *controllers: Controller | None) -> None:
        for controller in filter(None, controllers):
            self._running.pop(controller).cancel()
