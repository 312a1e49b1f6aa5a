"""Builds the status that commands and metrics are given, from memory."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from devwarden.proto.devices import natural
from devwarden.proto.status import DeviceStatus, ResourceStatus, Status
from devwarden.supervisor.inventory import grants
from devwarden.supervisor.inventory.allocations import Holders, tracked
from devwarden.supervisor.inventory.inventory import Record, Shelf
from devwarden.supervisor.reconciler import Core


def describe(core: Core, holders: Holders, in_full: Callable[[str], bool]) -> Status:
    """Devices whose key is `in_full` come with their history and their grant."""
    resources, devices = [], []
    for name, shelf in sorted(core.inventory.shelves.items()):
        pods = holders.get(name, {})
        resources.append(_resource(shelf, pods.get("", ())))
        for record in sorted(shelf.records.values(), key=lambda r: natural(r.device.name)):
            devices.append(_device(shelf, record, pods, in_full(record.device.key)))
    workers = [core.fleet.units[name].status() for name in sorted(core.fleet.units, key=natural)]
    faults = [worker.fault for worker in core.fleet.units.values() if worker.fault]
    skipped = [skipped for report in core.reports() for skipped in report.skipped]
    return Status(
        resources=tuple(resources),
        devices=tuple(devices),
        skipped=tuple(sorted(skipped, key=lambda s: natural(s.name))),
        workers=tuple(workers),
        problems=(*core.problems.all(), *faults),
        drains=tuple(core.drains.by_key.values()),
    )


def _resource(shelf: Shelf, pods: tuple[str, ...]) -> ResourceStatus:
    assert shelf.view
    view = shelf.view
    return ResourceStatus(
        name=view.resource.name,
        kind=view.resource.kind,
        registered=False,
        reason=shelf.refusal
        or ("" if shelf.complete else "waiting for its workers' first reports"),
        healthy=0 if view.oversize else view.healthy,
        total=view.total,
        bundled=view.resource.bundle is not None,
        tracked=tracked(view),
        list_bytes=view.worst_size,
        pods=pods,
    )


def _device(
    shelf: Shelf, record: Record, pods: Mapping[str, tuple[str, ...]], in_full: bool
) -> DeviceStatus:
    assert shelf.view and record.entry
    view, device = shelf.view, record.entry.device
    bundled = view.resource.bundle is not None
    status = DeviceStatus(
        name=device.name,
        key=device.key,
        resource=view.resource.name,
        id="" if bundled else device.id,
        units=device.units,
        healthy=not record.entry.reason,
        reason=record.entry.reason,
        since=record.since,
        transitions=record.transitions,
        drained=record.drain is not None,
        warnings=device.warnings,
        numa=device.numa,
        details=device.details,
        worker=record.unit,
        pods=pods.get("" if bundled else device.id, ()) if bundled or tracked(view) else (),
    )
    if not in_full or device.key not in view.by_key:
        return status
    keys = view.members() if bundled else {device.key: 1}
    return replace(status, history=tuple(record.history), grant=grants.combine(view, keys))
