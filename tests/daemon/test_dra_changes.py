"""A claim keeps its meaning while its card is renamed, changes its driver or goes."""

# The fixtures of other test modules are imported by name.
# ruff: noqa: F811

import shutil

import pytest

from tests.daemon.test_net import (  # noqa: F401
    DPDK,
    OTHER_PF,
    PF,
    POOLS,
    VFS,
    card,
    left_out,
    pool,
    tree,
    write_pools,
)
from tests.kit.functions import Functions
from tests.kit.nvml import NvidiaDriver
from tests.rigs.waiting import wait_for

LIBRARY_ENV = "[[rdma]]\nlibrary_env = true\n"


def named(pci):
    return "pci-" + pci.replace(":", "-").replace(".", "-")


@pytest.fixture
def claim(daemon, cluster, host):
    """Start the daemon, and a pod whose claim has the device. Return what its container gets."""

    def start(toml, device, **more):
        host.reboot("first")
        daemon.start(f"{toml}\n{cluster.config('*')}", boot_hold=0, **more)
        wait_for(lambda: device in cluster.offered(), "the slices")
        return cluster.start("job", own=device)

    return start


def expect_unhealthy(daemon, cluster):
    def is_unhealthy():
        return any(health.startswith("UNHEALTHY") for health in cluster.health().values())

    wait_for(lambda: any(row["registered"] for row in daemon.status()["resources"]), "the driver")
    wait_for(is_unhealthy, "the claim's health")


def expect_unusable(daemon, cluster):
    expect_unhealthy(daemon, cluster)
    wait_for(lambda: cluster.given("job") is None, "its spec to be withdrawn")


def reboot(daemon, cluster, host):
    daemon.stop()
    shutil.rmtree(cluster.cdi_dir)
    host.reboot("second")
    daemon.start()


@pytest.mark.parametrize(("own", "other"), [("vfio-pci", "iavf"), ("iavf", "vfio-pci")])
def test_a_claim_waits_for_its_functions_driver(claim, daemon, cluster, host, card, own, other):
    vf = VFS[2 if own == "vfio-pci" else 0]
    before = claim(write_pools(daemon, *POOLS), named(vf))
    card.unbind(vf)
    card.bind(vf, other, "ens1f0v9")
    daemon.wait_problem("dra", f"has {vf}, which is gone or is no longer offered as it was")
    expect_unusable(daemon, cluster)

    reboot(daemon, cluster, host)
    daemon.wait_reason(vf, "still held")
    assert "no longer offered" in cluster.refusal("job")
    card.unbind(vf)
    card.bind(vf, own, "ens1f0v9")
    assert cluster.prepare("job") == ""
    assert cluster.given("job") == before


def test_a_claim_keeps_its_group_through_an_unbind(claim, daemon, cluster, card):
    before = claim(write_pools(daemon, *POOLS), named(VFS[2]))
    card.unbind(VFS[2])
    expect_unusable(daemon, cluster)
    card.bind(VFS[2], "vfio-pci")
    wait_for(lambda: cluster.given("job") == before, "its former grant")


def test_a_claims_hca_is_not_replaced_by_its_function(claim, daemon, cluster, host, tree):
    host.add_hca("mlx5_0", OTHER_PF, netdevs=["p0"], link_layer="Ethernet")
    tree.list_on_bus(OTHER_PF)
    claim(write_pools(daemon, pool("ports", vendors=["15b3"])) + "[[rdma]]", named(OTHER_PF))
    host.remove_hca("mlx5_0")
    daemon.wait_reason(OTHER_PF, "still held")
    expect_unusable(daemon, cluster)
    daemon.wait_status("devices", "mlx5_0", lambda row: "gone" in row["reason"] and row["useless"])
    reboot(daemon, cluster, host)
    daemon.wait_reason(OTHER_PF, "still held")
    assert "mlx5_0 is gone" in cluster.refusal("job")


def test_a_gpu_without_nodes_in_its_grant_is_known_to_be_gone(claim, daemon, cluster, host, folder):
    driver = NvidiaDriver(folder / "nvml", host.root)
    lost, kept = driver.add(), driver.add()
    assert claim("[nvidia]", lost.uuid.lower(), env=driver.env)[1] == []
    daemon.stop()
    driver.show(kept)
    shutil.rmtree(host.root / "proc/driver/nvidia/gpus" / lost.address)
    shutil.rmtree(host.sys / "bus/pci/devices" / lost.address)
    daemon.start(env=driver.env)
    expect_unhealthy(daemon, cluster)
    assert cluster.given("job"), "a UUID cannot lead to another card"


def test_a_claim_loses_its_group_to_a_driver_that_no_pool_selects(claim, daemon, cluster, card):
    claim(write_pools(daemon, POOLS[1]), named(VFS[2]))
    daemon.stop()
    card.unbind(VFS[2])
    card.bind(VFS[2], "iavf", "ens1f0v9")
    expect_unusable(daemon.start(), cluster)
    daemon.wait_problem("dra", f"claim default/job has {VFS[2]}")


