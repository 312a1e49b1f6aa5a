"""The netdevs of an adapter's functions, as sysfs shows them in the host's network namespace."""

import re
from collections.abc import Iterable

from devwarden.workers.host import sysfs

CLASS = "/sys/class/net"
# These are values of `operstate`.
NO_LINK = ("down", "lowerlayerdown")
_IFF_UP = 1
# This value of `addr_assign_type` means that the address is neither random nor set by anyone.
_PERMANENT = "0"
# The keys are values of a netdev's `type` file.
_LINK_LAYERS = {"1": "Ethernet", "32": "InfiniBand"}
# This matches a representor's `phys_port_name`, such as pf0vf3 or c1pf0sf8. The uplink's is p0.
_REPRESENTOR = re.compile(r"(c\d+)?pf\d+((vf|sf)\d+)?")
# sriov-cni and ib-sriov-cni give a netdev such a name just before they move it.
_IN_TRANSIT = re.compile(r"(temp_|vfdev)\d+")


class Lister:
    """Lists netdevs. It remembers the representors, since asking takes the kernel's RTNL lock."""

    def __init__(self) -> None:
        # This is keyed by folder, then by name and inode.
        self._is_representor: dict[str, dict[tuple[str, int], bool]] = {}

    def of(self, device: str) -> tuple[str, ...]:
        """Return the device's own netdevs, without representors or any on the way into a pod."""
        own = (name for (name, _), other in self._scan(device).items() if not other)
        return tuple(name for name in own if not _IN_TRANSIT.fullmatch(name))

    def has_representors(self, device: str) -> bool:
        return any(self._scan(device).values())

    def _scan(self, device: str) -> dict[tuple[str, int], bool]:
        folder = f"{device}/net"
        entries = sysfs.entries(folder) if device else []
        if len(entries) < 2:
            return dict.fromkeys(entries, False)
        last = self._is_representor.get(folder, {})
        self._is_representor[folder] = found = {
            entry: last[entry] if entry in last else _is_representor(f"{folder}/{entry[0]}")
            for entry in entries
        }
        return found


def _is_representor(netdev: str) -> bool:
    return bool(_REPRESENTOR.fullmatch(sysfs.read(f"{netdev}/phys_port_name")))


def link_layer(device: str, names: Iterable[str]) -> tuple[str, ...]:
    """Return the link layer of the first of a device's netdevs that shows one, or nothing."""
    types = (sysfs.read(f"{device}/net/{name}/type") for name in names)
    return tuple(filter(None, map(_LINK_LAYERS.get, types)))[:1]


def burned_in_address(device: str, names: tuple[str, ...]) -> str:
    """Return the address that the maker gave a device's only netdev, or "" if it has another."""
    if len(names) != 1 or sysfs.read(f"{device}/net/{names[0]}/addr_assign_type") != _PERMANENT:
        return ""
    octets = sysfs.read(f"{device}/net/{names[0]}/address").split(":")
    # An IPoIB address ends in the port's GUID, which is its MAC with two more octets in the middle.
    return ":".join(octets[-8:][:3] + octets[-3:]) if len(octets) >= 6 else ""


def bond_of(netdev: str) -> str:
    """Return the bond that the netdev in this folder is in, or "". A bridge or VRF gives ""."""
    return (
        sysfs.link_name(f"{netdev}/master") if sysfs.is_folder(f"{netdev}/master/bonding") else ""
    )


def is_up(netdev: str) -> bool:
    """Return whether the netdev is visible and switched on, as by `ip link set up`."""
    flags = sysfs.read(f"{netdev}/flags")
    return bool(int(flags, 16) & _IFF_UP) if flags else sysfs.is_folder(netdev)


def ifindexes(folders: Iterable[str]) -> set[int]:
    texts = (sysfs.read(f"{netdev}/ifindex") for netdev in folders)
    return {int(text) for text in texts if text.isdigit()}


def has_no_link(netdev: str) -> bool:
    return sysfs.read(f"{netdev}/operstate") in NO_LINK
