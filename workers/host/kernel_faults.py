"""What the kernel's log and PCIe's error counters say against the functions of one card.

A failure lasts until the kernel says that it has recovered, the card's driver is bound anew, or an
operator clears it. Everything else is a warning for ten minutes. NVIDIA's own events are left to
that kind's workers, which find them in the same `KernelLog`.
"""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Remedy
from devwarden.proto.facts import KernelLog
from devwarden.proto.kernel_log import KernelEvent, KernelEventKind
from devwarden.workers.host import pci
from devwarden.workers.host.aer import AerCounters, with_bridges
from devwarden.workers.runtime.base import Worker
from devwarden.workers.runtime.health import HealthFinding, advice

WARNING_LASTS = 600.0
# The drivers' bindings are read once in the first number of polls, and the counters in the second.
_LOOK_EVERY, _COUNT_EVERY = 4, 16
_RESEAT = "if it recurs, reseat the card"
# An event reads the same from the log and from a counter, so one that both tell of counts once.
_WARNINGS: dict[KernelEventKind, str] = {
    "pcie_corrected": f"corrected PCIe errors at {{}}; {_RESEAT}",
    "pcie_nonfatal": f"a non-fatal PCIe error at {{}}; {_RESEAT}",
    "pcie_fatal": f"it has had a fatal PCIe error at {{}}; {_RESEAT}",
    "firmware_failed": "the firmware of {} has had a fault; see `dmesg`",
    "command_timeout": "the firmware of {} was late with a command; see `dmesg`",
    "low_power": "the PCIe slot of {} gives too little power",
    "overheated": "{} is too hot; check its cooling",
    "transmit_timeout": "a transmit queue of {} has timed out; see `dmesg`",
}
_RESET = "drain the card, reset it, then `devwarden undrain --clear`; or reboot"
_FAILURES: dict[KernelEventKind, str] = {
    "pcie_fatal": "a fatal PCIe error at {}",
    "pcie_not_recovered": "the kernel could not recover from a PCIe error at {}",
    "firmware_failed": "the firmware of {} has failed",
    "command_timeout": "the firmware of {} does not answer commands",
}
_UNCORRECTED = "pcie_nonfatal", "pcie_fatal"
# Each of these events ends some kinds of failure.
_ENDS: dict[KernelEventKind, tuple[KernelEventKind, ...]] = {
    "pcie_recovered": ("pcie_fatal", "pcie_not_recovered"),
    "firmware_started": ("firmware_failed", "command_timeout"),
    "command_completed": ("command_timeout",),
}


class KernelMemo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    # The events up to this serial number have been dealt with.
    seen: int = -1
    failures: tuple[KernelEvent, ...] = ()
    # These only warn.
    recent: tuple[KernelEvent, ...] = ()
    # This holds `pci.binding` of each physical function, by its address.
    bindings: dict[str, int] = {}


