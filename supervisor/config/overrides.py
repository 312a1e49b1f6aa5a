"""This module lays flags, variables and the files that flags name over the settings."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from devwarden.proto.flags import (
    FLAG_DEFAULTS,
    FLAG_FILES,
    FLAGS,
    VARIABLES,
    FlagFile,
    variables_of,
)
from devwarden.proto.settings import Settings
from devwarden.supervisor.config.schema import BadKey, convert, field_types


class Given(NamedTuple):
    value: str
    source: str


def given(flags: Mapping[str, Any], name: str) -> Given | None:
    if flags.get(name) is not None:
        return Given(flags[name], "--" + name.replace("_", "-"))
    for variable in variables_of(name):
        if os.environ.get(variable):
            return Given(os.environ[variable], variable)
    return None


def apply(settings: Settings, flags: Mapping[str, Any], text_of: Callable[[str], str]) -> Settings:
    """A flag beats a variable, which beats a flag's file, which beats the TOML."""
    by_table: dict[str, dict[str, Given]] = {}
    for name, form in FLAG_FILES.items():
        if file := given(flags, name):
            by_table[form.table] = _parse(file.value, text_of(file.value), form)
    for name, key in ({name: flag.key for name, flag in FLAGS.items()} | VARIABLES).items():
        table, _, field = key.partition(".")
        value = given(flags, name) if key else None
        if value and (name in FLAGS or table in by_table or getattr(settings, table)):
            by_table.setdefault(table, {})[field] = value
    for name, values in by_table.items():
        settings = _overridden(settings, name, values)
    return settings


def _overridden(settings: Settings, name: str, values: Mapping[str, Given]) -> Settings:
    tables = getattr(settings, name) or convert(
        field_types(Settings)[name], FLAG_DEFAULTS.get(name, {})
    )
    table = tables[0] if isinstance(tables, tuple) else tables
    for key, (text, source) in values.items():
        value = convert(field_types(type(table))[key], text, source)
        try:
            table = replace(table, **{key: value})
        except ValueError as error:
            raise BadKey(source, str(error)) from None
    try:
        changed = (table, *tables[1:]) if isinstance(tables, tuple) else table
        return replace(settings, **{name: changed})
    except ValueError as error:
        raise BadKey(", ".join(each.source for each in values.values()), str(error)) from None


def _parse(path: str, text: str, form: FlagFile) -> dict[str, Given]:
    from devwarden.proto.files import yamltree

    document = yamltree.parse(path, text)
    document.get("version").choice(*form.versions)
    flags = document.get("flags")
    for item in document.others(("version", "flags")) + flags.others(form.keys):
        raise item.error(f"is not supported; the file takes flags.{' and flags.'.join(form.keys)}")
    items = {ours: flags.get(theirs) for theirs, ours in form.keys.items()}
    return {k: Given(i.text(), f"{path}:{i.line}: {i.name}") for k, i in items.items() if i.text()}
