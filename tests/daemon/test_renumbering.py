"""The kernel gives a node's number to another card, and no grant comes to mean that card."""

import json
import shutil
from pathlib import Path

import pytest

from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from tests.daemon.test_cdi import resolve
from tests.kit.gpu import DrmCard
from tests.kit.host import block, put
from tests.kit.kubelet import nodes
from tests.kit.nvml import NvidiaDriver
from tests.kit.troubles import paused
from tests.rigs.waiting import wait_for

RDMA, INTEL, NVIDIA = "tencent.com/rdma", "intel.com/gpu", "nvidia.com/gpu"
A, B, C = "ibp10s0", "ibp11s0", "ibp12s0"
ADDRESSES = {A: "0000:10:00.0", B: "0000:11:00.0", C: "0000:12:00.0"}
UVERBS0, UVERBS1 = "/dev/infiniband/uverbs0", "/dev/infiniband/uverbs1"


class Node:
    """Three HCAs with udev's lasting names, on uverbs0 to uverbs2."""

    def __init__(self, daemon, kubelet, host, cluster):
        self.daemon, self.kubelet, self.host = daemon, kubelet, host
        self.runtime, self.cdi_dir = cluster.runtime, cluster.cdi_dir
        host.reboot("first")
        self.load_driver(A, B, C)

    def load_driver(self, *order, addresses=ADDRESSES, netdev=None):
        """The HCAs get their numbers in this order. `netdev` has a RoCE HCA's, by its name."""
        for path in list((self.host.sys / "class/net").glob("*")):
            self.host.remove_netdev(path.name)
        for hca in list((self.host.sys / "class/infiniband").iterdir()):
            self.host.remove_hca(hca.name)
        for number, name in enumerate(order):
            netdevs = [netdev[name]] if netdev and name in netdev else []
            layer = {"netdevs": netdevs, "link_layer": "Ethernet"} if netdev else {}
            self.host.add_hca(name, addresses[name], uverbs=number, **layer)
            for each in netdevs:
                self.host.set_gids(name, (each, f"10.0.0.{number + 1}"))

    def start(self, toml="[[rdma]]", *, cdi=False, **more):
        self.runtime.config = {"enableCDI": cdi}
        sockets = f'dir = "{self.cdi_dir}"\ncri_socket = "{self.runtime.cri_socket}"'
        node = f'kubelet_root = "{self.kubelet.root}"'
        self.daemon.start(f"{toml}\n[cdi]\n{sockets}\n[node]\n{node}", boot_hold=600, **more)

    def admit(self, pod, resource, *ids, **how):
        grant = self.kubelet.admit(pod, resource, *ids, **how)

        def is_recorded():
            return any(
                a["pod"] == pod and a["pod_uid"] for a in self.daemon.status()["allocations"]
            )

        wait_for(is_recorded, "the allocation to be recorded")
        return grant

    def power_off(self, *, lose_state=False):
        self.daemon.stop()
        self.kubelet.restart()
        self.host.reboot("second")
        for folder in (self.daemon.run_dir, self.cdi_dir, *[self.daemon.state_dir] * lose_state):
            shutil.rmtree(folder, ignore_errors=True)

    def first_list(self, resource=RDMA):
        """Its Healthy IDs."""
        devices = self.kubelet.plugin(resource).lists[0][1].devices
        return sorted(device.id for device in devices if device.health == "Healthy")


@pytest.fixture
def node(daemon, kubelet, host, cluster):
    return Node(daemon, kubelet, host, cluster)


@pytest.mark.parametrize("lose_state", [False, True])
def test_after_a_reboot_a_grant_with_another_cards_node_is_failed(node, kubelet, lose_state):
    node.start()
    assert "/dev/infiniband/uverbs1" in nodes(node.admit("ml/train", RDMA, B))
    node.power_off(lose_state=lose_state)
    node.load_driver(B, C)
    node.daemon.start()
    assert node.first_list() == []
    assert "uverbs1" in node.daemon.wait_problem("device", "pod ml/train")
    kubelet.wait_asked(4)  # The kubelet lists a pod before it admits it, which changes nothing.
    assert len(kubelet.expect(RDMA, [], [B, C]).lists) == 1
    kubelet.end("ml/train")
    kubelet.expect(RDMA, [B, C])
    assert not node.daemon.status()["problems"]


