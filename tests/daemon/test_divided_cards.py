"""What a pod is told when the GPU that it holds is divided in another way."""

import shutil
from contextlib import suppress

import grpc
import pytest

from tests.daemon.test_dra_changes import expect_unusable
from tests.kit.amdgpu import AmdDriver
from tests.kit.host import put
from tests.kit.nvml import NO_PERMISSION, NvidiaDriver
from tests.rigs.waiting import wait_for

MIG, SMALL, LARGE = '[nvidia]\nmig_strategy = "mixed"\n', "1g.10gb", "2g.20gb"


@pytest.fixture
def driver(folder, host):
    return NvidiaDriver(folder / "nvml", host.root)


@pytest.fixture
def held(daemon, cluster, host, driver):
    """Return a GPU with these instances. A claim has the first, or else the whole GPU."""

    def start(*profiles, toml=MIG):
        driver.add_capabilities(gpu := driver.add())
        if profiles:
            gpu.divide(*profiles)
        host.reboot("first")
        daemon.start(toml + cluster.config("*"), env=driver.env, boot_hold=0).wait_probed()
        cluster.start("job", own=min(wait_for(cluster.offered, "the slices")))
        wait_for(lambda: verdict(cluster) == "HEALTHY", "the claim's health")
        return gpu

    return start


def verdict(cluster):
    with suppress(grpc.RpcError):
        return "".join(cluster.health().values()).partition(" ")[0]


@pytest.mark.parametrize("refusal", ["", f"{NO_PERMISSION} GetMaxMig"])
def test_a_whole_gpu_fails_in_mig_mode_until_that_is_undone(held, daemon, cluster, refusal):
    gpu = held(toml="[nvidia]\n")
    before = cluster.given("job")
    gpu.set(refuse=refusal)
    gpu.divide(SMALL)
    expect_unusable(daemon, cluster)
    gpu.set(refuse="", mig=0)
    gpu.raise_xid(0)
    wait_for(lambda: (verdict(cluster), cluster.given("job")) == ("HEALTHY", before), "its return")


@pytest.mark.parametrize("change", ["divided anew", "emptied", "made whole"])
def test_a_destroyed_instance_fails_its_claim(held, daemon, cluster, change):
    gpu = held(SMALL)
    gpu.divide(*[LARGE] * (change == "divided anew"))
    if change == "made whole":
        gpu.set(mig=0)
    expect_unusable(daemon, cluster)
    daemon.wait_problem("dra", "claim default/job has gpu0:0, which is gone")


def test_a_destroyed_instance_raises_a_problem_for_a_grant(daemon, cluster, kubelet, driver):
    gpu, resource = driver.add(), f"nvidia.com/mig-{SMALL}"
    (uuid,) = gpu.divide(SMALL)
    daemon.start(MIG + cluster.config(), env=driver.env)
    kubelet.expect(resource, [uuid])
    kubelet.admit("default/job", resource, uuid)
    gpu.divide()
    daemon.wait_problem("device", f"pod default/job has {uuid}, whose card is now divided")


def test_an_instance_behind_a_claims_nodes_is_withheld(held, daemon):
    # The new instance is gi1/ci0 again, and so has the same nodes in /dev/nvidia-caps.
    held(SMALL).divide(LARGE)
    row = daemon.wait_status("devices", "gpu0:0", lambda row: LARGE in row["key"])
    assert "is still held by pod default/job" in row["reason"]


@pytest.mark.parametrize("setting", ['mig_strategy = "none"', 'strategy = "number"'])
def test_an_instance_that_is_only_left_out_has_not_failed(held, daemon, cluster, setting):
    held(SMALL)
    daemon.reload(f"[nvidia]\n{setting}\n{cluster.config('*')}")
    wait_for(lambda: verdict(cluster) != "HEALTHY", "the instance to be left out")
    assert verdict(cluster) == "UNKNOWN" and cluster.given("job")


def test_a_sound_instance_is_never_unhealthy_after_a_reboot(held, daemon, cluster, host, driver):
    held(SMALL)
    put(driver.folder / "slow", 2)
    daemon.stop()
    shutil.rmtree(cluster.cdi_dir)
    host.reboot("second")
    daemon.start(env=driver.env)
    seen = []
    wait_for(lambda: seen.append(verdict(cluster)) or seen[-1] == "HEALTHY", "the first probe")
    assert "UNHEALTHY" not in seen


@pytest.mark.parametrize(("before", "after"), [("SPX", "DPX"), ("DPX", "SPX"), ("DPX", "QPX")])
def test_an_amd_card_that_changes_its_mode_fails_its_claim(daemon, cluster, host, before, after):
    gpu = AmdDriver(host).add("0000:05:00.0", mode=before)
    daemon.start(f"[[amd_gpu]]\n{cluster.config('*')}")
    cluster.start("job", own=min(wait_for(cluster.offered, "the slices")))
    gpu.divide(after)
    count = {"SPX": 1, "DPX": 2, "QPX": 4}[after]
    wait_for(lambda: len(daemon.status()["devices"]) == count, "the new devices")
    expect_unusable(daemon, cluster)
