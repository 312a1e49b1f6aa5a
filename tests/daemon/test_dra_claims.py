"""Prepare, Unprepare, and what a claim keeps through all that can happen to its node."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kit.daemon import samples
from tests.kit.dra import kubelet_state
from tests.kit.host import block, put
from tests.kit.machines import CPU, GPU, HCA
from tests.kit.nvml import NvidiaDriver
from tests.kit.troubles import hung
from tests.rigs.waiting import wait_for

A, B = "pci-0000-10-00-0", "pci-0000-11-00-0"
NAMES = "RDMA_HCAS_TENCENT_COM_RDMA"


@pytest.fixture(autouse=True)
def hardware(host):
    host.reboot("first")
    host.add_hca("mlx5_0", "0000:10:00.0", uverbs=0)
    host.add_hca("mlx5_1", "0000:11:00.0", uverbs=1)


@pytest.fixture
def served(daemon, cluster):
    daemon.start(cluster.config(HCA))
    cluster.expect(A, B)


def restart(daemon, toml=None, how=signal.SIGKILL):
    daemon.stop(how)
    daemon.start(toml)


def wait_driver(daemon):
    daemon.wait_status("resources", f"dra:{HCA}", lambda row: row["registered"])


def test_each_container_gets_its_requests_and_the_whole_claim_has_all(daemon, cluster, served):
    cluster.allocate("job", a=A, **{"b/fallback": B})
    cluster.add_pod("job", "job", main="", first="a")
    assert cluster.prepare("job") == ""
    stored = json.loads((daemon.state_dir / "claims.json").read_text())["data"]
    assert [each["ref"]["name"] for each in stored] == ["job"]
    for _ in range(2):
        assert cluster.given("job") == ({NAMES: "mlx5_0,mlx5_1"}, ["rdma_cm", "uverbs0", "uverbs1"])
        assert cluster.given("job", "b") == ({NAMES: "mlx5_1"}, ["rdma_cm", "uverbs1"])
        shutil.rmtree(cluster.cdi_dir)
        assert cluster.prepare("job") == ""
    held = {(each["container"], *each["hardware"]) for each in daemon.status()["allocations"]}
    assert held == {("main", "0000:10:00.0", "0000:11:00.0"), ("first", "0000:10:00.0")}
    assert not daemon.status()["problems"]
    cluster.expect(A, B)


def test_a_variable_names_all_that_a_container_has_or_is_not_set(daemon, cluster, folder, host):
    host.add_hca("mlx5_2", "0000:12:00.0", uverbs=2)
    driver = NvidiaDriver(folder / "nvml", host.root)
    uuids = [driver.add().uuid for _ in range(2)]
    daemon.start(f"[[rdma]]\n[nvidia]\n{cluster.config('*')}", env=driver.env)
    cluster.expect(A, B, third := "pci-0000-12-00-0", *map(str.lower, uuids))

    def seen(*asked, variable=NAMES):
        """A container's claims come in any order, and the requests of each in its own."""
        ways = (sorted(asked, key=lambda pair: pair[0], reverse=way) for way in (False, True))
        (value,) = {cluster.given_all(*way)[0].get(variable) for way in ways}
        return value

    cluster.allocate("job", a=A, b=B)
    cluster.allocate("more", c=third)
    cluster.add_pod("job", "job", main="a b", first="a")
    assert cluster.prepare("job") == ""
    assert seen(("job", "a"), ("job", "b")) == "mlx5_0,mlx5_1"
    cluster.add_claim("job", "more", main="")
    assert cluster.prepare("more") == ""
    everything = ("job", "a"), ("job", "b"), ("more", "")
    assert (seen(*everything), seen(("job", "a"))) == ("mlx5_0,mlx5_1,mlx5_2", "mlx5_0")
    assert not daemon.problems("dra")

    # A second pod shares the last request, which can now set no value that is right for both.
    cluster.add_pod("odd", "job", main="b")
    daemon.wait_problem("dra", f"container main of pod default/odd goes without {NAMES}")
    wait_for(lambda: seen(("job", "b")) is None, "the variable to go")
    assert cluster.given("job", "b")[1] == ["rdma_cm", "uverbs1"]
    assert (seen(*everything), seen(("job", "a"))) == ("mlx5_0,mlx5_1,mlx5_2", None)

    # From Kubernetes 1.35, an init container is given the requests of the later containers.
    cluster.allocate("gpus", x=uuids[0].lower(), y=uuids[1].lower())
    cluster.add_pod("gpus", "gpus", init="x y", one="x", two="y")
    assert cluster.prepare("gpus") == ""
    x, y, variable = ("gpus", "x"), ("gpus", "y"), "NVIDIA_VISIBLE_DEVICES"
    found = [seen(*asked, variable=variable) for asked in ([x, y], [x], [y])]
    assert found == ["void", uuids[0], "void"]


