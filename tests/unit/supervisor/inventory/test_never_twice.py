"""A state machine over the pure core: whatever happens, nothing is granted twice or lost.

The node has three cards. The kubelet is tests/kit/device_manager.py, and the test keeps its own
books of what each pod has really been given.
"""

import logging
import os
from collections import Counter
from typing import NamedTuple
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from devwarden.proto.devices import (
    Bundle,
    Device,
    DeviceNode,
    Grant,
    Location,
    Offer,
    Resource,
    Skipped,
)
from devwarden.proto.settings import RUN_DIR, Health
from devwarden.proto.status import Drain
from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from devwarden.supervisor.allocations import allocation
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.events import (
    Allocated,
    CheckpointRead,
    KubeletSeen,
    PodList,
    PodsListed,
)
from devwarden.supervisor.allocations.record import GRACE, Allocations
from devwarden.supervisor.inventory import nodes, withholding
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.sources import UnitDevices
from devwarden.supervisor.kubelet import checkpoint
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.system.problems import Problems
from tests.kit.device_manager import DeviceManager

SEED = int(os.environ.get("SEED", "1"))
CARDS = ("k0", "k1", "k2")
MIB = 8
# "pair" grants k1 with k0, as a multiThreaded pool does. The number is slots, or the memory factor.
STYLES = [("whole", 0), ("pair", 0), ("slots", 2), ("slots", 4), ("shared", 2), ("delegated", 0)]
CONFIGS = st.tuples(
    st.fixed_dictionaries(
        {
            "a.io/a": st.sampled_from(STYLES),
            "a.io/b": st.sampled_from(STYLES),
            "a.io/memory": st.sampled_from([("memory", 1), ("memory", 4)]),
        }
    ),
    st.fixed_dictionaries(
        dict.fromkeys(CARDS, st.sampled_from(["a.io/a", "a.io/b", "a.io/memory", None]))
    ),
)


class Use(NamedTuple):
    """What a pod really has of one card."""

    pod: str
    resource: str
    style: str
    card: str
    amount: int
    # The card's node when the pod was given it, and whether it was given by a CDI name.
    node: str = ""
    by_name: bool = False


def overbooked(uses, new, slots):
    """Whether the new use takes more of its card than the others leave."""
    others = [use for use in uses if use.card == new.card and use.pod != new.pod]
    if new.style == "shared":
        return any(use.style != "shared" for use in others)
    if new.style not in ("slots", "memory"):
        return bool(others)
    alike = all((use.resource, use.style) == (new.resource, new.style) for use in others)
    limit = MIB if new.style == "memory" else slots
    return not alike or sum(use.amount for use in others) + new.amount > limit


def shares_a_node(uses, new):
    """Whether the new use's node was given to another pod that has no share of its card."""
    rightful = {new.pod, *(use.pod for use in uses if use.card == new.card)}
    others = (use for use in uses if use.pod not in rightful and use.node == new.node)
    return any({use.style, new.style} != {"shared"} for use in others)


