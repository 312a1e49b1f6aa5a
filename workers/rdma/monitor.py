"""Watches the ports of one HCA, and says what condition it is in."""

import errno
import math
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from devwarden.proto.settings import LinkRules, Rdma
from devwarden.proto.status import Sample
from devwarden.workers.adapter.link_rules import PortHistory, damp, width_findings
from devwarden.workers.host import sysfs
from devwarden.workers.host.counters import Tally, Threshold, tally, tripped_until
from devwarden.workers.rdma import quality
from devwarden.workers.rdma.condition import Condition
from devwarden.workers.rdma.hca import Hca
from devwarden.workers.rdma.layout import CLASS
from devwarden.workers.rdma.quality import ACTIVE, Port
from devwarden.workers.runtime import health
from devwarden.workers.runtime.health import HealthFinding

# A query takes a port's number, and returns its state and its physical state.
Query = Callable[[int], tuple[int, int]]

COUNTER_RETRY = 60.0
# The PCIe link's width is read once in this many readings of the ports.
_WIDTH_EVERY = 8
# This maps a counter to its metric, the help text and what one count is worth.
_TRAFFIC = {
    "port_xmit_data": ("port_transmit_bytes_total", "Bytes sent by the port", 4),
    "port_rcv_data": ("port_receive_bytes_total", "Bytes received by the port", 4),
    "port_xmit_packets": ("port_transmit_packets_total", "Packets sent by the port", 1),
    "port_rcv_packets": ("port_receive_packets_total", "Packets received by the port", 1),
}


def _leading_number(text: str) -> float:
    """Return the number that starts "4: ACTIVE" or "2.5 Gb/sec (1X SDR)", or -1 if none does."""
    try:
        return float(text.partition(" ")[0].partition(":")[0])
    except ValueError:
        return -1