def test_unprepare_needs_neither_the_api_server_nor_the_disk(daemon, cluster, served):
    cluster.start("job", hca=A)
    restart(daemon, how=signal.SIGTERM)  # So that no write is under way.
    wait_driver(daemon)
    cluster.api.answering.clear()
    os.kill(daemon.worker_pid("kube"), signal.SIGSTOP)
    with hung(daemon.state_dir / ".claims.json.tmp"):
        for claim in ("job", "job", "unknown"):
            cluster.unprepare(claim)
        wait_for(lambda: not daemon.status()["claims"], "the claim to end")
        restart(daemon)
    assert daemon.status()["claims"] == []
    wait_for(lambda: not any(cluster.cdi_dir.iterdir()), "the spec to go")


def test_prepare_sits_out_brief_faults(daemon, cluster, host, served):
    def wait_reason(words):
        wait_for(lambda: any(words in c["reason"] for c in daemon.status()["claims"]), words)

    host.set_state("mlx5_0", "INIT")
    cluster.expect(B)
    cluster.allocate("job", hca=A)
    cluster.add_pod("job", "job")
    cluster.api.failure = 503
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(cluster.prepare, "job")
        wait_reason("cannot read it: the API server")
        os.kill(daemon.worker_pid("kube"), signal.SIGKILL)
        cluster.api.failure = 0
        wait_reason("mlx5_0 is Unhealthy: port 1 INIT")
        assert "default/job is not prepared: mlx5_0" in daemon.cli("status").stdout
        host.set_state("mlx5_0", "ACTIVE")
        assert asked.result() == ""


def test_what_prepare_refuses(daemon, cluster, served):
    cluster.start("first", hca=A)
    for claim, device in ("second", A), ("stranger", "pci-0000-99-00-0"), ("replaced", B):
        cluster.allocate(claim, hca=device)
        cluster.add_pod(claim, claim)
    cluster.api.claims["replaced"]["metadata"]["uid"] = "another"
    with ThreadPoolExecutor() as pool:
        refusals = list(pool.map(cluster.refusal, ("second", "stranger", "replaced")))
    assert "mlx5_0 is still held by claim default/first" in refusals[0]
    assert "pci-0000-99-00-0 is not served through DRA" in refusals[1]
    assert "another claim has its name" in refusals[2]

    assert cluster.start("monitor", admin=True, hca=A)[1] == ["rdma_cm", "uverbs0"]
    cluster.unprepare("first")
    restart(daemon, how=signal.SIGTERM)  # So that no write is under way.
    wait_driver(daemon)
    with hung(daemon.state_dir / ".claims.json.tmp"):
        assert "claims.json cannot be written" in cluster.prepare("second")
    assert cluster.prepare("second") == ""


