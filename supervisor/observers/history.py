"""The history keeps each device's failures, drains and repairs through reboots."""

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from devwarden.proto.devices import Skipped
from devwarden.proto.facts import DeviceEvent
from devwarden.proto.repairs import RepairEvent
from devwarden.proto.status import Change, DeviceHistory, Drain, Holder
from devwarden.supervisor.allocations.allocation import Share
from devwarden.supervisor.inventory.conditions import Condition
from devwarden.supervisor.inventory.inventory import GONE, Inventory
from devwarden.supervisor.observers.past import MAX_REASON, EventFlags, Past, advance, with_repair
from devwarden.supervisor.system.state_files import StateFile

# The devices that have been unchanged for longest go first.
MAX_DEVICES = 4096
# Writes are this many seconds apart, so that a flapping link does not keep the disk busy.
WRITE_GAP = 2.0
_REPAIR_IS_OVER = "repair_succeeded", "repair_cancelled", "released"


def _is_out(past: Past) -> bool:
    return bool(past.failed and past.changes and not past.drained)


class History:
    """The history goes by device key, so it follows the hardware through renames and moves."""

    def __init__(self, file: StateFile[dict[str, Past]], inventory: Inventory) -> None:
        self._file = file
        self._inventory = inventory
        self._loop = asyncio.get_running_loop()
        # It is False while the state folder hangs and this boot has made no copy of the file.
        self.known = file.is_known
        # The one that has been unchanged for longest comes first.
        self._by_key: dict[str, Past] = {}
        # These have failed, and have been neither repaired nor drained.
        self.failed: dict[str, Past] = {}
        # It rises whenever what `told` returns has changed.
        self.version = 0
        # These devices should be there, and are not known to be listed and working.
        self._awaited: set[str] = set()
        self._load(file.initial() or {})
        # These have been seen to work. The faults of others are held back until the node has
        # booted.
        self._worked: set[str] = set()
        self._held_back: dict[str, Condition] = {}
        # These have never been in service, and have had a fault since the time given.
        self._unproven: dict[str, tuple[Condition, float]] = {}
        # The next of those to be overdue has had its fault since this time.
        self._next_since = math.inf
        self._started = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._unsaved = False

    @property
    def due(self) -> float:
        """Return the time at which the clock alone will make a device fail."""
        return self._next_since + self._inventory.health.boot_hold if self._unproven else math.inf

    async def read_late(self) -> None:
        if not self.known:
            self._load(await self._file.reading or {})
            self.known = True

    def told(self) -> dict[str, EventFlags]:
        return {key: past.told for key, past in self._by_key.items()}

    def restore(self, told: Mapping[str, EventFlags]) -> None:
        """Go by the log of events where the two differ, since that is written first."""
        restored = {}
        for key in {**self._by_key, **told}:
            said = told.get(key, EventFlags())
            flags = {"failed": said.failed, "drained": said.drained, "unplugged": said.unplugged}
            past = self._by_key.get(key) or Past(key)
            restored[key] = past if past.is_newer_than_log else replace(past, **flags)
        self._load(restored)

    def review(self, tell: Callable[[DeviceEvent], None], *, holding: bool) -> bool:
        """Take in what has changed in the inventory. True if the failed devices have changed.

        While `holding`, the node is still coming up: a device that has yet to work has not failed.
        """
        failed, now = dict(self.failed), self._loop.time()
        missing = self._inventory.conditions.missing
        conditions = list(self._inventory.conditions.take())
        for condition in conditions:
            self._held_back.pop(condition.key, None)
            if not condition.fault:
                self._worked.add(condition.key)
            if holding and condition.key not in self._worked and not condition.drain:
                self._held_back[condition.key] = condition
            else:
                self._take(condition, now, tell)
        if not holding:
            held_back, self._held_back = self._held_back, {}
            for _, condition in sorted(held_back.items()):
                if self._inventory.conditions.has(condition.key):
                    self._take(condition, self._started, tell)
            self._look_for_missing(tell)
            if self._unproven and (conditions or held_back or now >= self.due):
                self._judge_unproven(now, tell)
        while len(self._by_key) > MAX_DEVICES:
            del self._by_key[oldest := next(iter(self._by_key))]
            self.failed.pop(oldest, None)
        if not self._timer:
            self._save_and_rest()
        elif self.failed.keys() - failed.keys():
            self.save()  # After a kill, the next daemon would list the device as Healthy.
        return failed != self.failed or missing != self._inventory.conditions.missing

    def lead_up_to(self, key: str, recent: Sequence[Change]) -> tuple[Change, ...]:
        """Return what is stored of earlier times, and then `recent`, which is in memory."""
        past = self._by_key.get(key)
        earlier = (
            [change for change in past.changes if change.time < recent[0].time] if past else []
        )
        repeats = bool(earlier) and earlier[-1].reason == recent[0].reason[:MAX_REASON]
        return (*earlier, *recent[1 if repeats else 0 :])

    def note_repair(self, event: RepairEvent) -> DeviceEvent:
        """Keep an event of a repair, and return it as the hooks and the cluster are told it."""
        key = (*event.keys, event.pci_address)[0]
        last = self._by_key.get(key) or Past(event.name)
        if (past := with_repair(last, event)) != last:
            self._by_key[key], self._unsaved = past, True
        pasts = (self._by_key[each] for each in event.keys if each in self._by_key)
        resources = tuple(sorted({name for each in pasts for name in each.resources}))
        holders = self._inventory.holders(event.keys)
        if event.pods:  # An evicted pod may have ended already.
            gone = sorted(set(event.pods) - {each.pod for each in holders})
            holders = tuple(each for each in holders if each.pod in event.pods)
            holders += tuple(Holder(pod, "", "", "") for pod in gone)
        about = event.name, key, resources, event.message, holders, event.id
        remedy = None if event.event in _REPAIR_IS_OVER else event.remedy
        return DeviceEvent(event.event, event.time, *about, remedy or "", event.seconds)

    def repairs(self) -> list[RepairEvent]:
        """Return the events of all cards' repairs, the oldest first."""
        events = (event for past in self._by_key.values() for event in past.repairs)
        return sorted(events, key=lambda event: event.time)

    def drains(self) -> list[Drain]:
        """Return a drain for each device that was last seen drained."""
        return [
            Drain(key, past.name, change.reason.partition(": ")[2], change.time)
            for key, past in self._by_key.items()
            if past.drained
            for change in past.changes[-1:]
        ]

    def working(self) -> set[str]:
        """Return the keys of the devices that were last seen without a fault."""
        return {key for key, past in self._by_key.items() if past.failed is False}

    def all(self) -> Iterator[DeviceHistory]:
        return (DeviceHistory(p.name, key, p.changes, p.repairs) for key, p in self._by_key.items())

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._file.save_soon(dict(self._by_key))

    def _load(self, stored: Mapping[str, Past]) -> None:
        self._by_key = dict(stored)
        self.failed = {key: past for key, past in stored.items() if _is_out(past)}
        self._awaited = {key for key, past in stored.items() if past.kind}

    def _look_for_missing(self, tell: Callable[[DeviceEvent], None]) -> None:
        """A device that has vanished, even while no daemon ran, has failed until it is drained."""
        known, sources = self._inventory.conditions, self._inventory.sources
        self._awaited, known.unlisted = self._awaited | known.unlisted, set()
        missing = {}
        for key in sorted(self._awaited):
            past = self._by_key.get(key) or Past(key)
            if known.has(key):
                is_settled = key in self._worked and not (past.failed or past.drained)
            else:
                # It is no longer served, or it is a part that has not been made again.
                is_settled = sources.names(past.kind, key) or sources.has_card(past.kind, past.card)
                if is_settled and past.kind:
                    self._by_key[key], self._unsaved = replace(past, kind=""), True
            if is_settled or not past.kind:
                self._awaited.discard(key)
            elif past.in_service and not known.has(key) and sources.looks_for(past.kind):
                if sources.lacks(past.kind, Share(key)):
                    last = Condition(key, past.resource_ids, past.name, GONE)
                    last = last._replace(kind=past.kind, address=past.address, card=past.card)
                    self._advance(known.of_absent(last), tell)
                if self._by_key[key].failed or self._by_key[key].drained:
                    missing[key] = Skipped(past.name, key, GONE, pci_address=past.address)
        known.missing = missing

    def _has_other_key(self, address: str) -> bool:
        pasts = (past for key, past in self._by_key.items() if key != address)
        return any(past.address == address and past.kind and past.in_service for past in pasts)

    def _known_as(self, now: Condition) -> list[str]:
        """Return the other keys under which the device's card, or its slot, has a past."""
        others = {now.address, now.card} & self._by_key.keys()
        # Only a key that is no PCI address can change while the slot stays the same.
        for key in self._awaited if now.address not in ("", now.key) else ():
            past = self._by_key.get(key)
            if past and past.address == now.address and (past.card or key) != (now.card or now.key):
                others.add(key)
        # A card's parts have failed, and it has come back whole or divided in another way.
        if now.address and not (now.card and now.key == now.address):
            card = now.address, now.card or now.key
            others.update(key for key, p in self.failed.items() if (p.address, p.card) == card)
        return sorted(key for key in others if not self._inventory.conditions.has(key))

    def _take(self, now: Condition, since: float, tell: Callable[[DeviceEvent], None]) -> None:
        if now.key == now.address and not now.resources and self._has_other_key(now.address):
            return  # Its driver cannot identify it just now. It is told of as missing.
        # The card has failed under its PCI address or before it was divided, or it is replaced.
        for key in [] if now.fault else self._known_as(now):
            past = self._by_key[key]
            if past.failed or past.drained or past.kind:
                drain = now.drain if past.drained else ""
                self._advance(Condition(key, past.resource_ids, past.name, "", drain), tell)
        last, began = self._unproven.pop(now.key, (now, since))
        in_service = now.key in self._by_key and self._by_key[now.key].in_service
        if now.fault and not (in_service or now.drain or now.meant):
            self._unproven[now.key] = now, began if last.unplugged == now.unplugged else since
        else:
            self._advance(now, tell)

    def _judge_unproven(self, now: float, tell: Callable[[DeviceEvent], None]) -> None:
        """A sign of a fault counts after `boot_hold`. A missing cable counts if it is needed."""
        known, self._next_since = self._inventory.conditions, math.inf
        self._unproven = {k: each for k, each in self._unproven.items() if known.has(k)}
        conditions = (condition for condition, _ in self._unproven.values())
        unplugged = Counter(name for c in conditions if c.unplugged for name in c.resources)
        short = {name for name, count in unplugged.items() if known.is_short(name, count)}
        for key, (condition, since) in sorted(self._unproven.items()):
            counts = not condition.unplugged or not short.isdisjoint(condition.resources)
            due = since + self._inventory.health.boot_hold
            overdue = counts and (now >= due or (condition.unplugged and key in self.failed))
            self._advance(condition, tell, overdue=overdue)
            if self._by_key[key].in_service:
                del self._unproven[key]
            elif counts and not overdue:
                self._next_since = min(self._next_since, since)

    def _advance(
        self, now: Condition, tell: Callable[[DeviceEvent], None], *, overdue: bool = False
    ) -> None:
        key, last = now.key, self._by_key.get(now.key) or Past(now.name)
        past, events = advance(last, now, overdue=overdue)
        if past != last:
            self._by_key.pop(key, None)
            self._by_key[key], self._unsaved = past, True
            self.version += past.told != last.told
            self.failed.pop(key, None)
            self.failed |= {key: past} if _is_out(past) else {}
        if now.kind and (now.fault or now.drain):
            self._awaited.add(key)
        for kind in events:
            about = now.name, key, past.resources, now.drain or now.fault
            holders = self._inventory.holders([key])
            tell(DeviceEvent(kind, time.time(), *about, holders, os.urandom(16).hex(), now.remedy))

    def _save_and_rest(self) -> None:
        self._timer = (
            self._loop.call_later(WRITE_GAP, self._save_and_rest) if self._unsaved else None
        )
        self.save()
