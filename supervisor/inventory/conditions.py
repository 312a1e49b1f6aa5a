"""This module sums up each device's state, for the history and the cluster."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from devwarden.proto.devices import REMEDIES, Remedy, ResourceId, Skipped
from devwarden.proto.kinds import is_hotplug
from devwarden.proto.status import Drain, Holder, RemedyOrNone
from devwarden.supervisor.allocations.allocation import Share
from devwarden.supervisor.inventory.records import DeviceRecord, ResourceRecord
from devwarden.supervisor.inventory.sources import Sources, UnitDevices


class Condition(NamedTuple):
    """A condition is one device's state over all its resources.

    A pod's hold on it plays no part.
    """

    key: str
    resources: tuple[ResourceId, ...]
    name: str
    fault: str
    drain: str = ""
    # That fault is someone's doing, such as a free VF that has been destroyed.
    meant: bool = False
    # That fault is only the lack of a link.
    unplugged: bool = False
    # Only a device that should still be there after a restart has a kind here. A CPU has none.
    kind: str = ""
    address: str = ""
    # If it is a part of a card, this is that card's key.
    card: str = ""
    # This would end that fault.
    remedy: RemedyOrNone = ""


class Prognosis(NamedTuple):
    """A prognosis names a fault's remedy, and says if its holder can still use the device."""

    # It is "" for a device that has no fault.
    remedy: RemedyOrNone = ""
    useless: bool = False


def drain_reason(drain: Drain) -> str:
    return f"drained: {drain.reason}" if drain.reason else "drained"


def _of_broken(card: Skipped) -> Prognosis:
    return Prognosis(card.remedy or "inspect", card.useless)


def _of_present(record: DeviceRecord) -> Prognosis:
    """Judge a device that has not gone."""
    device = record.device
    if not record.fault:
        return Prognosis("wait" if record.verdict.fault else "")
    # A failed card often hangs its worker too. Such a fault cannot have passed meanwhile.
    is_lasting = bool(device.fault) and device.remedy not in ("wait", "inspect")
    if record.fault == device.fault or is_lasting:
        return Prognosis(device.remedy, device.useless and not device.set_aside)
    # Its worker is silent or has crashed, which says nothing of the hardware.
    return Prognosis("inspect")


