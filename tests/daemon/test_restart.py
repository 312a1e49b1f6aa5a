"""A restart within one boot waits for no driver to list what was Healthy a moment ago."""

import os
import signal

import pytest

from tests.daemon.test_cdi import resolve
from tests.kit.gpu import DrmCard
from tests.kit.host import block, put
from tests.kit.kubelet import nodes
from tests.kit.nvml import GPU_IS_LOST, NvidiaDriver
from tests.rigs.waiting import wait_for

RDMA, GPU, MEMORY = "tencent.com/rdma", "nvidia.com/gpu", "volcano.sh/gpu-memory"


def first_list(kubelet, resource):
    return {device.id: device.health for device in kubelet.plugin(resource).lists[0][1].devices}


def stop(daemon, kubelet, how=signal.SIGTERM):
    """Once the daemon has written down what is Healthy."""
    files = [daemon.state_dir / name for name in ("healthy.json", "history.json")]
    wait_for(lambda: all(file.exists() for file in files), "the state files")
    daemon.stop(how)
    kubelet.restart()


@pytest.fixture
def driver(folder, host):
    host.reboot("first")
    return NvidiaDriver(folder / "nvml", host.root)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_gpus_are_listed_and_granted_while_nvml_opens(daemon, kubelet, driver, how):
    good, lost = driver.add(), driver.add(error=GPU_IS_LOST)
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [good.uuid], [lost.uuid])
    before = kubelet.allocate(GPU, good.uuid)
    stop(daemon, kubelet, how)
    put(driver.folder / "slow", 600)
    daemon.start(env=driver.env)
    assert first_list(kubelet, GPU) == {good.uuid: "Healthy", lost.uuid: "Unhealthy"}
    assert kubelet.allocate(GPU, good.uuid).envs == before.envs


@pytest.mark.parametrize("served", ["memory", "instances"])
def test_what_only_nvml_can_tell_is_remembered(daemon, kubelet, driver, served):
    card = driver.add(mib=2)
    config, resource, ids = 'strategy = "share"', MEMORY, ["0-0", "0-1"]
    if served == "instances":
        config, resource, ids = 'mig_strategy = "single"', GPU, card.divide("1g.10gb", "1g.10gb")
    daemon.start(f"[nvidia]\n{config}", env=driver.env)
    kubelet.expect(resource, ids)
    stop(daemon, kubelet)
    put(driver.folder / "slow", 600)
    daemon.start(env=driver.env)
    assert first_list(kubelet, resource) == dict.fromkeys(ids, "Healthy")


@pytest.mark.parametrize("since", ["a reboot", "a long stop"])
def test_an_older_verdict_does_not_count(daemon, kubelet, host, driver, since):
    card = driver.add()
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    stop(daemon, kubelet)
    if since == "a reboot":
        host.reboot("second")
    else:
        os.utime(daemon.run_dir / "state", (0, 0))
    put(driver.folder / "slow", 600)
    daemon.start(env=driver.env)
    assert first_list(kubelet, GPU) == {card.uuid: "Unhealthy"}


def test_an_hca_that_hangs_is_listed_with_its_new_node_until_its_deadline(daemon, kubelet, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")
    daemon.start()
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"])
    stop(daemon, kubelet)
    host.remove_hca("mlx5_0")
    node = host.add_hca("mlx5_0", "0000:10:00.0", uverbs=7)
    block(host.port("mlx5_0") / "state")
    host.set_state("mlx5_1", "DOWN")
    daemon.start()
    assert first_list(kubelet, RDMA) == {"mlx5_0": "Healthy", "mlx5_1": "Unhealthy"}
    assert kubelet.allocate(RDMA, "mlx5_0").devices[0].host_path == node
    kubelet.expect(RDMA, [], ["mlx5_0", "mlx5_1"])


def test_a_vf_that_lost_its_driver_meanwhile_is_not_listed_as_healthy(daemon, kubelet, host):
    host.add_hca("pf", "0000:10:00.0")
    host.add_hca("vf", "0000:10:00.2", pf="0000:10:00.0")
    daemon.start()
    kubelet.expect(RDMA, ["pf", "vf"])
    stop(daemon, kubelet)
    host.remove_hca("vf")
    block(host.port("pf") / "state")
    daemon.start()
    assert first_list(kubelet, RDMA) == {"pf": "Healthy", "vf": "Unhealthy"}


def restart_with_slow_nvml(daemon, driver):
    put(driver.folder / "slow", 600)
    daemon.start(env=driver.env)


@pytest.mark.parametrize("cdi", [False, True])
def test_a_gpu_is_granted_with_the_minor_that_it_has_now(daemon, kubelet, folder, driver, cdi):
    first, second = driver.add(), driver.add()
    table = f'[cdi]\nenabled = {str(cdi).lower()}\ndir = "{folder}/cdi"'
    daemon.start(f"[nvidia]\ndevice_nodes = true\n{table}", env=driver.env)
    kubelet.expect(GPU, [first.uuid, second.uuid])
    stop(daemon, kubelet)
    driver.reload(second, first, bind=False)
    restart_with_slow_nvml(daemon, driver)
    grant = kubelet.allocate(GPU, first.uuid)
    granted = resolve(folder / "cdi", grant.cdi_devices[0].name) if cdi else nodes(grant)
    assert "/dev/nvidia1" in granted and "/dev/nvidia0" not in granted


@pytest.mark.parametrize("change", ["binding", "card"])
def test_a_verdict_on_another_binding_or_card_does_not_count(daemon, kubelet, driver, change):
    card, other = driver.add(), driver.add()
    driver.plug(other.address, "nvidia")
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    stop(daemon, kubelet)
    if change == "binding":
        driver.plug(card.address, "nvidia")
    else:
        card.uuid = "GPU-0123"
        card.show_information()
    # Under the same binding nothing is asked of the driver, which may be busy with another card.
    block(other.procfs / f"gpus/{other.address}/information")
    restart_with_slow_nvml(daemon, driver)
    assert first_list(kubelet, GPU) == {card.uuid: "Unhealthy", other.uuid: "Healthy"}


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 0), (0, 1)])
def test_a_mig_layout_that_has_changed_is_not_listed_as_healthy(
    daemon, kubelet, driver, before, after
):
    card = driver.add()
    old = card.divide(*["1g.10gb"] * before) if before else [card.uuid]
    daemon.start('[nvidia]\nmig_strategy = "single"', env=driver.env)
    kubelet.expect(GPU, old)
    stop(daemon, kubelet)
    card.divide(*["3g.40gb"] * after)
    restart_with_slow_nvml(daemon, driver)
    assert first_list(kubelet, GPU) == dict.fromkeys(old, "Unhealthy")


def test_an_intel_gpu_that_hangs_is_listed_as_sysfs_shows_it_now(daemon, kubelet, host):
    host.reboot("first")
    moved, unbound = DrmCard(host.root, 0), DrmCard(host.root, 1)
    daemon.start("[[intel_gpu]]")
    kubelet.expect("intel.com/gpu", ["card0", "card1"])
    stop(daemon, kubelet)
    for card in moved, unbound:
        card.unbind()
        block(card.function / "sriov_numvfs")
    moved.bind("i915", 2)
    daemon.start()
    assert first_list(kubelet, "intel.com/gpu") == {"card2": "Healthy", "card1": "Unhealthy"}
    assert nodes(kubelet.allocate("intel.com/gpu", "card2")) == moved.nodes
