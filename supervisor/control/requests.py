"""Carries out each request that comes in on the control socket, and answers with a status."""

import os
from collections.abc import Awaitable, Callable

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.control import ControlError, Request
from devwarden.proto.status import Status
from devwarden.supervisor.control import static_pods
from devwarden.supervisor.control.draining import Draining
from devwarden.supervisor.control.status import StatusBuilder, with_registrations
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.kubelet.deviceplugin.front_end import DevicePluginFrontEnd
from devwarden.supervisor.kubelet.lazy_dra import LazyDra
from devwarden.supervisor.kubelet.pod_tracker import PodTracker
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.observers.readiness import Readiness
from devwarden.supervisor.placement.layouts import Layouts
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.reports import Reports
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule

# A drain waits this many seconds for the workers' first reports.
DRAIN_LIMIT = 2.0


class Requests(Struct):
    """`reload` returns once the new config is in force, or raises ControlError."""

    reload: Callable[[], Awaitable[None]]
    draining: Draining
    status: StatusBuilder
    inventory: Inventory
    history: History
    units: UnitTree
    reports: Reports
    pods: PodTracker
    device_plugin: DevicePluginFrontEnd
    dra: LazyDra
    layouts: Layouts
    readiness: Readiness
    problems: Problems
    schedule: Schedule

    async def answer(self, request: Request) -> Status:
        self.problems.clear("accept")
        keys, changed = await self._carry_out(request)
        keys |= {device.key for device in self.inventory.devices() if device.part_of in keys}
        if request.command != "metrics":
            await self.pods.freshen()
        holders = self.inventory.holders(keys)
        if request.command == "holders":
            return Status((), (), (), (), (), ready=self.readiness.ready, holders=holders)
        # A command that changes devices has no use for their details, which take long to gather.
        status = self._status(in_full=keys if request.only_looks else set())
        if request.command == "metrics":
            samples = (s for worker in self.units.workers.values() for s in worker.samples)
            latencies = self.device_plugin.latencies()
            latencies += self.dra.loaded.latencies() if self.dra.loaded else ()
            return replace(status, latencies=latencies, samples=(*samples, *self.layouts.samples()))
        if request.command == "report":
            return replace(status, histories=tuple(self.history.all()))
        if request.words or request.all:
            devices = tuple(device for device in status.devices if device.key in keys)
            status = replace(status, devices=devices, holders=holders, changed=changed)
            return replace(status, keys=tuple(sorted(keys)))
        return status

    async def _carry_out(self, request: Request) -> tuple[set[str], bool]:
        """Return the keys of the devices that it is about, and whether it has changed them."""
        match request.command:
            case "static_pods" | "restart":
                await static_pods.catch_up(self.units, request.restart)
            case "reload":
                await self.reload()
            case "drain" | "undrain":
                return await self._change_drains(request)
        if request.command == "holders" or not request.words:
            return set(request.words), False
        names = self.inventory.names()
        return {each.device.key for word in request.words for each in names.find(word)}, False

    async def _change_drains(self, request: Request) -> tuple[set[str], bool]:
        # Just after a start or a reload, a resource may still lack devices.
        settled = await self.reports.wait_until_settled(DRAIN_LIMIT)
        if request.command == "drain" and request.in_bulk and not settled:
            raise ControlError("nothing was changed: devices are still being found; try again")
        change = self.draining.drain if request.command == "drain" else self.draining.undrain
        outcome = await change(request)
        await self.schedule.now()
        return outcome

    def _status(self, in_full: set[str]) -> Status:
        """Return the status, with what only a running daemon knows."""
        status = self.status.build(in_full.__contains__)
        resources = map(self.device_plugin.with_registration, status.resources)
        if dra := self.dra.loaded:
            resources = map(dra.with_registration, resources)
            status = replace(status, claims=tuple(map(dra.with_refusal, status.claims)))
        return replace(
            with_registrations(status, resources),
            pid=os.getpid(),
            ready=self.readiness.ready,
            pods_known=self.pods.pods_known,
        )
