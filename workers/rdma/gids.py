"""RoCE v2 GIDs: the addresses of a port, which the kernel derives from its netdevs' addresses."""

from collections.abc import Collection, Iterable, Iterator
from ipaddress import IPv6Address

from msgspec import Struct

from devwarden.workers.host import netdevs, sysfs


class Gid(Struct, frozen=True):
    port: int
    index: int
    address: str
    netdev: str

    @property
    def routable(self) -> bool:
        return not self.address.startswith(("fe80:", "169.254."))

    def __str__(self) -> str:
        return f"{self.index}: {self.address} on {self.netdev}"


def read(tree: sysfs.Tree, folder: str, port: int, indexes: Iterable[int]) -> Iterator[Gid]:
    """Yield the v2 entries whose netdev is on the host. The kernel answers these from memory."""
    for index in indexes:
        digits = sysfs.read(f"{folder}/gids/{index}").replace(":", "")
        if len(digits) != 32 or not digits.strip("0"):
            continue
        if sysfs.read(f"{folder}/gid_attrs/types/{index}") != "RoCE v2":
            continue
        netdev = sysfs.read(f"{folder}/gid_attrs/ndevs/{index}")
        if netdev and tree.exists(f"{netdevs.CLASS}/{netdev}"):
            address = IPv6Address(bytes.fromhex(digits))
            yield Gid(port, index, str(address.ipv4_mapped or address), netdev)


def common_index(gids: Collection[Gid], ports: Iterable[int], own: Collection[str]) -> int | None:
    """Return the GID index that a job should use, or None unless all these ports agree on it.

    An address on one of the HCA's `own` netdevs comes before a VLAN's, and IPv4 before IPv6.
    """

    def best(port: int) -> int | None:
        usable = [gid for gid in gids if gid.port == port and gid.routable]
        usable.sort(key=lambda gid: (gid.netdev not in own, ":" in gid.address, gid.index))
        return usable[0].index if usable else None

    indexes = set(map(best, ports))
    return indexes.pop() if len(indexes) == 1 else None
