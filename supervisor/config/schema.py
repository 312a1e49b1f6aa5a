"""This module turns parsed TOML into settings, and msgspec's errors into plain words."""

import os
import re
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from devwarden.proto.files.documents import did_you_mean
from devwarden.proto.settings import Argument, PathName, PciId, Table, pci_id
from devwarden.supervisor.config.toml_file import Hex

T = TypeVar("T", bound=Table)
_WANTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
# `os.makedirs` recurses once for each folder.
_MAX_PATH_DEPTH = 500
_ONE_TABLE = "expected one table, written [like.this] or { like = this }"


class BadKey(Exception):
    """Its text names the key, and what is wrong with it."""

    def __init__(self, key: str, wrong: str) -> None:
        super().__init__(f"{key}: {wrong}" if key else wrong)


def field_types(table: type[Table]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(table)}


def changed(table: T, **values: Any) -> T:
    """Return a copy with other values. It is built anew, so that the table's checks run."""
    return type(table)(**msgspec.structs.asdict(table) | values)


def convert(kind: Any, value: Any, key: str = "", folder: str = ".") -> Any:
    """Return `value` as a `kind`. Relative paths start from `folder`."""
    speller = _Speller(folder)
    try:
        return msgspec.convert(speller.respell(kind, value, key, "$"), kind, strict=False)
    except msgspec.ValidationError as error:
        message, path = re.findall(r"^(.*?)(?: - at `(\$[^`]*)`)?$", str(error), re.S)[0]
        key, kind, value = speller.written[path or "$"]
        raise _explained(key, kind, value, message) from None


class _Speller:
    """This class brings the loose spellings that people use into the one that msgspec takes."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # This maps msgspec's path to the key as the user knows it, its type, and what was written.
        self.written: dict[str, tuple[str, Any, Any]] = {}

    def respell(self, kind: Any, value: Any, key: str, path: str) -> Any:
        if get_origin(kind) in (Union, UnionType):
            kind = get_args(kind)[0]
        self.written[path] = key, kind, value
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is tuple:
            values = value if isinstance(value, list) else [value]
            keys = [f"{key}[{n + 1}]" if len(values) > 1 else key for n in range(len(values))]
            return [
                self.respell(arguments[0], each, keys[n], f"{path}[{n}]")
                for n, each in enumerate(values)
            ]
        if isinstance(value, dict) and origin is dict:
            # Each entry is converted alone, since msgspec's errors do not name a dict's keys.
            return {
                k: convert(arguments[1], v, f"{key}.{k}", self._folder) for k, v in value.items()
            }
        if _is_table(kind):
            if not isinstance(value, dict):
                raise BadKey(key, _ONE_TABLE)
            kinds = field_types(kind)
            return value | {
                name: self.respell(kinds[name], value[name], _child(key, name), f"{path}.{name}")
                for name in value
                if name in kinds
            }
        try:
            return self._scalar(kind, value)
        except ValueError as error:
            raise BadKey(key, str(error)) from None

    def _scalar(self, kind: Any, value: Any) -> Any:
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
            value = os.path.abspath(os.path.join(self._folder, value.removeprefix("unix://")))
            if value.count("/") > _MAX_PATH_DEPTH:
                raise ValueError(f"a path cannot be over {_MAX_PATH_DEPTH} folders deep")
        return pci_id(value) if kind == PciId else value


def _explained(key: str, kind: Any, value: Any, message: str) -> BadKey:
    if get_origin(kind) is Literal:
        guess = did_you_mean(str(value).strip(), get_args(kind))
        return BadKey(key, f"{value!r} is unknown; {guess}")
    if _plain(kind) in _WANTED:
        wanted = _WANTED[_plain(kind)]
        for limit in get_args(kind)[1:]:
            wanted += f" from {limit.ge}" if limit.ge is not None else ""
            wanted += f" to {limit.le}" if limit.le is not None else ""
        return BadKey(key, f"expected {wanted}, not {str(value)[:60]!r}")
    if not isinstance(value, dict):
        return BadKey(key, _ONE_TABLE)
    kinds = field_types(kind)
    if unknown := [name for name in value if name not in kinds]:
        return BadKey(_child(key, unknown[0]), f"unknown key; {did_you_mean(unknown[0], kinds)}")
    return BadKey(key, message)  # The table's own `__post_init__` has raised it.


def _plain(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Table)


def _child(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name
