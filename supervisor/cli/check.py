"""`devwarden check` checks the config, the pool files and the node, and names each fix."""

import os
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

from devwarden.proto.claims import socket_path
from devwarden.proto.devices import DRA_PREFIX, Place
from devwarden.proto.facts import (
    GPUDIRECT,
    TOPOLOGY_MANAGER,
    DeclaredPlaces,
    Fact,
    Finding,
    Findings,
)
from devwarden.proto.files.documents import closest, not_offered
from devwarden.proto.problems import KindOfFile
from devwarden.proto.settings import Dra, Settings
from devwarden.proto.status import Status
from devwarden.supervisor.cli import dra_warnings
from devwarden.supervisor.cli.client import print_json
from devwarden.supervisor.cli.parser import CRITICAL, OK
from devwarden.supervisor.cli.screen import Screen, fold_names
from devwarden.supervisor.cli.survey import survey
from devwarden.supervisor.config.load import ConfigError, load
from devwarden.supervisor.kubelet.deviceplugin import encoding
from devwarden.supervisor.kubelet.plugin_dir import (
    KUBELET_SOCKET,
    POD_RESOURCES_SOCKET,
    listens,
    socket_name,
)
from devwarden.supervisor.placement.machine import declared_place
from devwarden.supervisor.system.control_socket import group_id

_CORRECT = "correct this, then check again"
# Problems of these kinds lie in what the user wrote.
_IN_FILES = *get_args(KindOfFile), "resource"
_FIXES = {
    "worker": "if it hangs, see `dmesg`, and reset the card or reboot; "
    "if it crashes, report that with `devwarden report`",
    "device": "see `dmesg`, and that the driver is loaded",
}


def _problems(status: Status) -> Iterator[Finding]:
    found = [problem for problem in status.problem_details if problem.message in status.problems]
    if not any(problem.kind in _IN_FILES for problem in found):
        yield Finding("ok", "config", "all files are valid")
    for problem in found:
        subject = "config" if problem.kind in _IN_FILES else problem.subject or problem.kind
        yield Finding("error", subject, problem.message, _FIXES.get(problem.kind, _CORRECT))


def _served(status: Status) -> Iterator[Finding]:
    why = "`devwarden discover` gives the reason for each device"
    if not status.resources:
        yield Finding("warning", "resources", "nothing would be served", why)
    for resource in status.resources:
        counts = f"{resource.healthy} of {resource.total} Healthy"
        if resource.list_bytes > encoding.LIMIT:
            continue  # It is among the problems.
        if 0 < resource.healthy == resource.total:
            size = (
                f"its list takes {resource.list_bytes / encoding.LIMIT:.1%} of the kubelet's limit"
            )
            yield Finding(
                "ok", resource.name, counts if resource.api == "dra" else f"{counts}; {size}"
            )
        else:
            yield Finding("warning", resource.name, counts, why)


def _warnings(status: Status) -> Iterator[Finding]:
    names: dict[tuple[str, str], list[str]] = {}
    for device in status.devices:
        for text in device.warnings:
            names.setdefault((device.resource, text), []).append(device.name)
    for (resource, text), own in names.items():
        more = f"`devwarden status {own[0]}` has more"
        yield Finding("warning", resource, f"{fold_names(own)[:200]}: {text}", more)


def _sockets(settings: Settings) -> Iterator[Finding]:
    folder = settings.paths.plugin_dir
    try:
        socket_name(folder, "")
    except OSError as error:
        yield Finding("error", "kubelet", str(error.strerror), "use the kubelet's own folder")
    if os.path.isdir(folder) and not os.access(folder, os.W_OK):
        yield Finding("warning", "kubelet", f"this user may not write to {folder}", "run as root")
        return
    sockets = {"kubelet": (f"{folder}/{KUBELET_SOCKET}", "start the kubelet, or set --plugin-dir")}
    if root := settings.node.kubelet_root:
        fix = "start the kubelet, or set [node] kubelet_root to its --root-dir"
        sockets["PodResources"] = f"{root}/{POD_RESOURCES_SOCKET}", fix
    for subject, (path, fix) in sockets.items():
        if os.path.exists(path) and listens(path):
            yield Finding("ok", subject, f"listens on {path}")
        else:
            yield Finding("warning", subject, f"nothing listens on {path}", fix)


