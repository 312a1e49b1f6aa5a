"""The life of a VF, from boot to its release, under our own tables and under [compat] alike."""

import json
import shutil
from dataclasses import dataclass

import pytest

from tests.kit.host import GUID, RELEASED_GUID, block, link, put
from tests.kit.kubelet import nodes

POOL = "a.io/vf"
PF = "0000:10:00.0"
VFS = [f"0000:10:00.{n + 2}" for n in range(4)]


@dataclass
class Pool:
    """The VFs of eth0, served in one of the two ways."""

    daemon: object
    kubelet: object
    compat: bool

    def start(self, more="", **health):
        config = f'[[rdma]]\nresource = "{POOL}"\nmaster = "eth0"\n'
        if self.compat:
            entry = {"resourceName": "vf", "selectors": {"isRdma": True, "pfNames": ["eth0"]}}
            put(self.daemon.config.with_name("sriov.json"), json.dumps({"resourceList": [entry]}))
            config = '[compat]\nsriov_config = "sriov.json"\nsriov_prefix = "a.io"\n'
        self.daemon.start(config + more, **health)

    def id(self, number):
        return VFS[number] if self.compat else f"vf{number}"

    def expect(self, healthy=(), unhealthy=()):
        return self.kubelet.expect(POOL, map(self.id, healthy), map(self.id, unhealthy))

    def wait_link(self, number, text):
        self.daemon.wait_status(
            "devices", f"vf{number}", lambda d: d["details"].get("link") == text
        )


@pytest.fixture(params=["rdma", "compat"])
def pool(request, daemon, kubelet):
    return Pool(daemon, kubelet, request.param == "compat")


def add_card(host, link_layer="Ethernet", vfs=2):
    host.add_hca("pf", PF, netdevs=["eth0"], link_layer=link_layer)
    return [host.add_idle_vf(f"vf{n}", VFS[n], PF, f"eth0v{n}", link_layer) for n in range(vfs)]


@pytest.mark.parametrize("link_layer", ["Ethernet", "InfiniBand"])
def test_idle_vfs_are_healthy_for_as_long_as_their_pfs_link_is(pool, daemon, host, link_layer):
    node, _ = add_card(host, link_layer)
    pool.start()
    assert len(pool.expect([0, 1]).lists) == 1
    assert node in nodes(pool.kubelet.allocate(POOL, pool.id(0)))
    assert "idle" in daemon.cli("status").stdout
    host.set_state("pf", "DOWN")
    pool.expect([], [0, 1])
    assert "its PF pf: port 1 DOWN" in pool.kubelet.refusal(POOL, pool.id(0))
    host.set_state("pf", "ACTIVE")
    pool.expect([0, 1])


def test_short_pods_are_no_flaps(pool, host):
    add_card(host)
    pool.start(deadline=600)
    plugin = pool.expect([0, 1])
    for _ in range(4):
        # The netdev is up a moment before its port is.
        put(host.netdev("eth0v0") / "flags", "0x1003")
        pool.wait_link(0, "changing")
        host.set_state("vf0", "ACTIVE")
        pool.wait_link(0, "400 Gb/s")
        host.set_netdev("vf0", "eth0v0", False)
        pool.wait_link(0, "idle")
    assert len(plugin.lists) == 1


def test_a_vf_that_is_up_and_has_no_link_fails_alone(pool, host):
    add_card(host)
    pool.start(deadline=2)
    pool.expect([0, 1])
    put(host.netdev("eth0v0") / "flags", "0x1003")
    pool.expect([1], [0])
    assert "port 1 DOWN" in pool.kubelet.refusal(POOL, pool.id(0))


def test_the_flaps_and_the_rate_of_the_pf_count_for_its_vfs(pool, daemon, host):
    add_card(host)
    pool.start("link.rate.expected = 400\nlink.flaps.hold = 600")
    pool.expect([0, 1])
    put(host.port("pf") / "rate", "100 Gb/sec (4X EDR)")
    daemon.wait_reason("vf1", "runs at 100 Gb/s")
    put(host.port("pf") / "counters/link_downed", 3)
    daemon.wait_reason("vf1", "flapping")
    daemon.wait_log("pf", "link_downed rose")
    assert daemon.log.count("link_downed rose") == 1


