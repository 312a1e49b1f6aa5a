"""How long an XID keeps a card out of use. An XID is an event: no probe shows it afterwards."""

import math

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia.nvml import Reading


class Strike(Struct, frozen=True):
    """An XID that keeps its card out of service. It is stored in the card's memo."""

    xid: int
    # On the monotonic clock, which lasts as long as a memo does: for one boot.
    at: float
    # Since then, a probe has found a fault that only a reset ends.
    confirmed: bool = False


def counts(xid: int, table: Nvidia) -> bool:
    return xid not in table.ignored_xids and not table.disables("all", "xids", str(xid))


def record(strikes: tuple[Strike, ...], xid: int, now: float) -> tuple[Strike, ...]:
    # Whole seconds, so that a storm of one XID does not rewrite the memo for each event.
    new = Strike(xid, float(math.ceil(now)))
    return tuple({**{strike.xid: strike for strike in strikes}, xid: new}.values())


def standing(
    strikes: tuple[Strike, ...], reading: Reading, table: Nvidia, now: float
) -> tuple[Strike, ...]:
    """The strikes that still count after this probe."""
    kept = []
    for strike in strikes:
        was_reset = strike.confirmed and not reading.fault
        aged = strike.xid not in table.fatal_xids and now >= strike.at + table.xid_hold
        if counts(strike.xid, table) and not was_reset and not aged:
            kept.append(replace(strike, confirmed=strike.confirmed or reading.needs_reset))
    return tuple(kept)


def fault(strikes: tuple[Strike, ...], table: Nvidia) -> str:
    if fatal := [str(strike.xid) for strike in strikes if strike.xid in table.fatal_xids]:
        return f"fatal XID {', '.join(fatal)}; reload the driver or reboot"
    if strikes:
        numbers = ", ".join(str(strike.xid) for strike in strikes)
        return f"XID {numbers}; held until it has been quiet for {table.xid_hold:g} s"
    return ""
