"""The worker of one NVIDIA GPU: it offers the card or its instances, and closes it for a reset."""

import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace
from pynvml import NVMLError

from devwarden.proto.devices import Device, Offer, Skipped
from devwarden.proto.facts import Drained, GpuNodes, GpuPeering
from devwarden.proto.messages import Answer, Ask, Host, Report, Reprobe
from devwarden.proto.problems import Problem
from devwarden.proto.status import Sample
from devwarden.workers.gpu.nvidia import mig, offers, peers, procfs, recording, selection
from devwarden.workers.gpu.nvidia.memo import Memo
from devwarden.workers.gpu.nvidia.mig import Instance
from devwarden.workers.gpu.nvidia.monitor import CardMonitor
from devwarden.workers.gpu.nvidia.nvml import Identity
from devwarden.workers.gpu.nvidia.offers import CardSpec
from devwarden.workers.gpu.nvidia.samples import samples
from devwarden.workers.gpu.nvidia.selection import Slicing
from devwarden.workers.host import sysfs
from devwarden.workers.runtime import health
from devwarden.workers.runtime.base import Worker, recall
from devwarden.workers.runtime.health import NO_FAULT, HealthFinding

_MIG = "in MIG mode; set [nvidia] mig_strategy to serve its instances"
_OUTDATED = "its driver or its MIG layout has changed, and it has yet to be probed"
_UNWATCHED = (
    f"not watched for up to {peers.RESET_WINDOW / 60:g} minutes, except through the kernel log "
    "and the PCI bus, so that a drained card can be reset: this driver attaches all cards at once"
)


