"""The node at one moment, as the decisions see it."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from devwarden.proto.devices import REMEDIES, Remedy
from devwarden.proto.evictions import Eviction
from devwarden.proto.messages import Evict
from devwarden.proto.repair_orders import Result, Target
from devwarden.proto.settings import Repair
from devwarden.proto.text import first_few
from devwarden.supervisor.observers.repair.state import Pod

# A fault with one of these remedies does not pass by itself.
LASTING: tuple[Remedy, ...] = ("reset", "reboot", "replace")


class Fault(Struct, frozen=True):
    """A device's worker has found this fault. A trouble of the worker itself is never one."""

    key: str
    text: str
    remedy: Remedy
    useless: bool
    # These pods have that very device, and could be given another in its place.
    pods: tuple[Pod, ...] = ()
    drained: bool = False

    @property
    def label(self) -> str:
        """Return what tells faults apart. One that gets worse is a new one, and must last again."""
        return f"{self.key} {self.remedy}{' useless' * self.useless}"

    @property
    def summary(self) -> str:
        """Return the text without its advice, which is for a person and not for repair."""
        return self.text.partition("; ")[0]

    @property
    def needs_repair(self) -> bool:
        return self.useless or self.remedy in ("reset", "reboot")


def worst(faults: Iterable[Fault]) -> Fault:
    return max(faults, key=lambda fault: (REMEDIES.index(fault.remedy), fault.useless))


class Card(Struct, frozen=True):
    """A card is what one reset acts on: a PCI function, with its VFs, instances or partitions."""

    name: str
    keys: tuple[str, ...]
    serial: str = ""
    # These are its served devices.
    targets: tuple[Target, ...] = ()
    # Its reset also hits these cards.
    peers: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    # These have any part of it, or may have.
    holders: tuple[Pod, ...] = ()
    # Some part of it is drained.
    drained: bool = False
    # Its worker does not answer, so only its faults that cannot pass are known.
    blind: bool = False
    gone: bool = False
    # These ports have never had a link. That needs no repair, but passes no test.
    unplugged: tuple[Fault, ...] = ()


class Node(Struct, frozen=True):
    # The first is on repair's own clock, and the second is Unix time.
    now: float
    wall: float
    boot_id: str
    # No other decision has this, so the IDs of orders and events start with it.
    token: str
    settings: Repair
    # This has the cards that have a fault, a repair or a test, and their peers, by address.
    cards: Mapping[str, Card]
    # Each fault has lasted since this time, by its label.
    onsets: dict[str, float]
    paused: bool = False
    # Every worker has reported, so a card or a fault that is not here has really gone.
    settled: bool = True
    # This says why a card that shows no holder may still have one.
    doubt: str = ""
    # These have come of the last decision's orders, evictions and probes. A probe gives its fault.
    results: Mapping[str, Result] = {}
    evictions: Mapping[Evict, Eviction] = {}
    probes: Mapping[str, str] = {}
    # The repair service has said this of whether each device can be reset.
    checks: Mapping[Target, Result] = {}
    # A command waits for the tests with these IDs.
    awaited: frozenset[str] = frozenset()

    @property
    def stopped(self) -> str:
        """Return what every repair waits for, or ""."""
        if self.settings.mode != "on":
            return '[repair] mode = "on"'
        return "`devwarden repair resume`" if self.paused else ""

    def holders(self, addresses: Iterable[str]) -> tuple[Pod, ...]:
        cards = (self.cards[address] for address in addresses if address in self.cards)
        return tuple(sorted({pod for card in cards for pod in card.holders}))

    def drained(self, addresses: Iterable[str]) -> str:
        """Return the name of one of these cards that is drained, or ""."""
        cards = (self.cards[address] for address in addresses if address in self.cards)
        return next((card.name for card in cards if card.drained), "")


def listed(things: Iterable[object]) -> str:
    return first_few(list(dict.fromkeys(map(str, things))), 4)
