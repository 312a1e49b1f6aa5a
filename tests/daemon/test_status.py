"""`status` and `wait`."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress
from itertools import groupby

import pytest

from tests.kit.daemon import COMMAND
from tests.kit.host import put
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"


@pytest.fixture
def config(folder, host, kubelet):
    host.add_hca("mlx5_0", "0000:10:00.0", numa=1)
    host.add_hca("mlx5_1", "0000:11:00.0")
    host.add_cpus()
    put(folder / "pools.yaml", "pools: {shared: {cpus: 0-3}, exclusive: {cpus: 4-5}}")
    kubelet.serve_pod_resources()
    node = f'[node]\nkubelet_root = "{kubelet.root}"'
    return f'[[rdma]]\nslots = 4\n[cpu]\npool_files = "{folder}/pools.yaml"\n{node}'


def test_the_table_and_the_exit_codes(daemon, kubelet, host, config):
    absent = daemon.cli("status")
    assert absent.returncode == 3 and "no daemon listens" in absent.stderr
    kubelet.pods = {
        f"research-team/a-long-training-job-name-{n}": {RDMA: [f"mlx5_0::{n}"]} for n in range(3)
    }
    daemon.start(config)
    assert daemon.cli("wait").returncode == 0
    result = daemon.cli("status", env={"FORCE_COLOR": "1"})
    lines = result.stdout.splitlines()
    assert result.returncode == 0 and max(map(len, lines)) <= 100 and "\x1b" not in result.stdout
    assert "tencent.com/rdma: 8 of 8 Healthy, registered" in lines
    row = next(line.split() for line in lines if "mlx5_0" in line)
    pid = str(daemon.worker_pid("rdma/0000:10:00"))
    assert row[:3] + row[4:10] == ["mlx5_0", "x4", "Healthy", "1", "400", "Gb/s", "sysfs", pid, "0"]
    assert row[10].startswith("research-team/a-long") and "cpu0-3" in result.stdout
    assert "cpu2" in daemon.cli("status", "--all").stdout

    for name, healthy, code in (("mlx5_0", 4, 1), ("mlx5_1", 0, 2)):
        host.set_state(name, "INIT")
        daemon.wait_status("resources", RDMA, lambda r: r["healthy"] == healthy)  # noqa: B023
        result = daemon.cli("status")
        assert result.returncode == code
        line = f"  {name}: port 1 INIT: no subnet manager? (remedy: inspect)"
        assert line in result.stdout.splitlines()


def test_json_and_one_devices_history(daemon, kubelet, host, config):
    kubelet.pods = {"ml/train": {RDMA: ["mlx5_0::3"], "cmss.cn/shared": ["17"]}}
    daemon.start(config)
    for state, healthy in (("ACTIVE", True), ("DOWN", False), ("ACTIVE", True)):
        host.set_state("mlx5_0", state)
        daemon.wait_status("devices", "mlx5_0", lambda d: d["healthy"] == healthy)  # noqa: B023
    pods = {
        d["name"]: d["pods"] for d in json.loads(daemon.cli("status", "--json").stdout)["devices"]
    }
    assert [name for name in pods if pods[name] == ["ml/train"]] == [
        "cpu0",
        "cpu1",
        "cpu2",
        "cpu3",
        "mlx5_0",
    ]
    (device,) = json.loads(daemon.cli("status", "0000:10:00.0", "--json").stdout)["devices"]
    # A probe that meets the change of state can give one more reason for the fault.
    healths = groupby(change["healthy"] for change in device["history"])
    assert [healthy for healthy, _ in healths] == [True, False, True]
    text = daemon.cli("status", "mlx5_0").stdout
    assert "Unhealthy  port 1 DOWN" in text and "/dev/infiniband/uverbs0" in text
    assert "did you mean 'mlx5_0'" in daemon.cli("status", "mlx50").stderr
    assert "no device is called" in daemon.cli("status", os.fsdecode(b"\xff")).stderr


def test_it_says_why_a_resource_is_not_registered_while_workers_are_frozen(daemon, kubelet, config):
    kubelet.stop()
    daemon.start(config, deadline=600)
    daemon.wait_log(RDMA, "not registered")
    for worker in daemon.status()["workers"]:
        os.kill(daemon.worker_pid(worker["name"]), signal.SIGSTOP)
    result = daemon.cli("status")
    assert result.returncode == 2 and "not registered: no kubelet listens" in result.stdout


def test_watch_writes_each_change_to_a_pipe(daemon, kubelet, host, config):
    daemon.start(config)
    kubelet.plugin(RDMA)
    command = [COMMAND, "status", "--watch", "--json", "--run-dir", daemon.run_dir]
    # A shell that runs the tests in the background has them ignore SIGINT.
    with subprocess.Popen(["env", "--default-signal", *command], stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["pid"] == daemon.process.pid
        host.set_state("mlx5_1", "DOWN")
        next(line for line in watch.stdout if b"port 1 DOWN" in line)
        watch.send_signal(signal.SIGINT)
    assert watch.returncode == 130


def test_a_terminal_gets_colour(daemon, kubelet, config):
    daemon.start(config)
    kubelet.plugin(RDMA)
    ours, theirs = pty.openpty()
    command = [COMMAND, "status", "--run-dir", daemon.run_dir]
    with subprocess.Popen(command, stdout=theirs, env={"TERM": "xterm"}):
        os.close(theirs)
        output = b""
        with suppress(OSError):  # How a terminal says that its other end is closed.
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert b"\x1b[32mHealthy" in output


def test_wait(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0", states=["INIT"])
    kubelet.stop()
    command = [COMMAND, "wait", RDMA, "--run-dir", daemon.run_dir]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as wait:
        assert "no daemon listens" in wait.stderr.readline()
        daemon.start()
        next(line for line in wait.stderr if "no kubelet listens" in line)
        kubelet.start()
        next(line for line in wait.stderr if "has no Healthy device" in line)
        assert daemon.cli("wait", RDMA, "--any-health").returncode == 0
        late = daemon.cli("wait", "a.io/other", "--timeout", "0")
        assert late.returncode == 1 and "a.io/other is not served" in late.stderr
        host.set_state("mlx5_0", "ACTIVE")
        assert wait.wait() == 0


def test_many_devices_with_slots_are_folded(daemon, host, kubelet):
    host.add_hca("pf", "0000:10:00.0")
    for n in range(18):
        host.add_hca(f"vf{n}", f"0000:11:{n:02x}.0", pf="0000:10:00.0")
    daemon.start("[[rdma]]\nslots = 2")
    kubelet.plugin("tencent.com/rdma")
    # Their ages can differ for a moment.
    wait_for(lambda: "vf0-17 x2" in daemon.cli("status").stdout, "one row for the VFs")


def test_a_held_card_that_has_gone_still_alarms_after_a_restart(daemon, kubelet, host):
    host.add_hca("gone", "0000:70:00.0")
    host.add_hca("kept", "0000:71:00.0")
    kubelet.serve_pod_resources()
    daemon.start(f'[[rdma]]\n[node]\nkubelet_root = "{kubelet.root}"', boot_hold=0)
    daemon.wait_probed()
    kubelet.admit("ml/train", "tencent.com/rdma", "gone")
    daemon.wait_status("devices", "gone", lambda row: row["pods"])
    daemon.stop()
    host.remove_hca("gone")
    daemon.start()
    daemon.wait_problem("device", "gone is gone from the node, and pod ml/train still holds it")
    shown = daemon.cli("status", "gone")
    assert shown.returncode == 2 and "gone from the node" in shown.stdout
    assert daemon.cli("drain", "gone").returncode == 0
    assert not daemon.status()["problems"] and daemon.cli("status", "gone").returncode == 0
