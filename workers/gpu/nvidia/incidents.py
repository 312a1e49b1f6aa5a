"""What has happened to a card that no probe shows afterwards: its XIDs and its losses."""

import time
from collections import Counter
from collections.abc import Collection

from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import recording, xids
from devwarden.workers.gpu.nvidia.losses import Losses
from devwarden.workers.gpu.nvidia.memo import Memo
from devwarden.workers.gpu.nvidia.nvml import CardReading


def _now() -> float:
    return recording.recorded("clock", time.monotonic)


class Incidents:
    def __init__(self, table: Nvidia, memo: Memo) -> None:
        self.table = table
        self.xids, self.losses = memo.xid_records, memo.losses
        self._from_nvml = Counter[int]()

    def xid_counts(self) -> Counter[int]:
        return self._from_nvml

    def has_fatal_xid(self) -> bool:
        return any(entry.is_fatal(self.table) for entry in self.xids)

    def fault(self, spared: Collection[int] = ()) -> str:
        """Return the fault, or "". The XIDs of the `spared` GPU instances do not count."""
        now, records = _now(), self._xids_without(spared)
        faults = xids.fault(records, self.table, now), self.losses.fault(self.table.xid_hold, now)
        return "; ".join(filter(None, faults))

    def warnings(self, spared: Collection[int] = ()) -> list[str]:
        return xids.warnings(self._xids_without(spared), self.table, _now())

    def _xids_without(self, instances: Collection[int]) -> tuple[xids.XidRecord, ...]:
        return tuple(entry for entry in self.xids if entry.instance not in instances)

    def hear_event(self, xid: int, instance: int | None) -> bool:
        """Take an XID from NVML. Return whether that must be stored at once."""
        self._from_nvml[xid] += 1
        before = len(self.xids), self.fault()
        if xids.counts(xid, self.table):
            self.xids = xids.record(self.xids, xid, instance, self.table, _now())
        return (len(self.xids), self.fault()) != before

    def note_loss(self) -> None:
        self.losses = self.losses.after_loss(_now())

    def note_reading(self, reading: CardReading, *, answered: bool) -> None:
        """Take a probe's result. The card has not `answered` if NVML failed on it."""
        now = _now()
        if answered:
            self.losses = self.losses.after_good_probe(now)
        self.xids = xids.prune(self.xids, reading, self.table, now)

    def keep_instances(self, instances: Collection[int]) -> None:
        """Drop the XIDs of all other GPU instances, which have been destroyed."""
        self.xids = tuple(entry for entry in self.xids if entry.instance in (None, *instances))

    def note_reset(self, spared: Collection[int] = ()) -> None:
        """Forget all that a reset ends. That does not include how often the card was lost."""
        self.xids = tuple(entry for entry in self.xids if entry.instance in spared)

    def clear(self, spared: Collection[int] = ()) -> None:
        self.note_reset(spared)
        self.losses = Losses()
