"""Discovery, selection, grants and health of HCAs."""

import pytest

from tests.kit.captures import unpack
from tests.kit.host import HostTree, link, put
from tests.kit.kubelet import nodes

RDMA = "tencent.com/rdma"
CM = "/dev/infiniband/rdma_cm"


def test_every_layout_is_served(daemon, kubelet, host):
    uverbs = {
        "mlx5_0": host.add_hca("mlx5_0", "0000:10:00.0", netdevs=["ib0"], numa=1, uverbs=7),
        "vf": host.add_hca("vf", "0000:11:00.2", pf="0000:10:00.0", numa=1, uverbs=3),
        "sf": host.add_hca("sf", "0000:10:00.0", sf=88, netdevs=["sf88"]),
        "mlx4_0": host.add_hca("mlx4_0", "0000:20:00.0", states=["ACTIVE", "DOWN"]),
        "roce": host.add_hca("roce", "0000:30:00.0", link_layer="Ethernet", mad=["umad"]),
        "efa": host.add_hca("efa", "0000:40:00.0", link_layer="Unknown", mad=[], numa=-1),
        "rxe0": host.add_hca("rxe0", parent="eth0", link_layer="Ethernet"),
    }
    daemon.start()
    kubelet.expect(RDMA, uverbs)
    assert kubelet.numa(RDMA) == {
        **{"mlx5_0": [1], "vf": [1], "sf": [1], "mlx4_0": [0], "roce": [0], "efa": [], "rxe0": []}
    }
    for name, node in uverbs.items():
        assert nodes(kubelet.allocate(RDMA, name)) == [CM, node]
    grant = kubelet.allocate(RDMA, "vf", "mlx5_0")
    assert nodes(grant) == [CM, uverbs["vf"], uverbs["mlx5_0"]]
    assert {(n.container_path == n.host_path, n.permissions) for n in grant.devices} == {
        (True, "rw")
    }
    assert grant.envs == {"RDMA_HCAS_TENCENT_COM_RDMA": "mlx5_0,vf"}
    devices = {device["name"]: device for device in daemon.status()["devices"]}
    assert devices["vf"]["worker"] == devices["sf"]["worker"] == devices["mlx5_0"]["worker"]
    assert devices["mlx5_0"]["details"] == {"probe": "sysfs", "link": "400 Gb/s"}


