"""The log of the devices' events, which each hook and the cluster read at their own pace.

An event is stored before it is sent, and stays stored until every reader is done with it. So each
reader gets each event at least once and in order, however the daemon or a worker ends.
"""

import asyncio
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.facts import (
    DeviceEvent,
    DeviceEvents,
    EventsDone,
    Fact,
    PodEventsTaken,
    StaticPods,
)
from devwarden.proto.jobs import HOOK_WORKER, KUBE, HookSpec
from devwarden.proto.messages import Unit
from devwarden.proto.repairs import RepairEvent
from devwarden.proto.settings import EventKind, Hook, PodEventKind, Settings
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.observers.past import EventFlags
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.disk import done_within
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule
from devwarden.supervisor.system.state_files import StateFile

# This many events are kept for a reader that is behind. The oldest go first.
BACKLOG = 16_384
# A worker is sent this many events at a time. The cluster's holds some back, and must see past
# them.
HOOK_BATCH, CLUSTER_BATCH = 16, 1024
# An event waits this many seconds for a slow disk, and is then sent anyway.
STORE_LIMIT = 1.0
# A stop waits this many seconds for the readers, so that an event which is nearly done is not
# repeated.
FINISH_LIMIT = 0.5
# The IDs of this many events of repairs are kept, to know a repeat.
REPAIR_IDS = 256


class Reader(Struct, frozen=True):
    """One hook, or the cluster, and how far it has got. This is a stored format."""

    # This is its unit's name, which stays the same for as long as the hook is configured.
    name: str
    # It is empty for the cluster.
    command: tuple[str, ...]
    events: tuple[EventKind, ...]
    # It is done with all events up to this serial number.
    done: int


class StoredEvents(Struct, frozen=True):
    """The whole log. This is a stored format."""

    # The latest event has this number.
    serial: int
    events: tuple[tuple[int, DeviceEvent], ...]
    readers: tuple[Reader, ...]
    # The events so far have said this of each device, by key. The history is written too late for
    # that: after a kill it could lack a failure, whose recovery would then go untold.
    told: dict[str, EventFlags]
    # These warnings of each device, by key, have been told and have not cleared.
    warned: dict[str, tuple[str, ...]] = {}
    # These are the IDs of the last events of repairs.
    repair_ids: tuple[str, ...] = ()


def match_readers(hooks: Iterable[Hook], last: Iterable[Reader], serial: int) -> list[Reader]:
    """Return the reader of each hook, in their order.

    A hook that has not changed keeps its reader. One that has been edited, as for a new token,
    takes over from the most similar hook with that program. Any other starts from now.
    """
    hooks, left = list(hooks), [reader for reader in last if reader.command]
    found: dict[int, Reader] = {}
    pairs = [
        (n, r) for n, hook in enumerate(hooks) for r in left if hook.command[0] == r.command[0]
    ]
    for number, reader in sorted(pairs, key=lambda pair: _distance(hooks[pair[0]], pair[1])):
        if number not in found and reader in left:
            left.remove(reader)
            hook = hooks[number]
            found[number] = replace(reader, command=hook.command, events=hook.events)
    for number, hook in enumerate(hooks):
        if number not in found:
            taken = {reader.name for reader in found.values()}
            name = next(name for name in _unit_names(hook) if name not in taken)
            found[number] = Reader(name, hook.command, hook.events, serial)
    return [found[number] for number in range(len(hooks))]


def _distance(hook: Hook, reader: Reader) -> tuple[int, bool, bool, int]:
    """Among equals, the reader that is furthest behind comes first, so that no event is lost."""
    unshared = len(set(hook.command) ^ set(reader.command))
    return unshared, hook.command != reader.command, hook.events != reader.events, reader.done


def _unit_names(hook: Hook) -> Iterator[str]:
    """A command that was written as one string has its arguments in the program's place."""
    name = f"hook/{os.path.basename(hook.command[0].split()[0])[:50]}"
    return (name if number == 1 else f"{name}/{number}" for number in count(1))


