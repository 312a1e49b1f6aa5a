"""Says which adapters exist, and by which rules they are served."""

import os
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Offer, Skipped
from devwarden.proto.facts import Drained, KernelLog
from devwarden.proto.grouping import grouped
from devwarden.proto.kinds.rdma import RdmaSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.problems import of_kind
from devwarden.workers.adapter import compat, devinfo
from devwarden.workers.adapter.function import FunctionPaths, paths_of
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import events, uplinks
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.host.last_good import parse_or_last_good
from devwarden.workers.host.uplinks import HostUse
from devwarden.workers.net.bus import CardFinder
from devwarden.workers.rdma import offers
from devwarden.workers.rdma.adapter import AdapterSpec
from devwarden.workers.rdma.layout import HcaFinder, hidden_hcas, parent_netdev
from devwarden.workers.runtime.base import Scanner, recall


class Memo(Struct, frozen=True):
    """Holds what the next scanner must know. This is a stored format."""

    # This holds, by [compat] key, the file's last text with each bad entry in its last good form.
    texts: dict[str, str] = {}
    # Each adapter's PCI functions are remembered for this boot, since all its HCAs may be in pods.
    boot_id: str = ""
    functions: dict[str, tuple[str, ...]] = {}
    # These functions last carried the default route, which is absent for a while at each boot.
    uplinks: tuple[str, ...] = ()
    # Pools of network functions could select from the PFs with these addresses.
    cards: tuple[str, ...] = ()
    # The devices in these folders have had a default route, and have not been set down since.
    carriers: tuple[str, ...] = ()
    # Pools could select from these PFs earlier in this boot, so a pod may still hold a function.
    followed: tuple[str, ...] = ()


class AdapterScanner(Scanner[RdmaSpec]):
    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: RdmaSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, Memo) or Memo()
        self._texts = last.texts
        this_boot = last if last.boot_id == host.boot_id else Memo()
        self._functions = this_boot.functions
        self._finder = HcaFinder(self.tree)
        self._cards = CardFinder(self.tree, (*last.cards, *this_boot.followed))
        self._routes = uplinks.Routes(
            self.tree, lambda device: paths_of(device).key, last.uplinks, last.carriers
        )
        self._rule_set: compat.RuleSet | None = None
        self._edited = EditedFiles(self)
        self._last: tuple[object, Report] = None, Report()
        events.on_uevent(self, self._on_uevent)

    def _on_uevent(self, event: dict[str, str]) -> bool:
        is_card = event.get("SUBSYSTEM") == "pci" and self._cards.may_be_card(event)
        return is_card or event.get("SUBSYSTEM") == "infiniband"

    def reconfigure(self, spec: RdmaSpec) -> None:
        self.spec, self._last, self._rule_set = spec, (None, Report()), None
        self._edited.forget()

    def probe(self) -> Report:
        table = self.spec.compat
        files = [*filter(None, (table.rdma_shared_config, table.sriov_config))] if table else []
        edited = self._edited.refresh(files, [os.path.dirname(path) for path in files])
        if edited or not self._rule_set:
            self._rule_set = self._rules()
        rules = self._rule_set.rules
        located, cards = self._finder.scan(), self._cards.scan(rules)
        has_pools = any(rule.style == "sriov" for rule in rules)
        host_use = self._host_use(located) if has_pools else HostUse()
        functions = {
            adapter: tuple(f for f in folders if self.tree.exists(f))
            for adapter, folders in self._functions.items()
        }
        found = located, functions, cards, host_use
        if edited or (found, self._routes.carriers) != self._last[0]:
            self._last = (found, self._routes.carriers), self._describe(self._rule_set, *found)
        return self._last[1]

    def _host_use(self, located: dict[str, FunctionPaths]) -> HostUse:
        virtual = (name for name, paths in located.items() if not paths.function)
        keys = {paths_of(parent_netdev(self.tree, name)[1]).key: name for name in virtual}
        return replace(self._routes.read(), soft_hcas={k: n for k, n in keys.items() if k})

    def _describe(
        self,
        rule_set: compat.RuleSet,
        located: dict[str, FunctionPaths],
        functions: dict[str, tuple[str, ...]],
        cards: list[FunctionPaths],
        host_use: HostUse,
    ) -> Report:
        rules = rule_set.rules
        self._functions = {adapter: folders for adapter, folders in functions.items() if folders}
        hidden = hidden_hcas(self.tree, located.values())
        for paths in (*located.values(), *hidden):
            if folder := paths.physical.removeprefix(self.tree.prefix):
                folders = {folder, *self._functions.get(paths.adapter, ())}
                self._functions[paths.adapter] = tuple(sorted(folders))
        hcas = grouped(located, lambda name: located[name].adapter)
        net_pfs = grouped(cards, lambda paths: paths.adapter)
        units = []
        for adapter in sorted({*self._functions, *hcas, *net_pfs}):
            names, pfs = tuple(hcas.get(adapter, ())), set(self._functions.get(adapter, ()))
            # A card with no HCA is not remembered, since no pod can hide it.
            for paths in net_pfs.get(adapter, ()):
                pfs.add(paths.physical.removeprefix(self.tree.prefix))
            with_net = adapter in net_pfs
            spec = AdapterSpec(adapter, names, tuple(sorted(pfs)), rules, host_use, with_net)
            subject = ", ".join(n for n in names if located[n].device == located[n].physical)
            worker, needs = "adapter.card:CardWorker", (Drained.topic_of(), KernelLog.topic_of())
            units.append(Unit(f"rdma/{adapter}", worker, spec, needs, subject=subject, clears=True))
        served = [rule for rule in rules if not rule.unserved]
        if self.spec.configured or units:
            units += devinfo.units(served, self.spec.under_dra)
        left = (f"{rule.table.resource} {rule.unserved}" for rule in rules if rule.unserved)
        pools = rule_set.left_out.items()
        return Report(
            skipped=tuple(
                Skipped(name, name, f"it {why}; to serve it, {compat.SERVE_ALL}")
                for name, why in pools
            ),
            offers=tuple(Offer(offers.resource(rule)) for rule in served if self.spec.configured),
            units=tuple(units),
            problems=of_kind("compat_file", rule_set.problems),
            note="; ".join(dict.fromkeys((*left, *map(" ".join, pools)))),
            memo=Memo(
                dict(self._texts),
                self.host.boot_id,
                dict(self._functions),
                host_use.uplinks,
                self._cards.selectable,
                self._routes.carriers,
                tuple(sorted(self._cards.followed)),
            ),
        )

    def _rules(self) -> compat.RuleSet:
        rules = [Rule(table) for table in self.spec.tables]
        problems: list[str] = []
        left_out: dict[str, str] = {}
        for key in ("sriov_config", "rdma_shared_config"):
            rule_set = self._read(key)
            taken = {rule.table.resource for rule in rules if not rule.unserved}
            rules += [rule for rule in rule_set.rules if rule.table.resource not in taken]
            problems += rule_set.problems
            left_out |= {name: why for name, why in rule_set.left_out.items() if name not in taken}
            for name in taken & {rule.table.resource for rule in rule_set.rules}:
                problems.append(f"{name} is defined twice; its entry in {key} is not used")
        return compat.RuleSet(tuple(rules), tuple(problems), left_out)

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
