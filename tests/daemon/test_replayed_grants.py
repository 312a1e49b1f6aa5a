"""A grant outlives a reboot or a stop of the daemon, and is failed only if it has become wrong."""

import pytest

from tests.daemon.test_renumbering import ADDRESSES, RDMA, A, B, C, Node
from tests.kit.host import put
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

LIBRARY_ENV = "[[rdma]]\nlibrary_env = true\n"
FIRST, SECOND, THIRD = (f"pci-0000-1{n}-00-0" for n in range(3))


@pytest.fixture
def node(daemon, kubelet, host, cluster):
    return Node(daemon, kubelet, host, cluster)


def test_the_checkpoints_grant_beats_a_stored_one_with_the_same_ids(node, kubelet, daemon):
    node.start()
    node.admit("ml/static", RDMA, B)
    node.power_off()
    outdated = (holds := daemon.state_dir / "holds.json").read_bytes()
    node.load_driver(B, C)
    daemon.start()
    assert node.first_list() == []
    kubelet.end("ml/static")
    kubelet.expect(RDMA, [B, C])
    node.admit("ml/static", RDMA, B)
    daemon.stop()
    holds.write_bytes(outdated)
    kubelet.restart()
    daemon.start()
    assert node.first_list() == [B, C]
    assert not daemon.status()["problems"]


@pytest.mark.parametrize(
    ("runtime", "forced"),
    [("docker 28.0.0", True), ("containerd 1.6.20", True), ("docker 28.0.0", False)],
)
def test_cdi_names_are_not_failed_where_they_are_forced_or_may_work(node, daemon, runtime, forced):
    cdi = f'[cdi]\ndir = "{node.cdi_dir}"\ncri_socket = "{node.runtime.cri_socket}"\n'
    node.runtime.name, node.runtime.version = runtime.split()
    config = f'[[rdma]]\n[node]\nkubelet_root = "{node.kubelet.root}"\n{cdi}'
    daemon.start(config + "enabled = true")
    assert node.admit("ml/train", RDMA, A).cdi_devices
    daemon.wait_problem("cdi", runtime)
    node.power_off()
    daemon.start(config + "enabled = true" * forced)
    assert node.first_list() == [A, B, C]
    if forced:
        daemon.wait_problem("cdi", runtime)
    assert not any("ml/train" in problem for problem in daemon.status()["problems"])


@pytest.mark.parametrize(
    ("before", "after", "void"),
    [
        ("mlx5_1", "mlx5_0", True),
        ("mlx5_0", A, True),
        ("mlx5_0", "roce_rail0", True),
        ("mlx5_0", "rail_0", True),
        # udev has yet to rename it.
        (A, "mlx5_0", False),
        ("roce_rail0", "bnxt_re0", False),
    ],
)
def test_a_grant_is_failed_if_its_libraries_would_not_find_the_hca(node, before, after, void):
    addresses = dict.fromkeys((before, after), ADDRESSES[A])
    node.load_driver(before, addresses=addresses)
    node.start(LIBRARY_ENV, cdi=True)
    node.admit("ml/train", RDMA, before)
    node.power_off()
    node.load_driver(after, addresses=addresses)
    node.daemon.start()
    assert node.first_list() == ([] if void else [before])
    if void:
        node.daemon.wait_problem("device", f"name {before}, but its card is now {after}")


def test_a_rename_under_a_running_pod_is_a_problem_and_fails_no_id(node, daemon, kubelet, host):
    node.start(LIBRARY_ENV)
    node.admit("ml/train", RDMA, A)
    host.rename_hca(A, "rail0")
    daemon.wait_problem("device", f"name {A}, but its card is now rail0; re-create it")
    kubelet.expect(RDMA, [A, B, C])
    host.rename_hca("rail0", A)
    wait_for(lambda: not daemon.problems("device"), "the problem to end")


@pytest.mark.parametrize(
    ("netdev", "healthy"),
    [
        ({A: "eth1", B: "eth0"}, [B]),
        ({A: "eth2", B: "eth1"}, [A, B]),
        ({B: "eth0"}, [A, B]),
    ],
)
def test_a_grant_that_names_another_cards_netdev_is_failed(node, netdev, healthy):
    node.load_driver(A, B, netdev={A: "eth0", B: "eth1"})
    node.start(cdi=True)
    node.admit("ml/train", RDMA, A)
    node.power_off()
    node.load_driver(A, B, netdev=netdev)
    node.daemon.start()
    assert node.first_list() == healthy


def test_a_netdev_counts_only_once_udev_has_named_it(node, kubelet, host):
    node.load_driver(A, B, netdev={A: "eth0", B: "eth1"})
    node.start(cdi=True)
    node.admit("ml/train", RDMA, A)
    node.power_off()
    node.load_driver(A, B, netdev={A: "eth1", B: "eth0"})
    put(host.netdev("eth0") / "ifindex", 2)
    put(host.netdev("eth1") / "ifindex", 3)
    put(host.root / "run/udev/data/n3", "")
    node.daemon.start()
    assert node.first_list() == [A, B]
    put(host.root / "run/udev/data/n2", "")
    node.daemon.wait_problem("device", "variables that name eth0")


@pytest.mark.parametrize("order", [("mlx5_0", "mlx5_1"), ("mlx5_1", "mlx5_0")])
def test_a_claims_variables_follow_a_reload_that_was_not_seen(node, daemon, cluster, order):
    node.load_driver("mlx5_0", "mlx5_1", addresses={"mlx5_0": ADDRESSES[A], "mlx5_1": ADDRESSES[B]})
    daemon.start(LIBRARY_ENV + cluster.config(RDMA))
    cluster.expect(FIRST, SECOND)
    assert cluster.start("job", hca=FIRST)[0]["NCCL_IB_HCA"] == "=mlx5_0"
    daemon.stop()
    node.load_driver(*order, addresses={"mlx5_0": ADDRESSES[B], "mlx5_1": ADDRESSES[A]})
    daemon.start()
    wait_for(lambda: "=mlx5_1" in (cluster.given("job") or [{}])[0].values(), "its new name")


def test_a_held_claim_is_prepared_while_the_state_folder_hangs_at_boot(node, daemon, cluster):
    daemon.start(cluster.config(RDMA))
    cluster.expect(FIRST, SECOND, THIRD)
    cluster.start("job", hca=FIRST)
    assert daemon.cli("drain", C).returncode == 0
    node.power_off()
    node.load_driver(B, A, C)
    with hung(*daemon.state_dir.glob("*.json")):
        daemon.start()
        daemon.wait_problem("state", "drains are unknown")
        cluster.expect()
        assert cluster.prepare("job") == ""
        assert cluster.given("job")[1] == ["rdma_cm", "uverbs1"]
    cluster.expect(FIRST, SECOND)
