"""The inventory by itself: reports go in, and snapshots come out, on a made-up clock."""

from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto.devices import Device, Offer, Resource, ResourceId, Skipped
from devwarden.proto.settings import Health
from devwarden.proto.status import Drain
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory import inventory as module
from devwarden.supervisor.inventory.inventory import GONE, Inventory
from devwarden.supervisor.inventory.sources import UnitDevices

A, B = "a.io/a", "a.io/b"


def device(key, fault=""):
    return Device(key, key, key, fault=fault, hardware=(key,))


def offer(name, *devices):
    devices = (device(each) if isinstance(each, str) else each for each in devices)
    return Offer(Resource(name, "test"), tuple(devices))


class Node:
    def __init__(self, **health):
        self.inventory = Inventory(Allocations((), (), "boot", 0), Health(**health))
        self.now, self.unsettled, self.undelivered = 0.0, set(), set()

    def report(self, unit, *offers, root="root", **more):
        self.inventory.set_unit(unit, UnitDevices(root, offers, **more), self.now)
        return self.wait(0)

    def wait(self, seconds):
        """Return each published device's reason, by resource and ID."""
        self.now += seconds
        self.due = self.inventory.refresh(
            self.now, self.unsettled, lambda resource: resource.name not in self.undelivered
        )
        return {
            resource.name: {entry.device.id: entry.reason for entry in snapshot.entries}
            for resource, snapshot in self.inventory.snapshots().items()
        }


def test_nothing_is_published_until_every_worker_of_its_kind_has_reported():
    node = Node()
    node.unsettled = {"root"}
    assert node.report("one", offer(A, "x")) == {}
    node.unsettled = set()
    assert node.report("two", offer(A, "y")) == {A: {"x": "", "y": ""}}


def test_a_fault_counts_at_once_and_a_recovery_when_it_is_due():
    node = Node(recover_after=5)
    node.report("one", offer(A, "x"))
    assert node.report("one", offer(A, "x"), fault="hung") == {A: {"x": "hung"}}
    assert node.report("one", offer(A, "x")) == {A: {"x": "recovering from: hung"}}
    assert node.due == 5 and node.wait(4.9)[A]["x"]
    assert node.wait(0.1) == {A: {"x": ""}}


def test_a_missing_device_has_failed_unless_a_worker_accounts_for_it():
    node = Node(forget_after=300)
    node.report("one", offer(A, "x", "y"))
    assert node.report("one", offer(A), skipped=(Skipped("y", "y", "excluded"),)) == {
        A: {"x": GONE}
    }
    assert node.wait(1) == {A: {"x": GONE}} and node.due == 300
    assert node.wait(299) == {A: {}}


def test_a_new_recover_after_applies_to_a_device_that_is_recovering():
    node = Node(recover_after=3600)
    node.report("one", offer(A, "x"))
    node.report("one", offer(A, "x"), fault="hung")
    node.report("one", offer(A, "x"))
    node.inventory.set_health(Health(recover_after=20))
    assert node.wait(10)[A]["x"] and node.due == 20
    node.inventory.set_health(Health(recover_after=30))
    assert node.wait(15)[A]["x"] and node.due == 30
    assert node.wait(5) == {A: {"x": ""}}


def test_hardware_moves_only_once_the_kubelet_has_lost_it_under_the_old_name():
    node = Node()
    node.report("one", offer(A, "x"))
    node.undelivered = {A}
    assert node.report("two", offer(B, "x"))[B] == {"x": f"x is still offered by {A}"}
    node.report("one", offer(A))
    assert node.wait(60)[B]["x"]
    node.undelivered = set()
    assert node.wait(0.2) == {A: {}, B: {"x": ""}}


def test_two_kinds_cannot_share_a_name_and_the_second_gets_it_once_it_is_free():
    node = Node()
    node.report("rdma", offer(A, "x"), root="rdma")
    assert node.report("gpu", offer(A, "y"), root="gpu") == {A: {"x": ""}}
    assert "rename one" in next(node.inventory.problems())
    node.inventory.remove_unit("rdma", 0)
    assert node.wait(0) == {A: {"y": ""}} and not list(node.inventory.problems())


def test_two_devices_with_one_key_are_a_problem():
    node = Node()
    node.report("one", offer(A, Device("tty0", "card", "tty0")))
    node.report("two", offer(A, Device("tty0", "card", "tty0")))
    assert not list(node.inventory.problems())  # One card passes from a unit to another.
    node.report("two", offer(A, Device("tty1", "card", "tty1")))
    assert list(node.inventory.problems()) == [
        f"{A}: tty0 and tty1 share the key card, so only one is listed"
    ]
    node.inventory.remove_unit("one", 0)
    assert node.wait(0) == {A: {"tty1": ""}} and not list(node.inventory.problems())


def test_a_change_costs_only_its_own_device(monkeypatch):
    node, keys, judged, judge = Node(), [f"vf{n}" for n in range(1000)], [], module.judge
    node.report("card", offer(A, *keys))
    node.report("pool", offer(B, "cpu"))
    untouched = node.inventory.snapshots()[ResourceId(B)]
    monkeypatch.setattr(module, "judge", lambda *what: (judged.append(what[1]), judge(*what))[1])
    node.report("card", offer(A, device("vf0", "down"), *keys[1:]))
    node.inventory.set_drains({"vf7": Drain("vf7", "vf7", "", 0)})
    assert node.wait(1)[A]["vf7"] == "drained"
    assert judged == ["down", ""] and node.inventory.snapshots()[ResourceId(B)] is untouched


KEYS = st.sampled_from("wxyz")
OFFERS = st.dictionaries(KEYS, st.tuples(st.sampled_from([A, B]), st.sampled_from(["", "down"])))


@given(st.lists(st.tuples(st.integers(0, 1), OFFERS, st.sets(KEYS)), max_size=8))
def test_any_history_ends_where_a_fresh_start_on_its_last_reports_does(steps):
    def run(steps):
        node = Node(recover_after=1, forget_after=1)
        for unit, devices, drained in steps:
            by_name = {}
            for key, (name, fault) in devices.items():
                by_name.setdefault(name, []).append(device(f"{key}{unit}", fault))
            node.inventory.set_drains({f"{k}0": Drain(f"{k}0", k, "", 0) for k in drained})
            node.report(str(unit), *(offer(name, *each) for name, each in by_name.items()))
        node.wait(2)
        return node.wait(2)

    last = {step[0]: step for step in steps}
    assert run(steps) == run([step for step in steps if last[step[0]] is step])