class EventLog(Struct, dict=True):
    """Takes events from the history, and keeps each until all its readers are done with it."""

    _file: StateFile[StoredEvents]
    _history: History
    _units: UnitTree
    _problems: Problems
    _schedule: Schedule

    def __post_init__(self) -> None:
        self._events: list[tuple[int, DeviceEvent]] = []
        # The keys are unit names.
        self._readers: dict[str, Reader] = {}
        # These number the latest event, and the latest that may be sent.
        self._serial = self._sendable = 0
        # This was last stored, besides the events. A node that never had a reader has no file.
        self._stored: object = None
        # These readers have lost events, and have not caught up yet.
        self._overrun: set[str] = set()
        # The static pods' worker still repeats these events. Each ID maps to a serial number.
        self._pod_events: dict[str, int] = {}
        # These wait for the next `store`.
        self._repair_events: list[RepairEvent] = []
        self._repair_ids: tuple[str, ...] = ()
        # It is stored with the events that it follows from. `WarningReporter` sets it.
        self.warned: dict[str, tuple[str, ...]] = {}
        # It is False while the state folder hangs. No event is made then, as it could overtake
        # others.
        self.known = False
        if self._file.is_known and self._history.known:
            self._load(self._file.initial())

    async def read_late(self) -> None:
        await self._history.read_late()
        self._load(await self._file.reading)

    def configure(self, settings: Settings) -> list[Unit]:
        """Return the units of the hooks."""
        if not self.known:
            return []
        self._take_progress()
        readers = match_readers(settings.hooks, self._readers.values(), self._serial)
        units = [
            Unit(
                reader.name,
                HOOK_WORKER,
                HookSpec(hook, reader.name, settings.paths.run_dir),
                (DeviceEvents.topic_of(reader.name),),
                acts=True,
            )
            for reader, hook in zip(readers, settings.hooks, strict=True)
        ]
        if settings.cluster and settings.cluster.events:
            done = self._readers[KUBE].done if KUBE in self._readers else self._serial
            kinds = tuple(k for k in get_args(EventKind) if k not in get_args(PodEventKind))
            readers.append(Reader(KUBE, (), kinds, done))
        self._readers = {reader.name: reader for reader in readers}
        return units

    def facts(self, topics: set[str]) -> Iterator[Fact]:
        yield self._pod_events_taken()
        self._take_progress()
        for name, reader in self._readers.items():
            if DeviceEvents.topic_of(name) in topics:
                batch = islice(
                    self._waiting(reader), HOOK_BATCH if reader.command else CLUSTER_BATCH
                )
                yield DeviceEvents(name, tuple(e for e in batch if e[0] <= self._sendable))

    def add(self, event: DeviceEvent) -> None:
        self._serial += 1
        self._events.append((self._serial, event))

    def add_repair(self, event: RepairEvent) -> None:
        """Take an event for the history and the readers. A repeat of its ID is dropped."""
        self._repair_events.append(event if event.id else replace(event, id=os.urandom(16).hex()))
        self._schedule.soon()

    def store(self) -> None:
        """Write down what has changed, and let new events go once that is done."""
        self._take_pod_events()
        self._take_repair_events()
        self._take_progress()
        self._trim()
        state = self._serial, tuple(self._readers.values()), self._history.version, self.warned
        if state != self._stored and (self._readers or self._stored):
            self._stored = state
            told = self._history.told(), self.warned, self._repair_ids
            stored = StoredEvents(state[0], tuple(self._events), state[1], *told)
            writing = self._file.save_soon(stored)
            if self._sendable < self._serial:
                tasks.start_essential(self._release(writing, state[0]))

    async def finish(self) -> None:
        """Give the readers a moment while the kubelet is still served. Store their progress."""
        for _ in range(10):
            self.store()
            if self._events:
                await asyncio.sleep(FINISH_LIMIT / 10)
        self.store()

    def _load(self, stored: StoredEvents | None) -> None:
        self.known = True
        if stored:
            self._serial = self._sendable = stored.serial
            self._events = list(stored.events)
            self._readers = {reader.name: reader for reader in stored.readers}
            self._history.restore(stored.told)
            self.warned, self._repair_ids = stored.warned, stored.repair_ids
            self._stored = stored.serial, stored.readers, self._history.version, self.warned

    async def _release(self, writing: asyncio.Task[None], serial: int) -> None:
        await done_within(STORE_LIMIT, writing)
        self._sendable = max(self._sendable, serial)
        self._schedule.soon()

    def _waiting(self, reader: Reader) -> Iterator[tuple[int, DeviceEvent]]:
        start = bisect_right(self._events, reader.done, key=lambda each: each[0])
        later = (self._events[index] for index in range(start, len(self._events)))
        return (each for each in later if each[1].event in reader.events)

    def _take_pod_events(self) -> None:
        """The static pods' worker repeats each of its events until it hears that it is stored."""
        if self.known and (fact := self._units.fact(StaticPods)):
            before, self._pod_events = self._pod_events, {}
            for event in fact.events:
                if event.id not in before:
                    self.add(event)
                    self._schedule.soon()
                self._pod_events[event.id] = before.get(event.id, self._serial)

    def _take_repair_events(self) -> None:
        while self.known and self._repair_events:
            event = self._history.note_repair(self._repair_events.pop(0))
            if event.id not in self._repair_ids:
                self._repair_ids = (*self._repair_ids, event.id)[-REPAIR_IDS:]
                self.add(event)
            self._schedule.soon()  # The history is written in the next refresh.

    def _pod_events_taken(self) -> PodEventsTaken:
        stored = self._sendable if self._readers else self._serial
        return PodEventsTaken(
            tuple(i for i, serial in self._pod_events.items() if serial <= stored)
        )

    def _take_progress(self) -> None:
        for name, reader in self._readers.items():
            worker = self._units.workers.get(name)
            done = worker.report.fact(EventsDone).serial if worker and worker.report else 0
            reader = replace(reader, done=max(done, reader.done))
            # The events that it does not want are done too.
            following, _ = next(self._waiting(reader), (self._serial + 1, None))
            self._readers[name] = replace(reader, done=following - 1)

    def _trim(self) -> None:
        oldest = self._serial - BACKLOG
        self._overrun = {
            name
            for name, reader in self._readers.items()
            if reader.done < oldest or (name in self._overrun and reader.done < self._serial)
        }
        lost = (
            f"{name} fell {BACKLOG} events behind, and lost the oldest" for name in self._overrun
        )
        self._problems.set("events", "worker", lost)
        done = min((reader.done for reader in self._readers.values()), default=self._serial)
        del self._events[: bisect_right(self._events, max(done, oldest), key=lambda each: each[0])]
