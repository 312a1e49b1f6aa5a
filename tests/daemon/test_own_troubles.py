"""A stalled log, a pause or a busy CPU is devwarden's trouble, and no device's."""

import os
import signal
import time

import pytest

from tests.daemon.test_crashes import FAIL_TO_JUDGE_A_FAULT
from tests.kit.daemon import descendants
from tests.kit.troubles import crowded, fill, paused, site
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
BOTH = ["mlx5_0", "mlx5_1"]
FIRST = "rdma/0000:10:00"
# Runs in each probe of the first card's worker.
IN_EACH_PROBE = """
import os, time

def hook():
    from devwarden.workers.rdma.adapter import AdapterWorker
    probe = AdapterWorker.probe

    def probe_after(self):
        if self.spec.adapter == "0000:10:00":
            {}
        return probe(self)

    AdapterWorker.probe = probe_after

os.register_at_fork(after_in_child=hook)
"""


@pytest.fixture(autouse=True)
def two_hcas(host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")


@pytest.fixture
def journal(folder):
    """A full pipe that nobody reads."""
    os.mkfifo(folder / "journal")
    with open(folder / "journal", "r+b", buffering=0) as pipe:
        fill(folder / "journal")
        yield pipe


def counts(daemon):
    return {(worker["restarts"], worker["hangs"]) for worker in daemon.status()["workers"]}


def show_a_fault(kubelet, host):
    host.set_state("mlx5_0", "DOWN")
    return kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0"])


def test_a_worker_is_replaced_while_nothing_reads_the_log(daemon, kubelet, host, journal):
    daemon.start(stderr=journal)
    kubelet.expect(RDMA, BOTH)
    os.kill(daemon.worker_pid(FIRST), signal.SIGKILL)
    daemon.wait_status("workers", FIRST, lambda w: w["restarts"] and w["state"] == "running")
    assert len(show_a_fault(kubelet, host).lists) == 2
    assert counts(daemon) == {(0, 0), (1, 0)}
    assert daemon.stop() == 0


def test_a_chatty_library_waits_for_no_log_and_its_lines_stay_text(
    daemon, kubelet, host, folder, journal
):
    flood = folder / "flood"
    flood.touch()
    chatter = (
        f"os.write(2, b'libibverbs: \\x1b[2J\\n' * (4000 if os.path.exists('{flood}') else 0))"
    )
    daemon.start(stderr=journal, env=site(folder, IN_EACH_PROBE.format(chatter)))
    kubelet.expect(RDMA, BOTH)
    for _ in range(2):
        show_a_fault(kubelet, host)
        host.set_state("mlx5_0", "ACTIVE")
        kubelet.expect(RDMA, BOTH)
    assert counts(daemon) == {(0, 0)}
    flood.unlink()
    log = b""
    while b"lines were dropped" not in log[-70000:]:
        log += journal.read(1 << 16)
    assert b"libibverbs: \\x1b[2J\n" in log


def test_a_daemon_that_fails_exits_while_nothing_reads_the_log(
    daemon, kubelet, host, folder, journal
):
    daemon.start(stderr=journal, env=site(folder, FAIL_TO_JUDGE_A_FAULT))
    kubelet.expect(RDMA, BOTH)
    host.set_state("mlx5_0", "DOWN")
    assert daemon.process.wait(30) == 1


@pytest.mark.parametrize("whole_service", [True, False])
def test_a_pause_changes_nothing(daemon, kubelet, host, whole_service):
    daemon.start(interval=1)
    kubelet.expect(RDMA, BOTH)
    pid = daemon.process.pid
    with paused(*descendants(pid) if whole_service else ()):
        with paused(pid):
            time.sleep(7)  # The fault itself.
        assert not daemon.status()["problems"]
    assert len(show_a_fault(kubelet, host).lists) == 2
    assert counts(daemon) == {(0, 0)}


def test_a_starved_worker_is_not_taken_for_a_hung_one(daemon, kubelet, host, folder):
    """One busy loop starves a worker of the lowest priority, and leaves the other tests alone."""
    work = "sum(range(5_000_000 if os.sched_getscheduler(0) == os.SCHED_IDLE else 0))"
    daemon.start(deadline=2, env=site(folder, IN_EACH_PROBE.format(work)))
    kubelet.expect(RDMA, BOTH)
    pid = daemon.worker_pid(FIRST)
    with crowded(pid, loops=1):
        os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
        daemon.wait_problem("worker", f"{FIRST} is starved of CPU")
        assert counts(daemon) == {(0, 0)}
        os.kill(pid, signal.SIGKILL)  # Only root could give it its priority back.
    assert len(show_a_fault(kubelet, host).lists) == 2
    assert not daemon.problems("worker")


def test_a_worker_that_spins_is_hung(daemon, kubelet, folder):
    spin = f"while os.path.exists('{folder}/spin'): pass"
    daemon.start(deadline=2, env=site(folder, IN_EACH_PROBE.format(spin)))
    kubelet.expect(RDMA, BOTH)
    (folder / "spin").touch()
    daemon.wait_reason("mlx5_0", "hung")
    (folder / "spin").unlink()
    kubelet.expect(RDMA, BOTH)


def test_a_group_lookup_that_hangs_holds_up_neither_a_reload_nor_a_stop(daemon, kubelet, folder):
    hang = "import grp, threading; grp.getgrnam = lambda _: threading.Event().wait()"
    daemon.start('control.group = "ldap"', env=site(folder, hang))
    kubelet.expect(RDMA, BOTH)
    daemon.wait_problem("control", "looking up 'ldap' hangs")
    daemon.reload('[[rdma]]\nresource = "a.io/new"')
    kubelet.expect("a.io/new", BOTH)
    assert daemon.stop() == 0


def test_a_cdi_folder_that_hangs_does_not_keep_devices_from_the_kubelet(daemon, kubelet, folder):
    (folder / "cdi").mkdir()
    os.mkfifo(spec := folder / "cdi/devwarden.local-stuck.json")
    daemon.start(f'[cdi]\nenabled = true\ndir = "{folder}/cdi"')
    assert kubelet.allocate(RDMA, "mlx5_0").devices
    daemon.wait_problem("cdi", "the disk does not answer")
    spec.write_text("")

    def granted_by_name():
        return kubelet.allocate(RDMA, "mlx5_1").cdi_devices

    wait_for(granted_by_name, "a CDI name")
    assert not daemon.problems("cdi")
