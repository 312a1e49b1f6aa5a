"""The shipped unit under real systemd."""

import json
import re
from collections.abc import Iterator

import pytest

from tests.rigs import hung_folder
from tests.rigs.guest import CONFIG, RDMA, Guest
from tests.rigs.node import pod

SETTINGS = '[health]\nrecover_after = 0\ndeadline = 10\n[[rdma]]\nlink.flaps.action = "off"\n'
BOTH = ["rxe0", "rxe1"]
DAC_READ_SEARCH = 1 << 2


@pytest.fixture(scope="module", autouse=True)
def _two_hcas(guest: Guest) -> Iterator[None]:
    guest.add_hca(0)
    guest.add_hca(1)
    guest.configure(SETTINGS)
    guest.wait_registered(RDMA)
    yield
    guest.reset()


def processes(guest: Guest) -> list[tuple[str, str, str]]:
    """The PID, state and name of each process in the service."""
    pids = "$(paste -sd, /sys/fs/cgroup/system.slice/devwarden.service/cgroup.procs)"
    lines = guest.sh(f"ps -o pid=,state=,args= -p {pids}").splitlines()
    return [tuple(line.split(None, 2)) for line in lines]


def worker_of(guest: Guest, hca: str) -> list[tuple[str, str, str]]:
    return [each for each in processes(guest) if hca in each[2]]


def test_it_is_hardened(guest: Guest):
    for unit in ("devwarden", "devwarden-static-pods"):
        verdict = guest.sh(f"systemd-analyze security {unit}").splitlines()[-1]
        print(verdict)
        assert float(re.search(r": (\d+\.\d)", verdict)[1]) <= 4.0
        assert guest.run(f"systemd-analyze verify --man=no {unit}.service").stderr == ""


def test_systemctl_status_shows_the_counts_and_the_workers(guest: Guest):
    counts = "1 of 1 resources registered, 2 of 2 devices Healthy, 0 problems"
    guest.wait_for(lambda: guest.unit("StatusText") == counts, counts)
    shown = guest.sh("systemctl status --full devwarden")
    for hca in BOTH:
        assert re.search(rf"devwarden: .*{hca}", shown), shown


def test_it_has_ten_shares_of_the_cpu(guest: Guest):
    assert guest.sh("cat /sys/fs/cgroup/system.slice/devwarden.service/cpu.weight") == "1000"


def test_an_hca_worker_keeps_one_capability(guest: Guest):
    ((pid, _, _),) = worker_of(guest, "rxe0")
    held = re.findall(r"Cap(?:Eff|Prm|Bnd):\s*(\w+)", guest.sh(f"cat /proc/{pid}/status"))
    assert [int(mask, 16) for mask in held] == [DAC_READ_SEARCH] * 3


def test_only_hca_workers_load_pyverbs(guest: Guest):
    loaded = []
    for pid, _, name in processes(guest):
        print(name, guest.sh(f"grep ^Pss: /proc/{pid}/smaps_rollup"))
        if guest.succeeds(f"grep -q pyverbs /proc/{pid}/maps"):
            loaded.append(pid)
    assert sorted(loaded) == sorted(worker_of(guest, hca)[0][0] for hca in BOTH)


def test_reload_and_journal_priorities(guest: Guest):
    def priority_of(text: str) -> str:
        lines = guest.sh(f"journalctl --output json _PID={pid}").splitlines()
        return "".join(e["PRIORITY"] for e in map(json.loads, lines) if text in e["MESSAGE"])

    pid = guest.unit("MainPID")
    guest.write(CONFIG, SETTINGS + "slotz = 2\n")
    assert guest.run("systemctl reload devwarden").returncode != 0
    assert guest.wait_for(lambda: priority_of("reload refused"), "the refusal") == "3"

    guest.write(CONFIG, SETTINGS + "slots = 2\n")
    guest.sh("systemctl reload devwarden")
    guest.wait_healthy(RDMA, ["rxe0::0", "rxe0::1", "rxe1::0", "rxe1::1"])
    assert guest.wait_for(lambda: priority_of("reloaded"), "the reload's line") == "6"

    guest.write(CONFIG, SETTINGS)
    guest.sh("systemctl reload devwarden")
    guest.wait_healthy(RDMA, BOTH)
    assert guest.unit("MainPID") == pid


