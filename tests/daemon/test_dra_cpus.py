"""CPUs as amounts and as blocks, and the changes between the forms."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from devwarden.proto import cpulist
from tests.kit.host import put
from tests.kit.machines import CPU
from tests.rigs.waiting import wait_for

FIRST, SECOND = "exclusive-numa0", "exclusive-numa1"


class Pool:
    """Two NUMA nodes have two caches of four cores each. CPU n has the sibling n + 16."""

    def __init__(self, daemon, cluster, folder, host):
        self.daemon, self.cluster, self.file = daemon, cluster, folder / "pools.yaml"
        host.reboot("first")
        host.add_cpus(32, caches=4)
        self.write("1-15,17-31")
        cluster.api.keeps_capacity = True

    def write(self, cpus, policy="singleThreaded"):
        exclusive = f"{{cpus: '{cpus}', hyperThreadingPolicy: {policy}}}"
        put(self.file, f"pools: {{default: {{cpus: 0}}, exclusive: {exclusive}}}")

    def config(self, form, block=4):
        runtime = self.cluster.runtime
        sockets = f'nri_socket = "{runtime.nri_socket}"\ncri_socket = "{runtime.cri_socket}"\n'
        dra = f'{self.cluster.config(CPU)}cpus = "{form}"\ncpu_block = {block}\n'
        return f'[cpu]\npool_files = "{self.file}"\n{sockets}{dra}'

    def start(self, claim, devices):
        return set(cpulist.parse(self.cluster.start(claim, cpus=devices)[0]["EXCLUSIVE_CPUS"]))

    def lose_state(self):
        self.daemon.stop(signal.SIGKILL)
        for folder in (self.daemon.state_dir, self.daemon.run_dir, self.cluster.cdi_dir):
            shutil.rmtree(folder)


@pytest.fixture
def pool(daemon, cluster, folder, host):
    return Pool(daemon, cluster, folder, host)


def cores(*numbers):
    return {cpu for number in numbers for cpu in (number, number + 16)}


def test_an_amount_is_whole_cores_of_one_cache_and_is_pinned(daemon, cluster, host, pool):
    daemon.start(pool.config("amount"))
    cluster.expect_amounts({FIRST: 14, SECOND: 16})
    assert [len(each["spec"]["devices"]) for each in cluster.api.slices.values()] == [1, 1]
    assert cluster.attributes(SECOND)["numaNode"] == 1
    assert pool.start("large", f"{FIRST}=8") == cores(4, 5, 6, 7)
    assert pool.start("both", f"{FIRST}=2 {SECOND}=4") == cores(1, 8, 9)
    box = cluster.runtime.run("large")
    wait_for(lambda: box.cpus == "4-7,20-23", "the container's CPUs")
    cluster.allocate("greedy", cpus=f"{FIRST}=5")
    assert f"it needs 5 CPUs of {FIRST}, but 4 are free" in cluster.refusal("greedy")
    cluster.allocate("whole", cpus=FIRST)
    assert "has given it no amount" in cluster.refusal("whole")
    assert (
        cluster.start("monitor", admin=True, cpus=f"{FIRST}=1")[0]["EXCLUSIVE_CPUS"] == "1-7,17-23"
    )

    # One CPU that is free, and one that is held.
    host.set_online(2, False)
    assert daemon.cli("drain", "cpu4").returncode == 0
    cluster.expect_amounts({FIRST: 12, SECOND: 16})
    assert pool.start("rest", f"{FIRST}=3") == {3, 18, 19}
    cluster.unprepare("monitor")
    wait_for(lambda: "monitor" not in str(daemon.status()["claims"]), "the claim to end")
    failed = [text for text in cluster.health().values() if text != "HEALTHY"]
    assert failed == ["UNHEALTHY cpu4: drained"]
    assert cluster.prepare("large") == ""
    assert cluster.given("large")[0]["EXCLUSIVE_CPUS"] == "4-7,20-23"
    assert daemon.wait_status("resources", f"dra:{CPU}")["retired"] == []


def test_an_amount_of_a_multithreaded_pool_counts_threads(daemon, cluster, pool):
    pool.write("1-8", "multiThreaded")
    daemon.start(pool.config("amount"))
    cluster.expect_amounts({FIRST: 14, SECOND: 2})
    assert [d["capacity"]["cpus"]["requestPolicy"] for d in cluster.api.devices().values()] == [
        {"default": "2", "validRange": {"min": "2", "step": "2"}},
        {"default": "2", "validValues": ["2"]},
    ]
    assert pool.start("job", f"{FIRST}=4") == cores(1, 2)
    # The scheduler has counted this one before the pool's policy changed.
    assert pool.start("odd", f"{FIRST}=1") == cores(3)


@pytest.mark.parametrize("how", ["restart", "lost state", "reboot with lost state"])
def test_a_claim_keeps_the_cpus_that_were_picked(daemon, cluster, host, pool, how):
    daemon.start(pool.config("amount"))
    cluster.expect_amounts({FIRST: 14, SECOND: 16})
    pool.start("gone", f"{FIRST}=4")
    had = pool.start("job", f"{FIRST}=4")
    cluster.unprepare("gone")
    daemon.stop(signal.SIGKILL) if how == "restart" else pool.lose_state()
    if "reboot" in how:
        host.reboot("second")
    daemon.start()
    daemon.wait_status("resources", f"dra:{CPU}", lambda row: row["registered"])
    assert pool.start("next", f"{FIRST}=10") == cores(*range(1, 8)) - had
    assert cluster.prepare("job") == ""
    assert cpulist.parse(cluster.given("job")[0]["EXCLUSIVE_CPUS"]) == had


def test_a_claim_that_is_unprepared_under_its_pod_is_given_the_same_cpus(daemon, cluster, pool):
    daemon.start(pool.config("amount"))
    cluster.expect_amounts({FIRST: 14, SECOND: 16})
    pool.start("gone", f"{FIRST}=2")
    had = pool.start("job", f"{FIRST}=2")
    cluster.runtime.run("job")
    cluster.unprepare("gone")
    cluster.unprepare("job", forget=False)
    cluster.forget("job")
    cluster.add_pod("second", "job")
    assert cluster.prepare("job") == ""
    assert cpulist.parse(cluster.given("job")[0]["EXCLUSIVE_CPUS"]) == had


def test_cpus_are_not_granted_twice_when_the_kubelet_writes_its_notes_late(
    daemon, cluster, kubelet, pool
):
    """It writes them once all drivers have answered, and our state may be lost before that."""
    daemon.start(pool.config("amount"))
    cluster.expect_amounts({FIRST: 14, SECOND: 16})
    had = pool.start("slow", f"{FIRST}=2")
    notes = cluster.take_notes("slow")
    pool.lose_state()
    daemon.start()
    daemon.wait_status("resources", f"dra:{CPU}", lambda row: row["registered"])
    assert pool.start("quick", f"{FIRST}=2") == had
    cluster.put_notes("slow", notes)
    assert had.isdisjoint(pool.start("later", f"{FIRST}=2"))
    assert cluster.given("slow") is None

    put(kubelet.root / "dra_manager_state", "{")
    cluster.allocate("blind", cpus=f"{FIRST}=2")
    assert "dra_manager_state cannot be read" in cluster.refusal("blind")


def test_blocks_stand_in_where_the_api_server_drops_amounts(daemon, cluster, host, pool):
    cluster.api.keeps_capacity, cluster.api.keeps_taints = False, True
    daemon.start(pool.config("amount"))
    daemon.wait_problem("dra", "drops consumable capacity, so CPUs are offered in blocks of 4")
    blocks = [f"block4-cpu{n}" for n in (1, 4, 6, 8, 10, 12, 14)]
    cluster.expect(*blocks)
    assert "drops consumable capacity" in daemon.cli("check").stdout
    assert not any("numa0" in json.dumps(seen) for seen in cluster.api.seen.values())
    assert pool.start("job", "block4-cpu1 block4-cpu6") == cores(1, 2, 6, 7)
    host.set_online(24, False)
    cluster.expect(*blocks, tainted={"block4-cpu8": "unhealthy"})

    cluster.api.keeps_capacity = True
    with cluster.api.lock:
        cluster.api.slices.clear()
    cluster.expect_amounts({FIRST: 6, SECOND: 15})
    wait_for(lambda: not daemon.problems("dra"), "the problem to end")
    daemon.reload(pool.config("blocks", block=3))
    daemon.wait_problem("dra", "has no 3 CPUs in whole cores on one NUMA node")


def test_a_pool_changes_its_form_under_running_pods(daemon, cluster, pool):
    pool.write("1-7,17-23")
    daemon.start(pool.config("single"))
    cluster.expect(*(f"cpu{n}" for n in cores(*range(1, 8))))
    assert pool.start("single", "cpu4") == {4}

    daemon.reload(pool.config("blocks"))
    cluster.expect("block4-cpu1", "block4-cpu6")
    cluster.allocate("late", cpus="block4-cpu4")
    assert "cpu4 is still held by claim default/single" in cluster.refusal("late")
    assert pool.start("block", "block4-cpu1") == cores(1, 2)

    pool.lose_state()
    daemon.start(pool.config("amount"))
    cluster.expect_amounts({FIRST: 9})
    assert pool.start("amount", f"{FIRST}=4") == cores(5, 6)

    daemon.reload(pool.config("single"))
    cluster.expect("cpu3", "cpu19", "cpu4", "cpu20", "cpu7", "cpu23")
    cluster.allocate("stale", cpus="cpu5")
    assert "cpu5 is still held by claim default/amount" in cluster.refusal("stale")
    for claim in ("single", "block", "amount"):
        assert cluster.prepare(claim) == ""
        cluster.unprepare(claim)
    cluster.expect(*(f"cpu{n}" for n in cores(*range(1, 8))))


@pytest.mark.parametrize("name", ["claims.json", "dra_manager_state"])
def test_a_stored_amount_and_block_open_whole(daemon, cluster, kubelet, pool, name):
    """The second is the kubelet's file, with our notes in it."""
    sample = Path(__file__).with_name("state-v6") / name
    put((daemon.state_dir if name == "claims.json" else kubelet.root) / name, sample.read_text())
    daemon.start(pool.config("single"))
    cluster.expect(*(f"cpu{n}" for n in cores(*range(3, 8), *range(10, 16))))
    (spec,) = wait_for(lambda: list(cluster.cdi_dir.glob("*-claim-*.json")), "its spec")
    assert "EXCLUSIVE_CPUS=1-2,8-9,17-18,24-25" in spec.read_text()
