"""Nothing is granted twice, and no change harms a pod that holds a device."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from tests.daemon.test_cdi import resolve
from tests.kit.daemon import Daemon
from tests.kit.host import put
from tests.kit.kubelet import nodes
from tests.kit.nvml import NvidiaDriver
from tests.kit.troubles import paused
from tests.rigs.waiting import wait_for

RDMA, MEMORY = "tencent.com/rdma", "volcano.sh/gpu-memory"
A, B, SHARED = "cmss.cn/exclusive_a", "cmss.cn/exclusive_b", "cmss.cn/shared"
POD = "ml/train"
MULTI = ", hyperThreadingPolicy: multiThreaded"
COMPAT = '[compat]\nrdma_shared_config = "../shared.json"\n'


class Node:
    """One HCA on NUMA node 1, and 16 CPUs of which n and n + 8 are siblings."""

    def __init__(self, daemon, kubelet, host, folder):
        self.daemon, self.kubelet, self.folder = daemon, kubelet, folder
        self.cpu = f'[cpu]\npool_files = "{folder}/pools.yaml"\nunits_per_cpu = 4\n'
        self.env = None
        self._node = f'\n[node]\nkubelet_root = "{kubelet.root}"\n'
        host.add_hca("mlx5_0", "0000:10:00.0", numa=1)
        host.add_cpus()
        entry = {"resourceName": "hca", "rdmaHcaMax": 2, "selectors": {"vendors": ["15b3"]}}
        put(folder / "shared.json", json.dumps({"configList": [entry]}))
        kubelet.serve_pod_resources()

    def pools(self, **cpus):
        entries = "".join(f"  {name}: {{cpus: {text}}}\n" for name, text in cpus.items())
        put(self.folder / "pools.yaml", f"pools:\n{entries}")

    def start(self, toml, node="", **health):
        self.daemon.start(toml + self._node + node, env=self.env, **health)

    def reload(self, toml, node=""):
        self.daemon.reload(toml + self._node + node)

    def stop(self, *, lose_state=False):
        plugins = list(self.kubelet.plugins.values())
        self.daemon.stop(signal.SIGKILL if lose_state else signal.SIGTERM)
        self.kubelet.wait(lambda: all(plugin.ended for plugin in plugins), "the streams to end")
        if lose_state:
            shutil.rmtree(self.daemon.state_dir)

    def admit(self, resource, *ids, pod=POD, **how):
        grant = self.kubelet.admit(pod, resource, *ids, **how)

        def recorded():
            rows = self.daemon.status()["allocations"]
            named = pod if how.get("container") != "init" else ""
            return any(
                r["pod_uid"] and (r["resource"], r["pod"]) == (resource, named) for r in rows
            )

        wait_for(recorded, "the allocation to be recorded")
        return grant

    def never_healthy(self, resource, device_id):
        devices = (d for _, each in self.kubelet.plugin(resource).lists for d in each.devices)
        return all(d.health == "Unhealthy" for d in devices if d.id == device_id)

    def withdrawn(self, resource):
        self.kubelet.wait(lambda: not self.kubelet.live(resource), f"{resource} to be withdrawn")


@pytest.fixture
def node(daemon, kubelet, host, folder):
    return Node(daemon, kubelet, host, folder)


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_moved_cpu_stays_held_while_a_new_kubelet_knows_no_pods(node, kubelet, ends_meanwhile):
    node.pools(exclusive_a="2-3")
    node.start(node.cpu)
    node.admit(A, 2)
    node.pools(exclusive_a=3, exclusive_b=2)
    kubelet.expect(B, [], [2])
    kubelet.restart(api_server_away=True)
    if ends_meanwhile:
        kubelet.end(POD)
    kubelet.wait_asked(13)  # They come once a second, so this outlasts any grace for a new grant.
    assert node.never_healthy(B, "2") and f"held by pod {POD}" in kubelet.refusal(B, 2)
    kubelet.manager.knows_its_pods = True
    if not ends_meanwhile:
        kubelet.expect(A, [3], [2])
        kubelet.end(POD)
    kubelet.expect(B, [2])
    kubelet.expect(A, [3])


@pytest.mark.parametrize("granted_by", ["us", "an earlier release"])
def test_the_record_is_rebuilt_without_our_state(node, kubelet, granted_by):
    node.pools(exclusive_a=f"2-3{MULTI}")
    node.start(node.cpu)
    grant = None if granted_by == "us" else ContainerGrant(envs={"EXCLUSIVE_CPUS": "2,10"})
    node.admit(A, 2, grant=grant)
    node.stop(lose_state=True)
    node.pools(exclusive_a=3, exclusive_b='"2,10-11"')
    node.start(node.cpu)
    kubelet.expect(B, [11], [2, 10])
    kubelet.expect(A, [3], [2])
    assert node.never_healthy(B, "2") and node.never_healthy(B, "10")
    node.daemon.wait_reason("cpu10", f"held by pod {POD}")
    kubelet.end(POD)
    kubelet.expect(B, [2, 10, 11])


def test_an_init_containers_cpu_is_held_for_as_long_as_its_pod(node, kubelet):
    kubelet.pods["other/pod"] = {}
    node.pools(exclusive_a="2-3")
    node.start(node.cpu)
    node.admit(A, 2, container="init")
    node.pools(exclusive_a=3, exclusive_b=2)
    kubelet.wait_asked(13)
    assert node.never_healthy(B, "2")
    kubelet.end(POD)
    kubelet.expect(B, [2])


@pytest.mark.parametrize("granted_by", ["us", "another plugin"])
@pytest.mark.parametrize("to_shared", [True, False])
def test_an_hca_moves_between_our_table_and_a_shared_file(node, kubelet, to_shared, granted_by):
    sides = [("[[rdma]]", RDMA, ["mlx5_0"], "rw"), (COMPAT, "rdma/hca", [0, 1], "rwm")]
    (config, old, held, mode), (other, new, ids, _) = sides if to_shared else sides[::-1]
    grant = ContainerGrant(envs={"RDMA_HCAS": "mlx5_0"} if to_shared else {})
    grant.devices.add(host_path="/dev/infiniband/uverbs0", permissions=mode)
    node.start(config)
    node.admit(old, held[0], grant=None if granted_by == "us" else grant)
    node.reload(other)
    kubelet.expect(new, [], ids)
    assert f"held by pod {POD}" in kubelet.refusal(new, ids[0])
    kubelet.expect(old, [], held[:1])
    kubelet.end(POD)
    kubelet.expect(new, ids)
    node.withdrawn(old)


def test_a_second_daemon_keeps_the_resource_that_it_has_granted(node, kubelet, host, folder):
    node.pools(exclusive_a="2")
    node.start("[[rdma]]")
    other = Daemon(folder / "other", host.root, kubelet.folder)
    other.configure(node.cpu)
    try:
        other.start()
        kubelet.expect(A, [2])
        kubelet.admit("telco/du", A, 2)
        node.admit(RDMA, "mlx5_0")  # The checkpoint that has this grant has the other, too.
        assert [each["name"] for each in node.daemon.status()["resources"]] == [RDMA]
    finally:
        other.close()


def test_the_two_plugins_files_still_apply_side_by_side(node, kubelet, folder):
    entry = {"resourceName": "pf", "selectors": {"isRdma": True}}
    put(folder / "sriov.json", json.dumps({"resourceList": [entry]}))
    node.start(COMPAT + 'sriov_config = "../sriov.json"')
    node.admit("rdma/hca", 0)
    node.admit("intel.com/pf", "0000:10:00.0", pod="ml/other")
    assert len(kubelet.expect("rdma/hca", [0, 1]).lists) == 1
    assert len(kubelet.expect("intel.com/pf", ["0000:10:00.0"]).lists) == 1


def test_slots_that_are_held_count_against_fewer_slots(node, kubelet, daemon):
    ids = [f"mlx5_0::{n}" for n in range(4)]
    node.start("[[rdma]]\nslots = 4")
    node.admit(RDMA, ids[2])
    node.admit(RDMA, ids[3], pod="ml/other")
    node.reload("[[rdma]]\nslots = 2")
    kubelet.expect(RDMA, [], ids)
    assert f"held by pod ml/other, pod {POD}" in kubelet.refusal(RDMA, ids[0])
    assert kubelet.numa(RDMA)[ids[3]] == [1]
    assert f"ID {ids[2]}: it is no longer offered" in daemon.cli("status").stdout
    kubelet.end("ml/other")
    kubelet.expect(RDMA, ids[:1], ids[1:3])
    node.reload("[[rdma]]")
    kubelet.expect(RDMA, [], ["mlx5_0", ids[2]])
    kubelet.end(POD)
    kubelet.expect(RDMA, ["mlx5_0"])


def test_memory_that_is_held_counts_under_another_factor(node, kubelet, host, folder):
    driver = NvidiaDriver(folder / "nvml", host.root)
    driver.add(mib=64)
    node.env, config = driver.env, '[nvidia]\nstrategy = "share"\nmemory_factor = {}'
    held = [f"0-{n}" for n in (*range(4), *range(20, 64))]
    node.start(config.format(1))
    node.admit(MEMORY, *held)
    node.reload(config.format(4))
    free = [f"0-{n}" for n in range(4, 16)]
    kubelet.expect(MEMORY, free[:4], held + free[4:])
    assert f"held by pod {POD}" in kubelet.refusal(MEMORY, free[4])
    kubelet.end(POD)
    kubelet.expect(MEMORY, [f"0-{n}" for n in range(16)])


def test_a_renamed_hca_is_held_while_pod_resources_is_silent(node, kubelet, host):
    kubelet.pod_resources_silent = True
    node.start("[[rdma]]")
    kubelet.allocate(RDMA, "mlx5_0")
    host.rename_hca("mlx5_0", "ibp16s0")
    node.daemon.wait_status("devices", "ibp16s0")
    kubelet.wait_asked(13)
    assert len(kubelet.expect(RDMA, ["mlx5_0"]).lists) == 1
    node.reload("[[rdma]]\nslots = 2")
    kubelet.expect(RDMA, [], ["mlx5_0", "ibp16s0::0", "ibp16s0::1"])
    kubelet.pod_resources_silent = False
    kubelet.expect(RDMA, ["ibp16s0::0", "ibp16s0::1"])


def test_an_unplugged_card_stays_listed_with_its_node_even_without_our_state(node, kubelet, host):
    host.add_hca("mlx5_1", "0000:11:00.0")
    node.start("[[rdma]]", forget_after=0)
    node.admit(RDMA, "mlx5_0")
    for name in ("mlx5_0", "mlx5_1"):
        host.remove_hca(name)
    for _ in range(2):
        kubelet.expect(RDMA, [], ["mlx5_0"])
        assert kubelet.numa(RDMA) == {"mlx5_0": [1]}
        node.stop(lose_state=True)
        node.start("[[rdma]]", forget_after=0)
    kubelet.expect(RDMA, [], ["mlx5_0"])
    kubelet.end(POD)
    kubelet.expect(RDMA)


def test_a_card_does_not_take_over_an_id_that_is_held_for_another(node, kubelet, host):
    node.start("[[rdma]]", forget_after=0)
    node.admit(RDMA, "mlx5_0")
    with paused(node.daemon.worker_pid("rdma")):  # The scanner sees no gap between the two.
        host.remove_hca("mlx5_0")
        host.add_hca("mlx5_0", "0000:11:00.0", numa=0)
    node.daemon.wait_reason("mlx5_0", "for other hardware")
    assert kubelet.numa(RDMA) == {"mlx5_0": [1]}
    kubelet.end(POD)
    kubelet.expect(RDMA, ["mlx5_0"])


def test_a_shared_pool_gives_up_free_ids_first_and_advises_the_lowest(node, kubelet, host):
    node.pools(shared="0-2")
    node.start(node.cpu)
    assert kubelet.prefer(SHARED, 3, [11, 7, 2, 10, 3]) == ["2", "3", "7"]
    node.admit(SHARED, 1, 9, 11)
    node.pools(shared="0-1")
    kubelet.expect(SHARED, [*range(6), 9, 11])
    host.set_online(1, False)
    kubelet.expect(SHARED, [0, 1, 9, 11])
    node.reload(node.cpu.replace("= 4", "= 8"))
    kubelet.expect(SHARED, [0, 2], [1, *range(3, 9), 9, 11])
    kubelet.end(POD)
    kubelet.expect(SHARED, range(8))


@pytest.mark.parametrize("change", ["drain", "edit", "fault", "drain and reboot"])
def test_a_starting_kubelet_finds_its_pods_devices_healthy_until_it_has_admitted_them(
    node, kubelet, daemon, host, change
):
    node.start("[[rdma]]")
    node.admit(RDMA, "mlx5_0")
    if change == "edit":
        node.reload('[[rdma]]\nresource = "a.io/new"')
    elif change == "fault":
        host.set_state("mlx5_0", "DOWN")
    else:
        daemon.cli("drain", "mlx5_0")
    kubelet.expect(RDMA, [], ["mlx5_0"])
    if "reboot" in change:
        node.stop()
        host.reboot("second")
        daemon.start()
    kubelet.restart(api_server_away=True)
    first = kubelet.plugin(RDMA).lists[0][1].devices[0].health
    assert first == ("Healthy" if change in ("drain", "edit") else "Unhealthy")
    assert "Unhealthy" in kubelet.refusal(RDMA, "mlx5_0")
    kubelet.wait_asked(1 if "reboot" in change else 4)
    assert {each.devices[0].health for _, each in kubelet.plugin(RDMA).lists} == {first}
    kubelet.manager.knows_its_pods = True
    kubelet.expect(RDMA, [], ["mlx5_0"])


def test_a_cdi_name_outlives_its_exclusion_and_our_state(node, kubelet, folder):
    cdi = f'cdi = {{enabled = true, dir = "{folder}/cdi"}}\n'
    node.start(f"{cdi}[[rdma]]")
    (name,) = (device.name for device in node.admit(RDMA, "mlx5_0").cdi_devices)
    node.stop(lose_state=True)
    node.start(f'{cdi}[[rdma]]\nexclude.names = "mlx5_0"')
    kubelet.expect(RDMA, [], ["mlx5_0"])
    assert "/dev/infiniband/uverbs0" in resolve(folder / "cdi", name)
    kubelet.end(POD)
    wait_for(lambda: not list((folder / "cdi").glob("*.json")), "the spec to go with the pod")


def test_a_drain_of_a_sibling_means_that_cpu_under_either_policy(node, kubelet, daemon):
    node.pools(exclusive_a=f"5-6{MULTI}")
    node.start(node.cpu)
    kubelet.expect(A, [5, 6])
    for word in ("cpu6", "cpu13"):
        assert daemon.cli("drain", word).returncode == 0
    kubelet.expect(A, [], [5, 6])
    node.pools(exclusive_a='"5-6,13-14"')
    kubelet.expect(A, [5, 14], [6, 13])


def test_a_new_pod_does_not_inherit_the_last_pods_sibling(node, kubelet):
    node.pools(exclusive_a=f"2{MULTI}")
    node.start(node.cpu)
    node.admit(A, 2)
    node.pools(exclusive_a=2, exclusive_b=10)
    kubelet.expect(B, [], [10])
    kubelet.end(POD)
    assert node.admit(A, 2, pod="ml/next").envs["EXCLUSIVE_CPUS"] == "2"
    kubelet.expect(B, [10])


def test_slots_that_version_1_stored_stay_held(node, kubelet, daemon):
    hold = {"resource": RDMA, "key": "0000:10:00.0", "id": "mlx5_0::", "numbered": True}
    hold |= {"claims": ["0000:10:00.0"], "pods": [POD]}
    put(daemon.state_dir / "holds.json", json.dumps({"version": 1, "data": [hold]}))
    kubelet.pods[POD] = {RDMA: ["mlx5_0::3"]}
    node.start('[[rdma]]\nresource = "a.io/new"')
    kubelet.expect(RDMA, [], ["mlx5_0::3"])
    assert node.never_healthy("a.io/new", "mlx5_0")
    node.stop()
    assert json.loads((daemon.state_dir / "holds.json").read_text())["version"] == 2
    daemon.start()
    assert f"held by pod {POD}" in kubelet.refusal("a.io/new", "mlx5_0")
    kubelet.pods.clear()
    kubelet.expect("a.io/new", ["mlx5_0"])
    assert nodes(kubelet.allocate("a.io/new", "mlx5_0"))


def test_version_1_holds_of_a_removed_resource_keep_every_id_and_its_node(node, kubelet, daemon):
    hold = {"resource": RDMA, "key": "0000:10:00.0", "id": "mlx5_0::", "numbered": True}
    hold |= {"claims": ["0000:10:00.0"], "pods": ["ml/a", "ml/b"]}
    put(daemon.state_dir / "holds.json", json.dumps({"version": 1, "data": [hold]}))
    for number, pod in enumerate(hold["pods"]):
        kubelet.admit(pod, RDMA, f"mlx5_0::{number}", grant=ContainerGrant())
    checkpoint = Path(kubelet.folder, "kubelet_internal_checkpoint")
    put(checkpoint, checkpoint.read_text().replace('"-1"', '"1"'))
    node.start('[[rdma]]\nresource = "a.io/new"')
    _, first = kubelet.plugin(RDMA).lists[0]
    listed = {d.id: [each.id for each in d.topology.nodes] for d in first.devices}
    assert listed == {"mlx5_0::0": [1], "mlx5_0::1": [1]}


@pytest.mark.parametrize("noticed", [True, False])
def test_a_static_pod_that_is_made_again_holds_what_it_was_given_last(node, kubelet, noticed):
    node.pools(exclusive_a=2)
    node.start(node.cpu)
    node.admit(A, 2, pod="ml/static")
    node.pools(exclusive_a=f"2-3{MULTI}")
    kubelet.expect(A, [2, 3])
    kubelet.pod_resources_silent = not noticed
    kubelet.end("ml/static")
    if noticed:
        wait_for(lambda: not node.daemon.status()["allocations"], "the pod's end to be noticed")
    kubelet.admit("ml/static", A, 2)

    def recorded():
        return [(r["pod_uid"], r["hardware"]) for r in node.daemon.status()["allocations"]]

    wait_for(lambda: recorded() == [("uid-ml/static", ["cpu10", "cpu2"])], "the new grant alone")


def test_ids_that_a_pods_containers_share_count_once(node, kubelet):
    node.start("[[rdma]]\nslots = 4")
    node.admit(RDMA, "mlx5_0::3", container="init")
    node.admit(RDMA, "mlx5_0::3")
    node.reload("[[rdma]]\nslots = 2")
    kubelet.expect(RDMA, ["mlx5_0::0"], ["mlx5_0::1", "mlx5_0::3"])


def test_a_pod_that_ended_while_the_kubelet_was_down_leaves_the_record(node, kubelet):
    node.start("[[rdma]]")
    node.admit(RDMA, "mlx5_0")
    kubelet.restart(api_server_away=True)
    kubelet.plugin(RDMA)
    kubelet.end(POD)
    kubelet.wait_asked(2)
    kubelet.manager.knows_its_pods = True
    wait_for(lambda: not node.daemon.status()["allocations"], "the allocation to end")


def test_a_bundles_cdi_name_holds_every_hca_that_it_has_stood_for(node, kubelet, host, folder):
    cdi = f'cdi = {{enabled = true, dir = "{folder}/cdi"}}\n'
    node.start(cdi + COMPAT)
    (name,) = (device.name for device in node.admit("rdma/hca", 0).cdi_devices)
    added = host.add_hca("mlx5_1", "0000:11:00.0")
    wait_for(lambda: added in resolve(folder / "cdi", name), "the name to take the new HCA in")
    node.reload(f'{cdi}{COMPAT}[[rdma]]\nselect.names = "mlx5_1"')
    node.daemon.wait_reason("mlx5_1", f"held by pod {POD}")
    assert node.never_healthy(RDMA, "mlx5_1")

    node.daemon.cli("drain", "mlx5_0")
    host.set_state("mlx5_0", "DOWN")
    node.daemon.wait_status("devices", "mlx5_0", lambda row: "link" not in row["details"])
    node.stop()
    assert "/dev/infiniband/uverbs0" in resolve(folder / "cdi", name)


def test_version_2_state_opens_whole(node, kubelet, daemon, host, folder):
    shutil.copytree(Path(__file__).with_name("state-v2"), daemon.state_dir)
    stored = json.loads((daemon.state_dir / "holds.json").read_text())["data"]
    host.reboot("first")
    kubelet.pod_resources_silent = True
    put(folder / "pools.yaml", "pools: [")
    node.start("[[rdma]]\nslots = 1\n" + node.cpu)
    kubelet.expect(SHARED, range(8))  # From the last good pools, in the memo.
    assert "held by pod ml/train" in kubelet.refusal(RDMA, "mlx5_0")
    node.pools(exclusive_b="10-11")
    kubelet.expect(B, [11], [10])
    assert "held by pod telco/du" in kubelet.refusal(B, 10)
    node.stop()
    kept = json.loads((daemon.state_dir / "holds.json").read_text())["data"]
    for each in stored:
        each["grant"]["cdi"] = []  # An optional field that the sample does not have.
    assert [each for each in kept if "pod" in each] == stored
