"""The tree of units: starts and stops them as their parents ask, and passes facts among them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from devwarden.proto.messages import Assign, Host, Unit
from devwarden.supervisor.processes import forkserver
from devwarden.supervisor.processes.memos import Memos
from devwarden.supervisor.processes.spawner import Spawner
from devwarden.supervisor.processes.worker import Supervised
from devwarden.supervisor.system.log import Problems, log


class Fleet:
    def __init__(
        self,
        spawner: Spawner,
        memos: Memos,
        problems: Problems,
        changed: Callable[[], None],
        *,
        may_act: bool,
    ) -> None:
        self.units: dict[str, Supervised] = {}
        self._spawner = spawner
        self._memos = memos
        self._problems = problems
        self._changed = changed
        self._may_act = may_act
        self._host: Host
        # By unit. A root's parent is "".
        self._parents: dict[str, str] = {}
        self._notes: dict[str, str] = {}
        self._facts: dict[str, Any] = {}

    def configure(self, host: Host, roots: Iterable[Unit]) -> None:
        self._host = host
        self._adopt("", roots)
        for worker in self.units.values():
            worker.assign(worker.unit, host)
        self._changed()

    def family(self, name: str) -> str:
        """The root above a unit."""
        while parent := self._parents[name]:
            name = parent
        return name

    def unsettled_families(self) -> set[str]:
        return {self.family(name) for name, worker in self.units.items() if not worker.settled}

    def topics(self) -> set[str]:
        return {topic for worker in self.units.values() for topic in worker.unit.needs}

    def share_facts(self, own: dict[str, Any]) -> None:
        self._facts = dict(own)
        for worker in self.units.values():
            self._facts |= worker.report.facts if worker.report else {}
        for worker in self.units.values():
            worker.tell(self._facts_for(worker.unit))

    def pids(self) -> Iterator[int]:
        pids = (forkserver.pid(), *(worker.pid for worker in self.units.values()))
        return filter(None, pids)

    def stop(self) -> None:
        for worker in self.units.values():
            worker.stop()

    def _facts_for(self, unit: Unit) -> dict[str, Any]:
        return {topic: self._facts[topic] for topic in unit.needs if topic in self._facts}

    def _adopt(self, parent: str, units: Iterable[Unit]) -> None:
        wanted = {unit.name: unit for unit in units if self._may_act or not unit.acts}
        for name in [name for name, its in self._parents.items() if its == parent]:
            if name not in wanted or wanted[name].worker != self.units[name].unit.worker:
                self._remove(name)
        for name, unit in wanted.items():
            if name not in self.units:
                memo = self._memos.get(name)
                assignment = Assign(self._host, unit.spec, memo, self._facts_for(unit))
                self._parents[name] = parent
                self.units[name] = Supervised(unit, assignment, self._spawner, self._heard)
            elif self._parents[name] == parent:
                self.units[name].assign(unit, self._host)

    def _remove(self, name: str) -> None:
        self._adopt(name, ())
        self.units.pop(name).stop()
        del self._parents[name]
        self._notes.pop(name, None)
        self._problems.set(name)

    def _heard(self, worker: Supervised) -> None:
        name, report = worker.unit.name, worker.report
        if report:
            self._adopt(name, report.units)
            self._memos.set(worker.unit, report.memo)
            self._problems.set(name, report.problems)
            if report.note and report.note != self._notes.get(name):
                log.info("%s: %s", name, report.note)
            self._notes[name] = report.note
        self._changed()