class Conditions(Struct, dict=True):
    """This class reads the inventory's records, and keeps cards too broken to have one."""

    _resources: Mapping[ResourceId, ResourceRecord]
    _sources: Sources
    _holders: Callable[[Collection[str]], tuple[Holder, ...]]
    _drain_of: Callable[[Iterable[str]], Drain | None]

    def __post_init__(self) -> None:
        # `take` has yet to hand over these keys.
        self.changed: set[str] = set()
        # These keys have left a list since the history last looked.
        self.unlisted: set[str] = set()
        # These cards, by key, are too broken to be offered, or were until they were last judged.
        self._broken: dict[str, Skipped] = {}
        # These devices, by key, have vanished and are no longer listed. The history knows them.
        self.missing: dict[str, Skipped] = {}

    def note_broken(self, old: UnitDevices, new: UnitDevices) -> None:
        was_broken = {card.key for card in old.skipped if card.failed}
        cards = {card.key: card for card in new.skipped if card.failed or card.key in was_broken}
        for key in was_broken - cards.keys():
            self._broken.pop(key, None)
        self._broken |= cards
        self.changed.update(cards)

    def drains_changed(self) -> None:
        self.changed.update(self._broken)

    def of_absent(self, last: Condition) -> Condition:
        """Return the condition of a device that is not listed. `last` says where it was."""
        drain = self._drain_of((last.key, last.card, last.address))
        unidentified = self._broken.get(last.address)
        fault = unidentified.reason if unidentified else last.fault
        remedy = _of_broken(unidentified).remedy if unidentified else "inspect"
        return last._replace(fault=fault, drain=drain_reason(drain) if drain else "", remedy=remedy)

    def take(self) -> Iterator[Condition]:
        """Yield the conditions of the devices that have been judged since the last call."""
        keys, self.changed = self.changed, set()
        for key in sorted(keys):
            condition = self.of(key)
            if (card := self._broken.get(key)) and not card.failed:
                del self._broken[key]
            if condition:
                yield condition

    def of(self, key: str) -> Condition | None:
        """Return the device's condition, or None if it is unknown or has yet to be probed."""
        found = {name: r.devices[key] for name, r in self._resources.items() if key in r.devices}
        names = tuple(sorted(found, key=str))
        if (card := self._broken.get(key)) and (card.failed or not found):
            drain, fault = self._drain_of((key, card.pci_address)), card.reason * card.failed
            reason = drain_reason(drain) if drain else ""
            plain = Condition(key, (), card.name, fault, reason, address=card.pci_address)
            return plain._replace(remedy=_of_broken(card).remedy) if fault else plain
        records = [found[n] for n in names if not self._sources.is_starting(found[n].unit)]
        return self._condition(names, records) if records else None

    def prognosis(self, record: DeviceRecord) -> Prognosis:
        """Judge a device in one resource. One that is only withheld has to wait."""
        is_withheld = record.entry and record.entry.reason and not record.drain
        own = self._of_fault(record)
        return Prognosis("wait") if is_withheld and not own.remedy else own

    def has(self, key: str) -> bool:
        """Return whether the device is listed, or is there and too broken to be listed."""
        return key in self._broken or any(key in r.devices for r in self._resources.values())

    def is_short(self, resource_id: ResourceId, without: int) -> bool:
        """Return whether the resource would have fewer devices than expected without so many."""
        record = self._resources.get(resource_id)
        return bool(record and self._count(resource_id) - without < record.resource.expected)

    def shortfalls(self) -> Iterator[tuple[str, str]]:
        """Yield each resource that has fewer devices than expected, and how many it has."""
        for resource_id, record in self._resources.items():
            expected = record.resource.expected if record.complete and record.offers else 0
            if expected and (found := self._count(resource_id)) < expected:
                yield str(resource_id), f"has {found} devices, not the {expected} expected"

    def _count(self, resource: ResourceId) -> int:
        """Count a resource's devices. During a move, both its APIs count."""
        both = (each for other, each in self._resources.items() if other.name == resource.name)
        return len({key for each in both for key in each.devices})

    def _condition(
        self, resources: tuple[ResourceId, ...], records: list[DeviceRecord]
    ) -> Condition:
        faulty = [record for record in records if record.verdict.fault]
        first = (faulty or records)[0]
        device, kind = first.device, first.kind
        card = device.part_of or device.location.parent
        meant = all(self._is_meant(record) for record in faulty)
        # Only its card tells a part that has gone with it from one that has not been made again.
        is_there = first.gone_at is None
        prognoses = (self._of_fault(record) for record in records)
        remedies: list[Remedy] = [each.remedy for each in prognoses if each.remedy]
        is_expected = (not card or self._sources.has_card(kind, card)) if is_there else not meant
        return Condition(
            device.key,
            resources,
            device.name,
            faulty[0].verdict.fault if faulty else "",
            next((drain_reason(record.drain) for record in records if record.drain), ""),
            meant=meant,
            unplugged=bool(faulty)
            and all(r.device.unplugged and r.verdict.fault == r.device.fault for r in faulty),
            kind=kind if is_hotplug(kind) and is_expected else "",
            address=device.attributes.pci_address,
            card=card,
            remedy=max(remedies, key=REMEDIES.index) if remedies else "",
        )

    def _of_fault(self, record: DeviceRecord) -> Prognosis:
        if record.gone_at is None:
            return _of_present(record)
        device, kind, address = record.device, record.kind, record.device.attributes.pci_address
        if (card := self._broken.get(address)) and card.failed:
            return _of_broken(card)
        # It may only be hidden from us, or a new worker may have yet to find it again.
        is_lost = self._sources.lacks(kind, Share(device.key, part_of=device.part_of))
        return Prognosis("inspect", is_lost and not self._sources.names(kind, address))

    def _is_meant(self, record: DeviceRecord) -> bool:
        device = record.device
        if record.gone_at is None:
            return device.set_aside and record.verdict.fault == device.fault
        parent = device.location.parent
        has_parent = bool(parent) and self._sources.has_card(record.kind, parent)
        return has_parent and not self._holders([device.key])