class Node(RuleBasedStateMachine):
    only_double_grants = False
    stored_claims = ()

    @initialize(config=CONFIGS, count=st.integers(1, 4))
    def boot(self, config, count):
        self.styles, self.served_by = config
        self.names = {card: f"hca{n}" for n, card in enumerate(CARDS)}
        self.nodes = {card: f"/dev/node{n}" for n, card in enumerate(CARDS)}
        self.boot_id, self.cdi = "boot", False
        self.missing, self.failed, self.drained = set(), set(), set()
        self.now, self.kubelets, self.pods, self.quiet = 0.0, 0, 0, False
        self.manager, self.uses, self.file = DeviceManager(), [], None
        self.start_daemon([])
        self.start_pod(0, count, ["main"], False, True)

    # The daemon.

    def start_daemon(self, stored):
        self.allocations = Allocations(stored, self.stored_claims, self.boot_id, self.now)
        self.inventory = Inventory(self.allocations, Health(recover_after=0, forget_after=5))
        self.lists, self.sent = DeviceLists(Problems()), {}
        self.allocations.apply(KubeletSeen(f"kubelet {self.kubelets}", self.now))
        if self.file:
            self.allocations.apply(CheckpointRead(checkpoint.parse(self.file, RUN_DIR)))
        self.report()

    def devices(self, card):
        name, resource = self.names[card], self.served_by[card]
        style, number = self.styles[resource]
        paired = style == "pair" and self.served_by["k0"] == self.served_by["k1"]
        if paired and card == "k1":
            return
        ids = {"slots": (f"{name}::", number), "memory": (f"{name}-", MIB // max(number, 1))}
        hardware = ("k0", "k1") if paired and card == "k0" else (card,)
        device = Device(
            name,
            card,
            *ids.get(style, (name, 0)),
            unit_size=number if style == "memory" else 1,
            fault="down" if card in self.failed else "",
            location=Location(0),
            hardware=hardware,
            own_nodes=(self.nodes[card],),
            grant=Grant(tuple(DeviceNode(self.nodes[each]) for each in hardware)),
            sharing="bundle" if style == "shared" else "never",
        )
        how = {"shared": {"bundle": Bundle(number)}, "delegated": {"delegate": "scheduler"}}
        yield Offer(Resource(resource, "test", **how.get(style, {})), (device,))

    def report(self):
        for card in CARDS:
            there = card not in self.missing
            offers = tuple(self.devices(card)) if there and self.served_by[card] else ()
            unwanted = Skipped(card, card, "not wanted", own_nodes=(self.nodes[card],))
            skipped = (unwanted,) if there and not offers else ()
            self.inventory.set_unit(card, UnitDevices("root", offers, skipped), self.now)
        self.inventory.set_unit("root", UnitDevices("root", kind="test"), self.now)
        self.inventory.set_drains({card: Drain(card, card, "", 0) for card in self.drained})
        self.refresh()
        self.now += 0.2
        self.refresh()

    def refresh(self):
        self.inventory.refresh(self.now, (), lambda _: True)
        self.lists.update(self.inventory.snapshots())
        sent = {
            name: [(r.stem, r.numbers or [""], r.numa, r.shown_healthy) for r in listed.ids.runs]
            for name, listed in self.lists.servable.items()
        }
        if sent != self.sent:
            self.sent = sent
            self.write_checkpoint()

    def write_checkpoint(self):
        last, self.file = self.file, self.manager.checkpoint().encode()
        if self.file != last:
            self.allocations.apply(CheckpointRead(checkpoint.parse(self.file, RUN_DIR)))
            self.refresh()

    def ask_pod_resources(self):
        if not self.quiet:
            pods, holders = self.manager.pod_resources(), {}
            for pod, held in pods.items():
                for resource, ids in held.items():
                    holders.setdefault(resource, {})[pod] = frozenset(ids)
            self.allocations.apply(PodsListed(PodList(frozenset(pods), holders), self.now))
            if self.allocations.needs_fresh_checkpoint:
                self.write_checkpoint()
        self.refresh()

    # The kubelet.

    def listed(self, resource):
        runs = self.sent.get(resource, ())
        return {f"{stem}{n}": healthy for stem, numbers, _, healthy in runs for n in numbers}

    def grantable(self, resource):
        """The IDs that the kubelet has free, and that Allocate would not refuse."""
        running = self.manager.held()
        taken = {i for each in running if each.resource == resource for i in each.ids}
        ids = (i for i, healthy in self.listed(resource).items() if healthy and i not in taken)
        return [i for i in ids if not self.lists.servable[resource].ids.find(i).reason]

    def decide(self, pod, resource, ids):
        """The shares that the daemon would record, and what the pod would really have."""
        listed, (style, number) = self.lists.servable[resource], self.styles[resource]
        by_key = listed.snapshot.by_key
        picked = granted = listed.pick(ids)
        if style == "delegated":
            # The scheduler takes any Healthy cards that it has not given out itself.
            its_own = {u.card for u in self.uses if (u.resource, u.style) == (resource, style)}
            free = sorted(listed.snapshot.healthy_keys - its_own, reverse=True)
            granted = dict.fromkeys(free[: len(ids)], 1)
        size = number if style == "memory" else 1
        uses = [
            Use(pod, resource, style, card, count * size, self.nodes[card], self.cdi)
            for key, count in granted.items()
            for card in by_key[key].device.hardware
        ]
        devices = ({key: by_key[key].device for key in keys} for keys in (picked, granted))
        return allocation.shares_of(listed.resource, *devices), uses

    @rule(
        which=st.integers(0, 2),
        count=st.integers(1, 4),
        containers=st.sampled_from([["main"], ["init"], ["init", "main"]]),
        lowest=st.booleans(),
        static=st.booleans(),
    )
    def start_pod(self, which, count, containers, lowest, static):
        offering = [name for name in self.sent if self.grantable(name)]
        if not (offering and self.manager.knows_its_pods):
            return
        resource, pod = offering[which % len(offering)], f"ns/pod{self.pods}"
        pod = "ns/static" if static and "ns/static" not in self.manager.running else pod
        ids = tuple(sorted(self.grantable(resource)[:: 1 if lowest else -1][:count]))
        shares, uses = self.decide(pod, resource, ids)
        self.uses, self.pods = self.uses + uses, self.pods + 1
        note = {checkpoint.ANNOTATION: checkpoint.annotation("test", self.boot_id, shares, RUN_DIR)}
        paths, names = ([], ("a.io/cards=some",)) if self.cdi else ([u.node for u in uses], ())
        given = Allocation(
            resource, ids, shares, Grant(tuple(map(DeviceNode, paths))), names, kind="test"
        )
        grant = ContainerGrant(
            annotations=note,
            devices=[{"host_path": path, "permissions": "rw"} for path in paths],
            cdi_devices=[{"name": name} for name in names],
        ).SerializeToString()
        self.manager.forget_ended()
        for container in containers:
            self.allocations.apply(Allocated(given, self.now))
            self.refresh()
            self.manager.add(pod, container, resource, ids, grant)
            self.file = None  # It is written anew, even if it says the same.
            self.write_checkpoint()

    @precondition(lambda self: self.manager.running)
    @rule(which=st.integers(0, 9))
    def end_pod(self, which):
        self.end(list(self.manager.running)[which % len(self.manager.running)])

    def end(self, pod):
        del self.manager.running[pod]
        self.uses = [use for use in self.uses if use.pod != pod]

    @rule(api_server_away=st.booleans())
    def restart_kubelet(self, api_server_away):
        self.kubelets += 1
        self.manager.knows_its_pods = not api_server_away
        self.allocations.apply(KubeletSeen(f"kubelet {self.kubelets}", self.now))
        self.refresh()
        if not (self.only_double_grants or self.failed or self.missing):
            for each in self.manager.held():
                listed = self.listed(each.resource)
                # After a reboot nothing is masked for a pod until it is known to have started.
                own = (a for a in self.allocations.grants().values() if a.pod_uid == each.uid)
                if self.boot_id == "boot" or not any(a.rebooted for a in own):
                    assert all(listed[i] for i in each.ids), f"the kubelet would kill {each}"

    @rule()
    def api_server_returns(self):
        self.manager.knows_its_pods = True

    @rule()
    def pod_resources_goes_quiet_or_speaks(self):
        self.quiet = not self.quiet

    @rule(seconds=st.sampled_from([1, GRACE + 1, 100]))
    def time_passes(self, seconds):
        self.ask_pod_resources()
        self.now += seconds
        self.ask_pod_resources()

    # The operator and the hardware.

    @rule(config=CONFIGS, part=st.sampled_from(["styles", "cards", "both"]))
    def edit(self, config, part):
        self.styles = self.styles if part == "cards" else config[0]
        self.served_by = self.served_by if part == "styles" else config[1]
        self.report()

    @rule(card=st.sampled_from(CARDS), what=st.sampled_from(["missing", "failed", "drained"]))
    def card_changes(self, card, what):
        getattr(self, what).symmetric_difference_update({card})
        self.report()

    @rule(card=st.sampled_from(CARDS), name=st.sampled_from(["hca0", "hca1", "hca2", "new"]))
    def rename(self, card, name):
        self.names = {c: self.names[card] if n == name else n for c, n in self.names.items()}
        self.names[card] = name
        self.report()

    @rule()
    def cdi_is_switched(self):
        self.cdi = not self.cdi

    @rule(order=st.permutations(range(4)))
    def reload_driver(self, order):
        self.nodes = {card: f"/dev/node{n}" for card, n in zip(CARDS, order, strict=False)}
        self.report()

    @rule(order=st.permutations(range(4)), lose_state=st.booleans())
    def reboot(self, order, lose_state):
        """The kubelet replays every grant whose IDs are Healthy, and rejects the other pods."""
        self.nodes = {card: f"/dev/node{n}" for card, n in zip(CARDS, order, strict=False)}
        self.kubelets += 1
        self.boot_id, self.manager.knows_its_pods = f"boot {self.kubelets}", True
        self.uses = [u._replace(node=self.nodes[u.card]) if u.by_name else u for u in self.uses]
        self.restart_daemon(lose_state, None)
        for pod in list(self.manager.running):
            entries = [each for each in self.manager.held() if each.pod == pod]
            uses = [use for use in self.uses if use.pod == pod]
            if not all(self.listed(e.resource).get(i) for e in entries for i in e.ids):
                self.end(pod)
                continue
            present = {self.nodes[use.card] for use in uses if use.card not in self.missing}
            theirs = {node for card, node in self.nodes.items() if card not in self.missing}
            wrong = {use.node for use in uses} & theirs - present
            assert not wrong, f"granted twice: the kubelet replays {wrong} for {uses}"
        self.time_passes(3)

    @rule(lose_state=st.booleans(), config=st.none() | CONFIGS)
    def restart_daemon(self, lose_state, config):
        # Only our own record says which nodes a CDI name stood for before they changed.
        lose_state &= all(use.node == self.nodes[use.card] for use in self.uses if use.by_name)
        stored = msgspec.json.encode([] if lose_state else list(self.allocations.grants().values()))
        self.styles, self.served_by = config or (self.styles, self.served_by)
        self.start_daemon(msgspec.json.decode(stored, type=list[Allocation]))

    # What must hold.

    @invariant()
    def never_is_more_granted_than_the_hardware_has(self):
        """Even if new pods took all that is free, of every resource at once."""
        uses = list(self.uses)
        for resource in self.sent:
            if ids := self.grantable(resource):
                _, new = self.decide(f"next/{resource}", resource, ids)
                twice = [use for use in new if overbooked(uses, use, self.styles[resource][1])]
                twice += (use for use in new if shares_a_node(uses, use))
                assert not twice, f"granted twice: {twice} beside {uses}"
                uses += new

    @invariant()
    def a_held_id_is_listed_once(self):
        for each in [] if self.only_double_grants else self.manager.held():
            runs = self.sent.get(each.resource, ())
            times = Counter(f"{stem}{n}" for stem, numbers, *_ in runs for n in numbers)
            assert all(times[i] == 1 for i in each.ids), f"{each} is not listed once: {times}"

    @invariant()
    def no_device_was_passed_over(self):
        """A refresh judges only what a change concerns. Judging everything must find no more."""
        for resource in [] if self.only_double_grants else self.inventory.resources.values():
            for record in resource.devices.values():
                assert self.inventory._entry(resource.resource, record) == record.entry

    def teardown(self):
        """What is released is offered again, as on a node that never had a pod."""
        if self.only_double_grants or not hasattr(self, "manager"):
            return
        self.manager.running.clear()
        self.manager.knows_its_pods, self.quiet = True, False
        self.time_passes(6)
        self.report()
        after_pods, self.file = self.sent, None
        self.start_daemon([])
        assert after_pods == self.sent


def run(machine, examples):
    logging.disable()
    try:
        options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
        # Shrinking a failure takes minutes.
        options |= {"phases": [Phase.generate], "report_multiple_bugs": False}
        # Hypothesis also draws the constants of the modules that happen to be imported, so that
        # the examples would depend on which tests have run before.
        with patch.object(providers, "_get_local_constants", providers.Constants):
            run_state_machine_as_test(
                seed(SEED)(machine),
                settings=settings(max_examples=examples, stateful_step_count=30, **options),
            )
    finally:
        logging.disable(logging.NOTSET)


def test_nothing_is_granted_twice_or_lost():
    run(Node, 400)


def test_a_resource_that_becomes_a_bundle_does_not_share_an_exclusive_holders_node():
    def config(style, card):
        styles = {"a.io/a": style, "a.io/b": style, "a.io/memory": ("memory", 1)}
        return styles, dict.fromkeys(CARDS) | {card: "a.io/a"}

    node = Node()
    node.boot(config(("whole", 0), "k0"), 1)
    node.edit(config(("shared", 2), "k2"), "both")
    assert node.grantable("a.io/a")
    node.reload_driver([2, 1, 0, 3])
    assert not node.grantable("a.io/a")


def after_a_grace(self, _row, _pods, asked):
    return asked - self._kubelet.started >= GRACE


def with_bundles_apart(*arguments, real=withholding._in_the_way):
    _, share, _, device = arguments
    return "bundle" not in (share.sharing, device.sharing) and real(*arguments)


def without_a_delegates_cards(resource, picked, granted, real=allocation.shares_of):
    return real(resource, picked, {} if resource.delegate else granted)


def only_for_named_pods(self, *arguments, real=withholding.AllocationIndex.__init__):
    real(self, *arguments)
    for index in (self._by_device, self._by_hardware):
        for key, found in index.items():
            nameless = [(a, s) for a, s in found if not a.pod and s.has_ids and s.hardware]
            ours = [pair for pair in nameless if index is self._by_device or pair[0].pod_uid]
            index[key] = [pair for pair in found if pair not in ours]


TAKEN_OUT = {
    "a new kubelet's silence is no evidence": (Allocations, "_has_gone", after_a_grace),
    "the checkpoint rebuilds the record": (Allocations, "_take_checkpoint", lambda *_: None),
    "a shared HCA is held too": (withholding, "_in_the_way", with_bundles_apart),
    "a delegate's choice is recorded": (allocation, "shares_of", without_a_delegates_cards),
    "former IDs count": (
        withholding.AllocationIndex,
        "room",
        lambda _s, _r, device: (device.units, ""),
    ),
    "a holder needs no name": (withholding.AllocationIndex, "__init__", only_for_named_pods),
    "nodes are compared": (nodes.NodeOwners, "other_owners", lambda *_: ()),
    "a CDI name's nodes are noted": (Allocations, "_take_card_nodes", lambda *_: None),
    "a reboot voids a wrong grant": (Allocation, "in_boot", lambda self, _boot_id: self),
}


@pytest.mark.parametrize("fix", TAKEN_OUT)
def test_it_finds_a_double_grant_once_a_fix_is_taken_out(monkeypatch, fix):
    monkeypatch.setattr(*TAKEN_OUT[fix])
    machine = type("Sabotaged", (Node,), {"only_double_grants": True})
    with pytest.raises(AssertionError, match="granted twice"):
        run(machine, 3000)
