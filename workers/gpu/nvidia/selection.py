"""Which cards are served, and under which resource with how many slots."""

from fnmatch import fnmatchcase

from msgspec import Struct

from devwarden.proto.settings import GpuSelector, Nvidia
from devwarden.workers.gpu.nvidia.nvml import Identity


class Slicing(Struct, frozen=True):
    resource: str
    slots: int


def matches(selector: GpuSelector, card: Identity) -> bool:
    """Match a card. A PCI address may lack its domain, or have NVIDIA's eight digits there."""
    spellings = {
        "uuids": [card.uuid],
        "models": [card.model],
        "pci_addresses": [card.address, f"0000{card.address}", card.address.removeprefix("0000:")],
    }
    return all(
        any(fnmatchcase(text.lower(), glob.lower()) for text in texts if text for glob in globs)
        for key, texts in spellings.items()
        if (globs := getattr(selector, key))
    )


def objection(table: Nvidia, card: Identity) -> str:
    """Return why the card is left out, or "". Without a UUID, `select` tests only the address."""
    if table.exclude != GpuSelector() and matches(table.exclude, card):
        return "[nvidia] exclude matches it"
    by_address = GpuSelector(pci_addresses=table.select.pci_addresses if card.address else ())
    if not matches(table.select if card.uuid else by_address, card):
        return "[nvidia] select does not match it"
    return ""


def resource_and_slots(table: Nvidia, card: Identity) -> tuple[str, int]:
    for own in table.cards:
        if matches(own.select, card):
            return own.resource or table.resource, own.slots or table.slots
    return table.resource, table.slots
