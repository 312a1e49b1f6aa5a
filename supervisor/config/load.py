"""Loads the settings: the config file, its drop-ins, and then flags and variables."""

import os
import socket
from collections.abc import Mapping
from typing import Any

from devwarden.proto.documents import BadFile, find_files
from devwarden.proto.flags import DEFAULT_CONFIG
from devwarden.proto.settings import NodeInfo, Paths, Settings, Table
from devwarden.supervisor.config import overrides, toml_file
from devwarden.supervisor.config.schema import BadKey, changed, convert


class ConfigError(Exception):
    """Its text names the file, flag or variable, and what is wrong."""


def load(flags: Mapping[str, Any]) -> Settings:
    try:
        settings = overrides.apply(_from_files(overrides.given(flags, "config")), flags)
        return changed(settings, node=_node(settings))
    except (BadFile, BadKey, ValueError) as error:
        raise ConfigError(error) from None


def require_host_root(paths: Paths) -> None:
    """Apart from `load`, since commands that only ask the daemon need no host root."""
    if not os.path.isdir(paths.host_root):
        raise ConfigError(f"the host root {paths.host_root} is not a folder")


def _from_files(named: overrides.Given | None) -> Settings:
    main = os.path.abspath(named.value if named else DEFAULT_CONFIG)
    paths = [main] if named or os.path.lexists(main) else []
    paths += find_files(os.path.join(os.path.dirname(main), "conf.d", "*.toml"))
    settings = Settings()
    for path in paths:
        try:
            tables = toml_file.parse(path)
            settings = _merge(
                settings, convert(Settings, tables, "", os.path.dirname(path)), tables
            )
        except (BadKey, ValueError) as error:
            raise BadFile(path, str(error)) from None
    return settings


def _merge(old: Any, new: Any, written: Any) -> Any:
    """Lay what a later file wrote over the earlier ones: keys replace, [[tables]] add up."""
    if isinstance(new, tuple) and new and isinstance(new[0], Table):
        return old + new
    if old is None or not isinstance(written, dict):
        return new
    if isinstance(new, dict):
        return old | new
    merged = {key: _merge(getattr(old, key), getattr(new, key), written[key]) for key in written}
    return changed(old, **merged)


def _node(settings: Settings) -> NodeInfo:
    """With the defaults that depend on the machine."""
    real = os.path.realpath(settings.paths.host_root) == "/"
    usual_root = os.path.dirname(settings.paths.plugin_dir) if real else ""
    return changed(
        settings.node,
        name=settings.node.name or socket.gethostname().lower(),
        kubelet_root=settings.node.kubelet_root or usual_root,
    )
