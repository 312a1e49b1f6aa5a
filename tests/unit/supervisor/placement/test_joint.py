"""Joint placement on machines of any shape, with no processes."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from devwarden.proto.devices import ROLES, Attributes, Device, Location, Place, Resource
from devwarden.supervisor.allocations.allocation import Allocation, shares_of
from devwarden.supervisor.allocations.events import CheckpointRead
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.placement.layouts import Layouts
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.placement.placer import Placer


def snapshot(role, locations, units=0, sick=(), name=""):
    def entry(n, location):
        key = f"{name or role}{n}x"
        more = {"location": location, "attributes": Attributes(key), "hardware": (key,)}
        return Entry(Device(key, key, key, units, **more), "down" if n in sick else "")

    resource = Resource(name or role, role, "compact" if role == "cpu" else "spread", role=role)
    return Snapshot(resource, tuple(entry(*each) for each in enumerate(locations)))


def under(numa, *switches, root="pci0"):
    bridges = [part for switch in switches for part in (switch, f"{switch}-down")]
    return Location(numa, (f"{root}{numa}", "port", *bridges, "function"))


class Node:
    """The placer, and as much of a kubelet as it takes."""

    def __init__(self, *snapshots):
        self.snapshots = {each.resource.name: each for each in snapshots}
        self.record, self.entries = Allocations((), (), "boot", 0), []
        self.placer = Placer(
            self.record, lambda: {s.resource.id: s for s in self.snapshots.values()}, {}.get
        )
        self.layouts = Layouts(self.placer, self.record)

    def free(self, role):
        devices = (e.device for e in self.snapshots[role].entries if not e.reason)
        ids = [f"{d.id}{n}" for d in devices for n in range(d.units) or [""]]
        return [i for i in ids if not any(i in each.ids for each in self.entries)]

    def admit(self, pod, wanted, must=None, stamps=None):
        given = {}
        for role, size in wanted.items():
            found, stamp = self.snapshots[role], next(stamps) if stamps else pod
            required = (must or {}).get(role, [])
            given[role] = ids = self.placer.advise(found, self.free(role), required, size, stamp, 0)
            devices = {d.key: d for d in (found.find(each).device for each in ids)}
            shares = shares_of(found.resource, devices, devices)
            made = Allocation(role, tuple(sorted(ids)), shares, pod_uid=pod, container="c")
            self.placer.granted(found, made, stamp, 0)
            self.entries.append(made)
            self.record.apply(CheckpointRead(self.entries))
        return given

    def layout(self, pod):
        return next(each for each in self.layouts.current() if each.pod_uid == pod)


def test_switches_are_found_behind_vmd_and_a_node_is_taken_from_the_neighbours():
    paths = [
        ("pci0000:00", "0000:00:0e.0", "pci10000:00", "port", "up", "down", "gpu"),
        ("pci0000:80", "port", "up", "down", "inner", "down", "gpu"),
        ("pci0000:80", "port", "gpu"),
        (),
    ]
    gpus = snapshot("gpu", map(Location, [0, 1, None, None], paths))
    assert [place for _, place in sorted(Machine([gpus], {}).places.items())] == [
        Place(0, "pci0000:00", ("up",)),
        Place(1, "pci0000:80", ("up", "inner")),
        Place(1, "pci0000:80"),
        Place(),
    ]
    one_node = Machine([snapshot("gpu", [Location()]), snapshot("cpu", [Location(0)])], {})
    assert one_node.places["gpu0x"] == Place(0)


def test_the_innermost_switch_counts_and_a_stray_hca_does_not_mislead():
    inner = [under(0, "outer", name) for name in "abc"]
    for order in ("gpu", "hca"), ("hca", "gpu"):
        node = Node(snapshot("gpu", inner), snapshot("hca", [under(0), *inner[::-1]], sick=[3]))
        given = node.admit("a", dict.fromkeys(order, 2))
        assert (given["gpu"], sorted(given["hca"])) == (["gpu1x", "gpu2x"], ["hca1x", "hca2x"])


def test_four_hcas_to_a_gpu():
    places = [under(n // 2, f"s{n}") for n in range(4)]
    for order in ("gpu", "hca"), ("hca", "gpu"):
        node = Node(snapshot("gpu", places), snapshot("hca", places * 4))
        for pod, gpus in ("a", 1), ("b", 2), ("c", 1):
            node.admit(pod, {role: gpus if role == "gpu" else 4 * gpus for role in order})
            assert node.layout(pod).aligned


def test_hcas_and_cpus_meet_on_a_machine_with_no_gpu():
    cpus = snapshot("cpu", [Location(n // 4, core=n) for n in range(8)], sick=[0, 1, 2])
    for order in ("cpu", "hca"), ("hca", "cpu"):
        node = Node(snapshot("hca", [under(0), under(0), under(1)]), cpus)
        assert node.admit("a", {r: 1 + (r == "cpu") for r in order})["hca"] == ["hca2x"]
        assert (node.layout("a").spread, node.layout("a").aligned) == ("numa", True)


def test_an_init_containers_device_leads():
    places = [under(n // 2, f"s{n}") for n in range(4)]
    node = Node(snapshot("gpu", places), snapshot("hca", places))
    given = node.admit("a", {"gpu": 2, "hca": 2}, must={"gpu": ["gpu3x"]})
    assert (given["gpu"], sorted(given["hca"])) == (["gpu3x", "gpu2x"], ["hca2x", "hca3x"])


def test_a_wrong_guess_and_a_split_group_are_told_apart():
    places = [under(n // 2, f"s{n}") for n in range(4)]
    cpus = snapshot("cpu", [Location(n // 4, core=n) for n in range(8)])
    node = Node(snapshot("gpu", places), snapshot("hca", places), cpus)
    node.admit("a", {"cpu": 2}, must={"cpu": ["cpu0x", "cpu1x"]})
    node.admit("b", {"gpu": 1}, must={"gpu": ["gpu0x"]})
    node.admit("c", {"gpu": 1, "cpu": 3})
    assert node.layout("c").miss == "order"

    node = Node(snapshot("gpu", places), snapshot("hca", places))
    node.admit("a", {"gpu": 1, "hca": 1}, stamps=iter("12"))
    assert node.layout("a").miss == "interrupted"


def test_pods_that_want_only_an_hca_slot_spread_out():
    places = [under(n // 2, f"s{n}") for n in range(4)]
    node = Node(snapshot("gpu", places), snapshot("hca", places, units=20))
    given = [node.admit(f"p{n}", {"hca": 1})["hca"][0][:4] for n in range(16)]
    assert set(Counter(given).values()) == {4}


def test_an_hca_slot_follows_the_cpus():
    cpus = snapshot("cpu", [Location(n // 8, core=n) for n in range(16)])
    node = Node(snapshot("hca", [under(0), under(0), under(1)], units=20), cpus)
    given = [node.admit(f"p{n}", {"cpu": 2, "hca": 1})["hca"][0][:4] for n in range(8)]
    assert Counter(given) == {"hca0": 2, "hca1": 2, "hca2": 4}
    assert all(layout.aligned for layout in node.layouts.current())


def test_an_hca_of_another_rail_is_not_called_aligned():
    places = [under(0, f"s{n}") for n in range(2)]
    rails = [snapshot("hca", [place], name=f"rail{n}") for n, place in enumerate(places)]
    node = Node(snapshot("gpu", places), *rails)
    node.admit("a", {"gpu": 1, "rail1": 1}, must={"gpu": ["gpu0x"]})
    assert not node.layout("a").aligned


def test_many_cpus_go_to_the_nodes_that_have_gpus():
    places = [under(n | 1, f"s{n // 2}") for n in range(8)]
    cpus = snapshot("cpu", [Location(n // 6, core=n) for n in range(48)])
    node = Node(snapshot("gpu", places), snapshot("hca", places), cpus)
    node.admit("a", {"cpu": 20, "gpu": 8, "hca": 8})
    assert node.layout("a").aligned


def test_whole_cores_come_before_room_for_other_devices():
    cpus = snapshot("cpu", [Location(n // 8, core=n // 2) for n in range(16)], sick=[0, 2, 4, 6])
    given = Node(snapshot("hca", [under(0)]), cpus).admit("a", {"cpu": 4})
    assert given["cpu"] == ["cpu8x", "cpu9x", "cpu10x", "cpu11x"]


places = st.builds(
    lambda numa, switches: under(numa, *switches),
    st.sampled_from([None, 0, 1, 72]),
    st.lists(st.sampled_from("abc"), max_size=3),
)


@settings(max_examples=400)
@given(st.data())
def test_on_any_machine_the_advice_is_as_many_free_ids_as_were_asked_for(data):
    snapshots = []
    for role in data.draw(st.lists(st.sampled_from(ROLES), min_size=1, unique=True)):
        found = data.draw(st.lists(places, min_size=1, max_size=8))
        for n, each in enumerate(found):
            peers = tuple(f"gpu{p}x" for p in data.draw(st.lists(st.integers(0, 9), max_size=2)))
            found[n] = Location(each.numa, each.pcie_path, core=n // 2, peers=peers)
        units = 0 if role == "cpu" else data.draw(st.sampled_from([0, 0, 3]))
        snapshots.append(snapshot(role, found, units, data.draw(st.sets(st.integers(0, 12)))))
    node = Node(*snapshots)
    for pod in "abcd":
        free = {role: node.free(role) for role in node.snapshots if node.free(role)}
        order = data.draw(st.permutations(list(free)))[: data.draw(st.integers(1, 3))]
        wanted = {role: data.draw(st.integers(1, len(free[role]))) for role in order}
        must = {role: free[role][-1:] * data.draw(st.integers(0, 1)) for role in order}
        for role, ids in node.admit(pod, wanted, must).items():
            assert len(set(ids)) == len(ids) == wanted[role]
            assert {*must[role]} <= {*ids} <= {*free[role]}
    assert all(layout.miss != "unknown" for layout in node.layouts.current())
