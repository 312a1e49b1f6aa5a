"""The daemon's life, and the one place that wires its parts together."""

import asyncio
import gc
import math
import os
import signal
import sys
import time
from contextlib import redirect_stderr, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from devwarden.proto.control import ControlError, Request
from devwarden.proto.facts import (
    Capacity,
    Census,
    Confined,
    Granted,
    KubeletPods,
    PodQuestions,
    Slices,
)
from devwarden.proto.isolation import Order
from devwarden.proto.jobs import helpers
from devwarden.proto.status import Status
from devwarden.supervisor import static_pods
from devwarden.supervisor.census import CensusSource
from devwarden.supervisor.config.load import ConfigError
from devwarden.supervisor.config_keeper import ConfigKeeper, Start
from devwarden.supervisor.draining import Draining
from devwarden.supervisor.events import EventLog
from devwarden.supervisor.isolation import IsolationOrders
from devwarden.supervisor.kubelet.capacity import CapacitySource
from devwarden.supervisor.kubelet.cdi import CdiSpecs
from devwarden.supervisor.kubelet.checkpoint import has_our_claims
from devwarden.supervisor.kubelet.deviceplugin.front_end import DevicePluginFrontEnd
from devwarden.supervisor.kubelet.holders import HolderTracker
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.kubelet.runtime import RuntimeEvidence
from devwarden.supervisor.parts import Parts, assemble
from devwarden.supervisor.processes.forkserver import Forkserver
from devwarden.supervisor.processes.spawner import START_LIMIT, Spawner
from devwarden.supervisor.status import with_registrations
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.affinity import Affinity
from devwarden.supervisor.system.boot_hold import BootHold
from devwarden.supervisor.system.control_socket import ControlServer
from devwarden.supervisor.system.disk import SerialThread, done_within
from devwarden.supervisor.system.log import Writer, log, open_pipe
from devwarden.supervisor.system.sd_notify import Notifier

if TYPE_CHECKING:
    from devwarden.supervisor.kubelet.dra.front_end import DraFrontEnd

# Seconds that a reload waits for the workers to report on the new config, and for a group's lookup.
RELOAD_LIMIT, GROUP_LIMIT = 15.0, 5.0
# Seconds that a drain waits for the workers' first reports.
DRAIN_LIMIT = 2.0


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


def _load_dra(parts: Parts, folder: PluginDir) -> "DraFrontEnd":
    from devwarden.supervisor.kubelet.dra.front_end import DraFrontEnd

    reconciler = parts.reconciler
    front_end = DraFrontEnd(
        parts.inventory,
        parts.allocations,
        parts.files.claims,
        folder,
        parts.units,
        reconciler,
        parts.placer.machine,
        parts.problems,
    )
    reconciler.front_ends.append(front_end)
    reconciler.fact_sources[Slices.topic_of()] = front_end.slices
    return front_end


