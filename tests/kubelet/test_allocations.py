"""Changes under running pods, and then a restart of a real kubelet.

The API server is frozen during the restart. That keeps the kubelet from its pods for a long
while, and rules out the race in which it admits one before any plugin has registered.
"""

import json

import pytest

from tests.kit.host import HostTree
from tests.kubelet.test_containerd_2 import RDMA, Pinned
from tests.rigs.jail import Jail
from tests.rigs.node import CHECKPOINT, NODE_NAME, container, pod

EDITED, MOVED_TO, SHARED = "cmss.cn/exclusive_a", "cmss.cn/exclusive_b", "cmss.cn/shared"
TABLE = '[[rdma]]\nresource = "a.io/{}"\nselect.names = "{}*"\nslots = {}\n'
# The resource that each change is made to, and how many IDs a pod takes of it.
CHANGES = {EDITED: 1, SHARED: 3, "a.io/slots": 2, "a.io/old": 1, "a.io/drained": 1}
FAIL_ONCE = "test -e /once/ran || { touch /once/ran; exit 1; }; exec sleep 1d"


def config(slots, renamed):
    tables = [("slots", "slots", slots), (renamed, "old", 1), ("drained", "drained", 1)]
    tables.append(("unplugged", "unplugged", 1))
    cpu = '[cpu]\npool_files = "/run/pools.yaml"\nunits_per_cpu = 4\npinning = "off"\n'
    rest = '[health]\nforget_after = 0\n[node]\nkubelet_root = "/var/lib/kubelet"\n'
    return "".join(TABLE.format(*each) for each in tables) + cpu + rest


def exposed_pods(resource, count):
    """A starting kubelet checks the devices of both: not every container of theirs is running."""
    name, limits = resource.partition("/")[2].replace("_", "-"), {resource: count}
    yield pod(f"{name}-init", limits=limits, initContainers=[container("init", "true", limits)])
    restarted = pod(f"{name}-restarted", FAIL_ONCE, limits, volumes=[{"name": "v", "emptyDir": {}}])
    restarted["spec"]["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/once"}]
    yield restarted


class Cluster:
    def __init__(self, jail: Jail):
        self.jail = jail

    def create(self, manifests):
        for each in manifests:
            each["spec"]["nodeName"] = "node1"
        self.jail.cluster.apply({"apiVersion": "v1", "kind": "List", "items": manifests})

    def containers(self, count):
        """The ID of each pod's running container, once so many pods have one."""

        def running():
            text = self.jail.run("busybox wget -qO- http://127.0.0.1:10255/pods").stdout
            found = {}
            for item in (json.loads(text)["items"] or []) if text else []:
                name, status = item["metadata"]["name"], item["status"]
                assert status.get("phase") != "Failed", f"{name}: {status.get('message')}"
                for each in status.get("containerStatuses", []):
                    settled = each["restartCount"] or "restarted" not in name
                    if "running" in each["state"] and settled:
                        found[name] = each["containerID"]
            return len(found) == count and found

        return self.jail.wait_for(running, f"{count} running pods", 180)

    def status(self):
        return json.loads(self.jail.run("devwarden status --json").stdout)

    def held(self, resource):
        entries = json.loads(self.jail.sh(f"cat {CHECKPOINT}"))["Data"]["PodDeviceEntries"]
        lists = (e["DeviceIDs"].values() for e in entries if e["ResourceName"] == resource)
        return sorted({i for by_node in lists for ids in by_node for i in ids})


