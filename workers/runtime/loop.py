"""Runs a worker process: it takes its assignment, then probes and reports until it is stopped."""

import os
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from devwarden.proto import framing
from devwarden.proto.kinds import KINDS
from devwarden.proto.messages import (
    Ask,
    Assign,
    Beat,
    Crash,
    Facts,
    Hello,
    Message,
    Preview,
    Report,
    Samples,
)
from devwarden.proto.status import Sample
from devwarden.workers.runtime import process
from devwarden.workers.runtime.base import Worker, load


class SupervisorLink:
    """Holds the worker's end of the pipes. It may block, since only this worker waits."""

    def __init__(self, inbound: Connection, outbound: Connection) -> None:
        self.inbound = inbound
        self._outbound = outbound.fileno()
        self._decoder = framing.Decoder()

    def receive(self, seconds: float | None = None) -> list[Message]:
        if not self.inbound.poll(seconds):
            return []
        data = os.read(self.inbound.fileno(), 1 << 16)
        if not data:
            raise SystemExit
        return list(self._decoder.feed(data))

    def send(self, *messages: Message) -> None:
        data = memoryview(b"".join(map(framing.encode, messages)))
        while data:
            data = data[os.write(self._outbound, data) :]


class Loop:
    """Probes when one is due or called for, and tells the supervisor what has changed."""

    def __init__(self, link: SupervisorLink, kind: type[Worker[Any]], first: Assign) -> None:
        self._link = link
        self._worker = kind(first.host, msgspec.convert(first.spec, kind.spec_type), first.memo)
        self._worker.facts = first.facts
        self._worker.watch(link.inbound.fileno(), lambda: self._dispatch(link.receive(0)))
        self._worker.receive_facts = self._receive_facts
        self._worker.send = link.send
        # These messages came while the worker was busy.
        self._backlog: list[Message] = []
        self._report: Report | None = None
        self._samples: tuple[Sample, ...] = ()

    def run(self, backlog: list[Message]) -> None:
        self._backlog += backlog
        self._link.send(Hello())
        if offers := self._worker.preview():
            self._link.send(Preview(offers))
        while True:
            self._dispatch([])
            self._probe()
            if not self._backlog:
                self._worker.wait()

    def _receive_facts(self, seconds: float) -> None:
        for message in self._link.receive(seconds):
            if isinstance(message, Assign | Facts):
                self._worker.facts = message.facts
            self._backlog.append(message)
            self._worker.probe_within(0)

    def _dispatch(self, messages: list[Message]) -> bool:
        worker, messages = self._worker, [*self._backlog, *messages]
        self._backlog = []
        for message in messages:
            if isinstance(message, Assign):
                self._link.send(Hello())
                self._report = None
                worker.host, worker.facts = message.host, message.facts
                worker.reconfigure(msgspec.convert(message.spec, worker.spec_type))
            elif isinstance(message, Facts):
                worker.facts = message.facts
            elif isinstance(message, Ask):
                worker.answer(message)
        return bool(messages)

    def _probe(self) -> None:
        worker = self._worker
        started, period = time.monotonic(), worker.period()
        # Polls fall on multiples of the period, so that all workers wake the supervisor together.
        offset = worker.phase() * period
        worker.due = ((started - offset) // period + 1) * period + offset
        report = worker.probe()
        news: list[Message] = []
        if report != self._report:
            if unknown := {offer.resource.kind for offer in report.offers} - KINDS.keys():
                raise LookupError(
                    f"a resource has the kind {min(unknown)}, which is not in KINDS; use KIND.name"
                )
            if len({unit.name for unit in report.units}) < len(report.units):
                raise ValueError("two units have one name; give each device to one table")
            self._report = report
            news.append(report)
        answers, worker.answers = worker.answers, []
        self._link.send(*news, Beat(time.monotonic() - started), *answers)
        samples = worker.samples() if worker.host.sampling else ()
        if samples != self._samples:
            self._samples = samples
            self._link.send(Samples(samples))


def main(
    name: str,
    worker: str,
    inbound: Connection,
    outbound: Connection,
    output: Connection,
    _: Connection,
) -> None:
    """The last argument is one of the unit's process locks, held until this process ends."""
    process.become_worker(name, output.fileno())
    output.close()
    link = SupervisorLink(inbound, outbound)
    try:
        kind = load(worker)
        process.keep_capabilities(kind.capabilities)
        os.nice(kind.niceness)
        while not (messages := link.receive()):
            pass
        first, *backlog = messages
        assert isinstance(first, Assign)
        Loop(link, kind, first).run(backlog)
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(where.filename)}:{where.lineno}"
        with suppress(OSError):
            link.send(Crash(f"{type(error).__name__}: {error} ({place})"))
    finally:
        # An orderly exit would wait for threads and call into drivers.
        os._exit(1)
