"""Labels for choosing nodes by their devices. Those that we did not set are never touched."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from devwarden.proto.facts import DeviceGroup, Fact
from devwarden.proto.kinds import KINDS
from devwarden.proto.text import label_value
from devwarden.workers.kube.apiserver import Object
from devwarden.workers.runtime.base import load

# This annotation lists the labels that we have set, with their values, as JSON.
OURS = "devwarden.local/labels"
# The keys are label names. None means that the value is unknown just now, so it stays as it is.
Labels = dict[str, str | None]


def wanted(groups: Sequence[DeviceGroup], facts: Sequence[Fact], last: Mapping[str, str]) -> Labels:
    """Return the labels that the Node should have. `last` has those that we have set."""
    pairs: list[tuple[str, object]] = []
    for kind in KINDS.values():
        if kind.labels and (own := [group for group in groups if group.kind == kind.name]):
            pairs += load(kind.labels)(own, facts, last)
    return {name: None if value is None else label_value(str(value)) for name, value in pairs}


def ours(node: Object) -> dict[str, str]:
    """Return the labels that we have set. One that someone has changed since is no longer ours."""
    meta = node["metadata"]
    with suppress(msgspec.MsgspecError):
        noted = msgspec.json.decode(
            meta.get("annotations", {}).get(OURS, "{}"), type=dict[str, str]
        )
        return {
            name: value
            for name, value in noted.items()
            if meta.get("labels", {}).get(name) == value
        }
    return {}


def patch(node: Object, labels: Mapping[str, str | None]) -> Object:
    """Return the patch that sets these labels, which is empty if nothing must change."""
    meta, owned = node["metadata"], ours(node)
    present = meta.get("labels", {})
    free = (name for name in labels if name in owned or name not in present)
    mine = {name: value for name in free if (value := labels[name] or owned.get(name))}
    changes = {name: mine.get(name) for name in owned | mine if owned.get(name) != mine.get(name)}
    note = json.dumps(mine, sort_keys=True) if mine else None
    if not changes and note == meta.get("annotations", {}).get(OURS):
        return {}
    # With the version, the patch fails if someone has set one of these labels in the meantime.
    version = meta["resourceVersion"]
    return {
        "metadata": {"resourceVersion": version, "labels": changes, "annotations": {OURS: note}}
    }