class NvidiaCardWorker(Worker[CardSpec]):
    def __init__(self, host: Host, spec: CardSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        recording.start()
        self._monitor = CardMonitor(self, recall(memo, Memo) or Memo())
        self._minors: dict[str, str] = {}
        # The worker has closed its own card, so that a drained one can be reset.
        self._closed_for_reset = False
        self._has_probed = False

    def reconfigure(self, spec: CardSpec) -> None:
        super().reconfigure(spec)
        self._monitor.configure(spec.nvidia.table)

    def phase(self) -> float:
        """Stagger the cards, since their polls are costly and queue for the driver's lock."""
        locator, addresses = self.spec.locator, self.spec.addresses
        number = locator if isinstance(locator, int) else addresses.index(locator)
        return (number % 16 + 1) / 17

    def preview(self) -> tuple[Offer, ...]:
        self._monitor.follow_driver()
        card = self._identity()
        if self._left_out():
            return ()
        if not card or offers.objection(self.spec.nvidia, card):
            # Only NVML knows enough. If it hangs this early, there was nothing to list anyway.
            with suppress(NVMLError):
                self._monitor.open()
            card = self._monitor.card
        if not card or self._left_out():
            return ()
        found = self._report(card).offers
        if not self._monitor.is_outdated(card):
            return found
        outdated = partial(replace, fault=_OUTDATED, remedy="wait", useless=False)
        return tuple(replace(each, devices=tuple(map(outdated, each.devices))) for each in found)

    def probe(self) -> Report:
        report = self._probe()
        memo = self._monitor.memo() if self._monitor.card else None
        return replace(report, facts=(*report.facts, *self._numbering()), memo=memo)

    def _numbering(self) -> tuple[GpuNodes, ...]:
        """A pod may hold a card that is left out, or that NVML cannot open, so those count too."""
        card, monitor = self._identity(), self._monitor
        if not card or card.minor is None:
            return ()
        if not monitor.card and procfs.contradicts(self.tree, card, None):
            return ()  # It has MIG instances, and only NVML tells their UUIDs.
        parts = (None, *(monitor.instances or ()))
        nodes = {(part or card).uuid: tuple(self._nodes(card, part)) for part in parts}
        return (GpuNodes(str(self.spec.locator), nodes),)

    def _probe(self) -> Report:
        monitor, drained = self._monitor, self.drained()
        monitor.follow_driver()
        if self._closed_for_reset:
            self._follow_drains()
        monitor.hear_kernel()
        is_first, self._has_probed = not self._has_probed, True
        if monitor.new_xid or (is_first and monitor.is_useless()):
            # A card often hangs after an XID, so get the XID stored before calling NVML again. It
            # may also have hung the last worker before that could hear the XID.
            monitor.new_xid = False
            self.probe_within(0)
        elif not (self._left_out() or self._must_be_closed(drained)):
            was_watching = monitor.is_open and monitor.has_looked
            monitor.look()
            if not was_watching:
                monitor.hear_kernel()  # Some lines have waited for the driver's word.
        self._follow_drains()
        if self._left_out() or self._must_be_closed(drained):
            monitor.close()
        if self._closed_for_reset:
            monitor.look_from_outside()
        self._resolve_index_clash()
        card, error = self._identity(), monitor.error
        if why := self._left_out():
            return self._skip(card, why)
        if error and error.hidden and not monitor.card:
            return self._skip(card, f"hidden from devwarden ({error.fault.text})")
        if not card or (error and error.not_found and not monitor.card):
            fault = monitor.reading.fault
            problem = f"cannot use the NVIDIA GPU at {self._where()}: {fault.text}"
            skipped = self._skip(card, fault.text, fault)
            return replace(skipped, problems=(Problem("device", problem, self._where()),))
        report, others = self._report(card), monitor.others()
        if not (fact := monitor.as_fact()):
            return report
        return replace(report, facts=(fact,), units=peers.units(fact, others, monitor.table))

    def samples(self) -> tuple[Sample, ...]:
        return tuple(samples(self._monitor))

    def answer(self, ask: Ask) -> None:
        """Probe before an undrain, since nothing is known of the card since the drain."""
        assert isinstance(ask.question, Reprobe)
        if key := ask.question.clear:
            self.send(Answer(ask.serial, refusal=self._monitor.clear(key)))
        else:
            self._monitor.look_afresh()
            self.send(Answer(ask.serial))

    def wait(self) -> None:
        """Wait for NVML's events and for the pipe in turn, as NVML has no descriptor to poll."""
        while self._monitor.listening:
            started = time.monotonic()
            turn = max(0.0, min(self.due - started, 0.5, self.host.deadline / 4))
            if self._monitor.wait(turn):
                return
            # NVML may come back early, and must not make this spin.
            if self.handle(started + turn - time.monotonic()) or time.monotonic() >= self.due:
                return
        super().wait()

    def _must_be_closed(self, drained: set[str]) -> bool:
        """Return whether NVML must be closed. A reset or MIG change needs every handle closed."""
        card = self._monitor.card
        return bool(self._closed_for_reset or (card and card.uuid in drained))

    def _follow_drains(self) -> None:
        recent = peers.in_reset_window(self.fact(Drained))
        wanted = [other for other in self._monitor.others() if other.uuid in recent]
        self._closed_for_reset = bool(wanted) and (
            self._closed_for_reset or any(map(self._monitor.holds_open, wanted))
        )

    def _resolve_index_clash(self) -> None:
        """Take a free index if NVML gave this card one that an earlier card has kept."""
        monitor, others = self._monitor, self._monitor.others()
        card = monitor.card
        if card and any(f.index == card.index and f.since < monitor.indexed_at for f in others):
            free = set(range(len(others) + 1)) - {fact.index for fact in others}
            monitor.card, monitor.indexed_at = replace(card, index=min(free)), time.monotonic()

    def _identity(self) -> Identity | None:
        address = self.spec.locator
        if self._monitor.card or isinstance(address, int):
            return self._monitor.card
        card = procfs.identity(self.tree, address)
        return card if card.uuid else None

    def _left_out(self) -> str:
        card = self._identity() or Identity("", self._address(), "")
        return selection.objection(self.spec.nvidia.table, card)

    def _address(self) -> str:
        return "" if isinstance(self.spec.locator, int) else self.spec.locator

    def _where(self) -> str:
        locator = self.spec.locator
        return f"index {locator}" if isinstance(locator, int) else locator

    def _skip(
        self,
        card: Identity | None,
        reason: str,
        fault: HealthFinding = NO_FAULT,
        *,
        divided: bool = False,
    ) -> Report:
        name, key = (offers.name(card), card.uuid) if card else (self._where(),) * 2
        address = card.address if card else self._address()
        nodes = offers.own_nodes(card) if card else ()
        skipped = Skipped(name, key, reason, divided, address, nodes)
        known = {each.number: each.uuid for each in self._monitor.instances or ()}
        if divided and self._monitor.refused.keys() <= known.keys():
            skipped = replace(skipped, parts=tuple(known.values()))
        if fault.text:
            skipped = replace(skipped, failed=True, remedy=fault.remedy, useless=fault.useless)
        return Report(skipped=(skipped,))

    def _report(self, card: Identity) -> Report:
        spec, monitor = self.spec.nvidia, self._monitor
        objection = offers.objection(spec, card)
        if monitor.instances is not None:
            if spec.table.strategy == "whole" and spec.table.mig_strategy != "none":
                return self._in_parts(card, monitor.instances)
            # Volcano numbers cards by counting them, so with it a MIG card stays, as Unhealthy.
            if objection or not offers.scheduled(spec):
                return self._skip(card, _MIG, divided=True)
        if objection:
            fault = monitor.fault()
            reason = fault.text or objection
            problem = f"cannot offer the NVIDIA GPU at {self._where()}: {reason}"
            skipped = self._skip(card, reason, fault)
            return replace(skipped, problems=(Problem("device", problem),))
        return Report(self._offers(card, [None]))

    def _in_parts(self, card: Identity, instances: tuple[Instance, ...]) -> Report:
        name, objections = offers.name(card), self._objections(instances)
        skipped = [
            Skipped(f"{name}:{each.number}", each.uuid, why) for each, why in objections.items()
        ]
        problems = [f"{each.name} is not offered: {each.reason}" for each in skipped]
        served: list[Instance | None] = [each for each in instances if each not in objections]
        whole = [card for card in self._monitor.others() if card.links is not None]
        if refusals := sorted(set(self._monitor.refused.values())):
            problems.append(f"cannot list the MIG instances of {name}: {'; '.join(refusals)}")
        elif not instances:
            problems.append(
                f"{name} is in MIG mode, and has no instances; `nvidia-smi mig` makes them"
            )
        if (fault := NO_FAULT if served else self._monitor.fault()).text:
            problems.append(f"{name}: {fault.text}")
        if served and whole and self.spec.nvidia.table.mig_strategy == "single":
            wrong = "instances and whole cards are offered under one name"
            problems.append(f'{name}: {wrong}; set [nvidia] mig_strategy = "mixed"')
        reason = fault.text or "in MIG mode: its instances are offered"
        own = self._skip(card, reason, fault, divided=True).skipped
        told = () if card.uuid in self.drained() else problems
        return Report(
            self._offers(card, served),
            (*own, *skipped),
            problems=tuple(Problem("device", text, name) for text in told),
        )

    def _objections(self, instances: tuple[Instance, ...]) -> dict[Instance, str]:
        profiles = [each.profile for each in instances]
        profiles += (profile for card in self._monitor.others() for profile in card.profiles or ())
        counts = Counter(sorted(filter(None, profiles)))
        usual, found = "".join(profile for profile, _ in counts.most_common(1)), {}
        for each in instances:
            if not each.profile:
                found[each] = "the driver does not tell its profile"
            elif self.spec.nvidia.table.mig_strategy == "single":
                if each.profile != usual:
                    found[each] = f'it is {each.profile}, and under "single" all must be {usual}'
            elif each.shares_its_memory:
                found[each] = f'it is {each.profile}; "mixed" serves only whole GPU instances'
        return found

    def _offers(self, card: Identity, parts: list[Instance | None]) -> tuple[Offer, ...]:
        """Build the offers for these MIG instances. None stands for the whole card."""
        by_slicing: dict[Slicing, list[Device]] = {}
        for part in parts:
            slicing = offers.slicing(self.spec, card, part)
            by_slicing.setdefault(slicing, []).append(self._device(card, part, slicing.slots))
        return tuple(
            Offer(offers.resource(self.spec.nvidia, slicing), tuple(devices))
            for slicing, devices in by_slicing.items()
        )

    def _device(self, card: Identity, part: Instance | None, slots: int) -> Device:
        spec, monitor = self.spec.nvidia, self._monitor
        device = offers.device(spec, card, slots, part)
        location = sysfs.location(monitor.function(card))
        far_ends = () if part else tuple(filter(None, monitor.vitals.links.values()))
        location = replace(location, peers=far_ends, parent=card.uuid if part else location.parent)
        findings, peering = [*monitor.findings(part)], self.fact(GpuPeering)
        findings += peers.findings(card.address, monitor.others(), peering, spec.table.rules)
        if self._closed_for_reset:
            findings.append(HealthFinding("warn", _UNWATCHED))
        if divided := monitor.instances is not None and not part:
            findings = [HealthFinding("fail", _MIG), *(f for f in findings if f.action == "warn")]
        device = replace(
            health.judged(device, findings),
            attributes=monitor.features.added_to(device.attributes),
            reset=monitor.reset_scope(card),
            set_aside=divided,
            withheld=self.spec.delivery.withheld,
            # A NUMA hint would describe the kubelet's pick, which the scheduler's replaces.
            location=replace(location, numa=None) if offers.scheduled(spec) else location,
        )
        nodes = self._nodes(card, part)
        own = offers.own_nodes(card)
        if part:
            # All instances share the card's node, and some share their GPU instance's too.
            of_part = nodes[2:] if part.shares_its_memory else nodes[1:]
            own = tuple(node for node in of_part if node[-1].isdigit())
        device = replace(device, own_nodes=own)
        device = offers.with_cdi_name(self.spec, device, nodes)
        return offers.with_nodes(self.tree, spec, device, nodes)

    def _nodes(self, card: Identity, part: Instance | None) -> list[str]:
        """Return the numbered nodes through which a container uses the card or the instance."""
        nodes = [f"/dev/nvidia{card.minor}"]
        if part:
            self._minors = self._minors or mig.read_minors(self.tree)
            nodes += mig.capability_nodes(self._minors, card.minor, part)
        return nodes
