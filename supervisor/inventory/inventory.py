"""Turns the workers' snapshots, the drains and the ledger into one view of each resource."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from devwarden.proto.devices import Device, Grant, Offer, Resource, Skipped, natural
from devwarden.proto.settings import Health
from devwarden.proto.status import Change, Drain
from devwarden.supervisor.inventory.allocations import Ledger
from devwarden.supervisor.inventory.health import Verdict, judge
from devwarden.supervisor.inventory.snapshot import Entry, View
from devwarden.supervisor.system.log import log

HISTORY = 20
GONE = "gone from the node: removed, or its driver is unloaded"


@dataclass(frozen=True)
class Source:
    """What one unit has to say."""

    unit: str
    family: str
    offers: tuple[Offer, ...]
    skipped: tuple[Skipped, ...] = ()
    # Overrides the health of all its devices.
    fault: str = ""


@dataclass
class Record:
    """One device in one resource, over time."""

    device: Device
    unit: str
    fault: str = ""
    gone_at: float | None = None
    verdict: Verdict = field(default_factory=Verdict)
    drain: Drain | None = None
    entry: Entry | None = None
    since: float = 0.0
    transitions: int = 0
    history: deque[Change] = field(default_factory=lambda: deque(maxlen=HISTORY))


@dataclass
class Shelf:
    """One resource, over time."""

    resource: Resource
    family: str
    records: dict[str, Record] = field(default_factory=dict)
    view: View | None = None
    # Why it is not served, or not served whole.
    refusal: str = ""
    # Its family's workers have had their say, so its list is true and may be sent.
    complete: bool = False


class Inventory:
    def __init__(self, ledger: Ledger, delivered: Callable[[str], bool]) -> None:
        self.shelves: dict[str, Shelf] = {}
        self.problems: list[str] = []
        # Something waits for a pod to let go of a device.
        self.contended = False
        self._ledger = ledger
        self._delivered = delivered

    def forget_missing(self, family: str) -> None:
        for shelf in self.shelves.values():
            if shelf.family == family:
                shelf.records = {k: r for k, r in shelf.records.items() if r.gone_at is None}

    def refresh(
        self,
        sources: Sequence[Source],
        unsettled: set[str],
        drains: Mapping[str, Drain],
        health: Health,
        now: float,
    ) -> float:
        """Bring every view up to date. Return when the clock alone will change one."""
        self.problems, self.contended = [], False
        self._take_stock(sources, health, now)
        wanted: dict[str, list[str]] = {}
        for name, shelf in self.shelves.items():
            for record in shelf.records.values():
                for claim in record.device.claims if record.gone_at is None else ():
                    wanted.setdefault(claim, []).append(name)
        due = self._ledger.arbitrate(wanted, self._delivered, now)
        for shelf in self.shelves.values():
            for record in shelf.records.values():
                record.verdict = judge(record.verdict, record.fault, now, health.recover_after)
                due = min(due, record.verdict.recovers_at or math.inf)
                if record.gone_at is not None:
                    due = min(due, record.gone_at + health.forget_after)
                name = shelf.resource.name
                self._note(shelf, record, self._entry(name, record, drains))
                for wrong in (
                    () if record.fault else self._ledger.outdated_grants(name, record.device)
                ):
                    self.problems.append(f"{name}: {wrong}")
            self._publish(shelf, shelf.family not in unsettled)
        return due

    def _take_stock(self, sources: Sequence[Source], health: Health, now: float) -> None:
        offered: dict[str, set[str]] = {}
        families = {source.family for source in sources}
        self.shelves = {name: s for name, s in self.shelves.items() if s.family in families}
        for source in sources:
            for offer in source.offers:
                self._stock(source, offer, offered)
        explained = {skipped.key for source in sources for skipped in source.skipped}
        explained.update(*offered.values())
        for name, shelf in list(self.shelves.items()):
            keys = offered.get(name, set())
            ids = {shelf.records[key].device.id for key in keys}
            for key in shelf.records.keys() - keys:
                record = shelf.records[key]
                if record.gone_at is None:
                    record.gone_at, record.fault = now, GONE
                lingers = shelf.resource.hotplug and now < record.gone_at + health.forget_after
                if not lingers or key in explained or record.device.id in ids:
                    del shelf.records[key]
                    if shelf.complete and name in offered:
                        log.info("%s: %s is no longer listed", name, record.device.name)
            if name not in offered and not shelf.records:
                del self.shelves[name]

    def _stock(self, source: Source, offer: Offer, offered: dict[str, set[str]]) -> None:
        name = offer.resource.name
        shelf = self.shelves.get(name) or Shelf(offer.resource, source.family)
        self.shelves[name] = shelf
        if shelf.family != source.family:
            both = f"{shelf.family} and {source.family}"
            self.problems.append(f"{name}: both {both} devices have this name; rename one")
            return
        # A scanner's word counts only until a worker with devices has spoken.
        if name not in offered or offer.devices:
            shelf.resource = offer.resource
        keys = offered.setdefault(name, set())
        for device in offer.devices:
            keys.add(device.key)
            if device.key not in shelf.records:
                shelf.records[device.key] = Record(device, source.unit)
            record = shelf.records[device.key]
            record.device, record.unit, record.gone_at = device, source.unit, None
            record.fault = source.fault or device.fault

    def _entry(self, resource: str, record: Record, drains: Mapping[str, Drain]) -> Entry:
        device = record.device
        served_id = self._ledger.served_id(resource, device)
        if served_id != device.id:
            device, self.contended = replace(device, id=served_id), True
        record.drain = next((drains[k] for k in (device.key, *device.claims) if k in drains), None)
        if record.gone_at is not None:
            # Its nodes may be another card's by now.
            return Entry(replace(device, grant=Grant()), GONE, withheld=True)
        if record.drain:
            why = f"drained: {record.drain.reason}" if record.drain.reason else "drained"
            return Entry(device, why, withheld=True)
        if obstacle := self._ledger.obstacle(resource, device):
            self.contended = True
            return Entry(device, obstacle, withheld=True)
        return Entry(device, record.verdict.reason)

    def _note(self, shelf: Shelf, record: Record, entry: Entry) -> None:
        """Keep the history, and log one line for each change."""
        last, record.entry = record.entry, entry
        name, device = shelf.resource.name, entry.device
        if last and last.device.name != device.name:
            log.info("%s: %s was renamed to %s", name, last.device.name, device.name)
        for warning in device.warnings:
            if not last or warning not in last.device.warnings:
                log.warning("%s: %s: %s", name, device.name, warning)
        cause = entry.reason if entry.withheld else record.verdict.fault
        if record.history and record.history[-1].reason == cause:
            return
        record.history.append(Change(time.time(), not cause, cause))
        if not last or bool(last.reason) != bool(cause):
            record.since = time.time()
            record.transitions += last is not None
        if shelf.complete:
            _log_health(name, entry)

    def _publish(self, shelf: Shelf, settled: bool) -> None:
        name = shelf.resource.name
        entries: dict[str, Entry] = {}
        for record in shelf.records.values():
            assert record.entry
            device = record.entry.device
            rival = entries.setdefault(device.id, record.entry).device
            if rival is not device:
                self.problems.append(
                    f"{name}: {rival.key} and {device.key} share the ID {device.id}"
                )
                if (name, device.key) in self._ledger.holds:
                    entries[device.id] = record.entry
        ordered = sorted(entries.values(), key=lambda entry: natural(entry.device.id))
        view = View(shelf.resource, tuple(ordered))
        if view == shelf.view:
            view = shelf.view  # It may have its list encoded already.
        shelf.refusal = view.oversize
        if shelf.refusal:
            if shelf.complete and shelf.view and shelf.view.total and not shelf.view.oversize:
                view = view.shaped_like(shelf.view)
                shelf.refusal += "; the earlier IDs are still served"
            self.problems += [f"{name}: {shelf.refusal}"] if settled or shelf.complete else []
        shelf.view = view
        if settled and not shelf.complete:
            shelf.complete = True
            for entry in view.entries:
                if entry.reason:
                    _log_health(name, entry)


def _log_health(resource: str, entry: Entry) -> None:
    if entry.reason:
        log.warning("%s: %s is Unhealthy: %s", resource, entry.device.name, entry.reason)
    else:
        log.info("%s: %s is Healthy", resource, entry.device.name)