def _dra(status: Status, settings: Settings) -> Iterator[Finding]:
    names = {resource.name.removeprefix(DRA_PREFIX) for resource in status.resources}
    for pattern in settings.dra.resources if settings.dra else ():
        if not any(fnmatchcase(name, pattern) for name in names):
            guess = closest(pattern, names)
            fix = f"did you mean {guess!r}?" if guess else "`devwarden discover` lists them"
            yield Finding("warning", "DRA", f"[dra] resources: no resource is {pattern}", fix)
    if settings.dra and not settings.dra.resources:
        yield Finding("warning", "DRA", "no resource is served through it", "set [dra] resources")
    registry = os.path.dirname(socket_path(settings.node.kubelet_root))
    if settings.dra and not os.path.isdir(registry):
        fix = "start the kubelet, or set [node] kubelet_root to its --root-dir"
        yield Finding("warning", "DRA", f"there is no {registry}", fix)
    offered = {device.name for device in status.devices if device.resource.startswith(DRA_PREFIX)}
    for claim in status.claims:
        if left := [name for name in claim.devices if name not in offered]:
            wrong = f"it keeps {fold_names(left)}, which this config does not serve through DRA"
            yield Finding("warning", f"claim {claim.name}", wrong, "let its pods end")
        elif claim.devices:
            yield Finding("ok", f"claim {claim.name}", f"it has {fold_names(claim.devices)}")


def _group(name: str) -> Iterator[Finding]:
    try:
        if name:
            group_id(name)
    except KeyError:
        yield Finding(
            "error", "control", f"there is no group {name!r}", f"groupadd --system {name}"
        )


def _placement(
    status: Status, settings: Settings, declared: Mapping[str, Place]
) -> Iterator[Finding]:
    roles = {r.name: r.role for r in status.resources if not r.bundled}
    gpus, hcas = ([d for d in status.devices if roles.get(d.resource) == r] for r in ("gpu", "hca"))
    unplaced = [
        d.name
        for d in (*gpus, *hcas)
        if not declared_place(declared, d.attributes.pci_address, d.pcie_path)
    ]
    if declared and unplaced:
        wrong = f"{settings.node.topology_file} does not place {fold_names(unplaced)[:200]}"
        yield Finding("warning", "placement", wrong, "take the file for this type of machine")
    if gpus and hcas:
        switches = {switch for hca in hcas for switch in hca.place.switches}
        paired = sum(not switches.isdisjoint(gpu.place.switches) for gpu in gpus)
        how = "joint" if settings.placement.joint else "each resource on its own"
        message = f"{how}; {paired} of {len(gpus)} GPUs share a PCIe switch with an HCA"
        fix = "" if paired or declared else "in a virtual machine, set [node] topology_file"
        yield Finding("ok", "placement", message, fix)


def _unknown_resources(status: Status, found: Findings) -> Iterator[Finding]:
    known = {*found.known_to_kubelet, *(resource.name for resource in status.resources)}
    for resource, place in found.asked.items():
        if resource not in known:
            yield Finding("warning", "static pods", f"{place}: {not_offered(resource, known)}")


def refused(why: str) -> list[Finding]:
    return [Finding("error", "config", why, _CORRECT)] if why else []


def findings(settings: Settings, status: Status, facts: Sequence[Fact]) -> list[Finding]:
    """Return all findings, given the outcome of a survey that was `checking`."""
    declared = next((fact.places for fact in facts if isinstance(fact, DeclaredPlaces)), {})
    found = [fact for fact in facts if isinstance(fact, Findings)]
    on_node = [each for f in found for each in (*f.findings, *_unknown_resources(status, f))]
    mixed = len({r.role for r in status.resources if r.total and not r.bundled}) > 1
    has_both = {"gpu", "hca"} <= {r.role for r in status.resources if r.total}
    matters = {TOPOLOGY_MANAGER: mixed, GPUDIRECT: has_both}
    return [
        *_problems(status),
        *_served(status),
        *_warnings(status),
        *_group(settings.control.group),
        *_sockets(settings),
        *_dra(status, settings),
        *dra_warnings.stalls(status, settings.dra or Dra(), on_node),
        *_placement(status, settings, declared),
        *(each for each in on_node if matters.get(each.subject, True)),
    ]


def show(screen: Screen, found: Sequence[Finding]) -> None:
    """Print the findings that share a fix together, with that fix once below them."""
    groups: dict[str | int, list[Finding]] = {}
    for number, finding in enumerate(found):
        groups.setdefault(finding.fix or number, []).append(finding)
    for group in groups.values():
        for finding in group:
            style = {"ok": "", "warning": "yellow", "error": "red"}[finding.level]
            screen.line(f"{finding.level:8}{finding.subject}: {finding.message}", style, wrap=False)
        if fix := group[0].fix:
            label = "fix" if len(group) == 1 else f"fix for these {len(group)}"
            screen.line(f"{label}: {fix}", indent=8, wrap=False)


def main(flags: dict[str, Any]) -> int:
    try:
        settings = load(flags)
    except ConfigError as error:
        found = refused(str(error))
    else:
        status, facts = survey(settings, checking=True)
        found = [*findings(settings, status, facts), *dra_warnings.of_move(status, settings)]
    if flags["json"]:
        print_json({"findings": found})
    else:
        show(Screen(), found)
    # A warning is about the node as it is just now, and must not stop a script that installs it.
    return CRITICAL if any(finding.level == "error" for finding in found) else OK
