"""A real kubelet and containerd in namespaces where root has no power over the host."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT
from subprocess import PIPE, CompletedProcess
from typing import Any, Self

from tests.rigs import pod_image
from tests.rigs.cache import CHECKOUT
from tests.rigs.control_plane import ControlPlane
from tests.rigs.node import CTR, KUBELET_CONFIG, NODE_IP, NODE_NAME, Node
from tests.rigs.programs import KUBELETS, containerd_2, kubernetes, require
from tests.rigs.programs import kubelet as kubelet_program

ROOT_OUTSIDE = 200000
KUBELET_VERSION = os.environ.get("KUBELET") or KUBELETS[0]

# The second unshare runs once the first one's IDs are mapped. `cat` holds it all open, so the
# jail ends with the test process however that ends; the shell above it reaps orphans.
HOLDER = """echo; read _; exec unshare --setuid 0 --setgid 0 --mount --net --pid --ipc --uts \
--cgroup --fork --kill-child --mount-proc sh -c 'echo; cat; exit'"""

SET_UP = f"""
for folder in /run /var/lib /var/log; do mount -n -t tmpfs -o mode=755 jail $folder; done
hostname {NODE_NAME}
busybox ip link set lo up
busybox ip address add {NODE_IP}/32 dev lo
"""

CONTAINERD_CONFIG = f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pod_image.IMAGE}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
disable_hugetlb_controller = true
containerd = {{ snapshotter = "native" }}
cni = {{ conf_dir = "/run/cni" }}
"""

# The jail has no cgroups, and this makes runc behave as if it had.
# - containerd 2 cannot be told to do without them, so runc is spared the sight of them. The
#   container's spec in containerd's own store keeps them, and shows what was asked for.
# - `kill --all` finds its processes by their cgroup. Without the flag it kills the first process,
#   and the container's PID namespace takes the others with it.
RUNC_WITHOUT_CGROUPS = """\
#!/usr/bin/python3 -IS
import json, os, sys

if "update" in sys.argv:
    sys.stdin.read()
    sys.exit()
if "--bundle" in sys.argv:
    path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
    spec = json.load(open(path))
    json.dump(spec, open(path + ".at-start", "w"))
    spec["linux"].pop("cgroupsPath", None)
    spec["linux"].pop("resources", None)
    json.dump(spec, open(path, "w"))
if "kill" in sys.argv and "--all" in sys.argv:
    sys.argv.remove("--all")
os.execv("/usr/sbin/runc", sys.argv)
"""

LAUNCHER = """\
#!/usr/bin/python3
from devwarden.supervisor.main import main

main()
"""


@dataclass(frozen=True)
class Process:
    """A program that runs in the jail. `pid` is its number there."""

    jail: "Jail"
    pid: int
    log_file: Path
    outside: subprocess.Popen

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def signal(self, name: str) -> None:
        self.jail.sh(f"kill -s {name} {self.pid}")
        if name == "CONT":
            self.outside.send_signal(SIGCONT)  # nsenter stops itself when its child is stopped.

    def stop(self, signal: str = "TERM") -> int:
        if self.outside.poll() is None:
            self.jail.run(f"kill -s {signal} {self.pid}")
        return self.outside.wait(self.jail.patience)