def test_the_grant_of_another_plugin_is_failed_too(node, kubelet):
    grant = ContainerGrant()
    grant.devices.add(host_path="/dev/infiniband/uverbs1", permissions="rw")
    node.start()
    kubelet.plugin(RDMA)
    node.admit("ml/train", RDMA, B, grant=grant)
    node.power_off()
    node.load_driver(B, C, A)
    node.daemon.start()
    assert node.first_list() == [A]


@pytest.mark.parametrize("change", ["none", "among its own", "rename", "umad is late"])
def test_a_grant_that_is_still_right_is_never_failed(node, kubelet, host, change):
    node.start("[[rdma]]\numad = true")
    node.admit("ml/train", RDMA, A, B)
    node.power_off()
    node.load_driver(*((B, A, C) if change == "among its own" else (A, B, C)))
    if change == "rename":
        host.rename_hca(A, "other")
    if change == "umad is late":
        (host.nodes / "umad0").unlink()
    node.daemon.start()
    assert node.first_list() == [A, B, C]
    assert not node.daemon.status()["problems"]


def test_a_right_grant_is_spared_when_a_wrong_one_has_its_node(node, kubelet):
    """The second pod was admitted while a spec could be written, and the first was not."""
    node.start()
    node.admit("ml/plain", RDMA, B)
    node.daemon.stop()
    node.runtime.stop_serving()
    node.runtime.serve_cri()
    node.start(cdi=True)
    wait_for(lambda: kubelet.allocate(RDMA, C).cdi_devices, "names to be granted")
    assert node.admit("ml/cdi", RDMA, C).cdi_devices
    node.power_off()
    node.load_driver(B, C, A)
    node.daemon.start()
    assert node.first_list() == [A, C]
    assert "ml/plain" in kubelet.refusal(RDMA, C)
    wait_for(lambda: node.daemon.status()["ready"], "the boot not to wait for withheld cards")


def test_only_the_slots_of_a_wrong_grant_are_failed(node, kubelet):
    node.start("[[rdma]]\nslots = 3")
    node.admit("ml/train", RDMA, f"{C}::1")
    node.power_off()
    node.load_driver(C)
    node.daemon.start()
    assert node.first_list() == [f"{C}::0", f"{C}::2"]
    assert "uverbs2" in kubelet.refusal(RDMA, f"{C}::1")
    kubelet.end("ml/train")
    kubelet.expect(RDMA, [f"{C}::{n}" for n in range(3)])


@pytest.mark.parametrize(("order", "healthy"), [((C, A, B), "012"), ((A, B), "02")])
def test_a_shared_resource_is_failed_once_one_of_its_nodes_is_lost(node, folder, order, healthy):
    entry = {"resourceName": "hca", "rdmaHcaMax": 3, "selectors": {"vendors": ["15b3"]}}
    put(folder / "shared.json", json.dumps({"configList": [entry]}))
    node.start(f'[compat]\nrdma_shared_config = "{folder}/shared.json"')
    node.admit("ml/train", "rdma/hca", 1)
    node.power_off()
    node.load_driver(*order)
    node.daemon.start()
    assert node.first_list("rdma/hca") == list(healthy)


def test_an_intel_card_that_has_moved_down_is_failed(node, kubelet, host):
    cards = [DrmCard(host.root, number) for number in range(3)]
    node.start("[[intel_gpu]]")
    node.admit("ml/train", INTEL, "card2")
    node.power_off()
    cards[1].remove()
    cards[2].unbind()
    cards[2].bind("i915", 1)
    node.daemon.start()
    assert node.first_list(INTEL) == ["card0"]
    kubelet.end("ml/train")
    kubelet.expect(INTEL, ["card0", "card1"])


