"""Reading sysfs. Any attribute can be missing, and any read can enter a driver and hang."""

import os
import re
from collections.abc import Iterable

from devwarden.proto.devices import Location
from devwarden.workers.host import capture

PCI_ADDRESS = re.compile(r"[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_ROOT_COMPLEX = re.compile(r"pci[0-9a-f]{4,5}:[0-9a-f]{2}")


class Tree:
    """The host's `sys/` and `dev/`. Paths are strings: pathlib would cost more than the reads."""

    def __init__(self, root: str) -> None:
        self.prefix = os.path.realpath(root).rstrip("/")
        # Kernel events and drivers describe what the tree shows only if it is the real root.
        self.real = not self.prefix

    def path(self, host_path: str) -> str:
        return self.prefix + host_path

    def exists(self, host_path: str) -> bool:
        return exists(self.prefix + host_path)


def _noted(path: str, data: bytes | None = None, names: Iterable[str] = ()) -> str:
    """Tell the recorder of `devwarden report` about a read. It decides which paths it keeps."""
    if capture.recorder:
        capture.recorder.note(path, data, names)
    return path


def exists(path: str) -> bool:
    return os.path.exists(_noted(path))


def is_folder(path: str) -> bool:
    return os.path.isdir(_noted(path))


def follow(link: str) -> str:
    """Return where a path leads in the end, or ""."""
    try:
        return os.path.realpath(_noted(link), strict=True)
    except OSError:
        return ""


def read_bytes(path: str, most: int) -> bytes:
    """Read up to `most` bytes, or raise OSError. Binary and /proc files give a page at a time."""
    with open(_noted(path), "rb", buffering=0) as file:
        data = b""
        while len(data) < most and (more := file.read(most - len(data))):
            data += more
    _noted(path, data)
    return data


def read_strictly(path: str) -> str:
    fd = os.open(_noted(path), os.O_RDONLY)
    try:
        data = os.read(fd, 1 << 16)
    finally:
        os.close(fd)
    _noted(path, data)
    return data.decode(errors="replace").strip("\0 \t\r\n")


def read(path: str) -> str:
    """Return the attribute's text, or "" if it cannot be read."""
    try:
        return read_strictly(path)
    except OSError:
        return ""


def names(folder: str) -> list[str]:
    try:
        found = sorted(os.listdir(folder))
    except OSError:
        return []
    _noted(folder, names=found)
    return found


def entries(folder: str) -> list[tuple[str, int]]:
    """List names with their inodes, which tell an entry from a later one of the same name."""
    try:
        with os.scandir(folder) as found:
            listed = sorted((entry.name, entry.inode()) for entry in found)
    except OSError:
        return []
    _noted(folder, names=(name for name, _ in listed))
    return listed


def link_target(path: str) -> str:
    """Return where one link leads, or "". The folder that holds it must already be resolved."""
    try:
        return os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(_noted(path))))
    except OSError:
        return ""


def link_name(path: str) -> str:
    """Return the last part of a link's target, such as a driver's name, or ""."""
    try:
        return os.path.basename(os.readlink(_noted(path)).rstrip("/"))
    except OSError:
        return ""


def pci_function(device: str) -> str:
    """Return the folder of the PCI function at or above a device's resolved folder, or ""."""
    while device not in ("", "/") and not PCI_ADDRESS.fullmatch(os.path.basename(device)):
        device = os.path.dirname(device)
    return device.rstrip("/")


def pcie_path(function: str) -> tuple[str, ...]:
    """Return the root complex, the bridges and the function, from its resolved folder."""
    parts = function.split("/")
    roots = [n for n, part in enumerate(parts) if _ROOT_COMPLEX.fullmatch(part)]
    return tuple(parts[roots[0] :]) if roots else ()


def location(function: str) -> Location:
    """Return where a PCI function sits. A VF takes its PF's place."""
    pf = link_target(f"{function}/physfn")
    return Location(numa_node(function), pcie_path(pf or function), os.path.basename(pf))


def lanes(function: str) -> tuple[int, int]:
    """Return a PCIe link's width, and the most that both its ends can do. 0 means unknown."""

    def width(path: str) -> int:
        # A virtual machine shows 0, 63 or 255.
        return int(text) if (text := read(path)) in ("1", "2", "4", "8", "12", "16", "32") else 0

    if not (most := width(f"{function}/max_link_width")):
        return 0, 0
    slot = width(f"{os.path.dirname(function)}/max_link_width")
    return width(f"{function}/current_link_width"), min(most, slot or most)


def hex_id(path: str) -> str:
    """Read a PCI `vendor` or `device` attribute, spelt as the settings spell it."""
    return read(path).lower().removeprefix("0x")


def numa_node(device: str) -> int | None:
    """Return the NUMA node, or None if the kernel says -1, which as a hint would match no node."""
    text = read(f"{device}/numa_node")
    return int(text) if text.isdigit() else None
