"""The table of kinds. Other code learns from it which kinds of device there are."""

from typing import Any

from msgspec.structs import replace

from devwarden.proto.kinds import amd_gpu, cpu, intel_gpu, net, nvidia, rdma
from devwarden.proto.messages import Unit
from devwarden.proto.settings import DEVICE_TABLES, Settings

_ENTRIES = rdma.KIND, net.KIND, cpu.KIND, intel_gpu.KIND, nvidia.KIND, amd_gpu.KIND
KINDS = {kind.name: kind for kind in _ENTRIES}
_WITH_TABLE = {name for name, kind in KINDS.items() if not kind.served_by}

if _unlisted := set(DEVICE_TABLES) - _WITH_TABLE:
    raise TypeError(f"{min(_unlisted)} has no entry in KINDS; add its KIND there")
if _tableless := _WITH_TABLE.difference(DEVICE_TABLES):
    raise TypeError(f"{min(_tableless)} needs a field in Settings, whose class is a DeviceTable")


def scanned_as(kind: str) -> str:
    """Return the kind whose scanner finds the devices of this one."""
    return KINDS[kind].served_by or kind if kind in KINDS else kind


def is_hotplug(kind: str) -> bool:
    """Return whether a device of this kind can leave the node, as a CPU cannot."""
    return kind not in KINDS or KINDS[kind].hotplug


def dra_role(kind: str, role: str | None) -> str:
    """Return the `role` attribute of the devices of a resource with this kind and role."""
    return (KINDS[kind].dra_role if kind in KINDS else "") or role or ""


def with_default_tables(s: Settings) -> Settings:
    """Return the settings that are in force: a config with no table of any kind gets defaults."""
    if s.compat or any(getattr(s, name) for name in _WITH_TABLE):
        return s
    defaults: dict[str, Any] = {name: kind.default for name, kind in KINDS.items() if kind.default}
    return replace(s, **defaults)


def scanners(settings: Settings) -> list[Unit]:
    """Return the units that find the devices, and those that tell of all kinds of them."""
    s = with_default_tables(settings)
    units = [
        Unit(k.unit, k.scanner, spec, k.scanner_needs, durable=k.durable, kind=k.name)
        for k in KINDS.values()
        if (spec := k.spec(s, s is settings)) not in (None, ())
    ]
    if any(KINDS[unit.kind].uses_kernel_log for unit in units):
        units.append(Unit("kernel-log", "kernel_log.worker:KernelLogWorker"))
    if s.node.topology_file:
        units.append(Unit("topology", "topology.worker:TopologyWorker", s.node.topology_file))
    return units
