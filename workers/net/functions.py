"""Follows the network functions of one card, inside that card's worker."""

import math
import os
from collections.abc import Sequence

from msgspec import Struct

from devwarden.proto.devices import Device, Offer, Skipped
from devwarden.workers.adapter import pools
from devwarden.workers.adapter.function import with_vfs_and_sfs
from devwarden.workers.adapter.link_rules import PortHistory
from devwarden.workers.adapter.round_robin import RoundRobin
from devwarden.workers.host import netdevs, pci, sysfs
from devwarden.workers.host.kernel_faults import KernelFaults
from devwarden.workers.net import offers
from devwarden.workers.net.link import Link, LinkWatch
from devwarden.workers.net.selection import Choice, Selection
from devwarden.workers.net.survey import NetFunction, Survey

# A function is read when an event names it, and otherwise in turn. Each look reads PER_LOOK of
# them, or more where that is needed to reach them all in ROUND looks.
PER_LOOK, ROUND = 3, 30


class NetMemo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    functions: tuple[NetFunction, ...] = ()
    # The keys are the PFs' addresses.
    histories: dict[str, PortHistory] = {}


def _parts(pf: str) -> set[tuple[str, int]]:
    return {each for each in sysfs.entries(pf) if "virtfn" in each[0] or ".sf." in each[0]}