def test_an_infiniband_vf_is_rebound_for_each_pod(pool, daemon, host):
    """ib-sriov-cni sets a GUID and binds the driver anew, before the pod and after it."""
    add_card(host, "InfiniBand")
    pool.start(deadline=600)
    plugin = pool.expect([0, 1])
    for guid, state, shown in ((GUID, "ACTIVE", "400 Gb/s"), (RELEASED_GUID, "DOWN", "idle")):
        host.remove_hca("vf0")
        (host.function(VFS[0]) / "driver").unlink()
        pool.wait_link(0, "changing")
        assert "/dev/infiniband/uverbs1" in nodes(pool.kubelet.allocate(POOL, pool.id(0)))
        host.add_hca("vf0", VFS[0], pf=PF, states=[state], guid=guid, uverbs=1)
        pool.wait_link(0, shown)
    assert len(plugin.lists) == 1


def test_a_vf_that_is_destroyed_or_given_to_vfio_fails_at_once(pool, host):
    add_card(host, vfs=3)
    pool.start(deadline=600)
    pool.expect([0, 1, 2])
    for name in ("vf0", "vf1"):
        host.remove_hca(name)
    shutil.rmtree(host.function(VFS[0]))
    host.add_function(VFS[1], driver="vfio-pci")
    pool.expect([2], [0, 1])


def test_a_pf_is_not_offered_while_it_waits_for_its_vfs(pool, host):
    add_card(host, vfs=0)
    pool.start()
    pool.daemon.wait_status("skipped", "pf")
    pool.expect()
    host.add_idle_vf("vf0", VFS[0], PF, "eth0v0")
    pool.expect([0])


@pytest.mark.parametrize("pf_has_hca", [True, False])
def test_vfs_that_were_in_pods_before_the_first_start_count(pool, host, pf_has_hca):
    uverbs = add_card(host, vfs=4)
    for number in (1, 2) if pf_has_hca else range(4):
        host.remove_netdev(f"eth0v{number}")
        host.remove_hca(f"vf{number}", into_pod=True)
    if not pf_has_hca:
        host.remove_hca("pf")
    pool.start()
    assert len(pool.expect(range(4)).lists) == 1
    assert uverbs[1] in nodes(pool.kubelet.allocate(POOL, pool.id(1)))
    put(host.netdev("eth0") / "operstate", "down")
    if pf_has_hca:
        host.set_state("pf", "DOWN")
    pool.expect([], range(4))


def test_a_vf_whose_netdev_is_in_a_pod_may_be_down(pool, host):
    """In shared netns mode the HCA stays, and the CNI raises and lowers the netdev out of sight."""
    add_card(host)
    host.remove_netdev("eth0v0")
    pool.start()
    pool.expect([0, 1])


def test_a_vf_in_a_pod_is_not_guessed_into_the_wrong_resource(daemon, kubelet, host):
    add_card(host)
    host.remove_netdev("eth0v0")
    daemon.start(f'[[rdma]]\nresource = "{POOL}"\nselect.netdevs = "eth0v*"\n[[rdma]]')
    kubelet.expect("tencent.com/rdma", ["pf"])
    assert "in a pod" in daemon.wait_status("skipped", "vf0")["reason"]
    host.add_netdev("eth0v0", host.function(VFS[0]), up=False)
    kubelet.expect(POOL, ["vf0", "vf1"])


def test_a_working_vf_outlives_a_pf_netdev_that_is_only_switched_off(pool, host):
    add_card(host)
    host.set_netdev("vf0", "eth0v0", True)
    host.set_netdev("pf", "eth0", False)
    pool.start()
    pool.expect([0], [1])
    assert "ip link set eth0 up" in pool.kubelet.refusal(POOL, pool.id(1))


def test_vfs_of_a_bonds_second_pf_follow_the_bond(pool, host):
    """With VF LAG the second PF has no HCA, and its VFs send through either cable."""
    host.add_netdev("eth0", host.add_function(PF), operstate="down")
    host.add_bond("bond0", "eth0")
    host.add_idle_vf("vf0", VFS[0], PF, "eth0v0")
    pool.start()
    pool.expect([0])
    put(host.netdev("bond0") / "operstate", "down")
    pool.expect([], [0])


def test_an_idle_sf_follows_its_pf(daemon, kubelet, host):
    add_card(host, vfs=0)
    host.add_hca("sf", PF, sf=7, states=["DOWN"], netdevs=["s7"], up=False, link_layer="Ethernet")
    daemon.start(f'[[rdma]]\nresource = "{POOL}"\nselect.names = "sf"')
    kubelet.expect(POOL, ["sf"])
    host.set_state("pf", "DOWN")
    kubelet.expect(POOL, [], ["sf"])


