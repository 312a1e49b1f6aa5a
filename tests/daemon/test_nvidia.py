"""NVIDIA GPUs without an API server, through the real nvidia-ml-py and the NVML test double."""

import shutil

import pytest

from tests.kit import nvml
from tests.kit.kubelet import nodes

GPU, MEMORY, NUMBER = "nvidia.com/gpu", "volcano.sh/gpu-memory", "volcano.sh/gpu-number"
RDMA = "tencent.com/rdma"
WHOLE = "[nvidia]\n"
SHARE = '[nvidia]\nstrategy = "share"\n'
either_way = pytest.mark.parametrize("procfs", [True, False], ids=["by address", "by index"])


@pytest.fixture
def procfs():
    return True


@pytest.fixture
def driver(folder, host, procfs):
    return nvml.NvidiaDriver(folder / "nvml", host.root, procfs)


def units(index, count):
    return [f"{index}-{n}" for n in range(count)]


@either_way
@pytest.mark.parametrize("strategy", ["whole", "share"])
def test_a_hidden_card_does_not_confuse_index_minor_and_uuid(daemon, driver, kubelet, strategy):
    _hidden, first, second = driver.add(minor=1), driver.add(minor=2, numa=1), driver.add(minor=0)
    driver.show(first, second)
    config = f'[nvidia]\nstrategy = "{strategy}"\ndevice_nodes = true\nmemory_factor = 16'
    daemon.start(config, env=driver.env)
    resource, ids = (
        (GPU, [first.uuid, second.uuid]) if strategy == "whole" else (MEMORY, ["0-0", "1-0"])
    )
    kubelet.expect(resource, ids)
    assert kubelet.numa(resource) == {ids[0]: [1], ids[1]: []}
    for device_id, card in zip(ids, (first, second), strict=True):
        grant = kubelet.allocate(resource, device_id)
        assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == card.uuid
        assert nodes(grant) == ["/dev/nvidia-uvm", f"/dev/nvidia{card.minor}", "/dev/nvidiactl"]


def test_a_card_whose_node_is_missing_is_not_granted_without_it(daemon, driver, host, kubelet):
    card, other = driver.add(), driver.add()
    (host.root / "dev/nvidia0").unlink()
    daemon.start(f"{WHOLE}device_nodes = true", env=driver.env)
    daemon.wait_reason("gpu0", "/dev/nvidia0 is missing")
    kubelet.expect(GPU, [other.uuid], [card.uuid])


def test_time_slices_spread_and_fail_together(daemon, driver, kubelet):
    cards = [driver.add(), driver.add()]
    first, second = ([f"{card.uuid}::{n}" for n in range(2)] for card in cards)
    daemon.start(f"{WHOLE}slots = 2", env=driver.env)
    kubelet.expect(GPU, first + second)
    grant = kubelet.allocate(GPU, *kubelet.prefer(GPU, 2))
    assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == f"{cards[0].uuid},{cards[1].uuid}"
    assert nodes(grant) == []
    cards[0].raise_xid(79)
    kubelet.expect(GPU, second, first)


def test_cards_in_mig_mode_or_out_of_reach_are_withheld_with_the_reason(daemon, driver, kubelet):
    plain, sliced = driver.add(mig=0), driver.add(mig=1)
    barred = driver.add(error=nvml.NO_PERMISSION)
    daemon.start(WHOLE, env=driver.env)
    assert "MIG mode" in daemon.wait_status("skipped", "gpu1")["reason"]
    assert "hidden" in daemon.wait_status("skipped", barred.address)["reason"]
    kubelet.expect(GPU, [plain.uuid])
    sliced.set(mig=0)
    kubelet.expect(GPU, [plain.uuid, sliced.uuid])


def test_memory_comes_from_the_one_card_that_fits_best(daemon, driver, kubelet):
    large, small, _tiny = driver.add(mib=85), driver.add(mib=40), driver.add(mib=9)
    daemon.start(f"{SHARE}memory_factor = 10", env=driver.env)
    kubelet.expect(MEMORY, units(0, 8) + units(1, 4))
    for count, card, size in ((3, small, "40"), (5, large, "85")):
        assert dict(kubelet.allocate(MEMORY, *kubelet.prefer(MEMORY, count)).envs) == {
            "NVIDIA_VISIBLE_DEVICES": card.uuid,
            "VOLCANO_GPU_ALLOCATED": str(count * 10),
            "VOLCANO_GPU_MEMORY_TOTAL": size,
        }
    assert "would span devices" in kubelet.refusal(MEMORY, "0-0", "1-0")
    assert "lower memory_factor" in daemon.wait_status("skipped", "gpu2")["reason"]