def test_nvidia_cards_that_swap_their_minors(node, kubelet, host, folder):
    driver = NvidiaDriver(folder / "nvml", host.root)
    first, second, third = (driver.add() for _ in range(3))
    node.start("[nvidia]\ndevice_nodes = true", env=driver.env)
    node.admit("ml/train", NVIDIA, first.uuid)
    node.power_off()
    first.set(minor=1)
    second.set(minor=0)
    node.daemon.start(env=driver.env)
    assert node.first_list(NVIDIA) == [third.uuid]


def test_a_drained_gpu_follows_a_driver_reload(node, daemon, kubelet, host, folder):
    driver = NvidiaDriver(folder / "nvml", host.root)
    first, second = driver.add(), driver.add()
    node.start("[nvidia]\ndevice_nodes = true", env=driver.env)
    kubelet.expect(NVIDIA, [first.uuid, second.uuid])
    assert daemon.cli("drain", "--all").returncode == 0
    for card in first, second:
        files = Path(f"/proc/{daemon.worker_pid(f'nvidia/{card.address}')}/fd")
        own = host.root / f"dev/nvidia{card.minor}"
        wait_for(lambda f=files, n=own: n not in map(Path.resolve, f.iterdir()), "NVML to close")
    driver.reload(second, first)
    assert daemon.cli("undrain", second.uuid).returncode == 0
    wait_for(lambda: "/dev/nvidia1" in daemon.cli("status", "gpu0", "--json").stdout, "its node")
    assert "/dev/nvidia0" in nodes(node.admit("ml/train", NVIDIA, second.uuid))
    kubelet.expect(NVIDIA, [second.uuid], [first.uuid])
    assert not daemon.status()["problems"]


def test_instances_of_one_card_share_its_node(node, kubelet, host, folder):
    driver = NvidiaDriver(folder / "nvml", host.root)
    driver.add_capabilities(card := driver.add(mib=81920))
    held, free = card.divide("1g.10gb", "1g.10gb")
    node.start('[nvidia]\ndevice_nodes = true\nmig_strategy = "single"', env=driver.env)
    kubelet.expect(NVIDIA, [held, free])
    assert "/dev/nvidia0" in nodes(node.admit("ml/train", NVIDIA, held))
    assert kubelet.allocate(NVIDIA, free) and not node.daemon.status()["problems"]


@pytest.mark.parametrize("cdi", [False, True])
def test_a_driver_reload_under_a_running_pod_withholds_the_card_that_has_its_node(
    node, kubelet, daemon, cdi
):
    node.start(cdi=cdi)
    assert bool(node.admit("ml/train", RDMA, A).cdi_devices) == cdi
    node.load_driver(B, A, C)
    kubelet.expect(RDMA, [A, C], [B])
    assert f"uverbs0, which is now {B}'s" in daemon.wait_problem("device", "pod ml/train")
    assert daemon.wait_status("devices", B)["pods"] == ["ml/train"]
    assert "Still held by: ml/train" in daemon.cli("drain", B).stdout
    daemon.cli("undrain", B)

    daemon.stop()
    kubelet.restart()
    daemon.start()
    assert node.first_list() == [A, C]
    kubelet.end("ml/train")
    kubelet.expect(RDMA, [A, B, C])


def test_a_card_is_withheld_while_the_last_owner_of_its_node_hangs(node, kubelet, host):
    node.start(deadline=600)
    node.admit("ml/train", RDMA, A)
    with paused(node.daemon.worker_pid("rdma/0000:10:00")):
        node.load_driver(B, A, C)
        node.daemon.wait_reason(B, "uverbs0 is still held by pod ml/train")


def test_a_container_that_has_restarted_on_its_new_node_frees_the_old_one(node, kubelet):
    node.start(cdi=True)
    (name,) = (device.name for device in node.admit("ml/train", RDMA, A).cdi_devices)
    uid = kubelet.manager.running["ml/train"]
    box = node.runtime.run(uid, nodes=resolve(node.cdi_dir, name))
    node.load_driver(B, A, C)
    kubelet.expect(RDMA, [A, C], [B])
    wait_for(lambda: "/dev/infiniband/uverbs1" in resolve(node.cdi_dir, name), "the new spec")
    node.runtime.wait_listed(3)
    kubelet.expect(RDMA, [A, C], [B])
    node.runtime.end(box)
    node.runtime.run(uid, nodes=resolve(node.cdi_dir, name))
    kubelet.expect(RDMA, [A, B, C])
    assert not node.daemon.status()["problems"]


