"""What an HCA is: the facts that select it and make up its grant, and seldom change."""

from typing import Literal

from msgspec import Struct

from devwarden.workers.rdma.gids import Gid

NODES = "/dev/infiniband"
RDMA_CM = f"{NODES}/rdma_cm"


class Hca(Struct, frozen=True):
    """One RDMA device. It is stored in the adapter's memo, since sysfs hides it while in a pod."""

    name: str
    key: str
    role: Literal["pf", "vf", "sf", "virtual"]
    # Beneath the host root.
    device: str = ""
    pci: str = ""
    vendor: str = ""
    device_id: str = ""
    driver: str = ""
    numa: int | None = None
    # Those that lead out of the card.
    ports: tuple[int, ...] = ()
    link_layers: tuple[str, ...] = ()
    # As last seen on the host, with the bonds that they belong to.
    netdevs: tuple[str, ...] = ()
    bonds: tuple[str, ...] = ()
    netdev_in_pod: bool = False
    # Of the PF, for a VF, an SF or soft-RoCE on a VF. A PF is its own.
    pf_pci: str = ""
    pf_netdevs: tuple[str, ...] = ()
    vf_index: int | None = None
    has_vfs: bool = False
    default_route: bool = False
    # Paths of device nodes. `uverbs` is as sysfs names it; the others exist.
    uverbs: str = ""
    umads: tuple[str, ...] = ()
    issms: tuple[str, ...] = ()
    # The first partition key. It is read only where a rule selects by it.
    pkey: int | None = None
    # None where there are none to speak of: it is not RoCE, or its netdev is down or in a pod.
    gids: tuple[Gid, ...] | None = None
    # Those of a RoCE HCA's netdevs that are in sight, and that udev has finished with.
    named_netdevs: tuple[str, ...] = ()

    @property
    def has_pf(self) -> bool:
        """It has no cable of its own, and sends through a PF."""
        return self.role == "sf" or self.vf_index is not None

    @property
    def parent(self) -> str:
        return self.pf_pci if self.has_pf else ""

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.uverbs, *self.umads, *self.issms)))

    @property
    def ethernet(self) -> bool:
        return "Ethernet" in self.link_layers

    @property
    def netdev_folders(self) -> list[str]:
        """Beneath the host root. By device, since another netdev may have the name by now."""
        folder = f"{self.device}/net" if self.device else "/sys/class/net"
        return [f"{folder}/{name}" for name in self.netdevs]

    @property
    def unnamed(self) -> bool:
        """It has been in a pod for as long as we have known it, and nothing tells its name."""
        return self.name == self.key and self.role != "virtual"
