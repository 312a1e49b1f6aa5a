"""The link rules that apply to any port: flaps, the rate and the PCIe link's width."""

import math
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.settings import FlapRule, LinkRules
from devwarden.workers.runtime.health import HealthFinding


class PortHistory(Struct, frozen=True):
    """A port's history, which outlives the worker. Times are monotonic, so they span one boot."""

    active: bool = False
    drops: tuple[float, ...] = ()
    damped: bool = False
    # These say how long the present or last damping lasts, and since when the port has been steady.
    hold: float = 0.0
    steady_since: float = 0.0
    # This says until when each counter's rule stays tripped.
    tripped: dict[str, float] = {}

    @property
    def held_until(self) -> float:
        """Return when the hold of a link that was flapping ends, or infinity if none is running."""
        return self.steady_since + self.hold if self.damped and self.active else math.inf


def damp(
    last: PortHistory, active: bool, unseen_drops: int, rule: FlapRule, now: float
) -> PortHistory:
    """Update a port's flap damping. `unseen_drops` came and went between two probes."""
    fresh = 1 if last.active and not active else unseen_drops if last.active else 0
    drops = (*(at for at in last.drops if at + rule.window > now), *[now] * min(fresh, rule.count))
    new = replace(last, active=active, drops=drops[-rule.count :])
    if last.damped:
        if active and (fresh or not last.active):
            return replace(new, steady_since=now)
        if active and now >= last.held_until:
            return replace(new, damped=False, drops=())
    elif len(drops) >= rule.count and rule.action != "off":
        relapse = last.hold and now < last.steady_since + last.hold + rule.max_hold
        hold = min(last.hold * 2 if relapse else rule.hold, max(rule.max_hold, rule.hold))
        return replace(new, damped=True, hold=hold, steady_since=now)
    return new


def flap_findings(name: str, history: PortHistory, rules: LinkRules) -> Iterator[HealthFinding]:
    if history.damped:
        what = f"{rules.flaps.count} drops within {rules.flaps.window:g} s"
        fix = f"check the cable; it must stay up for {history.hold:g} s"
        yield HealthFinding(rules.flaps.action, f"{name} is flapping ({what}): {fix}", "wait")


def rate_findings(name: str, rate: float, rules: LinkRules) -> Iterator[HealthFinding]:
    if 0 < rate < rules.rate.expected:
        what = f"runs at {rate:g} Gb/s, not the expected {rules.rate.expected:g}"
        yield HealthFinding(
            rules.rate.action, f"{name} {what}: check the cable and the switch port"
        )


def width_findings(lanes: int, most: int, rules: LinkRules) -> Iterator[HealthFinding]:
    if 0 < lanes < (expected := rules.pcie_width.expected or most):
        narrow = f"its PCIe link has {lanes} lanes, not {expected}; reseat the card"
        yield HealthFinding(rules.pcie_width.action, narrow)
