"""The operator's folder of static pods, on either rig, and what `devwarden status` says of it."""

import json
import re
from typing import Any

import yaml

from tests.rigs.node import Node

SOURCE = "/etc/devwarden/static-pods"
PUBLISHED = "/run/devwarden-static-pods"
EMPTY_DIRS = "/var/lib/kubelet/devwarden-empty-dirs"


def with_empty_dir(manifest: dict[str, Any]) -> dict[str, Any]:
    """Give the pod's first container an emptyDir at /data."""
    manifest["spec"]["volumes"] = [{"name": "data", "emptyDir": {}}]
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    return manifest


class StaticPods:
    def __init__(self, node: Node, root: object = "") -> None:
        self.node, self.source, self.published = node, f"{root}{SOURCE}", f"{root}{PUBLISHED}"

    def write(self, manifest: dict[str, Any], suffix: str = "yaml") -> None:
        self.write_text(f"{manifest['metadata']['name']}.{suffix}", yaml.safe_dump(manifest))

    def write_text(self, file: str, text: str) -> None:
        self.node.write(f"{self.source}/{file}", text)

    def files(self) -> list[str]:
        return self.node.sh(f"ls {self.published}").split()

    def status(self) -> dict[str, Any]:
        result = self.node.run("devwarden status --json")
        status = json.loads(result.stdout or '{"static_pods": [], "problems": []}')
        return status | {"exit": result.returncode}

    def wait(self, name: str, state: str, reason: str = "", edit: str = "") -> dict[str, Any]:
        """The whole status, once the pod is in this state, with these words in its reasons."""
        last = {}

        def matches(pod: dict[str, str]) -> bool:
            words = reason in pod["reason"] and edit in pod["edit"] and (edit or not pod["edit"])
            return pod["name"] == f"default/{name}" and pod["state"] == state and bool(words)

        def reached() -> bool:
            last.update(self.status())
            return any(map(matches, last["static_pods"]))

        try:
            self.node.wait_for(reached, f"{name} to be {state} {reason} {edit}")
        except TimeoutError as error:
            error.add_note(f"{last['static_pods']}\n{last['problems']}")
            raise
        return last

    def wait_problem(self, pattern: str) -> None:
        def found() -> bool:
            return any(re.search(pattern, each) for each in self.status()["problems"])

        self.node.wait_for(found, f"a problem like {pattern!r}")

    def devices(self, name: str) -> dict[str, list[str]]:
        """By container: the keys of its hardware."""
        found: dict[str, list[str]] = {}
        for each in self.status()["allocations"]:
            if each["pod"].startswith(f"default/{name}-"):
                found[each["container"]] = sorted(
                    found.get(each["container"], []) + each["hardware"]
                )
        return found
