"""This filters the status and the findings of `check`. Text is kept only in the listed fields."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from devwarden.proto.claims import CpuOffer
from devwarden.proto.devices import Attributes, DeviceNode, Grant, Place, Skipped
from devwarden.proto.facts import TOPOLOGY_MANAGER, Fact, Finding, Findings
from devwarden.proto.problems import Problem
from devwarden.proto.repairs import RepairEvent, Repairs, RepairStatus
from devwarden.proto.sriov_info import without_extra
from devwarden.proto.status import (
    AllocationStatus,
    Change,
    ClaimStatus,
    DeviceHistory,
    DeviceStatus,
    Drain,
    Layout,
    ResourceStatus,
    StaticPodStatus,
    Status,
    WorkerStatus,
)
from devwarden.proto.text import LEFT_OUT
from devwarden.supervisor.cli.shareable.texts import (
    Messages,
    about_the_node,
    repairs_own_words,
    worker_name,
)

# These fields hold names, or text about the node.
_FIELDS: dict[type[Struct], str] = {
    ResourceStatus: "name kind reason pods retired role api",
    DeviceStatus: "name key resource id reason warnings details worker pods pcie_path parent "
    "nvlink_peers claims remedy",
    Attributes: "pci_address vendor device_id driver model link_layer profile "
    "driver_version family clique hive traits",
    CpuOffer: "form",
    Place: "root switches",
    Grant: "mounts env cdi",
    DeviceNode: "path permissions",
    Skipped: "name key reason pci_address own_nodes remedy parts",
    Change: "reason",
    DeviceHistory: "name key",
    Drain: "key name",
    AllocationStatus: "resource pod pod_uid container hardware claim",
    ClaimStatus: "name uid devices pods",
    Layout: "pod pod_uid container devices spread miss reason",
    StaticPodStatus: "name file state",
    WorkerStatus: "state",
    Problem: "kind",
    Repairs: "mode counts",
    RepairStatus: "name pci_address keys step fault remedy pods",
    RepairEvent: "event name pci_address keys remedy pods id",
}
# Findings with the first subjects are about the node. The others may quote a user.
_NODE_SUBJECTS = {"resources", "kubelet", "PodResources", "control", "DRA", "CDI", "placement"}
_NODE_SUBJECTS |= {"inotify", TOPOLOGY_MANAGER}
_QUOTING_SUBJECTS = {"config", "hook", "API server", "static pods"}


def _own_rules(row: Struct, messages: Messages) -> dict[str, Any]:
    """Return the fields that are neither simply kept nor simply left out."""
    match row:
        case Problem():
            of_hook = row.kind == "hook" or row.subject.startswith("hook/")
            subject = worker_name(row.subject) if of_hook else row.subject
            return {"message": messages.problem(row.kind, row.message), "subject": subject}
        case WorkerStatus():
            return {"name": worker_name(row.name), "note": messages.note(row.name, row.note)}
        case StaticPodStatus():
            return {key: messages.gist(getattr(row, key)) for key in ("reason", "edit", "error")}
        case Repairs():
            return {"stopped": repairs_own_words(row.stopped)}
        case RepairStatus():
            return {key: repairs_own_words(getattr(row, key)) for key in ("waits_for", "plan")}
        case RepairEvent():
            return {"message": repairs_own_words(row.message)}
        case Grant():
            return {"env": without_extra(row.env)}
        case Drain():
            return {"reason": row.reason}
        case ClaimStatus():
            return {"reason": messages.gist(row.reason)}
        case Skipped() if row.name in row.reason and row.name not in about_the_node(row.reason):
            return {"name": LEFT_OUT}
    return {}


def _filtered(value: Any, listed: bool, messages: Messages) -> Any:
    if isinstance(value, Struct):
        names = _FIELDS.get(type(value), "").split()
        fields = {k: _filtered(v, k in names, messages) for k, v in asdict(value).items()}
        return type(value)(**fields | _own_rules(value, messages))
    if isinstance(value, tuple | list):
        return tuple(_filtered(each, listed, messages) for each in value)
    if isinstance(value, dict):
        return {k: _filtered(v, listed, messages) for k, v in value.items() if listed}
    if not value or isinstance(value, int | float):
        return value
    return about_the_node(value) if listed else LEFT_OUT


def status(whole: Status, messages: Messages) -> Status:
    safe: Status = _filtered(whole, False, messages)
    pairs = zip(whole.problem_details, safe.problem_details, strict=True)
    return replace(safe, problems=tuple(b.message for a, b in pairs if a.message in whole.problems))


def findings(
    found: Iterable[Finding], safe: Status, facts: Iterable[Fact], messages: Messages
) -> Iterator[Finding]:
    """The findings must have been made from `safe`, whose problems are among them."""
    subjects = _NODE_SUBJECTS | {resource.name for resource in safe.resources}
    whole = (fact for fact in facts if isinstance(fact, Findings) and fact.about_node)
    subjects |= {each.subject for fact in whole for each in fact.findings}
    for each in found:
        about_node = each.subject in subjects or each.subject.startswith("claim ")
        if about_node or each.message in (*safe.problems, "all files are valid"):
            yield each
        else:
            subject = each.subject if each.subject in _QUOTING_SUBJECTS else LEFT_OUT
            kind = "config" if subject == "config" else ""
            yield Finding(each.level, subject, messages.gist(each.message, kind))
