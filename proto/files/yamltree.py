"""Reads YAML and JSON as a tree that knows its lines, and in which every scalar stays text.

A loader's own guessing would read the CPU list 010 as 8 and the PCI ID 1e10 as a float.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any

import yaml
from yaml.composer import Composer

from devwarden.proto.files.documents import NO_BREAK_SPACE, Allowance, BadFile, did_you_mean

MAX_VALUES = 50_000
MAX_CHARACTERS = 4 << 20
MAX_DEPTH = 20
# JSON escapes an emoji as two halves, which YAML refuses. An escaped backslash starts no escape.
_ESCAPE = re.compile(r"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


class Item:
    """Wraps one YAML node, so that its errors name the file, the line and the key."""

    def __init__(self, path: str, line: int, name: str, node: yaml.Node | None) -> None:
        self.path = path
        self.line = line
        # This is its key, or that of the list that it is in.
        self.name = name
        self._node = node

    @cached_property
    def value(self) -> "str | list[Item] | dict[str, Item] | None":
        node = self._node
        if isinstance(node, yaml.SequenceNode):
            return [Item(self.path, _line(each), self.name, each) for each in node.value]
        if isinstance(node, yaml.MappingNode):
            own: dict[str, Item] = {}
            sources: list[Item] = []
            for key, value in node.value:
                name = Item(self.path, _line(key), "", key).text()
                item = own[name] = Item(self.path, _line(key), name, value)
                sources += item.items() if name == "<<" else ()
            own.pop("<<", None)
            merged = {k: v for source in reversed(sources) for k, v in source.table().items()}
            return merged | own
        if not isinstance(node, yaml.ScalarNode):
            return None
        text: str = node.value
        return None if not node.style and text.lower() in ("", "~", "null") else text

    @property
    def tag(self) -> str:
        """Return the type that is written before a value, such as "binary" for `!!binary`."""
        return self._node.tag.rpartition(":")[2] if self._node else ""

    @property
    def is_bare(self) -> bool:
        """Return whether it lacks quotes, so that other programs may take it for a number."""
        return isinstance(self._node, yaml.ScalarNode) and not self._node.style

    def error(self, wrong: str) -> BadFile:
        return BadFile(self.path, f"{self.name}: {wrong}" if self.name else wrong, self.line)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a ValueError into this item's error."""
        try:
            yield
        except ValueError as error:
            raise self.error(str(error)) from None

    def table(self) -> "dict[str, Item]":
        if not isinstance(self.value, dict | None):
            raise self.error("expected keys with values (key: value) here")
        return self.value or {}

    def get(self, key: str) -> "Item":
        """Find a key in any letter case, as Go programs do. A missing key gives an empty item."""
        for name, item in self.table().items():
            if name.lower() == key.lower():
                return item
        return Item(self.path, self.line, key, None)

    def others(self, known: Iterable[str]) -> "list[Item]":
        lowered = {key.lower() for key in known}
        return [item for name, item in self.table().items() if name.lower() not in lowered]

    def others_in_use(self, known: Iterable[str]) -> "list[Item]":
        """Return the keys that are not known, except those that are empty or false."""
        return [i for i in self.others(known) if i.value and str(i.value).lower() != "false"]

    def items(self) -> "list[Item]":
        """A lone value counts as a list of one."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]

    def text(self, *, strip: bool = True) -> str:
        if not isinstance(self.value, str | None):
            raise self.error("expected a single value here")
        text = self.value or ""
        return text.strip() if strip else text

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def number(self) -> int:
        text = self.text().removesuffix(".0")
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise self.error(f"expected a whole number, not {self.text()[:40]!r}")
        return int(text)

    def choice(self, *choices: str) -> str:
        """Return the choice that is written, in any letter case. The first is the default."""
        text = self.text()
        for choice in choices:
            if text.lower() in ("", choice.lower()):
                return choice
        raise self.error(f"{text[:40]!r} is unknown; {did_you_mean(text[:40], choices)}")

    def flag(self) -> bool:
        return self.choice("false", "true", "no", "yes") in ("true", "yes")

    def plain(self) -> object:
        """Return the value as lists, dicts and text."""
        if isinstance(self.value, dict):
            return {name: item.plain() for name, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value


def _line(node_or_event: Any) -> int:
    return int(node_or_event.start_mark.line) + 1


class _Loader(Composer, yaml.CBaseLoader):
    """Runs PyYAML's own composer on libyaml's parser, with limits.

    libyaml's composer has none, and deep nesting overflows its stack.
    """

    def __init__(self, text: str, path: str, shared: Allowance | None, repeats: bool) -> None:
        Composer.__init__(self)
        yaml.CBaseLoader.__init__(self, text)
        self._path = path
        self._depth = 0
        expanded = "once its aliases are expanded"
        self._values = Allowance(MAX_VALUES, f"holds over {{}} values {expanded}")
        self._characters = Allowance(MAX_CHARACTERS, f"holds over {{}} characters {expanded}")
        self._shared = shared
        self._repeats = repeats
        # This has each anchor's last complete node, and its expanded values and characters.
        self._anchored: dict[str, tuple[yaml.Node, int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        if self._depth > MAX_DEPTH:
            raise BadFile(self._path, f"is nested more than {MAX_DEPTH} deep", _line(event))
        if isinstance(event, yaml.AliasEvent):
            alias: Any = self.get_event()
            if alias.anchor not in self._anchored:
                wrong = f"the alias *{alias.anchor} is not defined above"
                raise BadFile(self._path, wrong, _line(event))
            node, values, characters = self._anchored[alias.anchor]
            self._add(values + 1, characters, event)
            return node
        values, characters = self._values.spent, self._characters.spent
        self._add(1, len(event.value) if isinstance(event, yaml.ScalarEvent) else 0, event)
        self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.ScalarNode) and str(event.tag).endswith(":str"):
            node.style = '"'  # `!!str` does what quotes do.
        if event.anchor:
            size = self._values.spent - values, self._characters.spent - characters
            self._anchored[event.anchor] = node, *size
        return node

    def _add(self, values: int, characters: int, event: yaml.Event) -> None:
        place = self._path, _line(event)
        self._values.spend(values, *place)
        self._characters.spend(characters, *place)
        if self._shared:
            self._shared.spend(values, *place)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first: dict[str, yaml.Node] = {}
        for key, _ in () if self._repeats else node.value:
            name = Item(self._path, _line(key), "", key).text()
            if name != "<<" and first.setdefault(name, key) is not key:
                wrong = f"{name}: is given twice, first on line {_line(first[name])}"
                raise BadFile(self._path, wrong, _line(key))
        return node


def render(plain: object) -> str:
    """Return text that `parse` reads back as the same values."""
    return yaml.safe_dump(plain, sort_keys=False)


def _json_as_yaml(text: str) -> str:
    """Spell out what only JSON allows: tabs for indentation, and an emoji escaped as two halves."""
    if not text.lstrip().startswith("{"):
        return text
    return _ESCAPE.sub(lambda p: json.loads(f'"{p[0]}"') if p[1] else p[0], text.replace("\t", " "))


def with_plain_layout(path: str, text: str) -> str:
    """Turn each no-break space into a space, except those between quotes.

    YAML takes one for a letter, so a line that is indented with them would start another key.
    """
    text = _json_as_yaml(text)
    spaced = text.replace(NO_BREAK_SPACE, " ")
    parse(path, spaced)  # The scanner has no limits of its own, so this must refuse a file first.
    characters = list(spaced)
    for token in yaml.scan(spaced, yaml.CBaseLoader):
        if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
            quoted = slice(token.start_mark.index, token.end_mark.index)
            characters[quoted] = text[quoted]
    return "".join(characters)


def parse(
    path: str, text: str, values: Allowance | None = None, *, like_kubelet: bool = False
) -> Item:
    """Return the file's one document. Blank documents around it do not count.

    `values` is a limit that this file shares with others. `like_kubelet`: later documents are
    passed over, the last of a repeated key counts, and a no-break space is never taken for a space.
    """
    text = _json_as_yaml(text)
    if NO_BREAK_SPACE in text and not like_kubelet:
        text = with_plain_layout(path, text)
    try:
        loader: Any = partial(_Loader, path=path, shared=values, repeats=like_kubelet)
        documents = (Item(path, _line(node), "", node) for node in yaml.compose_all(text, loader))
        filled = (item for item in documents if item.value is not None)
        found = list(islice(filled, 1 if like_kubelet else None))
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
