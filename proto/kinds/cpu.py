"""The entry of CPU pools in the table of kinds."""

from typing import Any

from msgspec import Struct

from devwarden.proto.facts import NodeLabels
from devwarden.proto.kinds.entry import (
    FLAG,
    NAME,
    NUMBER,
    ConfigFile,
    DeviceKind,
    Entries,
    Format,
    Redactor,
)
from devwarden.proto.settings import Cpu, NodeInfo
from devwarden.proto.text import LEFT_OUT


class CpuSpec(Struct, frozen=True):
    table: Cpu
    node: NodeInfo
    plugin_dir: str
    configured: bool


def _pool_name(name: str, is_valid: bool, number: int) -> str:
    """Keep the name of what is surely meant as a pool. Any other key could be a secret."""
    is_meant = is_valid or name.startswith(("exclusive", "shared", "default"))
    return name if is_meant else f"{LEFT_OUT} {number}"


def _name_in_copy(name: str, copy: Any, number: int) -> str:
    has_cpus = isinstance(copy, dict) and copy.get("cpus") not in (None, LEFT_OUT)
    return _pool_name(name, has_cpus, number)


_POLICY = "singleThreaded|multiThreaded"
# The kernel allows a governor's name 15 characters.
GOVERNOR = r"[A-Za-z][A-Za-z0-9_-]{0,14}"
_POOL: Format = {
    "cpus": r"(\d{1,5}\b|[\s,-])*",
    "hyperThreadingPolicy": _POLICY,
    "loadBalancing": FLAG,
    "idleLatencyUs": NUMBER,
    "governor": GOVERNOR,
}
POOL_FILES = ConfigFile(
    "cpu",
    "pool_files",
    {"nodeSelector": Entries(NAME), "pools": Entries(_POOL, _name_in_copy)},
    folder="pools",
    default=Cpu().pool_files,
    unknown_values=f"false|{_POLICY}",
    phrases=(
        "no pool file matches|no nodeSelector|matches this node's labels|has no CPUs",
        "is not a CPU or a range|overlap on CPUs|but this machine has",
        "is a second shared pool|is multiThreaded|only an exclusive pool can turn it off",
    ),
)


def _redact_memo(memo: Any, redact: Redactor) -> Any:
    """Keep the last good pools without their errors' texts, which quote the file."""
    kept = "line", "cpus", "multi_threaded", "load_balancing", "idle_latency_us", "governor"
    if accepted := memo["accepted"]:
        file = accepted["file"]
        pools = [
            {key: pool[key] for key in kept if key in pool}
            | {"name": _pool_name(pool["name"], not pool["error"], number)}
            | {"error": pool["error"] and LEFT_OUT}
            for number, pool in enumerate(file["pools"], 1)
        ]
        file = {"path": file["path"], "selector": file["selector"], "pools": pools}
        accepted = {"file": file, "labels": redact.labels(accepted["labels"])}
    return {"accepted": accepted, "boot_id": memo["boot_id"], "cpus": memo["cpus"]}


KIND = DeviceKind(
    name="cpu",
    default=Cpu(),
    unit="cpu",
    scanner="cpu.scanner:CpuScanner",
    spec=lambda s, configured: s.cpu and CpuSpec(s.cpu, s.node, s.paths.plugin_dir, configured),
    checks="cpu.checks:findings",
    labels=None,
    text_keys={Cpu: "pool_files resource_prefix nri_socket cri_socket runtime_log exempt_irqs"},
    files=(POOL_FILES,),
    redact_memo=_redact_memo,
    scanner_needs=(NodeLabels.topic_of(),),
    durable=True,
    preload=("cpu.pool:PoolSpec",),
    hotplug=False,
)
