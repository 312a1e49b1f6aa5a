"""Keeps the events of each hook, and of the cluster, until their worker is done with them."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import get_args

from devwarden.proto.facts import DeviceEvent, DeviceEvents, Fact
from devwarden.proto.messages import Unit
from devwarden.proto.settings import EventKind, Hook
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.system.log import log

# Events that may wait for one hook, and how many of them its worker is sent at a time.
BACKLOG, BATCH = 4096, 16


class HookQueues:
    """One queue for each hook, so that a slow one holds up no other."""

    def __init__(self, units: UnitTree, on_change: Callable[[], None]) -> None:
        self._units = units
        self._on_change = on_change
        # By unit name.
        self._wanted: dict[str, tuple[EventKind, ...]] = {}
        self._queues: dict[str, deque[tuple[int, DeviceEvent]]] = {}
        self._overflowing: set[str] = set()
        # It goes on rising through a restart, since a worker's memo has the last that it ran.
        self._serial = time.monotonic_ns()

    def configure(self, units: Iterable[Unit]) -> dict[str, Callable[[], Fact]]:
        """Return the source of each hook's fact, by topic."""
        self._wanted = {
            unit.name: unit.spec.events if isinstance(unit.spec, Hook) else get_args(EventKind)
            for unit in units
            if DeviceEvents.topic_of(unit.name) in unit.needs
        }
        self._queues = {
            name: self._queues.get(name) or deque(maxlen=BACKLOG) for name in self._wanted
        }
        return {DeviceEvents.topic_of(name): partial(self._fact, name) for name in self._wanted}

    def add(self, event: DeviceEvent) -> None:
        self._serial += 1
        for name, queue in self._queues.items():
            if event.event in self._wanted[name]:
                if len(queue) == BACKLOG and name not in self._overflowing:
                    self._overflowing.add(name)
                    log.warning("%s is %d events behind; the oldest are dropped", name, BACKLOG)
                queue.append((self._serial, event))
                self._on_change()

    def _fact(self, name: str) -> DeviceEvents:
        queue, worker = self._queues[name], self._units.workers.get(name)
        done = worker.report.events_done if worker and worker.report else 0
        while queue and queue[0][0] <= done:
            queue.popleft()
        if not queue:
            self._overflowing.discard(name)
        return DeviceEvents(name, tuple(queue[n] for n in range(min(len(queue), BATCH))))
