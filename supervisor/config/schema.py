"""This module turns parsed TOML into settings, and says in plain words what is wrong with it."""

import os
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from devwarden.proto.files.documents import did_you_mean
from devwarden.proto.settings import Argument, PathName, PciId, Table, pci_id
from devwarden.supervisor.config.toml_file import Hex

_WANTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
# `os.makedirs` recurses once for each folder.
_MAX_PATH_DEPTH = 500


class BadKey(Exception):
    """Its text names the key, and what is wrong with it."""

    def __init__(self, key: str, wrong: str) -> None:
        super().__init__(f"{key}: {wrong}" if key else wrong)


def field_types(table: type[Table]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(table)}


def convert(declared: Any, value: Any, key: str = "", folder: str = ".", old: Any = None) -> Any:
    """Return `value` as the `declared` type. Relative paths start from `folder`.

    It is laid over what earlier files have made `old`: keys replace, and [[tables]] add up.
    """
    # The only unions are those with None.
    kind = get_args(declared)[0] if get_origin(declared) in (Union, UnionType) else declared
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is tuple:
        values = value if isinstance(value, list) else [value]
        new = tuple(
            convert(arguments[0], each, f"{key}[{number}]" if len(values) > 1 else key, folder)
            for number, each in enumerate(values, 1)
        )
        return old + new if old and new and _is_table(arguments[0]) else new
    if (origin is dict or _is_table(kind)) and not isinstance(value, dict):
        raise BadKey(key, "expected one table, written [like.this] or { like = this }")
    if origin is dict:
        entries = {k: convert(arguments[1], v, f"{key}.{k}", folder) for k, v in value.items()}
        return (old or {}) | entries
    try:
        if _is_table(kind):
            return _table(kind, value, key, folder, old)
        return msgspec.convert(_respelled(kind, value, folder), declared, strict=False)
    except msgspec.ValidationError:
        raise BadKey(key, _expectation(kind, value)) from None
    except ValueError as error:
        raise BadKey(key, str(error)) from None


def _table(kind: Any, written: dict[str, Any], key: str, folder: str, old: Table | None) -> Any:
    """Build the table. Its own checks raise ValueError."""
    kinds, fields = field_types(kind), msgspec.structs.asdict(old) if old else {}
    for name, value in written.items():
        child = f"{key}.{name}" if key else name
        if name not in kinds:
            raise BadKey(child, f"unknown key; {did_you_mean(name, kinds)}")
        fields[name] = convert(kinds[name], value, child, folder, fields.get(name))
    return kind(**fields)


def _respelled(kind: Any, value: Any, folder: str) -> Any:
    """Bring the loose spellings that people use into the one that msgspec takes."""
    if get_origin(kind) is Literal:
        return str(value).strip().lower()
    if _plain(kind) is str and isinstance(value, int):
        # The user has written a label or an ID without quotes.
        value = value.written if isinstance(value, Hex) else str(value).lower()
    if not isinstance(value, str):
        return int(value) if isinstance(value, Hex) else value
    value = value if kind == Argument else value.strip()
    if kind == PathName and "\0" in value:
        raise ValueError("a path cannot hold a NUL character")
    if kind == PathName and value:
        # The kubelet's config and crictl write a socket's path as a URL.
        value = os.path.abspath(os.path.join(folder, value.removeprefix("unix://")))
        if value.count("/") > _MAX_PATH_DEPTH:
            raise ValueError(f"a path cannot be over {_MAX_PATH_DEPTH} folders deep")
    return pci_id(value) if kind == PciId else value


def _expectation(kind: Any, value: Any) -> str:
    """Say what should stand in the place of a value that msgspec has refused."""
    # Only text is quoted, and true and false are spelled as in TOML.
    shown = repr(value[:60]) if isinstance(value, str) else str(value)[:60]
    shown = shown.lower() if isinstance(value, bool) else shown
    if get_origin(kind) is Literal:
        # A false is no typo, and the keyword that looks most like it is "fail".
        is_word = isinstance(value, str) and value.strip().lower() != "false"
        return (
            f"{shown} is unknown; {did_you_mean(value.strip() if is_word else '', get_args(kind))}"
        )
    wanted = _WANTED[_plain(kind)]
    for limit in get_args(kind)[1:]:
        wanted += f" from {limit.ge}" if limit.ge is not None else ""
        wanted += f" to {limit.le}" if limit.le is not None else ""
    return f"expected {wanted}, not {shown}"


def _plain(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Table)
