"""This module copies the settings, their files and the state, as a replay needs them."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

import msgspec
import tomlkit
from msgspec.structs import replace

from devwarden.proto.facts import Fact, NodeLabels
from devwarden.proto.files.documents import BadFile, find_files, read_text
from devwarden.proto.jobs import KUBE_MEMO
from devwarden.proto.kinds import KINDS, with_default_tables
from devwarden.proto.kinds.entry import ConfigFile
from devwarden.proto.settings import Cdi, Control, Hook, Metrics, NodeInfo, Paths, Settings, Table
from devwarden.proto.text import LEFT_OUT
from devwarden.supervisor.cli.replay import CONFIG
from devwarden.supervisor.cli.shareable import files
from devwarden.supervisor.cli.shareable.texts import DEVICE_WORKER
from devwarden.supervisor.system.state_files import read_boot_id

# A report keeps the text of these keys, and of those that the kinds list. It always keeps numbers,
# flags and choices.
_TEXT_KEYS: dict[type[Table], str] = {
    Paths: "state_dir",
    NodeInfo: "name labels kubelet_root topology_file",
    Cdi: "dir cri_socket",
    Metrics: "textfile",
    Hook: "command",
    Control: "group",
}


def texts(written: Settings, facts: Iterable[Fact], state_dir: str) -> dict[str, str]:
    """Return the content of each file, by its name in the archive. This may block."""
    found = {"proc/sys/kernel/random/boot_id": read_boot_id(written.paths.host_root) + "\n"}
    # A table must be written to move its files, and any one table turns the other kinds off.
    settings, redact = with_default_tables(written), files.Redactor()
    for file in (file for kind in KINDS.values() for file in kind.files):
        copies = {name: redact.file(_read(path), file) for name, path in _copies(file, written)}
        found |= copies
        table = getattr(settings, file.table)
        if table and not (copies or getattr(written, file.table)):
            table = None  # A replay would take the lack of files for a fault.
        elif table and file.paths(settings):
            table = replace(table, **{file.key: (f"{file.folder}/*",) if file.folder else file.key})
        settings = replace(settings, **{file.table: table})
    node = settings.node
    if node.topology_file:
        found["config/topology.xml"] = files.topology(_read(node.topology_file))
        node = replace(node, topology_file="topology.xml")
    fetched = next((fact.labels or {} for fact in facts if isinstance(fact, NodeLabels)), {})
    settings = replace(
        settings,
        paths=Paths(state_dir="../state"),
        node=replace(node, labels=redact.labels(fetched | node.labels)),
        # A replay talks to no API server.
        cluster=None,
        dra=None,
        hooks=tuple(replace(hook, command=_command(*hook.command)) for hook in settings.hooks),
    )
    return found | _state(state_dir, redact) | {CONFIG: tomlkit.dumps(_written(settings))}


def _read(path: str) -> str:
    with suppress(BadFile):
        return read_text(path)
    return ""


def _copies(file: ConfigFile, settings: Settings) -> list[tuple[str, str]]:
    """Return the name in the archive and the path of each file that a setting names."""
    if not file.folder:
        return [(f"config/{file.key}", path) for path in file.paths(settings)]
    with suppress(BadFile):
        paths = enumerate(sorted({p for glob in file.paths(settings) for p in find_files(glob)}))
        return [(f"config/{file.folder}/{n:04}-{os.path.basename(p)}", p) for n, p in paths]
    return []


def _command(program: str, *arguments: str) -> tuple[str, ...]:
    """Keep the program only if it is a file, since it may otherwise be a whole command line."""
    return (program if os.path.isfile(program) else f"/{LEFT_OUT}", *[LEFT_OUT] * bool(arguments))


def _written(value: Any) -> Any:
    """Return the settings as a user would write them: without the defaults."""
    if isinstance(value, Table):
        lists = _TEXT_KEYS, *(kind.text_keys for kind in KINDS.values())
        listed = [key for each in lists for key in each.get(type(value), "").split()]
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


def _state(folder: str, redact: files.Redactor) -> dict[str, str]:
    found = {}
    for name in ("drains.json", "memos.json"):
        with suppress(OSError, ValueError, KeyError), open(f"{folder}/{name}", "rb") as file:
            stored = json.load(file)
            if name == "memos.json":
                stored["data"] = {
                    unit: memo | {"value": value}
                    for unit, memo in stored["data"].items()
                    if (value := _memo(unit, memo["value"], redact))
                }
            found[f"state/{name}"] = json.dumps(stored)
    return found


def _memo(unit: str, value: Any, redact: files.Redactor) -> Any:
    """Return what a replay needs of a unit's memo, or None."""
    for kind in KINDS.values():
        if unit == kind.unit and kind.redact_memo and isinstance(value, dict):
            with suppress(KeyError):  # An earlier release may have stored less.
                return kind.redact_memo(value, redact)
    return value if re.fullmatch(DEVICE_WORKER, unit) and unit != KUBE_MEMO else None