def test_one_slot_only_applies_to_new_claims(daemon, cluster, folder, host):
    driver = NvidiaDriver(folder / "nvml", host.root)
    driver.add()
    daemon.start(f"nvidia.slots = 4\n{cluster.config(GPU)}", env=driver.env)
    slots = wait_for(lambda: sorted(cluster.offered()), "the slots")
    cluster.start("old", gpu=" ".join(slots[:2]))
    daemon.configure(f"nvidia = {{slots = 4, one_slot_only = true}}\n{cluster.config(GPU)}")
    assert daemon.cli("reload").returncode == 0
    cluster.allocate("new", gpu=" ".join(slots[2:]))
    assert "must ask for 1, not 2" in cluster.refusal("new")
    assert cluster.prepare("old") == ""
    assert cluster.start("monitor", admin=True, gpu=" ".join(slots))


def test_health_is_that_of_the_hardware(daemon, cluster, host, served):
    def expect(health):
        wait_for(lambda: cluster.health() == {A: health}, health)

    cluster.start("job", hca=A)
    expect("HEALTHY")
    host.set_state("mlx5_0", "DOWN")
    wait_for(lambda: cluster.health()[A].startswith("UNHEALTHY mlx5_0: port 1 DOWN"), "the fault")
    # Its pod's sandbox may be made again, and it keeps what it has.
    assert cluster.prepare("job") == ""
    host.set_state("mlx5_0", "ACTIVE")
    assert "default/job" in daemon.cli("drain", "mlx5_0").stdout
    expect("UNHEALTHY mlx5_0: drained")
    daemon.cli("undrain", "mlx5_0")
    daemon.reload(cluster.config())
    daemon.wait_reason("mlx5_0", "held by pod default/job")
    expect("HEALTHY")

    # A worker that is slow to start has found no fault.
    block(host.port("mlx5_0") / "state")
    restart(daemon)
    wait_driver(daemon)
    expect("UNKNOWN")


def test_a_gpu_that_is_trusted_through_a_restart_is_known_once_probed(
    daemon, cluster, folder, host
):
    """Its first report says just what was listed before the probe."""
    driver = NvidiaDriver(folder / "nvml", host.root)
    name = driver.add().uuid.lower()
    daemon.start(f"[nvidia]\n{cluster.config(GPU)}", env=driver.env)
    cluster.expect(name)
    cluster.start("job", gpu=name)
    wait_for(lambda: cluster.health() == {name: "HEALTHY"}, "its health")
    daemon.stop()
    put(driver.folder / "slow", 2)
    daemon.start(env=driver.env)
    daemon.wait_probed()
    cluster.allocate("monitor", admin=True, gpu=name)
    daemon.wait_status("resources", f"dra:{GPU}", lambda row: row["registered"])
    assert cluster.prepare("monitor") == ""
    wait_for(lambda: cluster.health() == {name: "HEALTHY"}, "its health")


def test_a_card_that_has_gone_stays_unhealthy_through_a_restart(daemon, cluster, host, served):
    cluster.start("job", hca=A)
    daemon.stop()
    host.remove_hca("mlx5_0")
    daemon.start()
    wait_driver(daemon)
    wait_for(lambda: cluster.health().get(A, "").startswith("UNHEALTHY mlx5_0: "), "its health")


def test_a_container_that_restarts_gets_its_cards_new_name(daemon, cluster, host):
    daemon.start(f"rdma.library_env = true\n{cluster.config(HCA)}")
    cluster.expect(A, B)
    assert cluster.start("job", hca=A)[0]["NCCL_IB_HCA"] == "=mlx5_0"
    host.rename_hca("mlx5_0", "ibp16s0")
    wait_for(lambda: (cluster.given("job") or [{}])[0].get("NCCL_IB_HCA") == "=ibp16s0", "it")


