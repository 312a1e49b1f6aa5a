import random
from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto.devices import Device, Location, Resource
from devwarden.proto.settings import Cpu
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.placement.policies import prefer
from devwarden.workers.cpu.pool import exclusive
from devwarden.workers.cpu.poolfile import Pool
from devwarden.workers.cpu.topology import Topology
from devwarden.workers.host.sysfs import Tree
from tests.kit.captures import unpack


def cards(placement, numas, slots=4):
    devices = (
        Device(f"d{n}", f"d{n}", f"d{n}::", slots, location=Location(numa))
        for n, numa in enumerate(numas)
    )
    return Snapshot(Resource("a.io/b", "test", placement), tuple(map(Entry, devices)))


def free(*counts):
    return [f"d{n}::{slot}" for n, count in enumerate(counts) for slot in range(count)]


def owners(ids):
    return sorted(int(device_id[1 : device_id.index(":")]) for device_id in ids)


free_counts = st.lists(st.integers(0, 4), min_size=6, max_size=6).filter(sum)
nodes = st.lists(st.sampled_from([None, 0, 1, 72]), min_size=6, max_size=6)


@given(st.sampled_from(["none", "spread", "pack", "single"]), nodes, free_counts, st.data())
def test_every_policy_gives_the_size_from_what_is_free_with_must_include(
    policy, numas, counts, data
):
    available = [*free(*counts), "not-listed"]
    must = data.draw(st.lists(st.sampled_from(available), unique=True, max_size=3))
    size = data.draw(st.integers(len(must), len(available)))
    chosen = prefer(cards(policy, numas), available, must, size)
    assert len(chosen) == len(set(chosen)) == size and set(must) <= set(chosen) <= set(available)


@given(nodes, free_counts, st.data())
def test_spread_is_distinct_then_least_used_then_on_fewest_nodes(numas, counts, data):
    usable = [n for n, count in enumerate(counts) if count]
    size = data.draw(st.integers(1, len(usable)))

    def cost(devices):
        return (
            -len(set(devices)),
            -sum(counts[n] for n in devices),
            len({numas[n] for n in devices}),
        )

    chosen = owners(prefer(cards("spread", numas), free(*counts), [], size))
    assert cost(chosen) == min(map(cost, combinations(usable, size)))


def test_second_slots_come_last_and_must_include_draws_its_neighbours():
    assert owners(prefer(cards("spread", [0, 1]), free(4, 1), [], 3)) == [0, 0, 1]
    view = cards("spread", [0, 0, 1, 1])
    assert owners(prefer(view, free(4, 4, 4, 4), ["d3::1"], 2)) == [2, 3]


def test_pack_takes_the_most_used_and_single_the_best_fit():
    assert owners(prefer(cards("pack", [0] * 3), free(4, 1, 3), [], 2)) == [1, 2]
    assert owners(prefer(cards("single", [0] * 3), free(4, 1, 3), [], 2)) == [2, 2]


# CPUs, cores, last-level caches and NUMA nodes.
MACHINES = {
    "20em64t": (20, 14, 1, [0]),
    "32em64t": (16, 16, 2, [0, 1]),
    "48amd64": (48, 48, 8, [0, 1, 2, 33, 34, 45, 72, 73]),
    "128arm": (128, 128, 4, [0, 1, 2, 3]),
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request, tmp_path_factory):
    topology = Topology(Tree(unpack(f"cpu/{request.param}*", tmp_path_factory.mktemp("cpu"))))
    topology.refresh()
    (offer,) = exclusive(
        Cpu(), Pool("exclusive", 1, tuple(sorted(topology.online))), topology
    ).offers
    return MACHINES[request.param], Snapshot(offer.resource, tuple(map(Entry, offer.devices)))


def test_the_captured_topologies(machine):
    expected, view = machine
    cpus = [entry.device.location for entry in view.entries]
    cores, caches, numas = ({getattr(d, key) for d in cpus} for key in ("core", "cache", "numa"))
    assert (len(cpus), len(cores), len(caches), sorted(numas)) == expected


def test_compact_uses_the_fewest_cores_and_nodes_on_the_captured_machines(machine):
    _, view = machine
    ids, dice = [entry.device.id for entry in view.entries], random.Random(1)

    def groups(cpus, key):
        return Counter(getattr(view.find(cpu).device.location, key) for cpu in cpus)

    def fewest(cpus, key, size):
        sizes = sorted(groups(cpus, key).values(), reverse=True)
        return next(n for n in range(len(sizes) + 1) if sum(sizes[:n]) >= size)

    for _ in range(300):
        available = dice.sample(ids, dice.randint(1, len(ids)))
        size = dice.randint(1, len(available))
        chosen = prefer(view, available, [], size)
        assert len(set(chosen) & set(available)) == size
        for key in ("core", "cache", "numa"):
            assert len(groups(chosen, key)) == fewest(available, key, size), (key, available, size)
        must = dice.choice(ids)
        pair = prefer(view, ids, [must], 2)
        assert must in pair and len(groups(pair, "cache")) == 1
        assert (
            len(groups(pair, "core")) == 1
            or groups(ids, "core")[view.find(must).device.location.core] == 1
        )


def test_compact_keeps_whole_cores_and_caches_for_later():
    devices = (
        Device(f"c{n}", f"c{n}", str(n), location=Location(n // 8, cache=n // 4, core=n // 2))
        for n in range(16)
    )
    view = Snapshot(Resource("a.io/b", "cpu", "compact"), tuple(map(Entry, devices)))

    def pick(size, *taken, must=()):
        available = [str(n) for n in range(16) if n not in taken]
        return sorted(map(int, prefer(view, available, must, size)))

    assert pick(1, 12) == [13]
    assert pick(2, 4, 5) == [6, 7]
    assert pick(4, 0, 4, 8) == [12, 13, 14, 15]
    assert pick(6, 0, 2, 4) == [8, 9, 10, 11, 12, 13]
    assert pick(4, must=["9"]) == [8, 9, 10, 11]
