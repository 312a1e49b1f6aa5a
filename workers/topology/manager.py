"""What `devwarden check` says of the kubelet's Topology Manager, which narrows our choice."""

import os
from typing import Literal

from devwarden.proto import yamltree
from devwarden.proto.documents import BadFile, find_files, read_text
from devwarden.proto.facts import TOPOLOGY_MANAGER, Finding
from devwarden.workers.host import sysfs

_LEAVE_IT_TO_US = "set topologyManagerPolicy: none in the kubelet's config, and restart it"
_ADVICE: dict[str, tuple[Literal["ok", "warning"], str, str]] = {
    "none": ("ok", "leaves the choice of devices to devwarden", ""),
    "best-effort": (
        "ok",
        "picks the NUMA nodes, with no regard for PCIe switches, and devwarden chooses within them",
        f"for more aligned containers, {_LEAVE_IT_TO_US}",
    ),
    "restricted": (
        "warning",
        "rejects a pod unless all its resources need the same NUMA nodes",
        _LEAVE_IT_TO_US,
    ),
    "single-numa-node": (
        "warning",
        "rejects every pod that needs more than one NUMA node, such as a whole-node job",
        _LEAVE_IT_TO_US,
    ),
}


def _kubelet_flags(tree: sysfs.Tree) -> dict[str, str] | None:
    """Of the kubelet that is running, if any is."""
    for pid in filter(str.isdigit, sysfs.names(tree.path("/proc"))):
        command, *words = sysfs.read(tree.path(f"/proc/{pid}/cmdline")).split("\0")
        if os.path.basename(command) == "kubelet":
            pairs = zip(words, [*words[1:], ""], strict=False)
            split = ((word.partition("="), following) for word, following in pairs)
            return {name: value if equals else rest for (name, equals, value), rest in split}
    return None


def _policy(tree: sysfs.Tree, kubelet_root: str) -> str:
    """Empty where it is not known. A flag beats the drop-ins, which beat the config file."""
    flags = _kubelet_flags(tree)
    policy, files = "", [os.path.join(kubelet_root, "config.yaml")] if kubelet_root else []
    if flags is not None:
        if "--topology-manager-policy" in flags:
            return flags["--topology-manager-policy"]
        policy, files = "none", [tree.path(flags["--config"])] if "--config" in flags else []
    try:
        if flags and "--config-dir" in flags:
            files += find_files(tree.path(f"{flags['--config-dir']}/*.conf"))
        for path in files:
            document = yamltree.parse(path, read_text(path))
            policy = document.get("topologyManagerPolicy").text() or policy or "none"
    except BadFile:
        return ""
    return policy


def finding(tree: sysfs.Tree, kubelet_root: str) -> Finding:
    if (policy := _policy(tree, kubelet_root)) not in _ADVICE:
        return Finding("ok", TOPOLOGY_MANAGER, "its policy is unknown; none aligns the most pods")
    level, effect, fix = _ADVICE[policy]
    return Finding(level, TOPOLOGY_MANAGER, f"its policy {policy} {effect}", fix)
