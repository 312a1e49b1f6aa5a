"""YAML and JSON as a tree that knows its lines, and in which every scalar stays text.

A loader's own guessing would read the CPU list 010 as 8 and the PCI ID 1e10 as a float.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from devwarden.proto.documents import BadFile, did_you_mean

MAX_VALUES = 50_000
MAX_DEPTH = 20
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True)
class Item:
    path: str
    line: int
    # Its key, or that of the list that it is in.
    name: str
    value: "str | list[Item] | dict[str, Item] | None"

    def error(self, wrong: str) -> BadFile:
        return BadFile(self.path, f"{self.name}: {wrong}" if self.name else wrong, self.line)

    def table(self) -> "dict[str, Item]":
        if not isinstance(self.value, dict | None):
            raise self.error("expected keys with values (key: value) here")
        return self.value or {}

    def get(self, key: str) -> "Item":
        """The key in any letter case, as Go programs read it. Without it, an empty item."""
        for name, item in self.table().items():
            if name.lower() == key.lower():
                return item
        return Item(self.path, self.line, key, None)

    def others(self, known: Iterable[str]) -> "list[Item]":
        lowered = {key.lower() for key in known}
        return [item for name, item in self.table().items() if name.lower() not in lowered]

    def items(self) -> "list[Item]":
        """A lone value counts as a list of one."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]

    def text(self) -> str:
        if not isinstance(self.value, str | None):
            raise self.error("expected a single value here")
        return (self.value or "").strip()

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def number(self) -> int:
        text = self.text().removesuffix(".0")
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise self.error(f"expected a whole number, not {self.text()[:40]!r}")
        return int(text)

    def choice(self, *choices: str) -> str:
        """One of the choices, in any letter case. The first is the default."""
        text = self.text()
        for choice in choices:
            if text.lower() in ("", choice.lower()):
                return choice
        raise self.error(f"{text[:40]!r} is unknown; {did_you_mean(text[:40], choices)}")

    def flag(self) -> bool:
        return self.choice("false", "true", "no", "yes") in ("true", "yes")

    def plain(self) -> object:
        """The same as lists, dicts and text."""
        if isinstance(self.value, dict):
            return {name: item.plain() for name, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value


class _Builder:
    def __init__(self, path: str, events: Iterator[Any]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str, tuple[Item, int]] = {}
        self._count = 0

    def documents(self) -> Iterator[Item]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._item(event, "", 0)

    def _until(self, end: type[yaml.Event]) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _item(self, event: Any, name: str, depth: int, line: int = 0) -> Item:
        line = line or event.start_mark.line + 1
        before = self._count
        self._count += 1
        value: str | list[Item] | dict[str, Item] | None
        if depth > MAX_DEPTH:
            raise BadFile(self._path, f"is nested more than {MAX_DEPTH} deep", line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise BadFile(self._path, f"the alias *{event.anchor} is not defined above", line)
            target, size = self._anchors[event.anchor]
            value = target.value
            self._count += size
        elif isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.value.lower() in ("", "~", "null")
            value = None if null else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._item(e, name, depth + 1) for e in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
        if self._count > MAX_VALUES:
            wrong = f"holds over {MAX_VALUES} values once its aliases are expanded"
            raise BadFile(self._path, wrong, line)
        item = Item(self._path, line, name, value)
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = item, self._count - before
        return item

    def _mapping(self, depth: int) -> dict[str, Item]:
        merged: dict[str, Item] = {}
        own: dict[str, Item] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._item(event, "", depth)
            item = self._item(next(self._events), key.text(), depth, key.line)
            if item.name == "<<":
                for source in item.items():
                    merged = source.table() | merged
            elif own.setdefault(item.name, item) is not item:
                raise item.error(f"is given twice, first on line {own[item.name].line}")
        return merged | own


def render(plain: object) -> str:
    """Text that `parse` reads back as the same values."""
    return yaml.safe_dump(plain, sort_keys=False)


def parse(path: str, text: str) -> Item:
    """The file's one document. Blank documents around it do not count."""
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
    try:
        events = iter(yaml.parse(text, Loader=_Loader))
        found = [item for item in _Builder(path, events).documents() if item.value is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        began = error.context_mark
        context = f" ({error.context} from line {began.line + 1})" if began else ""
        if "".join(text.split("\n")[line - 1 : line]).lstrip(" ").startswith("\t"):
            context = "; indent with spaces, not tabs"
        raise BadFile(path, f"is not valid YAML or JSON: {error.problem}{context}", line) from None
    except yaml.YAMLError as error:
        raise BadFile(path, f"is not valid YAML or JSON: {str(error).splitlines()[0]}") from None
    if not found:
        raise BadFile(path, "is empty", 1)
    if len(found) > 1:
        raise found[1].error("a second document starts here; keep one to a file")
    return found[0]