def test_number_shows_a_pod_only_the_card_that_it_got(daemon, driver, kubelet):
    cards = [driver.add() for _ in range(3)]
    daemon.start('[nvidia]\nstrategy = "number"', env=driver.env)
    kubelet.expect(NUMBER, [card.uuid for card in cards])
    assert kubelet.allocate(NUMBER, cards[1].uuid).envs["NVIDIA_VISIBLE_DEVICES"] == cards[1].uuid


def test_a_list_too_large_is_refused_naming_a_factor_that_fits(daemon, driver, host, kubelet):
    for _ in range(8):
        driver.add(mib=80 << 10)
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(f"[[rdma]]\n{SHARE}", env=driver.env)
    refused = daemon.wait_status("resources", MEMORY, lambda row: " 4 " in row["reason"])
    assert "memory_factor" in refused["reason"]
    kubelet.expect(RDMA, ["mlx5_0"])
    # A list over the limit would end its stream. Cards that report early are listed while they fit.
    assert not any(plugin.ended for plugin in kubelet.plugins.values())
    assert [each.resource_name for each in kubelet.registrations].count(MEMORY) <= 1

    daemon.reload(f"[[rdma]]\n{SHARE}memory_factor = 4")
    daemon.wait_status("resources", MEMORY, lambda row: row["healthy"] == 8 * 20480)
    kubelet.wait(lambda: (p := kubelet.live(MEMORY)) and len(p.health()) == 8 * 20480, "all IDs")


@either_way
def test_each_fault_marks_its_own_card_and_passes(daemon, driver, kubelet):
    # Old and corrected errors are no fault, and nor is a request to drain peer traffic.
    driver.add(mib=2, ecc_lifetime=3, ecc_corrected=3, recovery=3)
    card = driver.add(mib=2, ecc=1, remap_pending=0, remap_failed=0)
    daemon.start(SHARE, env=driver.env)
    faults = [
        ("uncorrectable ECC", "ecc", 1),
        ("fallen off the bus", "error", nvml.GPU_IS_LOST),
        ("asks for a reset", "error", nvml.RESET_REQUIRED),
        ("asks for a reboot", "recovery", 2),
        ("could not be remapped", "remap_failed", 1),
    ]
    for reason, file, value in faults:
        card.set(**{file: value})
        daemon.wait_reason("gpu1", reason)
        kubelet.expect(MEMORY, units(0, 2), units(1, 2))
        card.set(**{file: 0})
        kubelet.expect(MEMORY, units(0, 2) + units(1, 2))
    card.set(remap_pending=1)
    assert daemon.wait_status("devices", "gpu1", lambda row: row["warnings"])["healthy"]


def test_an_xid_needs_no_poll_and_an_ignored_one_counts_for_nothing(daemon, driver, kubelet):
    card = driver.add()
    env = driver.env | {"DP_DISABLE_HEALTHCHECKS": "48"}
    daemon.start(WHOLE, env=env, interval=86400)
    kubelet.expect(GPU, [card.uuid])
    # Nor does it wait for the probe that follows it.
    card.set(hang="nvml")
    card.raise_xid(13, 48, 11, 25, 8, 92, 94, 121, 61)
    assert daemon.wait_reason("gpu0", "61")["reason"].startswith("XID 61;")


