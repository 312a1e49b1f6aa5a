"""The node under chaos, and the truth about it."""

import subprocess
import sys
from pathlib import Path

from tests.kit.daemon import Daemon
from tests.kit.host import HostTree, put
from tests.kit.kubelet import Kubelet

HEALTH = {"interval": 0.2, "deadline": 2, "recover_after": 0.5, "forget_after": 1}
STEADY, SHARED = "a.io/steady", "cmss.cn/shared"
MOVING = ("a.io/left", "a.io/right")
POOLS = ("exclusive_a", "exclusive_b")
HCAS = [f"mlx5_{n}" for n in range(5)]
UNITS = 10_000
_UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]


def address(name):
    return f"0000:1{name[-1]}:00.0"


class World:
    def __init__(self, folder, sabotage=""):
        self.folder = folder
        self.host = HostTree(folder / "host")
        self.kubelet = Kubelet(folder / "kubelet")
        self.daemon = Daemon(folder, self.host.root, self.kubelet.folder)
        self.pool_file = folder / "pools/node.yaml"
        # Where users may have namespaces, the daemon gets a disk and an inotify limit of its own.
        self.isolated = not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
        self.active = {}
        # The CPUs or the HCA that each running pod has to itself, by pod.
        self.has, self.pods_started = {}, 0
        self.kubelet.serve_pod_resources()
        self.host.add_cpus()
        self.reset()
        self.daemon.state_dir.mkdir()
        mount = f'mount -t tmpfs -o size=256k none {self.daemon.state_dir} && exec "$@"'
        prefix = [*_UNSHARE, "sh", "-c", mount, "-"] if self.isolated else []
        prefix += [sys.executable, Path(__file__).with_name("launcher.py")]
        env = {"CHAOS_CLOCK": str(folder / "clock"), "CHAOS_SABOTAGE": sabotage}
        self.kubelet.start()
        self.daemon.start(env=env | {"GRPC_VERBOSITY": "NONE"}, prefix=prefix)

    def close(self):
        self.daemon.close()
        self.kubelet.close()

    def reset(self):
        for name in HCAS:
            self.plug(name)
            self.set_port(name, True)
        self.write_pools({"exclusive_a": [2, 3], "exclusive_b": [4, 5], "shared": [6, 7]})
        self.write_config(MOVING[0])

    def plug(self, name):
        if name not in self.active:
            self.host.add_hca(name, address(name))
            self.active[name] = True

    def unplug(self, name):
        self.host.remove_hca(name)
        del self.active[name]

    def set_port(self, name, up):
        self.active[name] = up
        self.host.set_state(name, "ACTIVE" if up else "DOWN")

    def write_pools(self, pools):
        self.pools = {name: cpus for name, cpus in pools.items() if cpus}
        lines = (f"  {name}: {{cpus: {cpus}}}\n" for name, cpus in self.pools.items())
        put(self.pool_file, "pools:\n" + "".join(lines))

    def write_config(self, moving):
        self.moving = moving
        table = '[[rdma]]\nresource = "{}"\nselect.names = "{}"\nlink.flaps.action = "off"\n'
        cpu = f'[cpu]\npool_files = "{self.pool_file}"\nunits_per_cpu = {UNITS}\n'
        node = f'[node]\nkubelet_root = "{self.kubelet.root}"\n'
        tables = table.format(STEADY, "mlx5_[0-2]") + table.format(moving, "mlx5_[34]")
        self.daemon.configure(tables + cpu + node, **HEALTH)

    def end_pods(self, pods):
        for pod in list(pods):
            self.kubelet.end(pod)
            del self.has[pod]

    def inside(self, script):
        enter = [
            "nsenter",
            "-t",
            str(self.daemon.process.pid),
            "-U",
            "-m",
            "--preserve-credentials",
        ]
        subprocess.run([*enter, "sh", "-c", script], capture_output=True, check=True)

    def truth(self):
        """What the kubelet should see, by resource and ID."""
        truth = {STEADY: {}, self.moving: {}}
        for name, up in self.active.items():
            resource = STEADY if name in HCAS[:3] else self.moving
            truth[resource][name] = "Healthy" if up else "Unhealthy"
        for name, cpus in self.pools.items():
            ids = range(len(cpus) * UNITS) if name == "shared" else cpus
            truth[f"cmss.cn/{name}"] = dict.fromkeys(map(str, ids), "Healthy")
        return truth