class Daemon:
    """Starts, reloads and stops; tells systemd how it is doing; answers the control socket."""

    def __init__(self, start: Start, parts: Parts) -> None:
        self._config = ConfigKeeper(start, parts.files.config, parts.problems)
        settings = self._config.settings
        self._loop = asyncio.get_running_loop()
        self._ready = False
        self._reloading, self._settled = asyncio.Lock(), asyncio.Event()
        self._group_lookups = SerialThread("group")
        self._problems, self._boot_id, self._status = parts.problems, parts.boot_id, parts.status
        self._inventory, self._drains, self._units = parts.inventory, parts.drains, parts.units
        self._placer, self._layouts = parts.placer, parts.layouts
        self._reconciler = reconciler = parts.reconciler
        self._draining = Draining(parts.drains, parts.inventory, parts.units)
        self._history = history = parts.history
        self._events = EventLog(
            parts.files.events, history, parts.units, parts.problems, reconciler.refresh_soon
        )
        folder = PluginDir(settings.paths.plugin_dir)
        self._holders = HolderTracker(
            parts.allocations,
            parts.files.holds,
            folder,
            settings.paths.run_dir,
            settings.node.kubelet_root,
            parts.problems,
            reconciler.refresh,
            reconciler.refresh_soon,
        )
        self._runtime = RuntimeEvidence(parts.allocations, parts.units)
        self._specs = CdiSpecs(
            parts.allocations,
            parts.inventory.renumbering.is_stale,
            self._runtime.has_cdi,
            parts.problems,
            reconciler.refresh_soon,
        )
        self._front_end = DevicePluginFrontEnd(
            parts.lists,
            folder,
            self._specs,
            self._holders,
            parts.placer,
            parts.units.ask,
            reconciler.refresh_soon,
        )
        reconciler.front_ends.append(self._front_end)
        self._dra: DraFrontEnd | None = None
        self._load_dra = partial(_load_dra, parts, folder)
        root, run_dir = settings.node.kubelet_root, settings.paths.run_dir
        self._had_claims = parts.allocations.claims or (root and has_our_claims(root, run_dir))
        census = CensusSource(parts.inventory, parts.history, parts.units)
        # With only a part of the devices, a label could go, and with it the pods that select by it.
        reconciler.fact_sources[Census.topic_of()] = lambda: (
            census.fact() if self._ready and reconciler.settled else None
        )
        reconciler.fact_sources[Granted.topic_of()] = lambda: self._holders.fact(
            self._dra.keeper.stamp if self._dra else None
        )
        reconciler.fact_sources[KubeletPods.topic_of()] = lambda: self._holders.pods
        reconciler.fact_sources[PodQuestions.topic_of()] = lambda: self._runtime.questions(
            self._dra.keeper.ending if self._dra else (), parts.inventory.renumbering.former_nodes
        )
        capacity = CapacitySource(parts.inventory, parts.allocations, self._front_end.is_registered)
        reconciler.fact_sources[Capacity.topic_of()] = lambda: capacity.fact(reconciler.settled)
        self._holders.cause_rewrite = self._front_end.cause_checkpoint
        reconciler.is_advising = lambda: self._front_end.advising
        reconciler.after_refresh = self._refreshed
        self._hold_until = until = self._loop.time() + settings.health.boot_hold
        self._hold = BootHold(parts.files.healthy, parts.boot_id, until)
        self._state, self._started_blind = parts.state, not parts.files.healthy.is_known
        if self._state.was_just_in_use:
            reconciler.was_healthy = self._hold.healthy_in_this_boot() & history.working()
        self._systemd = Notifier()
        self._affinity = Affinity()
        self._isolation = IsolationOrders(settings.paths.run_dir, parts.problems)
        self._control = ControlServer(settings.paths.run_dir, self._answer)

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
        jobs = list(map(tasks.start_essential, (self._reload_on(reload), self._start_hooks_late())))
        await stop.wait()
        for job in jobs:
            job.cancel()
        self._systemd.send(STOPPING=1)
        await self._events.finish()
        self._units.stop()
        self._history.save()
        await self._state.close()
        self._control.unlink()
        self._front_end.remove_sockets()
        if self._dra:
            self._dra.remove_socket()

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
        self._placer.joint = settings.placement.joint
        self._holders.set_kubelet_root(settings.node.kubelet_root)
        if self._dra or settings.dra or self._had_claims:
            self._dra = self._dra or self._load_dra()
            self._dra.configure(settings)
        units = [*helpers(settings), *self._events.configure(settings)]
        self._reconciler.fact_sources |= self._events.fact_sources()
        self._reconciler.configure(settings, self._boot_id, units)
        self._settled.clear()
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
            announce, before = self._ready, self._config.settings
            if announce:
                self._systemd.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
            try:
                await self._config.reload()
                log.info("reloaded%s", ": no change" if self._config.settings == before else "")
                with tasks.exit_on_error():
                    self._apply()
            finally:
                self._reconciler.refresh_soon()
                if announce:
                    self._systemd.send(READY=1)

    async def _reload_and_wait(self) -> None:
        """So that whatever the caller asks next is answered under the new config."""
        try:
            await self._reload()
        except ConfigError as error:
            raise ControlError(error) from None
        await done_within(GROUP_LIMIT, self._sharing)
        await self._wait_for_workers(RELOAD_LIMIT)

    async def _wait_for_workers(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), seconds)

    def _refreshed(self) -> float:
        """Bring what depends on the inventory up to date. Return when to be called again."""
        if self._runtime.take_answers():
            self._reconciler.refresh_soon()
        awaited = any(report.awaits_release for report in self._units.reports())
        self._holders.refreshed(
            contended=awaited or self._inventory.contended, sparing=self._front_end.sparing
        )
        self._holders.want_pods(
            max((r.pods_wanted_after for r in self._units.reports()), default=0)
        )
        reserved = {cpu for report in self._units.reports() for cpu in report.reserved_cpus}
        self._affinity.avoid(reserved, self._units.pids())
        if self._reconciler.settled:
            self._settled.set()
            self._order_isolation(reserved)
        return min(self._update_readiness(), self._tell_events())

    def _update_readiness(self) -> float:
        """Tell systemd how the devices are doing. Return when to be called again."""
        snapshots = self._inventory.snapshots()
        healthy = {name: each.healthy_keys for name, each in snapshots.items() if each.entries}
        due = self._hold.update(healthy, self._not_worth_awaiting(), self._loop.time())
        due = min(due, self._layouts.review(self._loop.time()))
        if self._hold.awaited:
            self._systemd.status(f"waiting for {self._hold.describe()}")
            return due
        opening = [name for name, w in self._units.workers.items() if w.busy and not w.report]
        if opening and not self._ready and self._loop.time() < self._hold_until:
            self._systemd.status(f"waiting for {', '.join(opening)} to open a driver")
            return min(due, self._hold_until)
        devices = sum(len(snapshot.entries) for snapshot in snapshots.values())
        refused = "CONFIG REFUSED, the last good one is in force; " if self._config.refused else ""
        registered = self._front_end.registered + (
            self._dra.registered(snapshots) if self._dra else 0
        )
        self._systemd.status(
            f"{refused}{registered} of {len(self._inventory.resources)} resources "
            f"registered, {sum(map(len, healthy.values()))} of {devices} devices Healthy, "
            f"{len(self._problems.all())} problems"
        )
        # Never wait for registration: the kubelet is waiting for us.
        if not self._ready and self._reconciler.settled:
            self._ready = True
            gc.freeze()  # The devices' records last, and looking through them would stall RPCs.
            self._systemd.send(READY=1)
            if not self._inventory.resources:
                log.warning("nothing to serve yet; `devwarden discover` says why")
            if self._config.settings.cluster:
                self._reconciler.refresh_soon()  # For the census.
        return due

    def _tell_events(self) -> float:
        """Pass the devices' changes on to the hooks and the cluster. Return when to look again."""
        if not (self._events.known and self._drains.known):
            return math.inf
        # Without the state folder, readiness did not know which links to wait for.
        is_blind = self._started_blind and self._loop.time() < self._hold_until
        news = self._history.review(self._events.add, holding=is_blind or not self._ready)
        self._events.store()
        if news and self._config.settings.cluster:
            self._reconciler.refresh_soon()  # For the census.
        return self._hold_until if is_blind else self._history.due if self._ready else math.inf

    def _not_worth_awaiting(self) -> set[str]:
        """Return the keys of the devices that are drained, or that only the kubelet can free."""
        if not self._hold.awaited:
            return set()
        entries = (e for snapshot in self._inventory.snapshots().values() for e in snapshot.entries)
        excused = (e.device.key for e in entries if e.drained or (e.reason and not e.faulty))
        return {*self._drains.by_key, *excused}

    def _order_isolation(self, reserved: set[int]) -> None:
        cpu, scanner = self._config.settings.cpu, self._units.workers.get("cpu")
        # While the pools are not known, what an earlier daemon has ordered stands.
        if not scanner or scanner.report:
            exclusive = tuple(sorted(reserved)) if cpu and cpu.isolate else ()
            self._isolation.set(Order(exclusive, self._units.fact(Confined) or Confined()))

    async def _carry_out(self, request: Request) -> tuple[set[str], bool]:
        """Return the keys of the devices that it is about, and whether it has changed them."""
        if request.command in ("static_pods", "restart"):
            await static_pods.catch_up(self._units, request.restart)
        if request.command == "reload":
            await self._reload_and_wait()
        if request.command in ("drain", "undrain"):
            # Just after a start or a reload, a resource may still lack devices.
            await self._wait_for_workers(DRAIN_LIMIT)
            if request.command == "drain" and request.in_bulk and not self._settled.is_set():
                raise ControlError("nothing was changed: devices are still being found; try again")
            change = self._draining.drain if request.command == "drain" else self._draining.undrain
            outcome = await change(request)
            self._reconciler.refresh()
            return outcome
        if request.command == "holders" or not request.words:
            return set(request.words), False
        names = self._inventory.names()
        return {each.device.key for word in request.words for each in names.find(word)}, False

    async def _answer(self, request: Request) -> Status:
        self._problems.clear("accept")
        keys, changed = await self._carry_out(request)
        keys |= {device.key for device in self._inventory.devices() if device.part_of in keys}
        if request.command != "metrics":
            await self._holders.freshen()
        holders = self._inventory.holders(keys)
        if request.command == "holders":
            return Status((), (), (), (), (), ready=self._ready, holders=holders)
        self._placer.machine()  # On a large node each of these two is work enough for one turn.
        await asyncio.sleep(0)
        # A command on many devices would otherwise hold up the loop, for details that go unused.
        status = self._status.build(keys.__contains__ if request.only_looks else lambda _: False)
        resources = map(self._front_end.with_registration, status.resources)
        if dra := self._dra:
            resources = map(dra.with_registration, resources)
            status = replace(status, claims=tuple(map(dra.with_refusal, status.claims)))
        status = with_registrations(status, resources)
        pods_known = self._holders.pods_known
        status = replace(status, pid=os.getpid(), ready=self._ready, pods_known=pods_known)
        if request.command == "metrics":
            samples = tuple(s for worker in self._units.workers.values() for s in worker.samples)
            samples += tuple(self._layouts.samples())
            latencies = self._front_end.latencies() + (dra.latencies() if dra else ())
            return replace(status, latencies=latencies, samples=samples)
        if request.command == "report":
            return replace(status, histories=tuple(self._history.all()))
        if request.words or request.all:
            devices = tuple(device for device in status.devices if device.key in keys)
            status = replace(status, devices=devices, holders=holders, changed=changed)
            return replace(status, keys=tuple(sorted(keys)))
        return status
