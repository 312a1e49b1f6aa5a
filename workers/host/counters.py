"""Decides whether an error counter has risen by too much within a window of time."""

import math

from msgspec import Struct

from devwarden.proto.settings import Action


class Threshold(Struct, frozen=True):
    rise: int = 1
    window: float = 600.0
    # A counter says that a link needs looking at, not that jobs cannot run on it.
    action: Action = "warn"


class Tally(Struct, frozen=True):
    """A counter's last value and its recent rises. It changes too often to be stored."""

    value: int
    rises: tuple[tuple[float, int], ...] = ()


def tally(last: Tally | None, value: int, rule: Threshold, now: float) -> Tally:
    """Add a reading. Only a rise counts: the first value is a baseline, and a fall is a reset."""
    if last is None:
        return Tally(value)
    rises = [(at, rise) for at, rise in last.rises if at + rule.window > now]
    if value > last.value:
        # Round to a tenth of the window, which bounds the list and the changes to the history.
        step = rule.window / 10
        at = math.ceil(now / step) * step
        earlier = rises.pop()[1] if rises and rises[-1][0] == at else 0
        rises.append((at, earlier + value - last.value))
    return Tally(value, tuple(rises))


def tripped_until(counted: Tally, rule: Threshold) -> float:
    total = 0
    for at, rise in reversed(counted.rises):
        total += rise
        if total >= rule.rise:
            return at + rule.window
    return 0.0
