"""Volcano's settings, and its handshake with a stand-in API server that can fail."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from tests.kit.daemon import alive
from tests.rigs.waiting import wait_for

MEMORY, NUMBER, RDMA = "volcano.sh/gpu-memory", "volcano.sh/gpu-number", "tencent.com/rdma"
INDEX = "volcano.sh/gpu-index"
SHARE = '[nvidia]\nstrategy = "share"\n'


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
    assert "no Pending pod" in kubelet.refusal(MEMORY, "1-0")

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


class Gang:
    """Four pods that ask for one whole card each. The pod `pN` is named card N."""

    def __init__(self, daemon, driver, api, kubelet):
        self.daemon, self.driver, self.api, self.kubelet = daemon, driver, api, kubelet
        self.uuids = [driver.add().uuid for _ in range(4)]
        for n in range(4):
            api.schedule(f"p{n}", NUMBER, [1], str(n))
        kubelet.serve_pod_resources()
        kubelet.start_container("default/plain", {})
        self.start()

    def start(self):
        node = f'{self.api.table}kubelet_root = "{self.kubelet.root}"'
        self.daemon.start(f'[nvidia]\nstrategy = "number"\n{node}', env=self.driver.env)
        self.kubelet.expect(NUMBER, self.uuids)
        wait_for(lambda: self.api.node["status"], "the Node to be told of the cards")

    def hear_of(self, name):
        with self.kubelet.books:
            self.kubelet.manager.running[f"default/{name}"] = name

    def admit(self, name):
        """Return the index of the card that the pod is granted, whose ID it must also have."""
        self.hear_of(name)
        (uuid,) = self.kubelet.start_container(f"default/{name}", {NUMBER: 1}, "c0")[NUMBER]
        grant = ContainerGrant.FromString(self.kubelet.manager.entries[-1].grant)
        assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == uuid
        return self.uuids.index(uuid)

    def notes(self, name):
        return self.api.pods[name]["metadata"]["annotations"]

    def wait_annotated(self, name, index):
        wanted = {INDEX: str(index), "volcano.sh/gpu-assigned": "true"}
        wait_for(lambda: wanted.items() <= self.notes(name).items(), f"{name} to have {wanted}")


@pytest.fixture
def gang(daemon, driver, api, kubelet):
    return Gang(daemon, driver, api, kubelet)


def test_each_pod_gets_its_own_card_for_one_patch_in_whatever_order_they_come(gang, api):
    assert [gang.admit(f"p{n}") for n in (2, 0, 3, 1)] == [2, 0, 3, 1]
    patches = [each.rpartition("/")[2] for each in api.writes() if "/pods/" in each]
    assert patches == ["p2", "p0", "p3", "p1"]


def test_a_pod_that_the_kubelet_has_just_rejected_is_not_taken_for_the_next(gang, api):
    gang.hear_of("p3")
    with ThreadPoolExecutor() as pool:
        admitted = pool.submit(gang.admit, "p1")
        wait_for(lambda: api.requests.count("GET pods") > 1, "a second look at the pods")
        with api.lock:
            api.pods["p3"]["status"] = {"phase": "Failed"}
        assert admitted.result() == 1


def test_a_pod_that_an_earlier_kubelet_rejected_keeps_the_card_of_its_init_container(
    gang, api, kubelet
):
    with api.lock:
        spec = api.pods["p2"]["spec"]
        spec["initContainers"] = [spec["containers"][0] | {"name": "init"}]
        api.pods["p2"]["status"] = {"phase": "Pending", "startTime": "2026-01-01T00:00:00Z"}
    gang.hear_of("p2")
    (reused,) = kubelet.start_container("default/p2", {NUMBER: 1}, "init")[NUMBER]
    grant = kubelet.allocate(NUMBER, reused)
    assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == reused == gang.uuids[2]


def test_a_queued_pod_with_a_deleted_pods_name_is_not_taken_for_the_next(gang, api):
    assert gang.admit("p0") == 0
    with api.lock:
        api.schedule("p0", NUMBER, [1], "0")
        api.pods["p0"]["metadata"]["uid"] = "successor"
    assert gang.admit("p1") == 1


def test_a_pod_that_the_kubelet_rejected_half_way_is_not_taken_for_the_next(gang, api):
    with api.lock:
        del api.pods["p3"]
        api.schedule("p2", NUMBER, [1, 1], "2,3")
    assert gang.admit("p2") == 2
    assert gang.admit("p1") == 1


def test_a_static_pod_does_not_take_the_card_of_a_waiting_pod(gang, kubelet):
    gang.hear_of("static")
    (advised,) = kubelet.prefer(NUMBER, 1)
    assert "no Pending pod" in kubelet.refusal(NUMBER, advised)
    assert gang.admit("p0") == 0


def test_the_kubelet_is_not_asked_for_its_pods_once_it_has_set_ids_aside(gang, api, kubelet):
    # This pod would be ruled out if it were asked, as the kubelet has not heard of it.
    api.schedule("pair", NUMBER, [2], "0,3")
    first, last = gang.uuids[0], gang.uuids[3]
    assert set(kubelet.prefer(NUMBER, 2, must=[last])) == {first, last}
    grant = kubelet.allocate(NUMBER, first, last)
    assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == f"{first},{last}"


def test_a_pod_that_is_deleted_during_its_admission_does_not_hold_up_the_kubelet(
    gang, api, kubelet
):
    gang.hear_of("p1")
    (advised,) = kubelet.prefer(NUMBER, 1)
    with api.lock:
        del api.pods["p1"]
    assert kubelet.refusal(NUMBER, advised)
    assert api.requests.count("PATCH namespaces/default/pods/p1") <= 1


def test_a_wrong_guess_is_corrected_and_does_not_spread(gang, kubelet):
    kubelet.pod_resources_silent = True
    assert gang.admit("p3") == 0
    gang.wait_annotated("p3", 0)
    wait_for(lambda: gang.notes("p0")[INDEX] == "3", "the waiting pod to get the other card")
    kubelet.pod_resources_silent = False
    assert [gang.admit(name) for name in ("p0", "p1", "p2")] == [3, 1, 2]
    gang.wait_annotated("p0", 3)
    gang.daemon.wait_status("devices", "gpu0", lambda row: row["pods"] == ["default/p3"])


def test_a_guess_changes_no_pods_card_before_the_checkpoint_has_confirmed_it(gang, api, kubelet):
    kubelet.pod_resources_silent = True
    assert gang.admit("p0") == 0
    with api.lock:
        gang.notes("p1")[INDEX] = "0"
    grant = kubelet.allocate(NUMBER, gang.uuids[1])
    assert (grant.envs["NVIDIA_VISIBLE_DEVICES"], gang.notes("p1")[INDEX]) == (gang.uuids[1], "0")
    gang.hear_of("p1")
    kubelet.admit("default/p1", NUMBER, gang.uuids[1], container="c0", grant=grant)
    gang.wait_annotated("p1", 1)


def test_a_correction_is_made_after_a_restart_and_its_failure_is_shown(gang, api, kubelet):
    kubelet.pod_resources_silent = True
    api.forbidden = ("PATCH namespaces/default/pods/p3",)
    assert gang.admit("p3") == 0
    gang.daemon.wait_log("cannot correct the annotations of Volcano's pods")
    gang.daemon.stop()
    api.forbidden = ()
    gang.start()
    gang.wait_annotated("p3", 0)


def test_an_edit_of_a_served_pods_annotation_frees_no_card_and_is_undone(gang, api):
    assert gang.admit("p0") == 0
    with api.lock:
        gang.notes("p0").clear()
        gang.notes("p1")[INDEX] = "0"
    assert gang.admit("p1") == 1
    gang.wait_annotated("p0", 0)
