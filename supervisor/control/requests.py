"""This module carries out each request on the control socket, and answers with a status."""

import os
from collections.abc import Awaitable, Callable

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.control import ControlError, Request
from devwarden.proto.jobs import STATIC_POD_PUBLISHER, STATIC_POD_SCANNER
from devwarden.proto.messages import CatchUp, Restart
from devwarden.proto.problems import Problem
from devwarden.proto.status import Status
from devwarden.supervisor.control.draining import Draining
from devwarden.supervisor.control.repairing import Repairing
from devwarden.supervisor.control.status import build_status
from devwarden.supervisor.kubelet.deviceplugin.front_end import DevicePluginFrontEnd
from devwarden.supervisor.kubelet.lazy_dra import LazyDra
from devwarden.supervisor.kubelet.pod_tracker import PodTracker
from devwarden.supervisor.observers.readiness import Readiness
from devwarden.supervisor.parts import Parts

# A drain waits this many seconds for the workers' first reports.
DRAIN_LIMIT = 2.0


class Requests(Struct):
    """`reload` returns once the new config is in force, or raises ControlError."""

    reload: Callable[[], Awaitable[None]]
    draining: Draining
    repairing: Repairing
    parts: Parts
    pods: PodTracker
    device_plugin: DevicePluginFrontEnd
    dra: LazyDra
    readiness: Readiness

    async def answer(self, request: Request) -> Status:
        parts = self.parts
        parts.problems.clear("accept")
        if request.command == "verify":
            return await self._verify(request)
        keys, changed = await self._carry_out(request)
        keys |= {device.key for device in parts.inventory.devices() if device.part_of in keys}
        if request.command != "metrics":
            await self.pods.freshen()
        holders = parts.inventory.holders(keys)
        if request.command == "holders":
            return Status((), (), (), (), (), ready=self.readiness.ready, holders=holders)
        # A command that changes devices has no use for their details, which take long to gather.
        status = self._status(in_full=keys if request.only_looks else set())
        if request.command == "metrics":
            samples = (s for worker in parts.units.workers.values() for s in worker.samples)
            latencies = self.device_plugin.latencies()
            latencies += self.dra.loaded.latencies() if self.dra.loaded else ()
            return replace(
                status, latencies=latencies, samples=(*samples, *parts.layouts.samples())
            )
        if request.command == "report":
            return replace(status, histories=tuple(parts.history.all()))
        if request.words or request.all:
            devices = tuple(device for device in status.devices if device.key in keys)
            status = replace(status, devices=devices, holders=holders, changed=changed)
            failed = tuple(sorted(keys & parts.history.failed.keys()))
            return replace(status, keys=tuple(sorted(keys)), failed_keys=failed)
        return replace(status, changed=changed)

    async def _verify(self, request: Request) -> Status:
        if not (await self.parts.reports.wait_until_settled(DRAIN_LIMIT) and self.readiness.ready):
            raise ControlError("nothing was tested: devices are still being found; try again")
        await self.pods.freshen()
        tests = tuple(await self.repairing.verify(request))
        repair = replace(self.repairing.repair.get().status(), tests=tests)
        return Status((), (), (), (), (), repair=repair)

    async def _carry_out(self, request: Request) -> tuple[set[str], bool]:
        """Return the keys of the devices that it is about, and whether it has changed them."""
        match request.command:
            case "static_pods" | "restart":
                await self._ask_static_pod_workers(request.restart)
            case "reload":
                await self.reload()
            case "drain" | "undrain":
                return await self._change_drains(request)
            case "pause" | "resume":
                repairer = self.repairing.repair.get()
                return set(), await repairer.set_paused(request.command == "pause")
            case "release":
                return await self.repairing.release(request), True
        if request.command == "holders" or not request.words:
            return set(request.words), False
        names = self.parts.inventory.names()
        return {each.device.key for word in request.words for each in names.find(word)}, False

    async def _ask_static_pod_workers(self, restart: Restart | None) -> None:
        """Return once the status is of the manifests as they are now, and any restart has begun.

        The scanner reads the files and hands them to the publisher, so it is asked first.
        """
        for name in (STATIC_POD_SCANNER, STATIC_POD_PUBLISHER):
            if worker := self.parts.units.workers.get(name):
                if refusal := (await worker.ask(restart or CatchUp())).refusal:
                    raise ControlError(refusal)
            elif restart:
                raise ControlError("this node has no static pods that devwarden publishes")

    async def _change_drains(self, request: Request) -> tuple[set[str], bool]:
        # Just after a start or a reload, a resource may still lack devices.
        settled = await self.parts.reports.wait_until_settled(DRAIN_LIMIT)
        if request.command == "drain" and request.in_bulk and not settled:
            raise ControlError("nothing was changed: devices are still being found; try again")
        change = self.draining.drain if request.command == "drain" else self.draining.undrain
        outcome = await change(request)
        await self.parts.schedule.now()
        return outcome

    def _status(self, in_full: set[str]) -> Status:
        """Return the status, with what only a running daemon knows."""
        status = build_status(self.parts, in_full.__contains__)
        resources = tuple(map(self.device_plugin.with_registration, status.resources))
        if dra := self.dra.loaded:
            resources = tuple(map(dra.with_registration, resources))
            status = replace(status, claims=tuple(map(dra.with_refusal, status.claims)))
        unregistered = (
            Problem("kubelet", f"{r.name} is not registered: {r.reason}", r.name)
            for r in resources
            if not r.registered
        )
        repairer = self.repairing.repair.loaded
        return replace(
            status,
            repair=repairer.status() if repairer else None,
            resources=resources,
            problem_details=(*status.problem_details, *unregistered),
            pid=os.getpid(),
            ready=self.readiness.ready,
            pods_known=self.pods.pods_known,
        )
