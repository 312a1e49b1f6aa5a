"""A GPU that cannot be offered has failed, unless it was never meant to be served."""

import pytest

from tests.daemon.test_cluster import condition, wait_condition
from tests.daemon.test_events import GatedHook
from tests.kit.gpu import DrmCard
from tests.kit.host import put
from tests.kit.nvml import DRIVER_NOT_LOADED, NvidiaDriver
from tests.rigs.waiting import wait_for

GPU, BARE = "nvidia.com/gpu", "0000:50:00.0"


@pytest.fixture
def driver(folder, host):
    host.reboot("first")
    return NvidiaDriver(folder / "nvml", host.root)


def failed(daemon):
    return [row["name"] for row in daemon.status()["skipped"] if row["failed"]]


def test_one_nvidia_gpu_without_its_driver_has_failed(daemon, api, driver):
    driver.plug(driver.add().address, "nvidia")
    driver.plug(BARE)
    for number, name in enumerate(("vfio-pci", "pci-stub", "nouveau", "nvidia")):
        driver.plug(f"0000:6{number}:00.0", name)
    put(driver.plug("0000:70:00.0") / "driver_override", "vfio-pci")
    (driver.plug("0000:3b:00.4") / "physfn").symlink_to("../0000:3b:00.0")
    daemon.start(f"[nvidia]\n{api.table}[cluster]", env=driver.env, boot_hold=0)
    wait_condition(api, f"True {BARE}: no driver")
    daemon.wait_problem("device", BARE)
    assert failed(daemon) == [BARE]
    driver.plug(BARE, "vfio-pci")
    wait_condition(api, "False")
    assert not daemon.problems("device")


@pytest.mark.parametrize("rule", ["exclude.pci_addresses", "select.pci_addresses", "select.uuids"])
def test_an_nvidia_gpu_that_is_left_out_needs_no_driver(daemon, driver, rule):
    card = driver.add()
    driver.plug(BARE)
    value = {"select.pci_addresses": card.address, "select.uuids": card.uuid}.get(rule, BARE)
    daemon.start(f'[nvidia]\n{rule} = "{value}"', env=driver.env)
    assert rule.partition(".")[0] in daemon.wait_status("skipped", BARE)["reason"]
    assert not failed(daemon) and not daemon.problems("device")


def test_with_no_nvidia_driver_only_the_wanted_gpus_have_failed(daemon, driver):
    driver.fail_init(DRIVER_NOT_LOADED)
    driver.plug(BARE, "nouveau")
    driver.plug("0000:51:00.0")
    driver.plug("0000:52:00.0", "pci-stub")
    daemon.start('[nvidia]\nexclude.pci_addresses = "51:00.0"', env=driver.env)
    daemon.wait_status("skipped", BARE)
    assert failed(daemon) == [BARE]


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_a_bad_file_of_nvidias_plugin_fails_no_gpu(daemon, kubelet, host, folder, driver, how):
    card, pager = driver.add(), GatedHook(folder, "pager")
    host.add_hca("mlx5_0", "0000:10:00.0")
    config = f"[nvidia]\n[[rdma]]\n{pager.table}"
    daemon.start(config, env=driver.env, boot_hold=0)
    kubelet.expect(GPU, [card.uuid])
    wait_for(lambda: daemon.status()["ready"], "readiness")
    put(folder / "bad", "{{{")
    config += f'[compat]\nnvidia_config = "{folder}/bad"'
    if how == "reload":
        daemon.reload(config, boot_hold=0)
    else:
        daemon.stop()
        daemon.start(config, env=driver.env, boot_hold=0)
    assert daemon.wait_status("skipped", card.address)["key"] == card.uuid
    wait_for(lambda: daemon.status()["ready"], "readiness")
    assert daemon.cli("drain", "mlx5_0").returncode == 0
    pager.expect("drained mlx5_0")


@pytest.mark.parametrize("table", ["", '[[intel_gpu]]\nresource = "a.io/{driver}"\n'])
def test_an_intel_gpu_without_its_driver_has_failed(daemon, api, host, table):
    built_in = DrmCard(host.root, 0, address="0000:00:02.0")
    bare, stubbed, vf = (DrmCard(host.root, number) for number in (1, 2, 3))
    for card in built_in, bare, stubbed, vf, DrmCard(host.root, 4, vendor="1a03"):
        card.unbind()
    stubbed.bind("pci-stub", None)
    (vf.function / "physfn").symlink_to(bare.function)
    daemon.start(f"{table}{api.table}[cluster]", boot_hold=0)
    wait_for(lambda: f"{bare.address}: no driver" in condition(api), "the condition")
    daemon.wait_problem("device", bare.address)
    assert failed(daemon) == [built_in.address] * bool(table) + [bare.address]
    bare.bind("i915", 1)
    built_in.bind("vfio-pci", None)
    wait_condition(api, "False")


@pytest.mark.parametrize("fault", ["no driver", "survivability"])
def test_a_broken_intel_gpu_that_is_denied_has_not_failed(daemon, host, fault):
    card = DrmCard(host.root, 0)
    card.unbind()
    if fault == "survivability":
        card.bind("xe", None)
        card.set("survivability_mode", "")
    daemon.start('[[intel_gpu]]\ndeny_ids = ["56c0"]')
    row = daemon.wait_status("skipped", card.address)
    assert "deny_ids" in row["reason"] and not row["failed"]
