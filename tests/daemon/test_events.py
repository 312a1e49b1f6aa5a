"""Each hook, and the cluster, gets each event at least once and in order."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.daemon.test_cluster import told
from tests.daemon.test_hooks import CARDS, hook, start
from tests.kit.host import put
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

RDMA, GPU = "tencent.com/rdma", "nvidia.com/gpu"
NAMES = [f"mlx5_{number}" for number in range(4)]


class GatedHook:
    """A hook that keeps what it is told, but only once its gate is open."""

    def __init__(self, folder, name, *, is_open=True):
        self._file, self._gate = folder / f"{name}.events", folder / f"{name}.gate"
        self.started = folder / f"{name}.started"
        self._file.touch()
        wait = f"until [ -e {self._gate} -o ! -e {folder} ]; do sleep 0.02; done"
        self._script = f"touch {self.started}; {wait}; cat >>{self._file}"
        self.table = self.with_token("first")
        if is_open:
            self.open()

    def with_token(self, token):
        return hook("/bin/sh", "-c", self._script, token, timeout=600)

    def open(self):
        self._gate.touch()

    def heard(self):
        """Each event as "kind device". One that comes again at once, with its ID, counts once."""
        events = [json.loads(line) for line in self._file.read_text().split("\n")[:-1]]
        kept = [e for e, last in zip(events, [None, *events], strict=False) if e != last]
        assert len({event["id"] for event in kept}) == len(kept)
        return [f"{event['event']} {event['device']}" for event in kept]

    def expect(self, *wanted):
        wait_for(lambda: len(self.heard()) >= len(wanted), f"the events {wanted}")
        assert self.heard() == list(wanted)


@pytest.fixture
def hcas(host):
    host.reboot("first")
    for number, name in enumerate(NAMES):
        host.add_hca(name, f"0000:1{number}:00.0")


def fail(daemon, host, *names):
    for name in names:
        host.set_state(name, "DOWN")
        daemon.wait_reason(name, "DOWN")


def wait_stored(daemon, count):
    file = daemon.state_dir / "events.json"
    wait_for(lambda: json.loads(file.read_text())["data"]["serial"] >= count, "the stored events")


@pytest.mark.parametrize("how", ["stop", "kill", "reboot"])
def test_a_slow_hook_hears_of_every_failure_through_a_restart(daemon, host, folder, hcas, how):
    slow = GatedHook(folder, "slow", is_open=False)
    start(daemon, CARDS + slow.table, boot_hold=0)
    fail(daemon, host, *NAMES)
    wait_stored(daemon, len(NAMES))
    wait_for(slow.started.exists, "the first run")
    daemon.stop(signal.SIGTERM if how == "stop" else signal.SIGKILL)
    if how == "reboot":
        host.reboot("second")
    host.set_state("mlx5_0", "ACTIVE")
    start(daemon)
    slow.open()
    slow.expect(*(f"failed {name}" for name in NAMES), "recovered mlx5_0")


def test_a_recovery_is_told_after_a_kill_that_the_history_has_missed(daemon, host, folder, hcas):
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table)
    wait_for((daemon.state_dir / "history.json").exists, "the history")
    with hung(daemon.state_dir / ".history.json.tmp", daemon.state_dir / "history.json"):
        fail(daemon, host, "mlx5_0")
        pager.expect("failed mlx5_0")
        daemon.stop(signal.SIGKILL)
    host.set_state("mlx5_0", "ACTIVE")
    daemon.start()
    pager.expect("failed mlx5_0", "recovered mlx5_0")


def test_a_hook_is_told_while_the_disk_hangs(daemon, host, folder, hcas):
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table)
    wait_for((daemon.state_dir / "events.json").exists, "the log of events")
    with hung(daemon.state_dir / ".events.json.tmp"):
        fail(daemon, host, "mlx5_0")
        pager.expect("failed mlx5_0")


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_a_backlog_stays_with_its_own_hook(daemon, host, folder, hcas, how):
    def apply(tables):
        daemon.configure(CARDS + tables)
        if how == "reload":
            assert daemon.cli("reload").returncode == 0
        else:
            daemon.stop()
            start(daemon)

    slow, quick = GatedHook(folder, "slow", is_open=False), GatedHook(folder, "quick")
    start(daemon, CARDS + slow.table + quick.table)
    fail(daemon, host, "mlx5_0", "mlx5_1")
    quick.expect("failed mlx5_0", "failed mlx5_1")
    apply(quick.table + slow.with_token("second"))
    fail(daemon, host, "mlx5_2")
    slow.open()
    for each in slow, quick:
        each.expect("failed mlx5_0", "failed mlx5_1", "failed mlx5_2")

    stuck = GatedHook(folder, "stuck", is_open=False)
    apply(stuck.table + quick.table + slow.with_token("second"))
    fail(daemon, host, "mlx5_3")
    quick.expect(*(f"failed {name}" for name in NAMES))
    apply(quick.table)
    host.set_state("mlx5_0", "ACTIVE")
    quick.expect(*(f"failed {name}" for name in NAMES), "recovered mlx5_0")


def test_events_wait_for_a_program_that_is_missing(daemon, host, folder, hcas):
    program, events = folder / "pager", folder / "events"
    start(daemon, CARDS + hook(program))
    fail(daemon, host, "mlx5_0")
    wait_stored(daemon, 1)
    put(folder / "draft", f"#!/bin/sh\ncat >>{events}")
    (folder / "draft").chmod(0o755)
    (folder / "draft").rename(program)
    wait_for(lambda: events.exists() and "mlx5_0" in events.read_text(), "the event")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_cluster_hears_what_happened_before_a_restart_in_an_outage(
    daemon, api, host, hcas, how
):
    start(daemon, f"{CARDS}{api.table}[cluster]")
    fail(daemon, host, "mlx5_1")
    wait_for(lambda: told(api, "node1"), "the first Event")
    api.failure = 503
    fail(daemon, host, "mlx5_0")
    wait_stored(daemon, 2)
    daemon.stop(how)
    host.set_state("mlx5_0", "ACTIVE")
    api.failure = 0
    daemon.start()
    wait_for(lambda: "DeviceRecovered mlx5_0: Healthy again" in told(api, "node1"), "the recovery")
    reasons = [text.split()[0] for text in told(api, "node1") if "mlx5_0" in text]
    assert reasons == ["DeviceFailed", "DeviceRecovered"]
    assert all(e["metadata"]["annotations"]["devwarden.local/event-ids"] for e in api.events)


def test_version_1_of_the_log_opens_whole(daemon, host, folder, hcas):
    daemon.state_dir.mkdir()
    shutil.copy(Path(__file__).with_name("state-v4") / "events.json", daemon.state_dir)
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table)
    pager.expect("failed mlx5_0", "recovered mlx5_0")


def test_an_edited_hook_keeps_its_backlog_while_a_like_one_is_removed(daemon, host, folder, hcas):
    quick, slow = GatedHook(folder, "quick"), GatedHook(folder, "slow", is_open=False)
    start(daemon, CARDS + quick.table + slow.table)
    fail(daemon, host, *NAMES[:3])
    quick.expect(*(f"failed {name}" for name in NAMES[:3]))
    daemon.configure(CARDS + slow.with_token("second"))
    assert daemon.cli("reload").returncode == 0
    slow.open()
    fail(daemon, host, NAMES[3])
    slow.expect(*(f"failed {name}" for name in NAMES))


def test_what_has_worked_is_told_of_while_the_boot_waits_for_others(daemon, host, folder, hcas):
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table, boot_hold=600)
    daemon.stop()
    host.reboot("second")
    host.set_state("mlx5_3", "INIT")
    daemon.start()
    daemon.wait_status("devices", "mlx5_0", lambda row: row["healthy"])
    fail(daemon, host, "mlx5_0")
    host.set_state("mlx5_0", "ACTIVE")
    pager.expect("failed mlx5_0", "recovered mlx5_0")
    for command in "drain", "undrain":
        assert daemon.cli(command, "mlx5_1").returncode == 0
    pager.expect("failed mlx5_0", "recovered mlx5_0", "drained mlx5_1", "undrained mlx5_1")
    assert not daemon.status()["ready"]


def test_the_log_yields_to_a_history_that_release_0_1_wrote_since(daemon, host, folder, hcas):
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table)
    fail(daemon, host, "mlx5_0")
    pager.expect("failed mlx5_0")
    daemon.stop()
    file = daemon.state_dir / "history.json"
    stored = json.loads(file.read_text())
    for past in (each := stored["data"]).values():
        past["failed"] = past["name"] == "mlx5_1"
    fields = "name", "changes", "failed", "drained"
    stored["data"] = {key: {name: past[name] for name in fields} for key, past in each.items()}
    put(file, json.dumps(stored))
    host.set_state("mlx5_0", "ACTIVE")
    daemon.start()
    pager.expect("failed mlx5_0", "recovered mlx5_1")


def test_a_warning_reaches_the_cluster_and_only_the_hooks_that_ask(daemon, api, host, folder, hcas):
    usual, asking = GatedHook(folder, "usual"), GatedHook(folder, "asking")
    wanted = 'events = ["warning", "warning_cleared", "failed"]\n'
    config = f"{CARDS}select.names = 'mlx5_0'\n{usual.table}{asking.table}{wanted}"
    start(daemon, f"{config}{api.table}[cluster]", interval=0.2)
    for _ in range(3):
        (host.nodes / "rdma_cm").touch()
        daemon.wait_status("devices", "mlx5_0", lambda row: not row["warnings"])
        (host.nodes / "rdma_cm").unlink()
        daemon.wait_status("devices", "mlx5_0", lambda row: row["warnings"])
    asking.expect("warning mlx5_0")
    daemon.stop()
    start(daemon, f"{config}{api.table}[cluster]", interval=0.01)
    fail(daemon, host, "mlx5_0")
    (host.nodes / "rdma_cm").touch()
    asking.expect("warning mlx5_0", "failed mlx5_0", "warning_cleared mlx5_0")
    usual.expect("failed mlx5_0")
    wait_for(lambda: len(api.events) == 3, "three Events")
    first, _, last = told(api, "node1")
    text = "/dev/infiniband/rdma_cm does not exist: modprobe rdma_ucm"
    assert first == f"DeviceWarning mlx5_0: {text}"
    assert last == f"DeviceWarningCleared mlx5_0: no longer applies: {text}"
