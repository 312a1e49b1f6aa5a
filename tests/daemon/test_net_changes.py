"""Network functions while the host changes beneath them: drivers, groups, routes and files."""

# The fixtures of other test modules are imported by name.
# ruff: noqa: F811

import shutil

import pytest

from tests.daemon.test_hooks import Recorder
from tests.daemon.test_net import (  # noqa: F401
    DPDK,
    KERNEL,
    OTHER_PF,
    PF,
    POOLS,
    VFS,
    card,
    left_out,
    pool,
    start,
    tree,
    write_pools,
)
from tests.daemon.test_net_pods import pods  # noqa: F401
from tests.daemon.test_renumbering import node  # noqa: F401
from tests.kit.host import block, put
from tests.kit.repair_service import RepairService
from tests.rigs.waiting import wait_for

MIXED = {"resourceName": "dpdk", "selectors": [{"isRdma": True}, {"drivers": ["vfio-pci"]}]}


def test_the_operators_files_are_served_down_to_the_one_with_no_pools(start, daemon, kubelet, card):
    selectors = {"vendors": ["8086"], "devices": ["1889"], "linkTypes": ["ether"]}
    selectors |= {"pfNames": ["ens1f0#0-1"], "rootDevices": [PF]}
    start(pool("kernel", {"SelectorObjs": None}, IsRdma=False, NeedVhostNet=False, **selectors))
    plugin = kubelet.expect(KERNEL, VFS[:2])
    put(daemon.config.with_name("config.json"), '{"resourceList":null}')
    kubelet.wait(lambda: plugin.ended, "the pool to be withdrawn")
    assert not daemon.status()["problems"]


def test_an_unbound_function_does_not_keep_its_group_from_another_pool(start, kubelet, card):
    card.add(VFS[4], "vfio-pci", pf=PF, group=4)
    start(pool("other", pciAddresses=[VFS[4]]), *POOLS)
    kubelet.expect(DPDK, VFS[2:4])
    card.unbind(VFS[3])
    kubelet.expect(DPDK, [VFS[2]], [VFS[3]])
    kubelet.expect("intel.com/other", [VFS[4]])


def test_a_group_is_offered_once_while_its_pfs_netdev_is_away(start, daemon, kubelet, card, host):
    card.add(VFS[4], "vfio-pci", pf=PF, group=4)
    start(pool("dpdk", drivers=["vfio-pci"], pfNames=["ens1f0"]))
    kubelet.expect(DPDK, VFS[2:4])
    host.remove_netdev("ens1f0")
    daemon.wait_status("devices", VFS[2], lambda row: "link" not in row["details"])
    kubelet.expect(DPDK, VFS[2:4])
    left_out(daemon, VFS[4], f"it shares IOMMU group 4 with {VFS[3]}")


@pytest.mark.parametrize("how", ["nodes", "cdi", "claim"])
def test_a_pod_keeps_its_group_whatever_is_bound_in_it_later(
    pods, daemon, kubelet, cluster, card, how
):
    mate, own = VFS[4:6]
    card.add(mate, "pci-stub", pf=PF, group=9)
    card.add(own, "vfio-pci", pf=PF, group=9)
    config = write_pools(daemon, *POOLS)
    if how == "claim":
        daemon.start(config + cluster.config("intel.com/*"))
        cluster.expect(*(f"pci-0000-10-01-{n}" for n in (0, 1, 2, 3, 5)))
        cluster.start("du", fast="pci-0000-10-01-5")
    else:
        pods.start(config, cdi=how == "cdi")
        kubelet.expect(DPDK, [*VFS[2:4], own])
        pods.admit("ran/du", DPDK, own)
    card.unbind(mate)
    card.bind(mate, "vfio-pci")
    daemon.wait_reason(mate, f"{own} is still held by")
    # The pod's node still opens the group, though its own function has left it.
    card.remove(own)
    daemon.wait_reason(mate, "its node /dev/vfio/9 is still held by")


