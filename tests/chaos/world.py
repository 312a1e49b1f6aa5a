"""The node under chaos, and the truth about it."""

import math
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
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


class Journal(threading.Thread):
    """Copies the daemon's log from a pipe into its file, except while it is told to stall."""

    def __init__(self, path, file):
        super().__init__(daemon=True)
        os.mkfifo(path)
        self.path, self.flowing, self._file = path, threading.Event(), file
        self.flowing.set()
        self.start()

    def run(self):
        with open(self.path, "rb") as pipe, open(self._file, "ab", buffering=0) as file:
            for line in pipe:
                self.flowing.wait()
                if line != b"\n":
                    file.write(line)


class World:
    # The resources that two of the HCAs are in by turns.
    moves_between = MOVING

    def __init__(self, folder, sabotage="", more_hcas=0):
        """The further HCAs are in the steady resource, and no fault picks them."""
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
        # How many faults keep the daemon from running, and when the last one ended.
        self._held_up, self._let_go_at = 0, -math.inf
        self.service_paused = False
        self._more_hcas = [f"more_{n}" for n in range(more_hcas)]
        for n, name in enumerate(self._more_hcas):
            self.host.add_hca(name, f"0001:{n:02x}:00.0")
        self._more_tables = self.surround()
        self.host.add_cpus()
        self.reset()
        self.daemon.state_dir.mkdir()
        mount = f'mount -t tmpfs -o size=256k none {self.daemon.state_dir} && exec "$@"'
        prefix = [*_UNSHARE, "sh", "-c", mount, "-"] if self.isolated else []
        prefix += [sys.executable, Path(__file__).with_name("launcher.py")]
        env = {"CHAOS_CLOCK": str(folder / "clock"), "CHAOS_SABOTAGE": sabotage}
        self.kubelet.start()
        self.journal = Journal(folder / "journal", self.daemon.log_file)
        with open(self.journal.path, "wb") as pipe:
            self.daemon.start(env=env | {"GRPC_VERBOSITY": "NONE"}, prefix=prefix, stderr=pipe)

    def surround(self):
        """Start what the daemon talks to. Return the config's tables for that."""
        self.kubelet.serve_pod_resources()
        return f'[node]\nkubelet_root = "{self.kubelet.root}"\n'

    def close(self):
        self.daemon.close()
        self.kubelet.close()

    @contextmanager
    def holding_up(self):
        self._held_up += 1
        try:
            yield
        finally:
            self._let_go_at = time.monotonic()
            self._held_up -= 1

    def held_up_since(self, then):
        return self._held_up or self._let_go_at > then

    def state_files(self):
        """As the daemon sees them, which may be on a disk of its own."""
        names = "holds", "healthy", "memos", "config", "claims"
        folder = Path(f"/proc/{self.daemon.process.pid}/root{self.daemon.state_dir}")
        return [folder / f"{name}.json" for name in names]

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
        table = '[[rdma]]\nresource = "{}"\nselect.names = {}\nlink.flaps.action = "off"\n'
        cpu = f'[cpu]\npool_files = "{self.pool_file}"\nunits_per_cpu = {UNITS}\n'
        tables = table.format(STEADY, ["mlx5_[0-2]", "more_*"]) + table.format(
            moving, ["mlx5_[34]"]
        )
        self.daemon.configure(tables + cpu + self._more_tables, **HEALTH)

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

    def tally(self):
        return f"{self.pods_started} pods"

    def view(self):
        """What the kubelet sees."""
        live = ((name, self.kubelet.live(name)) for name in list(self.kubelet.plugins))
        return {name: plugin.health() for name, plugin in live if plugin}

    def truth(self):
        """What the kubelet should see, by resource and ID."""
        truth = {STEADY: dict.fromkeys(self._more_hcas, "Healthy"), self.moving: {}}
        for name, up in self.active.items():
            resource = STEADY if name in HCAS[:3] else self.moving
            truth[resource][name] = "Healthy" if up else "Unhealthy"
        for name, cpus in self.pools.items():
            ids = range(len(cpus) * UNITS) if name == "shared" else cpus
            truth[f"cmss.cn/{name}"] = dict.fromkeys(map(str, ids), "Healthy")
        return truth
