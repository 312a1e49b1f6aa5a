"""Network functions under pods: IOMMU groups, renumbering, placement, DRA and reports."""

# The fixtures of other test modules are imported by name.
# ruff: noqa: F811

import json
import shutil

import pytest

from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from tests.daemon.test_net import (  # noqa: F401
    DPDK,
    FILES,
    KERNEL,
    OTHER_PF,
    PF,
    POOLS,
    VFS,
    card,
    left_out,
    pool,
    tree,
    write_pools,
)
from tests.daemon.test_renumbering import node  # noqa: F401
from tests.daemon.test_report import essentials, replay
from tests.kit.host import put
from tests.kit.kubelet import nodes
from tests.rigs.waiting import wait_for

SECRET = "hunter2"


@pytest.fixture
def pods(node):
    """A node whose pods are followed, with no HCA in the way of the cards' addresses."""
    node.load_driver()
    return node


def plugins_grant(resource, pci, *paths):
    variable = "PCIDEVICE_" + resource.upper().replace(".", "_").replace("/", "_")
    described = json.dumps({pci: {"generic": {"deviceID": pci}}})
    grant = ContainerGrant(envs={variable: pci, f"{variable}_INFO": described})
    for path in paths:
        grant.devices.add(host_path=path, container_path=path, permissions="rw")
    return grant


def test_an_iommu_group_goes_to_one_pod_even_across_cards_and_pools(pods, daemon, kubelet, card):
    card.add(VFS[4], "vfio-pci", pf=PF, group=4)
    card.add(OTHER_PF, "vfio-pci", group=4)
    card.add("0000:20:00.1", "pcieport", group=4, pci_class="0x060400")
    card.add(VFS[5], "iavf", "ens1f0v5", pf=PF, group=1)  # The kernel's drivers share a group well.
    port = pool("port", pciAddresses=[OTHER_PF])
    pods.start(write_pools(daemon, port, *POOLS))
    kubelet.expect(KERNEL, [*VFS[:2], VFS[5]])
    kubelet.expect(DPDK, VFS[2:4])
    kubelet.expect("intel.com/port")
    for pci in (VFS[4], OTHER_PF):
        left_out(daemon, pci, f"it shares IOMMU group 4 with {VFS[3]}")
    pods.admit("ran/du", DPDK, VFS[3])
    assert not daemon.status()["problems"]

    # Another function now stands for the group, which the pod still has.
    write_pools(daemon, port, POOLS[0], pool("dpdk", pciAddresses=[VFS[2]]))
    kubelet.expect("intel.com/port", [], [OTHER_PF])
    daemon.wait_reason(OTHER_PF, "still held by pod ran/du")
    kubelet.end("ran/du")
    kubelet.expect("intel.com/port", [OTHER_PF])

    card.unbind(VFS[4])
    card.bind(VFS[4], "iavf", "ens1f0v4")
    daemon.wait_reason(OTHER_PF, f"cannot be opened while {VFS[4]} is bound to iavf")


def test_pods_that_the_plugin_started_keep_their_vfs(pods, daemon, kubelet, card, host):
    card.add(VFS[4], "vfio-pci", pf=PF, group=4)
    host.remove_netdev("ens1f0v0")
    theirs = {
        "a/kernel": (KERNEL, VFS[0]),
        "a/dpdk": (DPDK, VFS[2], "/dev/vfio/vfio", "/dev/vfio/3"),
        "a/second": (DPDK, VFS[4], "/dev/vfio/vfio", "/dev/vfio/4"),
    }
    for name, held in theirs.items():
        kubelet.admit(name, *held[:2], grant=plugins_grant(*held))
    pods.start(write_pools(daemon, *POOLS))
    assert pods.first_list(KERNEL) == VFS[:2]
    assert VFS[2] in pods.first_list(DPDK) and VFS[3] not in pods.first_list(DPDK)
    daemon.wait_status("devices", VFS[0], lambda row: row["pods"] == ["a/kernel"])
    daemon.wait_reason(VFS[3], "still held by pod a/second")
    assert not daemon.status()["problems"]
    last = kubelet.plugin(DPDK)
    kubelet.restart()
    kubelet.wait(lambda: kubelet.live(DPDK) not in (None, last), "a new stream")
    assert pods.first_list(DPDK) == [VFS[2], VFS[4]]

    write_pools(daemon, pool("renamed", drivers=["iavf"]), POOLS[1])
    kubelet.expect("intel.com/renamed", [VFS[1]], [VFS[0]])
    kubelet.end("a/second")
    kubelet.expect(DPDK, VFS[2:4])


