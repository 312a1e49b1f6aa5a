"""What happens when a device fails: hooks, and a history that lasts."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from devwarden.proto import control
from tests.kit.daemon import alive
from tests.kit.host import STATES, block, put
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
BOTH = ["mlx5_0", "mlx5_1"]
CARDS = '[[rdma]]\nlink.flaps.action = "off"\n'


class Recorder:
    """A hook that keeps what it is told."""

    def __init__(self, folder):
        self.file = folder / "events"
        self.file.touch()
        self.table = hook("/bin/sh", "-c", f"cat >>{self.file}")

    def events(self):
        return [json.loads(line) for line in self.file.read_text().split("\n")[:-1]]

    def expect(self, *wanted):
        """All its events so far, each as "kind device"."""
        wait_for(lambda: len(self.events()) >= len(wanted), f"the events {wanted}")
        assert [f"{each['event']} {each['device']}" for each in self.events()] == list(wanted)
        return self.events()[-1]


def hook(*command, **keys):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return f"[[hooks]]\ncommand = {json.dumps(list(map(str, command)))}\n{''.join(lines)}"


def start(daemon, config=None, **health):
    daemon.start(config, **health)
    wait_for(lambda: daemon.status()["ready"], "the daemon to be ready")


def reasons(daemon, name):
    (device,) = json.loads(daemon.cli("status", "--json", name).stdout)["devices"]
    return [change["reason"].partition(":")[0] for change in device["history"]]


@pytest.fixture
def recorder(folder, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")
    return Recorder(folder)


def test_a_hook_and_the_log_get_the_device_the_reason_and_the_pods(daemon, kubelet, host, recorder):
    kubelet.serve_pod_resources()
    start(daemon, f'{CARDS}{recorder.table}[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.admit("ml/train", RDMA, "mlx5_0")
    daemon.wait_status("devices", "mlx5_0", lambda row: row["pods"])
    host.set_state("mlx5_0", "DOWN")
    event = recorder.expect("failed mlx5_0")
    assert (event["key"], event["resources"]) == ("0000:10:00.0", [RDMA])
    assert event["reason"].startswith("port 1 DOWN")
    assert [(each["pod"], each["container"]) for each in event["pods"]] == [("ml/train", "main")]
    daemon.wait_log("mlx5_0 is Unhealthy: port 1 DOWN", "(held by ml/train)")
    host.set_state("mlx5_0", "ACTIVE")
    assert recorder.expect("failed mlx5_0", "recovered mlx5_0")["reason"] == ""

    # Pulling the cable of a drained card is no failure, unless it is still out afterwards.
    recorder.file.write_text("")
    reason = '$(touch pwned); `x` "\n'
    daemon.cli("drain", "mlx5_1", "--reason", reason)
    event = recorder.expect("drained mlx5_1")
    assert (event["reason"], event["pods"]) == (f"drained: {reason}", [])
    host.set_state("mlx5_1", "DOWN")
    host.set_state("mlx5_0", "DOWN")
    recorder.expect("drained mlx5_1", "failed mlx5_0")
    daemon.cli("undrain", "mlx5_1")
    recorder.expect("drained mlx5_1", "failed mlx5_0", "undrained mlx5_1", "failed mlx5_1")


def test_what_is_normal_runs_no_hook(daemon, kubelet, host, recorder):
    host.add_hca("uncabled", "0000:12:00.0")
    host.set_state("uncabled", "DOWN")
    start(daemon, CARDS + recorder.table)
    kubelet.admit("ml/train", RDMA, "mlx5_0")
    # A held card that waits for its pod in another resource, and a port's first cable.
    daemon.reload(f'{CARDS}resource = "a.io/new"\n{recorder.table}')
    daemon.wait_reason("mlx5_0", "still held")
    host.set_state("uncabled", "ACTIVE")
    daemon.wait_status("devices", "uncabled", lambda row: row["healthy"])
    kubelet.end("ml/train")
    kubelet.expect("a.io/new", [*BOTH, "uncabled"])

    # A link that is late in a boot, and a worker that is slow to start.
    daemon.stop()
    host.reboot("second")
    host.set_state("mlx5_1", "DOWN")
    daemon.start()
    daemon.wait_reason("mlx5_1", "DOWN")
    host.set_state("mlx5_1", "ACTIVE")
    wait_for(lambda: daemon.status()["ready"], "the end of the boot hold")
    daemon.stop()
    host.reboot("third")
    block(host.port("mlx5_1") / "state")
    start(daemon, CARDS + recorder.table, deadline=600, boot_hold=0)
    daemon.wait_reason("mlx5_1", "has not finished its first probe")
    host.set_state("mlx5_0", "DOWN")
    recorder.expect("failed mlx5_0")


def test_a_failure_is_told_once_even_if_it_came_while_the_node_was_down(daemon, host, recorder):
    start(daemon, CARDS + recorder.table, boot_hold=0)
    host.set_state("mlx5_0", "DOWN")
    recorder.expect("failed mlx5_0")
    daemon.stop()
    host.reboot("second")
    host.set_state("mlx5_1", "DOWN")
    daemon.start()
    recorder.expect("failed mlx5_0", "failed mlx5_1")


def test_a_hung_hook_delays_nothing_and_is_killed_whole(daemon, kubelet, host, recorder, folder):
    hangs = hook("/bin/sh", "-c", f"while [ -e {folder} ]; do sleep 0.2; done", timeout=9999)
    script = f"sleep 9999 & echo $! >{folder}/child; echo last words; wait"
    start(daemon, CARDS + hangs + recorder.table + hook("/bin/sh", "-c", script, timeout=1))
    host.set_state("mlx5_0", "DOWN")
    recorder.expect("failed mlx5_0")
    host.set_state("mlx5_1", "DOWN")
    kubelet.expect(RDMA, [], BOTH)
    recorder.expect("failed mlx5_0", "failed mlx5_1")
    daemon.wait_problem("hook", "mlx5_1 failed, was killed at its timeout of 1 s: last words")
    wait_for(lambda: not alive(int((folder / "child").read_text())), "its child to be killed")
    assert not any(worker["restarts"] for worker in daemon.status()["workers"])

    # Its timeout holds even when the daemon has gone.
    (folder / "child").write_text("")
    host.set_state("mlx5_0", "ACTIVE")
    child = int(wait_for((folder / "child").read_text, "the next run"))
    daemon.stop(signal.SIGKILL)
    wait_for(lambda: not alive(child), "its child to be killed")


def test_a_hook_that_fails_is_a_problem_until_it_works(daemon, host, recorder, folder):
    program = folder / "my hook"
    start(daemon, CARDS + hook(program, " $HOME ", events=["Failed"]))
    daemon.wait_problem("hook", "there is no program")
    assert "no shell is used" in daemon.cli("check").stdout
    put(program, '#!/bin/sh\nyes | head -c 9999998; echo "[$1]" $PYTHONPATH >&2; exit 3')
    daemon.wait_problem("hook", "is not executable")
    program.chmod(0o755)
    host.set_state("mlx5_0", "DOWN")
    assert daemon.wait_problem("hook", "exited with 3").endswith(": [ $HOME ]")
    program.write_text(f"#!/bin/sh\ncat >>{recorder.file}")
    host.set_state("mlx5_0", "ACTIVE")
    daemon.wait_status("devices", "mlx5_0", lambda row: row["healthy"])
    host.set_state("mlx5_1", "DOWN")
    recorder.expect("failed mlx5_1")
    wait_for(lambda: not daemon.problems("hook"), "the problem to clear")


def test_no_event_is_lost_in_a_burst_or_with_its_worker(daemon, host, recorder, folder):
    host.add_cpus(64, threads=1)
    put(folder / "pools.yaml", "pools: {exclusive: {cpus: 10-63}}")
    start(daemon, f'{recorder.table}[cpu]\npool_files = "{folder}/pools.yaml"')
    os.kill(daemon.worker_pid("hook/sh"), signal.SIGKILL)
    daemon.cli("drain", "--all")
    recorder.expect(*(f"drained cpu{number}" for number in range(10, 64)))


def test_the_history_is_bounded_and_follows_the_card_through_a_reboot(daemon, host, recorder):
    start(daemon, CARDS)
    for _ in range(30):
        for command in ("drain", "undrain"):
            control.ask(str(daemon.run_dir), control.Request(command, ("mlx5_0",)))
    for state in ("DOWN", "ACTIVE"):
        # A probe between the writes of a port's two states would add a change with another reason.
        put(host.port("mlx5_0") / "state", STATES[state])
        daemon.wait_status(
            "devices", "mlx5_0", lambda row, s=state: row["healthy"] == (s != "DOWN")
        )
    daemon.stop()
    host.rename_hca("mlx5_0", "ibp16s0")
    host.reboot("second")
    start(daemon)
    assert reasons(daemon, "ibp16s0") == ["drained", ""] * 24 + ["port 1 DOWN", ""]
    assert reasons(daemon, "mlx5_1") == [""]


@pytest.mark.parametrize("disk_hangs", [False, True])
def test_a_version_1_history_opens_whole(daemon, host, recorder, disk_hangs):
    daemon.state_dir.mkdir()
    stored = Path(
        shutil.copy(Path(__file__).with_name("state-v2") / "history.json", daemon.state_dir)
    )
    with hung(*[stored] * disk_hangs):
        start(daemon, CARDS + recorder.table)
    wanted = ["", "port 1 DOWN", "drained", ""]
    wait_for(lambda: reasons(daemon, "mlx5_0") == wanted, "the stored history")
    if not disk_hangs:
        recorder.expect("undrained mlx5_0", "recovered mlx5_0")
    daemon.stop()
    kept = json.loads(stored.read_text())["data"]
    assert len(kept["0000:10:00.0"]["changes"]) == 4 and kept["GPU-gone"]["failed"]