def test_no_vf_keeps_a_group_number_that_has_passed_to_another(daemon, kubelet, tree, host):
    tree.add_pf(PF, "ens1f0")
    vfs = [f"0000:11:{n // 8:02x}.{n % 8}" for n in range(64)]
    for pci in vfs:
        tree.add(pci, "vfio-pci", pf=PF)
    daemon.start(write_pools(daemon, *POOLS), deadline=600)
    kubelet.expect(DPDK, vfs)
    # A probe reads the link before any VF, so the worker waits there and sees no half-done change.
    block(state := host.netdev("ens1f0").resolve() / "operstate")
    with open(state, "w") as awaited:
        tree.remake_vfs(PF, {pci: (number + 1) % 64 + 1 for number, pci in enumerate(vfs)})
        put(state, "up")
        awaited.write("up\n")

    def groups():
        return [int(row["details"]["iommu_group"]) for row in daemon.status()["devices"]]

    before = list(range(1, 65))
    first = wait_for(lambda: (now := groups()) != before and now, "a new number")
    assert first == [*before[1:], 1]


def test_a_driver_that_is_still_starting_calls_for_no_reset(start, daemon, kubelet, card, host):
    start(*POOLS)
    kubelet.expect(KERNEL, VFS[:2])
    card.unbind(VFS[0])
    daemon.wait_reason(VFS[0], "it has no driver")
    daemon.configure(write_pools(daemon, *POOLS), deadline=600)
    assert daemon.cli("reload").returncode == 0
    card.bind(VFS[0], "iavf")  # iavf registers its netdev a while after it has been bound.
    daemon.wait_status("devices", VFS[0], lambda row: row["details"].get("link") == "changing")


def test_a_daemon_that_starts_during_a_cnis_work_sees_no_fault(start, daemon, kubelet, card):
    start(*POOLS)
    kubelet.expect(KERNEL, VFS[:2])
    daemon.stop()
    card.unbind(VFS[0])
    start(*POOLS, deadline=600)
    daemon.wait_status("devices", VFS[0], lambda row: row["details"].get("link") == "changing")
    kubelet.expect(KERNEL, VFS[:2])


def test_what_someone_has_unbound_evicts_and_resets_no_more_than_it_must(
    start, daemon, kubelet, card, host
):
    sf = card.add_sf(PF, 2, 88, "sf88")
    fec, fec_vf = "0000:30:00.0", "0000:31:00.0"
    card.add(fec, "pci-pf-stub", pci_class="0x120000")
    card.add(fec_vf, "vfio-pci", pci_class="0x120000", pf=fec)
    sfs = pool("sf", {"deviceType": "auxNetDevice"}, auxTypes=["sf"])
    start(sfs, pool("fec", {"deviceType": "accelerator"}))
    kubelet.expect("intel.com/sf", [sf])
    kubelet.expect("intel.com/fec", [fec_vf])
    card.unbind(fec)
    host.netdev("sf88").unlink()
    shutil.rmtree(host.function(PF) / sf / "net")
    daemon.wait_reason(fec_vf, "its PF has no driver")
    daemon.wait_reason(sf, "removed its netdev")
    rows = {row["name"]: (row["remedy"], row["useless"]) for row in daemon.status()["devices"]}
    assert rows == {fec_vf: ("inspect", False), sf: ("inspect", True)}


def test_an_uplink_that_loses_its_route_stays_the_hosts(start, daemon, kubelet, tree, host):
    """With BGP unnumbered, a port has nothing but its route, which goes with its session."""
    ports = [tree.add_pf(f"0000:10:00.{n}", f"eth{n}") for n in range(3)]
    for netdev in ("eth0", "eth1"):
        tree.route(netdev, "::/0")
    start(pool("any"))
    kubelet.expect("intel.com/any", [ports[2]])
    tree.flush_routes()
    tree.route("eth0", "::/0")
    left_out(daemon, ports[1], "ip link set eth1 down")
    daemon.stop()
    host.reboot("second")
    kubelet.restart()
    daemon.start()
    assert len(kubelet.expect("intel.com/any", [ports[2]]).lists) == 1
    tree.set_link("eth1", up=False)
    kubelet.expect("intel.com/any", ports[1:])


