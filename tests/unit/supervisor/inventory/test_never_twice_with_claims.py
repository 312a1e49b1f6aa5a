"""The same state machine, with resources that move to DRA and back, and with claims.

The scheduler is as unhelpful as it can be: it gives out any device that it has ever been offered.
"""

from contextlib import suppress

import msgspec
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from msgspec.structs import replace

from devwarden.proto.claims import AllocatedClaim, Choice, ClaimRef, ClaimUser
from devwarden.proto.settings import Dra
from devwarden.supervisor.allocations.claim import Claim, by_choice
from devwarden.supervisor.allocations.events import (
    ClaimPrepared,
    ClaimUnprepared,
    KubeletClaimsRead,
)
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory import withholding
from devwarden.supervisor.inventory.routing import routed
from devwarden.supervisor.inventory.sources import UnitDevices
from devwarden.supervisor.kubelet.dra import decisions, kubelet_state, service
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.refusal import Refusal
from tests.kit import dra
from tests.unit.supervisor.inventory.test_never_twice import (
    Node,
    Use,
    overbooked,
    run,
    shares_a_node,
)

ROUTES = st.sampled_from([(), ("*",), ("a.io/a",), ("a.io/b", "a.io/memory")])


class NodeWithClaims(Node):
    def __init__(self):
        super().__init__()
        self.patterns, self.allocations = ["a.io/a"], None
        # The kubelet's record of claims, and the names that the scheduler has seen.
        self.prepared, self.ever_offered = {}, {}
        self.table = Dra()

    def start_daemon(self, stored):
        """The claims are lost with the holds, and when there are no holds."""
        claims = list(self.allocations.claims.values()) if stored else []
        self.stored_claims = msgspec.json.decode(msgspec.json.encode(claims), type=list[Claim])
        super().start_daemon(stored)

    def report(self):
        if self.stored_claims is not None:
            self.stored_claims = None
            self.read_kubelets_claims()
        super().report()

    def devices(self, card):
        return routed(UnitDevices("root", tuple(super().devices(card))), self.patterns).offers

    def refresh(self):
        super().refresh()
        self.catalog = Catalog(self.inventory.snapshots(), self.table)
        record, is_stale = self.allocations, self.inventory.renumbering.is_stale_in_claim
        renewals = [decisions.renewal(c, self.catalog, is_stale) for c in record.claims.values()]
        if any(list(map(record.apply, renewals))):
            return self.refresh()
        self.ever_offered |= {name: None for name, i in self.catalog.items.items() if not i.reason}

    def read_kubelets_claims(self):
        theirs = kubelet_state.parse(dra.kubelet_state(self.prepared).encode())
        self.allocations.apply(KubeletClaimsRead(theirs))

    def choice(self, offered):
        return Choice("r", offered)

    def decide_claim(self, name, devices, claims):
        """The claim that the daemon would record, and what its pod would really have."""
        ref, user = ClaimRef("default", name, f"uid-{name}"), ClaimUser(name, name, "main")
        allocated = AllocatedClaim(tuple(map(self.choice, devices)), (user,))
        claim, uses = decisions.prepare(ref, allocated, claims, self.catalog, "boot"), []
        for device in claim.devices:
            style, number = self.styles[device.resource.name]
            amount = number if style == "memory" else 1
            uses += (
                Use(name, device.resource, style, card, amount, self.nodes[card], by_name=True)
                for card in device.share.hardware
            )
        return claim, uses

    @precondition(lambda self: self.ever_offered)
    @rule(which=st.lists(st.integers(0, 20), min_size=1, max_size=2))
    def start_claim(self, which):
        names, name = list(self.ever_offered), f"claim{self.pods}"
        devices = dict.fromkeys(names[-1 - number % len(names)] for number in which)
        with suppress(Refusal):
            claim, uses = self.decide_claim(name, devices, self.allocations.claims)
            self.allocations.apply(ClaimPrepared(claim))
            self.prepared[name] = [name], service.encode(claim, "node", "/run").devices
            self.uses, self.pods = self.uses + uses, self.pods + 1
            self.refresh()

    @precondition(lambda self: self.prepared)
    @rule(which=st.integers(0, 9), stored=st.booleans())
    def end_claim(self, which, stored):
        """Where that is not stored, only the kubelet's record ends it."""
        name = list(self.prepared)[which % len(self.prepared)]
        del self.prepared[name]
        self.uses = [use for use in self.uses if use.pod != name]
        if stored:
            self.allocations.apply(ClaimUnprepared(f"uid-{name}"))
        self.read_kubelets_claims()
        self.refresh()

    def reboot(self):
        """It is no rule here. tests/daemon has what a reboot does to a claim."""

    @rule(patterns=ROUTES)
    def move(self, patterns):
        self.patterns = patterns
        self.report()

    @invariant()
    def never_is_more_granted_than_the_hardware_has(self):
        """Even if new claims took all that Prepare allows, and new pods all that is free."""
        before, claims = self.uses, dict(self.allocations.claims)
        for name in self.ever_offered:
            with suppress(Refusal):
                claim, new = self.decide_claim(f"next-{name}", [name], claims)
                slots = self.styles[new[0].resource.name][1]
                twice = [use for use in new if overbooked(self.uses, use, slots)]
                twice += (use for use in new if shares_a_node(self.uses, use))
                assert not twice, f"granted twice: {twice} beside {self.uses}"
                self.uses, claims[claim.ref.uid] = self.uses + new, claim
        super().never_is_more_granted_than_the_hardware_has()
        self.uses = before

    @invariant()
    def a_claim_can_be_prepared_again(self):
        for claim in [] if self.only_double_grants else self.allocations.claims.values():
            choices = AllocatedClaim(tuple(by_choice(claim.devices)), ())
            # A card that is not offered any more cannot tell the claim its new nodes.
            lost = (d.stale and not self.catalog.find(d) for d in claim.devices)
            if self.missing.isdisjoint(d.share.key for d in claim.devices) and not any(lost):
                decisions.prepare(claim.ref, choices, self.allocations.claims, self.catalog, "boot")

    def teardown(self):
        if hasattr(self, "manager"):
            self.prepared.clear()
            self.read_kubelets_claims()
        super().teardown()


def test_nothing_is_granted_twice_or_lost_through_both_apis():
    run(NodeWithClaims, 300)


def within_one_api(allocation, share, resource, device, real=withholding._in_the_way):
    return allocation.api == resource.api and real(allocation, share, resource, device)


def trusting_the_scheduler(choice, claim, _others, catalog, real=decisions._new):
    return real(choice, claim, [], catalog)


def without_former_nodes(claim, devices, _boot_id):
    return replace(claim, devices=tuple(devices))


TAKEN_OUT = {
    "claims are in the record": (Allocations, "everything", Allocations.grants),
    "a hold counts in the other API": (withholding, "_in_the_way", within_one_api),
    "a device is one claim's": (decisions, "_new", trusting_the_scheduler),
    "the kubelet keeps our notes": (kubelet_state, "note", lambda *_: "none"),
    "a claim's former nodes count": (Claim, "with_devices", without_former_nodes),
}


@pytest.mark.parametrize("fix", TAKEN_OUT)
def test_it_finds_a_double_grant_once_a_fix_is_taken_out(monkeypatch, fix):
    monkeypatch.setattr(*TAKEN_OUT[fix])
    machine = type("Sabotaged", (NodeWithClaims,), {"only_double_grants": True})
    with pytest.raises(AssertionError, match="granted twice"):
        run(machine, 3000)
