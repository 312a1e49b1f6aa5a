"""What each strategy makes of an NVIDIA card: its resource, IDs and variables."""

from msgspec.structs import replace

from devwarden.proto.devices import Attributes, Device, Grant, Resource, Scale, Sign
from devwarden.proto.kinds import NvidiaSpec
from devwarden.workers.gpu.nvidia.nvml import Identity
from devwarden.workers.gpu.volcano import names as volcano

_KIND = "nvidia"


def scheduled(spec: NvidiaSpec) -> bool:
    """Whether Volcano's scheduler picks the cards. Otherwise the kubelet's IDs do."""
    return spec.table.strategy != "whole" and bool(spec.node.kubeconfig)


def resource(spec: NvidiaSpec) -> Resource:
    table = spec.table
    if table.strategy == "whole":
        scale = Scale("[nvidia] slots", table.slots)
        return Resource(table.resource, _KIND, "spread", scale=scale, role="gpu")
    if table.strategy == "number":
        plain = Resource(volcano.NUMBER, _KIND, "spread", {volcano.ALLOCATED: "sum"})
    else:
        setting = "[nvidia] memory_factor (--gpu-memory-factor)"
        scale = Scale(setting, table.memory_factor, divides=True)
        plain = Resource(volcano.MEMORY, _KIND, "single", {volcano.ALLOCATED: "sum"}, scale=scale)
    return replace(plain, role="gpu", delegate=volcano.UNIT if scheduled(spec) else "")


def name(card: Identity) -> str:
    return card.address if card.index is None else f"gpu{card.index}"


def objection(spec: NvidiaSpec, card: Identity) -> str:
    """Why the card can have no IDs, or ""."""
    factor = spec.table.memory_factor
    if spec.table.strategy != "share" or card.memory >= factor:
        return ""
    if not card.memory:
        return "the size of its memory is unknown"
    return f"its {card.memory} MiB are less than one unit; lower memory_factor from {factor}"


def device(spec: NvidiaSpec, card: Identity) -> Device:
    table = spec.table
    # Never the index, which the container toolkit may count differently, and a reboot may change.
    env = {"NVIDIA_VISIBLE_DEVICES": card.uuid}
    if table.strategy != "whole":
        env |= {volcano.ALLOCATED: str(table.memory_factor), volcano.TOTAL: str(card.memory)}
    if table.strategy == "share":
        stem, units = f"{card.index}-", card.memory // table.memory_factor
    elif table.strategy == "whole" and table.slots > 1:
        stem, units = f"{card.uuid}::", table.slots
    else:
        stem, units = card.uuid, 0
    details = {
        "probe": "nvml",
        "model": card.model,
        "pci": card.address,
        "index": "" if card.index is None else str(card.index),
        "memory_mib": str(card.memory or ""),
    }
    return Device(
        name=name(card),
        key=card.uuid,
        id=stem,
        units=units,
        unit_size=table.memory_factor if table.strategy == "share" else 1,
        attributes=Attributes(
            card.address, model=card.model, index=card.index, memory_mib=card.memory or None
        ),
        hardware=(card.uuid,),
        signs=(Sign(f"={card.uuid}", card.uuid),),
        grant=Grant(env=env),
        details={key: value for key, value in details.items() if value},
    )
