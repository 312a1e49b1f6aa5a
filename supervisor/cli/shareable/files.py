"""This module writes the config's files anew, from only the keys and values that devwarden reads.

What was wrong with a file stays wrong in its copy, so that a replay serves the same devices.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from devwarden.proto.files import yamltree
from devwarden.proto.files.documents import NO_BREAK_SPACE, BadFile, closest
from devwarden.proto.kinds.entry import ConfigFile, Entries, Format
from devwarden.proto.text import LEFT_OUT

# No reader takes this, as none took the file that it stands for.
UNREADABLE = f"# {LEFT_OUT}: the file could not be read, or has another format.\n"

_XML = {"numaid": r"-1|\d{1,4}", "busid": r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"}


def _value(text: str, pattern: str) -> str:
    return text if re.fullmatch(f"{pattern}|", text.strip(), re.I) else LEFT_OUT


def _pruned(value: object, form: Format, file: ConfigFile) -> Any:
    if isinstance(value, list):
        return [_pruned(each, form, file) for each in value]
    if isinstance(value, str) and isinstance(form, str):
        return _value(value, form)
    if not isinstance(value, dict) or isinstance(form, str):
        return value and LEFT_OUT
    kept = {}
    for number, (key, each) in enumerate(value.items(), 1):
        if isinstance(form, Entries):
            entry = _pruned(each, form.format, file)
            kept[form.name(key, entry, number)] = entry
        elif own := next((known for known in form if known.lower() == key.lower()), ""):
            kept.setdefault(own, _pruned(each, form[own], file))
        else:
            # The readers pass over an unknown key unless it is set, or looks like a typo.
            meant = closest(key, form, cutoff=0.7)
            unknown = f"{meant}?" if meant else f"{LEFT_OUT} {number}"
            kept[unknown] = _pruned(each, file.unknown_values, file)
    return kept


class Redactor:
    """This class filters users' files, and keeps only the labels that their selectors use."""

    def __init__(self) -> None:
        self._used_labels: set[str] = set()

    def file(self, text: str, file: ConfigFile) -> str:
        with suppress(BadFile):
            document = _pruned(yamltree.parse("", text).plain(), file.format, file)
            if isinstance(document, dict) and not document.keys().isdisjoint(file.format):
                if isinstance(selector := document.get("nodeSelector"), dict):
                    self._used_labels.update(selector)
                return yamltree.render(document)
        return UNREADABLE

    def labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        """Let one label stand for all unused ones, since a node with none takes any lone file."""
        used = self._used_labels
        return dict((k, v) if k in used else (LEFT_OUT, LEFT_OUT) for k, v in labels.items())


def topology(text: str) -> str:
    """Keep the elements that place devices, and their two attributes."""
    if "<!DOCTYPE" in text:
        return UNREADABLE
    try:
        root = ElementTree.fromstring(text.replace(NO_BREAK_SPACE, " ").lstrip())
        for element in root.iter():
            written = element.attrib
            element.attrib = {k: _value(written[k], _XML[k]) for k in _XML if k in written}
            tag = element.tag.rpartition("}")[2]
            element.tag = tag if tag in ("system", "cpu", "pci") else "left-out"
            element.text = element.tail = None
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"
    except (ElementTree.ParseError, RecursionError):
        return UNREADABLE
