"""CDI specs, and the grants that name them."""

import json
import shutil

import grpc
import pytest

from tests.kit.host import put
from tests.kit.kubelet import nodes
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"


def resolve(folder, qualified):
    """The nodes that a runtime would give for a CDI name."""
    kind, name = qualified.split("=")
    specs = (json.loads(path.read_text()) for path in folder.glob("*.json"))
    devices = (
        d for spec in specs if spec["kind"] == kind for d in spec["devices"] if d["name"] == name
    )
    return [node["path"] for device in devices for node in device["containerEdits"]["deviceNodes"]]


def test_a_name_means_the_same_card_after_renumbering(daemon, kubelet, host, folder):
    host.add_hca("mlx5_0", "0000:10:00.0")
    cdi = folder / "cdi"
    put(cdi / "nvidia.json", '{"kind": "nvidia.com/gpu"}')
    at_registration, accept = [], kubelet.register
    kubelet.stop()
    kubelet.register = lambda *call: (at_registration.extend(cdi.iterdir()), accept(*call))[1]
    kubelet.start()
    daemon.start(f'[cdi]\nenabled = true\ndir = "{cdi}"')
    grant = kubelet.allocate(RDMA, "mlx5_0")
    (name,) = [device.name for device in grant.cdi_devices]
    assert len(at_registration) == 2 and name.startswith("devwarden.local/")
    assert nodes(grant) == [] and list(grant.envs.values()) == ["mlx5_0"]
    assert resolve(cdi, name) == ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]

    host.remove_hca("mlx5_0")
    wait_for(lambda: resolve(cdi, name) == [], "the name of a card that is gone to mean nothing")
    host.add_hca("mlx5_0", "0000:11:00.0", uverbs=0)
    host.add_hca("mlx5_1", "0000:10:00.0", uverbs=5)
    wait_for(lambda: "/dev/infiniband/uverbs5" in resolve(cdi, name), "the spec to follow the card")
    assert (cdi / "nvidia.json").read_text() == '{"kind": "nvidia.com/gpu"}\n'


@pytest.mark.parametrize(
    ("runtime", "config", "key", "named"),
    [
        ("containerd v2.1.0", {}, "", True),
        ("containerd 1.7.24", {"enableCDI": True}, "", True),
        ("cri-o 1.31.0", {}, "", True),
        ("containerd 1.7.24", {"enableCDI": False}, "", False),
        ("containerd 1.7.1", {"enableCDI": True}, "", False),
        ("containerd 1.6.20~ds1", {}, "", False),
        ("containerd v2.1.0", {"cdiSpecDirs": ["/elsewhere"]}, "", False),
        ("docker 28.0.0", {}, "", False),
        ("", {}, "", False),
        ("containerd v2.1.0", {}, "enabled = false", False),
        ("containerd 1.6.20", {}, "enabled = true", True),
    ],
)
def test_names_are_granted_where_the_runtime_is_known_to_act_on_them(
    daemon, kubelet, host, cluster, runtime, config, key, named
):
    host.add_hca("mlx5_0", "0000:10:00.0")
    cluster.runtime.name, _, cluster.runtime.version = runtime.partition(" ")
    cluster.runtime.config = config
    if not runtime:
        cluster.runtime.stop_serving()
    daemon.start(asking(cluster) + key)
    grant = kubelet.allocate(RDMA, "mlx5_0")
    assert (bool(grant.cdi_devices), bool(grant.devices)) == (named, not named)
    if key == "enabled = true":
        daemon.wait_problem("cdi", "pods get no device nodes: containerd 1.6.20 has no CDI")
    else:
        assert not daemon.status()["problems"]


def asking(cluster):
    return f'[cdi]\ndir = "{cluster.cdi_dir}"\ncri_socket = "{cluster.runtime.cri_socket}"\n'


@pytest.mark.parametrize(("agent", "named"), [("grpc-go/1.56.3", False), ("grpc-go/1.58.3", True)])
def test_a_kubelet_that_would_drop_names_gets_nodes(daemon, kubelet, host, cluster, agent, named):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(asking(cluster))
    options = [("grpc.primary_user_agent", agent)]
    with grpc.insecure_channel(f"unix:{kubelet.plugin(RDMA).path}", options) as channel:
        next(stream := channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""))
        assert bool(kubelet.allocate(RDMA, "mlx5_0").cdi_devices) == named
        stream.cancel()


def test_a_held_name_is_kept_up_when_names_are_switched_off_or_specs_removed(
    daemon, kubelet, host, cluster
):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(asking(cluster))
    (device,) = kubelet.admit("ml/train", RDMA, "mlx5_0").cdi_devices
    daemon.configure(asking(cluster) + "enabled = false")
    assert daemon.cli("reload").returncode == 0
    host.remove_hca("mlx5_0")
    node = host.add_hca("mlx5_0", "0000:10:00.0", uverbs=5)
    wait_for(lambda: node in resolve(cluster.cdi_dir, device.name), "the spec to follow the card")
    shutil.rmtree(cluster.cdi_dir)
    wait_for(lambda: node in resolve(cluster.cdi_dir, device.name), "the spec to be written again")


def test_a_bundle_is_one_name(daemon, kubelet, host, folder):
    host.add_hca("mlx5_0", "0000:10:00.0", mad=[])
    host.add_hca("mlx5_1", "0000:11:00.0", mad=[])
    put(
        folder / "c.yaml",
        "configList: [{resourceName: a, rdmaHcaMax: 2, selectors: {vendors: 15B3}}]",
    )
    daemon.start(
        '[compat]\nrdma_shared_config = "../c.yaml"\n[cdi]\nenabled = true\ndir = "../cdi"'
    )
    (device,) = kubelet.allocate("rdma/a", 1).cdi_devices
    assert len(resolve(folder / "cdi", device.name)) == 3


def test_plain_nodes_are_granted_while_no_spec_can_be_written(daemon, kubelet, host, folder):
    node = host.add_hca("mlx5_0", "0000:10:00.0")
    (folder / "cdi").touch()
    daemon.start(f'[cdi]\nenabled = true\ndir = "{folder}/cdi"')
    grant = kubelet.allocate(RDMA, "mlx5_0")
    assert node in nodes(grant) and not grant.cdi_devices
    daemon.wait_log("CDI specs cannot be written")


def test_a_name_outlives_its_resource_while_a_pod_holds_it(daemon, kubelet, host, folder):
    node, cdi = host.add_hca("mlx5_0", "0000:10:00.0"), folder / "cdi"
    kubelet.serve_pod_resources()
    config = f'cdi = {{enabled = true, dir = "{cdi}"}}\nnode.kubelet_root = "{kubelet.root}"\n'
    daemon.start(config)
    (device,) = kubelet.allocate(RDMA, "mlx5_0").cdi_devices
    kubelet.pods["ml/train"] = {RDMA: ["mlx5_0"]}
    daemon.wait_status("devices", "mlx5_0", lambda row: row["pods"])
    daemon.reload(f'{config}[[rdma]]\nresource = "a.io/new"')
    kubelet.expect("a.io/new", [], ["mlx5_0"])
    assert node in resolve(cdi, device.name)
    kubelet.pods.clear()
    wait_for(lambda: len(list(cdi.glob("*.json"))) == 1, "the old spec to go")
