"""What `kubectl` shows of a device plugin's faults, on the kubelet's own credentials."""

import re

from tests.kit.host import HostTree
from tests.rigs.jail import KUBELET_VERSION, Jail
from tests.rigs.node import NODE_NAME, pod

RDMA = "tencent.com/rdma"


def test_events_the_condition_and_labels_come_and_go(cluster_jail: Jail):
    jail, cluster = cluster_jail, cluster_jail.cluster

    def wait_described(kind, name, pattern, shown=True):
        def seen():
            described = jail.run(f"kubectl describe {kind} {name}").stdout
            return "Name:" in described and bool(re.search(pattern, described)) == shown

        jail.wait_for(seen, f"{pattern!r} to be {'shown' if shown else 'gone'} in {kind} {name}")

    host = HostTree(jail.dir / "host")
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")
    jail.lend_nodes(host.nodes)
    node = f"""
        [node]
        kubelet_root = "/var/lib/kubelet"
        kubeconfig = "{cluster.kubelet_kubeconfig}"
        [health]
        interval = 0.2
    """
    tables = '[[rdma]]\nselect.names = "mlx5_0"\n[[rdma]]\nresource = "a.io/claimed"\n'
    dra = '[dra]\nresources = "a.io/claimed"\ncri_socket = "/run/containerd/containerd.sock"\n'
    dra *= KUBELET_VERSION >= "1.34"
    daemon = jail.devwarden(f"{node}{tables}{dra}[cluster]", "--host-root", host.root)
    jail.wait_healthy(RDMA, ["mlx5_0"])
    wait_described("node", NODE_NAME, "devwarden.local/rdma.rate=400")
    jail.publish(pod("job", limits={RDMA: 1}))
    jail.wait_for(lambda: jail.device("mlx5_0")["pods"], "the holder's name")
    host.set_state("mlx5_0", "DOWN")
    for kind, name in ("node", NODE_NAME), ("pod", f"job-{NODE_NAME}"):
        wait_described(kind, name, "Warning +DeviceFailed .* devwarden.* mlx5_0: port 1 DOWN")
    wait_described("node", NODE_NAME, "DeviceFailure +True")

    # Debian's containerd is 1.6, or 1.7 with CDI off.
    if dra:
        jail.wait_for(lambda: "nothing is offered through DRA: containerd" in daemon.log, "a word")
        assert cluster.kubectl("get", "resourceslices") == ""

    jail.write(f"{jail.dir}/etc/devwarden.toml", node + tables)
    jail.sh("devwarden reload")
    wait_described("node", NODE_NAME, "DeviceFailure|devwarden.local/", shown=False)
    wait_described("node", NODE_NAME, "MemoryPressure")
