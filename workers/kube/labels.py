"""Labels for choosing nodes by their devices. Those that we did not set are never touched."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec

from devwarden.proto.devices import Attributes
from devwarden.proto.facts import Alike
from devwarden.workers.kube.apiserver import Object

# This annotation lists the labels that we have set, with their values, as JSON.
OURS = "devwarden.local/labels"
_GPU, _RDMA = "nvidia.com/gpu", "devwarden.local/rdma"
# The keys are label names. None means that the value is unknown just now, so it stays as it is.
Labels = dict[str, str | None]


def wanted(groups: Sequence[Alike], mig_strategy: str, last: Mapping[str, str]) -> Labels:
    """Return the labels that the Node should have. `last` has those that we have set."""
    gpus, hcas = ([g for g in groups if g.kind == kind] for kind in ("nvidia", "rdma"))
    pairs = *_of_gpus(gpus, mig_strategy), *_of_hcas(hcas, last)
    return {name: None if value is None else _value(str(value)) for name, value in pairs}


def _value(text: str) -> str:
    return "-".join(re.sub(r"[^-\w. ]", "", text, flags=re.ASCII).split())[:63].strip("-_.")


def _of_gpus(groups: Sequence[Alike], mig_strategy: str) -> Iterator[tuple[str, object]]:
    """Yield the GPU labels, as NVIDIA's GPU Feature Discovery writes them."""
    if groups and mig_strategy != "none":
        yield "nvidia.com/mig.strategy", mig_strategy
    by_prefix: dict[str, dict[str, list[Alike]]] = {}
    for group in (*groups, *(_divided_cards(groups) if mig_strategy == "mixed" else ())):
        model, profile = group.attributes.model, re.sub("[+,]", ".", group.attributes.profile)
        prefix = f"nvidia.com/mig-{profile}" if profile and mig_strategy == "mixed" else _GPU
        product = f"{model} MIG {profile}" if profile else model
        by_prefix.setdefault(prefix, {}).setdefault(product, []).append(group)
    for prefix, products in by_prefix.items():
        # There is one label for all models, so it describes the most numerous.
        product, found = max(sorted(products.items()), key=lambda p: sum(g.count for g in p[1]))
        renamed = any(group.resource != prefix for group in found)
        slots = max(group.slots for group in found)
        shared = slots > 1 and not renamed
        yield f"{prefix}.product", product + " SHARED" * shared if product else None
        yield f"{prefix}.count", sum(group.count for group in found)
        yield f"{prefix}.memory", max(group.attributes.memory_mib or 0 for group in found) or None


def _divided_cards(groups: Sequence[Alike]) -> Iterator[Alike]:
    cards = {key: group.attributes for group in groups for key in group.cut_from}
    for part in cards.values():
        whole = Attributes(model=part.model, memory_mib=part.whole_memory_mib)
        yield Alike(_GPU, "nvidia", whole, slots=1, count=1)


def _rate_label(layer: str) -> str:
    return f"{_RDMA}.{_value(layer).lower()}.rate"


def _of_hcas(groups: Sequence[Alike], last: Mapping[str, str]) -> Iterator[tuple[str, object]]:
    rates: dict[str, int] = {}
    for attributes in (group.attributes for group in groups):
        if layer := attributes.link_layer:
            rates[layer] = max(rates.get(layer, 0), attributes.rate_gbps or 0)
    # A port that has been down since the daemon started shows no rate.
    for layer in rates:
        if not rates[layer] and (before := last.get(_rate_label(layer), "")).isdecimal():
            rates[layer] = int(before)
    if rates:
        fastest = max(sorted(rates, reverse=True), key=rates.__getitem__)
        yield f"{_RDMA}.link-layer", fastest
        yield f"{_RDMA}.rate", rates[fastest] or None
    for layer, rate in rates.items():
        yield _rate_label(layer), rate or None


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
