"""Reports in, snapshots out: takes the workers' news to the inventory, and its news onwards."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from devwarden.proto.devices import Device, Offer
from devwarden.proto.facts import Drained, Fact, Listed, Listing, RuntimeCdi
from devwarden.proto.kinds import scanners
from devwarden.proto.messages import Host, Unit
from devwarden.proto.settings import Settings
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.routing import Routing
from devwarden.supervisor.inventory.snapshot import FrontEnd, Snapshot
from devwarden.supervisor.inventory.sources import UnitDevices
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.problems import Problems

# Seconds within which reports are taken in together.
GATHER = 0.002
# Seconds by which a slow refresh puts off the next, so that the calls that waited can come in.
LONGEST_REST = 0.005
# Seconds for which a refresh gives way to GetPreferredAllocation.
GIVE_WAY = 0.05
# Once a refresh has taken in this many devices, further reports wait, so that RPCs get a turn.
DEVICES_PER_REFRESH = 64


class Reconciler:
    """Decides when the inventory is refreshed, and tells the front ends and the workers."""

    def __init__(
        self, inventory: Inventory, units: UnitTree, drains: Drains, problems: Problems
    ) -> None:
        self.front_ends: list[FrontEnd] = []
        # More facts for the workers, by topic. Each is made only while a worker needs it.
        self.fact_sources: dict[str, Callable[[], Fact | None]] = {}
        # Called after each refresh. It returns when it wants another.
        self.after_refresh: Callable[[], float] = lambda: math.inf
        # Whether the kubelet is waiting for advice, which a refresh would slow down.
        self.is_advising: Callable[[], bool] = lambda: False
        # The keys of the devices that the last daemon saw Healthy a moment ago.
        self.was_healthy: set[str] = set()
        self._inventory = inventory
        self._units = units
        self._drains = drains
        self._problems = problems
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._rested_at = -math.inf
        # The units with news that the inventory has yet to hear, in order of arrival.
        self._changed_units: dict[str, None] = {}
        self._routing = Routing()
        # A pod that is made again would get CDI names too, whatever the runtime says.
        self._forces_cdi = False
        self._listings: dict[str, tuple[Snapshot, Listing]] = {}
        units.on_change = self._unit_changed
        drains.on_change = self.refresh_soon

    @property
    def settled(self) -> bool:
        """True while the inventory has heard from every worker, or has waited long enough."""
        return not self._unsettled()

    def configure(
        self, settings: Settings, boot_id: str, helpers: Iterable[Unit] = (), capture: str = ""
    ) -> None:
        roots, health = [*scanners(settings), *helpers], settings.health
        for root in roots:
            if (running := self._units.workers.get(root.name)) and running.unit != root:
                self._inventory.forget_missing(root.name)
        self._inventory.set_health(health)
        self._forces_cdi = bool(settings.cdi.enabled)
        if (patterns := settings.dra.resources if settings.dra else ()) != self._routing.patterns:
            self._routing = Routing(patterns)
            self._changed_units |= dict.fromkeys(self._units.workers)
        sampling = bool(settings.metrics.listen or settings.metrics.textfile)
        root_dir = settings.paths.host_root
        host = Host(root_dir, boot_id, health.interval, health.deadline, sampling, capture)
        self._units.share_facts(self._own_facts())
        self._units.configure(host, roots)
        self.refresh_soon()

    def refresh_soon(self) -> None:
        self._refresh_at(max(self._loop.time(), self._rested_at) + GATHER)

    def refresh(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        with tasks.exit_on_error():
            now, inventory = self._loop.time(), self._inventory
            self._take_reports(now)
            inventory.set_drains(self._drains.by_key if self._drains.known else None)
            runtime = None if self._forces_cdi else self._units.fact(RuntimeCdi)
            inventory.renumbering.runtime_ignores_cdi = bool(runtime and runtime.ignores_cdi)
            due = inventory.refresh(now, self._unsettled_roots(), self._in_effect, self._in_use())
            self._problems.set("grants", "device", inventory.holdings.problems())
            problems = *inventory.problems(), *self._routing.problems()
            self._problems.set("inventory", "resource", problems)
            for front_end in self.front_ends:
                front_end.publish(inventory.snapshots())
            self._units.share_facts(self._own_facts())
            self._refresh_at(min(due, self.after_refresh()))
            ended = self._loop.time()
            self._rested_at = ended + min(ended - now, LONGEST_REST)
            if self._changed_units:
                self.refresh_soon()

    def _unit_changed(self, name: str) -> None:
        self._changed_units[name] = None
        self.refresh_soon()

    def _refresh_at(self, when: float) -> None:
        if when < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._refresh_in_a_gap, when + GIVE_WAY)

    def _refresh_in_a_gap(self, latest: float) -> None:
        if self.is_advising() and self._loop.time() < latest:
            self._timer = self._loop.call_later(GATHER / 2, self._refresh_in_a_gap, latest)
        else:
            self.refresh()

    def _take_reports(self, now: float) -> None:
        taken = 0
        while self._changed_units and taken < DEVICES_PER_REFRESH:
            name = next(iter(self._changed_units))
            del self._changed_units[name]
            if name in self._units.workers:
                devices = self._devices_of(name)
                self._inventory.set_unit(name, devices, now)
                taken += sum(len(offer.devices) for offer in devices.offers)
            else:
                self._inventory.remove_unit(name, now)
                self._routing.apply(name, ())
        if self.was_healthy and all(w.report or w.fault for w in self._units.workers.values()):
            self.was_healthy = set()

    def _devices_of(self, name: str) -> UnitDevices:
        worker, root = self._units.workers[name], self._units.root_of(name)
        route, kind = partial(self._routing.apply, name), worker.unit.kind
        if report := worker.report:
            return UnitDevices(root, route(report.offers), report.skipped, worker.fault, kind=kind)
        if not worker.settled and any(
            self._was_healthy(d) for o in worker.preview for d in o.devices
        ):
            worker.hurry()
        # Until its time is up, a worker that is merely new shows nothing rather than a fault.
        offers = tuple(
            self._unprobed(o, name) if worker.overdue else Offer(o.resource) for o in worker.preview
        )
        return UnitDevices(root, route(offers), (), worker.fault, not worker.fault, kind)

    def _was_healthy(self, device: Device) -> bool:
        return device.key in self.was_healthy and not device.fault

    def _unprobed(self, preview: Offer, unit: str) -> Offer:
        """Return the devices as they are listed until their worker's first report."""
        fault = f"worker {unit} has not finished its first probe"
        devices = (d if self._was_healthy(d) else replace(d, fault=fault) for d in preview.devices)
        return Offer(preview.resource, tuple(devices))

    def _unsettled(self) -> list[str]:
        workers = self._units.workers.items()
        return [name for name, w in workers if not w.settled or name in self._changed_units]

    def _unsettled_roots(self) -> set[str]:
        """A worker that only watches containers has no devices for a first list to wait for."""
        workers = self._units.workers
        waiting = (name for name in self._unsettled() if not workers[name].unit.sees_containers)
        return set(map(self._units.root_of, waiting))

    def _in_use(self) -> set[str]:
        """Return the hardware that containers run on, or may run on for all that is known."""
        workers, in_use = self._units.workers, set[str]()
        for name, worker in workers.items():
            if worker.report:
                in_use.update(worker.report.in_use)
            elif worker.unit.sees_containers or (worker.unit.kind and not worker.settled):
                kind = workers[self._units.root_of(name)].unit.kind
                in_use.update(self._inventory.held_hardware(kind))
        return in_use

    def _in_effect(self, resource: str) -> bool:
        return all(front_end.in_effect(resource) for front_end in self.front_ends)

    def _own_facts(self) -> Iterator[Fact]:
        drains = self._drains.by_key
        yield Drained(tuple(drains), tuple(drain.time for drain in drains.values()))
        topics, last, self._listings = self._units.needed_topics(), self._listings, {}
        made = (make() for topic, make in self.fact_sources.items() if topic in topics)
        yield from filter(None, made)
        for name, snapshot in self._inventory.snapshots().items():
            if Listing.topic_of(name) in topics:
                known = name in last and last[name][0] is snapshot
                self._listings[name] = last[name] if known else (snapshot, _listing(snapshot))
                yield self._listings[name][1]


def _listing(snapshot: Snapshot) -> Listing:
    devices = ((entry.device, not entry.reason) for entry in snapshot.entries)
    listed = (Listed(d.name, d.key, healthy, d.attributes) for d, healthy in devices)
    return Listing(snapshot.resource.name, tuple(listed))
