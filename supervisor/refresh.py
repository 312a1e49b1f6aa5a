"""One refresh, from the workers' reports to the kubelet and to all that follows from that."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from devwarden.proto.devices import ResourceId
from devwarden.proto.facts import Fact
from devwarden.proto.kinds import scanners
from devwarden.proto.messages import Host, Unit
from devwarden.proto.settings import Settings
from devwarden.supervisor.allocations.events import Event
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.reports import Reports
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule


class Evidence(Protocol):
    """A source of events for the record that come in the workers' reports."""

    def events(self) -> Iterable[Event]:
        """Return what it has learnt since the last call."""


class FrontEnd(Protocol):
    """Serves snapshots to the kubelet through one of its APIs, and owns that API's limits."""

    def revise(self, snapshots: Mapping[ResourceId, Snapshot]) -> Sequence[Event]:
        """Return what these snapshots change in the grants that it has made."""

    def publish(self, snapshots: Mapping[ResourceId, Snapshot]) -> None:
        """Serve these resources, and withdraw all others. It must not change the record."""

    def in_effect(self, resource: ResourceId) -> bool:
        """Return whether the kubelet has been told all that was last published of the resource."""


class FactSource(Protocol):
    """Makes facts for the workers."""

    def facts(self, topics: set[str]) -> Iterable[Fact]:
        """Return its facts. It may leave out those whose topics no worker needs."""


class Observer(Protocol):
    """Does one job that follows from a refresh."""

    def observe(self, now: float) -> float:
        """Do it, and return the time by which it needs another refresh, which may be infinite."""


class Refresher(Struct):
    """Runs each refresh. The parts in each sequence are called in their order."""

    schedule: Schedule
    units: UnitTree
    reports: Reports
    record: Allocations
    inventory: Inventory
    problems: Problems
    fact_sources: Sequence[FactSource]
    evidence: Sequence[Evidence] = ()
    front_ends: Sequence[FrontEnd] = ()
    observers: Sequence[Observer] = ()

    def configure(self, settings: Settings, helpers: Iterable[Unit], capture: str = "") -> None:
        """Start the scanners that the settings ask for, and the `helpers`. Stop all others."""
        roots, health, root_dir = (
            [*scanners(settings), *helpers],
            settings.health,
            settings.paths.host_root,
        )
        sampling = bool(settings.metrics.listen or settings.metrics.textfile)
        host = Host(
            root_dir, self.record.boot_id, health.interval, health.deadline, sampling, capture
        )
        self.reports.configure(settings, roots)
        self.units.share_facts(self._facts())
        self.units.configure(host, roots)
        self.schedule.soon()

    async def run(self) -> None:
        while True:
            await self.schedule.wait()
            self._refresh(asyncio.get_running_loop().time())

    def _refresh(self, now: float) -> None:
        """Nothing here awaits, so no RPC ever sees a refresh half done."""
        reports, record, inventory = self.reports, self.record, self.inventory

        # 1. The inventory hears the workers' new reports and the drains.
        reports.take(now)

        # 2. The record hears the evidence in those reports.
        for source in self.evidence:
            for event in source.events():
                record.apply(event)

        # 3. The inventory judges the devices that anything has happened to.
        due = inventory.refresh(now, reports.unsettled_roots(), self._in_effect, reports.in_use())
        snapshots = inventory.snapshots()
        self.problems.set("grants", "device", inventory.index.problems())
        self.problems.set("inventory", "resource", (*inventory.problems(), *reports.problems()))

        # 4. Grants follow their devices. The inventory sees the result in the next refresh.
        for front_end in self.front_ends:
            for event in front_end.revise(snapshots):
                if record.apply(event):
                    self.schedule.soon()

        # 5. The kubelet and the workers are told.
        for front_end in self.front_ends:
            front_end.publish(snapshots)
        self.units.share_facts(self._facts())

        # 6. Everything else follows.
        for observer in self.observers:
            due = min(due, observer.observe(now))
        self.schedule.at(due)

    def _in_effect(self, resource: ResourceId) -> bool:
        return all(front_end.in_effect(resource) for front_end in self.front_ends)

    def _facts(self) -> Iterator[Fact]:
        topics = self.units.needed_topics()
        return (fact for source in self.fact_sources for fact in source.facts(topics))
