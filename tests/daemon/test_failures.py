"""What counts as a failure: cards that are broken from the start, missing or unidentified."""

import shutil

import pytest

from tests.daemon.test_cluster import condition, told, wait_condition
from tests.daemon.test_events import GatedHook, fail, hcas  # noqa: F401
from tests.daemon.test_hooks import CARDS, start
from tests.kit.gpu import DrmCard
from tests.kit.host import block, put
from tests.kit.nvml import DRIVER_NOT_LOADED, GPU_IS_LOST, NvidiaDriver
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

RDMA, GPU = "tencent.com/rdma", "nvidia.com/gpu"


@pytest.fixture
def driver(folder, host):
    host.reboot("first")
    return NvidiaDriver(folder / "nvml", host.root)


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
    recoveries = "recovered forgotten", "recovered spare"
    pager.expect("failed forgotten", "failed spare", *recoveries, "failed cabled")
    wait_condition(api, "True cabled")
    assert "spare" not in condition(api)


@pytest.mark.usefixtures("hcas")
def test_a_card_that_is_missing_after_a_reboot_has_failed(daemon, host, folder):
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


@pytest.mark.usefixtures("hcas")
@pytest.mark.parametrize("forget_after", [0, 2])
def test_a_missing_card_counts_until_it_is_drained(daemon, api, host, folder, forget_after):
    pager = GatedHook(folder, "pager")
    start(
        daemon, f"{CARDS}{pager.table}{api.table}[cluster]", boot_hold=0, forget_after=forget_after
    )
    host.remove_hca("mlx5_2")
    wait_condition(api, "True 0000:12:00.0 (was mlx5_2): gone")
    daemon.stop()
    host.reboot("second")
    host.rename_hca("mlx5_3", "mlx5_2")
    start(daemon)
    assert daemon.cli("drain", "0000:12:00.0").returncode == 0
    wait_condition(api, "False")
    assert daemon.cli("undrain", "--all").returncode == 0
    wait_condition(api, "True 0000:12:00.0 (was mlx5_2): gone")
    pager.expect("failed mlx5_2", "drained mlx5_2", "undrained mlx5_2")
    assert daemon.cli("drain", "mlx5_2").returncode == 0
    assert [drain["key"] for drain in daemon.status()["drains"]] == ["0000:13:00.0"]


@pytest.mark.usefixtures("hcas")
def test_a_missing_card_is_told_of_once_a_hung_worker_answers(daemon, host, folder):
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table, boot_hold=0, deadline=2)
    daemon.stop()
    host.reboot("second")
    host.remove_hca("mlx5_3")
    block(host.port("mlx5_0") / "state")
    start(daemon)
    host.set_state("mlx5_0", "ACTIVE")
    wait_for(lambda: "failed mlx5_3" in pager.heard(), "the missing card")


def test_the_parts_of_a_missing_card_have_failed(daemon, kubelet, host, folder, driver):
    stays, goes = driver.add(), driver.add()
    instances = stays.divide("1g.10gb") + goes.divide("1g.10gb")
    for n in 0, 1:
        host.add_hca(f"pf{n}", f"0000:1{n}:00.0")
        host.add_hca(f"vf{n}", f"0000:1{n}:00.2", pf=f"0000:1{n}:00.0")
    pager = GatedHook(folder, "pager")
    config = f'[nvidia]\nmig_strategy = "single"\n{CARDS}select.names = "vf*"\n{pager.table}'
    daemon.start(config, env=driver.env, boot_hold=0)
    kubelet.expect(GPU, instances)
    kubelet.expect(RDMA, ["vf0", "vf1"])
    daemon.stop()
    host.reboot("second")
    driver.show(stays)
    shutil.rmtree(host.root / f"proc/driver/nvidia/gpus/{goes.address}")
    for name in "vf0", "vf1", "pf1":
        host.remove_hca(name)
    daemon.start(env=driver.env)
    wait_for(lambda: len(pager.heard()) >= 2, "the failures")
    assert sorted(pager.heard()) == ["failed gpu1:0", "failed vf1"]


