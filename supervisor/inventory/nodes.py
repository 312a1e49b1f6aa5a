"""This module compares the nodes that pods were given with those that their cards have now.

The kernel numbers nodes in the order in which it finds the cards, so a reboot or a driver reload
can give a pod's node to another card. The kubelet replays the old grant all the same.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from devwarden.proto.devices import Naming
from devwarden.proto.sriov_info import without_extra
from devwarden.supervisor.allocations.allocation import DIGITS, VENDOR, Allocation, Share


class Card(NamedTuple):
    """A card is a piece of hardware that the workers see, whether or not it is offered."""

    name: str
    key: str
    nodes: tuple[str, ...]
    naming: Naming
    # These are the keys of the devices that it now consists of, where that is known.
    parts: tuple[str, ...] | None
    is_offered: bool


class Mismatch(NamedTuple):
    """A mismatch says how an allocation has come to mean other hardware than it holds."""

    # It follows the holder's name in a sentence.
    wrong: str
    # Its containers have these nodes of cards that it does not hold. The keys are the cards'.
    reaches: dict[str, str]
    # The node has rebooted since, so the pod is not running and must not start with this grant.
    void: bool


class NodeOwners:
    """This class says which card has each numbered node, and each name, at one moment."""

    def __init__(self, by_unit: Mapping[str, Iterable[Card]], silent: Collection[str]) -> None:
        """A hung worker's card can still claim what another card has by now.

        Both cards are in dispute until that worker is among the `silent`, and then only its own.
        """
        # It says by key why the card's nodes may be another card's.
        self.disputes: dict[str, str] = {}
        self._cards: dict[str, Card] = {}
        self._nodes: dict[str, set[str]] = {}
        # A card is found here by each of its nodes, its name and its netdevs.
        self._owners: dict[str, list[Card]] = {}
        first_unit: dict[str, str] = {}
        for unit in sorted(by_unit, key=lambda unit: (unit in silent, unit)):
            for card in by_unit[unit]:
                self._cards.setdefault(card.key, card)
                self._nodes.setdefault(card.key, set()).update(card.nodes)
                for word in (card.name, *card.nodes, *card.naming.netdevs):
                    first = first_unit.setdefault(word, unit)
                    stands = unit not in silent or first in silent
                    # The parts of one card can share a node, and one worker reports them all.
                    if first != unit and word in card.nodes and word[-1] in DIGITS:
                        self._note_disputes(word, card, both_ways=stands)
                    if stands:
                        self._owners.setdefault(word, []).append(card)

    def _note_disputes(self, node: str, card: Card, *, both_ways: bool) -> None:
        for _, rival in self.other_owners([node], {card.key}):
            self.disputes.setdefault(card.key, f"{rival.name} is reported to have {node} too")
            if both_ways:
                self.disputes.setdefault(rival.key, f"{card.name} is reported to have {node} too")

    def nodes_of(self, keys: Iterable[str]) -> set[str]:
        return {node for key in keys for node in self._nodes.get(key, ())}

    def other_owners(self, words: Iterable[str], keys: set[str]) -> Iterator[tuple[str, Card]]:
        """Yield each node or name that belongs to a card outside `keys`, with that card."""
        for word in sorted(words):
            yield from ((word, c) for c in self._owners.get(word, ()) if c.key not in keys)

    def moves(self, nodes: set[str], keys: set[str]) -> Iterator[tuple[str, str]]:
        """Yield each of the nodes that these cards have under another number, with the new node.

        A node that is only missing has not moved, since its module may still be loading.
        """
        own = self.nodes_of(keys)
        new = {node.rstrip(DIGITS): node for node in sorted(own - nodes)}
        for node in sorted(nodes - own):
            if successor := new.get(node.rstrip(DIGITS)):
                yield node, successor

    def lost_nodes(self, nodes: set[str], keys: set[str]) -> list[str]:
        """Return the nodes that these cards will not get back under their present drivers."""
        own = self._present(keys)
        is_final = len(own) == len(keys) and all(card.naming.has_all_nodes for card in own)
        return sorted(nodes - self.nodes_of(keys)) if is_final else []

    def needed_nodes(self, keys: set[str]) -> set[str]:
        """Return the nodes without which these cards are of no use under their present drivers."""
        return self.nodes_of(card.key for card in self._present(keys) if card.naming.needs_nodes)

    def are_offered(self, keys: set[str]) -> bool:
        return all(card.is_offered for card in self._present(keys))

    def is_redivided(self, share: Share) -> bool:
        """Return whether the share's card is there, but is now divided in another way."""
        card = self._cards.get(share.part_of or share.key)
        return bool(card and card.parts is not None and share.key not in card.parts)

    def lost_ids(self, shares: Iterable[Share]) -> Iterator[tuple[str, str]]:
        """Yield each ID by which a CNI would no longer find its card, and the card's new one."""
        for share in shares:
            new = self._cards[share.key].naming.cni_id if share.key in self._cards else ""
            if new and new != share.id and new.rstrip(DIGITS) == share.id.rstrip(DIGITS):
                yield share.id, new

    def foreign_names(self, env: Mapping[str, str], keys: set[str]) -> Iterator[str]:
        """Yield each word in the variables that means another card than these.

        Another card's netdev counts only once these cards have theirs, under their lasting names.
        """
        own = self._present(keys)
        words = _words(env).difference(*(card.naming.netdevs for card in own))
        have_netdevs = any(card.naming.netdevs for card in own)
        for word, card in self.other_owners(words, keys):
            if have_netdevs or word not in card.naming.netdevs:
                yield word

    def lost_names(self, env: Mapping[str, str], keys: set[str]) -> Iterator[tuple[str, str]]:
        """Yield each name by which a library is to pick one of these cards, and the card's new one.

        udev may yet give a card with a provisional name its old one, unless that was the kernel's.
        """
        own = self._present(keys)
        for card in own:
            listed = set(env.get(card.naming.selector, "").removeprefix("=").split(",")) - {""}
            for name in () if card.name in listed else sorted(listed - {c.name for c in own}):
                if not card.naming.provisional or name.rstrip(DIGITS) == card.name.rstrip(DIGITS):
                    yield name, card.name

    def _present(self, keys: set[str]) -> list[Card]:
        return [self._cards[key] for key in sorted(keys) if key in self._cards]