def test_kill_9_leaves_pods_alone_and_no_orphans(guest: Guest):
    guest.publish(pod("survivor", limits={RDMA: 2}))
    guest.wait_running("survivor")
    container, before = guest.container_pid("survivor"), {each[0] for each in processes(guest)}

    guest.sh(f"kill -9 {guest.unit('MainPID')}")
    guest.wait_registered(RDMA)
    guest.wait_healthy(RDMA, BOTH)
    assert not before & {each[0] for each in processes(guest)}
    assert guest.container_pid("survivor") == container
    guest.pingpong("survivor", "survivor", "rxe0")
    guest.withdraw()


def test_the_watchdog_replaces_a_frozen_daemon(guest: Guest):
    with guest.drop_in("devwarden", "[Service]\nWatchdogSec=10\nTimeoutAbortSec=1\n"):
        guest.configure(SETTINGS)
        frozen = guest.unit("MainPID")
        guest.sh(f"kill -STOP {frozen}")
        guest.wait_for(lambda: guest.unit("MainPID") not in (frozen, "0"), "a new daemon")
        guest.wait_registered(RDMA)
    assert "Watchdog timeout" in guest.journal()


def test_a_new_daemon_takes_over_from_one_that_is_stuck_on_its_disk(guest: Guest):
    with open(hung_folder.__file__) as source:
        guest.write("/run/hung_folder.py", source.read())
    with guest.drop_in("devwarden", "[Service]\nTimeoutStopSec=2\n"):
        guest.configure(f'{SETTINGS}[paths]\nstate_dir = "/var/lib/slow"\n')
        guest.sh("devwarden drain rxe1")
        old = guest.unit("MainPID")
        guest.sh("systemd-run --collect --unit hang python3 /run/hung_folder.py /var/lib/slow")
        try:
            stuck = f"grep -q 'disk sleep' /proc/{old}/task/*/status"
            waiting = f"grep -q request_wait_answer /proc/{old}/task/*/wchan"
            guest.wait_for(lambda: guest.succeeds(waiting), "a thread to wait for the disk")
            guest.sh("systemctl restart devwarden")
            assert guest.succeeds(stuck)
            guest.wait_registered(RDMA)
            assert guest.device("rxe1")["drained"] and guest.device("rxe0")["healthy"]
        finally:
            guest.run("umount --lazy --no-canonicalize /var/lib/slow; systemctl stop hang")
    guest.configure(SETTINGS)
    guest.sh("rm -r /var/lib/slow")
    guest.wait_healthy(RDMA, BOTH)


def test_workers_in_state_d_stall_nothing(guest: Guest):
    def stuck() -> list[str]:
        return [pid for pid, state, _ in worker_of(guest, "rxe0") if state == "D"]

    def at_the_limit() -> bool:
        return "stuck in the kernel" in guest.device("rxe0")["reason"]

    folder = "/sys/devices/virtual/infiniband/rxe0/ports"
    with open(hung_folder.__file__) as source:
        guest.write("/run/hung_folder.py", source.read())
    daemon = guest.unit("MainPID")
    guest.sh(f"systemd-run --collect --unit hang python3 /run/hung_folder.py {folder}")
    try:
        guest.wait_healthy(RDMA, ["rxe1"])
        guest.wait_for(at_the_limit, "the supervisor to stop replacing the worker")
        unkillable = stuck()
        assert len(unkillable) == len(worker_of(guest, "rxe0")) == 2

        for command in ("discover", "check"):
            shown = " ".join(guest.run(f"devwarden {command}").stdout.split())
            assert re.search("rxe0.*stuck in the kernel", shown), shown
        everywhere = guest.sh("ps -eo state=,args=").splitlines()
        assert sum(line.startswith("D devwarden") for line in everywhere) == 2

        fed = guest.unit("WatchdogTimestampMonotonic")
        guest.sh("ip link set net1 down")
        guest.wait_healthy(RDMA, [])
        guest.sh("ip link set net1 up")
        guest.wait_healthy(RDMA, ["rxe1"])
        guest.wait_for(lambda: guest.unit("WatchdogTimestampMonotonic") != fed, "the watchdog")
        assert guest.unit("MainPID") == daemon

        # Had systemd waited for them, it would have run into TimeoutStopSec and failed the unit.
        guest.sh("systemctl stop devwarden")
        assert guest.unit("Result") == "success"
        guest.sh("systemctl start devwarden")
        guest.wait_registered(RDMA)
        guest.wait_healthy(RDMA, ["rxe1"])
        assert [each[0] for each in worker_of(guest, "rxe0")] == unkillable
    finally:
        guest.run(f"umount --lazy --no-canonicalize {folder}; systemctl stop hang")
    guest.wait_healthy(RDMA, BOTH)
    assert not set(unkillable) & {each[0] for each in processes(guest)}
