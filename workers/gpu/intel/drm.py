"""DRM cards in sysfs. Nothing here opens a device node, which would wake a sleeping card."""

import os
import re

from msgspec import Struct

from devwarden.proto.devices import DeviceNode, Grant, Skipped, natural
from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import Tree

_CARD = re.compile(r"card[0-9]+")
_BY_PATH = "/dev/dri/by-path"


class Card(Struct, frozen=True):
    """One DRM card. It is stored in the scanner's memo."""

    name: str
    # The key is the PCI address, or the name of a card that is not on PCI.
    key: str
    # These are the resolved folders of the card's parent, and of the PCI function at or above it.
    device: str
    function: str
    driver: str
    vendor: str
    device_id: str

    @property
    def pci_address(self) -> str:
        return self.key if sysfs.PCI_ADDRESS.fullmatch(self.key) else ""


def cards(tree: Tree) -> list[Card]:
    """List the cards. The PCI core answers `vendor` and `device`, so this enters no driver."""
    folder = tree.path("/sys/class/drm")
    names = sorted(filter(_CARD.fullmatch, sysfs.names(folder)), key=natural)
    return [card for name in names if (card := _card(name, f"{folder}/{name}/device"))]


def _card(name: str, link: str) -> Card | None:
    """Read a card, or return None if it comes or goes meanwhile: half could pass for another."""
    if not (device := sysfs.follow(link)):
        return None
    on_pci = sysfs.pci_function(device)
    # A firmware framebuffer or a USB display also lies under a PCI function, and is not that card.
    if not re.fullmatch(r"(/virtio[0-9]+)?", device.removeprefix(on_pci)):
        on_pci = ""
    function = on_pci or device
    card = Card(
        name=name,
        key=os.path.basename(on_pci) or name,
        device=device,
        function=function,
        driver=sysfs.link_name(f"{device}/driver"),
        vendor=sysfs.hex_id(f"{function}/vendor"),
        device_id=sysfs.hex_id(f"{function}/device"),
    )
    return card if sysfs.exists(link) else None


def own_nodes(card: Card) -> tuple[str, ...]:
    """Return the paths as sysfs names them, which udev may have yet to create."""
    names = sysfs.names(f"{card.device}/drm")
    return tuple(f"/dev/dri/{name}" for name in names if not name.startswith("controlD"))


def skipped(card: Card, reason: str) -> Skipped:
    return Skipped(card.name, card.key, reason, False, card.pci_address, own_nodes(card))


def grant(tree: Tree, card: Card) -> Grant:
    nodes = list(filter(tree.exists, own_nodes(card)))
    links = (f"{_BY_PATH}/{name}" for name in sysfs.names(tree.path(_BY_PATH)))
    # A link's name proves nothing: a stale one would bring another card's node into the container.
    targets = {link: sysfs.link_target(tree.path(link)).removeprefix(tree.prefix) for link in links}
    own_links = (link for link, target in targets.items() if target in nodes)
    return Grant(tuple(map(DeviceNode, nodes)), tuple(own_links))


def in_survivability_mode(function: str) -> bool:
    return sysfs.exists(f"{function}/survivability_mode")
