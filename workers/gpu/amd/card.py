"""The worker of one AMD GPU, whose partitions ride with it."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Offer, Skipped
from devwarden.proto.facts import KernelLog
from devwarden.proto.messages import Answer, Ask, Host, Report
from devwarden.proto.status import Sample
from devwarden.workers.gpu.amd import kfd, offers, vitals
from devwarden.workers.gpu.amd.incidents import OFF_THE_BUS, IncidentMemo, Incidents
from devwarden.workers.gpu.amd.layout import Layout, LayoutWatch
from devwarden.workers.gpu.amd.offers import CardSpec
from devwarden.workers.host import capture, events, gpu_metrics, pci, sysfs
from devwarden.workers.host.kernel_faults import KernelFaults, KernelMemo
from devwarden.workers.runtime import health
from devwarden.workers.runtime.base import Worker, recall
from devwarden.workers.runtime.health import HealthFinding

# The counters and the sensors make the firmware work, so they are read once in this many polls.
_READ_EVERY = 10
# A change of mode takes a card out of KFD's topology for up to this many polls.
_CHANGE_TAKES = 60
_CHANGING = HealthFinding("fail", "its partitions are being changed", "wait")
_DIVIDED = "it is divided into partitions, which are offered in its place"
_UNRETIRED = "its driver lists bad pages of memory that it has not retired"


class Memo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    layout: Layout = Layout()
    serial: str = ""
    incidents: IncidentMemo = IncidentMemo()
    kernel: KernelMemo = KernelMemo()


class AmdCardWorker(Worker[CardSpec]):
    def __init__(self, host: Host, spec: CardSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, Memo) or Memo()
        self._watch = LayoutWatch(self.tree, spec.function, last.layout)
        self._incidents = Incidents(spec.address, last.incidents)
        self._kernel = KernelFaults(self, last.kernel)
        self._serial, self._binding, self._is_lost = last.serial, 0, False
        self._errors: dict[str, vitals.Errors] = {}
        self._pages: dict[str, int] = {}
        self._gauges: dict[str, float] = {}
        self._count_at = self._rests_until = -math.inf
        events.on_uevent(self, lambda event: f"/{spec.address}/" in f"{event.get('DEVPATH')}/")

    def preview(self) -> tuple[Offer, ...]:
        self._follow_driver()
        return () if self._lacks_name() else (self._offer(),)

    def probe(self) -> Report:
        spec = self.spec
        self._kernel.update([spec.function])
        self._follow_driver()
        self._read_card()
        layout = self._layout()
        whole = Skipped(layout.name, spec.address, _DIVIDED, pci_address=spec.address)
        memo = Memo(self._watch.layout, self._serial, self._incidents.memo, self._kernel.memo)
        return Report((self._offer(),), (whole,) if len(layout.parts) > 1 else (), memo=memo)

    def answer(self, ask: Ask) -> None:
        """Clear what the log and the counters have said. Whatever the probe still finds stays."""
        self._follow_driver()
        if not (refusal := self._incidents.clear(self.spec.table.rules, capture.now())):
            self._kernel.clear(self.spec.function)
        self.answers.append(Answer(ask.serial, refusal=refusal))

    def samples(self) -> tuple[Sample, ...]:
        """Return the card's metrics. The metrics worker adds the pods that hold it or its parts."""
        on = {"device": self._layout().name, "uuid": self.spec.address}
        found = list(gpu_metrics.gauges(on, self._gauges))
        if self._errors:
            uncorrected, corrected = map(sum, zip(*self._errors.values(), strict=True))
            found += gpu_metrics.ecc_errors(on, corrected, uncorrected)
        for state, n in self._pages.items():
            found.append(Sample("gpu_bad_pages", "Bad pages of memory", on | {"state": state}, n))
        resets = self._incidents.memo.resets
        return *found, Sample("gpu_resets_total", "Resets that the driver has logged", on, resets)

    def _follow_driver(self) -> None:
        """Take in what needs no word with the hardware."""
        if (binding := pci.binding(self.spec.function)) != self._binding:
            self._binding, self._errors = binding, {}
            self._count_at = self._rests_until = -math.inf
        self._watch.update(binding, self.host.interval)
        log = self.fact(KernelLog) or KernelLog()
        self._incidents.take(log.events, self._watch.layout.peers, binding)

    def _read_card(self) -> None:
        """Read the hardware, unless it sleeps or is being reset or changed."""
        function, now = self.spec.function, capture.now()
        is_up = self._watch.is_current and not pci.asleep(function)
        serial = vitals.serial(function) if is_up else ""
        self._serial = serial or self._serial
        self._incidents.set_busy(serial is None, now)
        if not is_up or self._incidents.resetting_since is not None:
            self._is_lost, self._gauges = False, {}
            return
        # After a reset, the errors from before it are told from later ones by a reading at once.
        is_urgent = self._incidents.memo.settled_errors is None
        if is_urgent or self._is_lost or now >= self._rests_until:
            # An idle card must have time to fall asleep, which even a read of `config` puts off.
            self._rests_until = now + 2 * vitals.sleeps_after(function)
            self._read_hardware(now, is_urgent=is_urgent)
        if not self._is_lost:
            self._watch.read_mode()

    def _read_hardware(self, now: float, *, is_urgent: bool) -> None:
        self._is_lost = pci.off_the_bus(self.spec.function)
        if self._is_lost:
            self._gauges = {}
        elif now >= self._count_at:
            self._count_at = now + _READ_EVERY * self.host.interval
            self._read_counters()
            self._gauges = vitals.gauges(self.spec.function) if self.host.sampling else {}
        elif is_urgent:
            self._read_counters()

    def _read_counters(self) -> None:
        read = dict(vitals.errors(self.spec.function))
        self._errors |= {name: counts for name, counts in read.items() if counts}
        # A file that has never answered may be of a block that cannot count.
        if (any(read.values()) or not read) and all(map(read.get, self._errors)):
            self._incidents.set_errors(sum(each.uncorrected for each in self._errors.values()))
        self._pages = vitals.bad_pages(self.spec.function)

    def _layout(self) -> Layout:
        """Return the layout without the name and the nodes that may be another card's by now."""
        layout = self._watch.layout
        if self._watch.is_current:
            return layout
        owner = kfd.drm_owner(self.tree, layout.name)
        name = (
            layout.name if layout.name and owner in ("", self.spec.address) else self.spec.address
        )
        return replace(layout, name=name, parts=tuple(replace(p, nodes=()) for p in layout.parts))

    def _lacks_name(self) -> bool:
        """Return whether its resource is named after a mode that is yet to be read."""
        layout = self._watch.layout
        return self.spec.table.naming == "mixed" and layout.has_modes and not layout.mode

    def _offer(self) -> Offer:
        layout, findings = self._layout(), list(self._findings())
        set_aside = health.failures(findings) == [_CHANGING.text]
        devices = []
        for device in offers.devices(self.spec, layout, self._serial):
            # A container that is running has nodes of its own, and so does not miss these.
            missing = [node.path for node in device.grant.nodes if not self.tree.exists(node.path)]
            own = [HealthFinding("fail", f"{path} is missing") for path in missing[:1]]
            devices.append(health.judged(replace(device, set_aside=set_aside), findings + own))
        return Offer(offers.resource(self.spec.table, layout.mode), tuple(devices))

    def _findings(self) -> Iterator[HealthFinding]:
        """Yield what holds for all of the card's partitions."""
        function, rules, now = self.spec.function, self.spec.table.rules, capture.now()
        if not sysfs.is_folder(function):
            yield HealthFinding("fail", "gone from the PCI bus", useless=True)
            return
        if not self._binding:
            yield self._incidents.unbound(rules)
            return
        if not self._watch.is_current:
            yield self._unlisted(now)
        elif self._lacks_name():
            yield HealthFinding("fail", "its partition mode, which names its resource, is unknown")
        logged = list(self._incidents.findings(rules, now, repairs=self.host.repairs))
        yield from dict.fromkeys([OFF_THE_BUS, *logged] if self._is_lost else logged)
        if self._pages.get("pending") or self._pages.get("failed"):
            yield HealthFinding(rules.unretired_pages.action, _UNRETIRED, "reboot")
        yield from self._kernel.findings(function)

    def _unlisted(self, now: float) -> HealthFinding:
        since = self._watch.withdrawn_at
        if self._watch.denied:
            return HealthFinding("fail", f"{kfd.DENIED}; {kfd.DENIED_FIX}")
        if since is not None and now < since + _CHANGE_TAKES * self.host.interval:
            return _CHANGING
        return HealthFinding("fail", "KFD does not list it, so ROCm cannot use it; see `dmesg`")