def test_the_pf_of_an_uplink_is_not_offered(start, daemon, kubelet, card, host):
    card.add_pf(OTHER_PF, "p0")
    card.add_sf(OTHER_PF, 2, 88, "sf88")
    card.route("sf88", "0.0.0.0/0")
    card.route("ens1f0v0", "::/0")
    start(pool("any"))
    kubelet.expect("intel.com/any", VFS[1:4])
    left_out(daemon, OTHER_PF, "carries the default route")

    # After a reboot the daemon starts before the VFs have been made.
    daemon.stop()
    host.reboot("second")
    card.flush_routes()
    for pci in VFS[:4]:
        card.remove(pci)
    daemon.start()
    left_out(daemon, PF, "carries the default route")


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_vf_passes_between_an_rdma_pool_and_a_vfio_pool(start, kubelet, tree, host, is_slow):
    host.add_hca("mlx5_0", PF, netdevs=["p0"], link_layer="Ethernet")
    for number, pci in enumerate(VFS[:2]):
        host.add_idle_vf(f"vf{number}", pci, PF, f"p0v{number}")
        tree.set_group(pci, number)
    start(pool("roce", isRdma=True), POOLS[1], deadline=2)
    kubelet.expect("intel.com/roce", VFS[:2])
    host.remove_hca("vf0")
    for name in ("infiniband", "infiniband_verbs", "infiniband_mad"):
        shutil.rmtree(host.function(VFS[0]) / name, ignore_errors=True)
    tree.unbind(VFS[0])
    if is_slow:
        kubelet.expect("intel.com/roce", [VFS[1]], [VFS[0]])
    tree.bind(VFS[0], "vfio-pci")
    kubelet.expect(DPDK, [VFS[0]])
    kubelet.expect("intel.com/roce", [VFS[1]])
    tree.unbind(VFS[0])
    host.add_idle_vf("vf0", VFS[0], PF, "p0v0")
    kubelet.expect("intel.com/roce", VFS[:2])
    kubelet.expect(DPDK)


def test_an_hca_that_vanishes_has_failed_though_a_pool_passes_over_its_function(
    daemon, kubelet, tree, host
):
    host.add_hca("mlx5_0", PF, netdevs=["p0"], link_layer="Ethernet")
    tree.list_on_bus(PF)
    daemon.start(write_pools(daemon, pool("dpdk", drivers=["vfio-pci"])) + "[[rdma]]")
    kubelet.expect("tencent.com/rdma", ["mlx5_0"])
    host.remove_hca("mlx5_0")
    left_out(daemon, PF, "drivers")
    daemon.wait_status("devices", "mlx5_0", lambda row: "gone" in row["reason"] and row["useless"])
    kubelet.expect("tencent.com/rdma", [], ["mlx5_0"])


def test_a_function_that_leaves_a_pool_with_hcas_has_not_vanished(start, daemon, kubelet, card):
    start(MIXED)
    kubelet.expect(DPDK, VFS[2:4])
    card.unbind(VFS[3])
    card.bind(VFS[3], "iavf", "ens1f0v3")
    kubelet.expect(DPDK, [VFS[2]])


def test_an_hca_that_is_missing_at_boot_has_failed_beside_a_pool_with_both_kinds(
    daemon, kubelet, card, host, folder
):
    host.add_hca("mlx5_0", OTHER_PF, netdevs=["p0"], link_layer="Ethernet")
    card.list_on_bus(OTHER_PF)
    recorder = Recorder(folder)
    daemon.start(write_pools(daemon, MIXED) + recorder.table + "[[rdma]]", boot_hold=0)
    kubelet.expect("tencent.com/rdma", ["mlx5_0"])
    kubelet.expect(DPDK, VFS[2:4])
    daemon.stop()
    host.reboot("second")
    shutil.rmtree(daemon.run_dir)
    host.remove_hca("mlx5_0")
    # This function is only no longer selected, which is no failure.
    card.unbind(VFS[3])
    card.bind(VFS[3], "iavf", "ens1f0v3")
    daemon.start()
    recorder.expect("failed mlx5_0")
    daemon.cli("drain", VFS[2])
    recorder.expect("failed mlx5_0", f"drained {VFS[2]}")


def test_an_edit_of_a_pool_with_both_kinds_fails_no_function(start, daemon, kubelet, card):
    start({"resourceName": "kernel", "selectors": [{"isRdma": True}, {"drivers": ["iavf"]}]})
    kubelet.expect(KERNEL, VFS[:2])
    write_pools(daemon, pool("kernel", isRdma=True), POOLS[1])
    kubelet.expect(KERNEL)


