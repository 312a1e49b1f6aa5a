"""This module follows the cards' nodes, and knows which allocations they no longer match."""

from devwarden.proto.devices import Grant, numbered
from devwarden.supervisor.allocations.allocation import Allocation, Key, Share
from devwarden.supervisor.allocations.claim import ClaimedDevice
from devwarden.supervisor.allocations.events import CardsSeen
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.nodes import Mismatch, mismatch
from devwarden.supervisor.inventory.sources import Sources


class Renumbering:
    """This class compares an allocation again only when it, or any card's nodes, have changed."""

    def __init__(self, allocations: Allocations, sources: Sources) -> None:
        self.runtime_ignores_cdi = False
        self.mismatches: dict[Key, Mismatch] = {}
        # Each pod, by UID, may have these nodes that its cards no longer have. A pod whose start
        # was not seen is among them, even with none.
        self.former_nodes: dict[str, tuple[str, ...]] = {}
        self._allocations = allocations
        self._sources = sources
        # These allocations were found right, and stay so while `_inputs` is the same.
        self._right: dict[Key, Allocation] = {}
        self._inputs: object = None
        self._version = -1

    @property
    def stamp(self) -> object:
        """Return a value that changes whenever `is_gone` or `is_stale` may have changed."""
        return self._sources.version, set(self._sources.unsettled)

    def is_gone(self, device: ClaimedDevice) -> bool:
        """Return whether a claim's device that no resource lists is of no more use to it."""
        if device.stale:
            # A reboot makes every device stale, and its worker may be about to list it.
            return not self._sources.is_still_finding(device.kind)
        return self._sources.lacks(device.kind, device.share)

    def is_stale_in_claim(self, device: ClaimedDevice) -> bool:
        """An administrator's claim is for the card, however that is divided."""
        owners = self._sources.node_owners()
        is_lost = not device.choice.admin and owners.is_redivided(device.share)
        return is_lost or self.is_stale(device.kind, device.share, device.grant)

    def is_stale(self, kind: str, share: Share, grant: Grant) -> bool:
        """Return whether the grant may lead to another card than that of the share, or to none."""
        nodes, owners = numbered(grant.nodes), self._sources.node_owners()
        if owners.needed_nodes({share.key}) - nodes:
            return True
        return bool(nodes) and (
            self._sources.lacks(kind, share)
            or any(owners.other_owners(nodes, share.cards))
            or any(owners.moves(nodes, share.cards))
            or any(owners.lost_nodes(nodes, {share.key}))
            or any(owners.foreign_names(grant.env, share.cards))
            or any(owners.lost_names(grant.env, share.cards))
        )

    def compare(self) -> None:
        """Bring `mismatches` and `former_nodes` up to date."""
        record, unsettled = self._allocations, self._sources.unsettled
        started = record.kubelet_has_started
        inputs = self._sources.node_owners(), set(unsettled), self.runtime_ignores_cdi, started
        if (inputs, record.version) == (self._inputs, self._version):
            return
        known = self._right if inputs == self._inputs else {}
        self._right, self.mismatches, self.former_nodes = {}, {}, {}
        for key, allocation in record.everything().items():
            if known.get(key) is allocation:
                self._right[key] = allocation
            else:
                self._compare(key, allocation, is_settled=not unsettled)
        self._inputs, self._version = inputs, record.version

    def _compare(self, key: Key, allocation: Allocation, *, is_settled: bool) -> None:
        record, owners = self._allocations, self._sources.node_owners()
        found = mismatch(
            allocation, owners, self._sources.lacks, runtime_ignores_cdi=self.runtime_ignores_cdi
        )
        own = owners.nodes_of(allocation.cards)
        record.apply(CardsSeen(key, own, is_valid=is_settled and not (found and found.void)))
        allocation = record.get(key)
        former = set(allocation.started_with) - own if own else set()
        in_question = bool(former) or (allocation.start_unseen and is_settled)
        if in_question and allocation.pod_uid:
            earlier = self.former_nodes.get(allocation.pod_uid, ())
            self.former_nodes[allocation.pod_uid] = tuple(sorted(former.union(earlier)))
        if found:
            self.mismatches[key] = found
        elif not in_question:
            self._right[key] = allocation
