"""Keeps NVML open on one card, and knows its condition: its readings, its XIDs and its history."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace
from pynvml import NVMLError

from devwarden.proto.devices import ResetScope
from devwarden.proto.facts import GpuCard
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import catalogue, features, links, mig, procfs, rules, vitals
from devwarden.workers.gpu.nvidia.calls import Failure
from devwarden.workers.gpu.nvidia.incidents import Incidents
from devwarden.workers.gpu.nvidia.kernel import KernelWatch
from devwarden.workers.gpu.nvidia.links import LinkHistory, Wiring
from devwarden.workers.gpu.nvidia.memo import Memo
from devwarden.workers.gpu.nvidia.mig import Instance
from devwarden.workers.gpu.nvidia.nvml import CardReading, Identity, NvmlSession
from devwarden.workers.gpu.nvidia.offers import CardSpec
from devwarden.workers.gpu.nvidia.vitals import Fabric, Vitals
from devwarden.workers.host import pci, sysfs
from devwarden.workers.runtime import health
from devwarden.workers.runtime.base import Worker
from devwarden.workers.runtime.health import NO_FAULT, HealthFinding

# Opening may take this many deadlines. Without persistence mode, eight cards take half a minute.
OPEN_LIMIT = 18
# Slow values are read every SLOW_EVERY polls, and a failing card waits at most _LONGEST_PAUSE.
SLOW_EVERY, _LONGEST_PAUSE = 10, 30


class CardMonitor:
    """Watches one card. While NVML is closed on it, the last known state stands."""

    def __init__(self, worker: Worker[CardSpec], memo: Memo) -> None:
        self.table = worker.spec.nvidia.table
        self.card, self.indexed_at, self.instances = memo.card, memo.indexed_at, memo.instances
        # NVML would not describe the MIG instances with these numbers, for these reasons.
        self.refused: dict[int, str] = {}
        self.features, self.incidents = memo.features, Incidents(self.table, memo)
        nvlinks = LinkHistory(dict(memo.links), memo.short_of_links, memo.links_of_peers)
        self.history = rules.CardHistory(nvlinks)
        self.reading, self.vitals = CardReading(), Vitals()
        self.error: Failure | None = None
        self.gauges: dict[str, float] = {}
        # An XID has come that the supervisor has yet to hear of.
        self.new_xid = False
        self._worker, self._locator = worker, worker.spec.locator
        self._binding, self._contained = memo.binding, memo.contained
        self._latest_binding = memo.latest_binding or memo.binding
        self._remap_failed = memo.remap_failed
        self._session: NvmlSession | None = None
        self._quick: list[HealthFinding] = []
        self._slow: list[HealthFinding] = []
        self._kernel = KernelWatch(worker, memo)
        self._function, self.has_looked = "", False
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

    def others(self) -> list[GpuCard]:
        """Return what the workers of the other cards have published."""
        own = str(self._locator)
        return [f for f in self._worker.facts if isinstance(f, GpuCard) and f.subject != own]

    def memo(self) -> Memo:
        return Memo(
            card=self.card,
            xid_records=self.incidents.xids,
            binding=self._binding,
            indexed_at=self.indexed_at,
            instances=self.instances,
            links=tuple(self.history.nvlinks.links.items()),
            contained=self._contained,
            short_of_links=self.history.nvlinks.short,
            links_of_peers=self.history.nvlinks.of_peers,
            remap_failed=self._remap_failed,
            features=self.features,
            losses=self.incidents.losses,
            sxids=tuple(self.incidents.sxids.items()),
            heard=self._kernel.heard,
            reset_at=self.incidents.reset_at,
            pcie=self._kernel.pcie.memo,
            latest_binding=self._latest_binding,
        )

    def sysfs_folder(self, card: Identity) -> str:
        return self._worker.tree.path(f"{pci.DEVICES}/{card.address}")

    def function(self, card: Identity) -> str:
        """Return the card's resolved folder, whose path has the bridges above it."""
        if not self._function.endswith(f"/{card.address}"):
            self._function = sysfs.follow(self.sysfs_folder(card))
        return self._function or self.sysfs_folder(card)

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
            self.history, self._contained = rules.CardHistory(), 0
            self.incidents.clear()
        elif rebound or shown.minor is not None:
            self.card = replace(card, minor=shown.minor)

    def is_outdated(self, card: Identity) -> bool:
        """Return whether the card was rebound or repartitioned since NVML last described it."""
        rebound = self.card is not None and self._is_rebound(card)
        return rebound or procfs.contradicts(self._worker.tree, card, self.instances)

    def _is_rebound(self, card: Identity) -> bool:
        return pci.binding(self.sysfs_folder(card)) != self._binding

    def _note_binding(self, binding: int) -> None:
        """A new binding deals with all that came before it. Losing the driver mends nothing."""
        if binding and binding != self._latest_binding:
            self._latest_binding = binding
            self.incidents.note_reset()
            self._kernel.note_rebinding()

    def configure(self, table: Nvidia) -> None:
        # Another strategy may need the memory's size, and other checks may need the events.
        old, self.table, self._retry_at, self._slow_at = self.table, table, 0.0, 0.0
        self.incidents.table = table
        if (old.strategy, old.disable_healthchecks) != (table.strategy, table.disable_healthchecks):
            self.close()

    def findings(self, instance: Instance | None = None) -> Iterator[HealthFinding]:
        """Yield the faults and the warnings of the card, or of one of its instances."""
        if self.table.disables("all"):
            return
        yield self.probe_fault()
        yield from (HealthFinding("warn", text) for text in self.reading.warnings)
        yield from (each for each in (*self._quick, *self._slow) if each.action == "warn")
        if instance and instance.number in self.refused:
            yield HealthFinding("fail", self.refused[instance.number])
        spared, is_old = self._other_instances(instance), self.features.before_ampere
        repairs = self._worker.host.repairs
        yield from self.incidents.findings(spared, before_ampere=is_old, repairs=repairs)
        yield from self._kernel.findings

    def fault(self, instance: Instance | None = None) -> HealthFinding:
        return health.summed(self.findings(instance))

    def is_useless(self) -> bool:
        """Return whether the card, or else every one of its instances, is of no use."""
        return all(self.fault(part).useless for part in self.instances or (None,))

    def probe_fault(self) -> HealthFinding:
        """Return the fault that a probe finds. Only its cause is told, but every remedy counts."""
        unprobed = NO_FAULT if self._session else self._kernel.stand_in_fault()
        faults = self.reading.fault, unprobed, health.summed((*self._quick, *self._slow))
        return health.summed(faults)._replace(text=health.first(*faults).text)

    def reset_scope(self, card: Identity) -> ResetScope:
        """From Ampere on, a card is reset alone, whatever its NVLinks lead to."""
        own = self.as_fact() if self.features.before_ampere else None
        far_ends = self.history.nvlinks.links.values()
        peers = links.reset_peers(own, far_ends, self.others()) if own else ()
        return ResetScope(card.address, tuple(sorted(peers)), card.uuid)

    def look_from_outside(self) -> None:
        """See what can be seen of a card that is in use while NVML must stay closed on it."""
        if self.card:
            self._kernel.look_at_bus(self.sysfs_folder(self.card), was_bound=bool(self._binding))

    def hear_kernel(self) -> None:
        """Take in what the kernel has logged and counted. This works while NVML is closed too."""
        card = self.card
        if not (card and card.address):
            return
        if not self._session:
            self._note_binding(pci.binding(self.sysfs_folder(card)))
        before = self.fault()
        # An old line counts only if the driver agrees, so it waits for the first look.
        for line in self._kernel.new_lines(self.function(card), with_old=self.has_looked):
            if line.kind != "sxid":
                self.incidents.hear_line(line, self._known_instance(line.instance), self.reading)
            elif self.history.nvlinks.links:
                # Each card that has links is wired to every NVSwitch of its board.
                self.incidents.hear_sxid(line)
        self.incidents.expire_sxids()
        self.new_xid |= self.has_looked and self.fault() != before

    def look(self) -> None:
        """Probe the card. After a failure, NVML is opened again only once a pause is over."""
        self.has_looked = True
        self._kernel.forget_stand_in_fault()
        if self._session or time.monotonic() >= self._retry_at:
            try:
                self._examine(self._session or self.open())
                self.error, self._pause = None, 1
            except NVMLError as error:
                self._fail(error)
        if self.error:
            self.reading = CardReading(self.error.fault, self.error.needs_reset)
            # A drained card may be in a reset, which is no loss.
            if self.error.lost and not (self.card and self.card.uuid in self._worker.drained()):
                self.incidents.note_loss()
        self.incidents.note_reading(self.reading, answered=not self.error)

    def look_afresh(self) -> None:
        self._retry_at = 0.0
        for _ in range(2):  # It takes two looks to find links down.
            self._slow_at = 0.0
            self.look()

    def clear(self, uuid: str) -> str:
        """Forget its incidents and lost links if it probes clean, or else return its fault.

        With the UUID of an instance, the other instances keep their own XIDs.
        """
        history, self.history = self.history, rules.CardHistory()
        self.look_afresh()
        if fault := self.probe_fault().text:
            self.history = history
        else:
            own = next((each for each in self.instances or () if each.uuid == uuid), None)
            self.hear_kernel()
            self.incidents.clear(self._other_instances(own))
            if self.card:
                self._kernel.clear(self.function(self.card))
        return fault

    def _other_instances(self, instance: Instance | None) -> set[int]:
        """Return the GPU instances whose XIDs leave this one alone. None is the whole card."""
        numbers = {each.gpu_instance for each in self.instances or ()}
        return numbers - {instance.gpu_instance} if instance else set()

    def _known_instance(self, number: int | None) -> int | None:
        """Outside MIG mode, or for an unknown instance, an XID counts for the whole card."""
        return number if any(number == each.gpu_instance for each in self.instances or ()) else None

    def as_fact(self) -> GpuCard | None:
        if not (card := self.card):
            return None
        judged = self.is_open and self.instances is None
        gpus = {*self._worker.spec.addresses, *(other.address for other in self.others())}
        return GpuCard(
            str(self._locator),
            *(card.uuid, card.address, card.model, card.minor, card.index, self.indexed_at),
            links=tuple(self.vitals.links.values()) if judged else None,
            profiles=None if self.instances is None else tuple(i.profile for i in self.instances),
            switched=judged and links.is_switched(self.vitals, gpus),
            sound=not self.probe_fault().text,
        )

    def open(self) -> NvmlSession:
        if not self.card:
            self._kernel.watched_since = time.monotonic()
        with self._worker.taking_up_to(OPEN_LIMIT * self._worker.host.deadline):
            self._session = session = NvmlSession(self._locator)
        try:
            card = session.identify(with_memory=self.table.strategy != "whole")
            binding, old = pci.binding(self.sysfs_folder(card)), self.card
            same = old is not None and old.uuid == card.uuid
            if old and not same:
                self.incidents.clear()
            elif old:
                self._note_binding(binding)
            if not same or binding != self._binding:
                self.history = rules.CardHistory()
            self._remap_failed &= same
            # NVML renumbers when a card drops out, but pods keep the index that they were given.
            self.card = replace(card, index=old.index) if old and same else card
            self._binding, self._latest_binding, self._slow_at = binding, binding, 0.0
            self.indexed_at = self.indexed_at if same else time.monotonic()
            if not self.table.disables("all", "xids"):
                session.listen()
            self.features = replace(features.read(session.card), clique=self.features.clique)
        except NVMLError:
            self.close()
            raise
        return session

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            # The XID that explains a failure often arrives with it.
            with suppress(NVMLError):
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
        except NVMLError as error:
            self._fail(error)
            return True

    def _take_events(self, session: NvmlSession, seconds: float) -> bool:
        """Record the events that are waiting, or the first to come."""
        news = False
        for _ in range(256):  # A storm must not starve the heartbeat.
            if not session.listening or not (event := session.next_event(seconds)):
                break
            seconds = 0
            if event.xid is None:
                self._slow_at, news = 0.0, True
                continue
            if event.xid in self.table.fatal_xids:
                self._gets_ecc_xids = False
            elif event.xid == catalogue.CONTAINED and self._explains_the_count(time.monotonic()):
                self._gets_ecc_xids = True
            instance = self._known_instance(event.instance)
            self.new_xid |= self.incidents.hear_event(event.xid, instance)
        return news or self.new_xid

    def _explains_the_count(self, now: float) -> bool:
        """Return whether an XID that comes now accounts for every unexplained ECC error."""
        just_risen = now < self._explained_at + 3 * max(self._worker.host.interval, 1)
        return just_risen and not self.incidents.has_fatal_xid()

    def _examine(self, session: NvmlSession) -> None:
        now, host, checks = time.monotonic(), self._worker.host, self.table.rules
        in_mig_mode, slow = session.in_mig_mode(), now >= self._slow_at
        if in_mig_mode != (self.instances is not None):
            self.history, slow = rules.CardHistory(), True  # MIG mode turns the links off.
        if slow:
            self._slow_at = now + (SLOW_EVERY - 0.5) * host.interval
            self._read_layout(session, in_mig_mode)
            self.gauges = vitals.gauges(session.card) if host.sampling else {}
        fabric = vitals.fabric(session.card)
        self.features = replace(self.features, clique=fabric.clique)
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
        self._quick += () if in_mig_mode else rules.of_fabric(fabric, checks)
        if slow:
            self.vitals = vitals.read(session.card)
            if self.vitals.remap_failed is not None:
                self._remap_failed = self.vitals.remap_failed
            up = {} if in_mig_mode else self.vitals.links
            judged = replace(self.vitals, links=up, remap_failed=self._remap_failed)
            self._slow = [*self.history.judge(now, judged, self._wiring(fabric), checks)]

    def _wiring(self, fabric: Fabric) -> Wiring:
        if not (own := self.as_fact()) or own.in_mig_mode:
            return Wiring()
        others, drained = self.others(), self._worker.drained()
        away = {card.address for card in others if card.uuid in drained or card.in_mig_mode}
        # Before Hopper a card tells nothing of its fabric, and Fabric Manager trains its links.
        dark = not fabric.state and links.may_await_training(own, self.vitals, others)
        return Wiring(links.of_peers(own, others), away, dark and self._needs_fabric_manager)

    @cached_property
    def _needs_fabric_manager(self) -> bool:
        return procfs.needs_fabric_manager(self._worker.tree)

    def _read_layout(self, session: NvmlSession, in_mig_mode: bool) -> None:
        """Adopt the MIG layout, and drop the XIDs of the instances that are gone."""
        known = self.instances or ()
        layout = mig.layout(session.card, session.memory(), known) if in_mig_mode else (None, {})
        self.instances, self.refused = layout
        self.incidents.keep_instances({i.gpu_instance for i in self.instances or () if i in known})

    def _fail(self, error: NVMLError) -> None:
        """Close NVML and back off: a handle does not outlive a reset, and would block one."""
        self.close()
        self.error, self._quick, self._slow = Failure(error), [], []
        self._retry_at = time.monotonic() + self._pause * self._worker.host.interval
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