def test_a_function_in_a_pool_with_hcas_is_not_tested_as_an_hca(daemon, kubelet, card):
    kubelet.serve_pod_resources()
    daemon.start(write_pools(daemon, MIXED) + f'[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.expect(DPDK, VFS[2:4])
    wait_for(lambda: daemon.status()["ready"], "the daemon to be ready")
    with RepairService(daemon):
        result = daemon.cli("verify", VFS[2])
    assert result.returncode == 1 and "probes clean, but has no test" in result.stdout


@pytest.mark.parametrize("is_bonded", [True, False])
def test_a_vf_of_a_pf_with_no_hca_fails_only_with_its_card(daemon, host, tree, folder, is_bonded):
    recorder = Recorder(folder)
    host.add_hca("mlx5_0", PF)
    second, vfs = "0000:12:00.1", {"free": "0000:12:00.2", "kept": "0000:12:00.3"}
    host.add_hca("bonded", "0000:12:00.0", netdevs=["p0"], link_layer="Ethernet")
    tree.set_group("0000:12:00.0", 9)
    tree.add(second, "mlx5_core", "p1", up=True, vendor="15b3")
    if is_bonded:
        host.add_bond("bond0", "p0", "p1")
    for name, pci in vfs.items():
        host.add_idle_vf(name, pci, second, f"p1{name}")
        tree.set_group(pci, int(pci[-1]))
    config = write_pools(daemon, pool("vfs", isRdma=True), more="") + recorder.table
    daemon.start(config, boot_hold=0).wait_probed()
    wait_for(lambda: daemon.status()["ready"], "the daemon to be ready")
    host.remove_hca("free")
    tree.remove(vfs["free"])
    daemon.wait_reason("free", "gone from the node")
    daemon.cli("drain", "mlx5_0")
    recorder.expect("drained mlx5_0")

    daemon.stop()
    host.reboot("second")
    for name in ("kept", "bonded"):
        host.remove_hca(name)
    for pci in (vfs["kept"], second, "0000:12:00.0"):
        tree.remove(pci)
    daemon.start()
    recorder.expect("drained mlx5_0", "failed bonded", "failed kept")


def test_an_hca_that_is_missing_from_a_bond_has_failed(daemon, host, folder):
    recorder = Recorder(folder)
    for number in (0, 1):
        pci = f"0000:12:00.{number}"
        host.add_hca(f"mlx5_{number}", pci, netdevs=[f"p{number}"], link_layer="Ethernet")
    host.add_bond("bond0", "p0", "p1")
    daemon.start(recorder.table, boot_hold=0).wait_probed()
    daemon.stop()
    host.reboot("second")
    host.remove_hca("mlx5_1")
    daemon.start()
    recorder.expect("failed mlx5_1")


def test_in_switchdev_mode_vfs_follow_the_uplink_and_its_bond(start, daemon, kubelet, card, host):
    put(host.netdev("ens1f0") / "phys_port_name", "p0")
    for number in range(4):
        host.add_netdev(f"eth{number}", host.function(PF), phys_port_name=f"pf0vf{number}")
    start(pool("dpdk", drivers=["vfio-pci"], pfNames=["ens1f0"]))
    kubelet.expect(DPDK, VFS[2:4])
    card.set_link("ens1f0", carrier=False)
    kubelet.expect(DPDK, [], VFS[2:4])
    host.add_bond("bond0", "ens1f0")
    kubelet.expect(DPDK, VFS[2:4])
    card.set_link("bond0", carrier=False)
    daemon.wait_reason(VFS[2], "bond0 has no link")


def test_the_pools_go_back_to_the_plugin_once_their_pods_have_ended(pods, daemon, kubelet, card):
    pods.start(write_pools(daemon, *POOLS))
    plugin = kubelet.expect(DPDK, VFS[2:4])
    pods.admit("ran/du", DPDK, VFS[2])
    put(daemon.config, daemon.config.read_text().replace('"all"', '"rdma"'))
    assert daemon.cli("reload").returncode == 0
    kubelet.expect(DPDK, [], [VFS[2]])
    kubelet.end("ran/du")
    kubelet.wait(lambda: plugin.ended, "the pool to be withdrawn")
