"""Says which IRQs may be on exclusive CPUs, and logs the moves of the others."""

import os
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from devwarden.proto import cpulist
from devwarden.proto.grouping import grouped
from devwarden.proto.isolation import Order
from devwarden.proto.text import printable
from devwarden.workers.cpu.isolation.plan import Cpus
from devwarden.workers.host import pci, sysfs
from devwarden.workers.host.sysfs import Tree

# A move is an IRQ's number, the CPUs that it was on, and those that it is on now.
Move = tuple[int, Cpus, Cpus]


def _handlers(tree: Tree, irq: int) -> list[str]:
    """Return an IRQ's names, as the last column of /proc/interrupts has them."""
    folder = tree.path(f"/proc/irq/{irq}")
    return [name for name in sysfs.names(folder) if os.path.isdir(f"{folder}/{name}")]


def _of_function(tree: Tree, address: str) -> list[int]:
    """Return a PCI function's IRQs, whichever driver has them, also if that is vfio-pci."""
    folder = tree.path(f"{pci.DEVICES}/{address}")
    if vectors := sysfs.names(f"{folder}/msi_irqs"):
        return list(map(int, vectors))
    # Several devices can share a legacy line.
    line = int(sysfs.read(f"{folder}/irq") or 0)
    return [line] if line and len(_handlers(tree, line)) == 1 else []


def of_pods(tree: Tree, order: Order) -> dict[int, Cpus]:
    """Return the IRQs of held devices, each with the CPUs of the pod that holds the device."""
    held = (each for each in order.irq_cpus if sysfs.PCI_ADDRESS.fullmatch(each))
    return {irq: frozenset(order.irq_cpus[a]) for a in held for irq in _of_function(tree, a)}


def exempt(tree: Tree, patterns: Collection[str], irqs: Iterable[int]) -> set[int]:
    """Return the IRQs whose number, name or PCI address matches a pattern."""

    def matches(*names: str) -> bool:
        # A name such as "vfio-msix[0](0000:3b:02.0)" does not match itself as a glob.
        pairs = ((name.lower(), pattern.lower()) for name in names for pattern in patterns)
        return any(name == pattern or fnmatchcase(name, pattern) for name, pattern in pairs)

    if not patterns:
        return set()
    addresses = (
        a for a in sysfs.names(tree.path(pci.DEVICES)) if matches(a, a.removeprefix("0000:"))
    )
    by_address = {irq for address in addresses for irq in _of_function(tree, address)}
    return {irq for irq in irqs if irq in by_address or matches(str(irq), *_handlers(tree, irq))}


def log(tree: Tree, moves: Iterable[Move]) -> None:
    """Log one line for all the IRQs that have made the same move."""
    for (old, new), alike in grouped(moves, lambda move: move[1:]).items():
        irqs = [irq for irq, _, _ in alike]
        names = ", ".join(_handlers(tree, irqs[0])) if len(irqs) == 1 else ""
        line = f"IRQ{'s' * (len(irqs) > 1)} {cpulist.render(irqs)} moved"
        line += f" from CPUs {cpulist.render(old)} to {cpulist.render(new)}"
        print(printable(f"{line} ({names})" if names else line))
