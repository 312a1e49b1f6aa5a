"""The daemon's life, and the one place that wires its parts together."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from devwarden.proto.control import Request
from devwarden.proto.facts import Granted
from devwarden.proto.kinds import helpers
from devwarden.proto.settings import Settings
from devwarden.proto.status import Status
from devwarden.supervisor.config.load import ConfigError
from devwarden.supervisor.inventory.drains import resolve
from devwarden.supervisor.kubelet.cdi import CdiSpecs
from devwarden.supervisor.kubelet.deviceplugin.front_end import DevicePluginFrontEnd
from devwarden.supervisor.kubelet.holders import HolderTracker
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.parts import assemble
from devwarden.supervisor.processes.forkserver import Forkserver
from devwarden.supervisor.processes.spawner import START_LIMIT, Spawner
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.affinity import Affinity
from devwarden.supervisor.system.boot_hold import BootHold
from devwarden.supervisor.system.control_socket import ControlServer
from devwarden.supervisor.system.log import Writer, log
from devwarden.supervisor.system.sd_notify import Notifier

# Seconds that a stop waits for the state files.
FLUSH_LIMIT = 0.7


def serve(settings: Settings, load: Callable[[], Settings], forkserver: Forkserver) -> None:
    """Run until told to stop. `load` reads the settings anew."""

    async def run() -> None:
        await Daemon(settings, load, Spawner(settings.paths.run_dir, forkserver)).run()

    # While a thread computes, each system call of the event loop costs it this long.
    sys.setswitchinterval(0.0005)
    writer = Writer()
    # Not asyncio.run, whose clean-up would wait for threads that a slow disk may hold.
    asyncio.new_event_loop().run_until_complete(run())
    writer.finish()


class Daemon:
    """Starts, reloads and stops; tells systemd how it is doing; answers the control socket."""

    def __init__(self, settings: Settings, load: Callable[[], Settings], spawner: Spawner) -> None:
        self._settings = settings
        self._load = load
        self._loop = asyncio.get_running_loop()
        self._ready = False
        parts = assemble(settings, spawner, may_act=True)
        self._problems, self._boot_id, self._status = parts.problems, parts.boot_id, parts.status
        self._inventory, self._drains, self._units = parts.inventory, parts.drains, parts.units
        self._reconciler = reconciler = parts.reconciler
        folder = PluginDir(settings.paths.plugin_dir)
        self._holders = HolderTracker(
            parts.allocations,
            parts.allocations_file,
            folder,
            settings.node.kubelet_root,
            parts.problems,
            reconciler.refresh,
            reconciler.refresh_soon,
        )
        self._specs = CdiSpecs(parts.allocations, parts.problems, reconciler.refresh_soon)
        self._front_end = DevicePluginFrontEnd(
            parts.lists,
            folder,
            self._specs,
            self._holders,
            parts.units.ask,
            reconciler.refresh_soon,
        )
        reconciler.front_ends.append(self._front_end)
        reconciler.fact_sources[Granted.topic_of()] = self._holders.fact
        self._holders.cause_rewrite = self._front_end.cause_checkpoint
        reconciler.after_refresh = self._refreshed
        until = self._loop.time() + settings.health.boot_hold
        self._hold = BootHold(settings.paths.state_dir, parts.boot_id, parts.problems, until)
        self._files = parts.memos.file, parts.allocations_file, self._hold.file
        self._systemd = Notifier()
        self._affinity = Affinity()
        self._control = ControlServer(settings.paths.run_dir, self._answer)

    async def run(self) -> None:
        stop, reload = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, stop.set)
        self._loop.add_signal_handler(signal.SIGHUP, reload.set)
        self._loop.set_exception_handler(self._unhandled)
        longest_start = self._settings.health.boot_hold + 4 * START_LIMIT
        self._systemd.send(EXTEND_TIMEOUT_USEC=int(longest_start * 1e6))
        self._systemd.feed_watchdog()
        await self._control.start()
        await self._apply(self._settings)
        reloads = tasks.start_essential(self._reload_on(reload))
        await stop.wait()
        reloads.cancel()
        self._systemd.send(STOPPING=1)
        self._units.stop()
        flushes = [asyncio.create_task(file.flushed()) for file in self._files]
        await asyncio.wait(flushes, timeout=FLUSH_LIMIT)
        self._control.unlink()
        self._front_end.remove_sockets()

    def _unhandled(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if "socket" in context and isinstance(error, OSError):
            # Out of descriptors, asyncio reports every connection that it cannot accept, at length.
            self._problems.set("accept", [f"the control socket is failing: {error.strerror}"])
        elif "handle" in context and error:
            # A timer or a reader has failed, and whatever it kept up to date would stay stale.
            tasks.exit_after(error)
        else:
            loop.default_exception_handler(context)

    async def _apply(self, settings: Settings) -> None:
        self._settings = settings
        self._specs.configure(settings.cdi)
        self._holders.set_kubelet_root(settings.node.kubelet_root)
        self._reconciler.configure(settings, self._boot_id, helpers(settings))
        # Looking a group up can mean asking a directory server.
        problems = await asyncio.to_thread(self._control.share_with, settings.control.group)
        self._problems.set("control", problems)

    async def _reload_on(self, wanted: asyncio.Event) -> None:
        while await wanted.wait():
            wanted.clear()
            announce = self._ready
            if announce:
                self._systemd.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
            self._problems.set("config")
            try:
                settings = await asyncio.to_thread(self._load)
                if settings.paths != self._settings.paths:
                    raise ConfigError("[paths] changes only with a restart")
            except ConfigError as error:
                self._problems.set("config", [f"reload refused, nothing changed: {error}"])
                self._reconciler.refresh_soon()
            else:
                log.info("reloaded%s", ": no change" if settings == self._settings else "")
                await self._apply(settings)
            if announce:
                self._systemd.send(READY=1)

    def _refreshed(self) -> float:
        """Bring what depends on the inventory up to date. Return when to be called again."""
        self._holders.refreshed(
            contended=self._inventory.contended, sparing=self._front_end.sparing
        )
        reserved = {cpu for report in self._units.reports() for cpu in report.reserved_cpus}
        self._affinity.avoid(reserved, self._units.pids())
        snapshots = self._inventory.snapshots()
        healthy = {name: snapshot.healthy_keys for name, snapshot in snapshots.items()}
        due = self._hold.update(healthy, self._drains.by_key, self._loop.time())
        if self._hold.awaited:
            self._systemd.status(f"waiting for {self._hold.describe()}")
            return due
        devices = sum(len(snapshot.entries) for snapshot in snapshots.values())
        self._systemd.status(
            f"{self._front_end.registered} of {len(self._inventory.resources)} resources "
            f"registered, {sum(map(len, healthy.values()))} of {devices} devices Healthy, "
            f"{len(self._problems.all())} problems"
        )
        # Never wait for registration: the kubelet is waiting for us.
        if not self._ready and self._reconciler.settled:
            self._ready = True
            self._systemd.send(READY=1)
            if not self._inventory.resources:
                log.warning("nothing to serve yet; `devwarden discover` says why")
        return due

    async def _answer(self, request: Request) -> Status:
        self._problems.set("accept")
        keys: set[str] = set()
        if request.command == "drain":
            keys = await self._drains.add(request.device, self._inventory.devices(), request.reason)
        elif request.command == "undrain":
            keys = await self._drains.remove(request.device, self._inventory.devices())
        elif request.device:
            keys = {resolve(request.device, self._inventory.devices()).key}
        if request.command in ("drain", "undrain"):
            self._reconciler.refresh()
        if request.command != "metrics":
            await self._holders.freshen()
        status = self._status.build(keys.__contains__)
        resources = tuple(map(self._front_end.with_registration, status.resources))
        status = replace(status, resources=resources, pods_known=self._holders.pods_known)
        status = replace(status, pid=os.getpid(), ready=self._ready)
        if request.command == "metrics":
            samples = tuple(s for worker in self._units.workers.values() for s in worker.samples)
            return replace(status, latencies=self._front_end.latencies(), samples=samples)
        if request.device:
            return replace(status, devices=tuple(d for d in status.devices if d.key in keys))
        return status
