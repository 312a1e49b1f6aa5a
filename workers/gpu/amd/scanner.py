"""Finds the AMD GPUs that the [[amd_gpu]] tables select, and asks for a worker for each."""

from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

from devwarden.proto.devices import Offer, Skipped
from devwarden.proto.facts import KernelLog, Shortfall
from devwarden.proto.kinds.amd_gpu import DRIVER, VENDOR, AmdSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.problems import Problem
from devwarden.proto.settings import AmdGpu, PciSelector
from devwarden.workers.gpu.amd.offers import CardSpec, resource
from devwarden.workers.host import events, pci, sysfs
from devwarden.workers.runtime.base import Scanner

# The PCI class of an MI300 is that of a processing accelerator, and not that of a display.
_CLASSES = "03", "12"


def _matches(selector: PciSelector, address: str, device_id: str) -> bool:
    spellings = (
        (selector.pci_addresses, (address, address.removeprefix("0000:"))),
        (selector.device_ids, (device_id, f"0x{device_id}")),
    )
    return all(
        any(fnmatchcase(text, glob.lower()) for text in texts for glob in globs)
        for globs, texts in spellings
        if globs
    )


def _objection(table: AmdGpu, address: str, device_id: str) -> str:
    if table.exclude != PciSelector() and _matches(table.exclude, address, device_id):
        return "[[amd_gpu]] exclude matches it"
    return (
        "" if _matches(table.select, address, device_id) else "[[amd_gpu]] select does not match it"
    )


def _other_use(function: str) -> str:
    """Return how the card is kept from amdgpu, or ""."""
    driver = sysfs.link_name(f"{function}/driver")
    return f"it is bound to {driver}" if driver not in ("", DRIVER) else pci.reserved(function)


class AmdScanner(Scanner[AmdSpec]):
    """A card's ID is its PCI address, so even one that has never had a driver gets a worker."""

    def __init__(self, host: Host, spec: AmdSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._bus = pci.Bus(self.tree, host.interval, _CLASSES)
        self._found: list[str] = []
        events.on_uevent(self, lambda event: event.get("SUBSYSTEM") == "pci")

    def probe(self) -> Report:
        tables, units, skipped, counts = self.spec.tables, [], [], Counter[AmdGpu]()
        for address, function in self._cards().items():
            device_id = sysfs.hex_id(f"{function}/device")
            objections = [_objection(table, address, device_id) for table in tables]
            unwanted = "; ".join(dict.fromkeys(objections)) if all(objections) else ""
            if why := _other_use(function) or unwanted:
                skipped.append(Skipped(address, address, why, pci_address=address))
                continue
            table = tables[objections.index("")]
            counts[table] += 1
            spec = CardSpec(table, address, function, device_id, sysfs.location(function))
            worker, needs = "gpu.amd.card:AmdCardWorker", (KernelLog.topic_of(),)
            units.append(Unit(f"amd/{address}", worker, spec, needs, clears=True))
        # Under the mixed names, only the cards know which resources there are.
        declared = (Offer(resource(t)) for t in tables if t.naming == "single" or not counts[t])
        short = [
            f"{table.resource} has {counts[table]} cards, not the {table.expected} expected"
            for table in tables
            if counts[table] < table.expected
        ]
        return Report(
            tuple(declared),
            tuple(skipped),
            tuple(units),
            tuple(
                Problem("resource", f"{text}; see `devwarden discover` and `lspci`")
                for text in short
            ),
            facts=(Shortfall("; ".join(short)),),
        )

    def _cards(self) -> dict[str, str]:
        """Return each card's resolved folder, by its address."""
        # The bus is listed seldom and without VFs, so the driver is asked too, and what it has
        # let go of is remembered.
        bound = sysfs.names(self.tree.path(f"/sys/bus/pci/drivers/{DRIVER}"))
        on_bus = (address for address, _ in self._bus.gpus(VENDOR))
        addresses = sorted({*filter(sysfs.PCI_ADDRESS.fullmatch, bound), *on_bus, *self._found})
        links = {each: f"{self._bus.folder}/{each}" for each in addresses}
        cards = {each: folder for each, link in links.items() if (folder := sysfs.follow(link))}
        self._found = list(cards)
        return cards
