"""Turns the workers' reports, the drains and the allocations into a snapshot of each resource.

A refresh looks only at the devices that something has happened to.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from devwarden.proto.devices import DRA_PREFIX, Device, Grant, Offer, Resource
from devwarden.proto.settings import Health
from devwarden.proto.status import Drain, Holder
from devwarden.supervisor.inventory.allocation import Allocation
from devwarden.supervisor.inventory.allocations import Allocations
from devwarden.supervisor.inventory.conditions import Conditions, drain_reason
from devwarden.supervisor.inventory.health import judge
from devwarden.supervisor.inventory.inference import index_signs, infer
from devwarden.supervisor.inventory.ownership import Ownership, Ref
from devwarden.supervisor.inventory.records import DeviceRecord, ResourceRecord
from devwarden.supervisor.inventory.renumbering import Renumbering
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.inventory.sources import Sources, UnitDevices
from devwarden.supervisor.inventory.spelling import Names
from devwarden.supervisor.inventory.withholding import Holdings
from devwarden.supervisor.system.log import log

GONE = "gone from the node: removed, or its driver is unloaded"
DRAINS_UNKNOWN = "it may be drained, and the state folder that has the drains does not answer"


def _parts_by_parent(unit: UnitDevices) -> dict[str, set[str]]:
    found = [(d.location.parent, d.key) for offer in unit.offers for d in offer.devices]
    parts: dict[str, set[str]] = {}
    for parent, key in (*found, *((each.parent, each.key) for each in unit.skipped)):
        if parent:
            parts.setdefault(parent, set()).add(key)
    return parts


class Inventory:
    """Every resource and device. It does no I/O and has no clock: the time is handed in."""

    def __init__(self, allocations: Allocations, health: Health) -> None:
        self.resources: dict[str, ResourceRecord] = {}
        self.health = health
        self.holdings = Holdings(Allocations((), "", 0), {})
        self.sources = Sources()
        self.renumbering = Renumbering(allocations, self.sources.lacks)
        self.conditions = Conditions(self.resources, self.sources, self.holders, self._drain_of)
        self._allocations = allocations
        self._holdings_taken = False
        # Counts the changes of devices that can tell more of an allocation, and its last value.
        self._new_signs = 0
        self._inferred_at: object = None
        self._ownership = Ownership()
        # None while the state folder hangs, and they are not known.
        self._drains: Mapping[str, Drain] | None = {}
        # By unit: the resource names that it offers and another kind of device has.
        self._name_clashes: dict[str, dict[str, str]] = {}
        # By unit, and by the key of a PF: the keys of its VFs and SFs, offered or not.
        self._parts: dict[str, dict[str, set[str]]] = {}
        # By key, as of the last refresh: why a card's nodes may be another card's.
        self._disputes: dict[str, str] = {}
        # What the next refresh must look at.
        self._changed_devices: set[Ref] = set()
        self._changed_resources: set[str] = set()
        self._gone: set[Ref] = set()
        self._recovering: dict[Ref, float] = {}
        self._waiting: set[Ref] = set()
        self._outdated_grants: dict[Ref, list[str]] = {}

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
        skipped = [each for unit in self.sources.by_unit.values() for each in unit.skipped]
        by_resource = {
            name: [record.entry.device for record in resource.devices.values() if record.entry]
            for name, resource in self.resources.items()
        }
        for name in [name for name in by_resource if name.startswith(DRA_PREFIX)]:
            by_resource.setdefault(name.removeprefix(DRA_PREFIX), []).extend(by_resource[name])
        return Names(self.devices(), by_resource, skipped, self.conditions.missing.values())

    def holders(self, keys: Collection[str]) -> tuple[Holder, ...]:
        """The containers that have any of this hardware, through whichever resource."""
        hardware, blind = set(keys), set()
        # The shares of an earlier release, or of another plugin's grant, may not name their PF.
        for parts in self._parts.values():
            hardware.update(*(parts[key] for key in parts.keys() & keys))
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

    def problems(self) -> Iterator[str]:
        for clashes in self._name_clashes.values():
            yield from clashes.values()
        for record in self.resources.values():
            yield from record.id_clashes
        for name, short in self.conditions.shortfalls():
            yield f"{name} {short}; see `devwarden discover` and `lspci`"
        for (name, _), texts in self._outdated_grants.items():
            yield from (f"{name}: {text}" for text in texts)

    def set_unit(self, unit: str, new: UnitDevices, now: float) -> None:
        old = self.sources.by_unit.get(unit) or UnitDevices(new.root)
        if unit in self.sources.by_unit and new == old:
            return
        self.sources.set(unit, new)
        self._parts[unit] = _parts_by_parent(new)
        self.renumbering.set_cards(unit, tuple(new.cards()), is_silent=bool(new.fault))
        self.conditions.note_broken(old, new)
        # Whether a VF's going was meant depends on its PF.
        self.conditions.changed.update(key for _, key in self._gone)
        offers = {offer.resource.name: offer for offer in new.offers}
        self._name_clashes.pop(unit, None)
        for name in dict.fromkeys((*(offer.resource.name for offer in old.offers), *offers)):
            self._set_offer(unit, name, offers.get(name), now)

    def remove_unit(self, unit: str, now: float) -> None:
        if old := self.sources.by_unit.get(unit):
            self.set_unit(unit, UnitDevices(old.root), now)
            del self.sources.by_unit[unit], self._parts[unit]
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
        self.conditions.drains_changed()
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
        self.sources.unsettled = unsettled
        self._infer()
        due = self._allocations.advance(in_use, now)
        self.renumbering.compare(unsettled)
        self._take_disputes()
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

    def _take_disputes(self) -> None:
        last, self._disputes = self._disputes, self.renumbering.disputes
        if last is not self._disputes and (changed := last.items() ^ self._disputes.items()):
            self._judge_again({key for key, _ in changed})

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
        source = self.sources.by_unit[unit]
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
        ref, fault = (
            (resource.resource.name, device.key),
            self.sources.by_unit[unit].fault or device.fault,
        )
        if not (record := resource.devices.get(device.key)):
            record = resource.devices[device.key] = DeviceRecord(device, unit)
        elif (record.device, record.unit, record.fault) == (device, unit, fault):
            return
        known = record.entry and record.gone_at is None and record.device.id == device.id
        self._new_signs += not known or record.device.markers != device.markers
        record.device, record.unit, record.fault, record.gone_at = device, unit, fault, None
        self._gone.discard(ref)
        self._ownership.want(ref, device)
        self._changed_devices.add(ref)

    def _lose_device(self, resource: ResourceRecord, key: str, now: float) -> None:
        # Two workers can have one card for a moment, when its unit changes its name.
        for unit, offer in resource.offers.items():
            if unit != resource.devices[key].unit and self.sources.names(key):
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
            whole = record.device.part_of and self.sources.names(record.device.part_of)
            failed = not (self.sources.names(key) or whole or record.device.id in ids[name])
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
        self.conditions.unlisted.add(key)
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
                offers = self.sources.by_unit[unit].offers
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
        self.conditions.changed.add(key)
        self._changed_resources.add(name)

    def _entry(self, resource: Resource, record: DeviceRecord) -> Entry:
        entry = self._verdict_on(resource, record)
        starting = self.sources.is_starting(record.unit)
        disputed = bool(self._dispute_over(record.device))
        if record.gone_at is None and (record.drain or starting or disputed):
            return replace(entry, drained=bool(record.drain), starting=starting, disputed=disputed)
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
            return Entry(device, drain_reason(record.drain), withheld=True, faulty=faulty)
        room, holders = holdings.room(name, device)
        shortage = holders and f"it is still held by {holders}, under IDs that it no longer has"
        obstacle = holdings.obstacle(resource, device) or self._ownership.obstacle(resource, device)
        node_obstacle = holdings.node_obstacle(resource, device)
        if obstacle or node_obstacle or shortage or device is not record.device:
            self._waiting.add((name, device.key))
        if obstacle or (shortage and not room):
            return Entry(device, obstacle or shortage, withheld=True, faulty=faulty)
        if node_obstacle:
            return Entry(device, node_obstacle, True, faulty, keeps_holders=not faulty)
        if dispute := self._dispute_over(device):
            reason = record.verdict.fault or dispute
            return Entry(device, reason, True, faulty, keeps_holders=not faulty)
        if self._drains is None and not faulty:
            return Entry(device, DRAINS_UNKNOWN, keeps_holders=True)
        if shortage:
            warning = f"only {room} of its {device.units} IDs are offered, since {shortage}"
            device = replace(device, warnings=(*device.warnings, warning))
        return Entry(
            device, record.verdict.reason, False, faulty, room if shortage else None, shortage
        )

    def _dispute_over(self, device: Device) -> str:
        return self._disputes.get(device.key) or self._disputes.get(device.part_of, "")

    def _drain_of(self, keys: Iterable[str]) -> Drain | None:
        return next(filter(None, map(self._drains.get, keys)), None) if self._drains else None

    def _judge_again(self, keys: set[str] | None) -> None:
        """Mark the devices that have, or are a part of, this hardware. None marks all."""
        for name, resource in self.resources.items():
            for key, record in resource.devices.items():
                if keys is None or not keys.isdisjoint(record.device.drained_by):
                    self._changed_devices.add((name, key))
