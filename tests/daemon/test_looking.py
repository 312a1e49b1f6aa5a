"""`discover`, `check` and `try`, none of which needs a daemon."""

import fcntl
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.kit.daemon import COMMAND
from tests.kit.host import block, put
from tests.kit.troubles import site


def test_discover_groups_by_numa_node_and_explains_the_rest(daemon, kubelet, host, folder):
    kubelet.stop()
    host.add_hca("mlx5_0", "0000:10:00.0", numa=1)
    host.add_hca("mlx5_1", "0000:11:00.0")
    host.add_hca("rxe0")
    host.add_cpus()
    put(folder / "p.yaml", "pools: {default: {cpus: 0-1}, exclusive: {cpus: 3-4}}")
    daemon.configure(f'[[rdma]]\nexclude.names = "mlx5_1"\n[cpu]\npool_files = "{folder}/p.yaml"')
    result = daemon.cli("discover")
    assert result.returncode == 0
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    places = [row for row in rows if "NUMA node" in row]
    assert places == [
        "NUMA node 0, cmss.cn/exclusive",
        "NUMA node 1, cmss.cn/exclusive",
        "NUMA node 1, tencent.com/rdma",
        "No NUMA node, tencent.com/rdma",
    ]
    assert rows[rows.index(places[2]) + 2].startswith(
        "mlx5_0 Healthy mlx5_0 /dev/infiniband/uverbs0"
    )
    assert {"mlx5_1 tencent.com/rdma: excluded", "cpu2,5-15 in no pool"} <= set(rows)
    assert not daemon.run_dir.exists() and not daemon.state_dir.exists()