def test_allocate_names_what_it_refuses(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0", states=["INIT"])
    node = host.add_hca("mlx5_1", "0000:11:00.0")
    (host.nodes / "rdma_cm").unlink()
    daemon.start()
    assert "unknown device 'mlx5_9'" in kubelet.refusal(RDMA, "mlx5_1", "mlx5_9")
    assert "mlx5_0 is Unhealthy: port 1 INIT: no subnet manager?" in kubelet.refusal(RDMA, "mlx5_0")
    assert nodes(kubelet.allocate(RDMA, "mlx5_1")) == [node]


def test_ports_all_demands_every_port(daemon, kubelet, host):
    host.add_hca("mlx4_0", "0000:20:00.0", states=["ACTIVE", "DOWN"])
    daemon.start('[[rdma]]\nports = "all"')
    kubelet.expect(RDMA, [], ["mlx4_0"])
    assert "port 2 DOWN" in kubelet.refusal(RDMA, "mlx4_0")
    host.set_state("mlx4_0", "ACTIVE", port=2)
    kubelet.expect(RDMA, ["mlx4_0"])


def test_a_failed_device_must_stay_good_but_a_new_one_need_not(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0", states=["INIT"])
    daemon.start(recover_after=600)
    kubelet.expect(RDMA, [], ["mlx5_0"])
    host.set_state("mlx5_0", "ACTIVE")
    kubelet.expect(RDMA, ["mlx5_0"])
    host.set_state("mlx5_0", "DOWN")
    kubelet.expect(RDMA, [], ["mlx5_0"])
    host.set_state("mlx5_0", "ACTIVE")
    daemon.wait_status("devices", "mlx5_0", lambda d: d["reason"].startswith("recovering from"))
    kubelet.expect(RDMA, [], ["mlx5_0"])


@pytest.mark.parametrize(
    "flags",
    [["-master", "eth1", "-resource-name", "a.io/vf"], ["--master=eth1", "-resource-name=a.io/vf"]],
)
def test_the_old_plugins_flags(daemon, kubelet, host, flags):
    for number in (0, 1):
        pf = f"0000:1{number}:00.0"
        host.add_hca(f"pf{number}", pf, netdevs=[f"eth{number}"])
        host.add_hca(f"vf{number}", f"0000:1{number}:00.2", pf=pf)
    host.add_netdev("eth1v1", host.add_function("0000:11:00.3", pf="0000:11:00.0"))
    host.add_hca("rxe0", parent="eth1v1")
    daemon.start("", *flags)
    kubelet.expect("a.io/vf", ["vf1", "rxe0"])
    assert list(kubelet.plugins) == ["a.io/vf"]


def test_selectors_and_the_first_table_wins(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0", netdevs=["ib0"])
    host.add_hca("mlx5_1", "0000:11:00.0", netdevs=["ib1"], device="101b")
    host.add_hca("mlx5_2", "0000:12:00.0", link_layer="Ethernet")
    host.add_hca("irdma0", "0000:13:00.0", link_layer="Ethernet", vendor="8086", driver="ice")
    host.add_hca("mlx5_3", "0000:14:00.0", netdevs=["ib3"])
    daemon.start("""
        [[rdma]]
        resource = "a.io/ib"
        select = { vendors = [0x15B3], link_layers = ["infiniband"], netdevs = ["ib[01]", "ib3"] }
        exclude = { device_ids = ["0x101B", "1021"], pci_addresses = ["11:00.*"] }
        [[rdma]]
        resource = "a.io/rest"
        select = { drivers = ["mlx5_*"] }
        [[rdma]]
        resource = "a.io/none"
        select = { names = ["hfi*"] }
    """)
    kubelet.expect("a.io/ib", ["mlx5_0", "mlx5_3"])
    kubelet.expect("a.io/rest", ["mlx5_1", "mlx5_2"])
    kubelet.expect("a.io/none")
    assert "a.io/rest: not selected by drivers" in daemon.wait_status("skipped", "irdma0")["reason"]


def test_slots_belong_to_their_hca(daemon, kubelet, host):
    """The config is written for eight, and two are present."""
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0", states=["DOWN", "ACTIVE"])
    daemon.start("""
        [[rdma]]
        slots = 2
        select.names = ["mlx5_[0-7]"]
        umad = true
        library_env = true
    """)
    first, second = ["mlx5_0::0", "mlx5_0::1"], ["mlx5_1::0", "mlx5_1::1"]
    kubelet.expect(RDMA, first + second)
    assert sorted(kubelet.prefer(RDMA, 2)) == ["mlx5_0::0", "mlx5_1::0"]
    grant = kubelet.allocate(RDMA, *second, *first)
    names = ["rdma_cm", "umad0", "umad1", "uverbs0", "uverbs1"]
    assert nodes(grant) == [f"/dev/infiniband/{name}" for name in names]
    assert grant.envs["NCCL_IB_HCA"] == "=mlx5_0,mlx5_1"
    assert grant.envs["UCX_NET_DEVICES"] == "mlx5_0:1,mlx5_1:2"
    for wrong in ("mlx5_0", "mlx5_0::", "mlx5_0::2", "mlx5_0::01"):
        assert "unknown" in kubelet.refusal(RDMA, wrong)
    host.set_state("mlx5_0", "DOWN")
    kubelet.expect(RDMA, second, first)


def test_too_many_slots_refuse_that_resource_alone(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")
    config = '[[rdma]]\nresource = "a.io/big"\nslots = {}\nselect.names = "mlx5_0"\n[[rdma]]'
    daemon.start(config.format(1_000_000))
    kubelet.expect(RDMA, ["mlx5_1"])
    fits = int(daemon.wait_log("a.io/big", "4 MiB").partition("set slots to ")[2].split()[0])
    assert "a.io/big" not in kubelet.plugins
    host.set_state("mlx5_0", "DOWN")
    daemon.reload(config.format(fits))
    big = kubelet.plugin("a.io/big")
    assert len(big.health()) == fits
    daemon.reload(config.format(fits + 1))
    daemon.wait_log("a.io/big", "the earlier IDs are still served")
    host.set_state("mlx5_0", "ACTIVE")
    kubelet.wait(lambda: big.lists[-1][1].devices[0].health == "Healthy", "recovery")
    assert len(big.health()) == fits


def test_256_vfs_on_two_adapters_use_two_workers_and_follow_their_ports(daemon, kubelet, host):
    names = {0: [], 1: []}
    for card, vfs in names.items():
        pf = f"0000:{card + 1}0:00.0"
        host.add_hca(f"pf{card}", pf)
        for n in range(128):
            vfs.append(f"vf{card}_{n}")
            host.add_hca(vfs[-1], f"0000:{card + 1}1:{n // 8:02x}.{n % 8}", pf=pf, mad=[])
    daemon.start('[[rdma]]\nexclude.names = "pf*"', interval=0.2)
    kubelet.expect(RDMA, names[0] + names[1])
    workers = [worker["name"] for worker in daemon.status()["workers"]]
    assert workers == ["kernel-log", "rdma", "rdma/0000:10:00", "rdma/0000:20:00"]
    assert len(daemon.cli("status").stdout.splitlines()) < 20
    for state, good, bad in (("DOWN", names[1], names[0]), ("ACTIVE", names[0] + names[1], [])):
        for name in ("pf0", *names[0]):
            host.set_state(name, state)
        kubelet.expect(RDMA, good, bad)


def test_the_captured_h100_node(daemon, kubelet, folder):
    host = HostTree(unpack("rdma/h100-node.*", folder / "h100"))
    names = sorted(path.name for path in (host.sys / "class/infiniband").iterdir())
    for number, name in enumerate(names):
        device = host.add_function(f"0000:{number + 16:02x}:00.0", numa=number // 5)
        link(host.hca(name) / "device", device)
        host.add_nodes(name, host.sys / "devices/virtual", number=20 - number)
    daemon.start("[[rdma]]\nlink.rate.expected = 400", "--host-root", host.root)
    assert len(names) == 9
    kubelet.expect(RDMA, names[:8], ["mlx5_bond_0"])
    assert "runs at 200 Gb/s, not the expected 400" in kubelet.refusal(RDMA, "mlx5_bond_0")
    assert nodes(kubelet.allocate(RDMA, "mlx5_4")) == [CM, "/dev/infiniband/uverbs18"]
    warned = {d["name"]: d["warnings"] for d in daemon.status()["devices"] if d["warnings"]}
    assert list(warned) == ["mlx5_1"] and "link_downed is saturated at 255" in warned["mlx5_1"][0]


def test_the_captured_xeon_with_an_mlx4(daemon, kubelet, folder):
    host = HostTree(unpack("cpu/32em64t*", folder / "xeon"))
    put(host.sys / "class/infiniband_verbs/uverbs0/ibdev", "mlx4_0")
    (host.nodes / "uverbs0").touch()
    daemon.start(
        '[[rdma]]\nselect = { netdevs = "ib0", vendors = "15b3" }', "--host-root", host.root
    )
    kubelet.expect(RDMA, ["mlx4_0"])
    assert kubelet.numa(RDMA) == {"mlx4_0": [1]}
    assert daemon.wait_status("devices", "mlx4_0")["key"] == "0000:82:00.0"
