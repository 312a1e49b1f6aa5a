"""Pinning and CDI on containerd 2. The jail has no cgroups, so cpusets are read from its specs."""

import base64
import json

import pytest

from devwarden.proto.files.checkpoint import NAME as CHECKPOINT
from tests.kit.host import HostTree
from tests.rigs.jail import Jail
from tests.rigs.node import NODE_NAME, container, pod

EXCLUSIVE, SHARED, RDMA = "cmss.cn/exclusive", "cmss.cn/shared", "tencent.com/rdma"
# It ignores SIGTERM, as process 1 does, and ends once the test lets it.
LINGER = "until [ -e /tmp/go ]; do sleep 0.2; done"
REGISTERED = "connected and synchronized"


class Pinned:
    def __init__(self, jail: Jail, with_log: bool = True) -> None:
        self.jail, self.host = jail, HostTree(jail.dir / "host")
        self.host.add_cpus(8, threads=1)
        self.config = f"""
            [cpu]
            pool_files = "/run/pools/*.yaml"
            nri_socket = "/var/run/nri/nri.sock"
            cri_socket = "/run/containerd/containerd.sock"
            pin_memory = true
            runtime_log = "{jail.containerd.log_file if with_log else ""}"
            [node]
            kubelet_root = "/var/lib/kubelet"
        """
        self.write_pools()
        self.start()
        self.wait_note("through NRI")

    def write_pools(self, default: str = "0-1", shared: str = "2-3") -> None:
        pools = {"default": default, "shared": shared, "exclusive": "7"}
        text = json.dumps({"pools": {name: {"cpus": cpus} for name, cpus in pools.items()}})
        self.jail.write("/run/pools/a.yaml", text)

    def start(self) -> None:
        self.daemon = self.jail.devwarden(self.config, "--host-root", self.host.root)
        self.jail.wait_registered(EXCLUSIVE, SHARED)

    def wait_note(self, words: str) -> None:
        self.jail.wait_for(lambda: words in self.jail.run("devwarden status --json").stdout, words)

    def wait_cpus(self, name: str, cpus: str, container: str = "main") -> None:
        def moved() -> bool:
            return self.jail.cpu_limits(name, container).get("cpus") == cpus

        self.jail.wait_for(moved, f"{name}/{container} on CPUs {cpus}")

    def run(self, name: str, **spec) -> None:
        self.jail.publish(pod(name, **spec))
        self.jail.wait_running(name)


def test_containers_are_pinned_at_creation_and_moved_over_one_connection(nri_jail: Jail):
    jail, node = nri_jail, Pinned(nri_jail)
    limits = {"own": {EXCLUSIVE: 1}, "shared": {SHARED: 500}, "other": {}}
    node.run("app", containers=[container(n, "exec sleep 1d", each) for n, each in limits.items()])
    assert [jail.first_cpus("app", name) for name in limits] == ["7", "2-3", "0-1"]
    assert [jail.cpu_limits("app", name).get("mems") for name in limits] == ["1", None, None]

    node.write_pools(default="0", shared="1-4")
    node.wait_cpus("app", "1-4", "shared")
    node.wait_cpus("app", "0", "other")
    node.host.set_online(4, False)
    node.wait_cpus("app", "1-3", "shared")
    assert jail.cpu_limits("app", "shared")["quota"] == 50_000
    assert jail.containerd.log.count(REGISTERED) == 1

    node.daemon.stop()
    node.run("unseen")
    assert jail.first_cpus("unseen") == ""
    node.start()
    node.wait_cpus("unseen", "0")
    node.wait_note("through NRI")
    checked = jail.sh(
        f"devwarden check --config {jail.dir}/etc/*.toml --host-root {node.host.root}"
    )
    assert "through NRI" in checked and "warning CPU pinning" not in checked


@pytest.mark.parametrize("kind", ["static", "api"])
def test_a_pod_starts_through_an_edit_and_a_restart_while_another_terminates(nri_jail: Jail, kind):
    """The kubelet alone tells of a static pod's end. Of the other's, only containerd's log does."""
    jail, node = nri_jail, Pinned(nri_jail, with_log=kind == "api")
    node.run("witness")
    leaving = pod("leaving", LINGER, terminationGracePeriodSeconds=3000)
    if kind == "static":
        jail.publish(leaving)
    else:
        leaving["metadata"]["name"] += f"-{NODE_NAME}"
        leaving["spec"]["nodeName"] = NODE_NAME
        jail.cluster.apply(leaving)
    jail.wait_running("leaving")
    pid = jail.container_pid("leaving")
    if kind == "static":
        jail.sh(f"rm {jail.manifests}/leaving.json")
    else:
        jail.cluster.kubectl("delete", "pod", "--wait=false", f"leaving-{NODE_NAME}")
    jail.wait_for(lambda: "with timeout 3000" in jail.containerd.log, "the grace period to begin")

    node.write_pools(default="0")
    node.wait_cpus("witness", "0")
    node.run("during-edit")
    assert jail.first_cpus("during-edit") == "0"

    node.daemon.stop()
    node.start()
    node.wait_note(f"default/leaving-{NODE_NAME}")
    node.run("after-restart")
    node.wait_cpus("after-restart", "0")
    assert jail.succeeds(f"kill -0 {pid}") and jail.containerd.log.count(REGISTERED) == 1

    jail.sh(f"mkdir -p /proc/{pid}/root/tmp; touch /proc/{pid}/root/tmp/go")
    node.wait_note("through NRI")
    node.run("last")
    assert jail.first_cpus("last") == "0"


def test_by_default_a_cdi_name_gives_a_pod_its_nodes_and_outlives_an_exclusion(nri_jail: Jail):
    jail, host = nri_jail, HostTree(nri_jail.dir / "host")
    host.add_hca("mlx5_0", "0000:3b:00.0")
    jail.lend_nodes(host.nodes)
    config = '[cdi]\ncri_socket = "unix:///run/containerd/containerd.sock"\n[[rdma]]\n'
    daemon = jail.devwarden(config, "--host-root", host.root)
    jail.wait_healthy(RDMA, ["mlx5_0"])
    jail.publish(pod("job", "ls /dev/infiniband; exec sleep 1d", {RDMA: 1}))
    jail.wait_for_log("job", "rdma_cm\nuverbs0\n")
    jail.wait_running("job")
    checkpoint = json.loads(jail.sh(f"cat /var/lib/kubelet/device-plugins/{CHECKPOINT}"))
    answer = base64.b64decode(checkpoint["Data"]["PodDeviceEntries"][0]["AllocResp"])
    assert b"devwarden.local/" in answer and b"/dev/infiniband" not in answer

    daemon.stop()
    jail.devwarden(f'{config}exclude.names = "mlx5_0"', "--host-root", host.root)
    jail.wait_healthy(RDMA, [])
    jail.sh(f"kill -9 {jail.container_pid('job')}")
    jail.wait_for_log("job", "rdma_cm\nuverbs0\n" * 2)
