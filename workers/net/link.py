"""Reads and judges the link of one physical function, through which its VFs and SFs send."""

from collections.abc import Iterator

from msgspec import Struct

from devwarden.proto.settings import LinkRules
from devwarden.workers.adapter import link_rules
from devwarden.workers.adapter.link_rules import PortHistory
from devwarden.workers.host import netdevs, sysfs
from devwarden.workers.runtime.health import HealthFinding

# The rate and the PCIe link's width enter the driver and the card. They are read as the link comes
# up, and then once in this many readings.
_MEASURE_EVERY = 8


class Link(Struct, frozen=True):
    has_driver: bool = True
    # This is the netdev that tells of the link. With none in sight, nothing is known of it.
    netdev: str = ""
    is_up: bool = False
    # The netdev is down on purpose, which says nothing of the cable.
    switched_off: bool = False
    # This is the Gb/s that it last had, or 0.
    rate: float = 0.0
    # The pair holds the PCIe lanes in use and the most that both ends have; 0 means unknown.
    lanes: tuple[int, int] = (0, 0)
    history: PortHistory = PortHistory()

    def lack(self, *, is_own: bool) -> Iterator[HealthFinding]:
        """Say if there is no link. A CNI raises a PF's own netdev only after Allocate."""
        if self.is_up or not self.netdev or (self.switched_off and is_own):
            return
        if self.switched_off:
            # With some drivers a VF works on meanwhile, so its holder may be doing well.
            text = f"its PF's netdev is down: ip link set {self.netdev} up"
            yield HealthFinding("fail", text, "inspect", False)
        else:
            text = f"{self._name(is_own)} has no link: check the cable and the switch port"
            yield HealthFinding("fail", text, "inspect", True)

    def findings(self, rules: LinkRules, *, is_own: bool) -> Iterator[HealthFinding]:
        """Yield what else is wrong, for the PF itself or for one of its VFs or SFs."""
        if not (self.has_driver or is_own):
            # A VF that has outlived its PF's driver may well work on, as an accelerator's does.
            yield HealthFinding("fail", "its PF has no driver; see `dmesg`", "inspect", False)
        yield from link_rules.flap_findings(self._name(is_own), self.history, rules)
        if self.is_up:
            yield from link_rules.rate_findings(self._name(is_own), self.rate, rules)
        yield from link_rules.width_findings(*self.lanes, rules)

    def _name(self, is_own: bool) -> str:
        return f"its netdev {self.netdev}" if is_own else f"its PF's netdev {self.netdev}"


class LinkWatch:
    """Follows one PF. A poll reads one file for each of its ports while nothing changes."""

    def __init__(self, pf: str, lister: netdevs.Lister, history: PortHistory) -> None:
        self.link = Link(history=history)
        self.ifindexes: set[int] = set()
        self._pf, self._lister = pf, lister
        self._folders: list[str] = []
        self._states: list[str] = []
        self._readings = 0

    def has_changed(self, now: float) -> bool:
        return now >= self.link.history.held_until or self._read_states() != self._states

    def read(self, rules: LinkRules, now: float) -> None:
        last, name = self.link, self._find_netdevs()
        self._states = self._read_states()
        pairs = zip(self._folders, self._states, strict=True)
        up = [folder for folder, state in pairs if state not in netdevs.NO_LINK]
        switched_off = bool(name) and not up and not any(map(netdevs.is_up, self._folders))
        if switched_off and netdevs.link_layer(self._pf, [name]) == ("InfiniBand",):
            name = ""  # An InfiniBand port has its link whether or not IPoIB is in use.
        rate, lanes = last.rate, last.lanes
        self._readings = self._readings + 1 if last.is_up else 0
        if up and self._readings % _MEASURE_EVERY == 0:
            speed, lanes = sysfs.read(f"{up[0]}/speed"), sysfs.lanes(self._pf)
            rate = int(speed) / 1000 if speed.isdigit() and len(speed) < 9 else rate
        # A netdev that is switched off, or goes into a pod, has not flapped.
        history = PortHistory()
        if name and not switched_off:
            history = link_rules.damp(last.history, bool(up), 0, rules.flaps, now)
        has_driver = bool(sysfs.link_name(f"{self._pf}/driver"))
        self.link = Link(has_driver, name, bool(up), switched_off, rate, lanes, history)

    def _find_netdevs(self) -> str:
        """Find the netdevs that tell of the link, and return the name of the first."""
        names = self._lister.of(self._pf)
        self._folders = [f"{self._pf}/net/{name}" for name in names]
        # Only in switchdev mode do VFs send through the bond that their PF is in.
        bond = netdevs.bond_of(self._folders[0]) if names else ""
        if bond and self._lister.has_representors(self._pf):
            names, self._folders = (bond,), [f"{self._folders[0]}/master"]
        self.ifindexes = netdevs.ifindexes(self._folders)
        return names[0] if names else ""

    def _read_states(self) -> list[str]:
        return [sysfs.read(f"{folder}/operstate") for folder in self._folders]
