"""Labels the Node as NVIDIA's GPU Feature Discovery does."""

import re
from collections.abc import Iterator, Mapping, Sequence

from devwarden.proto.devices import Attributes
from devwarden.proto.facts import Alike, Fact, MigStrategy
from devwarden.proto.kinds.entry import NewLabels
from devwarden.proto.kinds.nvidia import KIND

_GPU = "nvidia.com/gpu"


def labels(groups: Sequence[Alike], facts: Sequence[Fact], last: Mapping[str, str]) -> NewLabels:
    mig_strategy = next((fact.name for fact in facts if isinstance(fact, MigStrategy)), "none")
    if mig_strategy != "none":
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
        yield Alike(_GPU, KIND.name, whole, slots=1, count=1)
