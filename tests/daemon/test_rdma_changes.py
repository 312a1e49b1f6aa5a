"""HCAs that come, go, move and change their names, and links that misbehave."""

import os
import shutil
import signal

from tests.kit.host import block, put
from tests.kit.kubelet import nodes

RDMA = "tencent.com/rdma"
PF = "0000:10:00.0"


def test_hcas_and_vfs_appear_without_a_restart(daemon, kubelet, host):
    daemon.start()
    daemon.wait_log("nothing to serve yet")
    host.add_hca("mlx5_0", PF)
    kubelet.expect(RDMA, ["mlx5_0"])
    pid = daemon.worker_pid("rdma/0000:10:00")
    host.add_hca("mlx5_1", "0000:10:00.2", pf=PF)
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"])
    assert daemon.worker_pid("rdma/0000:10:00") == pid


def test_an_hca_is_withheld_until_its_node_exists(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    (host.nodes / "uverbs0").unlink()
    daemon.start(recover_after=600)
    assert "/dev/infiniband/uverbs0 does not exist" in kubelet.refusal(RDMA, "mlx5_0")
    (host.nodes / "uverbs0").touch()
    kubelet.expect(RDMA, ["mlx5_0"])


def test_a_reloaded_driver_brings_the_same_device_back(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0"])
    host.remove_hca("mlx5_0")
    daemon.wait_status("devices", "mlx5_0", lambda d: d["reason"].startswith("gone"))
    kubelet.expect(RDMA, [], ["mlx5_0"])
    node = host.add_hca("mlx5_7", PF, uverbs=9)
    kubelet.expect(RDMA, ["mlx5_7"])
    assert node in nodes(kubelet.allocate(RDMA, "mlx5_7"))
    assert daemon.wait_status("devices", "mlx5_7")["transitions"] == 2


def test_a_removed_card_is_forgotten_after_a_while(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    host.add_hca("mlx5_1", "0000:11:00.0")
    daemon.start(forget_after=1)
    plugin = kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"])
    host.remove_hca("mlx5_0")
    shutil.rmtree(host.function(PF))
    kubelet.expect(RDMA, ["mlx5_1"])
    assert [d.health for d in plugin.lists[-2][1].devices] == ["Unhealthy", "Healthy"]
    assert "rdma/0000:10:00" not in [worker["name"] for worker in daemon.status()["workers"]]


def test_a_renamed_hca_keeps_its_id_while_a_pod_holds_it(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    host.add_hca("mlx5_1", "0000:11:00.0")
    kubelet.serve_pod_resources()
    daemon.start(f'[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"])
    kubelet.allocate(RDMA, "mlx5_0")
    kubelet.pods["ml/train"] = {RDMA: ["mlx5_0"]}
    daemon.wait_status("devices", "mlx5_0", lambda d: d["pods"] == ["ml/train"])
    host.rename_hca("mlx5_0", "ibp16s0")
    host.rename_hca("mlx5_1", "ibp17s0")
    daemon.wait_status("devices", "ibp16s0")
    kubelet.expect(RDMA, ["mlx5_0", "ibp17s0"])
    assert list(kubelet.allocate(RDMA, "mlx5_0").envs.values()) == ["ibp16s0"]
    kubelet.pods.clear()
    kubelet.expect(RDMA, ["ibp16s0", "ibp17s0"])


def test_vfs_that_move_into_pods_are_not_failed_even_after_a_restart(daemon, kubelet, host):
    host.add_hca("pf", PF, netdevs=["eth0"])
    for n in (0, 1, 2):
        host.add_hca(f"vf{n}", f"0000:10:00.{n + 2}", pf=PF, netdevs=[f"eth0v{n}"])
    host.add_hca("alone", "0000:20:00.0", netdevs=["eth1v0"])  # A VF passed into a VM has no PF.
    daemon.start('[[rdma]]\nselect.netdevs = "eth?v*"')
    everything = ["vf0", "vf1", "vf2", "alone"]
    kubelet.expect(RDMA, everything)
    for netdev in ("eth0v0", "eth0v1", "eth1v0"):
        host.remove_netdev(netdev)
    for name in ("vf1", "alone"):
        host.remove_hca(name, into_pod=True)
        daemon.wait_status("devices", name, lambda d: "moved" in d["details"])
    daemon.stop()
    kubelet.stop()
    kubelet.start()
    daemon.start()
    assert len(kubelet.expect(RDMA, everything).lists) == 1
    host.remove_hca("vf2")
    kubelet.expect(RDMA, ["vf0", "vf1", "alone"], ["vf2"])


def test_a_flapping_port_is_unhealthy_once_until_it_has_been_steady(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    config = "[[rdma]]\nlink.flaps = {{ count = 2, hold = {} }}"
    daemon.start(config.format(600), recover_after=600)
    plugin = kubelet.expect(RDMA, ["mlx5_0"])
    host.set_state("mlx5_0", "DOWN")
    kubelet.expect(RDMA, [], ["mlx5_0"])
    host.set_state("mlx5_0", "ACTIVE")
    daemon.wait_status("devices", "mlx5_0", lambda d: "recovering" in d["reason"])
    host.set_state("mlx5_0", "DOWN")
    daemon.wait_log("mlx5_0", "port 1 is flapping")
    daemon.reload(config.format(600), recover_after=0)
    daemon.wait_log("reloaded")
    for state in ["ACTIVE", "DOWN"] * 8 + ["ACTIVE"]:
        host.set_state("mlx5_0", state)
        up = state == "ACTIVE"
        daemon.wait_status("devices", "mlx5_0", lambda d: ("link" in d["details"]) == up)  # noqa: B023
    pid = daemon.worker_pid("rdma/0000:10:00")
    os.kill(pid, signal.SIGKILL)
    daemon.wait_status(
        "workers", "rdma/0000:10:00", lambda w: w["restarts"] and w["state"] == "running"
    )
    assert "flapping" in kubelet.refusal(RDMA, "mlx5_0")
    assert (
        len(plugin.lists) == 2
        and daemon.log.count("rdma: mlx5_0 is Unhealthy: port 1 is flapping") == 1
    )


def test_drops_between_polls_count_as_flaps_and_the_hold_ends(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    daemon.start("[[rdma]]\nlink.flaps.hold = 1")
    plugin = kubelet.expect(RDMA, ["mlx5_0"])
    put(host.port("mlx5_0") / "counters/link_downed", 3)
    kubelet.wait(lambda: len(plugin.lists) == 3, "a failure and a recovery")
    assert "flapping" in daemon.wait_log("mlx5_0 is Unhealthy")


def test_counters_warn_or_fail_by_their_rise(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    counters = host.port("mlx5_0") / "counters"
    put(counters / "symbol_error", 5000)
    daemon.start(
        '[[rdma]]\nlink.counters.symbol_error = { rise = 10, window = 2, action = "fail" }'
    )
    plugin = kubelet.expect(RDMA, ["mlx5_0"])
    put(counters / "local_link_integrity_errors", 1)
    daemon.wait_log("warning", "mlx5_0", "local_link_integrity_errors rose")
    assert len(plugin.lists) == 1
    put(counters / "symbol_error", 5010)
    kubelet.wait(lambda: len(plugin.lists) == 3, "a failure and a recovery")
    assert "symbol_error rose by 10" in daemon.wait_log("mlx5_0 is Unhealthy")


def test_counters_that_cannot_be_read_are_left_alone(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    counters = host.port("mlx5_0") / "counters"
    put(counters / "symbol_error", "N/A (no PMA)")
    (counters / "link_downed").unlink()
    (counters / "link_downed").symlink_to("/proc/self/ns/mnt")  # Reading it gives EINVAL.
    daemon.start(deadline=600)
    kubelet.expect(RDMA, ["mlx5_0"])
    for name in ("symbol_error", "link_downed"):
        block(counters / name)  # Another read would hang the worker for good.
    for rate in (100, 200):
        put(host.port("mlx5_0") / "rate", f"{rate} Gb/sec")
        link = f"{rate} Gb/s"
        daemon.wait_status("devices", "mlx5_0", lambda d: d["details"]["link"] == link)  # noqa: B023


def test_a_removed_vf_stays_failed_when_another_card_takes_its_node(daemon, kubelet, host):
    host.add_hca("pf0", PF)
    host.add_hca("vf0", "0000:10:00.2", pf=PF, uverbs=7)
    host.add_hca("pf1", "0000:20:00.0")
    daemon.start()
    kubelet.expect(RDMA, ["pf0", "vf0", "pf1"])
    host.remove_hca("vf0")
    kubelet.expect(RDMA, ["pf0", "pf1"], ["vf0"])
    host.add_hca("vf1", "0000:20:00.2", pf="0000:20:00.0", uverbs=7)
    host.add_hca("vf2", "0000:10:00.3", pf=PF, uverbs=9)  # Shows that the card was surveyed anew.
    kubelet.expect(RDMA, ["pf0", "pf1", "vf1", "vf2"], ["vf0"])


def test_vfs_stay_selected_when_their_pfs_netdev_moves_into_a_pod(daemon, kubelet, host):
    host.add_hca("pf", "0000:3b:00.0", netdevs=["eth0"])
    host.add_hca("vf0", "0000:3b:00.2", pf="0000:3b:00.0")
    daemon.start('[[rdma]]\nmaster = "eth0"')
    kubelet.expect(RDMA, ["vf0"])
    host.remove_netdev("eth0")
    host.add_hca("vf1", "0000:3b:00.3", pf="0000:3b:00.0")
    daemon.wait_status("skipped", "vf1")
    assert daemon.wait_status("devices", "vf0")["healthy"]
    daemon.reload('[[rdma]]\nmaster = "3B:00.0"')
    kubelet.expect(RDMA, ["vf0", "vf1"])


def test_a_counters_action_can_be_set_alone(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    daemon.start('[[rdma]]\nlink.counters.symbol_error.action = "fail"')
    kubelet.expect(RDMA, ["mlx5_0"])
    put(host.port("mlx5_0") / "counters/symbol_error", 500)
    assert "rose by 121 or more within 3600 s" in daemon.wait_log("mlx5_0 is Unhealthy")
