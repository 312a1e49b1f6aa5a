"""Labels the Node as NVIDIA's GPU Feature Discovery does."""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from devwarden.proto.devices import Attributes
from devwarden.proto.facts import DeviceGroup, Fact, MigStrategy
from devwarden.proto.kinds.entry import NewLabels
from devwarden.proto.kinds.nvidia import KIND

_GPU = "nvidia.com/gpu"
_CUDA = "nvidia.com/cuda"


def labels(
    groups: Sequence[DeviceGroup], facts: Sequence[Fact], last: Mapping[str, str]
) -> NewLabels:
    mig_strategy = next((fact.name for fact in facts if isinstance(fact, MigStrategy)), "none")
    if mig_strategy != "none":
        yield "nvidia.com/mig.strategy", mig_strategy
    by_prefix: dict[str, dict[str, list[DeviceGroup]]] = {}
    for group in (*groups, *(_divided_cards(groups) if mig_strategy == "mixed" else ())):
        model, profile = group.attributes.model, re.sub("[+,]", ".", group.attributes.profile)
        prefix = f"nvidia.com/mig-{profile}" if profile and mig_strategy == "mixed" else _GPU
        product = f"{model} MIG {profile}" if profile else model
        by_prefix.setdefault(prefix, {}).setdefault(product, []).append(group)
    for prefix, products in by_prefix.items():
        # There is one label for all models, so it describes the most numerous.
        product, found = max(sorted(products.items()), key=lambda p: sum(g.count for g in p[1]))
        yield from _of_resource(prefix, product, found)
        if prefix == _GPU:
            yield from _of_architecture([group.attributes for group in found])
    if described := [group.attributes for group in groups if group.attributes.driver_version]:
        yield from _of_driver(described)
    else:
        # NVML has yet to open any card, which is no reason to take the labels away.
        yield from ((name, None) for name in last if name.startswith((_CUDA, f"{_GPU}.clique")))


def _of_resource(prefix: str, product: str, groups: Sequence[DeviceGroup]) -> NewLabels:
    renamed = any(group.resource != prefix for group in groups)
    slots = max(group.slots for group in groups)
    shared = slots > 1 and not renamed
    yield f"{prefix}.product", product + " SHARED" * shared if product else None
    yield f"{prefix}.count", sum(group.count for group in groups)
    yield f"{prefix}.memory", max(group.attributes.memory_mib or 0 for group in groups) or None
    yield f"{prefix}.replicas", slots
    yield f"{prefix}.sharing-strategy", "time-slicing" if slots > 1 else "none"


def _of_architecture(cards: Sequence[Attributes]) -> NewLabels:
    known = next((card for card in cards if card.compute_capability), Attributes())
    major, minor = known.compute_capability or (None, None)
    yield f"{_GPU}.family", known.family or None
    yield f"{_GPU}.compute.major", major
    yield f"{_GPU}.compute.minor", minor


def _of_driver(cards: Sequence[Attributes]) -> NewLabels:
    # A drained card may still be described by the driver before an upgrade.
    newest = max(cards, key=lambda card: list(map(int, re.findall(r"\d+", card.driver_version))))
    yield f"{_CUDA}.driver-version.full", newest.driver_version
    # Each part has a second name, which GPU Feature Discovery has deprecated and still sets.
    names = ("major", "major"), ("minor", "minor"), ("revision", "rev")
    for (name, old_name), part in zip(names, newest.driver_version.split("."), strict=False):
        yield f"{_CUDA}.driver-version.{name}", part
        yield f"{_CUDA}.driver.{old_name}", part
    if cuda := newest.cuda_version:
        yield f"{_CUDA}.runtime-version.full", f"{cuda[0]}.{cuda[1]}"
        for name, number in zip(("major", "minor"), cuda, strict=True):
            yield f"{_CUDA}.runtime-version.{name}", number
            yield f"{_CUDA}.runtime.{name}", number
    if len(cliques := {card.clique for card in cards} - {""}) == 1:
        yield f"{_GPU}.clique", cliques.pop()


def _divided_cards(groups: Sequence[DeviceGroup]) -> Iterator[DeviceGroup]:
    """Yield the cards that the instances are cut from. None is served, so none has a slot."""
    cards = {key: group.attributes for group in groups for key in group.cut_from}
    for part in cards.values():
        whole = replace(part, memory_mib=part.whole_memory_mib, profile="")
        yield DeviceGroup(_GPU, KIND.name, whole, slots=0, count=1)