def test_a_whole_pf_is_idle_only_in_a_pool_that_a_cni_takes_from(daemon, kubelet, host):
    add_card(host, vfs=0)
    host.add_hca("ours", "0000:20:00.0", netdevs=["eth1"], link_layer="Ethernet")
    host.set_netdev("pf", "eth0", False)
    host.set_netdev("ours", "eth1", False)
    entry = {"resourceName": "pf", "selectors": {"isRdma": True}}
    put(daemon.config.with_name("sriov.json"), json.dumps({"resourceList": [entry]}))
    daemon.start('[[rdma]]\nselect.names = "ours"\n[compat]\nsriov_config = "sriov.json"')
    kubelet.expect("tencent.com/rdma", [], ["ours"])
    kubelet.expect("intel.com/pf", [PF])
    for up in (True, False) * 4:
        host.set_netdev("pf", "eth0", up)
        shown = "400 Gb/s" if up else "idle"
        daemon.wait_status("devices", "pf", lambda d: d["details"].get("link") == shown)  # noqa: B023
    kubelet.expect("intel.com/pf", [PF])

    entry = {"resourceName": "all", "rdmaHcaMax": 1, "devices": ["eth0"]}
    put(daemon.config.with_name("shared.json"), json.dumps({"configList": [entry]}))
    daemon.reload('[compat]\nsriov_config = "sriov.json"\nrdma_shared_config = "shared.json"')
    assert "its netdev is down" in kubelet.refusal("rdma/all", 0)
    kubelet.expect("intel.com/pf", [PF, "0000:20:00.0"])


def test_a_switchdev_pf_is_its_uplink(pool, daemon, host):
    host.add_hca("pf", PF, states=["DOWN"] * 299 + ["ACTIVE"], link_layer="Ethernet")
    host.add_netdev("eth0", host.function(PF), phys_port_name="p0")
    host.add_netdev("a_rep", host.function(PF), phys_port_name="pf0vf0")
    link(host.netdev("a_rep").resolve() / "master", host.sys / "devices/virtual/net/ovs-system")
    host.add_idle_vf("vf0", VFS[0], PF, "eth0v0")
    block(host.port("pf", 2) / "state")
    pool.start('\n[[rdma]]\nselect.names = "pf"\nlibrary_env = true')
    pool.kubelet.expect("tencent.com/rdma", [], ["pf"])
    assert pool.kubelet.refusal("tencent.com/rdma", "pf").count("DOWN") == 1
    pool.expect([], [0])
    host.set_state("pf", "ACTIVE")
    pool.expect([0])
    envs = pool.kubelet.allocate("tencent.com/rdma", "pf").envs
    assert (envs["UCX_NET_DEVICES"], envs["RDMA_NETDEVS_TENCENT_COM_RDMA"]) == ("pf:1", "eth0")


def test_a_vf_keeps_its_own_link_rules_while_its_pf_is_served_under_others(pool, host):
    add_card(host)
    strict = 'link.counters.symbol_error = { rise = 1, action = "fail" }\n'
    pool.start(strict + '[[rdma]]\nselect.names = "pf"')
    pool.expect([0, 1])
    put(host.port("pf") / "counters/symbol_error", 50)
    pool.expect([], [0, 1])
    pool.kubelet.expect("tencent.com/rdma", ["pf"])


def test_idle_vfs_do_not_outlive_their_pfs_driver(pool, host):
    add_card(host)
    pool.start()
    pool.expect([0, 1])
    host.remove_hca("pf")
    host.remove_netdev("eth0")
    (host.function(PF) / "net").rmdir()
    pool.daemon.wait_reason("vf0", "neither an HCA nor a netdev")
    pool.expect([], [0, 1])
    host.add_hca("pf", PF, netdevs=["eth0"], link_layer="Ethernet")
    pool.expect([0, 1])


@pytest.mark.parametrize("passing", ["temp_12", "vfdev12"])
def test_the_name_that_a_cni_gives_a_netdev_for_its_move_selects_nothing(
    daemon, kubelet, host, passing
):
    add_card(host)
    daemon.start(f'[[rdma]]\nresource = "{POOL}"\nselect.netdevs = "eth0v*"\n[[rdma]]')
    plugin = kubelet.expect(POOL, ["vf0", "vf1"])
    host.add_netdev(passing, host.function(VFS[0]), up=False)
    host.remove_netdev("eth0v0")
    seen = daemon.wait_status("devices", "vf0", lambda d: "in a pod" in d["details"]["idle"])
    assert seen["details"]["netdev"] == "eth0v0"
    host.add_idle_vf("vf2", VFS[2], PF, "eth0v2")  # Which has every VF surveyed again.
    kubelet.expect(POOL, ["vf0", "vf1", "vf2"])
    assert len(plugin.lists) == 2
