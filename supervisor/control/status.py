"""Builds the status that commands and metrics are given, from memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from devwarden.proto.devices import Place, natural
from devwarden.proto.facts import StaticPods
from devwarden.proto.problems import Problem
from devwarden.proto.status import (
    AllocationStatus,
    ClaimStatus,
    DeviceStatus,
    ResourceStatus,
    StaticPodStatus,
    Status,
)
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.ids import IdRun
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.records import DeviceRecord, ResourceRecord
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.placement.layouts import Layouts
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.placement.placer import Placer
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.system.problems import Problems


class StatusBuilder(NamedTuple):
    """Reads the parts that `status` and `discover` have in common."""

    inventory: Inventory
    history: History
    record: Allocations
    lists: DeviceLists
    units: UnitTree
    drains: Drains
    problems: Problems
    placer: Placer
    layouts: Layouts

    def build(self, in_full: Callable[[str], bool]) -> Status:
        """Devices whose key is `in_full` come with their history and their grant."""
        resources, devices, index = [], [], self.inventory.index
        machine = self.placer.machine()
        for name, resource in sorted(
            self.inventory.resources.items(), key=lambda each: str(each[0])
        ):
            all_pods = index.pods(name)
            resources.append(self._resource(resource, all_pods))
            for record in sorted(resource.devices.values(), key=lambda r: natural(r.device.name)):
                bundled = resource.resource.bundle
                pods = all_pods if bundled else index.pods(name, record.device.key)
                device = _device(resource.snapshot, record, pods, machine)
                if self.record.claims:
                    device = replace(device, claims=index.claims(name, device.key))
                full = in_full(device.key) and device.key in resource.snapshot.by_key
                devices.append(self._in_full(device, resource.snapshot, record) if full else device)
        workers = self.units.workers
        problems = (*self.problems.all(), *filter(None, (w.problem() for w in workers.values())))
        skipped = [skipped for report in self.units.reports() for skipped in report.skipped]
        static = (self.units.fact(StaticPods) or StaticPods(())).pods
        return Status(
            resources=tuple(resources),
            devices=tuple(devices),
            skipped=tuple(sorted(skipped, key=lambda s: natural(s.name))),
            workers=tuple(workers[name].status() for name in sorted(workers, key=natural)),
            problems=tuple(problem.message for problem in problems),
            problem_details=(*problems, *_shortfalls(resources, devices, static)),
            static_pods=static,
            drains=tuple(self.drains.by_key.values()),
            containers=self.layouts.current(),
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
                for a in self.record.everything().values()
                if a.kind or a.shares
            ),
            claims=tuple(map(_claim, self.record.claims.values())),
        )

    def _in_full(
        self, device: DeviceStatus, snapshot: Snapshot, record: DeviceRecord
    ) -> DeviceStatus:
        keys = snapshot.members() if snapshot.resource.bundle else {device.key: 1}
        history = self.history.lead_up_to(device.key, tuple(record.history))
        return replace(device, history=history, grant=snapshot.grant(keys))

    def _resource(self, record: ResourceRecord, pods: tuple[str, ...]) -> ResourceStatus:
        listed, refusal = self.lists.describe(record.snapshot)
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


def with_registrations(status: Status, resources: Iterable[ResourceStatus]) -> Status:
    """`resources` are those of the status, with what a front end knows of them."""
    resources = tuple(resources)
    unregistered = (
        Problem("kubelet", f"{r.name} is not registered: {r.reason}", r.name)
        for r in resources
        if not r.registered
    )
    details = (*status.problem_details, *unregistered)
    return replace(status, resources=resources, problem_details=details)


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
    by_reason: dict[str, list[IdRun]] = {}
    for run in runs:
        if run.retired:
            by_reason.setdefault(run.reason, []).append(run)
    lines = []
    for reason, found in by_reason.items():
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
        nvlink_peers=tuple(machine.devices[key].name for key in machine.links.get(device.key, ())),
    )
