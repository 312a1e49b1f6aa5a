"""Workers in, views out: all that the daemon and `discover` have in common."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator

from devwarden.proto.devices import Offer
from devwarden.proto.kinds import scanners
from devwarden.proto.messages import DRAINED, Host, Listed, Report, Unit, listed_topic
from devwarden.proto.settings import Settings
from devwarden.supervisor.inventory.allocations import Hold, Ledger
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory, Source
from devwarden.supervisor.inventory.snapshot import View
from devwarden.supervisor.processes.memos import Memos, boot_id
from devwarden.supervisor.processes.spawner import Spawner
from devwarden.supervisor.processes.unit_tree import Fleet
from devwarden.supervisor.processes.worker import Supervised
from devwarden.supervisor.system.log import Problems
from devwarden.supervisor.system.state_files import StateFile

# Reports that arrive together are taken in together.
GATHER = 0.002
LONGEST_REST = 0.05


class Core:
    def __init__(
        self,
        settings: Settings,
        spawner: Spawner,
        refreshed: Callable[[], float],
        delivered: Callable[[str], bool],
        *,
        may_act: bool,
    ) -> None:
        """`refreshed` is called after each refresh, and returns when it wants another."""
        self.settings = settings
        self.problems = problems = Problems()
        self.boot_id = boot_id(settings.paths.host_root)
        self._loop = asyncio.get_running_loop()
        state = settings.paths.state_dir
        self.drains = Drains(state, problems)
        self.memos = Memos(state, self.boot_id, problems)
        self.holds_file = StateFile(state, "holds.json", list[Hold], problems)
        self.ledger = Ledger(self.holds_file.load() or (), self._loop.time())
        self.inventory = Inventory(self.ledger, delivered)
        self.fleet = Fleet(spawner, self.memos, problems, self.refresh_soon, may_act=may_act)
        self._refreshed = refreshed
        self._timer: asyncio.TimerHandle | None = None
        self._rested_at = 0.0

    def configure(self, settings: Settings, helpers: Iterable[Unit] = ()) -> None:
        self.settings, health = settings, settings.health
        roots = [*scanners(settings), *helpers]
        for root in roots:
            if root.name in self.fleet.units and self.fleet.units[root.name].unit != root:
                self.inventory.forget_missing(root.name)
        sampling = bool(settings.metrics.listen or settings.metrics.textfile)
        host = Host(
            settings.paths.host_root, self.boot_id, health.interval, health.deadline, sampling
        )
        self.fleet.configure(host, roots)

    def views(self) -> list[View]:
        """Those that may be shown to the kubelet."""
        shelves = self.inventory.shelves.values()
        return [s.view for s in shelves if s.view and s.complete and not s.view.oversize]

    def reports(self) -> Iterator[Report]:
        return (worker.report for worker in self.fleet.units.values() if worker.report)

    def refresh_soon(self) -> None:
        self._refresh_at(max(self._loop.time() + GATHER, self._rested_at))

    def refresh(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, started = None, self._loop.time()
        sources = [self._source(worker) for worker in self.fleet.units.values()]
        due = self.inventory.refresh(
            sources,
            self.fleet.unsettled_families(),
            self.drains.by_key,
            self.settings.health,
            started,
        )
        self.problems.set("inventory", self.inventory.problems)
        self.fleet.share_facts({DRAINED: sorted(self.drains.by_key), **dict(self._listed())})
        self._refresh_at(min(due, self._refreshed()))
        # An RPC takes several turns of the loop, and must not meet a long refresh in each.
        ended = self._loop.time()
        self._rested_at = ended + min(ended - started, LONGEST_REST)

    def _refresh_at(self, when: float) -> None:
        if when < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self.refresh)

    def _source(self, worker: Supervised) -> Source:
        name, family = worker.unit.name, self.fleet.family(worker.unit.name)
        if report := worker.report:
            return Source(name, family, report.offers, report.skipped, worker.fault)
        # Until its time is up, a worker that is merely new shows nothing rather than a fault.
        offers = [o if worker.overdue else Offer(o.resource) for o in worker.preview]
        fault = worker.fault or f"worker {name} has not finished its first probe"
        return Source(name, family, tuple(offers), (), fault)

    def _listed(self) -> Iterator[tuple[str, list[Listed]]]:
        topics = self.fleet.topics()
        for view in self.views():
            if (topic := listed_topic(view.resource.name)) in topics:
                devices = ((entry.device, not entry.reason) for entry in view.entries)
                yield topic, [Listed(d.name, d.key, healthy, d.details) for d, healthy in devices]
