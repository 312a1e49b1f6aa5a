"""Finds the devices that the host's own traffic leaves by, from its routes."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from devwarden.workers.host import sysfs
from devwarden.workers.host.netdevs import CLASS, is_up
from devwarden.workers.host.routes import Hop, Purpose, RouteTables

# Every port of every Open vSwitch bridge lies beneath this netdev, and not beneath its bridge.
_OVS = "ovs-system"


class HostUse(Struct, frozen=True):
    """Names functions by their keys."""

    # These carry a default route of the main table. So does what lies beneath a bond, bridge or
    # VLAN that has one, and the PF of a VF or SF that has one.
    uplinks: tuple[str, ...] = ()
    # These have any other route, as a netdev does once the host has an address on it.
    routed: tuple[str, ...] = ()
    # This names the soft-RoCE HCA that runs on each one's netdev. `Routes` leaves it empty.
    soft_hcas: dict[str, str] = {}
    # This names the netdev of each one that has had a default route in any table, and is still up.
    # With BGP unnumbered or DHCP, nothing else marks an uplink while its peer is away.
    standby: dict[str, str] = {}


class Routes:
    """Reads the routing tables, and remembers the uplinks while their routes are away."""

    def __init__(
        self,
        tree: sysfs.Tree,
        key_of: Callable[[str], str],
        uplinks: tuple[str, ...] = (),
        carriers: Iterable[str] = (),
    ) -> None:
        """`key_of` takes the resolved folder of a netdev's device. The rest is from a memo."""
        self._tree, self._uplinks, self._key_of = tree, uplinks, key_of
        self._tables = RouteTables(tree)
        self._last: tuple[list[Hop], HostUse] = [], HostUse()
        # These are the host's paths of the devices that have had a default route.
        self.carriers = tuple(carriers)

    def read(self) -> HostUse:
        """Walk sysfs only after a change, since a bridge can have a port for every VF and pod."""
        if (hops := self._tables.read()) is not self._last[0]:
            self._last = hops, self._trace(hops)
        return self._last[1]

    def _trace(self, hops: list[Hop]) -> HostUse:
        netdevs: dict[Purpose, set[str]] = defaultdict(set)
        for purpose, netdev in hops:
            netdevs[purpose].add(netdev)
        default, of_tables = self._beneath(netdevs["default"]), self._beneath(netdevs["table"])
        # Any netdev that is up hears advertisements, so those count only if nothing else does.
        main = default if netdevs["default"] else self._beneath(netdevs["advertised"])
        # Each rail of an RDMA fabric may have a table of its own, and is no uplink for that.
        self._uplinks = self._with_pfs(main) or self._uplinks
        routed = self._devices(netdevs["other"] | netdevs["advertised"] | netdevs["table"])
        standby = self._standby(default | of_tables, is_booting=not (main or of_tables))
        return HostUse(self._uplinks, self._keys(routed), standby=standby)

    def _standby(self, carriers: set[str], *, is_booting: bool) -> dict[str, str]:
        """Forget a carrier once its netdev is down, but not early in a boot, when all are."""
        known = carriers.union(map(self._tree.path, self.carriers))
        up = {device: netdev for device in sorted(known) if (netdev := _netdev_that_is_up(device))}
        kept = known if is_booting else carriers.union(up)
        self.carriers = tuple(sorted(device.removeprefix(self._tree.prefix) for device in kept))
        return {key: netdev for device, netdev in up.items() if (key := self._key_of(device))}

    def _beneath(self, netdevs: set[str]) -> set[str]:
        """Return the devices of these netdevs, and of all that they are built on."""
        found = sorted(netdevs - {"lo", "*"})
        for name in found:
            entries = sysfs.names(self._tree.path(f"{CLASS}/{name}"))
            lower = [each.removeprefix("lower_") for each in entries if each.startswith("lower_")]
            if not lower and "device" not in entries:
                lower = [_OVS]
            found += (each for each in lower if each not in found)
        return self._devices(found)

    def _devices(self, netdevs: Iterable[str]) -> set[str]:
        # Most routes lead to pods' virtual netdevs, which one call rules out.
        links = (self._tree.path(f"{CLASS}/{name}/device") for name in netdevs)
        return {sysfs.follow(link) for link in links if sysfs.exists(link)} - {""}

    def _with_pfs(self, devices: set[str]) -> tuple[str, ...]:
        functions = set(map(sysfs.pci_function, devices)) - {""}
        pfs = (sysfs.link_target(f"{each}/physfn") or each for each in functions)
        return self._keys(devices.union(pfs))

    def _keys(self, devices: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(map(self._key_of, devices)) - {""}))


def _netdev_that_is_up(device: str) -> str:
    return next((n for n in sysfs.names(f"{device}/net") if is_up(f"{device}/net/{n}")), "")