def test_a_cdi_name_follows_its_card_through_a_reboot(node, kubelet):
    node.start(cdi=True)
    (name,) = (device.name for device in node.admit("ml/train", RDMA, B).cdi_devices)
    node.power_off()
    node.load_driver(B, C)
    node.runtime.stop_serving()  # The name must be there, whatever is known of the runtime.
    node.daemon.start()
    assert node.first_list() == [B, C]
    assert "/dev/infiniband/uverbs0" in resolve(node.cdi_dir, name)


def test_a_cdi_grant_whose_variables_name_another_card_is_failed(node, kubelet):
    names = "mlx5_0", "mlx5_1"
    node.load_driver(*names, addresses=dict(zip(names, (ADDRESSES[A], ADDRESSES[B]), strict=True)))
    node.start(cdi=True)
    assert list(node.admit("ml/train", RDMA, "mlx5_0").envs.values()) == ["mlx5_0"]
    node.power_off()
    node.load_driver(*names, addresses=dict(zip(names, (ADDRESSES[B], ADDRESSES[A]), strict=True)))
    node.daemon.start()
    assert node.first_list() == []
    node.daemon.wait_problem("device", "variables that name mlx5_0")
    kubelet.end("ml/train")
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"])


def test_a_cdi_grant_is_failed_after_a_reboot_into_a_runtime_without_cdi(node, kubelet):
    node.start(cdi=True)
    node.admit("ml/train", RDMA, B)
    node.power_off()
    node.runtime.config = {"enableCDI": False}
    node.daemon.start()
    assert node.first_list() == [A, C]
    node.daemon.wait_problem("device", "the container runtime now ignores")


@pytest.mark.parametrize("fate", ["gone", "excluded"])
def test_a_cdi_name_never_leads_to_a_card_that_took_its_node_while_we_were_stopped(node, fate):
    node.start(cdi=True)
    (name,) = (device.name for device in node.admit("ml/train", RDMA, A).cdi_devices)
    node.daemon.stop()
    node.kubelet.restart()
    node.load_driver(*((B, C) if fate == "gone" else (B, C, A)))
    node.start(f'[[rdma]]\nexclude.names = "{A}"', cdi=True)
    assert B not in node.first_list()
    assert "/dev/infiniband/uverbs0" not in resolve(node.cdi_dir, name)


def test_a_claims_intel_card_goes_while_we_are_stopped(daemon, cluster, host):
    first, second = DrmCard(host.root, 0), DrmCard(host.root, 1)
    held, other = "pci-0000-a0-00-0", "pci-0000-a1-00-0"
    daemon.start(f"[[intel_gpu]]\n{cluster.config(INTEL)}")
    cluster.expect(held, other)
    assert cluster.start("job", gpu=held)[1] == ["card0", "renderD128"]
    daemon.stop()
    first.remove()
    daemon.start()
    wait_for(lambda: cluster.given("job") is None, "its former nodes to be taken away")

    second.unbind()
    second.bind("i915", 0)
    cluster.expect()
    cluster.allocate("next", gpu=other)
    assert "is still held by pod default/job" in cluster.refusal("next")
    cluster.unprepare("job")
    cluster.expect(other)


def test_a_driver_reload_under_a_claim(node, daemon, cluster):
    a, b, c = (f"pci-0000-1{n}-00-0" for n in range(3))
    daemon.start(cluster.config(RDMA))
    cluster.expect(a, b, c)
    cluster.start("job", hca=a)
    box = node.runtime.run("job", nodes=["/dev/infiniband/uverbs0"])
    node.load_driver(B, A, C)
    wait_for(lambda: (cluster.given("job") or [0, ()])[1] == ["rdma_cm", "uverbs1"], "its new node")
    daemon.stop()
    daemon.start()
    daemon.wait_reason(B, "uverbs0 is still held by pod default/job")
    cluster.expect(a, c)
    node.runtime.end(box)
    node.runtime.run("job", nodes=["/dev/infiniband/uverbs1"])
    cluster.expect(a, b, c)


