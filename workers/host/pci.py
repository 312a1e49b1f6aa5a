"""Reads the PCI bus, which shows a card whether or not it has a driver."""

import os
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from devwarden.proto.devices import Skipped
from devwarden.proto.problems import Problem
from devwarden.workers.host import capture, sysfs

DEVICES = "/sys/bus/pci/devices"
NO_DRIVER = "no driver is bound to it; see the kernel log"
MELLANOX = "15b3"
_DISPLAY_CLASS = "03"
_CONNECTX_DMA = "2100"
# This is the ID of the extended capability for Access Control Services, and its three bits that
# keep traffic from turning round in a switch: request redirect, completion redirect and egress.
_ACS, _ACS_REDIRECTS = 0x0D, 0b101100
_FIRST_EXTENDED = 0x100
# These tags start the parts of Vital Product Data that hold the name and the read-only keywords.
_VPD_NAME, _VPD_READ_ONLY = 0x82, 0x90
# The bus may have thousands of VFs, so it is listed only once in this many polls.
_RELIST = 10


class Bus:
    """Finds the physical functions of some PCI classes. It reads each function only once."""

    def __init__(
        self, tree: sysfs.Tree, interval: float, classes: tuple[str, ...] = (_DISPLAY_CLASS,)
    ) -> None:
        """Each of `classes` is the start of a PCI class."""
        self._classes = classes
        self.folder = tree.path(DEVICES)
        self._period, self._list_at = _RELIST * interval, 0.0
        # This maps address and inode to class and vendor, or to None for a VF or another class.
        self._known: dict[tuple[str, int], tuple[str, str] | None] = {}
        self._gpus: dict[str, tuple[str, str]] = {}

    def gpus(self, *vendors: str) -> Iterator[tuple[str, str]]:
        """Yield the address and the folder of each of these vendors'. This seldom lists the bus."""
        if (now := time.monotonic()) >= self._list_at:
            self._list_at, self._gpus = now + self._period, self.scan()
        for address, (_, vendor) in self._gpus.items():
            if vendor in vendors and sysfs.is_folder(function := f"{self.folder}/{address}"):
                yield address, function

    def scan(self) -> dict[str, tuple[str, str]]:
        """List the bus now, and return each function's class and vendor by its address."""
        last, self._known = self._known, {}
        for entry in sysfs.entries(self.folder):
            if entry in last:
                ids = last[entry]
            elif kind := sysfs.hex_id(f"{self.folder}/{entry[0]}/class"):
                vendor = f"{self.folder}/{entry[0]}/vendor"
                ids = (kind, sysfs.hex_id(vendor)) if kind.startswith(self._classes) else None
            else:
                continue
            # The kernel lists a new VF a moment before it links it to its PF.
            is_vf = ids and sysfs.link_name(f"{self.folder}/{entry[0]}/physfn")
            self._known[entry] = None if is_vf else ids
        return {address: ids for (address, _), ids in self._known.items() if ids}


def unusable(what: str, cards: Iterable[Skipped]) -> Iterator[Problem]:
    for card in (card for card in cards if card.failed):
        yield Problem("device", f"cannot use the {what} at {card.key}: {card.reason}", card.key)


def is_stub(driver: str) -> bool:
    """Return whether the driver only keeps a card for a virtual machine."""
    return "vfio" in driver or driver in ("pci-stub", "pciback")


def reserved(function: str) -> str:
    """Return how the card is kept from its own driver on purpose, or ""."""
    if driver := sysfs.link_name(f"{function}/driver"):
        return f"it is bound to {driver}" if is_stub(driver) else ""
    override = sysfs.read(f"{function}/driver_override")
    return f"its driver_override is {override}" if is_stub(override) or override == "none" else ""


def binding(function: str) -> int:
    """Return a number that changes whenever a driver binds the function, or 0 if none is bound."""
    question = f"binding({os.path.basename(function)})"
    return capture.recorded(question, lambda: _inode(f"{function}/driver"))


def _inode(link: str) -> int:
    try:
        return os.lstat(link).st_ino
    except OSError:
        return 0


def asleep(function: str) -> bool:
    return sysfs.read(f"{function}/power/runtime_status") in ("suspended", "suspending", "resuming")


def off_the_bus(function: str) -> bool:
    """Return whether `config` reads all ones.

    The read wakes the card's bridge and may wake the card, so ask `asleep` first.
    """
    # A healthy VF reads all ones in its first four bytes, so read more than that.
    size = 16
    try:
        return sysfs.read_bytes(f"{function}/config", size) == b"\xff" * size
    except OSError:
        return False


def dma_functions(tree: sysfs.Tree) -> list[str]:
    """Return the resolved folders of the DMA functions that ConnectX cards have on Grace."""
    folder = tree.path(DEVICES)
    # Each is alone behind its bridge, which spares a look at most VFs.
    firsts = (f"{folder}/{name}" for name in sysfs.names(folder) if name.endswith(":00.0"))
    found = (each for each in firsts if sysfs.hex_id(f"{each}/device") == _CONNECTX_DMA)
    return [sysfs.follow(each) for each in found if sysfs.hex_id(f"{each}/vendor") == MELLANOX]


def vpd(function: str) -> bytes:
    """Return its Vital Product Data, or b"". The read enters the firmware."""
    with suppress(OSError):
        return sysfs.read_bytes(f"{function}/vpd", 1 << 15)
    return b""


def vpd_value(function: str, keyword: bytes) -> bytes:
    """Return a read-only value of its Vital Product Data, or b""."""
    with suppress(struct.error):
        data = vpd(function)
        tag, size = struct.unpack_from("<BH", data)
        if tag == _VPD_NAME:
            tag, size = struct.unpack_from("<BH", data := data[3 + size :])
        fields = data[3 : 3 + size] if tag == _VPD_READ_ONLY else b""
        while fields:
            name, size = struct.unpack_from("2sB", fields)
            if name == keyword:
                return fields[3 : 3 + size]
            fields = fields[3 + size :]
    return b""


def acs_redirects(port: str) -> bool | None:
    """Return whether a port sends peer-to-peer traffic upstream, or None if that cannot be read.

    Without CAP_SYS_ADMIN, the kernel shows only the first 64 bytes of `config`.
    """
    with suppress(OSError, struct.error):
        config, offset = sysfs.read_bytes(f"{port}/config", 4096), _FIRST_EXTENDED
        # A broken list of capabilities may go round in a circle.
        for _ in range(len(config) // 4):
            (header,) = struct.unpack_from("<I", config, offset)
            if header & 0xFFFF == _ACS:
                return bool(struct.unpack_from("<H", config, offset + 6)[0] & _ACS_REDIRECTS)
            if (offset := header >> 20 & 0xFFC) < _FIRST_EXTENDED:
                return False
    return None
