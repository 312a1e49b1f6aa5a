"""This module keeps what each unit last said, and so knows the node's hardware."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from devwarden.proto.devices import PARENT, Device, Offer, ResourceId, Skipped
from devwarden.proto.kinds import is_hotplug, scanned_as
from devwarden.supervisor.allocations.allocation import Share
from devwarden.supervisor.inventory.nodes import Card, NodeOwners


class UnitDevices(Struct, frozen=True, dict=True):
    """This class holds what one unit has to say of its devices."""

    # This scanner is at the top of its tree of units.
    root: str
    offers: tuple[Offer, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    # It overrides the health of all the unit's devices.
    fault: str = ""
    # It has yet to report, so the health of its devices says nothing of the hardware.
    starting: bool = False
    # A scanner has the kind of its resources.
    kind: str = ""
    # These say why an offer is not served through the API that the config asks for.
    problems: tuple[str, ...] = ()

    @cached_property
    def offer_of(self) -> dict[ResourceId, Offer]:
        return {offer.resource.id: offer for offer in self.offers}

    @cached_property
    def parts(self) -> dict[str, set[str]]:
        """Return the keys of each PF's VFs and SFs, offered or not."""
        found = [(d.location.parent, d.key) for offer in self.offers for d in offer.devices]
        parts: dict[str, set[str]] = {}
        for parent, key in (*found, *((each.parent, each.key) for each in self.skipped)):
            if parent:
                parts.setdefault(parent, set()).add(key)
        return parts

    @cached_property
    def cards(self) -> list[Card]:
        """Return the hardware that has device nodes or is known to have none, offered or not."""
        found: list[tuple[Device | Skipped, tuple[str, ...] | None]] = []
        for offer in self.offers:
            # A GPU that is offered and works is not divided, and so is its own only part.
            is_gpu = offer.resource.role == "gpu"
            found += ((d, (d.key,) if is_gpu and not d.fault else None) for d in offer.devices)
        found += ((each, each.parts) for each in self.skipped)
        return [
            Card(each.name, each.key, each.own_nodes, each.naming, parts, isinstance(each, Device))
            for each, parts in found
            if each.own_nodes or each.naming.has_all_nodes
        ]

    def mentions(self) -> Iterator[tuple[str, str]]:
        """Yield each device's key, and the kind that it is found as. "" stands for any kind."""
        # Only a person gives a function a driver for user space, so no HCA of it has failed then.
        devices = (device for offer in self.offers for device in offer.devices)
        yield from ((d.key, "" if d.naming.needs_nodes else d.kind) for d in devices)
        yield from ((skipped.key, skipped.only_as) for skipped in self.skipped)


class Sources:
    """This class keeps the units that have reported, and the keys that they account for."""

    def __init__(self) -> None:
        self.by_unit: dict[str, UnitDevices] = {}
        # Beneath these roots, a worker had yet to report at the last refresh.
        self.unsettled: Collection[str] = ()
        # It rises whenever a unit says anything new.
        self.version = 0
        # It counts the units that offer or skip each key, by `UnitDevices.mentions`.
        self._mentions: Counter[tuple[str, str]] = Counter()
        self._node_owners: NodeOwners | None = None

    def set(self, unit: str, new: UnitDevices) -> None:
        old = self.by_unit.get(unit) or UnitDevices(new.root)
        self._mentions.update(new.mentions())
        self._mentions.subtract(old.mentions())
        self.by_unit[unit] = new
        self.version += 1
        if new.cards != old.cards or (new.cards and bool(new.fault) != bool(old.fault)):
            self._node_owners = None

    def node_owners(self) -> NodeOwners:
        """Return the same object until a card changes, or its worker falls silent or returns."""
        if not self._node_owners:
            cards = {name: unit.cards for name, unit in self.by_unit.items()}
            silent = {name for name, unit in self.by_unit.items() if unit.fault}
            self._node_owners = NodeOwners(cards, silent)
        return self._node_owners

    def keys_of(self, unit: str) -> Iterable[str]:
        """Return the keys of the devices that the unit offers or skips."""
        mentions = self.by_unit[unit].mentions() if unit in self.by_unit else ()
        return (key for key, _ in mentions)

    def names(self, kind: str, key: str) -> bool:
        """Return whether any unit offers or skips the device, which has then not gone."""
        return self._mentions[key, ""] > 0 or self._mentions[key, kind] > 0

    def has_card(self, kind: str, key: str) -> bool:
        """Return whether the card is there, so that a part of it that has gone was removed."""
        return self.names(kind, key) or self.names(PARENT, key)

    def is_starting(self, unit: str) -> bool:
        return unit in self.by_unit and self.by_unit[unit].starting

    def looks_for(self, kind: str) -> bool:
        """Return whether the config has that kind of device."""
        return bool(kind) and any(unit.kind == scanned_as(kind) for unit in self.by_unit.values())

    def is_still_finding(self, kind: str) -> bool:
        """Return whether a worker for that kind of device has yet to make its first report."""
        root = self._root_of(kind)
        return any(unit.starting for unit in self.by_unit.values() if unit.root == root)

    def _root_of(self, kind: str) -> str:
        """Return the scanner beneath which that kind of device is found, or ""."""
        return next((u.root for u in self.by_unit.values() if u.kind == scanned_as(kind)), "")

    def lacks(self, kind: str, share: Share) -> bool:
        """Return True if every worker of that kind is answering, and none has found the card."""
        if self.names(kind, share.key) or (share.part_of and self.names(kind, share.part_of)):
            return False
        root = self._root_of(kind)
        silent = (u.fault or u.starting for u in self.by_unit.values() if u.root == root)
        is_settled = root not in self.unsettled and not any(silent)
        return bool(kind and root) and is_hotplug(scanned_as(kind)) and is_settled
