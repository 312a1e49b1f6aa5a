"""The config of a report: how it is written into the archive, and found there again."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from devwarden.proto.documents import BadFile, find_files, read_verbatim
from devwarden.proto.facts import Fact, NodeLabels
from devwarden.proto.settings import Cpu, IntelGpu, Paths, Rdma, Settings, Table
from devwarden.supervisor.config.overrides import given
from devwarden.supervisor.system.state_files import read_boot_id

CONFIG = "config/devwarden-report.toml"
REDACTED = "<left out>"
# The units whose memos say something of devices. A static pod's has its manifest.
_MEMOS_OF = ("rdma", "cpu", "intel", "nvidia")


def with_its_config(flags: dict[str, Any]) -> dict[str, Any]:
    """If the host root is an unpacked report, its config is used unless another is named."""
    root = given(flags, "host_root")
    if root and not given(flags, "config") and os.path.isfile(config := f"{root.value}/{CONFIG}"):
        return flags | {"config": config}
    return flags


def files(settings: Settings, facts: Iterable[Fact], state_dir: str) -> dict[str, str]:
    """By name in the archive: a config that has no credentials, and all that it names."""
    import tomlkit

    texts = {"proc/sys/kernel/random/boot_id": read_boot_id(settings.paths.host_root) + "\n"}

    def copy(path: str, name: str) -> str:
        with suppress(BadFile):
            texts[f"config/{name}"] = read_verbatim(path)
        return name if path else ""

    pool_files = []
    with suppress(BadFile):
        pool_files = [p for each in (settings.cpu or Cpu()).pool_files for p in find_files(each)]
    for number, path in enumerate(sorted(set(pool_files))):
        copy(path, f"pools/{number:04}-{os.path.basename(path)}")
    if not (
        settings.rdma or settings.compat or settings.cpu or settings.intel_gpu or settings.nvidia
    ):
        # [cpu] must be written to move its files, and any one table turns the other kinds off.
        settings = replace(settings, rdma=(Rdma(),), intel_gpu=(IntelGpu(),))
        settings = replace(settings, cpu=Cpu() if pool_files else None)
    if compat := settings.compat:
        keys = "rdma_shared_config", "sriov_config", "nvidia_config"
        compat = replace(compat, **{key: copy(getattr(compat, key), key) for key in keys})
    fetched = next((fact.labels or {} for fact in facts if isinstance(fact, NodeLabels)), {})
    node = replace(
        settings.node,
        labels=fetched | settings.node.labels,
        kubeconfig="",
        topology_file=copy(settings.node.topology_file, "topology.xml"),
    )
    hooks = (replace(h, command=(h.command[0], REDACTED)[: len(h.command)]) for h in settings.hooks)
    settings = replace(
        settings,
        paths=Paths(state_dir="../state"),
        cpu=settings.cpu and replace(settings.cpu, pool_files=("pools/*",)),
        compat=compat,
        node=node,
        # A replay talks to no API server.
        cluster=None,
        dra=None,
        hooks=tuple(hooks),
    )
    return texts | _state(state_dir) | {CONFIG: tomlkit.dumps(_written(settings))}


def _written(value: Any) -> Any:
    """As a user would write it: without the defaults."""
    if isinstance(value, Table):
        fields = ((f, getattr(value, f.name)) for f in msgspec.structs.fields(value))
        return {f.name: _written(v) for f, v in fields if v != _default_of(f)}
    if isinstance(value, dict):
        return {key: _written(each) for key, each in value.items()}
    return list(map(_written, value)) if isinstance(value, tuple) else value


def _default_of(field: msgspec.structs.FieldInfo) -> Any:
    return field.default_factory() if field.default is msgspec.NODEFAULT else field.default


def _state(folder: str) -> dict[str, str]:
    texts = {}
    for name in ("drains.json", "memos.json"):
        with suppress(OSError, ValueError), open(f"{folder}/{name}", "rb") as file:
            stored = json.load(file)
            if name == "memos.json":
                stored["data"] = {
                    u: m for u, m in stored["data"].items() if u.startswith(_MEMOS_OF)
                }
            texts[f"state/{name}"] = json.dumps(stored)
    return texts
