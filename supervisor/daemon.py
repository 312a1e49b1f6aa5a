"""This module wires the daemon's parts together, and starts, reloads and stops them."""

import asyncio
import signal
import sys
import time
from contextlib import redirect_stderr, suppress
from functools import partial
from typing import Any

from devwarden.proto.control import ControlError
from devwarden.proto.jobs import helpers
from devwarden.supervisor.allocations.files import RecordFiles
from devwarden.supervisor.config.load import ConfigError
from devwarden.supervisor.config_keeper import ConfigKeeper, Start
from devwarden.supervisor.control.draining import Draining
from devwarden.supervisor.control.repairing import Repairing
from devwarden.supervisor.control.requests import Requests
from devwarden.supervisor.kubelet.cdi import CdiSpecs
from devwarden.supervisor.kubelet.checkpoint_tracker import CheckpointTracker
from devwarden.supervisor.kubelet.deviceplugin.admission import Backend
from devwarden.supervisor.kubelet.deviceplugin.front_end import DevicePluginFrontEnd
from devwarden.supervisor.kubelet.lazy_dra import DraParts, LazyDra
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.kubelet.pod_resources import PodResources
from devwarden.supervisor.kubelet.pod_tracker import PodTracker
from devwarden.supervisor.kubelet.runtime import RuntimeEvidence
from devwarden.supervisor.observers.affinity import Affinity
from devwarden.supervisor.observers.boot_hold import BootHold
from devwarden.supervisor.observers.census import census
from devwarden.supervisor.observers.changes import ChangeReporter
from devwarden.supervisor.observers.events import EventLog
from devwarden.supervisor.observers.facts import capacity
from devwarden.supervisor.observers.isolation import IsolationOrders
from devwarden.supervisor.observers.readiness import Readiness
from devwarden.supervisor.observers.repair.lazy import LazyRepair, RepairParts
from devwarden.supervisor.observers.warnings import WarningReporter
from devwarden.supervisor.parts import Parts, assemble
from devwarden.supervisor.processes.forkserver import Forkserver
from devwarden.supervisor.processes.spawner import START_LIMIT, Spawner
from devwarden.supervisor.refresh import FactSource, Observer, Refresher
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.control_socket import ControlServer
from devwarden.supervisor.system.disk import SerialThread, done_within
from devwarden.supervisor.system.log import Writer, log, open_pipe

# A reload waits this many seconds for the workers' reports, and for the lookup of a group.
RELOAD_LIMIT, GROUP_LIMIT = 15.0, 5.0