def test_the_runtime_cannot_free_a_node_that_nvidias_hook_has_added(node, daemon, cluster, folder):
    driver = NvidiaDriver(folder / "nvml", node.host.root)
    own, other = driver.add(), driver.add()
    daemon.start(f"[nvidia]\n{cluster.config('*')}", env=driver.env)
    cluster.expect(own.uuid.lower(), other.uuid.lower())
    cluster.start("job", gpu=own.uuid.lower())
    box = node.runtime.run("job", nodes=[])
    daemon.stop()
    driver.reload(other, own)
    daemon.start(env=driver.env)
    daemon.wait_reason("gpu1", "/dev/nvidia0 is still held by pod default/job")
    node.runtime.wait_listed(5)
    cluster.expect(own.uuid.lower())
    node.runtime.end(box)
    cluster.unprepare("job")
    cluster.expect(own.uuid.lower(), other.uuid.lower())


def shared(folder, **netdevs):
    """Return the config of one shared resource for each of these netdevs."""
    entries = [
        {"resourceName": name, "rdmaHcaMax": 2, "selectors": {"ifNames": [netdev]}}
        for name, netdev in netdevs.items()
    ]
    put(folder / "shared.json", json.dumps({"configList": entries}))
    return f'[compat]\nrdma_shared_config = "{folder}/shared.json"\n'


@pytest.mark.parametrize("holder", ["shared", "sriov"])
def test_a_shared_resource_and_a_pool_of_other_cards_share_no_node(node, kubelet, folder, holder):
    entry = {"resourceName": "pool", "selectors": {"isRdma": True, "pfNames": ["eth1"]}}
    put(folder / "sriov.json", json.dumps({"resourceList": [entry]}))
    sriov = f'sriov_config = "{folder}/sriov.json"\nsriov_prefix = "a.io"'

    def load_driver(hca, vf):
        node.load_driver()
        node.host.add_hca(A, ADDRESSES[A], uverbs=hca, netdevs=["ib0"])
        node.host.add_hca(B, ADDRESSES[B], uverbs=5, netdevs=["eth1"], link_layer="Ethernet")
        node.host.add_idle_vf("vf0", "0000:11:00.2", ADDRESSES[B], "eth1v0", uverbs=vf)

    load_driver(0, 1)
    node.start(shared(folder, hca="ib0") + sriov)
    held, other = [("rdma/hca", 0), ("a.io/pool", "0000:11:00.2")][
        :: 1 if holder == "shared" else -1
    ]
    node.admit("ml/train", *held)
    load_driver(1, 0)
    node.daemon.wait_reason("vf0" if holder == "shared" else A, "still held by pod ml/train")
    assert "ml/train" in kubelet.refusal(*other)


def test_two_shared_resources_wait_until_their_containers_have_restarted(node, kubelet, folder):
    netdev = {A: "eth0", B: "eth1"}
    node.load_driver(A, B, netdev=netdev)
    node.start(shared(folder, a="eth0", b="eth1"), cdi=True)
    names = {p: node.admit(f"ml/{p}", f"rdma/{p}", 0).cdi_devices[0].name for p in "ab"}

    def run(pod):
        uid = kubelet.manager.running[f"ml/{pod}"]
        return node.runtime.run(uid, nodes=resolve(node.cdi_dir, names[pod]))

    boxes = [run("a"), run("b")]
    node.load_driver(B, A, netdev=netdev)
    node.daemon.wait_reason(A, "still held by pod ml/b")
    node.daemon.wait_reason(B, "still held by pod ml/a")
    for box, pod, new in zip(boxes, "ab", (UVERBS1, UVERBS0), strict=True):
        wait_for(lambda p=pod, n=new: n in resolve(node.cdi_dir, names[p]), "the new spec")
        node.runtime.end(box)
        run(pod)
    kubelet.expect("rdma/a", ["0", "1"])
    kubelet.expect("rdma/b", ["0", "1"])