def test_a_grant_that_loses_its_group_raises_a_problem(daemon, cluster, kubelet, host, card):
    host.reboot("first")
    daemon.start(write_pools(daemon, POOLS[1]) + cluster.config())
    kubelet.expect(DPDK, VFS[2:4])
    kubelet.admit("default/job", DPDK, VFS[2])
    daemon.wait_status("devices", VFS[2], lambda row: row["pods"])
    daemon.stop()
    card.unbind(VFS[2])
    card.bind(VFS[2], "iavf", "ens1f0v9")
    daemon.start().wait_problem("device", "pod default/job has /dev/vfio/3, which its card no")

    # After a reboot, a script may be about to bind it again.
    daemon.stop()
    host.reboot("second")
    left_out(daemon.start(), VFS[2], "drivers")
    assert not daemon.problems("device")


def test_a_rename_changes_only_the_name_in_a_claims_variables(claim, daemon, cluster, host):
    host.add_hca("mlx5_0", OTHER_PF)
    before, _ = claim(LIBRARY_ENV, named(OTHER_PF))
    daemon.reload(f'[[rdma]]\nresource = "example.com/new"\n{cluster.config("*")}')
    daemon.wait_reason("mlx5_0", "still held")
    host.rename_hca("mlx5_0", "rail0")
    after = {name: value.replace("mlx5_0", "rail0") for name, value in before.items()}
    wait_for(lambda: (cluster.given("job") or [None])[0] == after, "the new name")


def test_a_container_does_not_restart_with_a_name_that_is_no_more(claim, daemon, cluster, host):
    host.add_hca("mlx5_0", OTHER_PF)
    claim(LIBRARY_ENV, named(OTHER_PF))
    daemon.reload(f'{LIBRARY_ENV}exclude.pci_addresses = "{OTHER_PF}"\n{cluster.config("*")}')
    daemon.wait_status("skipped", "mlx5_0")
    host.rename_hca("mlx5_0", "rail0")
    expect_unusable(daemon, cluster)


def test_a_claims_variables_follow_a_renamed_netdev(claim, cluster, host):
    host.add_hca("mlx5_0", OTHER_PF, netdevs=["eth0"], link_layer="Ethernet")
    assert "eth0" in claim("[[rdma]]", named(OTHER_PF))[0].values()
    host.remove_netdev("eth0")
    host.add_netdev("rail0", host.function(OTHER_PF), type=1)
    wait_for(lambda: "rail0" in (cluster.given("job") or [{}])[0].values(), "its new netdev")


def test_a_claim_outlives_its_pool_and_a_restart(claim, daemon, cluster, card):
    before = claim(write_pools(daemon, *POOLS), named(VFS[2]))
    write_pools(daemon, pool("other", vendors=["15b3"]))
    left_out(daemon, VFS[2], "vendors")
    daemon.stop()
    daemon.start()
    left_out(daemon, VFS[2], "vendors")
    assert cluster.refusal("job") == "" and cluster.given("job") == before


def test_a_claim_without_nodes_waits_for_its_driver_too(claim, daemon, cluster, host, card):
    card.add(VFS[4], "uio_pci_generic", pf=PF)
    before = claim(write_pools(daemon, POOLS[0], pool("dpdk", pfNames=["ens1f0#4"])), named(VFS[4]))
    daemon.stop()
    card.unbind(VFS[4])
    card.bind(VFS[4], "iavf", "ens1f0v4")
    host.reboot("second")
    daemon.start().wait_reason(VFS[4], "still held")
    assert "no longer offered" in cluster.refusal("job")
    card.unbind(VFS[4])
    card.bind(VFS[4], "uio_pci_generic")
    assert cluster.prepare("job") == "" and cluster.given("job") == before


def test_a_claims_function_may_come_to_be_served_as_an_hca(claim, daemon, cluster, host):
    host.add_hca("mlx5_0", PF, netdevs=["p0"], link_layer="Ethernet")
    host.add_idle_vf("vf0", VFS[0], PF, "p0v0")
    Functions(host).set_group(VFS[0], 1)
    claim(write_pools(daemon, pool("vfs", pciAddresses=[VFS[0]])), named(VFS[0]))
    write_pools(daemon, pool("vfs", pciAddresses=[VFS[0]], isRdma=True))
    daemon.wait_status("devices", "vf0")
    reboot(daemon, cluster, host)
    assert cluster.refusal("job") == ""


def test_a_claim_of_a_renamed_pool_follows_its_group(claim, daemon, cluster, card):
    claim(write_pools(daemon, POOLS[1]), named(VFS[2]))
    daemon.stop()
    write_pools(daemon, pool("fast", drivers=["vfio-pci"]))
    card.unbind(VFS[2])
    card.set_group(VFS[2], 30)
    card.bind(VFS[2], "vfio-pci")
    daemon.start()
    wait_for(lambda: (cluster.given("job") or [0, []])[1] == ["30", "vfio"], "its new node")
    assert '"/dev/vfio/30"' in cluster.given("job")[0]["PCIDEVICE_INTEL_COM_DPDK_INFO"]
