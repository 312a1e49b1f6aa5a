"""Running static pods go through random edits, renames, restarts and power cuts.

The pods themselves write down when they find their volume empty, or another copy of themselves.
`SEED=7 ROUNDS=30 make test-kubelet TESTS=tests/kubelet/test_static_pods_at_random.py` runs more.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import yaml

from tests.rigs.node import CTR, pod
from tests.rigs.standalone import RDMA, Standalone
from tests.rigs.static_pods import with_empty_dir

SEED, ROUNDS = int(os.environ.get("SEED", 1)), int(os.environ.get("ROUNDS", 8))
SERVE = """
nc 127.0.0.1 {port} </dev/null && echo {name} >>/node/twice
[ -e /data/index.html ] || echo {name} {version} >>/node/empty
echo {version} >/data/index.html
exec httpd -f -p {port} -h /data
"""
BAD_EDITS = {
    "refused": {"ports": [{"containerPort": 99999}]},
    "invalid": {"name": "Not_a_name"},
    "no image": {"image": "localhost/none:1"},
    "crashes": {"command": ["false"]},
    "too large": {"resources": {"limits": {"memory": "900Ti"}}},
}


def on_node(manifest: dict) -> str:
    manifest = with_empty_dir(manifest)
    manifest["spec"]["volumes"].append({"name": "node", "hostPath": {"path": "/run/seen"}})
    manifest["spec"]["containers"][0]["volumeMounts"].append({"name": "node", "mountPath": "/node"})
    return yaml.safe_dump(manifest)


@dataclass
class Service:
    name: str
    port: int
    limits: dict
    file: str
    # The versions that it may be running: the last that was seen, and the good edits since.
    versions: list[int] = field(default_factory=list)
    # What is wrong with its file.
    flaw: str = ""
    # Its container, for as long as nothing has happened that may replace that.
    container: str = ""

    def text(self, version: int, **changes) -> str:
        script = SERVE.format(port=self.port, name=self.name, version=version)
        manifest = pod(self.name, script, self.limits)
        manifest["spec"]["containers"][0] |= changes
        return on_node(manifest)


class Operator:
    def __init__(self, node: Standalone, dice: random.Random) -> None:
        self.node, self.jail, self.dice, self.serial = node, node.jail, dice, count(1)
        self.services = [
            Service("one", 8001, {RDMA: 1}, "one.yaml"),
            Service("two", 8002, {RDMA: 2}, "two.yaml"),
            Service("plain", 8003, {}, "plain.yaml"),
        ]

    def edit(self, service: Service) -> None:
        service.versions.append(next(self.serial))
        service.flaw = service.container = ""
        self.node.write_text(service.file, service.text(service.versions[-1]))

    def spoil(self, service: Service) -> None:
        service.flaw = self.dice.choice([*BAD_EDITS, "syntax"])
        text = service.text(next(self.serial), **BAD_EDITS.get(service.flaw, {}))
        self.node.write_text(service.file, text + "[" * (service.flaw == "syntax"))
        if service.flaw in ("crashes", "too large"):
            service.container = ""

    def rename(self, service: Service) -> None:
        old, service.file = service.file, f"{next(self.serial)}.yml"
        copy = f"cp {old} {service.file}; devwarden wait --timeout 1 {service.name} || true"
        script = self.dice.choice([f"mv {old} {service.file}", f"{copy}; rm {old}"])
        self.jail.sh(f"cd {self.node.source}; {script}")

    def restart_pod(self, service: Service) -> None:
        self.jail.run(f"devwarden restart {service.name}")
        service.container = ""

    def restart_daemon(self, _: Service) -> None:
        self.node.daemon.stop(self.dice.choice(["TERM", "KILL"]))
        self.node.run_unit()
        self.node.start_daemon()

    def restart_kubelet(self, _: Service) -> None:
        self.jail.kubelet.stop(self.dice.choice(["TERM", "KILL"]))
        self.node.start_kubelet()
        self.forget_containers()  # A kubelet that starts may reject a pod.

    def cut_power(self, _: Service) -> None:
        self.node.cut_power()
        self.node.run_unit()
        self.node.start()
        self.forget_containers()

    def forget_containers(self) -> None:
        for service in self.services:
            service.container = ""

    def upset(self) -> None:
        actions = [self.edit, self.spoil, self.spoil, self.rename, self.restart_pod]
        actions += [self.restart_daemon, self.restart_kubelet, self.cut_power]
        for _ in range(self.dice.randint(2, 4)):
            action, service = self.dice.choice(actions), self.dice.choice(self.services)
            action(service)
            print(action.__name__, service)
            # So the next one comes at any stage of what this one has set off.
            self.jail.run(f"devwarden wait --pods --timeout {self.dice.uniform(0, 5):.1f}")

    def settled_version(self, service: Service) -> int:
        """Return the version that the pod serves, once nothing more is going to change."""
        found = self.node.status()
        self.last = found["static_pods"], found["problems"]
        status = next((p for p in found["static_pods"] if p["file"] == service.file), None)
        if not status or status["state"] != "running":
            return 0
        is_held = any(service.file in problem for problem in found["problems"])
        is_held = is_held and "has yet to" not in status["edit"]
        is_held |= service.flaw == "refused" and "checks it" in status["edit"]
        if not (is_held if service.flaw else status["settled"]):
            return 0
        page = self.jail.run(f"timeout 5 busybox wget -qO- http://127.0.0.1:{service.port}").stdout
        return int(page) if page and (service.flaw or int(page) == service.versions[-1]) else 0

    def check(self) -> None:
        for service in self.services:
            try:
                version = self.jail.wait_for(
                    lambda s=service: self.settled_version(s), f"{service}"
                )
            except TimeoutError as error:
                tasks = self.jail.run(f"{CTR} tasks list; cat /run/seen/twice").stdout
                error.add_note(f"{self.last}\n{self.jail.logs(service.name)}{tasks}")
                raise
            assert version in service.versions, service
            # A good edit that had passed its trial may still come into force.
            service.versions = [each for each in service.versions if each >= version]
            self.jail.wait_running(service.name)
            container = self.jail.container_id(service.name)
            assert service.container in ("", container), f"{service} was replaced for nothing"
            service.container = container if len(service.versions) == 1 else ""
        empty = Counter(self.jail.sh("cat /run/seen/empty").splitlines())
        kept = [f"{each.name} {each.versions[0]}" for each in self.services]
        assert [each for each in kept if empty[each] != 1] == [], "a pod has lost its data"
        assert self.jail.run("cat /run/seen/twice").stdout == ""
        assert self.jail.sh("cat /run/seen/job") == "ran"


def test_no_pod_is_lost_run_twice_or_robbed_of_its_data(node: Standalone):
    operator = Operator(node, random.Random(SEED))
    node.jail.sh("mkdir /run/seen")
    job = pod("job", "echo ran >>/node/job", {RDMA: 1}, restartPolicy="Never")
    node.write_text("job.yaml", on_node(job))
    for service in operator.services:
        operator.edit(service)
    node.start()
    assert node.deploy("--pods").returncode == 0
    devices = [node.devices(name) for name in ("one", "two")]
    for _ in range(ROUNDS):
        operator.upset()
        operator.check()
    for service in operator.services:
        operator.edit(service)
    assert node.deploy("--pods").returncode == 0
    operator.check()
    assert [node.devices(name) for name in ("one", "two")] == devices
    assert "pod_moved" not in [event["event"] for event in node.events()]
