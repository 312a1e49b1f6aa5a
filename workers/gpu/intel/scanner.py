"""Finds the DRM cards that the [[intel_gpu]] tables select, and asks for a worker for each."""

from typing import Any

from msgspec.structs import replace

from devwarden.proto.devices import Offer, Skipped
from devwarden.proto.kinds import IntelSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.settings import IntelGpu
from devwarden.proto.worker_classes import WorkerClass
from devwarden.workers.gpu.intel import drm
from devwarden.workers.gpu.intel.card import SURVIVABILITY, CardSpec, resource
from devwarden.workers.host import events, sysfs
from devwarden.workers.runtime.base import Scanner, recall


def objection(table: IntelGpu, card: drm.Card) -> str:
    """Why the table does not select the card, or ""."""
    if card.vendor != table.vendor:
        return f"its vendor is {card.vendor or 'unknown'}, not {table.vendor}"
    if card.device_id in table.deny_ids:
        return f"its device ID {card.device_id} is in deny_ids"
    if table.allow_ids and card.device_id not in table.allow_ids:
        return f"its device ID {card.device_id} is not in allow_ids"
    if "{driver}" in table.resource and not card.driver:
        return f"it has no driver to name in {table.resource}"
    return ""


class IntelScanner(Scanner[IntelSpec]):
    """Asks for a worker for each selected card, also while the card has no driver."""

    spec_type = IntelSpec

    def __init__(self, host: Host, spec: IntelSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        # The cards that have a worker, by key.
        self._known = recall(memo, dict[str, drm.Card]) or {}
        events.on_uevent(self, lambda event: event.get("SUBSYSTEM") in ("drm", "pci"))

    def probe(self) -> Report:
        cards, skipped = self._survey()
        units = []
        self._known = {}
        for card in cards:
            objections = [objection(table, card) for table in self.spec.tables]
            if all(objections):
                skipped.append(drm.skipped(card, "; ".join(dict.fromkeys(objections))))
                continue
            table = self.spec.tables[objections.index("")]
            spec = CardSpec(table, card)
            units.append(Unit(f"intel/{card.key}", WorkerClass.INTEL_CARD, spec, subject=card.name))
            self._known[card.key] = card
        declared = [
            Offer(resource(table, ""))
            for table in self.spec.tables
            if self.spec.configured and "{driver}" not in table.resource
        ]
        return Report(tuple(declared), tuple(skipped), tuple(units), memo=self._known or None)

    def _survey(self) -> tuple[list[drm.Card], list[Skipped]]:
        """A card that has lost its driver keeps its worker, which can then say so."""
        cards = {card.key: card for card in drm.cards(self.tree)}
        taken = {card.name for card in cards.values()}
        skipped = {}
        for key, old in self._known.items():
            if key in cards:
                if not cards[key].driver:
                    cards[key] = replace(cards[key], driver=old.driver)
            elif sysfs.is_folder(old.function):
                driver = sysfs.link_name(f"{old.device}/driver")
                if "vfio" in driver:
                    skipped[key] = Skipped(old.name, key, f"it is now bound to {driver}")
                elif old.name in taken:
                    skipped[key] = Skipped(key, key, f"another card is now {old.name}")
                else:
                    cards[key] = old
        # A card that boots into survivability mode gets no DRM card, and so has no ID.
        bound = self.tree.path("/sys/bus/pci/drivers/xe")
        for key in filter(sysfs.PCI_ADDRESS.fullmatch, sysfs.names(bound)):
            if key not in cards and drm.in_survivability_mode(f"{bound}/{key}"):
                skipped[key] = Skipped(key, key, SURVIVABILITY, pci_address=key, failed=True)
        return list(cards.values()), list(skipped.values())
