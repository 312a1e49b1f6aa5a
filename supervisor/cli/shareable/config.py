"""The settings, the files that they name and the state, as a replay needs them."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

import msgspec
import tomlkit
from msgspec.structs import replace

from devwarden.proto.documents import BadFile, find_files, read_text
from devwarden.proto.facts import Fact, NodeLabels
from devwarden.proto.settings import Cpu, IntelGpu, Paths, Rdma, Settings, Table
from devwarden.supervisor.cli.replay import CONFIG
from devwarden.supervisor.cli.shareable import files
from devwarden.supervisor.cli.shareable.texts import DEVICE_WORKER, LEFT_OUT
from devwarden.supervisor.system.state_files import read_boot_id

# By table, the keys whose text is kept. Numbers, flags and choices always are.
_TEXT_KEYS = {
    "Paths": "state_dir",
    "Selector": "names netdevs vendors device_ids drivers link_layers pci_addresses",
    "Rdma": "resource master",
    "Compat": "rdma_shared_config sriov_config sriov_prefix nvidia_config",
    "Cpu": "pool_files resource_prefix nri_socket cri_socket runtime_log",
    "IntelGpu": "resource allow_ids deny_ids vendor",
    "GpuSelector": "uuids pci_addresses models",
    "GpuCards": "resource",
    "Nvidia": "resource disable_healthchecks",
    "NodeInfo": "name labels kubelet_root topology_file",
    "Cdi": "dir cri_socket",
    "Metrics": "textfile",
    "Hook": "command",
    "Control": "group",
}


def texts(settings: Settings, facts: Iterable[Fact], state_dir: str) -> dict[str, str]:
    """Return the content of each file, by its name in the archive. This may block."""
    found = {"proc/sys/kernel/random/boot_id": read_boot_id(settings.paths.host_root) + "\n"}
    pool_files = []
    with suppress(BadFile):
        pool_files = [p for each in (settings.cpu or Cpu()).pool_files for p in find_files(each)]
    used_labels = set()
    for number, path in enumerate(sorted(set(pool_files))):
        text = _read(path)
        found[f"config/pools/{number:04}-{os.path.basename(path)}"] = files.yaml(text, files.POOLS)
        used_labels |= files.selector_keys(text)
    if not (
        settings.rdma or settings.compat or settings.cpu or settings.intel_gpu or settings.nvidia
    ):
        # [cpu] must be written to move its files, and any one table turns the other kinds off.
        settings = replace(settings, rdma=(Rdma(),), intel_gpu=(IntelGpu(),))
        settings = replace(settings, cpu=Cpu() if pool_files else None)
    if compat := settings.compat:
        for key, form in files.COMPAT.items():
            if path := getattr(compat, key):
                found[f"config/{key}"] = files.yaml(_read(path), form)
                compat = replace(compat, **{key: key})
    node = settings.node
    if node.topology_file:
        found["config/topology.xml"] = files.topology(_read(node.topology_file))
        node = replace(node, topology_file="topology.xml")
    fetched = next((fact.labels or {} for fact in facts if isinstance(fact, NodeLabels)), {})
    settings = replace(
        settings,
        paths=Paths(state_dir="../state"),
        cpu=settings.cpu and replace(settings.cpu, pool_files=("pools/*",)),
        compat=compat,
        node=replace(node, labels=_labels(fetched | node.labels, used_labels)),
        # A replay talks to no API server.
        cluster=None,
        dra=None,
        hooks=tuple(replace(hook, command=_command(*hook.command)) for hook in settings.hooks),
    )
    return found | _state(state_dir, used_labels) | {CONFIG: tomlkit.dumps(_written(settings))}


def _read(path: str) -> str:
    with suppress(BadFile):
        return read_text(path)
    return ""


def _labels(labels: Mapping[str, str], used: Collection[str]) -> dict[str, str]:
    """A node with no labels at all takes a lone pool file, so one label stands for the unused."""
    return dict((k, v) if k in used else (LEFT_OUT, LEFT_OUT) for k, v in labels.items())


def _command(program: str, *arguments: str) -> tuple[str, ...]:
    """What is no file may be a whole command line."""
    return (program if os.path.isfile(program) else f"/{LEFT_OUT}", *[LEFT_OUT] * bool(arguments))


def _written(value: Any) -> Any:
    """Return the settings as a user would write them: without the defaults."""
    if isinstance(value, Table):
        listed = _TEXT_KEYS.get(type(value).__name__, "").split()
        fields = ((f, getattr(value, f.name)) for f in msgspec.structs.fields(value))
        return {
            f.name: _written(v)
            for f, v in fields
            if v != _default_of(f) and (f.name in listed or _is_choice(f.type) or not _is_text(v))
        }
    if isinstance(value, dict):
        return {key: _written(each) for key, each in value.items()}
    return list(map(_written, value)) if isinstance(value, tuple) else value


def _is_choice(kind: Any) -> bool:
    return get_origin(kind) is Literal or any(map(_is_choice, get_args(kind)))


def _is_text(value: Any) -> bool:
    if isinstance(value, tuple | dict):
        return any(map(_is_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _default_of(field: msgspec.structs.FieldInfo) -> Any:
    return field.default_factory() if field.default is msgspec.NODEFAULT else field.default


def _state(folder: str, used_labels: Collection[str]) -> dict[str, str]:
    found = {}
    for name in ("drains.json", "memos.json"):
        with suppress(OSError, ValueError, KeyError), open(f"{folder}/{name}", "rb") as file:
            stored = json.load(file)
            if name == "memos.json":
                stored["data"] = {
                    unit: memo | {"value": value}
                    for unit, memo in stored["data"].items()
                    if (value := _memo(unit, memo["value"], used_labels))
                }
            found[f"state/{name}"] = json.dumps(stored)
    return found


def _memo(unit: str, value: Any, used_labels: Collection[str]) -> Any:
    """Return what a replay needs of a unit's memo, or None."""
    match unit, value:
        case "rdma", {"texts": last_good, "boot_id": boot_id, "functions": functions}:
            known = files.COMPAT.keys() & last_good.keys()
            last_good = {key: files.yaml(last_good[key], files.COMPAT[key]) for key in known}
            return {"texts": last_good, "boot_id": boot_id, "functions": functions}
        case "nvidia", {"text": text}:
            return {"text": files.yaml(text, files.COMPAT["nvidia_config"])}
        case "cpu", {"accepted": accepted, "boot_id": boot_id, "cpus": cpus}:
            accepted = accepted and _accepted(accepted["file"], accepted["labels"], used_labels)
            return {"accepted": accepted, "boot_id": boot_id, "cpus": cpus}
    # The memo of the worker that talks to the API server is stored under a CPU's name.
    of_devices = unit == "intel" or (re.fullmatch(DEVICE_WORKER, unit) and unit != "cpu/labels")
    return value if of_devices else None


def _accepted(file: Any, labels: Mapping[str, str], used_labels: Collection[str]) -> Any:
    """Return the last good pools without their errors' texts, which quote the file."""
    pools = [
        {key: pool[key] for key in ("line", "cpus", "multi_threaded")}
        | {"name": files.pool_name(pool["name"], not pool["error"], number)}
        | {"error": pool["error"] and LEFT_OUT}
        for number, pool in enumerate(file["pools"], 1)
    ]
    return {
        "file": {"path": file["path"], "selector": file["selector"], "pools": pools},
        "labels": _labels(labels, used_labels),
    }
