"""Serves the HCAs of one physical adapter. `adapter.card` adds its network functions."""

import math
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from devwarden.proto.devices import Offer, Skipped
from devwarden.proto.messages import Answer, Ask, Host, Report, Reprobe
from devwarden.proto.status import Sample
from devwarden.workers.adapter.function import Function
from devwarden.workers.adapter.link_rules import PortHistory
from devwarden.workers.adapter.round_robin import RoundRobin
from devwarden.workers.adapter.rules import Rule, assign
from devwarden.workers.host import events, sysfs
from devwarden.workers.host.kernel_faults import KernelFaults, KernelMemo
from devwarden.workers.host.uplinks import HostUse
from devwarden.workers.rdma import data_direct, nvlink, offers
from devwarden.workers.rdma.condition import (
    Condition,
    ReportedState,
    debounce,
    with_findings,
    with_uplink,
)
from devwarden.workers.rdma.hca import NODES, Hca
from devwarden.workers.rdma.monitor import Monitor
from devwarden.workers.rdma.parents import Parents
from devwarden.workers.rdma.prober import Prober
from devwarden.workers.rdma.tracker import HcaTracker
from devwarden.workers.rdma.verbs import Verbs
from devwarden.workers.runtime.base import Worker, recall

# Every poll reads the PFs' port states. One poll in this many, and any event, does a full look.
POLLS_PER_LOOK = 4
# A VF is read when an event names it, and otherwise in turn. Each look reads VFS_PER_LOOK of them,
# or more where that is needed to reach them all in VF_ROUND looks.
VFS_PER_LOOK, VF_ROUND = 8, 8
# Cards with many VFs poll at one of this many moments per interval. Each wakes the supervisor.
PHASES = 5
# Every HCA's facts are read again in turn. A round takes between these two numbers of looks.
REVIEW_ROUND = 4, 30
# The kernel may need this many seconds to turn a new address into a GID.
GID_DELAY = 0.25
_MOVED = Condition(details={"probe": "none", "moved": "into another network namespace"})
_UNBOUND = Condition("it has no driver", has_node=False)


class AdapterSpec(Struct, frozen=True):
    adapter: str
    names: tuple[str, ...]
    functions: tuple[str, ...]
    rules: tuple[Rule, ...]
    host_use: HostUse = HostUse()
    # The card's network functions are followed too.
    with_net: bool = False


class Memo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    hcas: tuple[Hca, ...] = ()
    # The histories are keyed by HCA key, then by port.
    histories: dict[str, dict[str, PortHistory]] = {}
    # This says, by PCI address, whether a function manages NVLink switches.
    nvlink_marks: dict[str, bool] = {}
    kernel: KernelMemo = KernelMemo()


