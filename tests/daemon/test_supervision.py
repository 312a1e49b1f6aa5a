"""Workers that hang, crash and talk nonsense."""

import fcntl
import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import msgpack
import pytest

from tests.kit.daemon import alive, stat, write_as_worker
from tests.kit.host import block, put
from tests.kit.kubelet import nodes
from tests.kit.troubles import site
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
BOTH = ["mlx5_0", "mlx5_1"]
FIRST, SECOND = "rdma/0000:10:00", "rdma/0000:11:00"


@pytest.fixture(autouse=True)
def two_hcas(host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")


def open_for_writing(fifo):
    with suppress(OSError):
        return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)


def replaced(daemon, name, pid):
    def running_anew(row):
        return row["state"] == "running" and row["pid"] != pid

    return daemon.wait_status("workers", name, running_anew)


def test_a_blocked_read_delays_no_other_device(daemon, kubelet, host):
    daemon.start(deadline=600)  # So that all of this happens during the hang.
    kubelet.expect(RDMA, BOTH)
    pid = daemon.worker_pid(FIRST)
    block(host.port("mlx5_0") / "state")

    # Only a FIFO with a reader can be opened so; the read then waits for data that never comes.
    writer = wait_for(lambda: open_for_writing(host.port("mlx5_0") / "state"), "the hang")
    host.set_state("mlx5_1", "DOWN")
    kubelet.expect(RDMA, ["mlx5_0"], ["mlx5_1"])
    host.set_state("mlx5_1", "ACTIVE")
    kubelet.expect(RDMA, BOTH)
    assert "/dev/infiniband/uverbs1" in nodes(kubelet.allocate(RDMA, "mlx5_1"))
    assert daemon.worker_pid(FIRST) == pid
    os.close(writer)


def test_a_hung_device_fails_at_the_deadline_and_recovers(daemon, kubelet, host):
    daemon.start(deadline=2)
    kubelet.expect(RDMA, BOTH)
    pid = daemon.worker_pid(FIRST)
    block(host.port("mlx5_0") / "state")
    kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0"])
    refusal = kubelet.refusal(RDMA, "mlx5_0")
    assert "mlx5_0 is Unhealthy" in refusal and "hung" in refusal
    assert "hung" in daemon.cli("status").stdout
    wait_for(lambda: not alive(pid), "the hung worker to be killed")
    daemon.wait_status("workers", FIRST, lambda row: row["hangs"] >= 2)
    put(host.port("mlx5_0") / "state", "4: ACTIVE")
    kubelet.expect(RDMA, BOTH)
    assert daemon.log.count("rdma: mlx5_0 is Unhealthy") == daemon.log.count("replacing it") == 1


def test_the_first_list_is_true_even_with_a_worker_hung_from_the_start(daemon, kubelet, host):
    host.add_hca("mlx5_2", "0000:12:00.0", states=["DOWN"])
    block(host.port("mlx5_0") / "state")
    daemon.start(deadline=600)
    first = kubelet.plugin(RDMA).lists[0][1]
    health = {device.id: device.health for device in first.devices}
    assert health == {"mlx5_0": "Unhealthy", "mlx5_1": "Healthy", "mlx5_2": "Unhealthy"}


def frame(content):
    body = msgpack.packb(content)
    return len(body).to_bytes(4, "big") + body


@pytest.mark.parametrize(
    "nonsense",
    [
        b"\0\0\0\4\xc1\xc1\xc1\xc1",
        b"\xff\xff\xff\xff",
        b"\0\0\0\x40half",
        frame(["Report", {"offers": [{"resource": 7}]}]),
        frame(["Facts", {"facts": {}}]),
    ],
    ids=["garbled", "oversized", "half-written", "wrong types", "wrong direction"],
)
def test_a_bad_message_costs_only_its_worker(daemon, kubelet, nonsense):
    daemon.start()
    plugin = kubelet.expect(RDMA, BOTH)
    pid, other = daemon.worker_pid(FIRST), daemon.worker_pid(SECOND)
    write_as_worker(daemon.process.pid, pid, nonsense)
    replaced(daemon, FIRST, pid)
    daemon.wait_log(FIRST, "broke its pipe")
    assert daemon.worker_pid(SECOND) == other
    assert len(plugin.lists) == 1


@pytest.mark.parametrize("victim", [FIRST, "rdma", "forkserver"])
def test_a_crash_is_invisible_to_the_kubelet(daemon, kubelet, host, victim):
    daemon.start(deadline=20)
    plugin = kubelet.expect(RDMA, BOTH)
    name = FIRST if victim == "forkserver" else victim
    pid = daemon.worker_pid(name)
    os.kill(int(stat(pid)[1]) if victim == "forkserver" else pid, signal.SIGKILL)
    assert replaced(daemon, name, pid)["restarts"] == 1
    host.set_state("mlx5_0", "DOWN")
    kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0"])
    assert len(plugin.lists) == 2


def test_a_worker_that_is_just_starting_dies_with_the_forkserver_too(daemon, kubelet, folder):
    gate = folder / "gate"
    os.mkfifo(gate)
    pause = f"lambda: open('{gate}').close()"
    hook = f"import os; os.register_at_fork(after_in_child={pause})"
    daemon.start("[[rdma]]", env=site(folder, hook))
    pid = daemon.wait_status("workers", "rdma", lambda worker: worker["pid"])["pid"]
    forkserver = int(stat(pid)[1])
    os.kill(forkserver, signal.SIGKILL)
    wait_for(lambda: stat(pid)[1:2] != [str(forkserver)], "the worker to be orphaned")
    with open(gate, "r+b", buffering=0):
        kubelet.expect(RDMA, BOTH)
    assert daemon.worker_pid("rdma") != pid


def test_no_third_process_joins_two_that_cannot_be_killed(daemon, kubelet):
    """Here the test holds the two locks; the guest's tests have real workers in state D."""
    daemon.start(deadline=2)
    kubelet.expect(RDMA, BOTH)
    daemon.stop()
    with ExitStack() as stuck:
        (seat,) = (daemon.run_dir / "workers").glob("*10*.0")
        for path in (seat, seat.with_suffix(".1")):
            fcntl.flock(stuck.enter_context(open(path, "a")), fcntl.LOCK_EX)
        daemon.start()
        assert daemon.wait_status("workers", FIRST, lambda w: w["state"] == "stuck")["pid"] is None
        kubelet.expect(RDMA, ["mlx5_1"])
    kubelet.expect(RDMA, BOTH)


def test_an_interval_above_the_deadline_is_no_hang(daemon, kubelet, host):
    daemon.start(interval=4, deadline=2)
    kubelet.expect(RDMA, BOTH)
    for state, good, bad in (("DOWN", ["mlx5_1"], ["mlx5_0"]), ("ACTIVE", BOTH, [])):
        host.set_state("mlx5_0", state)
        kubelet.expect(RDMA, good, bad)
    assert daemon.wait_status("workers", FIRST)["hangs"] == 0


def test_workers_have_names_no_grpc_and_one_capability(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    worker = Path(f"/proc/{daemon.worker_pid(FIRST)}")
    assert (worker / "cmdline").read_text().startswith(f"devwarden: {FIRST}")
    assert "cygrpc" in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert "cygrpc" not in (worker / "maps").read_text()
    effective = (worker / "status").read_text().partition("CapEff:")[2].split()[0]
    assert int(effective, 16) & ~(1 << 2) == 0
