"""Decides which pool, if any, a network function goes to."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from devwarden.proto.settings import LinkRules
from devwarden.workers.adapter.rules import Rule, assign, names_address
from devwarden.workers.host.uplinks import HostUse
from devwarden.workers.net.survey import NetFunction


class Choice(Struct, frozen=True):
    rule: Rule | None = None
    # This says why it has no rule. It is "" where the same is said of the function's HCA.
    reason: str = ""
    # It stands for its IOMMU group, and so is the one member that the group's node leads to.
    leads: bool = True


class Selection(Struct, frozen=True):
    """Holds all that a choice depends on, beside the function itself."""

    rules: Sequence[Rule] = ()
    host_use: HostUse = HostUse()
    # This has a resource for each function, by key, that is served as an HCA.
    hcas: Mapping[str, str] = {}
    manages_nvlink: bool = False

    @property
    def link_rules(self) -> LinkRules:
        """Return the link rules, which are the same for all pools."""
        return next((r.table.link for r in self.rules if r.style == "sriov"), LinkRules())

    def choose(self, function: NetFunction, read: Callable[[str], NetFunction | None]) -> Choice:
        """Give an IOMMU group to one pool, through the first of its functions that has a pool.

        Whoever opens the group has all its functions. `read` describes one by its address, since
        it may be on another card.
        """
        own = self._on_its_own(function)
        members = [member.pci for member in function.members if member.is_vfio]
        if len(members) < 2:
            return own
        described = (function if pci == function.pci else read(pci) for pci in members)
        served = (each.pci for each in described if each and self._on_its_own(each).rule)
        if (first := next(served, members[0])) == function.pci:
            return own
        shared = f"it shares IOMMU group {function.group} with {first}, whose pod gets the group"
        return Choice(reason=shared if own.rule else own.reason, leads=False)

    def _on_its_own(self, function: NetFunction) -> Choice:
        if not function.driver:
            return Choice(reason="it has no driver")
        rules, why_not = assign(
            [rule for rule in self.rules if rule.style == "sriov"],
            function,
            manages_nvlink=self.manages_nvlink,
            is_uplink=function.key in self.host_use.uplinks,
        )
        if not rules or rules[0].rdma:
            return Choice(reason="" if function.has_hca else why_not)
        pool = rules[0].table.resource
        if resource := self.hcas.get(function.key):
            return Choice(reason=f"{resource} serves it as an HCA, so {pool} cannot have it")
        if name := self.host_use.soft_hcas.get(function.key):
            return Choice(reason=f"the HCA {name} runs on its netdev, and would end if that moved")
        if function.upper:
            return Choice(reason=f"the host uses it: {function.upper} is built on its netdev")
        if name := self.host_use.standby.get(function.key):
            fix = f"to give it to {pool}, `ip link set {name} down`"
            return Choice(reason=f"the host has had a default route on its netdev: {fix}")
        if function.key in self.host_use.routed and not names_address(rules[0], function):
            fix = "remove that, or name the function in pciAddresses"
            return Choice(reason=f"the host has an address or a route on its netdev: {fix}")
        return Choice(rules[0])
