"""A jail that is set up as a standalone node, with four stand-in HCAs and simulated power cuts."""

import json
from itertools import count

from tests.kit.host import HostTree
from tests.rigs.jail import Jail
from tests.rigs.node import CTR
from tests.rigs.static_pods import EMPTY_DIRS, StaticPods

RDMA = "tencent.com/rdma"
SLEEP = "exec sleep 1d"
COUNT_STARTS = f"echo start >>/data/starts; {SLEEP}"
SHOW_POD_RESOURCES = "ln -s /var/lib/kubelet /run/kubelet"
EVENTS = "/run/events"
CONFIG = """
[health]
recover_after = 0
boot_hold = {boot_hold}
[[rdma]]
link.flaps.action = "off"
[node]
kubelet_root = "/run/kubelet"
[[hooks]]
command = ["/usr/bin/tee", "-a", "/run/events"]
events = ["pod_rejected", "pod_crashing", "pod_rolled_back", "pod_moved"]
[static_pods]
min_uptime = {min_uptime}
{more}
"""


class Standalone(StaticPods):
    def __init__(self, jail: Jail) -> None:
        self.jail, self.host, self._boots = jail, HostTree(jail.dir / "host"), count()
        super().__init__(jail, self.host.root)
        for number in range(4):
            self.host.add_hca(f"mlx5_{number}", f"0000:1{number}:00.0")
        for folder in ("etc", "run", "var"):
            (self.host.root / folder).mkdir()
            (self.host.root / folder).chmod(0o777)
        jail.lend_nodes(self.host.nodes)
        jail.sh(f"mkdir -p {self.source} {self.published}; {SHOW_POD_RESOURCES}")
        jail.sh(f"chmod 700 {self.source}; ln -s /var/log {self.host.root}/var")
        jail.stop_kubelet()

    def start_daemon(
        self, boot_hold: int = 1, address: str | None = None, more: str = "", min_uptime: int = 3
    ) -> None:
        more += "" if address is None else f'kubelet_address = "{address}"'
        config = CONFIG.format(boot_hold=boot_hold, more=more, min_uptime=min_uptime)
        self.daemon = self.jail.devwarden(config, "--host-root", self.host.root)
        self.jail.wait_for(lambda: self.status().get("workers"), "the daemon")

    def start_kubelet(self, **settings) -> None:
        self.jail.start_kubelet(staticPodPath=self.published, **settings)

    def start(self) -> None:
        self.start_daemon()
        self.start_kubelet()

    def cut_power(self) -> None:
        self.jail.kubelet.stop("KILL")
        self.daemon.stop("KILL")
        kill = f"{CTR} tasks kill -s KILL $task || true"
        self.jail.sh(
            f"for task in $({CTR} tasks list -q); do {kill}; done; rm -f {self.published}/*"
        )
        self.host.reboot(f"boot-{next(self._boots)}")

    def set_links(self, state: str, *numbers: int) -> None:
        for number in numbers:
            self.host.set_state(f"mlx5_{number}", state)

    def starts(self, name: str, edit: str = "") -> int:
        """How many starts a pod that runs COUNT_STARTS finds in its emptyDir."""

        def counted() -> list[str]:
            self.wait(name, "running", edit=edit)
            self.jail.wait_running(name)  # The daemon's word can be of the pod before.
            script = "grep -q sleep /proc/1/comm && cat /data/starts"
            return self.jail.in_pod(name, script).stdout.split()

        return len(self.jail.wait_for(counted, f"{name} to count its start"))

    def wait_kept(self, count: int) -> None:
        """Wait until so many emptyDir volumes are out of the kubelet's reach."""
        find = f"find {EMPTY_DIRS} -mindepth 3 -maxdepth 3 -type d"
        self.jail.wait_for(lambda: len(self.jail.run(find).stdout.split()) == count, "the volumes")

    def events(self) -> list[dict]:
        """What the hook has been told, without repeats."""
        lines = self.jail.run(f"cat {EVENTS}").stdout.splitlines()
        return list({event["id"]: event for event in map(json.loads, lines)}.values())

    def wait_event(self, kind: str, name: str) -> dict:
        def find() -> list[dict]:
            own = (e for e in self.events() if e["pods"][0]["pod"].startswith(f"default/{name}-"))
            return [event for event in own if event["event"] == kind]

        return self.jail.wait_for(find, f"{kind} of {name}")[-1]

    def run_unit(self) -> None:
        self.jail.run(f"python3 -m devwarden.workers.static_pods {self.host.root}")

    def deploy(self, name: str):
        """Wait as a deploy script would."""
        return self.jail.run(f"devwarden wait --timeout 80 {name}")