@pytest.mark.parametrize("lose_state", [False, True])
def test_after_a_reboot_a_claim_has_the_same_card_under_its_new_nodes(
    daemon, cluster, host, served, lose_state
):
    cluster.start("job", hca=A)
    daemon.stop()
    shutil.rmtree(cluster.cdi_dir)
    if lose_state:
        shutil.rmtree(daemon.state_dir)
    host.reboot("second")
    for name in ("mlx5_0", "mlx5_1"):
        host.remove_hca(name)
    host.add_hca("mlx5_0", "0000:11:00.0", uverbs=0)
    daemon.start()
    cluster.expect(B)
    assert "is gone" in cluster.refusal("job")
    assert cluster.given("job") is None

    host.add_hca("mlx5_1", "0000:10:00.0", uverbs=1)
    wait_for(lambda: cluster.given("job"), "the spec, without a Prepare")
    assert daemon.cli("drain", "mlx5_1").returncode == 0
    assert "mlx5_1 is Unhealthy: drained" in cluster.refusal("job")
    daemon.cli("undrain", "--all")
    assert cluster.prepare("job") == ""
    assert cluster.given("job") == ({NAMES: "mlx5_1"}, ["rdma_cm", "uverbs1"])
    cluster.expect(A, B)


def test_after_a_reboot_a_claim_has_the_variables_of_a_card_that_is_up(daemon, cluster, host):
    host.add_hca("mlx5_2", "0000:12:00.0", netdevs=["eth2"], link_layer="Ethernet")
    host.set_gids("mlx5_2", ("eth2", "10.0.0.2"))
    daemon.start(f"rdma.library_env = true\n{cluster.config(HCA)}")
    cluster.expect(A, B, roce := "pci-0000-12-00-0")
    before = cluster.start("job", hca=roce)
    assert "NCCL_IB_GID_INDEX" in before[0]
    daemon.stop()
    host.reboot("second")
    host.set_state("mlx5_2", "DOWN")
    host.set_gids("mlx5_2")
    daemon.start()
    cluster.expect(A, B)
    assert "mlx5_2 is Unhealthy" in cluster.refusal("job")
    host.set_gids("mlx5_2", ("eth2", "10.0.0.2"))
    daemon.wait_status("devices", "mlx5_2", lambda row: "10.0.0.2" in str(row["details"]))
    host.set_state("mlx5_2", "ACTIVE")
    assert cluster.prepare("job") == ""
    assert cluster.given("job") == before


def test_a_card_that_goes_while_the_daemon_is_stopped_loses_its_nodes(
    daemon, cluster, host, served
):
    cluster.start("job", hca=A)
    daemon.stop()
    host.remove_hca("mlx5_0")
    host.add_hca("mlx5_2", "0000:12:00.0", uverbs=0)
    daemon.start()
    wait_for(lambda: cluster.given("job") is None, "its former node to be taken away")
    assert "mlx5_0 is gone" in cluster.refusal("job")


def test_a_container_can_restart_on_its_own_card_and_on_no_other(daemon, cluster, host, served):
    before = cluster.start("job", hca=A)
    shutil.rmtree(cluster.cdi_dir)
    wait_for(lambda: cluster.given("job") == before, "the spec to be written again")
    host.remove_hca("mlx5_0")
    wait_for(lambda: cluster.given("job") is None, "its former node to be taken away")
    cluster.allocate("monitor", admin=True, hca=A)
    assert "mlx5_0 is Unhealthy: gone" in cluster.refusal("monitor")
    host.add_hca("mlx5_0", "0000:10:00.0", uverbs=7)
    after = before[0], ["rdma_cm", "uverbs7"]
    wait_for(lambda: cluster.given("job") == after, "its new node")

    shutil.rmtree(cluster.cdi_dir)
    restart(daemon, 'rdma.exclude.names = "mlx5_0"\n' + cluster.config(HCA))
    cluster.expect(B)
    wait_for(lambda: cluster.given("job") == after, "the spec of a card that is left out")


def test_a_card_that_is_left_out_and_then_goes_loses_its_nodes(daemon, cluster, host, served):
    """Neither the claim nor any served device changes as it goes."""
    before = cluster.start("job", hca=A)
    restart(daemon, 'rdma.exclude.names = "mlx5_0"\n' + cluster.config(HCA))
    cluster.expect(B)
    assert cluster.prepare("job") == "" and cluster.given("job") == before
    host.remove_hca("mlx5_0")
    wait_for(lambda: cluster.given("job") is None, "its former node to be taken away")


