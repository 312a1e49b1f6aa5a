"""The daemon's life: start, readiness, reload, the operator's requests, stop."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from devwarden.proto.control import ControlError, Request
from devwarden.proto.devices import Device
from devwarden.proto.kinds import helpers
from devwarden.proto.settings import Settings
from devwarden.proto.status import Status
from devwarden.supervisor.config.load import ConfigError
from devwarden.supervisor.inventory.drains import resolve
from devwarden.supervisor.kubelet.deviceplugin.front_end import KubeletSide
from devwarden.supervisor.processes.spawner import START_LIMIT, Spawner
from devwarden.supervisor.reconciler import Core
from devwarden.supervisor.status import describe
from devwarden.supervisor.system import tasks as vital
from devwarden.supervisor.system.affinity import Affinity
from devwarden.supervisor.system.boot_hold import BootHold
from devwarden.supervisor.system.control_socket import ControlServer
from devwarden.supervisor.system.log import log
from devwarden.supervisor.system.sd_notify import Notifier

FLUSH_LIMIT = 0.7


class Daemon:
    def __init__(self, settings: Settings, load: Callable[[], Settings], spawner: Spawner) -> None:
        self._load = load
        self._systemd = Notifier()
        self._loop = asyncio.get_running_loop()
        self._ready = False
        self._affinity = Affinity()
        self._core = core = Core(
            settings, spawner, self._refreshed, lambda r: self._kubelet.delivered(r), may_act=True
        )
        self._kubelet: KubeletSide = KubeletSide(core)
        self._control = ControlServer(settings.paths.run_dir, self._answer)
        until = self._loop.time() + settings.health.boot_hold
        self._hold = BootHold(settings.paths.state_dir, core.boot_id, core.problems, until)

    async def run(self) -> None:
        stop, reload = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, stop.set)
        self._loop.add_signal_handler(signal.SIGHUP, reload.set)
        self._loop.set_exception_handler(self._mishap)
        longest_start = self._core.settings.health.boot_hold + 4 * START_LIMIT
        self._systemd.send(EXTEND_TIMEOUT_USEC=int(longest_start * 1e6))
        self._systemd.feed_watchdog()
        await self._control.start()
        await self._apply(self._core.settings)
        reloads = vital.start(self._reload_on(reload))
        await stop.wait()
        reloads.cancel()
        self._systemd.send(STOPPING=1)
        self._core.fleet.stop()
        files = (self._core.memos.file, self._core.holds_file, self._hold.file)
        await asyncio.wait([asyncio.create_task(f.flushed()) for f in files], timeout=FLUSH_LIMIT)
        self._control.unlink()
        self._kubelet.unlink()

    def _mishap(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # Out of descriptors, asyncio reports every connection that it cannot accept, at length.
        if "socket" in context and isinstance(error := context.get("exception"), OSError):
            self._core.problems.set("accept", [f"the control socket is failing: {error.strerror}"])
        else:
            loop.default_exception_handler(context)

    async def _apply(self, settings: Settings) -> None:
        self._core.configure(settings, helpers(settings))
        # Looking a group up can mean asking a directory server.
        problems = await asyncio.to_thread(self._control.share_with, settings.control.group)
        self._core.problems.set("control", problems)

    async def _reload_on(self, wanted: asyncio.Event) -> None:
        while await wanted.wait():
            wanted.clear()
            announce = self._ready
            if announce:
                self._systemd.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
            self._core.problems.set("config")
            try:
                settings = await asyncio.to_thread(self._load)
                if settings.paths != self._core.settings.paths:
                    raise ConfigError("[paths] changes only with a restart")
            except ConfigError as error:
                self._core.problems.set("config", [f"reload refused, nothing changed: {error}"])
                self._core.refresh_soon()
            else:
                log.info("reloaded%s", ": no change" if settings == self._core.settings else "")
                await self._apply(settings)
            if announce:
                self._systemd.send(READY=1)

    def _refreshed(self) -> float:
        core = self._core
        self._kubelet.publish()
        reserved = {cpu for report in core.reports() for cpu in report.reserved_cpus}
        self._affinity.avoid(reserved, core.fleet.pids())
        views = core.views()
        healthy = {
            (v.resource.name, e.device.key) for v in views for e in v.entries if not e.reason
        }
        due = self._hold.update(healthy, set(core.drains.by_key), self._loop.time())
        if self._hold.awaited:
            self._systemd.status(f"waiting for {self._hold.describe()}")
            return due
        registered = sum(not endpoint.why_not for endpoint in self._kubelet.endpoints.values())
        devices = sum(len(view.entries) for view in views)
        self._systemd.status(
            f"{registered} of {len(core.inventory.shelves)} resources registered, "
            f"{len(healthy)} of {devices} devices Healthy, {len(core.problems.all())} problems"
        )
        # Never wait for registration: the kubelet is waiting for us.
        if not self._ready and not core.fleet.unsettled_families():
            self._ready = True
            self._systemd.send(READY=1)
            if not core.inventory.shelves:
                log.warning("nothing to serve yet; `devwarden discover` says why")
        return due

    async def _answer(self, request: Request) -> Status:
        core, keys = self._core, set()
        core.problems.set("accept")
        if request.command == "drain":
            device = self._find(request.device)[0]
            await core.drains.add(device, request.reason)
            keys = {device.key}
        elif request.command == "undrain":
            keys = self._drained_as(request.device)
            await core.drains.remove(keys)
        elif request.device:
            keys = {self._find(request.device)[0].key}
        if request.command in ("drain", "undrain"):
            core.refresh()
        if request.command != "metrics":
            await self._kubelet.pods.freshen()
        status = describe(core, self._kubelet.pods.holders, keys.__contains__)
        resources = tuple(map(self._kubelet.annotate, status.resources))
        status = replace(status, resources=resources, pods_known=self._kubelet.pods.known)
        status = replace(status, pid=os.getpid(), ready=self._ready)
        if request.command == "metrics":
            services = (endpoint.service for endpoint in self._kubelet.endpoints.values())
            latencies = tuple(latency for service in services for latency in service.latencies)
            samples = tuple(s for worker in core.fleet.units.values() for s in worker.samples)
            return replace(status, latencies=latencies, samples=samples)
        if request.device:
            return replace(status, devices=tuple(d for d in status.devices if d.key in keys))
        return status

    def _find(self, word: str) -> list[Device]:
        shelves = self._core.inventory.shelves.values()
        records = (record for shelf in shelves for record in shelf.records.values())
        return resolve(word, (record.entry.device for record in records if record.entry))

    def _drained_as(self, word: str) -> set[str]:
        """The keys to lift. A drained device may have been removed since."""
        drains = self._core.drains.by_key
        with suppress(ControlError):
            keys = {key for device in self._find(word) for key in (device.key, *device.claims)}
            if keys & drains.keys():
                return keys
        absent = {key for key, drain in drains.items() if word in (key, drain.name)}
        return absent or {self._find(word)[0].key}
