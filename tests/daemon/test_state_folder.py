"""A state folder that hangs, or is removed."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit.host import put
from tests.kit.troubles import hung, paused, site
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
ALL = ["mlx5_0", "mlx5_1", "mlx5_2"]
FILES = {"config.json", "drains.json", "healthy.json", "history.json", "holds.json", "memos.json"}


@pytest.fixture(autouse=True)
def three_hcas(host):
    for number, name in enumerate(ALL):
        host.add_hca(name, f"0000:1{number}:00.0")


def drained(daemon):
    return sorted(drain["name"] for drain in daemon.status()["drains"])


def stored(daemon):
    data = json.loads((daemon.state_dir / "drains.json").read_text())["data"]
    return sorted(drain["name"] for drain in data)


def restart(daemon, how=signal.SIGKILL):
    daemon.stop(how)
    daemon.start()


@pytest.mark.parametrize("write_ends", [True, False])
def test_what_a_command_says_during_a_hang_is_true(daemon, kubelet, host, write_ends):
    daemon.start()
    kubelet.expect(RDMA, ALL)
    assert daemon.cli("drain", "mlx5_0").returncode == 0
    with hung(daemon.state_dir / ".drains.json.tmp"):
        first = daemon.cli("drain", "mlx5_1")
        assert first.returncode == 2 and "the outcome is unknown" in first.stderr
        with ThreadPoolExecutor() as pool:
            for later in pool.map(daemon.cli, ["drain", "undrain"], ["mlx5_2", "mlx5_0"]):
                assert later.returncode == 2 and "nothing was changed" in later.stderr
        host.set_state("mlx5_2", "DOWN")
        kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0", "mlx5_2"])
        if not write_ends:
            restart(daemon)
    wanted = ["mlx5_0", "mlx5_1"] if write_ends else ["mlx5_0"]
    wait_for(lambda: drained(daemon) == wanted, "the drains to be as on the disk")
    assert stored(daemon) == wanted
    daemon.wait_status("devices", "mlx5_2")
    assert daemon.cli("drain", "mlx5_2").returncode == 0
    restart(daemon)
    assert drained(daemon) == [*wanted, "mlx5_2"]


def test_a_drain_that_is_written_but_not_synced_says_so(daemon, kubelet, folder):
    code = """
import os, stat

def fsync(fd):
    if stat.S_ISDIR(os.fstat(fd).st_mode):
        raise OSError(5, "Input/output error")

