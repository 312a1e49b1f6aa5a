"""Says which adapters exist, and by which rules they are served."""

import os
from functools import partial
from typing import Any

from msgspec import Struct

from devwarden.proto.devices import Offer
from devwarden.proto.facts import Drained, KernelLog
from devwarden.proto.kinds.rdma import RdmaSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.problems import of_kind
from devwarden.workers.host import events
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.host.last_good import parse_or_last_good
from devwarden.workers.rdma import compat, devinfo, offers
from devwarden.workers.rdma.adapter import AdapterSpec
from devwarden.workers.rdma.layout import HcaFinder, HcaPaths, hidden_hcas
from devwarden.workers.rdma.rules import Rule
from devwarden.workers.runtime.base import Scanner, recall


class Memo(Struct, frozen=True):
    """Holds what the next scanner must know. This is a stored format."""

    # This holds, by [compat] key, the file's last text with each bad entry in its last good form.
    texts: dict[str, str] = {}
    # Each adapter's PCI functions are remembered for this boot, since all its HCAs may be in pods.
    boot_id: str = ""
    functions: dict[str, tuple[str, ...]] = {}


class RdmaScanner(Scanner[RdmaSpec]):
    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: RdmaSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, Memo) or Memo()
        self._texts = last.texts
        self._functions = last.functions if last.boot_id == host.boot_id else {}
        self._finder = HcaFinder(self.tree)
        self._edited = EditedFiles(self)
        self._last: tuple[object, Report] = None, Report()
        events.on_uevent(self, lambda event: event.get("SUBSYSTEM") == "infiniband")

    def reconfigure(self, spec: RdmaSpec) -> None:
        self.spec, self._last = spec, (None, Report())
        self._edited.forget()

    def probe(self) -> Report:
        table = self.spec.compat
        files = [*filter(None, (table.rdma_shared_config, table.sriov_config))] if table else []
        edited = self._edited.refresh(files, [os.path.dirname(path) for path in files])
        located = self._finder.scan()
        functions = {
            adapter: tuple(f for f in folders if self.tree.exists(f))
            for adapter, folders in self._functions.items()
        }
        if edited or (located, functions) != self._last[0]:
            self._last = (located, functions), self._describe(located, functions)
        return self._last[1]

    def _describe(
        self, located: dict[str, HcaPaths], functions: dict[str, tuple[str, ...]]
    ) -> Report:
        rule_set = self._rules()
        rules = rule_set.rules
        self._functions = {adapter: folders for adapter, folders in functions.items() if folders}
        hidden = hidden_hcas(self.tree, located.values())
        for paths in (*located.values(), *hidden):
            if folder := paths.physical.removeprefix(self.tree.prefix):
                folders = {folder, *self._functions.get(paths.adapter, ())}
                self._functions[paths.adapter] = tuple(sorted(folders))
        names: dict[str, list[str]] = {adapter: [] for adapter in self._functions}
        for name, paths in located.items():
            names.setdefault(paths.adapter, []).append(name)
        units = [
            Unit(
                f"rdma/{adapter}",
                "rdma.adapter:AdapterWorker",
                AdapterSpec(adapter, tuple(hcas), self._functions.get(adapter, ()), rules),
                needs=(Drained.topic_of(), KernelLog.topic_of()),
                clears=True,
                subject=", ".join(n for n in hcas if located[n].device == located[n].physical),
            )
            for adapter, hcas in sorted(names.items())
        ]
        served = [rule for rule in rules if not rule.unserved]
        if self.spec.configured or names:
            units += devinfo.units(served, self.spec.under_dra)
        left = (f"{rule.table.resource} {rule.unserved}" for rule in rules if rule.unserved)
        return Report(
            offers=tuple(Offer(offers.resource(rule)) for rule in served if self.spec.configured),
            units=tuple(units),
            problems=of_kind("compat_file", rule_set.problems),
            note="; ".join(dict.fromkeys((*left, *rule_set.notes))),
            memo=Memo(dict(self._texts), self.host.boot_id, dict(self._functions)),
        )

    def _rules(self) -> compat.RuleSet:
        rules = [Rule(table) for table in self.spec.tables]
        problems: list[str] = []
        notes: list[str] = []
        for key in ("sriov_config", "rdma_shared_config"):
            rule_set = self._read(key)
            taken = {rule.table.resource for rule in rules if not rule.unserved}
            rules += [rule for rule in rule_set.rules if rule.table.resource not in taken]
            problems += rule_set.problems
            notes += rule_set.notes
            for name in taken & {rule.table.resource for rule in rule_set.rules}:
                problems.append(f"{name} is defined twice; its entry in {key} is not used")
        return compat.RuleSet(tuple(rules), tuple(problems), tuple(notes))

    def _read(self, key: str) -> compat.RuleSet:
        table = self.spec.compat
        if not table or not (path := getattr(table, key)):
            self._texts.pop(key, None)
            return compat.RuleSet((), ())
        read = compat.read_sriov if key == "sriov_config" else compat.read_shared
        text, last_good = self._edited.texts.get(path, ""), self._texts.get(key, "")
        parse = partial(read, path, compat=table, last_good=last_good)
        rule_set, problem = parse_or_last_good(parse, text, last_good)
        if problem or not rule_set:
            return compat.RuleSet(rule_set.rules if rule_set else (), (problem,))
        self._texts[key] = rule_set.last_good
        return rule_set
