"""This module loads the settings: the config file, its drop-ins, and then flags and variables."""

import os
import re
import socket
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.files.documents import MAX_BYTES, BadFile, find_files, read_text
from devwarden.proto.flags import DEFAULT_CONFIG
from devwarden.proto.kinds import KINDS
from devwarden.proto.settings import Paths, Settings, StaticPodSettings
from devwarden.supervisor.config import overrides, toml_file
from devwarden.supervisor.config.schema import BadKey, convert

# This limits all the TOML files together.
MAX_TOTAL_BYTES = 2 * MAX_BYTES
# This limits the settings as they are sent to a worker, with every default written out.
MAX_ENCODED_BYTES = 2 << 20


class ConfigError(Exception):
    """Its text names the file, flag or variable, and what is wrong."""


class ConfigFiles(Struct, frozen=True):
    """This class holds the texts of a config's files, by path. This is a stored format.

    A text that loads goes on loading in later releases, which parsed settings could not promise.
    """

    # It need not exist.
    main: str
    # The files are laid over each other in this order.
    toml: dict[str, str]
    named_by_flags: dict[str, str]


class Config(NamedTuple):
    settings: Settings
    files: ConfigFiles


def load(flags: Mapping[str, Any]) -> Settings:
    return read(flags).settings


def read(flags: Mapping[str, Any]) -> Config:
    texts: dict[str, str] = {}
    size = 0
    try:
        for path in _toml_paths(flags):
            texts[path] = toml_file.read(path)
            if (size := size + len(texts[path])) > MAX_TOTAL_BYTES:
                raise BadFile(path, f"takes the config over {MAX_TOTAL_BYTES >> 20} MiB in all")
        return _build(texts, {}, flags)
    except (BadFile, BadKey, ValueError) as error:
        raise ConfigError(error) from None


def rebuild(files: ConfigFiles, flags: Mapping[str, Any]) -> Config | None:
    """Load stored texts. Return None if they are another --config's, or a flag is at fault."""
    if files.main == _stored(main_path(flags)):
        toml = {path: toml_file.upgraded(text) for path, text in files.toml.items()}
        with suppress(BadFile, BadKey, ValueError):
            return _build(toml, files.named_by_flags, flags)
    return None


def salvage_paths(flags: Mapping[str, Any]) -> Paths:
    """Return [paths], from whatever can be read of a config that is refused."""
    paths = Paths()
    with suppress(BadFile):
        for file in _toml_paths(flags):
            for key, value in _written_paths(file):
                with suppress(BadKey):
                    paths = convert(Paths, {key: value}, folder=os.path.dirname(file), old=paths)
    given = ((name, overrides.given(flags, name)) for name in paths.__struct_fields__)
    return replace(paths, **{name: os.path.abspath(each.value) for name, each in given if each})


def require_host_root(paths: Paths) -> None:
    """Check the host root. `load` does not, since commands that ask the daemon need none."""
    if not os.path.isdir(paths.host_root):
        raise ConfigError(f"the host root {paths.host_root} is not a folder")


def main_path(flags: Mapping[str, Any]) -> str:
    named = overrides.given(flags, "config")
    return os.path.abspath(named.value if named else DEFAULT_CONFIG)


def _toml_paths(flags: Mapping[str, Any]) -> list[str]:
    main = main_path(flags)
    paths = [main] if overrides.given(flags, "config") or os.path.lexists(main) else []
    return paths + find_files(os.path.join(os.path.dirname(main), "conf.d", "*.toml"))


def _written_paths(path: str) -> Iterator[tuple[str, Any]]:
    """The file is cut before each header, so that a slip in one table does not hide the others."""
    with suppress(BadFile):
        for part in re.split(r"\n(?= *\[)", toml_file.upgraded(toml_file.read(path))):
            with suppress(KeyError, ValueError, AttributeError, RecursionError):
                yield from tomllib.loads(part)["paths"].items() if "paths" in part else ()


def _stored(path: str) -> str:
    """A path need not be UTF-8, and JSON must be."""
    return path.encode(errors="backslashreplace").decode()


def _build(toml: Mapping[str, str], known: Mapping[str, str], flags: Mapping[str, Any]) -> Config:
    """A file that a flag names is read now, unless its text is `known`."""
    named: dict[str, str] = {}

    def text_of(path: str) -> str:
        key = _stored(os.path.abspath(path))
        named[key] = known[key] if key in known else read_text(path)
        return named[key]

    settings, origins = _from_toml(toml)
    settings = _with_machines_defaults(overrides.apply(settings, flags, text_of))
    _require_needs(settings, origins)
    if len(repr(msgspec.to_builtins(settings))) > MAX_ENCODED_BYTES:
        limit = f"{MAX_ENCODED_BYTES >> 20} MiB"
        raise BadFile(main_path(flags), f"the settings take over {limit} with their defaults")
    texts = {_stored(path): text for path, text in toml.items()}
    return Config(settings, ConfigFiles(_stored(main_path(flags)), texts, named))


def _from_toml(texts: Mapping[str, str]) -> tuple[Settings, dict[str, str]]:
    """Return the settings, and the path of the first file that has each table."""
    settings, origins = Settings(), dict[str, str]()
    for path, text in texts.items():
        try:
            tables = toml_file.parse(path, text)
            settings = convert(Settings, tables, folder=os.path.dirname(path), old=settings)
        except (BadKey, ValueError) as error:
            raise BadFile(path, str(error)) from None
        for kind in settings.repair.commands.keys() - KINDS.keys() if settings.repair else ():
            wrong = f"{kind!r} is no kind of device (these are: {', '.join(KINDS)})"
            raise BadFile(path, f"repair.commands: {wrong}")
        origins = dict.fromkeys(tables, path) | origins
    return settings, origins


def _require_needs(settings: Settings, origins: Mapping[str, str]) -> None:
    """Refuse a table that lacks what it needs of another, once all sources are merged."""
    if (settings.cluster or settings.dra) and not settings.node.kubeconfig:
        table = "dra" if settings.dra else "cluster"
        fix = "set [node] kubeconfig, such as the kubelet's own"
        raise BadFile(origins[table], f"[{table}] needs the API server; {fix}")
    if settings.dra and not settings.node.kubelet_root:
        fix = "under another host root, set [node] kubelet_root"
        raise BadFile(origins["dra"], f"[dra] needs the kubelet's folder; {fix}")


def _with_machines_defaults(settings: Settings) -> Settings:
    real = settings.paths.is_real_root
    usual_root = os.path.dirname(settings.paths.plugin_dir) if real else ""
    node = replace(
        settings.node,
        name=settings.node.name or socket.gethostname().lower(),
        kubelet_root=settings.node.kubelet_root or usual_root,
    )
    static_pods = settings.static_pods or StaticPodSettings(enabled=real)
    return replace(settings, node=node, static_pods=static_pods)