def test_a_hung_device_cannot_hang_discover(daemon, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")
    block(host.port("mlx5_0") / "state")
    daemon.configure(deadline=2)
    result = daemon.cli("discover", "--json")
    hung, good = json.loads(result.stdout)["devices"]
    assert result.returncode == 1 and "hung" in hung["reason"] and good["healthy"]


def test_check_names_a_hung_device_and_does_not_blame_the_config(daemon, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    block(host.port("mlx5_0") / "state")
    daemon.configure(deadline=2)
    result = daemon.cli("check")
    assert result.returncode == 2 and "ok      config" in result.stdout
    assert "error   mlx5_0: worker rdma/0000:10:00 hung" in result.stdout


@pytest.mark.parametrize("after_a_daemon", [True, False])
def test_no_look_adds_to_two_stuck_processes(daemon, kubelet, host, folder, after_a_daemon):
    """Here the test holds the two locks; the guest's tests have real workers in state D."""
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.configure(deadline=2)
    if after_a_daemon:
        daemon.start().worker_pid("rdma/0000:10:00")
        daemon.stop()
    assert daemon.cli("discover").returncode == 0
    (lock,) = folder.glob("**/workers/*10*.0")
    with ExitStack() as stuck:
        for path in (lock, lock.with_suffix(".1")):
            fcntl.flock(stuck.enter_context(open(path, "a")), fcntl.LOCK_EX)
        findings = json.loads(daemon.cli("check", "--json").stdout)["findings"]
    (error,) = (finding for finding in findings if finding["level"] == "error")
    assert error["subject"] == "mlx5_0" and "stuck in the kernel" in error["message"]


def test_looks_beside_each_other_and_a_daemon_find_no_fault(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(deadline=2).worker_pid("rdma/0000:10:00")
    with ThreadPoolExecutor() as pool:
        assert [each.returncode for each in pool.map(daemon.cli, ["discover"] * 4)] == [0] * 4


def test_check_passes_a_good_node(daemon, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.configure()
    result = daemon.cli("check")
    assert result.returncode == 0
    for start in ("ok      config", "ok      kubelet", "ok      modules: rdma_ucm", "inotify"):
        assert start in result.stdout


def test_check_gives_each_finding_a_fix(daemon, kubelet, host, folder):
    kubelet.stop()
    host.add_hca("mlx5_0", "0000:10:00.0")
    (host.nodes / "rdma_cm").unlink()
    host.add_cpus()
    put(folder / "p.yaml", "pools:\n  exclusive:\n    cpus: 3-40")
    put(kubelet.root / "cpu_manager_state", '{"policyName": "static"}')
    daemon.configure(f"""
        [[rdma]]
        slots = 900000
        [cpu]
        pool_files = "{folder}/p.yaml"
        nri_socket = "{folder}/nri.sock"
        [node]
        kubelet_root = "{kubelet.root}"
        [control]
        group = "no-such-group"
    """)
    result = daemon.cli("check", "--json")
    bad = [finding for finding in json.loads(result.stdout)["findings"] if finding["level"] != "ok"]
    assert result.returncode == 2 and all(finding["fix"] for finding in bad)
    text = "\n".join(f"{finding['message']} {finding['fix']}" for finding in bad)
    wanted = ["p.yaml:2", "set slots to", "modprobe rdma_ucm", "kubelet.sock", "static", "nri.sock"]
    assert [words for words in (*wanted, "groupadd") if words not in text] == []


def test_a_bad_config_stops_each_command_with_one_line(daemon):
    daemon.configure("[[rdma]]\nslot = 2")
    for command in ("run", "discover", "check"):
        result = daemon.cli(command)
        wrong = f"{daemon.config}: rdma.slot: unknown key; did you mean 'slots'?"
        assert result.returncode == 2 and wrong in (result.stderr or result.stdout).splitlines()[0]


def test_try_shows_a_hang_and_a_recovery(host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_cpus(4)
    result = subprocess.run(
        [COMMAND, "try", "--host-root", host.root], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    story = [
        "EXCLUSIVE_CPUS=2",
        "rdma still answers",
        "cpu2 Unhealthy",
        "cpu2 Healthy.",
        "deadline",
    ]
    places = [result.stdout.index(words) for words in story]
    assert places == sorted(places)


def test_try_says_in_one_line_why_a_host_root_is_of_no_use(host):
    put(online := host.sys / "devices/system/cpu/online", "all")
    for root, wrong in (host.root, "online: 'all' is not a CPU"), (online, "Not a directory"):
        command = [COMMAND, "try", "--host-root", root]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 2 and wrong in result.stderr.splitlines()[0]


def test_output_survives_a_chatty_library_and_an_ascii_locale(daemon, host, folder):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_cpus()
    put(folder / "p.yaml", "pools: {größe: {cpus: 1}}")
    daemon.configure(f'[[rdma]]\n[cpu]\npool_files = "{folder}/p.yaml"')
    chatter = "import os; os.register_at_fork(after_in_child=lambda: os.write(1, b'banner'))"
    env = site(folder, chatter) | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    result = daemon.cli("discover", "--json", env=env)
    assert "pool größe" in str(json.loads(result.stdout)["skipped"]) and "banner" in result.stderr
    assert "pool gr\\xf6\\xdfe" in daemon.cli("discover", env=env).stdout


def test_a_device_has_attributes_and_a_place(daemon, host):
    pf, vf = "0000:00:01.0/0000:0e:00.0/0000:10:00.0", "0000:00:01.0/0000:0e:00.0/0000:10:00.2"
    host.add_hca("mlx5_0", pf, numa=1)
    host.add_hca("mlx5_1", vf, pf=pf, numa=1, device="101e")
    daemon.configure()
    first, second = json.loads(daemon.cli("discover", "--json").stdout)["devices"]
    assert first["pcie_path"] == second["pcie_path"] == ["pci0000:00", *pf.split("/")]
    assert (first["parent"], second["parent"]) == ("", "0000:10:00.0")
    assert second["attributes"] == {
        **{"pci_address": "0000:10:00.2", "vendor": "15b3", "device_id": "101e"},
        **{"driver": "mlx5_core", "link_layer": "InfiniBand", "rate_gbps": 400},
    }