def mismatch(
    allocation: Allocation,
    owners: NodeOwners,
    is_gone: Callable[[str, Share], bool],
    *,
    runtime_ignores_cdi: bool,
) -> Mismatch | None:
    """Return None while the grant is right. `is_gone` tells if a share's card has left the node."""
    cards, fixed = allocation.cards, allocation.fixed_nodes
    if not cards:
        return None
    reached = list(owners.other_owners(fixed.union(allocation.started_with), cards))
    reaches = {card.key: node for node, card in reached}
    taken = {node: f"has {node}, which is now {card.name}'s" for node, card in reached}
    # First comes what would be wrong even for a container that starts now.
    wrong = [text for node, text in taken.items() if node in fixed]
    wrong += (f"has {node}, but its card now has {new}" for node, new in owners.moves(fixed, cards))
    if allocation.api == "deviceplugin":
        # Of an IOMMU group's functions, only the one that has the ID is known to have its node.
        with_ids = {share.key for share in allocation.shares}
        # During a boot, a function that is left out may be about to get its driver or its HCA.
        may_follow = allocation.rebooted and not owners.are_offered(with_ids)
        dropped = [] if may_follow else owners.lost_nodes(fixed, with_ids)
        wrong += (f"has {node}, which its card no longer has" for node in dropped)
        # A grant that has no variables is not known, and a CDI name follows its card's nodes.
        if allocation.grant.env and not allocation.cdi_names:
            lacked = sorted(owners.needed_nodes(with_ids) - fixed)
            wrong += (f"lacks {node}, which its card now needs" for node in lacked)
        ids = owners.lost_ids(allocation.shares)
        wrong += (f"has the ID {old}, but its card is now {new}" for old, new in ids)
        named = owners.foreign_names(allocation.grant.env, cards)
        wrong += (f"has variables that name {word}, which is now another card" for word in named)
        names = owners.lost_names(allocation.grant.env, cards)
        wrong += (f"has variables that name {old}, but its card is now {new}" for old, new in names)
    if runtime_ignores_cdi and any(name.startswith(f"{VENDOR}/") for name in allocation.cdi_names):
        wrong.append("has CDI names, which the container runtime now ignores")
    # Elsewhere the ID of a card that has gone is Unhealthy, but a bundle's IDs name no card.
    members = (share for share in allocation.shares if share.sharing == "bundle")
    if allocation.rebooted and any(is_gone(allocation.kind, share) for share in members):
        lost = sorted(fixed - owners.nodes_of(cards))
        wrong += (f"has {node}, whose card has gone" for node in lost)
    void = allocation.rebooted and bool(wrong)
    wrong += taken.values()
    # After a reboot, the instances may be yet to be made. Until then their IDs are Unhealthy.
    if allocation.api == "deviceplugin" and not allocation.rebooted:
        lost = [share.key for share in allocation.shares if owners.is_redivided(share)]
        wrong += (f"has {key}, whose card is now divided in another way" for key in lost)
    return Mismatch(wrong[0], reaches, void) if wrong else None


def _words(env: Mapping[str, str]) -> set[str]:
    """Split the values into what could be a card's name, a netdev or a node's path.

    What the user has added is left out: it may well name another card, such as a VF's PF.
    """
    return set(re.findall(r"[\w./-]+", " ".join(without_extra(env).values())))
