"""The inventory turns reports, drains and allocations into a snapshot of each resource.

A refresh looks only at the devices that something has happened to.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from devwarden.proto.devices import Device, Grant, Resource, ResourceId
from devwarden.proto.kinds import is_hotplug
from devwarden.proto.settings import Health
from devwarden.proto.status import Drain, Holder
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.events import TimePassed
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.conditions import Conditions, drain_reason
from devwarden.supervisor.inventory.health import judge
from devwarden.supervisor.inventory.inference import infer
from devwarden.supervisor.inventory.lockouts import Lockout, covering
from devwarden.supervisor.inventory.ownership import Ownership, Ref
from devwarden.supervisor.inventory.records import DeviceRecord, ResourceRecord
from devwarden.supervisor.inventory.renumbering import Renumbering
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.inventory.sources import Sources, UnitDevices
from devwarden.supervisor.inventory.spelling import Names
from devwarden.supervisor.inventory.withholding import AllocationIndex
from devwarden.supervisor.system.log import log

GONE = "gone from the node: removed, or its driver is unloaded"
DRAINS_UNKNOWN = "it may be drained, and the state folder that has the drains does not answer"


class Inventory:
    """The inventory has every resource and device.

    It does no I/O and has no clock: the time is handed in.
    """

    def __init__(self, allocations: Allocations, health: Health) -> None:
        self.resources: dict[ResourceId, ResourceRecord] = {}
        self.health = health
        self.index = AllocationIndex(Allocations((), (), "", 0), {})
        self.index.version = -1  # The first refresh must index whatever was stored.
        self.sources = Sources()
        self.renumbering = Renumbering(allocations, self.sources)
        self.conditions = Conditions(self.resources, self.sources, self.holders, self._drain_of)
        self._allocations = allocations
        self._ownership = Ownership()
        # These two are None while the state folder hangs.
        self._drains: Mapping[str, Drain] | None = {}
        self._lockouts: Mapping[str, Lockout] | None = {}
        # It says by key why a card's nodes may be another card's, as of the last refresh.
        self._disputes: dict[str, str] = {}
        # The next refresh must look at these.
        self._changed_devices: set[Ref] = set()
        self._changed_resources: set[ResourceId] = set()
        self._gone: set[Ref] = set()
        self._recovering: dict[Ref, float] = {}
        self._waiting: set[Ref] = set()
        self._outdated_grants: dict[Ref, list[str]] = {}

    @property
    def contended(self) -> bool:
        """Return whether anything waits for a pod to let go of it."""
        return bool(self._waiting) or any(m.void for m in self.index.mismatches.values())

    def snapshots(self) -> dict[ResourceId, Snapshot]:
        """Return the snapshots that may be shown to the kubelet."""
        return {
            resource_id: record.snapshot
            for resource_id, record in self.resources.items()
            if record.complete
        }

    def devices(self) -> list[Device]:
        """Return each resource's devices, so that one piece of hardware can come more than once."""
        records = (r for resource in self.resources.values() for r in resource.devices.values())
        return [record.entry.device for record in records if record.entry]

    def gone(self) -> Iterator[Device]:
        """Yield the devices that have gone and are still listed, each with that as its fault."""
        for resource_id, key in self._gone:
            record = self.resources[resource_id].devices[key]
            remedy, useless = self.conditions.prognosis(record)
            if is_hotplug(record.kind):
                yield replace(
                    record.device, fault=GONE, remedy=remedy or "inspect", useless=useless
                )

    def names(self) -> Names:
        """Return the names of the devices, and of the unoffered cards that can be drained."""
        skipped = [each for unit in self.sources.by_unit.values() for each in unit.skipped]
        by_resource: dict[str, list[Device]] = {}
        for resource, record in self.resources.items():
            devices = [each.entry.device for each in record.devices.values() if each.entry]
            # A plain name stands for the resource under both APIs.
            for word in {resource.name, str(resource)}:
                by_resource.setdefault(word, []).extend(devices)
        return Names(self.devices(), by_resource, skipped, self.conditions.missing.values())

    def holders(self, keys: Collection[str]) -> tuple[Holder, ...]:
        """Return the containers that have any of this hardware, through whichever resource."""
        hardware, blind = set(keys), set()
        # The shares of an earlier release, or of another plugin's grant, may not name their PF.
        for unit in self.sources.by_unit.values():
            hardware.update(*(unit.parts[key] for key in unit.parts.keys() & keys))
        for resource in self.resources.values():
            for key in resource.devices.keys() & keys:
                hardware.update(resource.devices[key].device.hardware)
                hardware.add(resource.devices[key].device.part_of)
                bundle = resource.resource.bundle
                # A shared pool's containers are moved off a CPU, and so hold none.
                if not (resource.resource.ids_name_devices or (bundle and bundle.per_device)):
                    blind.add(resource.resource.id)
        return self.index.holders(keys, hardware, blind)

    def held_hardware(self, kind: str) -> set[str]:
        held = self._allocations.grants().values()
        return {
            key for allocation in held if allocation.kind == kind for key in allocation.hardware
        }

    def problems(self) -> Iterator[str]:
        for unit in self.sources.by_unit.values():
            for name in unit.offer_of:
                if (owner := self.resources[name].root) != unit.root:
                    yield f"{name}: both {owner} and {unit.root} devices have this name; rename one"
        for record in self.resources.values():
            yield from record.clashes
        for shown, short in self.conditions.shortfalls():
            yield f"{shown} {short}; see `devwarden discover` and `lspci`"
        for (resource_id, _), texts in self._outdated_grants.items():
            yield from (f"{resource_id}: {text}" for text in texts)
        for unit in self.sources.by_unit.values():
            yield from unit.problems

    def set_unit(self, unit: str, new: UnitDevices, now: float) -> None:
        old = self.sources.by_unit.get(unit) or UnitDevices(new.root)
        if unit in self.sources.by_unit and new == old:
            return
        self.sources.set(unit, new)
        self.conditions.note_broken(old, new)
        # Whether a VF's going was meant depends on its PF.
        self.conditions.changed.update(key for _, key in self._gone)
        for resource_id in old.offer_of | new.offer_of:
            self._take_offer(unit, resource_id, now)
        # A first report can be the same as the preview, and still ends the doubt about each device.
        if new.starting != old.starting:
            offers = new.offer_of.items()
            self._changed_devices.update((r, d.key) for r, offer in offers for d in offer.devices)

    def remove_unit(self, unit: str, now: float) -> None:
        if old := self.sources.by_unit.get(unit):
            self.set_unit(unit, UnitDevices(old.root), now)
            del self.sources.by_unit[unit]
            if unit == old.root:
                self.forget_missing(unit)

    def forget_missing(self, root: str) -> None:
        """After a change of settings, a device that is missing may simply be wanted no more."""
        for resource_id, key in [ref for ref in self._gone if self.resources[ref[0]].root == root]:
            self._drop(resource_id, key)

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

    def set_lockouts(self, lockouts: Mapping[str, Lockout] | None) -> None:
        """Keep these cards, by `card_of`, from new pods. None means that they are not known."""
        last, self._lockouts = self._lockouts, lockouts
        if lockouts == last:
            return
        if last is None or lockouts is None:
            self._judge_again(None)
        for resource_id, resource in self.resources.items():
            for unit, offer in resource.offers.items():
                for device in offer.devices:
                    has_changed = covering(last, device) != covering(lockouts, device)
                    if has_changed and resource.devices[device.key].unit == unit:
                        self._take_device(resource, unit, device)
                        self._changed_devices.add((resource_id, device.key))

    def set_health(self, health: Health) -> None:
        self.health = health
        self._changed_devices.update(self._recovering)

    def refresh(
        self,
        now: float,
        unsettled: Collection[str],
        in_effect: Callable[[ResourceId], bool],
        in_use: Collection[str] = (),
    ) -> float:
        """Bring the snapshots up to date. Return when the clock alone will change one.

        `unsettled` has the roots beneath which a worker has yet to report. `in_use` has the
        hardware that containers run on.
        """
        self.sources.unsettled = unsettled
        self._infer()
        self._allocations.apply(TimePassed(now, in_use))
        self.renumbering.compare()
        if self._disputes != (disputes := self.sources.node_owners().disputes):
            self._disputes = disputes
            self._judge_again(None)
        self._take_allocations()
        due = min(self._allocations.due, self._forget_gone(now))
        changed = self._changed_devices
        changed |= self._ownership.settle(in_effect, now)
        changed.update(ref for ref, at in self._recovering.items() if now >= at)
        self._changed_devices = set()
        for resource_id, key in sorted(changed):
            if resource_id in self.resources and key in self.resources[resource_id].devices:
                self._judge(self.resources[resource_id], key, now)
        for name in self._changed_resources & self.resources.keys():
            self.resources[name].take_snapshot(tuple(self.index.held_ids.get(name, ())))
        self._changed_resources.clear()
        for record in self.resources.values():
            # Any worker that is yet to report may still offer a resource that has no root.
            if not record.complete and not (record.root in unsettled if record.root else unsettled):
                record.complete = True
                for key in (entry.device.key for entry in record.snapshot.entries if entry.reason):
                    record.devices[key].log_health(record.resource.id, self.holders([key]))
        return min(due, self._ownership.next_change(), *self._recovering.values())

    def _infer(self) -> None:
        """Work out the shares that grants lack."""
        if not (inferred := {k: a for k, a in self._allocations.grants().items() if a.inferred}):
            return
        present = {
            resource_id: {r.device.id: r.device for r in each.devices.values() if r.gone_at is None}
            for resource_id, each in self.resources.items()
            if each.offers
        }
        markers = {m.text: m for each in present.values() for d in each.values() for m in d.markers}
        for key, allocation in inferred.items():
            resource_id = allocation.resource_id
            resource = self.resources[resource_id].resource if resource_id in present else None
            by_id = present.get(resource_id, {})
            self._allocations.apply(infer(key, allocation, resource, by_id, markers))

    def _take_allocations(self) -> None:
        last, mismatches = self.index, self.renumbering.mismatches
        if (last.version, last.mismatches) == (self._allocations.version, mismatches):
            return
        self.index = AllocationIndex(self._allocations, mismatches)
        if mismatches != last.mismatches:
            self._judge_again(None)
            self._changed_resources.update(self.resources)
        for resource_id, kind in self.index.kinds.items():
            if resource_id not in self.resources:
                self.resources[resource_id] = ResourceRecord(
                    Resource(resource_id.name, kind, api=resource_id.api), root=""
                )
        self._changed_devices |= self._waiting
        for allocation in self.index.changed_since(last):
            self._changed_resources.add(allocation.resource_id)
            self._changed_devices.update(self._concerned_by(allocation))

    def _concerned_by(self, allocation: Allocation) -> Iterator[Ref]:
        """Yield the devices whose verdict may change when the allocation comes or goes."""
        resource_id, resource = allocation.resource_id, self.resources.get(allocation.resource_id)
        for share in allocation.shares:
            yield from self._ownership.devices_on(share.hardware) | {(resource_id, share.key)}
        if resource:
            entries = (resource.snapshot.by_id.get(h.share.id) for h in allocation.held_ids)
            yield from ((resource_id, entry.device.key) for entry in entries if entry)

    def _take_offer(self, unit: str, resource_id: ResourceId, now: float) -> None:
        """Take in what the unit now offers of the resource, which may be nothing."""
        source = self.sources.by_unit[unit]
        offer = source.offer_of.get(resource_id)
        if offer and resource_id not in self.resources:
            self.resources[resource_id] = ResourceRecord(offer.resource, source.root)
        resource = self.resources[resource_id]
        resource.root = resource.root or source.root
        if resource.root != source.root:
            return  # Another kind of device has the name, which is among the problems.
        old, was = resource.offers.get(unit), resource.resource
        resource.set_offer(unit, offer)
        self._changed_resources.add(resource_id)
        if resource.resource.ids_name_devices != was.ids_name_devices:
            self._changed_devices.update((resource_id, key) for key in resource.devices)
        missing = {device.key for device in old.devices} if old else set()
        for device in offer.devices if offer else ():
            missing.discard(device.key)
            self._take_device(resource, unit, device)
        for key in missing:
            if resource.devices[key].unit == unit:
                self._lose_device(resource, key, now)

    def _take_device(self, resource: ResourceRecord, unit: str, device: Device) -> None:
        ref = resource.resource.id, device.key
        if lockout := self.lockout_of(device):
            device = lockout.laid_over(device)
        fault = self.sources.by_unit[unit].fault or device.fault
        kind = device.kind_in(resource.resource)
        if not (record := resource.devices.get(device.key)):
            record = resource.devices[device.key] = DeviceRecord(device, kind, unit)
        elif (record.device, record.unit, record.fault) == (device, unit, fault):
            return
        record.device, record.kind, record.unit = device, kind, unit
        record.fault, record.gone_at = fault, None
        self._gone.discard(ref)
        self._ownership.want(ref, device)
        self._changed_devices.add(ref)

    def _lose_device(self, resource: ResourceRecord, key: str, now: float) -> None:
        # Two workers can have one card for a moment, when its unit changes its name.
        is_named = self.sources.names(resource.devices[key].kind, key)
        for unit, offer in resource.offers.items():
            if unit != resource.devices[key].unit and is_named:
                for device in (each for each in offer.devices if each.key == key):
                    return self._take_device(resource, unit, device)
        ref, record = (resource.resource.id, key), resource.devices[key]
        record.gone_at, record.fault = now, GONE
        self._gone.add(ref)
        self._ownership.want(ref, None)
        self._changed_devices.add(ref)

    def _forget_gone(self, now: float) -> float:
        """Unlist what has been gone long enough, or has not failed. Return when to look again."""
        due = math.inf
        ids: dict[ResourceId, set[str]] = {}
        for resource_id, key in list(self._gone):
            resource = self.resources[resource_id]
            record = resource.devices[key]
            if resource_id not in ids:
                ids[resource_id] = {
                    d.id for offer in resource.offers.values() for d in offer.devices
                }
            until = (record.gone_at or 0) + self.health.forget_after
            is_found = partial(self.sources.names, record.kind)
            # A card that is still there has only been divided anew.
            whole = record.device.part_of and is_found(record.device.part_of)
            failed = not (is_found(key) or whole or record.device.id in ids[resource_id])
            if failed and is_hotplug(record.kind):
                if now < until and not self._is_offered(key):
                    due = min(due, until)
                    continue
                if self.index.holds(resource_id, key):
                    continue
            if resource.complete and resource.offers:
                log.info("%s: %s is no longer listed", resource_id, record.device.name)
            self._drop(resource_id, key)
        for resource_id in self._changed_resources & self.resources.keys():
            if not (self.resources[resource_id].offers or self.resources[resource_id].devices):
                self.resources[resource_id].root = ""
                if resource_id not in self.index.kinds:
                    del self.resources[resource_id]
                self._retry_name(resource_id, now)
        return due

    def _is_offered(self, key: str) -> bool:
        """Return whether any resource has the key, as a pool may have a lost HCA's function."""
        records = (resource.devices.get(key) for resource in self.resources.values())
        return any(record and record.gone_at is None for record in records)

    def _drop(self, resource_id: ResourceId, key: str) -> None:
        ref, resource = (resource_id, key), self.resources[resource_id]
        del resource.devices[key]
        self.conditions.unlisted.add(key)
        self._changed_resources.add(resource_id)
        self._gone.discard(ref)
        self._waiting.discard(ref)
        self._recovering.pop(ref, None)
        self._outdated_grants.pop(ref, None)

    def _retry_name(self, resource_id: ResourceId, now: float) -> None:
        """A resource name has come free, and another kind of device may have wanted it."""
        for unit, source in self.sources.by_unit.items():
            if resource_id in source.offer_of:
                self._take_offer(unit, resource_id, now)

    def _judge(self, resource: ResourceRecord, key: str, now: float) -> None:
        resource_id, record = resource.resource.id, resource.devices[key]
        ref = resource_id, key
        record.verdict = judge(record.verdict, record.fault, now, self.health.recover_after)
        self._recovering.pop(ref, None)
        if record.verdict.recovers_at is not None:
            self._recovering[ref] = record.verdict.recovers_at
        self._outdated_grants.pop(ref, None)
        wrong = list(self.index.outdated_grants(resource.resource, record.device))
        if wrong and not record.fault:
            self._outdated_grants[ref] = wrong
        entry = self._entry(resource.resource, record)
        if record.advance(entry, resource_id) and resource.complete:
            record.log_health(resource_id, self.holders([key]))
        self.conditions.changed.add(key)
        self._changed_resources.add(resource_id)

    def _entry(self, resource: Resource, record: DeviceRecord) -> Entry:
        entry = self._verdict_on(resource, record)
        if (lockout := self.lockout_of(record.device)) and lockout.bars_admins:
            entry = replace(entry, bars_admins=True)
        starting = self.sources.is_starting(record.unit)
        disputed = bool(self._dispute_over(record.device))
        if record.gone_at is None and (record.drain or starting or disputed):
            return replace(entry, drained=bool(record.drain), starting=starting, disputed=disputed)
        return entry

    def _verdict_on(self, resource: Resource, record: DeviceRecord) -> Entry:
        resource_id, index = resource.id, self.index
        device, faulty = record.device, bool(record.verdict.fault)
        if (served_id := index.served_id(resource_id, device)) != device.id:
            device = replace(device, id=served_id)
        record.drain = self._drain_of(device.drained_by)
        self._waiting.discard((resource_id, device.key))
        if record.gone_at is not None:
            # Its nodes may be another card's by now.
            return Entry(replace(device, grant=Grant()), GONE, withheld=True, faulty=True)
        if record.drain:
            return Entry(device, drain_reason(record.drain), withheld=True, faulty=faulty)
        room, holders = index.room(resource_id, device)
        shortage = holders and f"it is still held by {holders}, under IDs that it no longer has"
        obstacle = index.obstacle(resource, device) or self._ownership.obstacle(resource, device)
        node_obstacle = index.node_obstacle(resource, device)
        if obstacle or node_obstacle or shortage or device is not record.device:
            self._waiting.add((resource_id, device.key))
        if obstacle or (shortage and not room):
            return Entry(device, obstacle or shortage, withheld=True, faulty=faulty)
        if node_obstacle:
            return Entry(device, node_obstacle, True, faulty, keeps_holders=not faulty)
        if doubt := self._dispute_over(device) or device.withheld:
            reason = record.verdict.fault or doubt
            return Entry(device, reason, True, faulty, keeps_holders=not faulty)
        if lockout := self.lockout_of(device):
            if index.holds(resource_id, device.key):
                self._waiting.add((resource_id, device.key))
            reason = record.verdict.fault or lockout.reason
            return Entry(device, reason, True, faulty, keeps_holders=not faulty)
        if (self._drains is None or self._lockouts is None) and not faulty:
            return Entry(device, DRAINS_UNKNOWN, keeps_holders=True)
        if shortage:
            warning = f"only {room} of its {device.units} IDs are offered, since {shortage}"
            device = replace(device, warnings=(*device.warnings, warning))
        return Entry(
            device, record.verdict.reason, False, faulty, room if shortage else None, shortage
        )

    def _dispute_over(self, device: Device) -> str:
        return self._disputes.get(device.key) or self._disputes.get(device.part_of, "")

    def lockout_of(self, device: Device) -> Lockout | None:
        return covering(self._lockouts, device)

    def _drain_of(self, keys: Iterable[str]) -> Drain | None:
        return next(filter(None, map(self._drains.get, keys)), None) if self._drains else None

    def _judge_again(self, keys: set[str] | None) -> None:
        """Mark the devices that have, or are a part of, this hardware. None marks all."""
        for resource_id, resource in self.resources.items():
            for key, record in resource.devices.items():
                if keys is None or not keys.isdisjoint(record.device.drained_by):
                    self._changed_devices.add((resource_id, key))
