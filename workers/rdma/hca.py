"""What an HCA is: the facts that select it and make up its grant, and seldom change."""

from typing import Literal

from msgspec import Struct

from devwarden.workers.rdma.gids import Gid

NODES = "/dev/infiniband"
RDMA_CM = f"{NODES}/rdma_cm"


class Hca(Struct, frozen=True):
    """Describes an RDMA device. The adapter's memo stores it, as sysfs hides one in a pod."""

    name: str
    key: str
    role: Literal["pf", "vf", "sf", "virtual"]
    # This is the device's sysfs folder, relative to the host root.
    device: str = ""
    pci: str = ""
    vendor: str = ""
    device_id: str = ""
    driver: str = ""
    numa: int | None = None
    # Only the ports that lead out of the card are listed.
    ports: tuple[int, ...] = ()
    link_layers: tuple[str, ...] = ()
    # These are its netdevs as last seen on the host, and the bonds that they belong to.
    netdevs: tuple[str, ...] = ()
    bonds: tuple[str, ...] = ()
    netdev_in_pod: bool = False
    # These describe the PF of a VF, an SF or soft-RoCE on a VF. A PF names itself.
    pf_pci: str = ""
    pf_netdevs: tuple[str, ...] = ()
    vf_index: int | None = None
    has_vfs: bool = False
    default_route: bool = False
    # These are device nodes' paths. `uverbs` is what sysfs names; the others are known to exist.
    uverbs: str = ""
    umads: tuple[str, ...] = ()
    issms: tuple[str, ...] = ()
    # This is the first partition key. It is read only if a rule selects by it.
    pkey: int | None = None
    # This is None if GIDs do not apply: the HCA is not RoCE, or its netdev is down or in a pod.
    gids: tuple[Gid, ...] | None = None
    # These netdevs of a RoCE HCA are visible on the host, and udev has finished naming them.
    named_netdevs: tuple[str, ...] = ()

    @property
    def is_vf_or_sf(self) -> bool:
        """Return whether this is a VF or SF, which has no cable and sends through a PF."""
        return self.role == "sf" or self.vf_index is not None

    @property
    def parent(self) -> str:
        return self.pf_pci if self.is_vf_or_sf else ""

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.uverbs, *self.umads, *self.issms)))

    @property
    def ethernet(self) -> bool:
        return "Ethernet" in self.link_layers

    @property
    def netdev_folders(self) -> list[str]:
        """Return host paths that go through the device, as another netdev may now have the name."""
        folder = f"{self.device}/net" if self.device else "/sys/class/net"
        return [f"{folder}/{name}" for name in self.netdevs]

    @property
    def unnamed(self) -> bool:
        """Return whether its name is unknown because it has been in a pod since it was found."""
        return self.name == self.key and self.role != "virtual"
