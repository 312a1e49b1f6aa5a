"""Cards that are more, or less, than one plain HCA, and what a first job needs of them."""

import json
import shutil

import pytest

from tests.kit.host import block, put
from tests.kit.kubelet import nodes
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
PF = "0000:10:00.0"
LINK_LOCAL = "fe80::1"
VPD = "\x82\x10ConnectX7 mezz\x90V0 MLX:MN=MLNX:CSKU=V2:{}:MODL=C7010Z"


def shared_config(daemon, **entry):
    entry = {"resourceName": "hca", "rdmaHcaMax": 1, "selectors": {"vendors": ["15b3"]}} | entry
    put(daemon.config.with_name("shared.json"), json.dumps({"configList": [entry]}))
    return '[compat]\nrdma_shared_config = "shared.json"\n'


def paths(*names):
    return sorted(f"/dev/infiniband/{name}" for name in names)


def add_roce(host, number, *addresses):
    name, netdev = f"mlx5_{number}", f"eth{number}"
    host.add_hca(name, f"0000:1{number}:00.0", netdevs=[netdev], link_layer="Ethernet")
    host.set_gids(name, *((netdev, address) for address in (LINK_LOCAL, *addresses)))


@pytest.mark.parametrize("name", ["mlx5_0", "zz_after_the_smi"])
def test_an_smi_is_part_of_its_hca(daemon, kubelet, host, name):
    host.add_hca(name, PF)
    host.add_smi("smi1", PF)
    daemon.start("[[rdma]]\numad = true")
    kubelet.expect(RDMA, [name])
    assert nodes(kubelet.allocate(RDMA, name)) == paths("rdma_cm", "umad0", "umad1", "uverbs0")
    assert daemon.wait_status("devices", name)["key"] == PF
    daemon.reload(shared_config(daemon) + 'rdma_shared_health = "all"')
    kubelet.expect("rdma/hca", [0])
    assert {*paths("issm0", "issm1", "umad1")} < {*nodes(kubelet.allocate("rdma/hca", 0))}
    host.remove_hca(name)
    kubelet.expect("rdma/hca", [], [0])
    assert [device["name"] for device in daemon.status()["devices"]] == [name]


def test_a_slot_that_manages_nvlink_is_left_out_unless_it_is_named(daemon, kubelet, host):
    node = host.add_hca("mlx5_0", PF)
    put(host.function(PF) / "vpd", VPD.format("UUID=V3"))
    for function in range(3):
        host.add_hca(f"mlx5_z{function}", f"0000:05:00.{function}")
    put(host.function("0000:05:00.1") / "vpd", VPD.format("SMDL=SW_MNG"))
    daemon.start('[[rdma]]\nselect.names = "mlx5_*"')
    assert len(kubelet.expect(RDMA, ["mlx5_0"]).lists) == 1
    assert all("SMDL=SW_MNG" in daemon.wait_status("skipped", f"mlx5_z{n}")["reason"] for n in "02")
    daemon.stop()
    block(host.function(PF) / "vpd")  # It enters the firmware, so it is read once in a boot.
    daemon.start('[[rdma]]\nselect.names = ["mlx5_*", "mlx5_z2"]')
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_z2"])
    daemon.reload(shared_config(daemon))
    kubelet.expect("rdma/hca", [0])
    assert [n for n in nodes(kubelet.allocate("rdma/hca", 0)) if "uverbs" in n] == [node]


@pytest.mark.parametrize("sign", ["master", "gids"])
def test_a_bond_is_selected_by_its_own_name(daemon, kubelet, host, sign):
    host.add_hca("mlx5_bond_0", PF, netdevs=["eth0"], link_layer="Ethernet")
    host.add_netdev("eth1", host.add_function("0000:10:00.1"))
    host.add_bond("bond0", *(["eth0", "eth1"] if sign == "master" else []))
    if sign == "gids":
        host.set_gids("mlx5_bond_0", ("bond0", LINK_LOCAL))
    daemon.start('[[rdma]]\nselect.netdevs = ["bond0"]')
    kubelet.expect(RDMA, ["mlx5_bond_0"])
    assert kubelet.allocate(RDMA, "mlx5_bond_0").envs["RDMA_NETDEVS_TENCENT_COM_RDMA"] == "bond0"
    daemon.reload(shared_config(daemon, selectors={"ifNames": ["bond0"]}))
    kubelet.expect("rdma/hca", [0])


