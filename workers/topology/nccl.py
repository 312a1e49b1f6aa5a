"""NCCL's topology file: `<cpu numaid>` elements, with nested `<pci busid>` ones beneath them."""

import re
from xml.parsers import expat

from devwarden.proto.devices import Place
from devwarden.proto.files.documents import NO_BREAK_SPACE, Allowance, BadFile
from devwarden.workers.host.sysfs import PCI_ADDRESS

MAX_ELEMENTS = 20_000
MAX_DEPTH = 20


class _Reader:
    """Follows the parser through the file. Elements that place nothing are passed over."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.places: dict[str, Place] = {}
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = lambda _: self._open.pop()
        self.parser.StartDoctypeDeclHandler = self._doctype
        # For each open element, this holds the place that a device beneath it has, if any.
        self._open: list[Place | None] = []
        self._lines: dict[str, int] = {}
        self._elements = Allowance(MAX_ELEMENTS, "has over {} elements")

    def _error(self, wrong: str) -> BadFile:
        return BadFile(self.path, wrong, self.parser.CurrentLineNumber)

    def _doctype(self, *_: object) -> None:
        raise self._error("has a DOCTYPE, which a topology file has no use for")

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._elements.spend(1, self.path, self.parser.CurrentLineNumber)
        if len(self._open) >= MAX_DEPTH:
            raise self._error(f"is nested more than {MAX_DEPTH} deep")
        if not self._open and name != "system":
            raise self._error(f"starts with <{name[:40]}>, where NCCL's files have <system>")
        above = self._open[-1] if self._open else None
        if name == "cpu":
            above = Place(self._node(attributes.get("numaid", "").strip()))
        elif name == "pci":
            above = self._function(attributes.get("busid", "").strip().lower(), above)
        self._open.append(above)

    def _node(self, text: str) -> int | None:
        if not re.fullmatch(r"-1|[0-9]{1,4}", text):
            raise self._error(f"numaid: expected a NUMA node's number, not {text[:40]!r}")
        return None if text == "-1" else int(text)

    def _function(self, address: str, place: Place | None) -> Place:
        if not place:
            raise self._error("this <pci> is in no <cpu>")
        # NVIDIA's tools write the domain with eight digits.
        address = re.sub(r"^0{1,4}(?=[0-9a-f]{4,5}:)", "", address)
        if not PCI_ADDRESS.fullmatch(address):
            raise self._error(f"busid: expected one like 0000:3b:00.0, not {address[:40]!r}")
        if address in self._lines:
            raise self._error(f"{address} is given twice, first on line {self._lines[address]}")
        self.places[address], self._lines[address] = place, self.parser.CurrentLineNumber
        # The file has one element for a whole switch.
        return Place(place.numa, switches=(*place.switches, address))


def parse(path: str, text: str) -> dict[str, Place]:
    """Return the place of each PCI function, by its address."""
    # No value in this file can have a space, so a no-break space is always layout.
    reader, text = _Reader(path), text.replace(NO_BREAK_SPACE, " ")
    try:
        # The text is decoded already, and a declaration after a blank line would be an error.
        reader.parser.Parse(re.sub(r"^(\s*+)<\?xml[^>\n]*>", r"\1", text), True)
    except expat.ExpatError as error:
        wrong = f"is not valid XML: {expat.ErrorString(error.code)}"
        raise BadFile(path, wrong, error.lineno) from None
    if not reader.places:
        raise BadFile(path, "places no device: it has no <pci> element", 1)
    return reader.places