def serve(start: Start, forkserver: Forkserver) -> None:
    """Run until told to stop."""

    async def run() -> None:
        settings = start.config.settings
        spawner = Spawner(settings.paths.run_dir, forkserver, output)
        await Daemon(start, await assemble(settings, spawner, may_act=True)).run()

    # While a thread computes, each system call of the event loop costs it this long.
    sys.setswitchinterval(0.0005)
    writer, output = Writer(), open_pipe(log.warning)
    printed = open(output, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    with redirect_stderr(printed), tasks.exit_on_error():
        # Not asyncio.run, whose clean-up would wait for threads that a slow disk may hold.
        asyncio.new_event_loop().run_until_complete(run())
    writer.flush()


class Daemon:
    """This class builds each part with what it needs, and then starts, reloads and stops them."""

    def __init__(self, start: Start, parts: Parts) -> None:
        record, inventory, history = parts.record, parts.inventory, parts.history
        units, drains, files = parts.units, parts.drains, parts.files
        reports, problems, schedule = parts.reports, parts.problems, parts.schedule
        self._parts, self._problems = parts, problems
        self._loop = asyncio.get_running_loop()
        self._reloading = asyncio.Lock()
        self._group_lookups = SerialThread("group")
        self._config = config = ConfigKeeper(start, files.config, problems)
        settings, paths = config.settings, config.settings.paths

        # These take over from the last daemon. The log of events corrects the history as it loads.
        record_files = RecordFiles(record, files.holds, files.claims)
        self._events = events = EventLog(files.events, history, units, problems, schedule)
        hold_until = self._loop.time() + settings.health.boot_hold
        hold = BootHold(files.healthy, record.boot_id, hold_until)
        if files.folder.was_just_in_use:
            reports.trust(hold.healthy_in_this_boot() & history.working())

        # These talk to the kubelet: the two front ends, and the sources of evidence.
        folder, renumbering = PluginDir(paths.plugin_dir), inventory.renumbering
        machine = parts.placer.machine
        dra_parts = DraParts(
            record, record_files, renumbering, folder, units, reports, machine, problems, schedule
        )
        self._dra = dra = LazyDra(dra_parts, settings)
        self._pod_resources = client = PodResources(settings.node.kubelet_root)
        checkpoint = CheckpointTracker(
            record, folder, paths.run_dir, client, dra.stamp, problems, schedule
        )
        runtime = RuntimeEvidence(units, renumbering, dra.ending_pods)
        self._specs = CdiSpecs(record, renumbering.is_stale, runtime.has_cdi, problems, schedule)
        backend = Backend(
            record, checkpoint, client, self._specs, parts.placer, units.ask, schedule
        )
        self._device_plugin = plugin = DevicePluginFrontEnd(parts.lists, folder, backend)
        pods = PodTracker(backend, inventory, units, folder, plugin)

        # These make up a refresh, and answer the control socket.
        def count_registered() -> int:
            through_dra = dra.loaded.registered(inventory.snapshots()) if dra.loaded else 0
            return plugin.registered + through_dra

        self._readiness = readiness = Readiness(
            hold, config, inventory, drains, units, reports, problems, schedule, count_registered
        )
        self._systemd = readiness.systemd
        draining = Draining(drains, inventory, units)

        def doubt_about_holders() -> str:
            if dra.loaded and dra.loaded.tracker.problem:
                return "the kubelet's record of claims to be readable"
            return "" if pods.pods_known else "the kubelet's PodResources API to say who holds it"

        self._repair = repair = LazyRepair(
            RepairParts(
                *(files.repairs, config, record, inventory, drains, history, events, units),
                *(reports, readiness, problems, schedule),
                *(draining.clear, doubt_about_holders, pods.freshen),
            )
        )
        facts: list[FactSource] = [
            *(each.facts for each in (events, dra, checkpoint, pods, runtime, self._specs)),
            partial(census, inventory, history, units, readiness),
            partial(capacity, inventory, record, reports, plugin.is_registered),
        ]
        observers: list[Observer] = [
            record_files,
            pods,
            Affinity(units),
            IsolationOrders(config, units, reports, record, inventory, problems),
            parts.layouts,
            readiness,
            WarningReporter(inventory, events, readiness, config),
            ChangeReporter(history, events, drains, readiness, hold, config, schedule),
            repair,
        ]
        self._refresher = Refresher(parts, facts, runtime, [plugin, dra], observers, repair.closed)
        changes = self._reload_and_wait, draining, Repairing(repair, inventory, draining)
        requests = Requests(*changes, parts, pods, plugin, dra, readiness)
        self._control = ControlServer(paths.run_dir, requests.answer)

    async def run(self) -> None:
        stop, reload = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, stop.set)
        self._loop.add_signal_handler(signal.SIGHUP, reload.set)
        self._loop.set_exception_handler(self._unhandled)
        longest_start = self._config.settings.health.boot_hold + 4 * START_LIMIT
        self._systemd.send(EXTEND_TIMEOUT_USEC=int(longest_start * 1e6))
        self._systemd.feed_watchdog()
        await self._control.start()
        self._apply()
        tasks.start_essential(self._refresher.run())
        jobs = list(map(tasks.start_essential, (self._reload_on(reload), self._start_hooks_late())))
        await stop.wait()
        for job in jobs:
            job.cancel()
        self._systemd.send(STOPPING=1)
        await self._events.finish()
        self._parts.units.stop()
        self._parts.history.save()
        await self._parts.files.folder.close()
        self._control.unlink()
        self._device_plugin.remove_sockets()
        if self._dra.loaded:
            self._dra.loaded.remove_socket()

    def _unhandled(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if "socket" in context and isinstance(error, OSError):
            # Out of descriptors, asyncio reports every connection that it cannot accept, at length.
            failing = f"the control socket is failing: {error.strerror}"
            self._problems.set("accept", "control", [failing])
        elif "handle" in context and error:
            # A timer or a reader has failed, and whatever it kept up to date would stay stale.
            tasks.exit_after(error)
        else:
            loop.default_exception_handler(context)

    def _apply(self) -> None:
        settings = self._config.settings
        self._specs.configure(settings.cdi)
        self._parts.placer.joint = settings.placement.joint
        self._pod_resources.configure(settings.node.kubelet_root)
        self._dra.configure(settings)
        self._repair.configure()
        self._refresher.configure(settings, [*helpers(settings), *self._events.configure(settings)])
        self._sharing = tasks.start_essential(self._share_socket(settings.control.group))

    async def _start_hooks_late(self) -> None:
        """While the state folder hangs, it is not known which events the hooks are still owed."""
        if not self._events.known:
            await self._events.read_late()
            self._apply()

    async def _share_socket(self, group: str) -> None:
        sharing = self._group_lookups.run(self._control.share_with, group)
        if not await done_within(GROUP_LIMIT, sharing):
            slow = f"control.group: looking up {group!r} hangs; only root has the socket meanwhile"
            self._problems.set("control", "control", [slow])
        self._problems.set("control", "control", await sharing)

    async def _reload_on(self, wanted: asyncio.Event) -> None:
        while await wanted.wait():
            wanted.clear()
            with suppress(ConfigError):  # It is among the problems.
                await self._reload()

    async def _reload(self) -> None:
        async with self._reloading:
            announce, before = self._readiness.ready, self._config.settings
            if announce:
                self._systemd.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
            try:
                await self._config.reload()
                log.info("reloaded%s", ": no change" if self._config.settings == before else "")
                with tasks.exit_on_error():
                    self._apply()
            finally:
                self._parts.schedule.soon()
                if announce:
                    self._systemd.send(READY=1)

    async def _reload_and_wait(self) -> None:
        """Reload, and return once the caller's next request would see the new config."""
        try:
            await self._reload()
        except ConfigError as error:
            raise ControlError(error) from None
        await done_within(GROUP_LIMIT, self._sharing)
        await self._parts.reports.wait_until_settled(RELOAD_LIMIT)