class NetFunctions:
    """Holds a card's functions by their sysfs folders, and says what is offered of them."""

    def __init__(self, tree: sysfs.Tree, kernel: KernelFaults, memo: NetMemo) -> None:
        self.known = {tree.path(function.device): function for function in memo.functions}
        self._histories = memo.histories
        self.offers: tuple[Offer, ...] = ()
        self.skipped: tuple[Skipped, ...] = ()
        self._tree, self._kernel = tree, kernel
        self._lister = netdevs.Lister()
        self._selection = Selection()
        # These two are keyed by each PF's folder. A listing changes when VFs or SFs come or go.
        # It has inodes, since VFs that are made again have their old names but other groups.
        self._links: dict[str, LinkWatch] = {}
        self._listings: dict[str, tuple[set[tuple[str, int]], tuple[str, ...]]] = {}
        self._turns = RoundRobin()
        self._ifindexes: dict[str, set[int]] = {}
        # The next probe reads these functions, and with `_look_now` the PFs too.
        self._touched: set[str] = set()
        self._look_now = True
        # Until this time, a function's fault counts as part of a CNI's work.
        self._changing_until: dict[str, float] = {}
        self._choices: dict[str, Choice] = {}
        self._missing: set[str] = set()
        # Each device is kept beside what it was made from.
        self._devices: dict[str, tuple[object, Device]] = {}
        self._inputs: object = None

    @property
    def next_change(self) -> float:
        holds = (watch.link.history.held_until for watch in self._links.values())
        return min((*self._changing_until.values(), *holds), default=math.inf)

    @property
    def memo(self) -> NetMemo:
        histories = {os.path.basename(pf): watch.link.history for pf, watch in self._links.items()}
        return NetMemo(tuple(self.known.values()), histories)

    def set_card(self, pfs: Sequence[str]) -> None:
        """Take the resolved folders of the card's PFs. Everything is then read again."""
        last, self._links = self._links, {}
        for pf in pfs:
            history = self._histories.get(os.path.basename(pf), PortHistory())
            self._links[pf] = last.get(pf) or LinkWatch(pf, self._lister, history)
        self.touch_all()

    def touch_all(self) -> None:
        """Have the next probe read everything again."""
        self._listings, self._look_now = {}, True
        self._touched.update(self.known)

    def on_uevent(self, event: dict[str, str]) -> bool:
        """Note what an event is about, and return whether that is one of the card's functions."""
        path = f"/sys{event.get('DEVPATH', '')}"
        function = sysfs.pci_function(path)
        address, known = os.path.basename(function), self.known.items()
        touched = {device for device in self.known if f"{path}/".startswith(f"{device}/")}
        touched.update(d for d, each in known if any(m.pci == address for m in each.members))
        self._touched |= touched
        # A new VF lies beside its PF, which may not have its link to it yet.
        is_beside = any(os.path.dirname(pf) == os.path.dirname(function) for pf in self._links)
        self._look_now |= bool(touched) or is_beside
        return bool(touched) or is_beside

    def on_netdev(self, ifindex: int) -> bool:
        is_ours = any(ifindex in watch.ifindexes for watch in self._links.values())
        self._look_now |= is_ours
        # The host may have put that netdev into a bond or a bridge.
        touched = {device for device, own in self._ifindexes.items() if ifindex in own}
        self._touched |= touched
        return is_ours or bool(touched)

    def preview(self, selection: Selection, now: float, grace: float) -> tuple[Offer, ...]:
        """Return the devices, without reading the links."""
        self._read(selection, now, grace)
        self._describe()
        return self.offers

    def probe(self, selection: Selection, now: float, grace: float, *, takes_turn: bool) -> bool:
        """Bring `offers` and `skipped` up to date. Return whether they were made anew."""
        watches = self._links.values()
        self._touched.update(self._changing_until)
        if takes_turn:
            self._touched.update(self._turns.take())
        is_due = takes_turn or self._look_now or self._touched or selection is not self._selection
        if is_due or any(watch.has_changed(now) for watch in watches):
            self._look_now = False
            for watch in watches:
                watch.read(selection.link_rules, now)
            self._read(selection, now, grace)
        links = [watch.link for watch in watches]
        inputs = links, self._kernel.memo, self._missing, tuple(self._changing_until)
        if inputs == self._inputs:
            return False
        self._describe()
        self._inputs = inputs
        return True

    def _read(self, selection: Selection, now: float, grace: float) -> None:
        """Read the functions that are new or touched, and choose their pools."""
        self._list()
        survey = Survey(self._tree, selection.rules, self._lister)
        touched, self._touched = self._touched, set()
        for device in touched:
            self._visit(survey, device, now, grace)
        # Which function stands for an IOMMU group must be decided for all of them at once.
        seen = (self.known[device] for device in touched & self.known.keys())
        groups = {each.group for each in seen if each.group}
        others = {d for d, each in self.known.items() if each.group in groups} - touched
        for device in others:
            self._visit(survey, device, now, grace)
        touched.update(others)
        if selection != self._selection:
            touched, self._inputs = set(self.known), None
        self._selection = selection

        def member(address: str) -> NetFunction | None:
            # Each member must be judged as it judges itself, with what is remembered of it.
            device = sysfs.link_target(self._tree.path(f"{pci.DEVICES}/{address}"))
            return self.known.get(device) or survey.describe(device, None)

        for device in touched & self.known.keys():
            choice = selection.choose(self.known[device], member)
            if choice != self._choices.get(device):
                self._choices[device], self._inputs = choice, None
        self._missing = {node for node in offers.COMMON_NODES if not self._tree.exists(node)}

    def _list(self) -> None:
        """Find the VFs and SFs that have come or gone."""
        last = self._listings
        self._listings = {pf: (_parts(pf), self._lister.of(pf)) for pf in self._links}
        if self._listings == last:
            return
        devices = [device for pf in self._links for device in with_vfs_and_sfs(pf)]
        for device in self.known.keys() - set(devices):
            self._forget(device)
        # VFs are selected by their PF's netdev, so a change of that concerns them all.
        renamed = any(names != self._listings[pf][1] for pf, (_, names) in last.items())
        remade = any(not parts <= self._listings[pf][0] for pf, (parts, _) in last.items())
        stale = (each for each in devices if renamed or remade or each not in self.known)
        self._touched.update(self._links, stale)
        self._turns.set(devices, min(math.ceil(len(devices) / PER_LOOK), ROUND))

    def _visit(self, survey: Survey, device: str, now: float, grace: float) -> None:
        last = self.known.get(device)
        found = survey.describe(device, last)
        if not found or found.folders(self._tree)[1] not in self._links:
            self._forget(device)
            return
        if not offers.may_be_in_setup(found) or now >= self._changing_until.get(device, math.inf):
            self._changing_until.pop(device, None)
        elif last and (not any(offers.own_findings(last)) or (last.unbound and not found.unbound)):
            # A driver makes its netdev a while after it has been bound.
            self._changing_until[device] = now + grace
        if self._tree.real:
            self._ifindexes[device] = netdevs.ifindexes(map(self._tree.path, found.netdev_folders))
        if found != last:
            self.known[device], self._inputs = found, None

    def _forget(self, device: str) -> None:
        if self.known.pop(device, None):
            self._inputs = None
        for table in (self._choices, self._changing_until, self._devices, self._ifindexes):
            table.pop(device, None)

    def _describe(self) -> None:
        served, skipped = [], []
        for device, function in sorted(self.known.items()):
            choice = self._choices[device]
            if choice.rule:
                served.append(Offer(pools.resource(choice.rule), (self._device(device, function),)))
            elif choice.reason:
                skipped.append(offers.skipped(function, choice))
        self.offers, self.skipped = pools.joined(served), tuple(skipped)

    def _device(self, device: str, function: NetFunction) -> Device:
        rule, folders = self._choices[device].rule, function.folders(self._tree)
        assert rule
        link = self._links[folders[1]].link if folders[1] in self._links else Link()
        is_changing = device in self._changing_until
        # A reset of the PF would cut the host off.
        may_reset = function.pf_pci not in self._selection.host_use.uplinks
        inputs = rule, function, link, self._kernel.memo, self._missing, is_changing, may_reset
        if device not in self._devices or self._devices[device][0] != inputs:
            found = rule, function, link, self._kernel.findings(*folders), self._missing
            made = offers.device(*found, is_changing=is_changing, may_reset=may_reset)
            self._devices[device] = inputs, made
        return self._devices[device][1]
