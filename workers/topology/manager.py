"""What `devwarden check` says of the kubelet's Topology Manager, which narrows our choice."""

from typing import Literal

from devwarden.proto.facts import TOPOLOGY_MANAGER, Finding
from devwarden.workers.host import kubelet, sysfs

_POLICY = "--topology-manager-policy", "topologyManagerPolicy", "none"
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


def finding(tree: sysfs.Tree, kubelet_root: str) -> Finding:
    if (policy := kubelet.setting(tree, kubelet_root, *_POLICY)) not in _ADVICE:
        return Finding("ok", TOPOLOGY_MANAGER, "its policy is unknown; none aligns the most pods")
    level, effect, fix = _ADVICE[policy]
    return Finding(level, TOPOLOGY_MANAGER, f"its policy {policy} {effect}", fix)