class Monitor:
    def __init__(self, tree: sysfs.Tree, histories: dict[str, PortHistory]) -> None:
        # The keys are port numbers, as text because this is stored as JSON.
        self.histories = histories
        self.read_at = -math.inf
        self.read_by: LinkRules | None = None
        self._tree = tree
        self._query: Query
        self._ports: list[Port] = []
        self._rate = 0.0
        # The pair holds the PCIe lanes in use and the most that both ends have; 0 means unknown.
        self._lanes, self._readings = (0, 0), 0
        self._tallies: dict[tuple[int, str], Tally] = {}
        # This says when to retry each counter that could not be read.
        self._unreadable: dict[tuple[int, str], float] = {}
        # This caches, by resource, the last condition and the inputs that it was judged from.
        self._judged: dict[str, tuple[object, Condition]] = {}

    def read(self, hca: Hca, table: Rdma, now: float, query: Query | None = None) -> None:
        """Read the ports, by default in sysfs, and add to their histories by this table's rules."""
        self._query = query or partial(self._query_sysfs, hca)
        # Flaps and error counters belong to the physical link, and each read is a firmware command.
        rules = {} if hca.is_vf_or_sf else quality.counter_rules(table.link)
        self._ports = [self._read_port(hca, n, rules, now) for n in hca.ports]
        self.read_at, self.read_by = now, table.link
        if hca.is_vf_or_sf:
            self.histories = {}
            return
        if hca.role == "pf" and self._readings % _WIDTH_EVERY == 0:
            self._lanes = sysfs.lanes(self._tree.path(hca.device))
        self._readings += 1
        for port in self._ports:
            self._remember(port, table, rules, now)

    def same_states(self) -> bool:
        """Return whether each port is still in its last read state. The query may raise."""
        return all(self._query(port.number)[0] == port.state for port in self._ports)

    def judge(self, table: Rdma, method: str) -> Condition:
        """Return the condition that the last reading gives under a table's rules."""
        inputs = self._ports, dict(self.histories), self._lanes, table, method
        last = self._judged.get(table.resource)
        if not last or inputs != last[0]:
            last = self._judged[table.resource] = inputs, self._judge(table, method)
        return last[1]

    @property
    def all_down(self) -> bool:
        return all(port.state != ACTIVE for port in self._ports)

    def forget(self) -> None:
        self.histories, self._tallies = {}, {}

    def next_change(self, now: float) -> float:
        """Return when time alone could change the condition. Only a reading clears past times."""
        histories = self.histories.values()
        holds = (h.held_until for h in histories)
        windows = (at for h in histories for at in h.tripped.values())
        return min((at for at in (*holds, *windows) if at > now), default=math.inf)

    def samples(self, hca: Hca, now: float) -> Iterator[Sample]:
        for port in self._ports:
            labels = {"device": hca.name, "port": str(port.number)}
            yield Sample("port_state", "The port's state; 4 is ACTIVE", labels, port.state)
            yield Sample("port_rate_bytes_per_second", "The link's rate", labels, port.rate * 125e6)
            for counter, value in port.counters.items():
                named = labels | {"counter": counter}
                yield Sample("port_errors_total", "The port's error counters", named, value)
            for counter, (name, text, worth) in _TRAFFIC.items() if hca.role != "vf" else ():
                if (count := self._read_counter(hca, port.number, counter, now)) is not None:
                    yield Sample(name, text, labels, float(count * worth))

    def _folder(self, hca: Hca, port: int) -> str:
        return self._tree.path(f"{CLASS}/{hca.name}/ports/{port}")

    def _query_sysfs(self, hca: Hca, port: int) -> tuple[int, int]:
        folder = self._folder(hca, port)
        state = int(_leading_number(sysfs.read_strictly(f"{folder}/state")))
        physical = 0 if state == ACTIVE else _leading_number(sysfs.read(f"{folder}/phys_state"))
        return state, int(physical)

    def _read_port(self, hca: Hca, number: int, rules: dict[str, Threshold], now: float) -> Port:
        state, physical = self._query(number)
        if state != ACTIVE:
            return Port(number, state, physical)
        rate = max(_leading_number(sysfs.read(f"{self._folder(hca, number)}/rate")), 0)
        values = ((name, self._read_counter(hca, number, name, now)) for name in rules)
        return Port(number, state, physical, rate, {n: v for n, v in values if v is not None})

    def _read_counter(self, hca: Hca, port: int, name: str, now: float) -> int | None:
        if now < self._unreadable.get((port, name), 0):
            return None
        retry = COUNTER_RETRY
        for group in ("counters", "hw_counters"):
            try:
                text = sysfs.read_strictly(f"{self._folder(hca, port)}/{group}/{name}")
                return int(text) if text else None
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                # Never retry after EINVAL, which the kernel logs each time, or "N/A (no PMA)".
                if getattr(error, "errno", errno.EINVAL) == errno.EINVAL:
                    retry = math.inf
                break
        self._unreadable[port, name] = now + retry
        return None

    def _remember(self, port: Port, table: Rdma, rules: dict[str, Threshold], now: float) -> None:
        last = self.histories.get(str(port.number)) or PortHistory()
        tripped = {name: until for name, until in last.tripped.items() if until > now}
        drops = 0
        for name, value in port.counters.items():
            before = self._tallies.get((port.number, name))
            if before and before.value == value:
                continue
            self._tallies[port.number, name] = after = tally(before, value, rules[name], now)
            if (until := tripped_until(after, rules[name])) > now:
                tripped[name] = until
            if name == "link_downed" and before:
                drops = max(value - before.value, 0)
        history = damp(last, port.state == ACTIVE, drops, table.link.flaps, now)
        self.histories[str(port.number)] = replace(history, tripped=tripped)

    def _judge(self, table: Rdma, method: str) -> Condition:
        faults, warnings, good = [], [], []
        for port in self._ports:
            history = self.histories.get(str(port.number)) or PortHistory()
            found = list(quality.findings(port, history, table.link))
            warnings += health.warnings(found)
            if failures := health.failures(found):
                faults.append((port, health.summed(found)._replace(text=failures[0])))
            else:
                good.append(port.number)
        failed = []
        if not good or (faults and table.ports == "all"):
            failed = [each for _, each in faults] or [HealthFinding("fail", "it has no ports")]
        else:
            # A second port is often uncabled, so warn only of an active port that fails a rule.
            warnings += [each.text for port, each in faults if port.state == ACTIVE]
        found = list(width_findings(*self._lanes, table.link))
        warnings += health.warnings(found)
        _, fault, remedy, _ = health.summed(failed or found)
        # Its holder can still use any port that carries traffic.
        useless = bool(faults) and not good and all(each.useless for _, each in faults)
        rates = "+".join(f"{port.rate:g}" for port in self._ports if port.rate)
        stuck = ", ".join(name for port in self._ports for name in quality.saturated(port))
        details = {"probe": method, "link": rates and f"{rates} Gb/s", "saturated": stuck}
        details = {name: text for name, text in details.items() if text}
        self._rate = max((port.rate for port in self._ports), default=0) or self._rate
        unplugged = bool(fault and faults) and all(port.unplugged for port, _ in faults)
        condition = Condition(fault, tuple(warnings), details, tuple(good), rate=self._rate)
        return replace(condition, unplugged=unplugged, remedy=remedy, useless=useless)
