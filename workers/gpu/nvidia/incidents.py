"""What has happened to a card that no probe shows afterwards: XIDs, SXids and losses."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterator

from devwarden.proto.kernel_log import KernelEvent
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import catalogue, xids
from devwarden.workers.gpu.nvidia.catalogue import FATAL_SXIDS
from devwarden.workers.gpu.nvidia.losses import Losses
from devwarden.workers.gpu.nvidia.memo import Memo
from devwarden.workers.gpu.nvidia.nvml import CardReading
from devwarden.workers.host import capture
from devwarden.workers.runtime import health
from devwarden.workers.runtime.health import HealthFinding

_RESET_FABRIC = (
    "drain all GPUs, reset them and the NVSwitches, then `devwarden undrain --clear`; or reboot"
)


class Incidents:
    def __init__(self, table: Nvidia, memo: Memo) -> None:
        self.table = table
        self.xids, self.sxids, self.losses = memo.xid_records, dict(memo.sxids), memo.losses
        self.reset_at = memo.reset_at
        self._needed_reset = False
        self._started = time.monotonic()
        self._from_nvml, self._from_log = Counter[int](), Counter[int]()

    def xid_counts(self) -> Counter[int]:
        """Return how often each XID has come. Most are heard twice, so take the larger count."""
        return self._from_nvml | self._from_log

    def has_fatal_xid(self) -> bool:
        return any(entry.is_fatal(self.table) for entry in self.xids)

    def findings(
        self, spared: Collection[int] = (), *, before_ampere: bool = False, repairs: bool = False
    ) -> Iterator[HealthFinding]:
        """Yield the faults and the warnings. XIDs of the `spared` GPU instances do not count."""
        now = capture.now()
        records = tuple(entry for entry in self.xids if entry.instance not in spared)
        yield xids.fault(records, self.table, now, before_ampere=before_ampere, repairs=repairs)
        yield from (HealthFinding("warn", text) for text in xids.warnings(records, self.table, now))
        yield self.losses.fault(self.table.xid_hold, now)
        if fatal := ", ".join(str(code) for code in self.sxids if code in FATAL_SXIDS):
            # No card's reset reaches the switch, and a job on one card may not need the switch.
            text = f"fatal SXid {fatal} on an NVSwitch; {health.advice(_RESET_FABRIC, repairs)}"
            yield HealthFinding("fail", text, "reboot")
        if minor := ", ".join(str(code) for code in self.sxids if code not in FATAL_SXIDS):
            text = f"SXid {minor} on an NVSwitch; see the log of nvidia-fabricmanager"
            yield HealthFinding("warn", text)

    def hear_event(self, xid: int, instance: int | None) -> bool:
        """Take an XID from NVML. Return whether that must be stored at once."""
        self._from_nvml[xid] += 1
        before = len(self.xids), health.summed(self.findings())
        if xids.counts(xid, self.table):
            self.xids = xids.record(self.xids, xid, instance, self.table, capture.now())
        return (len(self.xids), health.summed(self.findings())) != before

    def hear_line(self, line: KernelEvent, instance: int | None, reading: CardReading) -> None:
        """Take an XID from the kernel's log, or its word that the card has fallen off the bus."""
        xid = line.code if line.kind == "xid" else catalogue.OFF_THE_BUS
        if line.kind == "xid" and line.time >= self._started:
            self._from_log[xid] += 1
        if line.time < self.reset_at or not xids.counts(xid, self.table):
            return
        by_subcode = catalogue.has_fatal_subcode(xid, line.text)
        # Somebody may have reset the card since an old line, so only the driver knows if it holds.
        if not line.old or (reading.needs_reset and (by_subcode or xid in self.table.fatal_xids)):
            self.xids = xids.record(self.xids, xid, instance, self.table, line.time, by_subcode)
        if line.old:
            self.xids = xids.prune(self.xids, reading, self.table, capture.now())

    def hear_sxid(self, line: KernelEvent) -> None:
        dealt_with = line.old or line.time < self.reset_at
        if not (dealt_with or line.code in catalogue.HARMLESS_SXIDS):
            self.sxids[line.code] = float(math.ceil(line.time))

    def note_loss(self) -> None:
        self.losses = self.losses.after_loss(capture.now())

    def note_reading(self, reading: CardReading, *, answered: bool) -> None:
        """Take a probe's result. The card has not `answered` if NVML failed on it."""
        now = capture.now()
        if answered:
            self.losses = self.losses.after_good_probe(now)
        self._needed_reset |= reading.needs_reset
        if self._needed_reset and not (reading.fault.text or reading.ecc_errors):
            self._needed_reset, self.reset_at = False, now
        self.xids = xids.prune(self.xids, reading, self.table, now)

    def expire_sxids(self) -> None:
        now, off = capture.now(), self.table.disables("all", "xids")
        self.sxids = {
            code: at
            for code, at in self.sxids.items()
            if not off and (code in FATAL_SXIDS or now < at + xids.WARNS_FOR)
        }

    def keep_instances(self, instances: Collection[int]) -> None:
        """Drop the XIDs of all other GPU instances, which have been destroyed."""
        self.xids = tuple(entry for entry in self.xids if entry.instance in (None, *instances))

    def note_reset(self, spared: Collection[int] = ()) -> None:
        """Forget all that a reset ends. That does not include how often the card was lost."""
        self.xids = tuple(entry for entry in self.xids if entry.instance in spared)
        self.sxids, self.reset_at = {}, capture.now()

    def clear(self, spared: Collection[int] = ()) -> None:
        self.note_reset(spared)
        self.losses = Losses()