def test_a_move_does_not_make_a_resource_short_of_what_is_expected(daemon, cluster, kubelet):
    daemon.start(f"rdma.expected = 2\n{cluster.config()}")
    kubelet.expect(HCA, ["mlx5_0", "mlx5_1"])
    kubelet.admit("ml/old", HCA, "mlx5_0")
    daemon.wait_status("devices", "mlx5_0", lambda row: row["pods"])
    daemon.reload(f"rdma.expected = 2\n{cluster.config(HCA)}[cluster]")
    cluster.expect(B)
    conditions = wait_for(lambda: cluster.api.node["status"].get("conditions"), "the conditions")
    (failure,) = (each for each in conditions if each["type"] == "DeviceFailure")
    assert failure["status"] == "False" and "expected" not in daemon.log


@pytest.mark.parametrize("how", ["reload", "restart", "lost state"])
def test_a_resource_moves_between_the_apis_and_nothing_is_offered_twice(
    daemon, cluster, kubelet, how
):
    def move(*resources):
        if how == "reload":
            return daemon.reload(cluster.config(*resources))
        daemon.stop()
        if how == "lost state":
            shutil.rmtree(daemon.state_dir)
        daemon.start(cluster.config(*resources))

    daemon.start(cluster.config())
    kubelet.expect(HCA, ["mlx5_0", "mlx5_1"])
    kubelet.admit("ml/old", HCA, "mlx5_0")
    daemon.wait_status("devices", "mlx5_0", lambda row: row["pods"])
    move(HCA)
    cluster.expect(B)
    kubelet.expect(HCA, [], ["mlx5_0"])
    assert daemon.cli("wait", HCA).returncode == 0
    cluster.allocate("early", hca=A)
    assert "held by pod ml/old" in cluster.refusal("early")
    given = cluster.start("job", hca=B)
    kubelet.end("ml/old")
    cluster.expect(A, B)

    move()
    plugin = kubelet.expect(HCA, ["mlx5_0"], ["mlx5_1"])
    assert not any(d.health == "Healthy" for _, m in plugin.lists for d in m.devices[1:])
    assert "through dra:tencent.com/rdma" in kubelet.refusal(HCA, "mlx5_1")
    wait_driver(daemon)
    assert cluster.prepare("job") == "" and cluster.given("job") == given
    assert "not served through DRA" in cluster.refusal("early")
    cluster.unprepare("job")
    kubelet.expect(HCA, ["mlx5_0", "mlx5_1"])


def test_a_move_by_reboot_does_not_hold_up_the_boot(daemon, cluster, host, served):
    daemon.stop()
    host.reboot("second")
    daemon.start(cluster.config(), boot_hold=600)
    daemon.wait_log("waiting for 2 devices")
    wait_for(lambda: daemon.status()["ready"], "readiness")


def test_a_claim_that_the_kubelet_has_lost_ends_with_its_pod(daemon, cluster, kubelet, served):
    for claim, device in ("lost", A), ("other", B):
        cluster.start(claim, hca=device)
    state = kubelet.root / "dra_manager_state"
    put(state, "{")
    daemon.wait_problem("kubelet", "dra_manager_state cannot be read")
    (kubelet.root / "pods/other").rmdir()
    put(state, kubelet_state({}))
    wait_for(lambda: [c["name"] for c in daemon.status()["claims"]] == ["default/lost"], "one")
    (kubelet.root / "pods/lost").rmdir()
    wait_for(lambda: not daemon.status()["claims"], "none")


def test_a_claim_that_another_driver_has_yet_to_unprepare(daemon, cluster, kubelet, served):
    given = cluster.start("job", hca=A)
    daemon.reload(cluster.config())
    wait_for(lambda: not cluster.api.slices, "the slices to go")
    cluster.unprepare("job", forget=False)
    restart(daemon)
    wait_driver(daemon)
    kubelet.expect(HCA, ["mlx5_1"], ["mlx5_0"])

    # The kubelet starts a pod that joins it with no Prepare.
    cluster.add_pod("next", "job")
    daemon.wait_reason("mlx5_0", "pod default/next")
    assert cluster.given("job") == given
    cluster.unprepare("job")
    kubelet.expect(HCA, ["mlx5_0", "mlx5_1"])
    wait_for(lambda: not cluster.socket.exists(), "the driver to leave")


