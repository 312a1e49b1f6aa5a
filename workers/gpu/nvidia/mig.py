"""A card's MIG instances: their profiles, and the nodes that give access to them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pynvml
from msgspec import Struct

from devwarden.workers.gpu.nvidia.calls import NEEDS_RESET, UNSUPPORTED, optional, unless
from devwarden.workers.host.sysfs import Tree, read_bytes

_MINORS = "/proc/driver/nvidia-caps/mig-minors"
# The slot has no instance, or its instance was destroyed while it was read.
_EMPTY = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)


class Instance(Struct, frozen=True):
    """One MIG device. It is stored in the card's memo."""

    uuid: str
    # These are its number on its card, and the IDs of its GPU instance and its compute instance.
    number: int
    gpu_instance: int
    compute_instance: int
    # The profile is like "1g.10gb", "1g.10gb+me" or "1c.3g.40gb", or "" if it is unknown.
    profile: str
    # The size is in MiB.
    memory: int = 0

    @property
    def shares_its_memory(self) -> bool:
        """Return whether its GPU instance has room for other compute instances beside it."""
        return "c." in self.profile


class Layout(NamedTuple):
    instances: tuple[Instance, ...]
    # This maps the number of each slot that NVML would not describe to its reason.
    refused: dict[int, str]


def _profile(name: str, attributes: Any, card_memory: int, slots: int) -> str:
    """Take the profile from the name if it can: unlike the card's size, it needs no privilege."""
    named = re.search(r"\bMIG ((?:\d+c\.)?\d+g\.\d+gb)(\S*)$", name)
    if not attributes:
        return named[1] + named[2] if named else ""
    slices, compute = attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount
    # A name can lack its suffix. Short of the whole card, only "+me" has the optical flow engine.
    suffix = "+me" if attributes.sharedOfaCount and slices <= 2 and slices < slots else ""
    if named:
        return named[1] + (named[2] or suffix)
    if not card_memory:
        return ""
    eighths = math.ceil(8 * attributes.memorySizeMB / card_memory)
    gigabytes = math.floor(eighths / 8 * math.ceil(card_memory / 1024) + 0.5)
    return f"{f'{compute}c.' if compute != slices else ''}{slices}g.{gigabytes}gb{suffix}"


def _instance(card: Any, number: int, card_memory: int, slots: int) -> Instance:
    handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
    attributes = unless(UNSUPPORTED, pynvml.nvmlDeviceGetAttributes, handle)
    return Instance(
        pynvml.nvmlDeviceGetUUID(handle),
        number,
        pynvml.nvmlDeviceGetGpuInstanceId(handle),
        pynvml.nvmlDeviceGetComputeInstanceId(handle),
        _profile(optional(pynvml.nvmlDeviceGetName, handle) or "", attributes, card_memory, slots),
        attributes.memorySizeMB if attributes else 0,
    )


def _reason(error: Any) -> str:
    if error.value in NEEDS_RESET:
        raise error
    return f"NVML says: {error}"


def layout(card: Any, card_memory: int, known: Sequence[Instance]) -> Layout:
    """List a card's instances. A slot that NVML refuses keeps the one that was `known` there."""
    found, refused = [], {}
    try:
        slots = pynvml.nvmlDeviceGetMaxMigDeviceCount(card)
    except pynvml.NVMLError as error:
        numbers = [each.number for each in known] or [0]
        return Layout(tuple(known), dict.fromkeys(numbers, _reason(error)))
    for number in range(slots):
        try:
            if instance := unless(_EMPTY, _instance, card, number, card_memory, slots):
                found.append(instance)
        except pynvml.NVMLError as error:
            refused[number] = _reason(error)
            found += (each for each in known if each.number == number)
    return Layout(tuple(found), refused)


def read_minors(tree: Tree) -> dict[str, str]:
    """Return the minor number of each capability's node. The driver's table never changes."""
    try:
        text = read_bytes(tree.path(_MINORS), 1 << 22).decode(errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"^(gpu\S+/access) +(\d+)$", text, re.MULTILINE))


def capability_nodes(minors: dict[str, str], minor: int | None, instance: Instance) -> list[str]:
    own = f"gpu{minor}/gi{instance.gpu_instance}"
    names = f"{own}/access", f"{own}/ci{instance.compute_instance}/access"
    return [f"/dev/nvidia-caps/nvidia-cap{minors.get(name, '<unknown>')}" for name in names]
