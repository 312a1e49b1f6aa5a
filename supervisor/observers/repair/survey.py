"""Gathers the workers' devices into cards, with their faults and their holders."""

from collections.abc import Collection, Iterator

from msgspec import Struct, field

from devwarden.proto.devices import Device, natural
from devwarden.proto.kinds import is_hotplug
from devwarden.proto.repair_orders import Target
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.lockouts import card_of
from devwarden.supervisor.inventory.sources import UnitDevices
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.observers.repair.departures import Departures, pod_of
from devwarden.supervisor.observers.repair.node import LASTING, Card, Fault
from devwarden.supervisor.observers.repair.state import Pod


class _Found(Struct):
    """This has all that the units say of one card."""

    # Each device comes with its kind.
    devices: dict[str, tuple[str, Device]] = field(default_factory=dict)
    # These are the keys and names of its parts that are not offered, or have gone.
    others: dict[str, str] = field(default_factory=dict)
    faulty: dict[str, Device] = field(default_factory=dict)
    unplugged: list[Device] = field(default_factory=list)
    blind: bool = False
    present: bool = False

    def note(self, device: Device, unit: UnitDevices) -> None:
        """A card that has failed often hangs its worker too. Its last report then still counts."""
        is_blind = bool(unit.fault or unit.starting)
        self.blind, self.present = self.blind or is_blind, True
        is_known = not is_blind or (device.remedy in LASTING and not unit.starting)
        if device.fault and is_known and not device.set_aside:
            self.faulty.setdefault(device.key, device)

    @property
    def serial(self) -> str:
        return next((d.reset.serial for _, d in self.devices.values() if d.reset.serial), "")

    @property
    def peers(self) -> set[str]:
        return {peer for _, device in self.devices.values() for peer in device.reset.peers}


class Survey(Struct):
    """This class reads the workers' own words, over which no lockout has been laid."""

    inventory: Inventory
    record: Allocations
    drains: Drains
    history: History
    departures: Departures

    def cards(self, addresses: Collection[str], serials: Collection[str]) -> dict[str, Card]:
        """Return the cards with these addresses or serial numbers or a fault, and their peers."""
        found = self._find()
        wanted = {
            address
            for address, each in found.items()
            if each.faulty or address in addresses or (serials and each.serial in serials)
        }
        wanted.update(*(found[address].peers & found.keys() for address in wanted))
        movable = self._movable() if wanted else {}
        return {address: self._card(address, found[address], movable) for address in sorted(wanted)}

    def _movable(self) -> dict[str, set[Pod]]:
        """Return each device's pods, but not a bundle's, which would get the same device again."""
        pods: dict[str, set[Pod]] = {}
        for allocation in self.record.live():
            for share in (s for s in allocation.shares if s.hardware and s.sharing != "bundle"):
                pods.setdefault(share.key, set()).add(pod_of(allocation))
        return pods

    def _find(self) -> dict[str, _Found]:
        found: dict[str, _Found] = {}
        for unit in self.inventory.sources.by_unit.values():
            # No CPU is ever repaired, and those alone cannot be unplugged.
            for offer in (each for each in unit.offers if is_hotplug(each.resource.kind)):
                for device in offer.devices:
                    card = found.get(card_of(device)) or found.setdefault(card_of(device), _Found())
                    card.devices[device.key] = device.kind_in(offer.resource), device
                    card.note(device, unit)
            for part in (each for each in unit.skipped if each.pci_address):
                card = found.setdefault(part.parent or part.pci_address, _Found())
                card.others[part.key] = part.name
                fault, remedy = part.reason * part.failed, part.remedy or "inspect"
                card.note(Device(part.name, part.key, "", 0, 1, fault, remedy, part.useless), unit)
        for device in self.inventory.gone():
            card = found.setdefault(card_of(device), _Found())
            card.others[device.key] = device.name
            # A free VF that has been destroyed has not failed.
            if device.key in self.history.failed:
                card.faulty.setdefault(device.key, device)
        for card in found.values():
            for key in [key for key, device in card.faulty.items() if device.unplugged]:
                if not ((past := self.history.failed.get(key)) and past.in_service):
                    # It has never had a cable, or the node is booting.
                    card.unplugged.append(card.faulty.pop(key))
        return found

    def _card(self, address: str, found: _Found, movable: dict[str, set[Pod]]) -> Card:
        devices = [device for _, device in found.devices.values()]
        names = found.others | {device.key: device.name for device in devices}
        wholes = {d.part_of or d.location.parent for d in devices} - {""}
        parts = {d.key for d in devices if d.part_of or d.location.parent}
        keys = sorted({*names, *wholes}, key=lambda key: (key in parts, natural(key)))
        covering = {address, *keys, *(key for device in devices for key in device.drained_by)}
        targets = (Target.of(*found.devices[key]) for key in keys if key in found.devices)
        return Card(
            names.get(keys[0], address),
            tuple(keys),
            found.serial,
            tuple(targets),
            tuple(sorted(found.peers - {address})),
            tuple(self._fault(address, d, movable.get(d.key, ())) for d in found.faulty.values()),
            tuple(sorted(set(self._holders({address, *keys})))),
            drained=not covering.isdisjoint(self.drains.by_key),
            blind=found.blind,
            gone=not found.present,
            unplugged=tuple(self._fault(address, device, ()) for device in found.unplugged),
        )

    def _fault(self, address: str, device: Device, pods: Collection[Pod]) -> Fault:
        drained = not self.drains.by_key.keys().isdisjoint((address, *device.drained_by))
        grade = device.remedy, device.useless
        return Fault(device.key, device.fault, *grade, tuple(sorted(pods)), drained)

    def _holders(self, keys: set[str]) -> Iterator[Pod]:
        yield from (Pod(h.pod, h.pod_uid, h.resource) for h in self.inventory.holders(keys))
        yield from self.departures.holding(keys)
        # Admin access keeps a device from no other claim, but its pod has the device all the same.
        for claim in self.record.claims.values():
            if any(d.choice.admin and not keys.isdisjoint(d.share.cards) for d in claim.devices):
                yield Pod("", "", claim=str(claim.ref))