@pytest.mark.parametrize("policy", ["best-effort", "single-numa-node"])
def test_no_change_costs_a_pod_at_the_kubelets_next_start(cluster_jail: Jail, policy: str):
    jail, cluster = cluster_jail, Cluster(cluster_jail)
    jail.restart_kubelet(topologyManagerPolicy=policy)
    host = HostTree(jail.dir / "host")
    host.add_cpus(8, threads=1, nodes=1)
    for bus, name in enumerate(("slots", "old0", "old1", "drained0", "drained1", "unplugged"), 10):
        host.add_hca(name, f"0000:{bus}:00.0", mad=[])
    jail.lend_nodes(host.nodes)
    jail.write("/run/pools.yaml", "pools: {exclusive_a: {cpus: 4-7}, shared: {cpus: 0-2}}")
    daemon = jail.devwarden(config(4, "old"), "--host-root", host.root)
    for resource in (*CHANGES, "a.io/unplugged"):
        jail.wait_for(lambda: jail.cluster.allocatable(resource), resource)  # noqa: B023

    pods = [each for change in CHANGES.items() for each in exposed_pods(*change)]
    pods.append(pod("unplugged", limits={"a.io/unplugged": 1}))
    pods.append(pod("init-only", initContainers=[container("init", "true", {EDITED: 1})]))
    pods.append(pod("deleted-meanwhile", limits={EDITED: 1}))
    cluster.create(pods)
    before = cluster.containers(len(pods))
    assert cluster.held(SHARED) == list("012345")

    jail.write("/run/pools.yaml", "pools: {exclusive_b: {cpus: 4-7}, shared: {cpus: 0}}")
    jail.write(str(jail.dir / "etc/devwarden.toml"), config(2, "new"))
    daemon.signal("HUP")
    jail.sh("devwarden drain drained0; devwarden drain drained1")
    host.remove_hca("unplugged")
    after_the_changes = {resource: [] for resource in (*CHANGES, "a.io/unplugged")}
    after_the_changes |= {SHARED: list("0123")}
    for resource, healthy in after_the_changes.items():
        jail.wait_healthy(resource, healthy)

    jail.stop_kubelet()
    jail.cluster.kubectl("delete", "pod", "deleted-meanwhile", "--force", "--grace-period=0")
    del before["deleted-meanwhile"]
    jail.cluster.api_server.signal("STOP")
    if policy == "best-effort":
        daemon.stop("KILL")
        jail.sh("rm /var/lib/devwarden/holds.json")
        jail.devwarden(config(2, "new"), "--host-root", host.root)
    jail.start_kubelet(wait_for_node=False, topologyManagerPolicy=policy)
    for resource in CHANGES:
        jail.wait_healthy(resource, cluster.held(resource))
    # We have it rewritten after each answer of PodResources: outlast any grace for silence.
    rewrites = set()
    stamp = f"stat -c %y {CHECKPOINT}"
    jail.wait_for(lambda: rewrites.add(jail.sh(stamp)) or len(rewrites) > 12, "rewrites")
    assert jail.healthy(MOVED_TO) == jail.healthy("a.io/new") == []
    jail.cluster.api_server.signal("CONT")

    for resource, healthy in after_the_changes.items():
        jail.wait_healthy(resource, healthy)
    assert cluster.containers(len(before)) == before
    assert jail.kubelet.outside.poll() is None and "panic" not in jail.kubelet.log
    jail.wait_for(lambda: len(jail.healthy(MOVED_TO)) == 1, "the deleted pod's CPU")
    reasons = " ".join(device["reason"] for device in cluster.status()["devices"])
    assert "held by pod default/init-only" in reasons

    jail.cluster.kubectl("delete", "pods", "--all")
    jail.wait_healthy(MOVED_TO, list("4567"))
    jail.wait_healthy("a.io/new", ["old0", "old1"])
    jail.wait_healthy("a.io/slots", ["slots::0", "slots::1"])
    jail.wait_for(lambda: not cluster.status()["allocations"], "the record to be empty")


@pytest.mark.parametrize("policy", ["best-effort", "single-numa-node"])
def test_an_excluded_cdi_device_and_a_drained_shared_cpu_cost_no_pod(nri_jail: Jail, policy: str):
    jail, cluster = nri_jail, Cluster(nri_jail)
    jail.restart_kubelet(topologyManagerPolicy=policy)
    node = Pinned(jail)
    for number in (0, 1):
        node.host.add_hca(f"mlx5_{number}", f"0000:1{number}:00.0", mad=[])
    jail.lend_nodes(node.host.nodes)

    def restart_with(more_config):
        node.daemon.stop()
        node.config += more_config
        node.start()

    restart_with("[cdi]\nenabled = true\n[[rdma]]\n")
    for resource in (RDMA, SHARED):
        jail.wait_for(lambda: jail.cluster.allocatable(resource), resource)  # noqa: B023
    pods = [*exposed_pods(RDMA, 1), *exposed_pods(SHARED, 300)]
    for each in pods:
        each["metadata"]["name"] += f"-{NODE_NAME}"  # The rig looks pods up by a static pod's name.
    cluster.create(pods)
    before = cluster.containers(len(pods))
    assert jail.first_cpus("shared-init") == "2-3"

    jail.sh("devwarden drain cpu2")
    restart_with('exclude.names = "mlx5_*"\n')
    jail.wait_healthy(RDMA, [])

    jail.stop_kubelet()
    jail.cluster.api_server.signal("STOP")
    jail.start_kubelet(wait_for_node=False, topologyManagerPolicy=policy)
    jail.wait_healthy(RDMA, ["mlx5_0", "mlx5_1"])
    jail.cluster.api_server.signal("CONT")
    jail.wait_healthy(RDMA, [])
    node.run("new", limits={SHARED: 100})
    assert cluster.containers(len(before) + 1).items() > before.items()
    assert jail.kubelet.outside.poll() is None and "panic" not in jail.kubelet.log

    jail.wait_for_log("new", "SHARED_CPUS=3\n")
    for name in ("new", "shared-init", "shared-restarted"):
        node.wait_cpus(name, "3")

    killed = jail.container_id("rdma-init")
    jail.sh(f"kill -9 {jail.container_pid('rdma-init')}")
    jail.wait_for(lambda: jail.container_id("rdma-init") != killed, "a new container")
    jail.wait_running("rdma-init")
    assert "uverbs" in jail.sh(f"ls /proc/{jail.container_pid('rdma-init')}/root/dev/infiniband")
