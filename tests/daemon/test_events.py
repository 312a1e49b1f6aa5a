"""Each hook, and the cluster, gets each event at least once and in order."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.daemon.test_cluster import condition, told, wait_condition
from tests.daemon.test_hooks import CARDS, hook, start
from tests.kit.gpu import DrmCard
from tests.kit.host import put
from tests.kit.nvml import DRIVER_NOT_LOADED, GPU_IS_LOST, NvidiaDriver
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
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
    with hung(daemon.state_dir / ".history.json.tmp"):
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


@pytest.mark.parametrize("fault", ["lost", "not found", "no driver"])
def test_gpus_that_are_broken_from_the_start_have_failed(daemon, api, host, folder, fault):
    driver = NvidiaDriver(folder / "nvml", host.root, procfs=fault != "no driver")
    cards = [driver.add(error=GPU_IS_LOST * (fault == "lost")) for _ in range(2)]
    for card in cards:
        put(host.sys / f"bus/pci/devices/{card.address}/vendor", "0x10de")
        put(host.sys / f"bus/pci/devices/{card.address}/class", "0x030200")
    driver.fail_init(DRIVER_NOT_LOADED * (fault == "no driver"))
    driver.show(*cards * (fault != "not found"))
    pager = GatedHook(folder, "pager")
    daemon.start(f"[nvidia]\n{pager.table}{api.table}[cluster]", env=driver.env, boot_hold=2)
    wait_condition(api, "True")
    wait_for(lambda: "DeviceFailed" in str(told(api, "node1")), "an Event")
    wait_for(lambda: len(pager.heard()) == 2, "the hook")

    driver.fail_init(0)
    driver.show(*cards)
    for card in cards:
        card.set(error="")
    wait_for(lambda: len(pager.heard()) == 4, "the recoveries")
    assert [each.split()[0] for each in pager.heard()] == ["failed"] * 2 + ["recovered"] * 2
    wait_condition(api, "False")


def test_a_sign_of_a_fault_counts_after_boot_hold_and_a_missing_cable_never(daemon, host, folder):
    host.add_hca("uncabled", "0000:10:00.0", states=["DOWN"])
    host.add_hca("its_vf", "0000:10:00.2", pf="0000:10:00.0", states=["DOWN"])
    host.add_hca("no_manager", "0000:11:00.0", states=["INIT"])
    host.add_hca("late", "0000:12:00.0", states=["INIT"])
    card = DrmCard(host.root, 0, driver="xe")
    card.unbind()
    card.bind("xe", None)
    card.set("survivability_mode", "")
    pager = GatedHook(folder, "pager")
    start(daemon, f"{CARDS}[[intel_gpu]]\n{pager.table}", boot_hold=600)
    host.set_state("late", "ACTIVE")
    daemon.wait_status("devices", "late", lambda row: row["healthy"])
    assert daemon.cli("drain", "late").returncode == 0
    pager.expect("drained late")
    daemon.reload(f"{CARDS}[[intel_gpu]]\n{pager.table}", boot_hold=0)
    wait_for(lambda: len(pager.heard()) == 3, "the failures")
    assert daemon.cli("undrain", "late").returncode == 0
    wait_for(lambda: "undrained late" in pager.heard(), "the undrain")
    assert sorted(pager.heard()[1:-1]) == [f"failed {card.address}", "failed no_manager"]


def test_a_missing_cable_counts_while_expected_needs_it(daemon, api, host, folder):
    for number, name in enumerate(("cabled", "forgotten", "spare")):
        host.add_hca(name, f"0000:1{number}:00.0", states=["DOWN" if number else "ACTIVE"])
    pager = GatedHook(folder, "pager")
    config = f"{CARDS}expected = 2\n{pager.table}{api.table}[cluster]"
    start(daemon, config, boot_hold=0)
    pager.expect("failed forgotten", "failed spare")
    wait_condition(api, "True forgotten, spare: port 1 DOWN")
    daemon.stop()
    start(daemon, config, boot_hold=600)
    host.set_state("forgotten", "ACTIVE")
    wait_condition(api, "False")
    fail(daemon, host, "cabled")
    pager.expect("failed forgotten", "failed spare", "recovered forgotten", "failed cabled")
    wait_condition(api, "True cabled")
    assert "spare" not in condition(api)


def test_a_card_that_is_missing_after_a_reboot_has_failed(daemon, host, folder, hcas):
    host.add_hca("vf", "0000:10:00.2", pf="0000:10:00.0")
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table, boot_hold=0)
    daemon.stop()
    host.reboot("second")
    for name in ("vf", "mlx5_3"):
        host.remove_hca(name)
    daemon.start()
    pager.expect("failed mlx5_3")
    host.add_hca("mlx5_3", "0000:13:00.0")
    pager.expect("failed mlx5_3", "recovered mlx5_3")
