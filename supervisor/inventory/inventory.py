"""Turns the workers' reports, the drains and the allocations into a snapshot of each resource.

A refresh looks only at the devices that something has happened to.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import DRA_PREFIX, Device, Grant, Offer, Resource, Skipped
from devwarden.proto.settings import Health
from devwarden.proto.status import Drain, Holder
from devwarden.supervisor.inventory.allocation import Allocation, Share
from devwarden.supervisor.inventory.allocations import Allocations
from devwarden.supervisor.inventory.health import judge
from devwarden.supervisor.inventory.inference import index_signs, infer
from devwarden.supervisor.inventory.nodes import Card
from devwarden.supervisor.inventory.ownership import Ownership, Ref
from devwarden.supervisor.inventory.records import DeviceRecord, ResourceRecord
from devwarden.supervisor.inventory.renumbering import Renumbering
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.inventory.spelling import Names
from devwarden.supervisor.inventory.withholding import Holdings
from devwarden.supervisor.system.log import log

GONE = "gone from the node: removed, or its driver is unloaded"
DRAINS_UNKNOWN = "it may be drained, and the state folder that has the drains does not answer"


class UnitDevices(Struct, frozen=True):
    """What one unit has to say of its devices."""

    # The scanner at the top of its tree of units.
    root: str
    offers: tuple[Offer, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    # Overrides the health of all its devices.
    fault: str = ""
    # It has yet to report, so the health of its devices says nothing of the hardware.
    starting: bool = False
    # A scanner has the kind of its resources.
    kind: str = ""

    def cards(self) -> Iterator[Card]:
        """Yield the hardware that has device nodes, offered or not."""
        devices = (device for offer in self.offers for device in offer.devices)
        found: Iterable[Device | Skipped] = (*devices, *self.skipped)
        return (Card(each.name, each.key, each.own_nodes) for each in found if each.own_nodes)

    def keys(self) -> Iterator[str]:
        yield from (device.key for offer in self.offers for device in offer.devices)
        yield from (skipped.key for skipped in self.skipped)


_NO_UNIT = UnitDevices("")


class Condition(NamedTuple):
    """One device, over all its resources. A pod's hold on it plays no part."""

    key: str
    resources: tuple[str, ...]
    name: str
    fault: str
    drain: str = ""
    # That fault is someone's doing, such as a free VF that has been destroyed.
    meant: bool = False
    # That fault is only the lack of a link.
    unplugged: bool = False
    # The kind of a whole card, which should be there after every restart. Parts and CPUs have none.
    kind: str = ""
    address: str = ""


def _drain_reason(drain: Drain) -> str:
    return f"drained: {drain.reason}" if drain.reason else "drained"