@pytest.mark.parametrize("driver", ["vfio-pci", "igb_uio"])
@pytest.mark.parametrize("renumbered", [True, False])
def test_after_a_reboot_no_pod_gets_another_functions_node(
    pods, daemon, kubelet, tree, host, driver, renumbered
):
    tree.add_pf(PF, "ens1f0")
    host.add_hca("mlx5_0", OTHER_PF)
    for pci in VFS[:3]:
        tree.add(pci, driver, pf=PF)
    # This names another card, and is no sign of a wrong grant.
    extra = {"additionalInfo": {"*": {"peer": "mlx5_0"}}}
    pods.start(write_pools(daemon, pool("dpdk", extra, drivers=[driver])))
    pods.admit("ran/du", DPDK, VFS[0])
    pods.power_off()
    if renumbered and driver == "vfio-pci":
        tree.set_group(VFS[0], 2)
        tree.set_group(VFS[1], 1)
    elif renumbered:
        (host.function(VFS[0]) / "uio/uio0").rename(host.function(VFS[1]) / "uio/uio0")
        (host.function(VFS[1]) / "uio/uio1").rename(host.function(VFS[0]) / "uio/uio1")
    daemon.start()
    assert pods.first_list(DPDK) == (VFS[2:3] if renumbered else VFS[:3])
    if renumbered:
        assert f"which is now {VFS[1]}'s" in daemon.wait_problem("device", "pod ran/du")
        kubelet.end("ran/du")
        kubelet.expect(DPDK, VFS[:3])
    assert not daemon.status()["problems"]


@pytest.mark.parametrize("pools", [POOLS, [pool("dpdk", pfNames=["ens1f0"])]])
def test_a_boot_waits_for_vfs_that_first_get_the_kernels_driver(pods, daemon, kubelet, tree, pools):
    tree.add_pf(PF, "ens1f0")
    tree.add(VFS[0], "vfio-pci", pf=PF)
    pods.start(write_pools(daemon, *pools))
    pods.admit("ran/du", DPDK, VFS[0])
    pods.power_off()
    tree.unbind(VFS[0])
    tree.bind(VFS[0], "iavf", "ens1f0v0")
    daemon.start()
    # That number may yet go to another VF.
    daemon.wait_problem("device", "ran/du has /dev/vfio/1, which its card no longer has")
    assert pods.first_list(DPDK) == [] and not daemon.status()["ready"]
    tree.unbind(VFS[0])
    tree.bind(VFS[0], "vfio-pci")
    kubelet.expect(DPDK, VFS[:1])
    wait_for(lambda: daemon.status()["ready"], "the kubelet to be let go")
    assert not daemon.status()["problems"]


@pytest.mark.parametrize("cdi", [False, True])
def test_a_pod_whose_vf_is_given_to_vfio_under_it_is_named(pods, daemon, kubelet, tree, cdi):
    tree.add_pf(PF, "ens1f0")
    tree.add(VFS[0], "iavf", "ens1f0v0", pf=PF)
    pods.start(write_pools(daemon, pool("kernel", pfNames=["ens1f0"])), cdi=cdi)
    pods.admit("ran/cu", KERNEL, VFS[0])
    tree.unbind(VFS[0])
    tree.bind(VFS[0], "vfio-pci")
    daemon.wait_problem("device", "ran/cu lacks /dev/vfio/1, which its card now needs")
    kubelet.end("ran/cu")
    wait_for(lambda: not daemon.status()["problems"], "the problem to pass")
    kubelet.expect(KERNEL, VFS[:1])


def test_after_a_reboot_no_cni_is_given_an_sfs_old_id(pods, daemon, kubelet, tree, host):
    tree.add_pf(PF, "p0")
    first, second, third = (tree.add_sf(PF, n, 80 + n, f"sf{n}") for n in (2, 3, 4))
    pods.start(write_pools(daemon, pool("sf", {"deviceType": "auxNetDevice"}, auxTypes=["sf"])))
    pods.admit("ran/cu", "intel.com/sf", first)
    pods.admit("ran/upf", "intel.com/sf", third)
    pods.power_off()
    put(host.function(PF) / first / "sfnum", 83)
    put(host.function(PF) / second / "sfnum", 82)
    daemon.start()
    assert pods.first_list("intel.com/sf") == [third]
    daemon.wait_problem("device", f"ran/cu has the ID {first}, but its card is now {second}")


def test_a_cdi_name_follows_its_group(pods, daemon, kubelet, card):
    pods.start(write_pools(daemon, *POOLS), cdi=True)
    grant = pods.admit("ran/du", DPDK, VFS[2])
    assert nodes(grant) == [] and len(grant.cdi_devices) == 1
    pods.power_off()
    card.set_group(VFS[2], 30)
    put(card.group(VFS[2]) / "name", "vfio-noiommu")
    put(card.host.root / "dev/vfio/noiommu-30", "")
    daemon.start()
    assert pods.first_list(DPDK) == VFS[2:4]
    (spec,) = (json.loads(file.read_text()) for file in pods.cdi_dir.glob("*dpdk*"))
    group = {"path": "/dev/vfio/30", "hostPath": "/dev/vfio/noiommu-30", "permissions": "rw"}
    assert group in spec["devices"][0]["containerEdits"]["deviceNodes"]