class Jail(Node):
    """`with Jail() as jail:` gives a standalone kubelet; `Jail(api_server=True)`, a cluster."""

    patience = 90
    poll_every = 0.1
    manifests = "/run/manifests"

    def __init__(
        self,
        api_server: bool = False,
        kubelet: bool = True,
        nri: bool = False,
        gates: tuple[str, ...] = (),
    ) -> None:
        """With `nri` the runtime is containerd 2, which has NRI and CDI, and not the machine's.

        `gates` are the feature gates to turn on, in all of Kubernetes' programs.
        """
        self._gates = gates
        self._containerd_2 = nri
        # Not pytest's tmp_path, which only its owner may enter. It has the same path inside.
        self.dir = Path(tempfile.mkdtemp(prefix="devwarden-jail-", dir="/tmp"))
        self.processes: list[Process] = []
        self.cluster = ControlPlane(self, gates) if api_server else None
        self._with_kubelet = kubelet
        self._serial = itertools.count()
        self._env = {
            "PATH": f"{self.dir}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": f"{self.dir}/python",
            "HOME": str(self.dir),
            "LANG": "C.UTF-8",
        }
        self._holder: subprocess.Popen | None = None

    def __enter__(self) -> Self:
        try:
            require("containerd", "runc", "busybox-static", "openssl")
            self._furnish()
            self._isolate()
            self._start_containerd()
            if self.cluster:
                self.cluster.start()
            if self._with_kubelet:
                self.start_kubelet()
        except BaseException as error:
            error.add_note(self.report())
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._holder:
            self._holder.communicate()
        for process in self.processes:
            process.outside.wait()
        shutil.rmtree(self.dir)

    def spawn(self, *command: object, env: Mapping[str, str] | None = None) -> Process:
        log_file = self.dir / f"{next(self._serial)}-{Path(str(command[0])).name}.log"
        script = f"echo $$; exec {shlex.join(map(str, command))} >&2"
        with open(log_file, "w") as log:
            outside = subprocess.Popen(
                self._entering(script),
                env={**self._env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=PIPE,
                stderr=log,
            )
        with outside.stdout as stdout:
            self.processes.append(Process(self, int(stdout.readline()), log_file, outside))
        return self.processes[-1]

    def devwarden(
        self, config: str, *arguments: object, env: Mapping[str, str] | None = None
    ) -> Process:
        """Start the checkout's `devwarden run`. Client commands need no flags to reach it."""
        file = self.dir / "etc/devwarden.toml"
        self.write(str(file), config)
        return self.spawn("devwarden", "run", "--config", file, *arguments, env=env)

    def start_kubelet(self, wait_for_node: bool = True, **settings: Any) -> None:
        """Keywords override the KubeletConfiguration's."""
        config = {
            **KUBELET_CONFIG,
            "staticPodPath": self.manifests,
            "featureGates": dict.fromkeys(("KubeletInUserNamespace", *self._gates), True),
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "nodeStatusUpdateFrequency": "1s",
            **settings,
        }
        self.write("/var/lib/kubelet/config.yaml", json.dumps(config))
        flags = ["--config", "/var/lib/kubelet/config.yaml", "--node-ip", NODE_IP]
        flags += ["--volume-plugin-dir", "/run/volume-plugins"]
        if self.cluster:
            flags += ["--kubeconfig", self.cluster.kubelet_kubeconfig]
        self.kubelet = self.spawn("kubelet", *flags)
        listening = "grep -q 'device-plugins/kubelet.sock$' /proc/net/unix"
        self.wait_for(lambda: self.succeeds(listening), "the kubelet to listen")
        if self.cluster and wait_for_node:
            self.wait_for(lambda: self.succeeds(f"kubectl get node {NODE_NAME}"), "the Node")

    def stop_kubelet(self) -> None:
        self.kubelet.stop()

    def restart_kubelet(self, **settings: Any) -> None:
        self.stop_kubelet()
        self.start_kubelet(**settings)

    def lend_nodes(self, folder: Path) -> None:
        """Make a host tree's RDMA and NVIDIA nodes real in here, for the runtime to pass on."""
        nodes = (*folder.iterdir(), *folder.parent.glob("nvidia*"))
        names = " ".join(str(node.relative_to(folder.parent)) for node in nodes)
        self.sh(f"""
            mkdir /run/dev; mount -n --rbind /dev /run/dev; mount -n -t tmpfs -o mode=755 jail /dev
            cd /dev; for node in $(ls /run/dev); do ln -s /run/dev/$node .; done
            for node in null zero full random urandom tty; do
                rm $node; touch $node; mount -n --bind /run/dev/$node $node
            done
            mkdir infiniband
            for node in {names}; do touch $node; mount -n --bind /dev/null $node; done
        """)

    def show_two_numa_nodes(self) -> None:
        """To a kubelet that starts from now on. Its Topology Manager knows no other nodes."""
        self.sh("""
            mount -n -t tmpfs -o mode=755 jail /sys/devices/system/node
            cd /sys/devices/system/node; mkdir node0 node1; ln -s ../../cpu/cpu0 node0
            for cpu in $(cd ../cpu; echo cpu[1-9]*); do ln -s ../../cpu/$cpu node1; done
            echo 10 20 >node0/distance; echo 20 10 >node1/distance
            for n in 0 1; do echo "Node $n MemTotal: 1048576 kB" >node$n/meminfo; done
        """)

    def cpu_limits(self, name: str, container: str = "main") -> dict[str, Any]:
        """Under containerd 2: what it has been told to give the container."""
        info = self.sh(f"{CTR} containers info --spec {self.container_id(name, container)}")
        return json.loads(info)["linux"]["resources"]["cpu"]

    def first_cpus(self, name: str, container: str = "main") -> str:
        """Under containerd 2: the cpuset that the container was started with."""
        bundle = f"io.containerd.runtime.v2.task/k8s.io/{self.container_id(name, container)}"
        spec = json.loads(self.sh(f"cat /run/containerd/{bundle}/config.json.at-start"))
        return spec["linux"]["resources"]["cpu"].get("cpus", "")

    def report(self) -> str:
        """The end of every program's log."""
        return "\n".join(
            "\n".join([f"--- {each.log_file.name}", *each.log.splitlines()[-25:]])
            for each in self.processes
        )

    def _execute(self, command: str, stdin: bytes, timeout: float) -> CompletedProcess[str]:
        done = subprocess.run(
            self._entering(command),
            env=self._env,
            input=stdin,
            capture_output=True,
            timeout=timeout,
        )
        return CompletedProcess(
            command, done.returncode, done.stdout.decode(), done.stderr.decode()
        )

    def _entering(self, script: str) -> list[str]:
        pid = self._holder.pid
        spaces = f"--user --mount --net --ipc --uts --cgroup --pid=/proc/{pid}/ns/pid_for_children"
        return ["nsenter", f"--target={pid}", *spaces.split(), "sh", "-c", script]

    def _furnish(self) -> None:
        """Copy in all that the jail runs: its user may not be able to read the originals."""
        python = self.dir / "python"
        # The jail's interpreter is the system's, so the tests' own must be the same version.
        unused = shutil.ignore_patterns("mypy*", "*__mypyc*", "grpc_tools", "pip", "__editable__*")
        shutil.copytree(sysconfig.get_path("platlib"), python, ignore=unused)
        for package in ("proto", "supervisor", "workers"):
            shutil.copytree(CHECKOUT / package, python / "devwarden" / package)
        shutil.copytree(kubernetes(), self.dir / "bin")
        shutil.copy(kubelet_program(KUBELET_VERSION), self.dir / "bin")
        if self._containerd_2:
            shutil.copytree(containerd_2(), self.dir / "bin", dirs_exist_ok=True)
        for name, script in ("devwarden", LAUNCHER), ("runc", RUNC_WITHOUT_CGROUPS):
            (self.dir / "bin" / name).write_text(script)
            (self.dir / "bin" / name).chmod(0o755)
        pod_image.build(self.dir / "image.tar")
        subprocess.run(["chown", "-R", f"{ROOT_OUTSIDE}:{ROOT_OUTSIDE}", self.dir], check=True)

    def _isolate(self) -> None:
        self._holder = holder = subprocess.Popen(
            ["unshare", "--user", "--keep-caps", "sh", "-c", HOLDER],
            cwd="/",
            stdin=PIPE,
            stdout=PIPE,
            bufsize=0,
            extra_groups=[],
        )
        assert holder.stdout.readline(), "the kernel refused a user namespace"
        for table in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{table}").write_text(f"0 {ROOT_OUTSIDE} 65536")
        holder.stdin.write(b"\n")
        assert holder.stdout.readline(), "the kernel refused the jail's namespaces"
        self.sh(SET_UP)

        # A kubelet rewrites sysctls and cgroups and dials out, so prove that this one cannot.
        for space in ("user", "mnt", "net", "pid", "ipc", "uts", "cgroup"):
            link = f"/proc/self/ns/{space}"
            assert self.sh(f"readlink {link}") != os.readlink(link), f"shares the host's {space}"
        for path in ("/etc", "/proc/sys/vm/overcommit_memory", "/proc/sys/kernel/panic"):
            assert not self.succeeds(f"test -w {path}"), f"the jail can write {path}"
        assert self.sh("find /run /var/lib /var/log -mindepth 1; busybox ip route") == ""

    def _start_containerd(self) -> None:
        self.write("/run/containerd.toml", CONTAINERD_CONFIG)
        self.containerd = self.spawn("containerd", "--config", "/run/containerd.toml")
        self.wait_for(
            lambda: self.succeeds("test -S /run/containerd/containerd.sock"), "containerd"
        )
        local = "--local" if self._containerd_2 else ""
        self.sh(f"{CTR} images import {local} --snapshotter native {self.dir}/image.tar")
        self.sh(f"mkdir {self.manifests}")
