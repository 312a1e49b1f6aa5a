"""How long an XID keeps a card out of use. An XID is an event: no probe shows it afterwards."""

import math

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia.nvml import CardReading

# This XID reports an ECC error that affected only the application which it hit.
CONTAINED = 94
# These XIDs are notices or applications' faults. They count only if `fatal_xids` names them.
_HARMLESS = frozenset({63, 92, 93, 121, 137, 141} | {8, 32, 69, CONTAINED})
# An XID that returns within this many seconds of the end of its hold is held for twice as long.
RELAPSE = 3600.0
MAX_DOUBLINGS = 6


class XidRecord(Struct, frozen=True):
    """An XID that keeps its card out of service, or lately did. It is stored in the card's memo."""

    xid: int
    # The time is on the monotonic clock, which lasts as long as a memo does: for one boot.
    at: float
    # Since the XID, a probe has found a fault that only a reset ends.
    confirmed: bool = False
    # The XID is confined to this MIG GPU instance.
    instance: int | None = None
    doublings: int = 0

    def hold(self, table: Nvidia) -> float:
        return math.inf if self.xid in table.fatal_xids else table.xid_hold * 2.0**self.doublings


def counts(xid: int, table: Nvidia) -> bool:
    ignored = xid in table.ignored_xids or (xid in _HARMLESS and xid not in table.fatal_xids)
    return not ignored and not table.disables("all", "xids", str(xid))


def record(
    records: tuple[XidRecord, ...], xid: int, instance: int | None, table: Nvidia, now: float
) -> tuple[XidRecord, ...]:
    known = {(entry.xid, entry.instance): entry for entry in records}
    doublings = 0
    if last := known.get((xid, instance)):
        doublings = min(last.doublings + (now >= last.at + last.hold(table)), MAX_DOUBLINGS)
    # Round to whole seconds, so that a storm of one XID does not rewrite the memo for each event.
    known[xid, instance] = XidRecord(xid, float(math.ceil(now)), False, instance, doublings)
    return tuple(known.values())


def prune(
    records: tuple[XidRecord, ...], reading: CardReading, table: Nvidia, now: float
) -> tuple[XidRecord, ...]:
    """Return the XIDs that are still worth remembering after this probe."""
    kept = []
    for entry in records:
        was_reset = entry.confirmed and not (reading.fault or reading.ecc_errors)
        forgotten = now >= entry.at + entry.hold(table) + RELAPSE
        if counts(entry.xid, table) and not was_reset and not forgotten:
            kept.append(replace(entry, confirmed=entry.confirmed or reading.needs_reset))
    return tuple(kept)


def fault(records: tuple[XidRecord, ...], table: Nvidia, now: float) -> str:
    held = [entry for entry in records if now < entry.at + entry.hold(table)]
    if fatal := [str(entry.xid) for entry in held if entry.xid in table.fatal_xids]:
        return f"fatal XID {', '.join(fatal)}; drain it, reset it, then `devwarden undrain --clear`"
    if held:
        numbers, hold = ", ".join(str(s.xid) for s in held), max(s.hold(table) for s in held)
        return f"XID {numbers}; held until it has been quiet for {hold:g} s"
    return ""
