"""A card's MIG instances: their profiles, and the nodes that give access to them."""

import math
import re
from typing import Any

import pynvml
from msgspec import Struct

from devwarden.workers.gpu.nvidia.calls import if_known, optional
from devwarden.workers.host.sysfs import Tree, read_bytes

_MINORS = "/proc/driver/nvidia-caps/mig-minors"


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


def _profile(name: str, attributes: Any, card_memory: int) -> str:
    """Take the profile from the name if it can: unlike the card's size, it needs no privilege."""
    if named := re.search(r"\bMIG ((?:\d+c\.)?\d+g\.\d+gb\S*)$", name):
        return named[1]
    if not (attributes and card_memory):
        return ""
    eighths = math.ceil(8 * attributes.memorySizeMB / card_memory)
    gigabytes = math.floor(eighths / 8 * math.ceil(card_memory / 1024) + 0.5)
    slices, compute = attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount
    # Short of the whole card, only a "+me" instance has the optical flow engine.
    suffix = "+me" if attributes.sharedOfaCount and eighths < 8 else ""
    return f"{f'{compute}c.' if compute != slices else ''}{slices}g.{gigabytes}gb{suffix}"


def _instance(handle: Any, number: int, card_memory: int) -> Instance:
    attributes = optional(pynvml.nvmlDeviceGetAttributes, handle)
    return Instance(
        pynvml.nvmlDeviceGetUUID(handle),
        number,
        pynvml.nvmlDeviceGetGpuInstanceId(handle),
        pynvml.nvmlDeviceGetComputeInstanceId(handle),
        _profile(optional(pynvml.nvmlDeviceGetName, handle) or "", attributes, card_memory),
        attributes.memorySizeMB if attributes else 0,
    )


def instances(card: Any, card_memory: int) -> tuple[Instance, ...]:
    """List a card's instances, skipping empty slots and any destroyed while they are read."""
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    handles = ((n, if_known(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, n)) for n in slots)
    found = (if_known(_instance, handle, n, card_memory) for n, handle in handles if handle)
    return tuple(filter(None, found))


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