class Inventory:
    """Every resource and device. It does no I/O and has no clock: the time is handed in."""

    def __init__(self, allocations: Allocations, health: Health) -> None:
        self.resources: dict[str, ResourceRecord] = {}
        self.health = health
        self.holdings = Holdings(Allocations((), "", 0), {})
        self.renumbering = Renumbering(allocations, self.lacks)
        self._allocations = allocations
        self._holdings_taken = False
        # Counts the changes of devices that can tell more of an allocation, and its last value.
        self._new_signs = 0
        self._inferred_at: object = None
        self._ownership = Ownership()
        self._units: dict[str, UnitDevices] = {}
        # None while the state folder hangs, and they are not known.
        self._drains: Mapping[str, Drain] | None = {}
        # The roots beneath which a worker had yet to report at the last refresh.
        self._unsettled: Collection[str] = ()
        # How many units offer or skip each key. A device that one of them names has not failed.
        self._accounted_for: Counter[str] = Counter()
        # By unit: the resource names that it offers and another kind of device has.
        self._name_clashes: dict[str, dict[str, str]] = {}
        # What the next refresh must look at.
        self._changed_devices: set[Ref] = set()
        self._changed_resources: set[str] = set()
        self._gone: set[Ref] = set()
        self._recovering: dict[Ref, float] = {}
        self._waiting: set[Ref] = set()
        self._outdated_grants: dict[Ref, list[str]] = {}
        # The keys that `take_conditions` has yet to hand over.
        self._judged: set[str] = set()
        # By key: the cards that are too broken to be offered, or were until they were last judged.
        self._broken: dict[str, Skipped] = {}

    @property
    def contended(self) -> bool:
        """Whether anything waits for a pod to let go of it."""
        return bool(self._waiting) or any(m.void for m in self.holdings.mismatches.values())

    def snapshots(self) -> dict[str, Snapshot]:
        """Those that may be shown to the kubelet."""
        return {name: record.snapshot for name, record in self.resources.items() if record.complete}

    def devices(self) -> list[Device]:
        """As each resource lists them, so one piece of hardware can come more than once."""
        records = (r for resource in self.resources.values() for r in resource.devices.values())
        return [record.entry.device for record in records if record.entry]

    def names(self) -> Names:
        """Of those, and of the cards that are not offered themselves but can be drained."""
        skipped = [each for unit in self._units.values() for each in unit.skipped]
        by_resource = {
            name: [record.entry.device for record in resource.devices.values() if record.entry]
            for name, resource in self.resources.items()
        }
        for name in [name for name in by_resource if name.startswith(DRA_PREFIX)]:
            by_resource.setdefault(name.removeprefix(DRA_PREFIX), []).extend(by_resource[name])
        return Names(self.devices(), by_resource, skipped)

    def keys_of(self, unit: str) -> Iterable[str]:
        """Of the devices that it offers or skips."""
        return self._units[unit].keys() if unit in self._units else ()

    def holders(self, keys: Collection[str]) -> tuple[Holder, ...]:
        """The containers that have any of this hardware, through whichever resource."""
        hardware, blind = set(keys), set()
        for resource in self.resources.values():
            for key in resource.devices.keys() & keys:
                hardware.update(resource.devices[key].device.hardware)
                hardware.add(resource.devices[key].device.part_of)
                bundle = resource.resource.bundle
                # A shared pool's containers are moved off a CPU, and so hold none.
                if not (resource.resource.ids_name_devices or (bundle and bundle.per_device)):
                    blind.add(resource.resource.name)
        return self.holdings.holders(keys, hardware, blind)

    def held_hardware(self, kind: str) -> set[str]:
        held = self._allocations.by_key.values()
        return {
            key for allocation in held if allocation.kind == kind for key in allocation.hardware
        }

    def take_conditions(self) -> Iterator[Condition]:
        """Of the devices that have been judged since the last call."""
        keys, self._judged = self._judged, set()
        for key in sorted(keys):
            found = {name: r.devices[key] for name, r in self.resources.items() if key in r.devices}
            starting = (n for n, r in found.items() if self._units.get(r.unit, _NO_UNIT).starting)
            records = [found[name] for name in sorted(found.keys() - set(starting))]
            if (card := self._broken.get(key)) and not card.failed:
                del self._broken[key]
            if card and (card.failed or not found):
                drain, fault = self._drain_of([key]), card.reason * card.failed
                reason = _drain_reason(drain) if drain else ""
                yield Condition(key, (), card.name, fault, reason, address=card.pci_address)
            elif records:
                yield self._condition(tuple(sorted(found)), records)

    def has(self, key: str) -> bool:
        """Return whether the device is listed, or is there and too broken to be listed."""
        return key in self._broken or any(key in r.devices for r in self.resources.values())

    def is_short(self, name: str, without: int) -> bool:
        """Return whether the resource would have fewer devices than expected without so many."""
        record = self.resources.get(name)
        return bool(record and self._count(name) - without < record.resource.expected)

    def lacks(self, kind: str, share: Share) -> bool:
        """Return True if every worker of that kind is answering, and none has found the card."""
        if self._accounted_for[share.key] or (share.part_of and self._accounted_for[share.part_of]):
            return False
        root = next((unit.root for unit in self._units.values() if unit.kind == kind), "")
        silent = (u.fault or u.starting for u in self._units.values() if u.root == root)
        return bool(kind and root) and root not in self._unsettled and not any(silent)

    def shortfalls(self) -> Iterator[tuple[str, str]]:
        """The resources with fewer devices than expected."""
        for name, record in self.resources.items():
            expected = record.resource.expected if record.complete and record.offers else 0
            if expected and (found := self._count(name)) < expected:
                yield name, f"has {found} devices, not the {expected} expected"

    def problems(self) -> Iterator[str]:
        for clashes in self._name_clashes.values():
            yield from clashes.values()
        for record in self.resources.values():
            yield from record.id_clashes
        for name, short in self.shortfalls():
            yield f"{name} {short}; see `devwarden discover` and `lspci`"
        for (name, _), texts in self._outdated_grants.items():
            yield from (f"{name}: {text}" for text in texts)

    def set_unit(self, unit: str, new: UnitDevices, now: float) -> None:
        old = self._units.get(unit) or UnitDevices(new.root)
        if unit in self._units and new == old:
            return
        self._units[unit] = new
        self.renumbering.set_cards(unit, tuple(new.cards()))
        self._note_broken(old, new)
        self._accounted_for.update(new.keys())
        self._accounted_for.subtract(old.keys())
        # Whether a VF's going was meant depends on its PF.
        self._judged.update(key for _, key in self._gone)
        offers = {offer.resource.name: offer for offer in new.offers}
        self._name_clashes.pop(unit, None)
        for name in dict.fromkeys((*(offer.resource.name for offer in old.offers), *offers)):
            self._set_offer(unit, name, offers.get(name), now)

    def remove_unit(self, unit: str, now: float) -> None:
        if old := self._units.get(unit):
            self.set_unit(unit, UnitDevices(old.root), now)
            del self._units[unit]
            if unit == old.root:
                self.forget_missing(unit)

    def forget_missing(self, root: str) -> None:
        """After a change of settings, a device that is missing may simply be wanted no more."""
        for name, key in [ref for ref in self._gone if self.resources[ref[0]].root == root]:
            self._drop(name, key)

    def set_drains(self, drains: Mapping[str, Drain] | None) -> None:
        """With None, the drains are not known, and pods keep what they hold but get no more."""
        last, self._drains = self._drains, drains
        if drains is last:
            return
        self._judged.update(self._broken)
        if drains is None or last is None:
            self._judge_again(None)
        elif keys := {key for key in {*drains, *last} if drains.get(key) != last.get(key)}:
            self._judge_again(keys)

    def set_health(self, health: Health) -> None:
        self.health = health
        self._changed_devices.update(self._recovering)

    def refresh(
        self,
        now: float,
        unsettled: Collection[str],
        in_effect: Callable[[str], bool],
        in_use: Collection[str] = (),
    ) -> float:
        """Bring the snapshots up to date. Return when the clock alone will change one.

        `unsettled` has the roots beneath which a worker has yet to report. `in_use` has the
        hardware that containers run on.
        """
        self._unsettled = unsettled
        self._infer()
        due = self._allocations.advance(in_use, now)
        self.renumbering.compare(unsettled)
        self._take_allocations()
        due = min(due, self._forget_gone(now))
        changed = self._changed_devices
        changed |= self._ownership.settle(in_effect, now)
        changed.update(ref for ref, at in self._recovering.items() if now >= at)
        self._changed_devices = set()
        for name, key in sorted(changed):
            if name in self.resources and key in self.resources[name].devices:
                self._judge(self.resources[name], key, now)
        for name in self._changed_resources & self.resources.keys():
            self.resources[name].take_snapshot(tuple(self.holdings.held_ids.get(name, ())))
        self._changed_resources.clear()
        for record in self.resources.values():
            # Any worker that is yet to report may still offer a resource that has no root.
            if not record.complete and not (record.root in unsettled if record.root else unsettled):
                record.complete = True
                for key in (entry.device.key for entry in record.snapshot.entries if entry.reason):
                    record.devices[key].log_health(record.resource.name, self.holders([key]))
        return min(due, self._ownership.next_change(), *self._recovering.values())

    def _count(self, name: str) -> int:
        """Count a resource's devices. During a move, both its APIs count."""
        plain = name.removeprefix(DRA_PREFIX)
        both = (self.resources.get(each) for each in (plain, DRA_PREFIX + plain))
        return len({key for each in both if each for key in each.devices})

    def _condition(self, resources: tuple[str, ...], records: list[DeviceRecord]) -> Condition:
        faulty = [record for record in records if record.verdict.fault]
        device, resource = records[0].device, self.resources[resources[0]].resource
        is_card = resource.hotplug and not (device.part_of or device.location.parent)
        return Condition(
            device.key,
            resources,
            device.name,
            faulty[0].verdict.fault if faulty else "",
            next((_drain_reason(record.drain) for record in records if record.drain), ""),
            meant=all(map(self._is_meant, faulty)),
            unplugged=bool(faulty)
            and all(r.device.unplugged and r.verdict.fault == r.device.fault for r in faulty),
            kind=resource.kind if is_card else "",
            address=device.attributes.pci_address,
        )

    def _note_broken(self, old: UnitDevices, new: UnitDevices) -> None:
        was_broken = {card.key for card in old.skipped if card.failed}
        cards = {card.key: card for card in new.skipped if card.failed or card.key in was_broken}
        for key in was_broken - cards.keys():
            self._broken.pop(key, None)
        self._broken |= cards
        self._judged.update(cards)

    def _is_meant(self, record: DeviceRecord) -> bool:
        device = record.device
        if record.gone_at is None:
            return device.set_aside and record.verdict.fault == device.fault
        parent = device.location.parent
        return bool(parent and self._accounted_for[parent] and not self.holders([device.key]))

    def _infer(self) -> None:
        """Once for each change of the allocations, or of what the devices are known by."""
        if self._inferred_at == (self._allocations.version, self._new_signs):
            return
        if inferred := {k: a for k, a in self._allocations.by_key.items() if a.inferred}:
            present = {
                name: {r.device.id: r.device for r in record.devices.values() if r.gone_at is None}
                for name, record in self.resources.items()
                if record.offers
            }
            signs = index_signs(device for each in present.values() for device in each.values())
            for key, allocation in inferred.items():
                name = allocation.resource
                resource = self.resources[name].resource if name in present else None
                self._allocations.update(
                    key, infer(allocation, resource, present.get(name, {}), signs)
                )
        self._inferred_at = self._allocations.version, self._new_signs

    def _take_allocations(self) -> None:
        last, mismatches = self.holdings, self.renumbering.mismatches
        same = (last.version, last.mismatches) == (self._allocations.version, mismatches)
        if same and self._holdings_taken:
            return
        self.holdings, self._holdings_taken = Holdings(self._allocations, mismatches), True
        if cards := self.holdings.cards_with_other_mismatches(last):
            self._judge_again(cards)
            self._changed_resources.update(self.resources)
        for name, kind in self.holdings.kinds.items():
            if name not in self.resources:
                self.resources[name] = ResourceRecord(Resource(name, kind), root="")
        self._changed_devices |= self._waiting
        for allocation in self.holdings.changed_since(last):
            self._changed_resources.add(allocation.resource)
            self._changed_devices.update(self._concerned_by(allocation))

    def _concerned_by(self, allocation: Allocation) -> Iterator[Ref]:
        """The devices whose verdict may change when the allocation comes or goes."""
        name, resource = allocation.resource, self.resources.get(allocation.resource)
        plain = resource.held_as_listed(allocation) if resource else set()
        for share in allocation.shares:
            own, sharers = (name, share.key), self._ownership.devices_on(share.hardware)
            yield from sharers - {own} if share in plain else sharers | {own}
        if resource and not len(plain) == len(allocation.shares) == len(allocation.ids):
            entries = (resource.snapshot.by_id.get(h.share.id) for h in allocation.held_ids)
            yield from ((name, entry.device.key) for entry in entries if entry)

    def _set_offer(self, unit: str, name: str, offer: Offer | None, now: float) -> None:
        source = self._units[unit]
        if offer and name not in self.resources:
            self.resources[name] = ResourceRecord(offer.resource, source.root)
        if not (resource := self.resources.get(name)):
            return
        if offer and not resource.root:
            resource.root = source.root
        if resource.root != source.root:
            if offer:
                both = f"both {resource.root} and {source.root} devices have this name"
                self._name_clashes.setdefault(unit, {})[name] = f"{name}: {both}; rename one"
            return
        old, was = resource.offers.get(unit), resource.resource
        self._new_signs += not resource.offers
        resource.set_offer(unit, offer)
        self._changed_resources.add(name)
        if resource.resource.ids_name_devices != was.ids_name_devices:
            self._changed_devices.update((name, key) for key in resource.devices)
        missing = {device.key for device in old.devices} if old else set()
        for device in offer.devices if offer else ():
            missing.discard(device.key)
            self._take_device(resource, unit, device)
        for key in missing:
            if resource.devices[key].unit == unit:
                self._lose_device(resource, key, now)

    def _take_device(self, resource: ResourceRecord, unit: str, device: Device) -> None:
        ref, fault = (resource.resource.name, device.key), self._units[unit].fault or device.fault
        if not (record := resource.devices.get(device.key)):
            record = resource.devices[device.key] = DeviceRecord(device, unit)
        elif (record.device, record.unit, record.fault) == (device, unit, fault):
            return
        known = record.entry and record.gone_at is None and record.device.id == device.id
        self._new_signs += not known or record.device.signs != device.signs
        record.device, record.unit, record.fault, record.gone_at = device, unit, fault, None
        self._gone.discard(ref)
        self._ownership.want(ref, device)
        self._changed_devices.add(ref)

    def _lose_device(self, resource: ResourceRecord, key: str, now: float) -> None:
        # Two workers can have one card for a moment, when its unit changes its name.
        for unit, offer in resource.offers.items():
            if unit != resource.devices[key].unit and self._accounted_for[key]:
                for device in (each for each in offer.devices if each.key == key):
                    return self._take_device(resource, unit, device)
        ref, record = (resource.resource.name, key), resource.devices[key]
        record.gone_at, record.fault = now, GONE
        self._gone.add(ref)
        self._ownership.want(ref, None)
        self._changed_devices.add(ref)

    def _forget_gone(self, now: float) -> float:
        """Unlist what has been gone long enough, or has not failed. Return when to look again."""
        due = math.inf
        ids: dict[str, set[str]] = {}
        for name, key in list(self._gone):
            resource = self.resources[name]
            record = resource.devices[key]
            if name not in ids:
                ids[name] = {d.id for offer in resource.offers.values() for d in offer.devices}
            until = (record.gone_at or 0) + self.health.forget_after
            # A card that is still there has only been divided anew.
            whole = record.device.part_of and self._accounted_for[record.device.part_of]
            failed = not (self._accounted_for[key] or whole or record.device.id in ids[name])
            if failed and resource.resource.hotplug:
                if now < until:
                    due = min(due, until)
                if now < until or self.holdings.holds(name, key):
                    continue
            if resource.complete and resource.offers:
                log.info("%s: %s is no longer listed", name, record.device.name)
            self._drop(name, key)
        for name in self._changed_resources & self.resources.keys():
            if not (self.resources[name].offers or self.resources[name].devices):
                self.resources[name].root = ""
                if name not in self.holdings.kinds:
                    del self.resources[name]
                self._retry_name(name, now)
        return due

    def _drop(self, name: str, key: str) -> None:
        ref, resource = (name, key), self.resources[name]
        del resource.devices[key]
        resource.reorder()
        self._changed_resources.add(name)
        self._gone.discard(ref)
        self._waiting.discard(ref)
        self._recovering.pop(ref, None)
        self._outdated_grants.pop(ref, None)

    def _retry_name(self, name: str, now: float) -> None:
        """A resource name has come free, and another kind of device may have wanted it."""
        for unit, clashes in list(self._name_clashes.items()):
            if clashes.pop(name, None):
                offers = self._units[unit].offers
                self._set_offer(unit, name, next(o for o in offers if o.resource.name == name), now)

    def _judge(self, resource: ResourceRecord, key: str, now: float) -> None:
        name, record = resource.resource.name, resource.devices[key]
        ref = name, key
        record.verdict = judge(record.verdict, record.fault, now, self.health.recover_after)
        self._recovering.pop(ref, None)
        if record.verdict.recovers_at is not None:
            self._recovering[ref] = record.verdict.recovers_at
        self._outdated_grants.pop(ref, None)
        wrong = list(self.holdings.outdated_grants(resource.resource, record.device))
        if wrong and not record.fault:
            self._outdated_grants[ref] = wrong
        entry = self._entry(resource.resource, record)
        if not record.entry or record.entry.device.id != entry.device.id:
            resource.reorder()
        if record.advance(entry, name) and resource.complete:
            record.log_health(name, self.holders([key]))
        self._judged.add(key)
        self._changed_resources.add(name)

    def _entry(self, resource: Resource, record: DeviceRecord) -> Entry:
        entry = self._verdict_on(resource, record)
        starting = self._units.get(record.unit, _NO_UNIT).starting
        if record.gone_at is None and (record.drain or starting):
            return replace(entry, drained=bool(record.drain), starting=starting)
        return entry

    def _verdict_on(self, resource: Resource, record: DeviceRecord) -> Entry:
        name, holdings = resource.name, self.holdings
        device, faulty = record.device, bool(record.verdict.fault)
        if (served_id := holdings.served_id(name, device)) != device.id:
            device = replace(device, id=served_id)
        record.drain = self._drain_of(device.drained_by)
        self._waiting.discard((name, device.key))
        if record.gone_at is not None:
            # Its nodes may be another card's by now.
            return Entry(replace(device, grant=Grant()), GONE, withheld=True, faulty=True)
        if record.drain:
            return Entry(device, _drain_reason(record.drain), withheld=True, faulty=faulty)
        room, holders = holdings.room(name, device)
        shortage = holders and f"it is still held by {holders}, under IDs that it no longer has"
        obstacle = holdings.obstacle(resource, device) or self._ownership.obstacle(resource, device)
        node_obstacle = holdings.node_obstacle(device)
        if obstacle or node_obstacle or shortage or device is not record.device:
            self._waiting.add((name, device.key))
        if obstacle or (shortage and not room):
            return Entry(device, obstacle or shortage, withheld=True, faulty=faulty)
        if node_obstacle:
            return Entry(device, node_obstacle, True, faulty, keeps_holders=not faulty)
        if self._drains is None and not faulty:
            return Entry(device, DRAINS_UNKNOWN, keeps_holders=True)
        if shortage:
            warning = f"only {room} of its {device.units} IDs are offered, since {shortage}"
            device = replace(device, warnings=(*device.warnings, warning))
        return Entry(
            device, record.verdict.reason, False, faulty, room if shortage else None, shortage
        )

    def _drain_of(self, keys: Iterable[str]) -> Drain | None:
        return next(filter(None, map(self._drains.get, keys)), None) if self._drains else None

    def _judge_again(self, keys: set[str] | None) -> None:
        """Mark the devices that have, or are a part of, this hardware. None marks all."""
        for name, resource in self.resources.items():
            for key, record in resource.devices.items():
                if keys is None or not keys.isdisjoint(record.device.drained_by):
                    self._changed_devices.add((name, key))