def test_a_vrf_is_no_bond(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF, netdevs=["eth0"], link_layer="Ethernet")
    host.add_bond("rail0", "eth0")
    shutil.rmtree(host.netdev("rail0") / "bonding")
    daemon.start()
    assert kubelet.allocate(RDMA, "mlx5_0").envs["RDMA_NETDEVS_TENCENT_COM_RDMA"] == "eth0"


def test_without_rdma_cm_compat_waits_and_our_tables_warn(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    host.add_hca("mlx5_1", "0000:11:00.0")
    (host.nodes / "rdma_cm").unlink()
    daemon.start('[[rdma]]\nselect.names = "mlx5_1"\n' + shared_config(daemon))
    kubelet.expect("rdma/hca", [], [0])
    assert "rdma_cm does not exist" in kubelet.refusal("rdma/hca", 0)
    kubelet.expect(RDMA, ["mlx5_1"])
    assert "modprobe rdma_ucm" in daemon.wait_status("devices", "mlx5_1")["warnings"][0]
    (host.nodes / "rdma_cm").touch()
    kubelet.expect("rdma/hca", [0])
    assert "/dev/infiniband/rdma_cm" in nodes(kubelet.allocate("rdma/hca", 0))
    daemon.wait_status("devices", "mlx5_1", lambda d: not d["warnings"])


def test_status_shows_roce_gids_and_warns_where_none_is_routable(daemon, kubelet, host):
    add_roce(host, 0, "10.0.0.7", "2001:db8::7")
    add_roce(host, 1)
    add_roce(host, 2)
    put(host.hca("mlx5_2") / "node_type", "4: RNIC")
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1", "mlx5_2"])
    shown = " ".join(daemon.cli("status", "mlx5_0").stdout.split())
    assert "netdev eth0" in shown and "warning" not in shown
    assert "1: fe80::1 on eth0, 3: 10.0.0.7 on eth0, 5: 2001:db8::7 on eth0" in shown
    warned = {d["name"]: d["warnings"] for d in daemon.status()["devices"] if d["warnings"]}
    assert warned == {"mlx5_1": ["port 1 has no routable RoCE v2 GID: give eth1 an IP address"]}
    host.set_gids("mlx5_1", ("eth1", LINK_LOCAL), ("eth1", "10.0.1.7"))
    daemon.wait_status("devices", "mlx5_1", lambda d: not d["warnings"])


def test_the_gid_index_is_granted_only_where_one_is_right_for_all(daemon, kubelet, host):
    add_roce(host, 0, "10.0.0.7")
    add_roce(host, 1, "10.0.1.7", "2001:db8::1")
    add_roce(host, 2, "2001:db8::2", "10.0.2.7")
    host.add_hca("ib", "0000:20:00.0")
    host.add_hca("vf", "0000:10:00.2", pf=PF, netdevs=["v0"], link_layer="Ethernet")
    host.set_gids("vf", ("v0", LINK_LOCAL), ("v0", "10.0.0.8"))
    daemon.start("[[rdma]]\nlibrary_env = true")
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1", "mlx5_2", "ib", "vf"])

    def indexes(*names):
        envs = kubelet.allocate(RDMA, *names).envs
        return {envs.get("NCCL_IB_GID_INDEX"), envs.get("UCX_IB_GID_INDEX")}

    assert (indexes("mlx5_0", "mlx5_1"), indexes("mlx5_2")) == ({"3"}, {"5"})
    assert indexes("mlx5_0", "mlx5_2") == indexes("mlx5_0", "ib") == indexes("vf") == {None}
    envs = kubelet.allocate(RDMA, "mlx5_1", "mlx5_0").envs
    assert envs["RDMA_NETDEVS_TENCENT_COM_RDMA"] == "eth0,eth1"

    # Pods that share a port have addresses of their own, and so other indexes.
    daemon.reload('[[rdma]]\nlibrary_env = true\nslots = 2\nselect.names = "mlx5_3"')
    add_roce(host, 3, "10.0.3.7")
    wait_for(lambda: "mlx5_3::1" in kubelet.free(RDMA), "the slots")
    assert indexes("mlx5_3::1") == {None}


def test_a_granted_gid_index_that_has_gone_wrong_is_a_problem(daemon, kubelet, host):
    add_roce(host, 0, "10.0.0.7")
    kubelet.serve_pod_resources()
    daemon.start(
        "[[rdma]]\nlibrary_env = true\nslots = 2\ngid_index = true\n"
        f'[node]\nkubelet_root = "{kubelet.root}"'
    )
    kubelet.allocate(RDMA, "mlx5_0::0")
    kubelet.pods["ml/old"] = {RDMA: ["mlx5_0::0"]}
    assert daemon.wait_status("devices", "mlx5_0", lambda d: d["pods"])
    daemon.stop()
    host.reboot("second")
    host.set_gids("mlx5_0", ("eth0", LINK_LOCAL), ("eth0", "fe80::2"), ("eth0", "10.0.0.7"))
    daemon.start()
    daemon.wait_log("error", "ml/old", "NCCL_IB_GID_INDEX=3", "5")
    kubelet.expect(RDMA, ["mlx5_0::0", "mlx5_0::1"])
    assert kubelet.allocate(RDMA, "mlx5_0::1").envs["NCCL_IB_GID_INDEX"] == "5"
    kubelet.pods = {"ml/new": {RDMA: ["mlx5_0::1"]}}
    wait_for(lambda: not daemon.status()["problems"], "the problem to go with its pod")


@pytest.mark.parametrize(("limit", "level"), [("8388608", "warning"), ("unlimited", "ok")])
def test_check_reads_the_runtimes_memlock_limit(daemon, host, limit, level):
    host.add_hca("mlx5_0", PF)
    process = host.root / "proc/412"
    put(process / "comm", "containerd")
    put(process / "cgroup", "0::/system.slice/k3s.service")
    put(process / "limits", f"Limit  Soft Limit\nMax locked memory  {limit}  unlimited  bytes")
    daemon.configure()
    findings = json.loads(daemon.cli("check", "--json").stdout)["findings"]
    (finding,) = (each for each in findings if each["subject"] == "memlock")
    assert finding["level"] == level
    if level == "warning":
        assert "8 MiB" in finding["message"]
        assert all(word in finding["fix"] for word in ("k3s.service", "LimitMEMLOCK", "IPC_LOCK"))


def test_a_narrow_pcie_link_and_a_missing_card_are_reported(daemon, kubelet, host):
    for number, (lanes, slot) in enumerate([(8, 16), (8, 8), (63, 16)]):
        pci = f"0000:1{number}:00.0"
        host.above[pci] = ["pci0000:00", f"0000:00:0{number}.0"]
        host.add_hca(f"mlx5_{number}", pci)
        put(host.function(pci) / "current_link_width", lanes)
        put(host.function(pci) / "max_link_width", 16)
        put(host.function(pci).parent / "max_link_width", slot)
    daemon.start("[[rdma]]\nexpected = 4")
    daemon.wait_problem("resource", "tencent.com/rdma has 3 devices, not the 4 expected")
    warnings = [device["warnings"] for device in daemon.status()["devices"]]
    assert warnings == [["its PCIe link has 8 lanes, not 16; reseat the card"], [], []]
    daemon.reload('[[rdma]]\nexpected = 3\nlink.pcie_width = {expected = 16, action = "fail"}')
    kubelet.expect("tencent.com/rdma", ["mlx5_2"], ["mlx5_0", "mlx5_1"])
    assert not daemon.problems("resource")
    put(host.function("0000:10:00.0") / "current_link_width", 16)
    kubelet.expect("tencent.com/rdma", ["mlx5_0", "mlx5_2"], ["mlx5_1"])
