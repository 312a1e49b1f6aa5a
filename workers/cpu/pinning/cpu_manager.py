"""The kubelet's own CPU manager, which under any policy but "none" rewrites every cpuset."""

import json
import os


def policy(kubelet_root: str) -> str:
    """Return the policy that the kubelet last started with, or "" if that is not known."""
    if not kubelet_root:
        return ""
    try:
        with open(os.path.join(kubelet_root, "cpu_manager_state"), "rb") as file:
            return str(json.load(file)["policyName"])
    except (OSError, ValueError, TypeError, KeyError):
        return ""


def conflict(name: str) -> str:
    if name in ("", "none"):
        return ""
    return f"the kubelet's CPU manager policy is {name}, and it would undo every pin"


def remedy(kubelet_root: str) -> str:
    return (
        f"set cpuManagerPolicy: none, delete {kubelet_root}/cpu_manager_state and restart the "
        'kubelet, or set [cpu] pinning = "off"'
    )