class AdapterWorker(Worker[AdapterSpec]):
    def __init__(self, host: Host, spec: AdapterSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, Memo) or Memo()
        self._tracker = HcaTracker(self.tree, last.hcas)
        self._parents = Parents(self.tree)
        self._marks = last.nvlink_marks
        self._dma_paths: dict[str, tuple[str, ...]] = {}
        self._kernel = KernelFaults(self, last.kernel)
        self._skipped: tuple[Skipped, ...] = ()
        # These two are keyed by HCA key.
        self._served: dict[str, tuple[Hca, list[Rule]]] = {}
        self._reported: dict[str, ReportedState] = {}
        # For each PF and resource, these hold one served VF or SF and the state of the PF's link.
        self._first_vfs: dict[tuple[str, str], tuple[Hca, Rule]] = {}
        self._uplinks: dict[tuple[str, str], Condition] = {}
        # Every look reads the watched HCAs, only the next look reads the touched ones, and the two
        # queues hand out HCAs in turn.
        self._watched: set[str] = set()
        self._touched: set[str] = set()
        self._visits, self._reviews = RoundRobin(), RoundRobin()
        # An event may have changed these HCAs' facts, which are read again at `_review_at`.
        self._to_review: set[str] = set()
        self._review_at = math.inf
        self._keys_by_ifindex: dict[int, str] = {}
        self._surveyed = self._selected = False
        self._poll_at = self._turn_at = self._look_at = 0.0
        # The latest probe was the one in POLLS_PER_LOOK that reads whatever is read in turn.
        self._is_turn = False
        # The last look read these PFs. Unless this is None, their states stand in for a full look.
        self._steady_pfs: list[Hca] | None = None
        self._facts_seen = self.facts
        self._samples: tuple[Sample, ...] = ()
        self._report: Report | None = None
        self._inputs: object = None
        verbs, self._note = None, "probing through sysfs"
        # A capture must hold what its replay will probe, and a replay probes sysfs.
        if self.tree.real and not host.capture:
            self._note += ", with no port events: install python3-pyverbs for those"
            with suppress(ImportError):
                verbs, self._note = Verbs(self, self._touch), "probing through pyverbs"
        monitors = {key: Monitor(self.tree, ports) for key, ports in last.histories.items()}
        self._prober = Prober(self.tree, verbs, monitors)
        self._nodes = events.FolderWatch(self)
        events.on_uevent(self, self._on_uevent, self._on_lost_events)
        events.on_netdev_change(self, self._on_netdev, self._on_lost_events)

    def reconfigure(self, spec: AdapterSpec) -> None:
        self.spec, self._surveyed = spec, False

    def phase(self) -> float:
        """Stagger cards with many VFs, which together would fill a node's few spare CPUs."""
        costly = len(self._served) > VFS_PER_LOOK
        return zlib.crc32(self.spec.adapter.encode()) % PHASES / PHASES if costly else 0.0

    def preview(self) -> tuple[Offer, ...]:
        self._survey()
        self._select()
        self._selected = False  # The VPD is still to be read.
        unprobed = (
            (hca, rules, _UNBOUND if key in self._tracker.unbound else Condition())
            for key, (hca, rules) in self._served.items()
        )
        return offers.offers(unprobed, offers.missing_nodes(self.tree, self.spec.rules), {})

    def probe(self) -> Report:
        now = time.monotonic()
        polled, self._poll_at = now >= self._poll_at, self.due
        self._is_turn = now >= self._turn_at
        if polled and self._report and self._nothing_new(now):
            self.due = min(self.due, self._look_at)
            return self._report
        self._hear_kernel()
        self._nodes.add([NODES] if self.tree.real else [])
        to_review = self._take_turns(now)
        if to_review and self._surveyed and self._tracker.outdated(to_review, self.spec.rules):
            self._surveyed = False
        self._surveyed &= not self._tracker.any_has_returned()
        fresh = not self._surveyed
        if self._look(now) and not fresh:
            # The HCA may only have been renamed, moved or renumbered.
            self._surveyed = False
            self._look(now)
        ends = (self._reported[key].changing_until or math.inf for key in self._watched)
        self._look_at = min(self._review_at, self._prober.next_change(now), *ends)
        self.due = min(self.due, self._look_at)
        self._steady_pfs, self._facts_seen = self._find_steady_pfs(now), self.facts
        return self._describe()

    def answer(self, ask: Ask) -> None:
        """Clear what the kernel's log has said of a function. What the probe still finds stays."""
        assert isinstance(ask.question, Reprobe)
        for function in (each for each in self._known() if each.key == ask.question.clear):
            self._kernel.clear(*function.folders(self.tree))
            self._report = None
        self.answers.append(Answer(ask.serial))

    def samples(self) -> tuple[Sample, ...]:
        if self._is_turn or not self._samples:
            now, monitors, present = time.monotonic(), self._prober.monitors, self._tracker.present
            watched = (hca for key, hca in present.items() if key in monitors)
            self._samples = tuple(s for h in watched for s in monitors[h.key].samples(h, now))
        return self._samples

    def _hear_kernel(self) -> None:
        before = self._kernel.memo
        vfs = (each.folders(self.tree)[0] for each in self._known() if each.is_vf_or_sf)
        self._kernel.update([self.tree.path(folder) for folder in self.spec.functions], vfs)
        if self._kernel.memo is not before:
            self._report = None

    def _known(self) -> Iterator[Function]:
        """Yield the card's functions, served or not."""
        yield from self._tracker.known.values()

    def _condition(self, key: str) -> Condition:
        """Combine a served HCA's probe with its PF's link and with what the kernel says."""
        (hca, rules), kernel = self._served[key], self._kernel.memo
        condition = with_uplink(self._uplink_of(hca, rules), self._reported[key].condition)
        if kernel.failures or kernel.recent:
            return with_findings(condition, list(self._kernel.findings(*hca.folders(self.tree))))
        return condition

    def _on_uevent(self, event: dict[str, str]) -> bool:
        subsystem, path = event.get("SUBSYSTEM", ""), event.get("DEVPATH", "")
        if subsystem not in ("net", "pci") and not subsystem.startswith("infiniband"):
            return path.endswith("/rdma_cm")
        functions = {*self.spec.functions, *(hca.device for hca in self._tracker.known.values())}
        if functions := set(filter(None, functions)):
            ours = sysfs.pci_function(f"/sys{path}") in functions
        else:
            ours = path.startswith("/devices/virtual/infiniband")
        self._surveyed &= not ours
        return ours

    def _on_netdev(self, ifindex: int) -> bool:
        if key := self._keys_by_ifindex.get(ifindex):
            self._touch(key)
        return bool(key)

    def _on_lost_events(self) -> None:
        self._surveyed = False
        self._touched.update(self._served)

    def _touch(self, key: str) -> None:
        self._touched.add(key)
        self._to_review.add(key)
        self._review_at = min(self._review_at, time.monotonic() + GID_DELAY)

    def _nothing_new(self, now: float) -> bool:
        if self._touched or not self._surveyed or self.facts is not self._facts_seen:
            return False
        if self._steady_pfs is None or self._is_turn or now >= self._look_at:
            return False
        return self._prober.unchanged(self._steady_pfs)

    def _find_steady_pfs(self, now: float) -> list[Hca] | None:
        """Return the PFs to poll, or None if a watched HCA is not a PF that was just read."""
        present, monitors = self._tracker.present, self._prober.monitors
        pfs = [present.get(key) for key in self._watched.union(pf for pf, _ in self._first_vfs)]
        read = [pf for pf in pfs if pf and pf.key in monitors and monitors[pf.key].read_at == now]
        return read if len(read) == len(pfs) and not any(pf.is_vf_or_sf for pf in read) else None

    def _take_turns(self, now: float) -> list[str]:
        """Queue the VFs whose turn it is, and return the HCAs whose facts are to be read again."""
        to_review: list[str] = []
        if self._is_turn:
            self._turn_at = now + (POLLS_PER_LOOK - 0.5) * self.host.interval
            self._touched.update(self._visits.take())
            to_review += self._reviews.take()
        if now >= self._review_at:
            to_review += self._to_review
            self._to_review, self._review_at = set(), math.inf
        return to_review

    def _survey(self) -> None:
        spec, tracker = self.spec, self._tracker
        was_present = set(tracker.present)
        tracker.refresh(spec.adapter, spec.names, spec.functions, spec.rules)
        # An HCA that is away, or has just come back, can have the same facts as before.
        self._touched |= tracker.known.keys() - was_present.intersection(tracker.present)
        self._surveyed, self._selected = True, False
        least, most = REVIEW_ROUND
        self._reviews.set(tracker.known, min(max(len(tracker.known) // 2, least), most))
        self._keys_by_ifindex = {
            int(ifindex): key
            for key, hca in (tracker.present.items() if self.tree.real else ())
            for folder in (*hca.netdev_folders, *(f"/sys/class/net/{bond}" for bond in hca.bonds))
            if (ifindex := sysfs.read(f"{folder}/ifindex"))
        }

    def _select(self) -> None:
        """Match each HCA against the rules, and queue those that have changed for a look."""
        tracker = self._tracker
        last, self._served, skipped = self._served, {}, []
        for key, hca in (tracker.present | tracker.moved | tracker.unbound).items():
            rules, why_not = assign(
                self.spec.rules,
                hca,
                manages_nvlink=any(self._marks.values()),
                is_uplink=key in self.spec.host_use.uplinks,
            )
            if as_hca := [rule for rule in rules if rule.rdma]:
                self._served[key] = hca, as_hca
            elif key not in tracker.unbound:
                why_not = why_not or f"it belongs to {rules[0].table.resource}, which is not isRdma"
                skipped.append(offers.skipped(hca, why_not))
        skipped += self._parents.without_hca(tracker, self.spec.functions)
        self._skipped, self._selected, self._report = tuple(skipped), True, None
        self._reported = {k: s for k, s in self._reported.items() if k in self._served}
        self._watched &= self._served.keys()
        self._touched.update(key for key, its in self._served.items() if its != last.get(key))
        vfs = {
            key: (hca, rules[0]) for key, (hca, rules) in self._served.items() if hca.is_vf_or_sf
        }
        self._first_vfs = {
            (vf.pf_pci, rule.table.resource): (vf, rule) for vf, rule in vfs.values()
        }
        self._visits.set(vfs, min(len(vfs) // VFS_PER_LOOK, VF_ROUND))
        self._prober.keep_only(tracker.known)

    def _look(self, now: float) -> bool:
        """Examine the HCAs that are due. Return whether one has just become unreachable."""
        if not self._surveyed:
            self._survey()
        if not self._selected:
            self._marks = nvlink.read_marks(self.tree, self._tracker.present.values(), self._marks)
            present = self._tracker.present.values()
            self._dma_paths = data_direct.dma_paths(self.tree, present, self._dma_paths)
            self._select()
        drained = self.drained()
        if verbs := self._prober.verbs:
            verbs.keep_only(self._served.keys() & self._tracker.present.keys() - drained)
        due = (self._watched | self._touched) & self._served.keys()
        self._touched = set()
        pfs = {key for key in due if not self._served[key][0].is_vf_or_sf}
        lost = [self._visit(key, now, key in drained) for key in pfs]
        uplinks = {
            link: self._prober.uplink(vf, self._tracker.present.get(vf.pf_pci), rule.table, now)
            for link, (vf, rule) in self._first_vfs.items()
        }
        if uplinks != self._uplinks:
            self._uplinks, self._report, due = uplinks, None, set(self._served)
            lost += (uplink.unreachable for uplink in uplinks.values())
        vfs = (key for key in due if self._served[key][0].is_vf_or_sf)
        lost += (self._visit(key, now, key in drained) for key in vfs)
        return any(lost)

    def _visit(self, key: str, now: float, drained: bool) -> bool:
        """Update what is reported of one HCA. Return whether it has just become unreachable."""
        hca, rules = self._served[key]
        last, uplink = self._reported.get(key), self._uplink_of(hca, rules)
        grace = 0.0 if uplink.fault else self.host.deadline
        if key in self._tracker.moved:
            seen = _MOVED
        elif key in self._tracker.unbound:
            seen, grace = _UNBOUND, grace if self._tracker.may_return(hca) else 0.0
        else:
            seen = self._prober.examine(hca, rules[0], now, drained=drained)
        reported = self._reported[key] = debounce(last, ReportedState(hca, seen), now, grace)
        if reported != last:
            self._report = None
        # While a PF's link is down, its VFs have nothing to add.
        troubled = seen.fault and not uplink.fault and reported.condition is not _UNBOUND
        if troubled or not hca.is_vf_or_sf:
            self._watched.add(key)
        else:
            self._watched.discard(key)
        return seen.unreachable and reported != last

    def _uplink_of(self, hca: Hca, rules: list[Rule]) -> Condition:
        link = hca.pf_pci, rules[0].table.resource
        return self._uplinks[link] if hca.is_vf_or_sf else Condition()

    def _describe(self) -> Report:
        histories = self._prober.histories()
        missing = offers.missing_nodes(self.tree, self.spec.rules)
        if self._report and (histories, missing) == self._inputs:
            return self._report
        self._inputs = histories, missing
        listed = [
            (reported.hca, rules, self._condition(key))
            for key, (_, rules) in self._served.items()
            if (reported := self._reported[key]).condition is not _UNBOUND
        ]
        # An unserved PF warns through the note: a warning on each of its VFs would be too many.
        warnings = (
            warning
            for (pf, _), uplink in self._uplinks.items()
            if pf not in self._served
            for warning in uplink.warnings
        )
        self._report = Report(
            offers.offers(listed, missing, self._dma_paths),
            self._skipped,
            note="; ".join((self._note, *dict.fromkeys(warnings))),
            memo=Memo(
                tuple(self._tracker.known.values()), histories, self._marks, self._kernel.memo
            ),
        )
        return self._report
