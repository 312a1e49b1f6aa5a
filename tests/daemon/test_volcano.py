"""Volcano's settings, and its handshake with a stand-in API server that can fail."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit.daemon import alive
from tests.kit.nvml import NvidiaDriver
from tests.rigs.waiting import wait_for

MEMORY, NUMBER, RDMA = "volcano.sh/gpu-memory", "volcano.sh/gpu-number", "tencent.com/rdma"
SHARE = '[nvidia]\nstrategy = "share"\n'


@pytest.fixture
def driver(folder, host):
    return NvidiaDriver(folder / "nvml", host.root)


def test_a_flag_beats_a_variable_beats_volcanos_file_beats_the_toml(daemon, driver, folder):
    def served(*flags, **env):
        found = daemon.cli("discover", "--json", *flags, env=driver.env | env)
        (device,) = json.loads(found.stdout)["devices"]
        return device["resource"], device["units"]

    driver.add(mib=60)
    file = folder / "volcano.yaml"
    file.write_text("version: v1\nflags: {GPUStrategy: share, GPUMemoryFactor: 3}")
    daemon.configure('[nvidia]\nstrategy = "whole"\nmemory_factor = 2')
    assert served("--gpu-strategy=share") == (MEMORY, 30)
    assert served(CONFIG_FILE=str(file)) == (MEMORY, 20)
    assert served(f"--config-file={file}", GPU_MEMORY_FACTOR="4") == (MEMORY, 15)
    assert served(f"--config-file={file}", GPU_STRATEGY="number") == (NUMBER, 0)
    flags = ("--gpu-strategy=share", "--gpu-memory-factor=5")
    assert served(*flags, GPU_STRATEGY="number", GPU_MEMORY_FACTOR="4") == (MEMORY, 12)

    daemon.configure("")
    file.write_text('{"version": "v1beta1", "flags": {"GPUMemoryFactor": 6}}')
    assert served(f"--config-file={file}") == (MEMORY, 10)


@pytest.mark.parametrize(
    ("toml", "flags", "env", "named"),
    [
        ("[nvidia]\nmemory_factor = 0", [], {}, "memory_factor"),
        ('[nvidia]\nstrategy = "mig"', [], {}, "strategy"),
        ("", ["--gpu-memory-factor=0"], {}, "--gpu-memory-factor"),
        ("", [], {"GPU_STRATEGY": "half"}, "GPU_STRATEGY"),
        ("[nvidia]", [], {"DP_DISABLE_HEALTHCHECKS": "48,xid"}, "'xid' is not"),
    ],
)
def test_a_bad_setting_is_a_config_error_that_names_it(daemon, toml, flags, env, named):
    daemon.start(toml, *flags, env=env)
    assert daemon.process.wait(60) != 0
    assert named in daemon.log


def test_the_schedulers_card_is_granted_whichever_ids_the_kubelet_picked(
    daemon, driver, api, kubelet
):
    bad, good = driver.add(mib=2, ecc=1), driver.add(mib=2)
    driver.add(mib=1, mig=1)
    daemon.start(f"{SHARE}device_nodes = true\n{api.table}", env=driver.env)
    kubelet.expect(MEMORY, ["1-0", "1-1"], ["0-0", "0-1", "2-0"])
    published = {"volcano.sh/gpu-unhealthy-ids": "0,2"}
    wait_for(lambda: api.node["metadata"]["annotations"] == published, "the bad cards")
    assert api.node["status"]["capacity"] == {NUMBER: "3"}
    daemon.wait_log("the GPUs differ in memory")

    # The refused pod stays Pending here, and is the older of the two.
    api.schedule("refused", MEMORY, [2], "0")
    assert "gpu0 is Unhealthy" in kubelet.refusal(MEMORY, "1-0", "1-1")
    api.schedule("served", MEMORY, [2], "1")
    grant = kubelet.allocate(MEMORY, "0-0", "2-0")
    assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == good.uuid
    assert grant.envs["VOLCANO_GPU_ALLOCATED"] == "2"
    paths = {node.host_path for node in grant.devices}
    assert f"/dev/nvidia{good.minor}" in paths
    assert f"/dev/nvidia{bad.minor}" not in paths
    assert "no Pending pod" in kubelet.refusal(MEMORY, "1-0", "1-1")

    # As a kubelet that has lost its checkpoint leaves it.
    api.node["status"] = {"capacity": {NUMBER: "0"}}
    wait_for(lambda: api.node["status"]["capacity"] == {NUMBER: "3"}, "the capacity to return")


def test_a_silent_api_server_delays_nothing_else(daemon, driver, api, host, kubelet):
    card, other = driver.add(mib=1), driver.add(mib=1)
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(f"[[rdma]]\n{SHARE}{api.table}", env=driver.env)
    kubelet.expect(MEMORY, ["0-0", "1-0"])
    kubelet.expect(RDMA, ["mlx5_0"])
    api.schedule("patient", MEMORY, [1], "0")
    api.answering.clear()

    with ThreadPoolExecutor() as pool:
        asked = pool.submit(kubelet.refusal, MEMORY, "0-0")
        wait_for(lambda: "GET pods" in api.requests, "the search for the pod")
        assert kubelet.allocate(RDMA, "mlx5_0").devices
        other.set(ecc=1)
        kubelet.expect(MEMORY, ["0-0"], ["1-0"])
        assert not asked.done()
        assert "does not answer" in asked.result()

    api.answering.set()
    assert kubelet.allocate(MEMORY, "0-0").envs["NVIDIA_VISIBLE_DEVICES"] == card.uuid
    wait_for(lambda: "gpu" not in api.node["metadata"]["annotations"], "the lock to be lifted")


def test_an_allocate_outlasts_a_short_outage(daemon, driver, api, kubelet):
    card = driver.add()
    api.failure = 503
    api.schedule("patient", NUMBER, [1], "0")
    daemon.start(f'[nvidia]\nstrategy = "number"\n{api.table}', env=driver.env)
    kubelet.expect(NUMBER, [card.uuid])
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(kubelet.allocate, NUMBER, card.uuid)
        wait_for(lambda: api.requests.count("GET pods") > 1, "a second try")
        api.failure = 0
        assert asked.result().envs["NVIDIA_VISIBLE_DEVICES"] == card.uuid


def test_the_schedulers_card_is_withheld_under_another_strategy(daemon, driver, api, kubelet):
    picked, given = driver.add(), driver.add()
    kubelet.serve_pod_resources()
    node = f'{api.table}\nkubelet_root = "{kubelet.root}"'
    daemon.start(f'[nvidia]\nstrategy = "number"\n{node}', env=driver.env)
    api.schedule("job", NUMBER, [1], "1")
    assert kubelet.admit("ml/job", NUMBER, picked.uuid).envs["NVIDIA_VISIBLE_DEVICES"] == given.uuid
    daemon.wait_status("devices", "gpu1", lambda row: row["pods"] == ["ml/job"])
    kubelet.expect(NUMBER, [picked.uuid, given.uuid])
    daemon.reload(f"[nvidia]\n{node}")
    kubelet.expect("nvidia.com/gpu", [picked.uuid], [given.uuid])
    assert "held by pod ml/job" in kubelet.refusal("nvidia.com/gpu", given.uuid)
    kubelet.expect(NUMBER, [], [picked.uuid])
    kubelet.end("ml/job")
    kubelet.expect("nvidia.com/gpu", [picked.uuid, given.uuid])


def test_a_card_is_withheld_while_the_scheduler_would_undercount_its_memory(
    daemon, driver, api, kubelet
):
    driver.add(mib=8), driver.add(mib=8)
    kubelet.serve_pod_resources()
    config = f'{SHARE}memory_factor = {{}}\n{api.table}\nkubelet_root = "{kubelet.root}"'
    daemon.start(config.replace("{}", "4"), env=driver.env)
    api.schedule("job", MEMORY, [1], "1")
    kubelet.admit("ml/job", MEMORY, "0-0")
    daemon.wait_status("devices", "gpu1", lambda row: row["pods"] == ["ml/job"])
    daemon.reload(config.replace("{}", "1"))
    daemon.wait_reason("gpu1", "held by pod ml/job")
    published = {"volcano.sh/gpu-unhealthy-ids": "1"}
    wait_for(lambda: api.node["metadata"]["annotations"] == published, "the scheduler to be told")
    kubelet.end("ml/job")
    kubelet.expect(MEMORY, [f"{card}-{n}" for card in (0, 1) for n in range(8)])


def test_a_slow_allocate_meets_no_list_of_pods_and_outlives_its_worker(
    daemon, driver, api, kubelet
):
    card = driver.add()
    kubelet.serve_pod_resources()
    node = f'{api.table}\nkubelet_root = "{kubelet.root}"'
    daemon.start(f'[nvidia]\nstrategy = "number"\n{node}', env=driver.env)
    kubelet.expect(NUMBER, [card.uuid])
    pid = daemon.worker_pid("kube")
    api.schedule("job", NUMBER, [1], "0")
    api.failure = 503
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(kubelet.allocate, NUMBER, card.uuid)
        wait_for(lambda: api.requests.count("GET pods") > 1, "a second try")
        calls = kubelet.pod_resources_calls
        for _ in range(2):
            daemon.status()  # Each would have it asked.
        assert kubelet.pod_resources_calls == calls
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not alive(pid), "the worker to die")
        api.failure = 0
        assert asked.result().envs["NVIDIA_VISIBLE_DEVICES"] == card.uuid
    kubelet.wait_asked(1)