def test_a_pod_gets_its_cpus_and_its_accelerator_on_its_vfs_numa_node(
    daemon, kubelet, card, host, folder
):
    host.add_cpus(16)
    for numa, pci in enumerate(["0000:30:00.0", "0000:b0:00.0"]):
        card.add(pci, "vfio-pci", pci_class="0x120000", numa=numa)
    put(folder / "etc/pools.yaml", "pools: {exclusive: {cpus: 1-7}}")
    compat = write_pools(daemon, *POOLS, pool("fec", {"deviceType": "accelerator"}))
    daemon.start(compat + '[cpu]\npool_files = "pools.yaml"')
    cpus, fec = "cmss.cn/exclusive", "intel.com/fec"
    for resource in (DPDK, fec, cpus):
        kubelet.plugin(resource)
    given = kubelet.start_container("ran/du", {DPDK: 1, fec: 1, cpus: 2})
    assert {kubelet.numa(name)[i][0] for name, ids in given.items() for i in ids} == {1}
    given = kubelet.start_container("ran/cu", {cpus: 2, DPDK: 1})
    assert {kubelet.numa(name)[i][0] for name, ids in given.items() for i in ids} == {1}


def test_claims_get_nodes_variables_and_multus_attributes(daemon, cluster, card, host):
    sf = card.add_sf(PF, 2, 88, "sf88")
    sfs = pool("sf", {"deviceType": "auxNetDevice"}, auxTypes=["sf"])
    daemon.start(write_pools(daemon, *POOLS, sfs) + cluster.config("intel.com/*"))
    names = [f"pci-0000-10-01-{n}" for n in range(4)]
    wait_for(lambda: len(cluster.offered()) == 5, "the slices")
    (sf_name,) = cluster.offered().keys() - names
    devices = cluster.api.devices()
    multus = "k8s.cni.cncf.io"
    assert devices[sf_name]["attributes"][f"{multus}/deviceID"] == {"string": sf}
    assert devices[names[2]]["attributes"][f"{multus}/deviceID"] == {"string": VFS[2]}
    # The classes for HCAs must not select it.
    wanted = {"resourceName": DPDK, "role": "net", "driver": "vfio-pci", "numaNode": 1}
    assert wanted.items() <= cluster.attributes(names[2]).items()
    wait_for((host.root / FILES / f"intel.com-dpdk-{VFS[2]}-device.json").exists, "the file")
    env, given = cluster.start("du", fast=" ".join(names[2:]), slow=names[0])
    assert given == ["3", "4", "vfio"] and env["PCIDEVICE_INTEL_COM_KERNEL"] == VFS[0]
    assert list(json.loads(env["PCIDEVICE_INTEL_COM_DPDK_INFO"])) == VFS[2:4]
    card.set_link("ens1f0", carrier=False)
    wait_for(lambda: cluster.health()[names[2]].startswith("UNHEALTHY"), "the claim's health")


def test_a_report_replays_the_pools_and_holds_no_additional_info(daemon, kubelet, card, host):
    card.add(VFS[4], "vfio-pci", pf=PF, group=4)
    card.add(VFS[5], "igb_uio", pf=PF)
    card.add_sf(PF, 2, 88, "sf88")
    card.add_pf(OTHER_PF, "eno1")
    card.stack("bond0", "eno1")
    card.route("bond0", "::/0")
    put(host.function(VFS[5]) / "acpi_index", 7)
    host.remove_netdev("ens1f0v0")
    extra = {"additionalInfo": {"*": {"token": SECRET, SECRET: "x"}, SECRET: {"a": "b"}}}
    pools = [
        pool("bad", {"additionalInfo": {SECRET: {SECRET: [SECRET]}}}),
        pool("dpdk", extra, drivers=["vfio-pci"]),
        pool("sf", extra | {"deviceType": "auxNetDevice"}, auxTypes=["sf"]),
        pool("slot", acpiIndexes=["7"]),
        pool("rest"),
    ]
    daemon.start(write_pools(daemon, *pools))
    kubelet.expect(DPDK, VFS[2:4])
    assert SECRET in str(kubelet.admit("a/b", DPDK, VFS[2]).envs)
    unpacked = daemon.report()
    daemon.stop()
    shutil.rmtree(host.root)
    files = [path for path in unpacked.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    devices, _, skipped = replay(unpacked)
    was_devices, _, was_skipped = essentials((unpacked / "discover.json").read_text())
    assert len(devices) == 6 and [d["grant"] for d in devices] == [d["grant"] for d in was_devices]
    assert all(device["healthy"] for device in devices)
    reasons = [[(row["name"], row["reason"]) for row in rows] for rows in (skipped, was_skipped)]
    assert reasons[0] == reasons[1] and "carries the default route" in str(skipped)
