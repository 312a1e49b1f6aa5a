"""This module builds the status that commands and metrics are given, from memory."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from devwarden.proto.devices import Place, natural
from devwarden.proto.facts import StaticPods
from devwarden.proto.grouping import grouped
from devwarden.proto.problems import Problem
from devwarden.proto.status import (
    AllocationStatus,
    ClaimStatus,
    DeviceStatus,
    ResourceStatus,
    StaticPodStatus,
    Status,
)
from devwarden.proto.text import first_few
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.inventory.ids import IdRun
from devwarden.supervisor.inventory.records import DeviceRecord, ResourceRecord
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.parts import Parts
from devwarden.supervisor.placement.machine import Machine


def build_status(parts: Parts, in_full: Callable[[str], bool]) -> Status:
    """Devices whose key is `in_full` come with their history and their grant."""
    resources, devices, index = [], [], parts.inventory.index
    machine, repairs = parts.placer.machine(), parts.history.repairs()
    for name in sorted(parts.inventory.resources, key=str):
        resource, all_pods = parts.inventory.resources[name], index.pods(name)
        snapshot, bundled = resource.snapshot, resource.resource.bundle
        resources.append(_resource(parts.lists, resource, all_pods))
        for record in sorted(resource.devices.values(), key=lambda r: natural(r.device.name)):
            key = record.device.key
            pods = all_pods if bundled else index.pods(name, key)
            device = _device(snapshot, record, pods, machine)
            remedy, useless = parts.inventory.conditions.prognosis(record)
            device = replace(device, claims=index.claims(name, key), remedy=remedy, useless=useless)
            if in_full(key) and key in snapshot.by_key:
                history = parts.history.lead_up_to(key, tuple(record.history))
                grant = snapshot.grant(snapshot.members() if bundled else {key: 1})
                own = tuple(event for event in repairs if key in event.keys)
                device = replace(device, history=history, grant=grant, repairs=own)
            devices.append(device)
    workers = parts.units.workers
    problems = (*parts.problems.all(), *filter(None, (w.problem() for w in workers.values())))
    problems += tuple(_held_and_missing(parts))
    skipped = [skipped for report in parts.units.reports() for skipped in report.skipped]
    skipped = [replace(s, remedy=s.remedy or "inspect") if s.failed else s for s in skipped]
    missing = parts.inventory.conditions.missing.values()
    skipped += (card for card in missing if in_full(card.key))
    static = (parts.units.fact(StaticPods) or StaticPods(())).pods
    return Status(
        resources=tuple(resources),
        devices=tuple(devices),
        skipped=tuple(sorted(skipped, key=lambda s: natural(s.name))),
        workers=tuple(workers[name].status() for name in sorted(workers, key=natural)),
        problems=tuple(problem.message for problem in problems),
        problem_details=(*problems, *_shortfalls(resources, devices, static)),
        static_pods=static,
        drains=tuple(parts.drains.by_key.values()),
        containers=parts.layouts.current(),
        allocations=tuple(
            AllocationStatus(
                str(a.resource_id),
                a.pod,
                a.pod_uid,
                a.container,
                len(a.ids),
                tuple(sorted(a.hardware)),
                a.claim,
            )
            for a in parts.record.everything().values()
            if a.kind or a.shares
        ),
        claims=tuple(map(_claim, parts.record.claims.values())),
    )


def _held_and_missing(parts: Parts) -> Iterator[Problem]:
    """A card that went before a restart or a reload has no row that could show its failure."""
    for key, card in parts.inventory.conditions.missing.items():
        pods = sorted({each.pod or each.pod_uid for each in parts.inventory.holders([key])})
        if pods and key in parts.history.failed:
            held = f"pod {first_few(pods, 3)} still holds it"
            yield Problem("device", f"{card.name} is gone from the node, and {held}", card.name)


def _resource(lists: DeviceLists, record: ResourceRecord, pods: tuple[str, ...]) -> ResourceStatus:
    listed, refusal = lists.describe(record.snapshot)
    is_listed = record.resource.api == "deviceplugin"
    return ResourceStatus(
        name=str(listed.resource.id),
        kind=listed.resource.kind,
        registered=False,
        reason=refusal if record.complete else "waiting for its workers' first reports",
        healthy=0 if is_listed and listed.oversize else listed.healthy,
        total=listed.total,
        bundled=listed.resource.bundle is not None,
        tracked=listed.resource.ids_name_devices,
        list_bytes=listed.worst_size if is_listed else 0,
        pods=pods,
        retired=_retired(listed.ids.runs),
        role=listed.resource.role,
        api=listed.resource.api,
    )


def _claim(claim: Claim) -> ClaimStatus:
    devices = dict.fromkeys(device.name for device in claim.devices)
    pods = {uid: uid for uid in claim.pod_uids} | {user.pod_uid: user.pod for user in claim.users}
    return ClaimStatus(str(claim.ref), claim.ref.uid, tuple(devices), tuple(sorted(pods.values())))


def _shortfalls(
    resources: Sequence[ResourceStatus],
    devices: Iterable[DeviceStatus],
    pods: Iterable[StaticPodStatus],
) -> Iterator[Problem]:
    if not resources:
        yield Problem("resource", "no resources are served")
    for resource in resources:
        if not resource.total:
            yield Problem("resource", f"{resource.name} has no devices", resource.name)
    for d in devices:
        if not (d.healthy or d.drained):
            yield Problem("device", f"{d.name} of {d.resource} is Unhealthy: {d.reason}", d.name)
    for pod in pods:
        # A rejection, and a file that was never valid, are among the problems.
        if pod.name and pod.needs_attention and pod.state != "rejected":
            yield Problem("static_pod", f"static pod {pod.describe()}", pod.name)


def _retired(runs: Iterable[IdRun]) -> tuple[str, ...]:
    lines = []
    for reason, found in grouped((run for run in runs if run.retired), lambda r: r.reason).items():
        first, more = found[0], sum(run.size for run in found) - 1
        name = f"{first.stem}{first.numbers.start if first.numbers else ''}"
        lines.append(f"ID {name} and {more} more: {reason}" if more else f"ID {name}: {reason}")
    return tuple(lines)


def _device(
    snapshot: Snapshot, record: DeviceRecord, pods: tuple[str, ...], machine: Machine
) -> DeviceStatus:
    assert record.entry
    device, bundled = record.entry.device, snapshot.resource.bundle is not None
    return DeviceStatus(
        name=device.name,
        key=device.key,
        resource=str(snapshot.resource.id),
        id="" if bundled else device.id,
        units=device.units,
        healthy=not record.entry.reason,
        reason=record.entry.reason,
        since=record.since,
        transitions=record.transitions,
        drained=record.drain is not None,
        warnings=device.warnings,
        numa=device.location.numa,
        details=device.details,
        worker=record.unit,
        pods=pods,
        pcie_path=device.location.pcie_path,
        parent=device.location.parent,
        attributes=device.attributes,
        place=machine.places.get(device.key) or Place(device.location.numa),
        cache=device.location.cache,
        recovers_in=record.recovers_in(time.monotonic()),
        nvlink_peers=tuple(machine.devices[key].name for key in machine.links.get(device.key, ())),
    )
