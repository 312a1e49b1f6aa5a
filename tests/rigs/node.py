"""What a test can do on either rig: run commands, and start and look into static pods."""

import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from subprocess import CompletedProcess
from typing import Any, TypeVar

from tests.rigs.pod_image import IMAGE
from tests.rigs.waiting import wait_for

T = TypeVar("T")
NODE_NAME = "node1"
NODE_IP = "192.0.2.1"
MANIFESTS = "/etc/kubernetes/manifests"
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
CTR = "ctr --namespace k8s.io"

KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "address": "127.0.0.1",
    "readOnlyPort": 10255,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Mi"},
    # The pod image cannot be pulled again.
    "imageGCHighThresholdPercent": 100,
    "resolvConf": "",
}


def container(name: str, script: str, limits: Mapping[str, int] | None = None) -> dict[str, Any]:
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/bin/sh", "-c", script],
        "resources": {"limits": dict(limits or {})},
    }


def pod(
    name: str, script: str = "env; exec sleep 1d", limits: Mapping[str, int] | None = None, **spec
) -> dict[str, Any]:
    """A manifest with one container, "main". Keywords are added to the spec, or replace in it."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "hostNetwork": True,
            "terminationGracePeriodSeconds": 1,
            "containers": [container("main", script, limits)],
            **spec,
        },
    }


class Node(ABC):
    """A machine with a real kubelet. Pods go by the name in their manifest."""

    patience: float
    poll_every: float
    manifests = MANIFESTS

    @abstractmethod
    def _execute(self, command: str, stdin: bytes, timeout: float) -> CompletedProcess[str]: ...

    def run(
        self, command: str, stdin: str | bytes = b"", timeout: float | None = None
    ) -> CompletedProcess[str]:
        """Run a shell command as root, whatever its exit status."""
        data = stdin.encode() if isinstance(stdin, str) else stdin
        return self._execute(command, data, timeout or self.patience)

    def sh(self, command: str, stdin: str | bytes = b"", timeout: float | None = None) -> str:
        """The output of a script whose every command must succeed."""
        result = self.run(f"set -e\n{command}", stdin, timeout)
        assert result.returncode == 0, (
            f"{command!r} exited {result.returncode}\n{result.stdout}{result.stderr}"
        )
        return result.stdout.strip()

    def succeeds(self, command: str) -> bool:
        return self.run(command).returncode == 0

    def write(self, path: str, content: str | bytes) -> None:
        """Write a file atomically, through a name that the kubelet and devwarden both skip."""
        folder, name = map(shlex.quote, path.rsplit("/", 1))
        self.sh(f"mkdir -p {folder}; cd {folder}; cat >.{name}~; mv .{name}~ {name}", content)

    def wait_for(self, probe: Callable[[], T], what: str, timeout: float | None = None) -> T:
        return wait_for(probe, what, timeout or self.patience, self.poll_every, 8 * self.poll_every)

    def healthy(self, resource: str) -> list[str]:
        """The IDs that the kubelet itself last recorded as Healthy."""
        text = self.run(f"cat {CHECKPOINT}").stdout
        registered = json.loads(text)["Data"]["RegisteredDevices"] if text else {}
        return sorted((registered or {}).get(resource) or [])

    def wait_healthy(self, resource: str, ids: list[str], timeout: float | None = None) -> None:
        what = f"the kubelet to hold {ids} as the Healthy devices of {resource}"
        self.wait_for(lambda: self.healthy(resource) == sorted(ids), what, timeout)

    def wait_registered(self, *resources: str) -> None:
        """The checkpoint outlives a daemon, so it cannot tell that a new one has registered."""
        self.sh(f"devwarden wait --timeout {self.patience - 10} {' '.join(resources)}")

    def device(self, name: str) -> dict[str, Any]:
        """What `devwarden status` says of a device."""
        result = self.run(f"devwarden status --json {name}")
        assert result.stdout, result.stderr
        return json.loads(result.stdout)["devices"][0]

    def publish(self, manifest: Mapping[str, Any]) -> None:
        self.write(f"{self.manifests}/{manifest['metadata']['name']}.json", json.dumps(manifest))

    def withdraw(self, *names: str) -> None:
        """Remove these static pods, or all of them, and wait until their devices are free."""
        files = [f"{self.manifests}/{name}.json" for name in names] or [f"{self.manifests}/*"]
        self.sh(f"rm -f {' '.join(files)}")
        # The kubelet keeps a pod's folder until its containers have ended and it has let go of it.
        hosts = " ".join(f"/var/log/pods/*_{name}-{NODE_NAME}_*" for name in names)
        uids = f"for log in {hosts or f'/var/log/pods/*-{NODE_NAME}_*'}; do"
        gone = f'{uids} [ ! -e "/var/lib/kubelet/pods/${{log##*_}}" ] || exit 1; done'
        self.wait_for(lambda: self.succeeds(gone), f"the end of {names or 'every static pod'}")
        self.sh(f'{uids} rm -rf "$log"; done')

    def pod_status(self, name: str) -> dict[str, Any]:
        """A pod's status as the kubelet has it; empty when it knows no such pod."""
        text = self.run("busybox wget -qO- http://127.0.0.1:10255/pods").stdout
        for item in (json.loads(text)["items"] or []) if text else []:
            if item["metadata"]["name"] == f"{name}-{NODE_NAME}":
                return item["status"]
        return {}

    def wait_running(self, name: str) -> dict[str, Any]:
        def running() -> dict[str, Any]:
            status = self.pod_status(name)
            assert status.get("phase") != "Failed", f"pod {name} failed: {status}"
            states = [each["state"] for each in status.get("containerStatuses", [])]
            return status if states and all("running" in state for state in states) else {}

        return self.wait_for(running, f"pod {name} to run")

    def container_id(self, name: str, container: str = "main") -> str:
        status = self.pod_status(name)
        statuses = status["containerStatuses"] + status.get("initContainerStatuses", [])
        (found,) = (each for each in statuses if each["name"] == container)
        return found["containerID"].removeprefix("containerd://")

    def container_pid(self, name: str, container: str = "main") -> int:
        bundle = f"io.containerd.runtime.v2.task/k8s.io/{self.container_id(name, container)}"
        return int(self.sh(f"cat /run/containerd/{bundle}/init.pid"))

    def in_pod(self, name: str, script: str, container: str = "main") -> CompletedProcess[str]:
        """Run a script in a container, with its env, mounts and device rules."""
        runc = "runc --root /run/containerd/runc/k8s.io exec"
        return self.run(f"{runc} {self.container_id(name, container)} sh -c {shlex.quote(script)}")

    def logs(self, name: str, container: str = "main") -> str:
        """What a container has printed, over all its restarts."""
        folders = f"/var/log/pods/*_{name}_* /var/log/pods/*_{name}-{NODE_NAME}_*"
        lines = self.run(f"for pod in {folders}; do cat $pod/{container}/*.log; done").stdout
        # Each line starts with a time, a stream and a flag.
        return "".join(line.split(" ", 3)[3] for line in lines.splitlines(keepends=True))

    def wait_for_log(self, name: str, text: str, container: str = "main") -> str:
        """A container's whole log, once `text` is in it."""
        try:
            self.wait_for(lambda: text in self.logs(name, container), f"{text!r} from pod {name}")
        except TimeoutError as error:
            error.add_note(f"log: {self.logs(name, container)!r}\nstatus: {self.pod_status(name)}")
            raise
        return self.logs(name, container)
