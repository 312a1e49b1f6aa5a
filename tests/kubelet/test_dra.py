"""The DRA driver under the real scheduler, controller manager, kubelet and containerd."""

import json
import re

import pytest

from devwarden.proto import cpulist
from tests.kit.machines import CPU, GPU, HCA
from tests.rigs.dra_lab import DRIVER, EXAMPLES, REPORT, Lab, claim, user
from tests.rigs.jail import KUBELET_VERSION, Jail
from tests.rigs.node import CTR, NODE_NAME, container, pod

pytestmark = pytest.mark.skipif(KUBELET_VERSION < "1.34", reason="DRA needs Kubernetes 1.34")

HCAS = {f"mlx5_{n}": [] for n in range(4)}


def without(name):
    return {each: [] for each in HCAS if each != name}


def test_a_claim_gets_aligned_devices_and_keeps_them_through_faults_and_restarts(nri_jail: Jail):
    """On the kubelet's own credentials, with no gate on."""
    jail, lab = nri_jail, Lab(nri_jail)
    lab.start("*")
    check = f"devwarden check --config {jail.dir}/etc/*.toml --host-root {lab.host.root} || true"
    checked = jail.sh(check)
    assert "allows all that this config needs" in checked and "acts on specs" in checked, checked

    # The first HCA has failed, so only the second NUMA node has two pairs.
    lab.host.set_state("mlx5_0", "DOWN")
    lab.wait_offered("hca", without("mlx5_0"))
    lab.example("train")
    env, nodes = lab.seen_by("train")
    given = {
        GPU: env["NVIDIA_VISIBLE_DEVICES"].split(","),
        HCA: env["RDMA_HCAS_TENCENT_COM_RDMA"].split(","),
        CPU: list(map(str, cpulist.parse(env["EXCLUSIVE_CPUS"]))),
    }
    assert given[GPU] == lab.machine.gpus[2:] and given[HCA] == ["mlx5_2", "mlx5_3"]
    assert len(given[CPU]) == 4 and lab.machine.nodes(given) == {1}
    assert lab.machine.is_aligned(given)
    (allocated,) = json.loads(lab.cluster.kubectl("get", "resourceclaims", "-ojson"))["items"]
    results = allocated["status"]["allocation"]["devices"]["results"]
    assert {r["device"] for r in results if r["request"] == "cpus"} == {
        f"cpu{n}" for n in given[CPU]
    }
    rdma = [f"/dev/infiniband/{node}" for node in ("rdma_cm", "uverbs2", "uverbs3")]
    assert nodes == [*rdma, "/dev/nvidia2", "/dev/nvidia3"]
    assert lab.first_cpus("train") == env["EXCLUSIVE_CPUS"]
    (layout,) = lab.status()["containers"]
    assert (layout["pod"], layout["aligned"]) == ("default/train", True)

    lab.example("second")
    lab.wait_unschedulable("second")
    lab.wait_described("node", NODE_NAME, r"DeviceFailure +True .* mlx5_0: port 1 DOWN")
    lab.wait_described("node", NODE_NAME, r"Warning +DeviceFailed .* mlx5_0: port 1 DOWN")
    lab.host.set_state("mlx5_2", "INIT")
    lab.wait_described("pod", "train", "Warning +DeviceFailed .* mlx5_2: port 1 INIT: no subnet")
    for name in ("mlx5_0", "mlx5_2"):
        lab.host.set_state(name, "ACTIVE")
    lab.wait_described("node", NODE_NAME, r"DeviceFailure +False")
    assert lab.seen_by("second")[0]["RDMA_HCAS_TENCENT_COM_RDMA"] == "mlx5_0,mlx5_1"
    running = lab.container_id("train")

    # The daemon restarts without its state and its specs, while the API server is away.
    lab.daemon.stop("KILL")
    lab.cluster.api_server.stop("KILL")
    jail.sh("rm -r /var/lib/devwarden /run/devwarden /run/cdi")
    lab.launch("*")
    lab.wait(lambda: jail.run("ls /run/cdi").stdout.count("claim") == 2, "the specs")
    lab.wait(lambda: "pinning through" in json.dumps(lab.status()["workers"]), "pinning")
    assert lab.cpus(running) == env["EXCLUSIVE_CPUS"]
    lab.cluster.start_api_server()
    pods = [["default/second"], ["default/train"]]
    lab.wait(lambda: sorted(c["pods"] for c in lab.status()["claims"]) == pods, "the pods' names")
    jail.wait_registered(GPU, HCA, CPU)

    # A starting kubelet deletes the slices.
    before = {each["metadata"]["uid"] for each in lab.slices()}
    jail.restart_kubelet()
    lab.wait(lambda: {each["metadata"]["uid"] for each in lab.slices()} - before, "new slices")
    lab.wait_offered("hca", HCAS)
    assert lab.container_id("train") == running and lab.cpus(running) == env["EXCLUSIVE_CPUS"]
    jail.sh(f"kill -9 $(cat {lab.bundle('train')}/init.pid)")
    assert lab.seen_by("train", starts=2) == (env, nodes)

    # A reboot, as far as the pods and the daemon can tell.
    before_reboot = lab.container_id("second")
    lab.daemon.stop()
    jail.stop_kubelet()
    jail.sh(f"{CTR} tasks list -q | xargs -n 1 {CTR} tasks kill --signal KILL; rm -r /run/cdi")
    lab.host.reboot("second")
    lab.host.rename_hca("mlx5_3", "ibp3")
    # Frozen, so that the kubelet knows the driver before it knows the pods. It retries slowly.
    lab.cluster.api_server.signal("STOP")
    jail.start_kubelet(wait_for_node=False)
    lab.launch("*")
    lab.wait(lambda: "registered as the DRA driver" in lab.daemon.log, "the driver")
    lab.cluster.api_server.signal("CONT")
    lab.wait(lambda: "=ibp3,mlx5_2" in jail.logs("train"), "the same cards under their new names")
    lab.wait(lambda: lab.cpus(lab.container_id("train")) == env["EXCLUSIVE_CPUS"], "its CPUs")
    lab.seen_by("second", starts=2)

    # The API server stops answering as soon as the kubelet has heard of the deletion.
    jail.wait_registered(GPU, HCA, CPU)
    lab.wait(lambda: lab.container_id("second") != before_reboot, "its new container")
    stopping = f'StopContainer for \\"{lab.container_id("second")}'
    lab.cluster.kubectl("delete", "pod", "second", "--wait=false", "--grace-period=5")
    lab.wait(lambda: stopping in jail.containerd.log, "the pod to be stopped")
    lab.cluster.api_server.signal("STOP")
    lab.wait(lambda: len(lab.status()["claims"]) == 1, "the claim to be unprepared")
    lab.wait(lambda: jail.run("ls /run/cdi").stdout.count("claim") == 1, "its spec to go")
    lab.cluster.api_server.signal("CONT")
    lab.wait(lambda: not jail.succeeds("kubectl get pod second"), "the pod to end")


