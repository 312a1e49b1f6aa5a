"""What a pod is told when the GPU that it holds is divided in another way."""

import shutil
from contextlib import suppress

import grpc
import pytest

from tests.daemon.test_dra_changes import expect_unusable
from tests.kit.amdgpu import AmdDriver
from tests.kit.host import put
from tests.kit.nvml import NO_PERMISSION
from tests.rigs.waiting import wait_for

MIG, SMALL, LARGE = '[nvidia]\nmig_strategy = "mixed"\n', "1g.10gb", "2g.20gb"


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


def test_a_whole_gpu_fails_in_mig_mode_until_that_is_undone(held, daemon, cluster):
    gpu = held(toml="[nvidia]\n")
    before = cluster.given("job")
    gpu.divide(SMALL)
    expect_unusable(daemon, cluster)
    gpu.set(mig=0)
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


def test_a_destroyed_instance_raises_a_problem_for_a_grant(daemon, cluster, kubelet, host, driver):
    host.reboot("first")
    gpu, resource = driver.add(), f"nvidia.com/mig-{SMALL}"
    (uuid,) = gpu.divide(SMALL)
    daemon.start(MIG + cluster.config(), env=driver.env)
    kubelet.expect(resource, [uuid])
    kubelet.admit("default/job", resource, uuid)
    gpu.divide()
    daemon.wait_problem("device", f"pod default/job has {uuid}, whose card is now divided")

    # After a reboot, a script may be about to make the instance again.
    daemon.stop()
    host.reboot("second")
    daemon.start(env=driver.env).wait_problem("device", "has no instances")
    assert "default/job" not in str(daemon.problems("device"))


@pytest.mark.parametrize("lose_state", [False, True])
def test_an_instance_behind_a_claims_nodes_is_withheld(held, daemon, driver, lose_state):
    gpu = held(SMALL)
    daemon.stop()
    if lose_state:
        shutil.rmtree(daemon.state_dir)
    # The new instance is gi1/ci0 again, and so has the same nodes in /dev/nvidia-caps.
    gpu.divide(LARGE)
    daemon.start(env=driver.env).wait_reason("gpu0:0", "is still held by")


@pytest.mark.parametrize("minors", ["known", "unknown"])
def test_compute_instances_of_one_gpu_instance_go_to_two_claims(
    daemon, cluster, host, driver, minors
):
    gpu = driver.add()
    gpu.divide("1c.2g.20gb", "1c.2g.20gb")
    gpu.set(**{"mig1/gpu_instance": 1, "mig1/compute_instance": 1})
    gpu.show_instances(1)
    put(gpu.procfs / "capabilities/gpu0/mig/gi1/ci1/access", "")
    if minors == "known":
        driver.add_capabilities(gpu)
        table = host.root / "proc/driver/nvidia-caps/mig-minors"
        put(table, f"{table.read_text()}gpu0/gi1/ci1/access 12")
    daemon.start(f'[nvidia]\nmig_strategy = "single"\n{cluster.config("*")}', env=driver.env)
    wait_for(lambda: len(cluster.offered()) == 2, "the slices")
    for number, name in enumerate(list(cluster.offered())):
        assert cluster.start(f"job{number}", own=name)
    assert not daemon.problems("device")


def test_an_instance_that_nvml_will_not_list_is_not_taken_for_gone(held, daemon, cluster, driver):
    gpu = held(SMALL)
    daemon.stop()
    shutil.rmtree(daemon.state_dir)
    gpu.set(refuse=f"{NO_PERMISSION} GetMaxMig")
    daemon.start(env=driver.env).wait_problem("device", "cannot list the MIG instances")
    assert cluster.refusal("job") == "" and cluster.given("job")


def test_an_admin_claim_outlives_mig_mode(daemon, cluster, driver):
    gpu = driver.add()
    daemon.start(MIG + cluster.config("*"), env=driver.env)
    cluster.expect(gpu.uuid.lower())
    before = cluster.start("monitor", admin=True, own=gpu.uuid.lower())
    gpu.divide(SMALL)
    daemon.wait_status("devices", "gpu0:0")
    assert cluster.refusal("monitor") == "" and cluster.given("monitor") == before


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
