"""What the kernel's log and the PCI bus say of one card. None of it needs NVML."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from devwarden.proto.facts import KernelLog
from devwarden.proto.kernel_log import KernelEvent
from devwarden.workers.gpu.nvidia import catalogue
from devwarden.workers.gpu.nvidia.memo import Memo
from devwarden.workers.gpu.nvidia.nvml import recovery_fault
from devwarden.workers.host import pci, sysfs
from devwarden.workers.host.kernel_faults import KernelFaults
from devwarden.workers.runtime.base import Worker
from devwarden.workers.runtime.health import NO_FAULT, HealthFinding, first

_OFF_THE_BUS = HealthFinding(
    "fail", "lost: it no longer answers on the PCI bus; reset it or reboot", "reboot", useless=True
)
_WIPED = HealthFinding(
    "fail", "its PCI settings have been wiped, as when it falls off the bus and returns; reset it"
)
_UNBOUND = HealthFinding("fail", "its driver has been unbound from it; see `dmesg`", useless=True)
# These are NVIDIA's ID in a card's PCI header, and a bit of the command register there.
_VENDOR, _MEMORY_ON = b"\xde\x10", 0x2


def _is_wiped(function: str) -> bool:
    """Return whether a card has turned off the memory through which its driver reaches it.

    A lost card's link can come back by itself, and then only this shows the loss.
    """
    try:
        header = sysfs.read_bytes(f"{function}/config", 6)
    except OSError:
        return False
    # The test of the vendor leaves out a VF, which reads all ones there and never has this bit.
    return header[:2] == _VENDOR and not int.from_bytes(header[4:], "little") & _MEMORY_ON


class KernelWatch:
    def __init__(self, worker: Worker[Any], memo: Memo) -> None:
        self.pcie, self.heard = KernelFaults(worker, memo.pcie), memo.heard
        self.findings: list[HealthFinding] = []
        self._worker = worker
        # The log may have been followed for longer than this card, as when it was excluded.
        self.watched_since = -math.inf if memo.card else math.inf
        self._announced = self._bus_fault = NO_FAULT

    def new_lines(self, function: str, *, with_old: bool) -> Iterator[KernelEvent]:
        """Take in PCIe's errors, and yield each line about the card or an NVSwitch once.

        `function` is the card's resolved folder. Without `with_old`, it stops at an old line.
        """
        self.pcie.update([function], since=self.watched_since)
        self.findings = [*self.pcie.findings(function)]
        log, address = self._worker.fact(KernelLog) or KernelLog(), function.rpartition("/")[2]
        for line in (each for each in log.events if each.serial > self.heard):
            is_own = line.address == address and line.kind in ("xid", "off_the_bus")
            if not (is_own or line.kind == "sxid"):
                continue
            old = line.old or line.time < self.watched_since
            if old and not with_old:
                return
            self.heard = line.serial
            if not old and (action := catalogue.recovery_action(line.code, line.text)) is not None:
                self._announced = recovery_fault(action)
            yield replace(line, old=old)

    def clear(self, function: str) -> None:
        self.pcie.clear(function)
        self.findings = []

    def note_rebinding(self) -> None:
        self._announced = NO_FAULT
        self.pcie.look_soon()

    def look_at_bus(self, function: str, *, was_bound: bool) -> None:
        is_awake = not pci.asleep(function)
        if is_awake and pci.off_the_bus(function):
            self._bus_fault = _OFF_THE_BUS
        elif not pci.binding(function):
            # A hot-plug slot removes a card whose link goes down, and leaves no `config` to read.
            self._bus_fault = _UNBOUND if was_bound else NO_FAULT
        else:
            self._bus_fault = _WIPED if is_awake and _is_wiped(function) else NO_FAULT

    def stand_in_fault(self) -> HealthFinding:
        """Return the fault that NVML would find, if it were open."""
        return first(self._bus_fault, self._announced)

    def forget_stand_in_fault(self) -> None:
        self._announced = self._bus_fault = NO_FAULT