def test_a_resource_moves_to_dra_and_back_under_running_pods(gated_jail: Jail):
    """On the role that is shipped, with the gates for taints, health and extended resources."""
    jail, cluster = gated_jail, gated_jail.cluster
    cluster.apply((EXAMPLES / "rbac.yaml").read_text())
    lab = Lab(jail, cluster.service_account("devwarden", "kube-system"))
    lab.start(CPU)

    def hcas(name, container_name="main"):
        return lab.seen_by(name, container_name)[0]["RDMA_HCAS_TENCENT_COM_RDMA"].split(",")

    def health(name):
        (status, *_) = cluster.get("pod", name)["status"]["containerStatuses"]
        (of_claim,) = status.get("allocatedResourcesStatus") or [{"resources": []}]
        return sorted(each["health"] for each in of_claim["resources"])

    # A starting kubelet checks the devices of a pod whose init container has had them.
    init = [container("init", "true", {HCA: 1})]
    lab.apply(pod("old", REPORT, {HCA: 1}, initContainers=init))
    (held,) = hcas("old")
    old = lab.container_id("old")
    assert f"{HCA} moves to DRA, but default/old asked for it" in lab.reload(CPU, HCA)
    lab.wait_offered("hca", without(held))
    lab.apply(claim("wanted", hca=f"hca {held}"), user("waiting", "wanted"))
    lab.wait_unschedulable("waiting")

    # Containers with one request each, and then a second pod, which the driver is not told of.
    lab.apply(
        claim("job", a="hca", b="hca", cpu="cpu"),
        user("job", "job", first="a", cpu="cpu", two="a b"),
    )
    both, own = hcas("job"), lab.seen_by("job", "cpu")[0]["EXCLUSIVE_CPUS"]
    assert len(set(both) - {held}) == 2 and hcas("job", "first") in ([each] for each in both)
    assert len(lab.seen_by("job", "first")[1]) == 2 and hcas("job", "two") == both
    assert [lab.first_cpus("job", each) for each in ("main", "cpu", "first")] == [own, own, "0"]
    lab.apply(user("sharer", "job"))
    assert hcas("sharer") == both
    lab.wait(lambda: lab.cpus(lab.container_id("sharer")) == own, "the second pod to be pinned")

    (free,) = set(HCAS) - {held, *both}
    lab.wait(lambda: set(health("job")) == {"Healthy"}, "the devices' health")
    lab.host.set_state(both[0], "DOWN")
    jail.sh(f"devwarden drain {free} --reason cable")
    lab.wait_offered("hca", {both[0]: ["unhealthy"], both[1]: [], free: ["drained"]})
    # The last stands for the whole claim.
    lab.wait(lambda: health("job") == ["Healthy"] * 2 + ["Unhealthy"] * 2, "the pod's status")
    lab.wait_described("node", NODE_NAME, f"DeviceDrained .* {free}: drained: cable")
    lab.apply(claim("any", hca="hca"), user("late", "any"))
    lab.wait_unschedulable("late")
    lab.delete("late")
    lab.host.set_state(both[0], "ACTIVE")
    jail.sh("devwarden undrain --all")

    cluster.api_server.signal("STOP")
    jail.restart_kubelet(wait_for_node=False)
    jail.wait_healthy(HCA, [held])
    cluster.api_server.signal("CONT")
    jail.wait_healthy(HCA, [])
    assert lab.container_id("old") == old
    lab.delete("old")
    assert hcas("waiting") == [held]

    lab.reload(CPU)
    jail.wait_healthy(HCA, [free])
    lab.wait_offered("hca", {})
    lab.apply(pod("back", REPORT, {HCA: 1}))
    assert hcas("back") == [free]
    lab.delete("job", "sharer")
    jail.wait_healthy(HCA, [free, *both])

    # A manifest from before DRA.
    cluster.apply((EXAMPLES / "extended-resources.yaml").read_text())
    lab.apply(pod("plain", REPORT, {CPU: 2}))
    cpus = lab.seen_by("plain")[0]["EXCLUSIVE_CPUS"]
    assert len(cpulist.parse(cpus)) == 2 and lab.first_cpus("plain") == cpus


