"""Keeps NVML open on one card, and knows its condition: its readings, its XIDs and its history."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from devwarden.proto.facts import GpuCard
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import procfs, rules, vitals, xids
from devwarden.workers.gpu.nvidia.calls import NvmlError
from devwarden.workers.gpu.nvidia.mig import Instance
from devwarden.workers.gpu.nvidia.nvml import CardReading, Identity, NvmlSession
from devwarden.workers.gpu.nvidia.vitals import Vitals
from devwarden.workers.host import pci, sysfs
from devwarden.workers.runtime import health
from devwarden.workers.runtime.base import Worker
from devwarden.workers.runtime.health import HealthFinding

# Opening may take this many deadlines. Without persistence mode, eight cards take half a minute.
OPEN_LIMIT = 18
# Slow values are read every SLOW_EVERY polls, and a failing card waits at most _LONGEST_PAUSE.
SLOW_EVERY, _LONGEST_PAUSE = 10, 30


class Memo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    card: Identity | None = None
    xid_records: tuple[xids.XidRecord, ...] = field(name="strikes", default=())
    # The XIDs happened under this binding of the driver: see `pci.binding`.
    binding: int = 0
    # The card took its index at this time, on the monotonic clock.
    indexed_at: float = 0.0
    # This is None if the card is not in MIG mode.
    instances: tuple[Instance, ...] | None = None
    # This lists each NVLink that has been up, and what was at its far end.
    links: tuple[tuple[int, str], ...] = ()
    # An XID has shown this many ECC errors to be contained.
    contained: int = 0
    short_of_links: bool = False
    # The driver does not show this while the card has MIG instances.
    remap_failed: bool = False


class CardMonitor:
    """Watches one card. While NVML is closed on it, the last known state stands."""

    def __init__(self, worker: Worker[Any], locator: str | int, table: Nvidia, memo: Memo) -> None:
        self.table = table
        self.card, self.indexed_at, self.instances = memo.card, memo.indexed_at, memo.instances
        self.history = rules.CardHistory(dict(memo.links), memo.short_of_links)
        self.reading, self.vitals = CardReading(), Vitals()
        self.error: NvmlError | None = None
        self.gauges: dict[str, float] = {}
        self.xid_counts = Counter[int]()
        # An XID has come that the supervisor has yet to hear of.
        self.new_xid = False
        self._worker, self._locator = worker, locator
        self._xids, self._binding, self._contained = memo.xid_records, memo.binding, memo.contained
        self._remap_failed = memo.remap_failed
        # These are the PCI addresses of all the node's cards, served or not.
        self.addresses: Collection[str] = ()
        self._session: NvmlSession | None = None
        self._quick: list[HealthFinding] = []
        self._slow: list[HealthFinding] = []
        # This session has seen a contained ECC error's XID, so it will also see an uncontained one.
        self._gets_ecc_xids = False
        self._explained_at = -math.inf
        self._pause, self._retry_at, self._slow_at = 1, 0.0, 0.0

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def listening(self) -> bool:
        return bool(self._session and self._session.listening)

    def memo(self) -> Memo:
        known = self.card, self._xids, self._binding, self.indexed_at, self.instances
        links, short = tuple(self.history.links.items()), self.history.readings_with_links_down > 0
        return Memo(*known, links, self._contained, short, self._remap_failed)

    def sysfs_folder(self, card: Identity) -> str:
        return self._worker.tree.path(f"/sys/bus/pci/devices/{card.address}")

    def follow_driver(self) -> None:
        """Correct what is known of the card: while NVML is closed, the driver can be reloaded."""
        if self._session or not (card := self.card):
            return
        rebound = self._is_rebound(card)
        # A card keeps its minor while it stays bound, and procfs may wait for the driver's lock.
        if self._binding and not rebound:
            return
        shown = procfs.identity(self._worker.tree, card.address)
        if shown.uuid not in ("", card.uuid):
            self.card, self.instances, self._remap_failed = None, None, False
            self._xids, self.history, self._contained = (), rules.CardHistory({}), 0
        elif rebound or shown.minor is not None:
            self.card = replace(card, minor=shown.minor)

    def is_outdated(self, card: Identity) -> bool:
        """Return whether the card was rebound or repartitioned since NVML last described it."""
        rebound = self.card is not None and self._is_rebound(card)
        return rebound or procfs.contradicts(self._worker.tree, card, self.instances)

    def _is_rebound(self, card: Identity) -> bool:
        return pci.binding(self.sysfs_folder(card)) != self._binding

    def configure(self, table: Nvidia) -> None:
        # Another strategy may need the memory's size, and other checks may need the events.
        old, self.table, self._retry_at, self._slow_at = self.table, table, 0.0, 0.0
        if (old.strategy, old.disable_healthchecks) != (table.strategy, table.disable_healthchecks):
            self.close()

    def fault(self, instance: Instance | None = None) -> str:
        """Return the fault of the card, or of one of its instances, or ""."""
        if self.table.disables("all"):
            return ""
        # An XID of one instance leaves the others alone.
        others = self._other_instances(instance) if instance else ()
        records = tuple(entry for entry in self._xids if entry.instance not in others)
        of_xids = xids.fault(records, self.table, time.monotonic())
        return "; ".join(filter(None, (self.probe_fault(), of_xids)))

    def probe_fault(self) -> str:
        failed = health.failures((*self._quick, *self._slow))
        return self.reading.fault or "; ".join(failed)

    def warnings(self) -> tuple[str, ...]:
        warned = health.warnings((*self._quick, *self._slow))
        return () if self.table.disables("all") else (*self.reading.warnings, *warned)

    def look(self, others: Sequence[GpuCard], drained: Collection[str]) -> None:
        """Probe the card. `others` are the other cards, and `drained` ones may be in a reset."""
        now = time.monotonic()
        if self._session or now >= self._retry_at:
            try:
                self._examine(self._session or self.open(), others, drained)
                self.error, self._pause = None, 1
            except NvmlError as error:
                self._fail(error)
        if self.error:
            self.reading = CardReading(str(self.error), self.error.needs_reset)
        self._xids = xids.prune(self._xids, self.reading, self.table, now)

    def look_afresh(self, others: Sequence[GpuCard], drained: Collection[str]) -> None:
        self._retry_at = 0.0
        for _ in range(2):  # It takes two looks to find links down.
            self._slow_at = 0.0
            self.look(others, drained)

    def clear(self, uuid: str, others: Sequence[GpuCard], drained: Collection[str]) -> str:
        """Forget XIDs and lost links if it probes clean, or else return its fault.

        With the UUID of an instance, the other instances keep their own XIDs.
        """
        history, self.history = self.history, rules.CardHistory({})
        self.look_afresh(others, drained)
        if fault := self.probe_fault():
            self.history = history
        else:
            own = next((each for each in self.instances or () if each.uuid == uuid), None)
            kept = self._other_instances(own) if own else ()
            self._xids = tuple(entry for entry in self._xids if entry.instance in kept)
        return fault

    def _other_instances(self, instance: Instance) -> set[int]:
        return {each.gpu_instance for each in self.instances or ()} - {instance.gpu_instance}

    def as_fact(self) -> GpuCard | None:
        if not (card := self.card):
            return None
        judged = self.is_open and self.instances is None
        links = tuple(self.vitals.links.values()) if judged else None
        profiles = (
            None if self.instances is None else tuple(each.profile for each in self.instances)
        )
        identity = card.uuid, card.address, card.model, card.minor, card.index
        return GpuCard(str(self._locator), *identity, self.indexed_at, links, profiles)

    def open(self) -> NvmlSession:
        with self._worker.taking_up_to(OPEN_LIMIT * self._worker.host.deadline):
            self._session = session = NvmlSession(self._locator)
        try:
            card = session.identify(with_memory=self.table.strategy != "whole")
            binding, old = pci.binding(self.sysfs_folder(card)), self.card
            same = old is not None and old.uuid == card.uuid
            if not same or binding != self._binding:
                self._xids, self.history = (), rules.CardHistory({})
            self._remap_failed &= same
            # NVML renumbers when a card drops out, but pods keep the index that they were given.
            self.card = replace(card, index=old.index) if old and same else card
            self._binding, self._slow_at = binding, 0.0
            self.indexed_at = self.indexed_at if same else time.monotonic()
            if not self.table.disables("all", "xids"):
                session.listen()
        except NvmlError:
            self.close()
            raise
        return session

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            # The XID that explains a failure often arrives with it.
            with suppress(NvmlError):
                self._take_events(session, 0)
            session.close()
        self._gets_ecc_xids = False

    def holds_open(self, other: GpuCard) -> bool:
        """Return whether we have another card open. Some drivers attach all cards at once."""
        node = self._worker.tree.path(f"/dev/nvidia{other.minor}")
        links = (f"/proc/self/fd/{fd}" for fd in sysfs.names("/proc/self/fd"))
        return any(os.path.realpath(link) == node for link in links)

    def wait(self, seconds: float) -> bool:
        try:
            return bool(self._session and self._take_events(self._session, seconds))
        except NvmlError as error:
            self._fail(error)
            return True

    def _take_events(self, session: NvmlSession, seconds: float) -> bool:
        """Record the events that are waiting, or the first to come."""
        news = False
        for _ in range(256):  # A storm must not starve the heartbeat.
            if not session.listening or not (event := session.next_event(seconds)):
                break
            seconds, now, before = 0, time.monotonic(), self.fault()
            if event.xid is None:
                self._slow_at, news = 0.0, True
                continue
            self.xid_counts[event.xid] += 1
            if event.xid in self.table.fatal_xids:
                self._gets_ecc_xids = False
            elif event.xid == xids.CONTAINED and self._explains_the_count(now):
                self._gets_ecc_xids = True
            if xids.counts(event.xid, self.table):
                # Outside MIG mode, or for an unknown instance, the XID counts for the whole card.
                known = any(event.instance == each.gpu_instance for each in self.instances or ())
                instance, old = event.instance if known else None, len(self._xids)
                self._xids = xids.record(self._xids, event.xid, instance, self.table, now)
                self.new_xid |= len(self._xids) > old or self.fault() != before
        return news or self.new_xid

    def _explains_the_count(self, now: float) -> bool:
        """Return whether an XID that comes now accounts for every unexplained ECC error."""
        just_risen = now < self._explained_at + 3 * max(self._worker.host.interval, 1)
        return just_risen and not any(s.xid in self.table.fatal_xids for s in self._xids)

    def _examine(
        self, session: NvmlSession, others: Sequence[GpuCard], drained: Collection[str]
    ) -> None:
        now, host, checks = time.monotonic(), self._worker.host, self.table.rules
        in_mig_mode, slow = session.in_mig_mode(), now >= self._slow_at
        if in_mig_mode != (self.instances is not None):
            self.history, slow = rules.CardHistory({}), True  # MIG mode turns the links off.
        if slow:
            self._slow_at = now + (SLOW_EVERY - 0.5) * host.interval
            self._take_layout(session.instances() if in_mig_mode else None)
            self.gauges = vitals.gauges(session.card) if host.sampling else {}
        if self.table.disables("all"):
            self.reading = CardReading()
            self.vitals = vitals.read(session.card) if slow else self.vitals
            return
        self.reading = session.examine(self._contained)
        if self.card and not self.card.memory:
            # The size is read this late so that a whole card is listed even if that call hangs.
            self.card = replace(self.card, memory=self.reading.memory)
        if (errors := self.reading.ecc_errors) != self._contained:
            self._take_events(session, 0)  # The count rises just before its XID comes.
            if self._gets_ecc_xids or errors < self._contained:
                self._contained = errors if self._gets_ecc_xids else 0
                self.reading = session.examine(math.inf if self._gets_ecc_xids else 0)
        if self.reading.ecc_errors <= self._contained or self._gets_ecc_xids:
            self._explained_at = now
        self._quick = [*rules.of_recovery_action(self.reading.recovery_action, checks)]
        self._quick += () if in_mig_mode else rules.of_fabric(vitals.fabric(session.card), checks)
        if slow:
            self.vitals = vitals.read(session.card)
            if self.vitals.remap_failed is not None:
                self._remap_failed = self.vitals.remap_failed
            own = self.as_fact()
            of_peers = (
                rules.links_of_peers(own, others, self.addresses) if own and not in_mig_mode else 0
            )
            away = {card.address for card in others if card.uuid in drained or card.in_mig_mode}
            links = {} if in_mig_mode else self.vitals.links
            judged = replace(self.vitals, links=links, remap_failed=self._remap_failed)
            self._slow = [*self.history.judge(now, judged, of_peers, away, checks)]

    def _take_layout(self, instances: tuple[Instance, ...] | None) -> None:
        """Adopt a MIG layout, and drop the XIDs of the instances that are gone."""
        kept = {
            None,
            *(each.gpu_instance for each in instances or () if each in (self.instances or ())),
        }
        self._xids = tuple(entry for entry in self._xids if entry.instance in kept)
        self.instances = instances

    def _fail(self, error: NvmlError) -> None:
        """Close NVML and back off: a handle does not outlive a reset, and would block one."""
        self.close()
        self.error, self._quick, self._slow = error, [], []
        self._retry_at = time.monotonic() + self._pause * self._worker.host.interval
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
