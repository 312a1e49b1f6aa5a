"""What `devwarden check` says about pinning. It registers nothing and changes nothing."""

from collections.abc import Iterator
from contextlib import closing

from devwarden.proto.facts import Finding
from devwarden.proto.kinds.cpu import CpuSpec
from devwarden.workers.cpu.pinning import cpu_manager
from devwarden.workers.cpu.pinning.endpoints import ENABLE_NRI, Endpoints, endpoints
from devwarden.workers.cpu.pinning.nri import deadlock_risk
from devwarden.workers.cpu.pinning.stops import read_log
from devwarden.workers.host.sockets import first_listening

_SUBJECT = "CPU pinning"


def findings(config: CpuSpec, real_root: bool) -> list[Finding]:
    allowed = endpoints(config.table, real_root)
    if not (allowed.nri or allowed.cri):
        why = "off" if config.table.pinning == "off" else "no socket is set for this host root"
        return [Finding("ok", _SUBJECT, f"{why}, so the pools are only advice to containers")]
    found, root = list(_method(allowed, real_root)), config.node.kubelet_root
    if conflict := cpu_manager.conflict(policy := cpu_manager.policy(root)):
        found.append(Finding("error", "CPU manager", conflict, cpu_manager.remedy(root)))
    elif policy:
        found.append(Finding("ok", "CPU manager", "the kubelet's policy is none"))
    return found


def _method(allowed: Endpoints, real_root: bool) -> Iterator[Finding]:
    cri = None
    if path := first_listening(allowed.cri):
        from devwarden.workers.host.cri import Cri

        with closing(Cri(path)) as cri:
            cri.fetch_version(seconds=3)
    version = cri.version if cri else ""
    nri = bool(allowed.nri and first_listening((allowed.nri,)))
    risk = deadlock_risk(version)
    if nri and (allowed.nri_only or not risk):
        yield Finding("ok", _SUBJECT, f"through NRI at {allowed.nri}, before containers start")
        yield from _risks_of_nri(allowed, version, real_root)
    elif cri and version and not allowed.nri_only:
        message = f"through {cri.describe()}, just after containers start"
        how = f"upgrade the runtime: {risk}" if nri else f"turn on NRI: {ENABLE_NRI}"
        yield Finding("ok", _SUBJECT, message, allowed.nri and f"to pin before they start, {how}")
    else:
        # This is no error, since a node is often checked before its runtime has started.
        why = (cri and cri.trouble) or ("no NRI answers" if cri else "no container runtime answers")
        yield Finding("warning", _SUBJECT, why, allowed.advice())


def _risks_of_nri(allowed: Endpoints, version: str, real_root: bool) -> Iterator[Finding]:
    holds_up = "which can hold up every container start while a pod terminates"
    if not version:
        wrong = f"no CRI answers, so each move of a container registers with NRI again, {holds_up}"
        yield Finding("warning", _SUBJECT, wrong, "set [cpu] cri_socket")
    elif risk := deadlock_risk(version):
        yield Finding("warning", _SUBJECT, f"{version}: {risk}", 'set [cpu] pinning = "auto"')
    elif version.startswith("containerd") and not any(
        "info" in line for line in read_log(allowed.log_file, real_root)
    ):
        wrong = f"containerd's log does not show when to put off registering with NRI, {holds_up}"
        fix = "have containerd log at level info; if it logs to a file, set [cpu] runtime_log"
        yield Finding("warning", _SUBJECT, wrong, fix)