def test_mig_instances_and_vfs_from_a_pool_of_several_slices(nri_jail: Jail):
    lab = Lab(nri_jail, cpus=96, vfs=8)
    uuids = lab.machine.driver.cards[3].divide("1g.10gb", "2g.20gb")
    lab.machine.config = lab.machine.config.replace("[nvidia]", '[nvidia]\nmig_strategy = "mixed"')
    lab.start("*")
    lab.wait(lambda: len(lab.slices()) == 3, "every slice")
    wanted = claim("small", mig="mig", vf="vf")
    devices, large = wanted["spec"]["devices"], f'device.attributes["{DRIVER}"].memoryMiB > 16000'
    devices["requests"][0]["exactly"]["selectors"] = [{"cel": {"expression": large}}]
    devices["constraints"] = [{"matchAttribute": f"{DRIVER}/pcieSwitch"}]
    lab.apply(wanted, user("small", "small"))
    env, _ = lab.seen_by("small")
    assert env["NVIDIA_VISIBLE_DEVICES"] == uuids[1]
    assert re.fullmatch(r"vf\d_mlx5_3", env["RDMA_HCAS_TENCENT_COM_RDMA"])
    (vf,) = (d for d in lab.status()["devices"] if d["claims"] and d["name"].startswith("vf"))
    assert f'"k8s.cni.cncf.io/deviceID": {{"string": "{vf["key"]}"}}' in json.dumps(lab.slices())
    file = f"var/run/k8s.cni.cncf.io/devinfo/dp/tencent.com-rdma-{vf['key']}-device.json"
    assert json.loads((lab.host.root / file).read_text())["pci"]["rdma-device"] == vf["name"]
    lab.wait_described("node", NODE_NAME, "nvidia.com/mig-2g.20gb.count=1")
