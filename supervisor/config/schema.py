"""Turns parsed TOML into the settings' dataclasses, with errors that name the key."""

import dataclasses
import os
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from devwarden.proto.documents import did_you_mean
from devwarden.proto.settings import PathName, PciId, pci_id

_WANTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


class BadKey(Exception):
    def __init__(self, key: str, wrong: str) -> None:
        super().__init__(f"{key}: {wrong}" if key else wrong)


def build(kind: Any, value: Any, key: str = "", folder: str = ".") -> Any:
    """`value` as a `kind`. Relative paths start from `folder`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return build(arguments[0], value, key, folder)
    if origin is tuple:
        values = value if isinstance(value, list) else [value]
        keys = [f"{key}[{n + 1}]" for n in range(len(values))] if len(values) > 1 else [key]
        return tuple(build(arguments[0], v, k, folder) for v, k in zip(values, keys, strict=False))
    if origin is dict or dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise BadKey(key, "expected one table, written [like.this] or { like = this }")
        if origin is dict:
            return {k: build(arguments[1], v, f"{key}.{k}", folder) for k, v in value.items()}
        return _table(kind, value, key, folder)
    try:
        return _scalar(kind, value, folder)
    except ValueError as error:
        raise BadKey(key, str(error)) from None


def _table(kind: Any, table: dict[str, Any], key: str, folder: str) -> Any:
    kinds = {field.name: field.type for field in dataclasses.fields(kind)}
    built = {}
    for name, value in table.items():
        path = f"{key}.{name}" if key else name
        if name not in kinds:
            raise BadKey(path, f"unknown key; {did_you_mean(name, kinds)}")
        built[name] = build(kinds[name], value, path, folder)
    try:
        return kind(**built)
    except ValueError as error:
        raise BadKey(key, str(error)) from None


def _scalar(kind: Any, value: Any, folder: str) -> Any:
    if get_origin(kind) is Literal:
        word = str(value).strip().lower()
        if word not in get_args(kind):
            raise ValueError(f"{value!r} is unknown; {did_you_mean(word, get_args(kind))}")
        return word
    plain, *limits = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    if plain is str and isinstance(value, int):
        value = str(value).lower()  # A label or an ID written bare.
    elif isinstance(value, str):
        value = value.strip()
    with suppress(msgspec.ValidationError):
        value = msgspec.convert(value, kind, strict=False)
        if kind == PciId:
            return pci_id(value)
        if kind == PathName and value:
            if "\0" in value:
                raise ValueError("a path cannot hold a NUL character")
            return os.path.abspath(os.path.join(folder, value))
        return value
    wanted = _WANTED[plain]
    for limit in limits:
        wanted += f" from {limit.ge}" if limit.ge is not None else ""
        wanted += f" to {limit.le}" if limit.le is not None else ""
    raise ValueError(f"expected {wanted}, not {str(value)[:60]!r}")
