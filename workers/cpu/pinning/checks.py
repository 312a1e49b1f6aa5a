"""What `devwarden check` says about pinning. It registers nothing and changes nothing."""

from devwarden.proto.facts import Finding
from devwarden.proto.kinds import CpuSpec
from devwarden.workers.cpu.pinning import cpu_manager
from devwarden.workers.cpu.pinning.endpoints import (
    ENABLE_NRI,
    Endpoints,
    endpoints,
    first_listening,
)

_SUBJECT = "CPU pinning"


def findings(config: CpuSpec, real_root: bool) -> list[Finding]:
    allowed = endpoints(config.table, real_root)
    if not (allowed.nri or allowed.cri):
        why = "off" if config.table.pinning == "off" else "no socket is set for this host root"
        return [Finding("ok", _SUBJECT, f"{why}, so the pools are only advice to containers")]
    return [_method(allowed), *_policy(config.node.kubelet_root)]


def _method(allowed: Endpoints) -> Finding:
    if allowed.nri and first_listening((allowed.nri,)):
        return Finding("ok", _SUBJECT, f"through NRI at {allowed.nri}, before containers start")
    why = "no container runtime answers"
    if path := first_listening(allowed.cri):
        from devwarden.workers.cpu.pinning.cri import Cri

        cri = Cri(path, reread_every=0)
        answers = cri.greet(seconds=3)
        cri.close()
        if answers:
            message = f"through {cri.describe()}, just after containers start"
            fix = f"to pin before they start, turn on NRI: {ENABLE_NRI}" if allowed.nri else ""
            return Finding("ok", _SUBJECT, message, fix)
        why = cri.trouble
    # Not an error: a node is often checked before its runtime has started.
    return Finding("warning", _SUBJECT, why, allowed.advice())


def _policy(kubelet_root: str) -> list[Finding]:
    name = cpu_manager.policy(kubelet_root)
    if conflict := cpu_manager.conflict(name):
        return [Finding("error", "CPU manager", conflict, cpu_manager.remedy(kubelet_root))]
    return [Finding("ok", "CPU manager", "the kubelet's policy is none")] if name else []