def test_claims_without_a_kubeconfig_are_a_problem(daemon, cluster, kubelet, served):
    given = cluster.start("job", hca=A)
    daemon.reload(cluster.config().replace("kubeconfig =", "# "))
    daemon.wait_problem("dra", "set [node] kubeconfig again")
    assert cluster.given("job") == given
    cluster.unprepare("job")
    wait_for(lambda: not daemon.problems("dra"), "the problem to end with the claim")


@pytest.fixture
def pinning(daemon, cluster, folder, host):
    host.add_cpus(8, threads=1)
    pools = "default: {cpus: 0}, exclusive_a: {cpus: 2-3}, exclusive_b: {cpus: 4}"
    put(folder / "pools.yaml", f"pools: {{{pools}}}")
    runtime = cluster.runtime
    daemon.start(f"""
        cpu.pool_files = "{folder}/pools.yaml"
        cpu.nri_socket = "{runtime.nri_socket}"
        cpu.cri_socket = "{runtime.cri_socket}"
        {cluster.config(f"{CPU}*")}
    """)
    cluster.expect("cpu2", "cpu3", "cpu4")
    daemon.wait_status("workers", "cpu/pinning", lambda row: "through NRI" in row["note"])
    return runtime


def test_a_running_pod_keeps_a_claim_that_the_kubelet_unprepares(daemon, cluster, pinning):
    """Kubernetes 1.34 does that as it ends a second pod of the claim, which it never started."""

    def pods():
        return [pod for claim in daemon.status()["claims"] for pod in claim["pods"]]

    cluster.start("job", cpus="cpu2")
    box = pinning.run("job", quota=100_000)
    wait_for(lambda: (box.cpus, box.quota) == ("2", -1), "its CPU, without a quota")
    updates = box.updates
    cluster.unprepare("job", forget=False)
    cluster.forget("job")
    restart(daemon)
    witness = pinning.run("witness")
    wait_for(lambda: witness.cpus == "0", "pinning")
    assert pods() == ["default/job"]

    cluster.add_pod("second", "job")
    assert cluster.prepare("job") == ""
    second = pinning.run("second")
    wait_for(lambda: second.cpus == "2", "the second pod's CPU")
    assert box.updates == updates
    pinning.end(box)
    wait_for(lambda: pods() == ["default/second"], "the first pod to let go")
    pinning.end(second)
    cluster.unprepare("job")
    wait_for(lambda: not daemon.status()["claims"], "the claim to end")


@pytest.mark.parametrize("runtime", ["silent", "between two containers"])
def test_a_claim_ends_only_when_the_runtime_says_that_its_pod_has(daemon, cluster, served, runtime):
    """Nothing is pinned here."""
    given = cluster.start("job", hca=A)
    cluster.runtime.sandboxes.add("job")
    if runtime == "silent":
        cluster.runtime.stop_serving()
    cluster.unprepare("job", forget=False)
    cluster.forget("job")
    daemon.stop()
    daemon.start(cluster.config(HCA), deadline=1)
    wait_driver(daemon)
    cluster.allocate("next", hca=A)
    for _ in range(4):  # These take longer than any grace that the runtime is given.
        assert "still held by claim default/job" in cluster.refusal("next")
    assert given[1][1] in next(cluster.cdi_dir.glob("*uid-job*")).read_text()

    cluster.runtime.sandboxes.clear()
    if runtime == "silent":
        cluster.runtime.serve_cri()
    wait_for(lambda: not daemon.status()["claims"], "the claim to end")


