"""Loads the settings. A flag beats a variable, which beats a file."""

import os
import re
import socket
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from devwarden.proto.documents import BadFile, find_files, read_text
from devwarden.proto.settings import NodeInfo, Nvidia, Paths, Rdma, Settings
from devwarden.supervisor.config.flags import DEFAULT_CONFIG, variables_of
from devwarden.supervisor.config.schema import BadKey, build

# A string or a comment, to pass over; or a bare 0x number, whose digits TOML would not keep.
_BARE_HEX = re.compile(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*)|(?<![\w.-])(0[xX][0-9a-fA-F]+)\b""")


class ConfigError(Exception):
    """Its text names the file, flag or variable, and what is wrong."""


@dataclass(frozen=True)
class Given:
    """A value from outside the TOML, and where it came from."""

    value: str
    source: str


def given(flags: Mapping[str, Any], name: str) -> Given | None:
    if flags.get(name) is not None:
        return Given(flags[name], "--" + name.replace("_", "-"))
    for variable in variables_of(name):
        if os.environ.get(variable):
            return Given(os.environ[variable], variable)
    return None


def load(flags: Mapping[str, Any]) -> Settings:
    try:
        settings = _from_files(given(flags, "config"))
        paths = {name: given(flags, name) for name in Paths.__dataclass_fields__}
        settings = replace(settings, paths=_override(settings.paths, paths))
        return replace(
            settings,
            rdma=_rdma(settings.rdma, flags),
            nvidia=_nvidia(settings.nvidia, flags),
            node=_node(settings, flags),
        )
    except (BadFile, BadKey, ValueError) as error:
        raise ConfigError(error) from None


def require_host_root(paths: Paths) -> None:
    """Apart from `load`, since commands that only ask the daemon need no host root."""
    if not os.path.isdir(paths.host_root):
        raise ConfigError(f"the host root {paths.host_root} is not a folder")


def _from_files(named: Given | None) -> Settings:
    main = os.path.abspath(named.value if named else DEFAULT_CONFIG)
    paths = [main] if named or os.path.lexists(main) else []
    paths += find_files(os.path.join(os.path.dirname(main), "conf.d", "*.toml"))
    settings = Settings()
    for path in paths:
        text = _BARE_HEX.sub(lambda match: match[1] or f'"{match[2]}"', read_text(path))
        try:
            tables = tomllib.loads(text)
            settings = _merge(settings, build(Settings, tables, "", os.path.dirname(path)), tables)
        except tomllib.TOMLDecodeError as error:
            raise BadFile(path, f"is not valid TOML: {error}") from None
        except RecursionError:
            raise BadFile(path, "is nested too deeply") from None
        except (BadKey, ValueError) as error:
            raise BadFile(path, str(error)) from None
    return settings


def _merge(old: Any, new: Any, written: Any) -> Any:
    """Lay what a later file wrote over the earlier ones: keys replace, [[tables]] add up."""
    if isinstance(new, tuple) and new and hasattr(new[0], "__dataclass_fields__"):
        return old + new
    if old is None or not isinstance(written, dict):
        return new
    if isinstance(new, dict):
        return old | new
    return replace(
        old, **{k: _merge(getattr(old, k), getattr(new, k), written[k]) for k in written}
    )


def _override(table: Any, values: Mapping[str, Given | None]) -> Any:
    for key, value in values.items():
        if value:
            built = build(table.__dataclass_fields__[key].type, value.value, value.source)
            try:
                table = replace(table, **{key: built})
            except ValueError as error:
                raise BadKey(value.source, str(error)) from None
    return table


def _rdma(tables: tuple[Rdma, ...], flags: Mapping[str, Any]) -> tuple[Rdma, ...]:
    values = {"master": given(flags, "master"), "resource": given(flags, "resource_name")}
    if not any(values.values()):
        return tables
    return (_override(tables[0] if tables else Rdma(), values), *tables[1:])


def _nvidia(table: Nvidia | None, flags: Mapping[str, Any]) -> Nvidia | None:
    file = given(flags, "config_file")
    values = _volcano_file(file.value) if file else {}
    for key, name in (("strategy", "gpu_strategy"), ("memory_factor", "gpu_memory_factor")):
        if value := given(flags, name):
            values[key] = value
    if table is None and not (file or values):
        return None
    checks = {"disable_healthchecks": given({}, "dp_disable_healthchecks")}
    merged: Nvidia = _override(table or Nvidia(strategy="share"), values | checks)
    return merged


def _volcano_file(path: str) -> dict[str, Given]:
    from devwarden.proto import yamltree

    document = yamltree.parse(path, read_text(path))
    document.get("version").choice("v1beta1", "v1")
    flags = document.get("flags")
    keys = {"GPUStrategy": "strategy", "GPUMemoryFactor": "memory_factor"}
    for item in document.others(("version", "flags")) + flags.others(keys):
        raise item.error(f"is not supported; the file takes flags.{' and flags.'.join(keys)}")
    items = {key: flags.get(name) for name, key in keys.items()}
    return {k: Given(i.text(), f"{path}:{i.line}: {i.name}") for k, i in items.items() if i.text()}


def _node(settings: Settings, flags: Mapping[str, Any]) -> NodeInfo:
    values = {"name": given(flags, "node_name"), "kubeconfig": given(flags, "kubeconfig")}
    node: NodeInfo = _override(settings.node, values)
    real = os.path.realpath(settings.paths.host_root) == "/"
    usual_root = os.path.dirname(settings.paths.plugin_dir) if real else ""
    return replace(
        node,
        name=node.name or socket.gethostname().lower(),
        kubelet_root=node.kubelet_root or usual_root,
    )