os.fsync = fsync
"""
    daemon.start(env=site(folder, code))
    kubelet.expect(RDMA, ALL)
    result = daemon.cli("drain", "mlx5_0")
    assert result.returncode == 2 and "after a reboot is unknown" in result.stderr
    assert drained(daemon) == stored(daemon) == ["mlx5_0"]


def test_a_command_that_gets_no_answer_says_that_the_outcome_is_unknown(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, ALL)
    with paused(daemon.process.pid):
        result = daemon.cli("drain", "mlx5_0")
    assert result.returncode == 2 and "the outcome is unknown" in result.stderr


def test_a_write_that_hangs_is_reported_and_holds_up_no_other_file(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, ALL)
    with hung(daemon.state_dir / ".holds.json.tmp"):
        kubelet.allocate(RDMA, "mlx5_0")
        daemon.wait_problem("state", "holds.json cannot be written: the disk does not answer")
        assert daemon.cli("drain", "mlx5_1").returncode == 0
    wait_for(lambda: not daemon.problems("state"), "the problem to clear")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_removed_folder_is_written_again(daemon, kubelet, how):
    daemon.start()
    kubelet.admit("ml/train", RDMA, "mlx5_1")
    daemon.cli("drain", "mlx5_0")
    wait_for(lambda: {p.name for p in daemon.state_dir.iterdir()} == FILES, "every file")
    daemon.state_dir.rename(daemon.state_dir.with_name("removed"))
    if how == signal.SIGKILL:
        # Of the others, a write that was due anyway can come first, and says nothing.
        daemon.wait_log("drains.json was removed")
        wait_for(lambda: {p.name for p in daemon.state_dir.iterdir()} == FILES, "every file again")
    daemon.stop(how)
    assert {path.name for path in daemon.state_dir.glob("*.json")} == FILES
    assert drained(daemon.start()) == ["mlx5_0"]


def test_a_restart_during_a_hang_keeps_drains_and_holds(daemon, kubelet):
    daemon.start()
    kubelet.admit("ml/train", RDMA, "mlx5_1")
    daemon.cli("drain", "mlx5_0")
    daemon.stop()
    with hung(*daemon.state_dir.glob("*.json")):
        daemon.start('[[rdma]]\nresource = "a.io/new"')
        daemon.wait_log("waiting up to", "for the state folder")
        assert len(kubelet.expect("a.io/new", ["mlx5_2"], ["mlx5_0", "mlx5_1"]).lists) == 1
        daemon.wait_problem("state", "its copy from this boot is used")
        assert "nothing was changed" in daemon.cli("undrain", "mlx5_0").stderr
        assert "does not answer" in daemon.cli("discover").stdout
    wait_for(lambda: not daemon.problems("state"), "the folder to answer")
    assert daemon.cli("undrain", "mlx5_0").returncode == 0


def test_a_boot_during_a_hang_offers_only_what_is_held(daemon, kubelet, host, folder):
    host.add_cpus()
    put(folder / "pools.yaml", "pools: {exclusive: {cpus: 3}}")
    daemon.start(f'[[rdma]]\n[cpu]\npool_files = "{folder}/pools.yaml"')
    kubelet.expect("cmss.cn/exclusive", [3])
    daemon.wait_status("devices", "mlx5_0")
    daemon.cli("drain", "mlx5_0")
    kubelet.admit("ml/train", RDMA, "mlx5_1")
    daemon.stop()
    kubelet.restart()
    put(folder / "pools.yaml", "pools: [")
    host.reboot("second")
    shutil.rmtree(daemon.run_dir)
    with hung(*daemon.state_dir.glob("*.json")):
        daemon.start()
        daemon.wait_problem("state", "drains are unknown")
        assert len(kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0", "mlx5_2"]).lists) == 1
        assert all("it may be drained" in kubelet.refusal(RDMA, name) for name in ALL)
    kubelet.expect(RDMA, ["mlx5_1", "mlx5_2"], ["mlx5_0"])
    kubelet.expect("cmss.cn/exclusive", [3])
    assert stored(daemon) == ["mlx5_0"]


FAIL_TO_OPEN = """
import errno, os, sys

def hook(event, arguments):
    if event == "open" and str(arguments[0]).startswith("{0}/state/") and os.path.exists("{0}/bad"):
        raise OSError(errno.EIO, "Input/output error")

sys.addaudithook(hook)
"""


def test_a_disk_error_at_start_is_not_taken_for_a_missing_or_damaged_file(daemon, kubelet, folder):
    daemon.start()
    kubelet.expect(RDMA, ALL)
    daemon.cli("drain", "mlx5_0")
    daemon.stop()
    (folder / "bad").touch()
    daemon.start(env=site(folder, FAIL_TO_OPEN.format(folder)))
    daemon.wait_problem("state", "its copy from this boot is used")
    assert drained(daemon) == ["mlx5_0"]
    (folder / "bad").unlink()
    daemon.wait_log("has answered")
    assert daemon.cli("drain", "mlx5_1").returncode == 0
    assert stored(daemon) == ["mlx5_0", "mlx5_1"]


@pytest.mark.parametrize(("how", "left"), [(signal.SIGKILL, ["mlx5_0"]), (signal.SIGTERM, [])])
def test_only_after_an_orderly_stop_does_a_removal_clear_the_state(daemon, kubelet, how, left):
    daemon.start()
    kubelet.expect(RDMA, ALL)
    daemon.cli("drain", "mlx5_0")
    daemon.stop(how)
    shutil.rmtree(daemon.state_dir)
    assert drained(daemon.start()) == left
    daemon.stop()
    assert not left or stored(daemon) == left