def test_an_ordinary_xid_passes(daemon, driver, kubelet):
    card = driver.add()
    daemon.start(WHOLE, env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    card.raise_xid(61)
    kubelet.expect(GPU, [], [card.uuid])
    daemon.reload(f"{WHOLE}xid_hold = 0.1")
    kubelet.expect(GPU, [card.uuid])


@pytest.mark.parametrize("cure", ["reset", "rebind", "reboot", "command"])
def test_a_fatal_xid_outlasts_a_restart(daemon, driver, host, kubelet, cure):
    card, other = driver.add(), driver.add()
    host.reboot("first")
    daemon.start(f"{WHOLE}xid_hold = 0", env=driver.env)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    card.raise_xid(79)
    kubelet.expect(GPU, [other.uuid], [card.uuid])
    daemon.stop()
    daemon.start(env=driver.env)
    daemon.wait_reason("gpu0", "fatal XID 79")
    kubelet.expect(GPU, [other.uuid], [card.uuid])

    if cure == "reset":
        card.set(recovery=1)
        daemon.wait_reason("gpu0", "asks for a reset")
        card.set(recovery=0)
    elif cure == "command":
        assert "it is Healthy" in daemon.cli("undrain", "--clear", "gpu0").stdout
    else:
        daemon.stop()
        if cure == "rebind":
            (host.sys / f"bus/pci/devices/{card.address}/driver").symlink_to("nvidia")
        else:
            host.reboot("second")
        daemon.start(env=driver.env)
    kubelet.expect(GPU, [card.uuid, other.uuid])


def test_health_checks_can_be_turned_off(daemon, driver, kubelet):
    card = driver.add(ecc=1)
    daemon.start(WHOLE, env=driver.env | {"DP_DISABLE_HEALTHCHECKS": "all"})
    kubelet.expect(GPU, [card.uuid])


def test_a_card_without_events_is_still_probed(daemon, driver, kubelet):
    card = driver.add(no_events=1)
    daemon.start(WHOLE, env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    card.set(ecc=1)
    kubelet.expect(GPU, [], [card.uuid])


def test_a_card_that_hangs_stops_nothing_else(daemon, driver, host, kubelet):
    card, other = driver.add(), driver.add()
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_cpus(4)
    pools = host.root / "pools.yaml"
    pools.write_text("pools: {exclusive: {cpus: 1}}")
    daemon.start(f'[[rdma]]\n[cpu]\npool_files = "{pools}"\n{WHOLE}', env=driver.env, deadline=1)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    card.set(hang="nvml")
    daemon.wait_reason("gpu0", "hung")
    kubelet.expect(GPU, [other.uuid], [card.uuid])

    kubelet.expect(RDMA, ["mlx5_0"])
    kubelet.expect("cmss.cn/exclusive", [1])
    host.set_state("mlx5_0", "DOWN")
    host.set_online(1, False)
    other.set(ecc=1)
    kubelet.expect(RDMA, [], ["mlx5_0"])
    kubelet.expect("cmss.cn/exclusive", [], [1])
    daemon.wait_reason("gpu1", "ECC")

    card.set(hang="")
    kubelet.expect(GPU, [card.uuid], [other.uuid])


@pytest.mark.parametrize(("procfs", "call"), [(True, "nvml"), (False, "GetMemoryInfo")])
def test_a_card_that_hangs_from_the_start_is_listed(daemon, driver, kubelet, call):
    card, other = driver.add(hang=call), driver.add()
    daemon.start(WHOLE, env=driver.env)
    kubelet.expect(GPU, [other.uuid], [card.uuid])


def test_a_card_keeps_its_ids_when_nvml_renumbers(daemon, driver, kubelet):
    _lost, survivor = driver.add(mib=1), driver.add(mib=1)
    daemon.start(SHARE, env=driver.env)
    kubelet.expect(MEMORY, ["0-0", "1-0"])
    daemon.stop()
    driver.show(survivor)
    daemon.start(env=driver.env)
    kubelet.expect(MEMORY, ["1-0"], ["0-0"])
    assert kubelet.allocate(MEMORY, "1-0").envs["NVIDIA_VISIBLE_DEVICES"] == survivor.uuid


def test_a_missing_driver_costs_one_line_and_is_waited_for(daemon, driver, folder, kubelet):
    late = folder / "late"
    late.mkdir()
    (late / "libnvidia-ml.so.1").write_text("not yet a library")
    daemon.start(WHOLE, env=driver.env | {"LD_LIBRARY_PATH": str(late)})
    daemon.wait_log("libnvidia-ml.so.1 is missing", "install the NVIDIA driver")
    kubelet.expect(GPU)

    driver.fail_init(nvml.DRIVER_NOT_LOADED)
    shutil.move(driver.folder / "libnvidia-ml.so.1", late / "libnvidia-ml.so.1")
    daemon.wait_log("the NVIDIA driver is not loaded")
    driver.fail_init(0)
    kubelet.expect(GPU, [driver.add().uuid])
    assert daemon.log.count("libnvidia-ml.so.1 is missing") == 1
    assert daemon.wait_status("workers", "nvidia")["restarts"] == 0


def test_a_card_that_comes_late_takes_a_free_index(daemon, driver, kubelet):
    late, early = driver.add(mib=1), driver.add(mib=1)
    driver.show(early)
    daemon.start(SHARE, env=driver.env)
    kubelet.expect(MEMORY, ["0-0"])
    driver.show(late, early)
    kubelet.expect(MEMORY, ["0-0", "1-0"])
    assert kubelet.allocate(MEMORY, "0-0").envs["NVIDIA_VISIBLE_DEVICES"] == early.uuid
