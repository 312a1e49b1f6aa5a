"""Link quality: flaps, error counters and the rate, judged from a port's history and a clock."""

from collections.abc import Iterator

from msgspec import Struct

from devwarden.proto.settings import LinkRules
from devwarden.workers.adapter.link_rules import PortHistory, flap_findings, rate_findings
from devwarden.workers.host.counters import Threshold
from devwarden.workers.runtime.health import HealthFinding

ACTIVE = 4


DEFAULT_COUNTERS = {
    "link_downed": Threshold(),
    "excessive_buffer_overrun_errors": Threshold(),
    "local_link_integrity_errors": Threshold(),
    "symbol_error": Threshold(rise=121, window=3600),
}
# InfiniBand's narrow counters saturate at these values.
_CEILINGS = {
    "link_downed": 255,
    "link_error_recovery": 255,
    "symbol_error": 65535,
    "port_rcv_errors": 65535,
    "excessive_buffer_overrun_errors": 15,
    "local_link_integrity_errors": 15,
}
_DOWN, _TRAINING, _ACTIVE_DEFER = 1, 4, 5
_STATES = {0: "NOP", 1: "DOWN", 2: "INIT", 3: "ARMED", 5: "ACTIVE_DEFER"}
_STATE_HINTS = {2: "no subnet manager?", 3: "the subnet manager has not finished"}
_PHYSICAL_HINTS = {
    2: "no link; check the cable and the switch port",
    3: "disabled, or its netdev is down",
    4: "the link does not train; check the cable",
    6: "recovering from a link error",
}


class Port(Struct, frozen=True):
    number: int
    state: int
    physical: int = 0
    # The rate is in Gb/s, and 0 when unknown.
    rate: float = 0.0
    counters: dict[str, int] = {}

    @property
    def unplugged(self) -> bool:
        """Return whether it is down, and not training or recovering, which would need a cable."""
        return self.state <= _DOWN and self.physical < _TRAINING


def counter_rules(rules: LinkRules) -> dict[str, Threshold]:
    merged = dict(DEFAULT_COUNTERS)
    for name, rule in rules.counters.items():
        usual = merged.get(name) or Threshold()
        merged[name] = Threshold(rule.rise or usual.rise, rule.window or usual.window, rule.action)
    return {name: rule for name, rule in merged.items() if rule.action != "off"}


def findings(port: Port, history: PortHistory, rules: LinkRules) -> Iterator[HealthFinding]:
    name = f"port {port.number}"
    yield from flap_findings(name, history, rules)
    if port.state != ACTIVE:
        hint = _STATE_HINTS.get(port.state) or _PHYSICAL_HINTS.get(port.physical)
        state = f"{name} {_STATES.get(port.state, 'in an unknown state')}"
        # A port defers while its link recovers, and its connections outlast that.
        useless = port.state != _ACTIVE_DEFER
        yield HealthFinding("fail", f"{state}: {hint}" if hint else state, "inspect", useless)
        return
    yield from rate_findings(name, port.rate, rules)
    for counter, rule in counter_rules(rules).items():
        if counter in history.tripped:
            what = f"{counter} rose by {rule.rise} or more within {rule.window:g} s"
            yield HealthFinding(rule.action, f"{name} {what}: check the cable", "wait")
    for counter, value in saturated(port).items():
        # This counter can read 15 on every port of a healthy mlx5 node, so it gets no warning.
        if counter != "excessive_buffer_overrun_errors":
            what = f"{counter} is saturated at {value}"
            yield HealthFinding("warn", f"{name} {what}: reset it with perfquery -R")


def saturated(port: Port) -> dict[str, int]:
    """Return the counters that can rise no further, and so tell nothing."""
    return {name: value for name, value in port.counters.items() if value == _CEILINGS.get(name)}