def test_cpus_from_a_claim_are_pinned(daemon, cluster, folder, pinning):
    runtime = pinning
    cluster.allocate("job", a="cpu2 cpu3", b="cpu4")
    cluster.add_pod("job", "job", main="", second="b")
    assert cluster.prepare("job") == ""
    own = {"EXCLUSIVE_CPUS_EXCLUSIVE_A": "2-3", "EXCLUSIVE_CPUS_EXCLUSIVE_B": "4"}
    assert cluster.given("job")[0] == {"EXCLUSIVE_CPUS": "2-4", **own}
    cluster.add_pod("sharer", "job", main="a")
    names = ("job", "main"), ("job", "second"), ("job", "sidecar"), ("sharer", "main")
    boxes = [runtime.run(*name) for name in names]
    wanted = ["2-4", "4", "0", "2-3"]
    wait_for(lambda: [box.cpus for box in boxes] == wanted, "the containers' CPUs")

    # Only the API server can say again which container has what.
    updates = [box.updates for box in boxes]
    cluster.api.failure = 503
    daemon.stop()
    shutil.rmtree(daemon.state_dir)
    witness = runtime.run("witness")
    daemon.start()
    wait_for(lambda: witness.cpus == "0", "pinning")
    cluster.api.failure = 0
    daemon.wait_status("devices", "cpu2", lambda row: len(row["pods"]) == 2)
    assert [box.updates for box in boxes] == updates

    # Its CPUs are in no pool now.
    daemon.stop()
    shutil.rmtree(daemon.state_dir)
    put(folder / "pools.yaml", "pools: {default: {cpus: 0}}")
    daemon.start()
    wait_for(lambda: "default/job" in str([c["pods"] for c in daemon.status()["claims"]]), "users")
    put(folder / "pools.yaml", "pools: {default: {cpus: 1}}")
    wait_for(lambda: witness.cpus == "1", "pinning")
    wait_for(lambda: [box.cpus for box in boxes] == ["2-4", "4", "1", "2-3"], "one move")
    assert cluster.given("job")


def test_the_commands_and_the_metrics_know_claims(daemon, cluster, folder):
    textfile = folder / "metrics.prom"
    metrics = f'metrics = {{textfile = "{textfile}", textfile_interval = 0.1}}\n'
    daemon.start(metrics + cluster.config(HCA))
    cluster.expect(A, B)
    cluster.start("job", hca=f"{A} {B}")
    for command in ("status", "topology"):
        result = daemon.cli(command)
        assert result.returncode == 0
        assert ["default/job", "mlx5_0-1", "default/job"] in map(
            str.split, result.stdout.split("\n")
        )
    assert '"claims": [' in daemon.cli("topology", "--json").stdout
    assert "claim default/job: it has mlx5_0-1" in daemon.cli("check").stdout
    prepared = "claim_prepared", "default", "job"
    wait_for(lambda: textfile.exists() and samples(textfile.read_text()).get(prepared), "metrics")
    found = samples(textfile.read_text())
    assert found["device_claim", "default", f"dra:{HCA}", "job", "mlx5_1"] == 1
    assert found["rpc_seconds_count", "NodePrepareResources", "devwarden.local"] == 1


@pytest.mark.parametrize("name", ["claims.json", "dra_manager_state"])
def test_version_1_of_a_claim_opens_whole(daemon, cluster, kubelet, name):
    """The second is the kubelet's file, with our notes in it."""
    sample = Path(__file__).with_name("state-v3") / name
    put((daemon.state_dir if name == "claims.json" else kubelet.root) / name, sample.read_text())
    daemon.start(cluster.config("a.io/none"))
    kubelet.expect(HCA, [], ["mlx5_0", "mlx5_1"])
    assert "default/job" in kubelet.refusal(HCA, "mlx5_1")
    (spec,) = wait_for(lambda: list(cluster.cdi_dir.glob("*-claim-*.json")), "its spec")
    assert f"{NAMES}=mlx5_0,mlx5_1" in spec.read_text() and "uverbs1" in spec.read_text()