def test_a_node_that_two_cards_claim_is_neither_granted_nor_named(node, kubelet):
    node.start("[[rdma]]\nslots = 2", cdi=True, deadline=600)
    (name,) = (device.name for device in node.admit("ml/train", RDMA, f"{A}::0").cdi_devices)
    with paused(node.daemon.worker_pid("rdma/0000:10:00"), node.daemon.worker_pid("rdma")):
        node.load_driver(B, A, C)
        node.daemon.wait_reason(A, f"{B} is reported to have {UVERBS0} too")
        assert UVERBS0 in kubelet.refusal(RDMA, f"{A}::1")
        wait_for(lambda: resolve(node.cdi_dir, name) == [], "the name to mean nothing")
    wait_for(lambda: UVERBS1 in resolve(node.cdi_dir, name), "the name to come back")


def test_a_worker_that_stays_hung_loses_its_claim_to_a_node(node, kubelet, host):
    node.start(cdi=True, deadline=3)
    (name,) = (device.name for device in kubelet.allocate(RDMA, C).cdi_devices)
    with paused(node.daemon.worker_pid("rdma/0000:10:00")):
        with paused(node.daemon.worker_pid("rdma")):
            node.load_driver(B, A, C)
        block(host.port(A) / "state")
    node.daemon.wait_reason(A, "hung")
    kubelet.expect(RDMA, [B, C], [A])
    of_a, of_b = (name.replace(ADDRESSES[C], ADDRESSES[hca]) for hca in (A, B))
    wait_for(lambda: UVERBS0 in resolve(node.cdi_dir, of_b), "the new spec")
    assert UVERBS0 not in resolve(node.cdi_dir, of_a)


@pytest.mark.parametrize("record", ["lost", "of the previous release"])
def test_the_runtime_tells_the_nodes_of_a_container_whose_start_was_not_seen(
    node, kubelet, daemon, record
):
    node.start(cdi=True)
    node.admit("ml/train", RDMA, A)
    uid = kubelet.manager.running["ml/train"]
    box = node.runtime.run(uid, nodes=[UVERBS0])
    daemon.stop()
    if record == "lost":
        shutil.rmtree(daemon.state_dir)
    else:
        stored = json.loads((holds := daemon.state_dir / "holds.json").read_text())
        for allocation in stored["data"]:
            del allocation["started_with"], allocation["started_in"]
        holds.write_text(json.dumps(stored))
    node.load_driver(B, A, C)
    daemon.start()
    daemon.wait_reason(B, "uverbs0 is still held by pod ml/train")
    node.runtime.end(box)
    node.runtime.run(uid, nodes=[UVERBS1])
    kubelet.expect(RDMA, [A, B, C])


@pytest.mark.parametrize("api", ["deviceplugin", "dra"])
def test_each_container_of_a_pod_frees_its_own_old_node(node, kubelet, daemon, cluster, api):
    if api == "dra":
        a, b, c = (f"pci-0000-1{n}-00-0" for n in range(3))
        daemon.start(cluster.config(RDMA))
        cluster.expect(a, b, c)
        cluster.allocate("job", first=a, second=b)
        cluster.add_pod(uid := "job", "job", one="first", two="second")
        assert cluster.prepare("job") == ""
    else:
        node.start(cdi=True)
        node.admit("ml/train", RDMA, A, container="one")
        node.admit("ml/train", RDMA, B, container="two")
        uid = kubelet.manager.running["ml/train"]
    one = node.runtime.run(uid, "one", nodes=[UVERBS0])
    two = node.runtime.run(uid, "two", nodes=[UVERBS1])
    node.load_driver(B, A, C)
    daemon.wait_reason(A, "uverbs1 is still held")
    daemon.wait_reason(B, "uverbs0 is still held")
    node.runtime.end(one)
    node.runtime.run(uid, "one", nodes=[UVERBS1])
    daemon.wait_status("devices", B, lambda row: not row["reason"])
    daemon.wait_reason(A, "uverbs1 is still held")
    node.runtime.end(two)
    node.runtime.run(uid, "two", nodes=[UVERBS0])
    daemon.wait_status("devices", A, lambda row: not row["reason"])