class Unloadable:
    """One GPU on the PCI bus, whose driver comes and goes."""

    def __init__(self, driver, host):
        self._driver, self.card = driver, driver.add()
        self._listed, self._aside = host.root / "proc/driver/nvidia", host.root / "aside"
        put(host.sys / f"bus/pci/devices/{self.card.address}/vendor", "0x10de")
        put(host.sys / f"bus/pci/devices/{self.card.address}/class", "0x030200")

    def unload(self):
        self._driver.fail_init(DRIVER_NOT_LOADED)
        self._listed.rename(self._aside)

    def load(self):
        self._driver.fail_init(0)
        self._aside.rename(self._listed)


def test_the_drain_of_a_gpu_without_a_driver_outlasts_its_loading(
    daemon, kubelet, host, folder, driver
):
    gpu, pager = Unloadable(driver, host), GatedHook(folder, "pager")
    gpu.unload()
    daemon.start(f"[nvidia]\n{pager.table}", env=driver.env, boot_hold=0)
    pager.expect(f"failed {gpu.card.address}")
    assert daemon.cli("drain", gpu.card.address, "--reason", "bad card").returncode == 0
    gpu.load()
    daemon.wait_reason("gpu0", "drained: bad card")
    kubelet.expect(GPU, [], [gpu.card.uuid])
    assert daemon.cli("undrain", "gpu0").returncode == 0
    kubelet.expect(GPU, [gpu.card.uuid])
    wait_for(lambda: f"recovered {gpu.card.address}" in pager.heard(), "the recovery")


@pytest.mark.parametrize("is_drained", [False, True])
def test_a_gpu_whose_driver_is_reloaded_stays_one_card(
    daemon, kubelet, host, folder, driver, is_drained
):
    gpu, pager = Unloadable(driver, host), GatedHook(folder, "pager")
    daemon.start(f"[nvidia]\n{pager.table}", env=driver.env, boot_hold=0)
    kubelet.expect(GPU, [gpu.card.uuid])
    assert not is_drained or daemon.cli("drain", "gpu0").returncode == 0
    gpu.unload()
    daemon.wait_status("skipped", gpu.card.address)
    gpu.load()
    wait_for(lambda: not daemon.status()["skipped"], "the driver")
    daemon.wait_status("devices", "gpu0", lambda row: "gone" not in row["reason"])
    assert not is_drained or daemon.cli("undrain", "gpu0").returncode == 0
    pager.expect(
        *("drained gpu0", "undrained gpu0") if is_drained else ("failed gpu0", "recovered gpu0")
    )


def test_a_lost_card_that_comes_back_divided_has_recovered(daemon, kubelet, folder, driver):
    card, pager = driver.add(error=GPU_IS_LOST), GatedHook(folder, "pager")
    card.divide("1g.10gb")
    daemon.start(f'[nvidia]\nmig_strategy = "single"\n{pager.table}', env=driver.env, boot_hold=0)
    pager.expect(f"failed {card.address}")
    card.set(error="")
    pager.expect(f"failed {card.address}", f"recovered {card.address}")


@pytest.mark.usefixtures("hcas")
def test_a_late_link_has_not_failed_while_the_state_folder_hangs(daemon, host, folder):
    pager = GatedHook(folder, "pager")
    start(daemon, CARDS + pager.table, boot_hold=600)
    daemon.stop()
    host.reboot("second")
    shutil.rmtree(daemon.run_dir / "state")
    host.set_state("mlx5_0", "INIT")
    with hung(*daemon.state_dir.glob("*.json")):
        daemon.start()
        daemon.wait_status("devices", "mlx5_0")
    daemon.wait_status("devices", "mlx5_1", lambda row: row["healthy"])
    fail(daemon, host, "mlx5_1")
    pager.expect("failed mlx5_1")
