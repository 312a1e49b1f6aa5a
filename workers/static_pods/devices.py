"""Gives a static pod the devices that it had, and notices when it has got others."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from devwarden.proto.facts import DevicePreference
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.records import Devices, Record
from devwarden.workers.static_pods.world import World


def total(records: Iterable[Record], more: Devices | None = None) -> Devices:
    """Return the devices that these pods last had, all together."""
    found = {resource: Counter(keys) for resource, keys in (more or {}).items()}
    for record in records:
        for resource, keys in record.devices.items():
            found.setdefault(resource, Counter()).update(keys)
    return {resource: dict(keys) for resource, keys in found.items()}


def preferences(record: Record, new: Manifest) -> tuple[DevicePreference, ...]:
    """Return what each container had. A container that is new gets what no other one claims."""
    spare = {resource: Counter(keys) for resource, keys in record.devices.items()}
    own = []
    for request in new.requests:
        had = Counter(record.by_container.get(request.container, {}).get(request.resource))
        own.append(Counter(sorted(had.elements())[: request.amount]))
        spare[request.resource] = spare.get(request.resource, Counter()) - own[-1]
    for request, keys in zip(new.requests, own, strict=True):
        more = Counter(sorted(spare[request.resource].elements())[: request.amount - keys.total()])
        keys.update(more)
        spare[request.resource] -= more
    pairs = zip(new.requests, own, strict=True)
    return tuple(
        DevicePreference(request.resource, request.amount, dict(keys)) for request, keys in pairs
    )


def _is_bound(world: World, record: Record) -> bool:
    """Return whether the pod must keep its adapters, since others can be on another network."""
    names = record.current.pod, record.current.pod.removeprefix("default/")
    patterns = world.config.table.may_move
    return not (record.may_move or any(fnmatchcase(n, p) for n in names for p in patterns))


def lack(world: World, record: Record, new: Manifest) -> str:
    """Return why the pod cannot have enough devices for this manifest, or ""."""
    return world.supply.lack(new, record.run) or _kept_for_moves(world, record, new)


def wrong_adapter(world: World, record: Record, new: Manifest) -> str:
    """Return why the pod would now get an adapter that it must not have, or ""."""
    supply, last = world.supply, record.run
    own = supply.adapters(record.devices)
    if _is_bound(world, record) and (missing := supply.missing(new, last, own)):
        move = f"`devwarden restart --move {record.current.pod}` lets it take another"
        return f"its own adapter {', '.join(missing)} is not Healthy and free; {move}"
    others = (each for each in world.displaced() if each is not record and _is_bound(world, each))
    if not supply.can_leave(new, last, own, supply.adapters(total(others))):
        return "the free adapters are kept for the static pods that had them"
    return ""


def can_all_keep(world: World, record: Record, new: Manifest) -> bool:
    """Return whether the pod can have every device that it had, and leave other pods theirs."""
    supply, last = world.supply, record.run
    others = total(each for each in world.displaced() if each is not record)
    has_own = record.may_move or not supply.missing(new, last, record.staying)
    return has_own and supply.can_leave(new, last, record.devices, others)


def _kept_for_moves(world: World, record: Record, new: Manifest) -> str:
    """Return why the pod must leave the free devices to pods that were evicted to them, or ""."""
    for resource, count in () if record.leaving else new.needs.items():
        needing = (each for each in world.folder.records if resource in each.current.needs)
        promised = sum(sum(each.leaving.get(resource, {}).values()) for each in needing)
        if promised and len(world.supply.free(resource, record.run)) - promised < count:
            return f"what is free of {resource} is kept for a pod that is leaving a failed device"
    return ""


def are_recorded(world: World, manifest: Manifest, uid: str) -> bool:
    """Return whether the record of allocations has the devices of each of the pod's containers."""
    held = {(each.container, each.resource) for each in world.supply.held_by(manifest.pod, uid)}
    return all((request.container, request.resource) in held for request in manifest.requests)


def note(world: World, record: Record, uid: str) -> None:
    """Remember the devices that the manifest in force has been given, and announce a move."""
    supply, manifest = world.supply, record.current
    if not are_recorded(world, manifest, uid):
        return
    by_container: dict[str, Devices] = {}
    ids: dict[str, set[str]] = {}
    for held in supply.held_by(manifest.pod, uid):
        keys = supply.count_by_key(held.resource, held.ids)
        if supply.names_devices(held.resource) and sum(keys.values()) < len(held.ids):
            return  # While the daemon starts, it cannot tell yet which device an ID is of.
        if keys:
            by_container.setdefault(held.container, {})[held.resource] = keys
            ids.setdefault(held.resource, set()).update(held.ids)
    devices = {resource: supply.count_by_key(resource, its) for resource, its in ids.items()}
    moves = []
    for resource, keys in devices.items():
        before, now = Counter(record.devices.get(resource)), Counter(keys)
        if before - now and now - before:
            left, got = (supply.describe(resource, each) for each in (before - now, now - before))
            moves.append(f"from {left} to {got} of {resource}")
    if moves:
        world.announce(record, "pod_moved", f"it has moved {'; '.join(moves)}")
    unknown = {
        r: keys for r, keys in record.devices.items() if r in manifest.needs.keys() - devices
    }
    if not unknown:
        record.by_container = by_container
    record.devices, record.may_move, record.leaving = unknown | devices, False, {}