class KernelFaults:
    """Belongs to a card's worker, whose unit must need the topic of `KernelLog`."""

    def __init__(self, worker: Worker[Any], memo: KernelMemo) -> None:
        self.memo = memo
        self._worker = worker
        self._counters = AerCounters()
        self._look_at = self._count_at = 0.0
        # A new worker waits for the log, since a fault may have come before it started.
        self._wait = worker.host.deadline / 3
        self._log: KernelLog | None = None
        # The memo's `seen` is stored only when it matters, and this is always up to date.
        self._seen = memo.seen

    def update(
        self, physical: Collection[str], others: Iterable[str] = (), since: float = -math.inf
    ) -> None:
        """Take in what has happened. Call this after new facts, and at least every few polls.

        The arguments are the resolved folders of the card's physical functions, and of its VFs.
        A line is old if it came before `since`, when the card was first watched.
        """
        log = self._worker.await_fact(KernelLog, self._wait)
        self._wait, now = 0.0, time.monotonic()
        if log is self._log and now < self._look_at:
            return
        self._log = log
        self._look_at = now + (_LOOK_EVERY - 0.5) * self._worker.host.interval
        news = [event for event in log.events if event.serial > self._seen] if log else []
        paths = [with_bridges(function) for function in (*physical, *others)] if news else []
        for event in news:
            self._seen = event.serial
            if related := {each for path in paths if event.address in path for each in path}:
                self._take(replace(event, old=event.old or event.time < since), related)
        if news or now >= self._count_at:
            self._count_at = now + (_COUNT_EVERY - 0.5) * self._worker.host.interval
            for address, kind in self._counters.risen(physical):
                self._warn_of(KernelEvent(self._seen, now, address, kind))
        if log:
            self._follow_bindings(physical)
        if any(now >= event.time + WARNING_LASTS for event in self.memo.recent):
            recent = tuple(e for e in self.memo.recent if now < e.time + WARNING_LASTS)
            self.memo = replace(self.memo, recent=recent)

    def look_soon(self) -> None:
        """Have the next update read the counters and the bindings, whether or not they are due."""
        self._look_at = self._count_at = 0.0

    def findings(self, *functions: str) -> Iterator[HealthFinding]:
        """Judge a function by its resolved folder. For a VF, give its PF's folder too."""
        path = _addresses(functions)
        failures = [event for event in self.memo.failures if event.address in path]
        # The first failure is the cause, and the others follow from it.
        for event in failures[:1]:
            kinds, fix = {e.kind for e in failures}, advice(_RESET, self._worker.host.repairs)
            text = f"{_FAILURES[event.kind].format(event.address)}; {fix}"
            # The kernel gives up only after it has reset the link, which is more than we can do.
            remedy: Remedy = "reboot" if "pcie_not_recovered" in kinds else "reset"
            # A command can time out while traffic flows, since that bypasses the firmware.
            yield HealthFinding("fail", text, remedy, useless=kinds != {"command_timeout"})
        for event in () if failures else self.memo.recent:
            if event.address in path:
                yield HealthFinding("warn", _WARNINGS[event.kind].format(event.address))

    def clear(self, *functions: str) -> None:
        """Forget what has happened to these functions, and to the bridges above them."""
        path = _addresses(functions)
        failures = tuple(event for event in self.memo.failures if event.address not in path)
        recent = tuple(event for event in self.memo.recent if event.address not in path)
        self.memo = replace(self.memo, seen=self._seen, failures=failures, recent=recent)

    def _take(self, event: KernelEvent, related: set[str]) -> None:
        """Apply one event. `related` are the addresses above and below its own."""
        before = self.memo
        if ended := _ENDS.get(event.kind):
            # The kernel recovers all that is below a bridge, and names only that bridge.
            where = related if event.kind == "pcie_recovered" else {event.address}
            over = [
                each for each in before.failures if each.kind in ended and each.address in where
            ]
            self.memo = replace(before, failures=tuple(e for e in before.failures if e not in over))
            for each in over:
                self._warn_of(replace(each, time=event.time))
        elif event.kind in _FAILURES and not event.old and not self._is_harmless(event, related):
            if not any(_is_repeat(each, event) for each in before.failures):
                self.memo = replace(before, failures=(*before.failures, event))
        elif not event.old or event.kind in _FAILURES:
            # Some healthy machines log warnings at each boot, so old ones are left out.
            self._warn_of(event)
        if self.memo != before or event.old:  # The next worker might not know that it is old.
            self.memo = replace(self.memo, seen=event.serial)

    def _is_harmless(self, event: KernelEvent, related: set[str]) -> bool:
        """Return whether this is a failed recovery from an error that did not stop the device.

        The kernel says so of each non-fatal error if a driver, such as NVIDIA's, has no handler.
        """
        errors = (e for e in (self._log or KernelLog()).events if e.address in related)
        latest = [each.kind for each in errors if each.kind in _UNCORRECTED][-1:]
        return event.kind == "pcie_not_recovered" and latest == ["pcie_nonfatal"]

    def _warn_of(self, event: KernelEvent) -> None:
        recent = self.memo.recent
        last = max((each.time for each in recent if _is_repeat(each, event)), default=-math.inf)
        # A warning that goes on is renewed seldom, since each renewal is stored.
        if event.kind in _WARNINGS and event.time > last + WARNING_LASTS / 10:
            kept = (event if _is_repeat(each, event) else each for each in recent)
            self.memo = replace(self.memo, recent=tuple(dict.fromkeys((*kept, event))))

    def _follow_bindings(self, physical: Collection[str]) -> None:
        """Forget the failures of a function whose driver has been bound anew."""
        for function in physical:
            address, binding = function.rpartition("/")[2], pci.binding(function)
            if binding and binding != (last := self.memo.bindings.get(address)):
                self.memo = replace(self.memo, bindings=self.memo.bindings | {address: binding})
                if last:
                    self.clear(function)


def _addresses(functions: Iterable[str]) -> set[str]:
    """Return the PCI addresses of these functions, and of the bridges above them."""
    return {address for function in functions for address in with_bridges(function)}


def _is_repeat(one: KernelEvent, other: KernelEvent) -> bool:
    return (one.address, one.kind) == (other.address, other.kind)
