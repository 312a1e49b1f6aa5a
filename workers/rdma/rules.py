"""Which resources an HCA goes to. Our own tables and the other plugins' files all become rules."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from devwarden.proto.settings import Rdma, Selector
from devwarden.workers.rdma import nvlink
from devwarden.workers.rdma.hca import Hca

_MANAGES_NVLINK = (
    f"its slot manages NVLink switches ({nvlink.MARK} in its VPD) and reaches no other node; "
    "to serve it all the same, select it by its exact name, netdev or PCI address"
)


class Parent(Struct, frozen=True):
    """Holds the SR-IOV plugin's "name#0,2-7": a PF, and which of its VFs. No indexes means all."""

    name: str
    indexes: tuple[int, ...] = ()


class Rule(Struct, frozen=True):
    """Each table of ours becomes a rule, and so does each selector of another plugin's entry."""

    table: Rdma
    # The style says whose IDs, nodes and variables a pod gets: ours or one of the plugins'.
    style: Literal["own", "shared", "sriov"] = "own"
    # The "shared" style uses these: the number of IDs, and whether one bad HCA fails them all.
    units: int = 0
    needs_all: bool = False
    # The "sriov" style uses these.
    pf_names: tuple[Parent, ...] = ()
    root_devices: tuple[Parent, ...] = ()
    pkeys: tuple[int, ...] = ()
    vhost: bool = False
    topology: bool = True
    # This says why the rule is not served. It still takes its HCAs, as in the other plugin.
    unserved: str = ""


def _spelling(key: str, text: str) -> str:
    if key in ("names", "netdevs"):
        return text
    text = text.lower()
    if key in ("vendors", "device_ids"):
        text = text.removeprefix("0x")
        return text.zfill(4) if text.isalnum() else text
    if key == "pci_addresses" and text.count(":") == 1 and text[2:3] == ":":
        return f"0000:{text}"
    return {"ether": "ethernet"}.get(text, text)


def _mismatches(selector: Selector, hca: Hca) -> dict[str, bool]:
    """Return, for each key that the selector gives, whether the HCA fails it."""
    facts: dict[str, Iterable[str]] = {
        "names": [hca.name],
        "netdevs": (*hca.netdevs, *hca.bonds),
        "vendors": [hca.vendor],
        "device_ids": [hca.device_id],
        "drivers": [hca.driver],
        "link_layers": hca.link_layers,
        "pci_addresses": [hca.pci],
    }
    return {
        key: not any(
            fnmatchcase(_spelling(key, value), _spelling(key, pattern))
            for value in filter(None, values)
            for pattern in patterns
        )
        for key, values in facts.items()
        if (patterns := getattr(selector, key))
    }


def _is_under(parents: Sequence[Parent], names: Iterable[str], hca: Hca) -> bool:
    lowered = {name.lower() for name in names if hca.role == "vf"}
    return not parents or any(
        parent.name.lower() in lowered and (not parent.indexes or hca.vf_index in parent.indexes)
        for parent in parents
    )


def _is_vf_of(master: str, hca: Hca) -> bool:
    named = master in hca.pf_netdevs or _spelling("pci_addresses", master) == hca.pf_pci
    return named and hca.vf_index is not None


def _is_named_by(rule: Rule, hca: Hca) -> bool:
    """Return whether a rule that takes the HCA names it or its PF exactly, with no glob."""
    select = rule.table.select
    addresses = {_spelling("pci_addresses", text) for text in select.pci_addresses}
    by_pf = rule.table.master or rule.pf_names or rule.root_devices
    by_netdev = not set(hca.netdevs).isdisjoint(select.netdevs)
    return bool(by_pf or by_netdev or hca.name in select.names or hca.pci in addresses)


def _unknown_keys(rule: Rule, hca: Hca) -> list[str]:
    """Return the rule's keys that cannot be decided, as the HCA has been in a pod all along."""
    select, hidden = rule.table.select, hca.netdev_in_pod
    unknown = {
        "names": select.names and hca.unnamed,
        "netdevs": select.netdevs and hidden and not hca.netdevs,
        "link_layers": select.link_layers and hidden and not hca.link_layers,
        "pKeys": rule.pkeys and hidden and hca.pkey is None and not hca.ethernet,
    }
    return [key for key, applies in unknown.items() if applies]


def objection(rule: Rule, hca: Hca) -> str:
    """Return why the rule does not take the HCA, or "". Keys that cannot be decided pass."""
    table, unknown = rule.table, _unknown_keys(rule, hca)
    if table.master and not _is_vf_of(table.master, hca):
        return f"not a VF of {table.master}"
    mismatches = _mismatches(table.select, hca)
    mismatches["pKeys"] = bool(rule.pkeys) and hca.pkey not in rule.pkeys
    if failed := [key for key, fails in mismatches.items() if fails and key not in unknown]:
        return f"not selected by {', '.join(failed)}"
    if (excluded := _mismatches(table.exclude, hca)) and not any(excluded.values()):
        return "excluded"
    if rule.style != "sriov":
        return ""
    objections = {
        "not a PCI function": hca.role not in ("pf", "vf"),
        "not selected by pfNames": not _is_under(rule.pf_names, hca.pf_netdevs, hca),
        "not selected by rootDevices": not _is_under(rule.root_devices, [hca.pf_pci], hca),
        "a PF that has VFs": hca.has_vfs,
        "carries the default route": hca.default_route,
    }
    return next((text for text, applies in objections.items() if applies), "")


def assign(rules: Sequence[Rule], hca: Hca, manages_nvlink: bool) -> tuple[list[Rule], str]:
    """Return the rules that serve the HCA, or else the reason why none does.

    The first of our own tables takes it outright. Otherwise the two plugins' files apply side by
    side, as the plugins would: the first SR-IOV entry, and every shared entry.
    """
    objections = [objection(rule, hca) for rule in rules]
    takers = [rule for rule, why in zip(rules, objections, strict=True) if not why]
    if manages_nvlink and not (takers := [rule for rule in takers if _is_named_by(rule, hca)]):
        return [], _MANAGES_NVLINK
    own, sriov, shared = ([r for r in takers if r.style == s] for s in ("own", "sriov", "shared"))
    chosen = own[:1] or sriov[:1] + shared
    if served := [r for r in chosen if not r.unserved and not _unknown_keys(r, hca)]:
        return served, ""
    if chosen and (unknown := ", ".join(_unknown_keys(chosen[0], hca))):
        # A later rule must not take it: its pod may hold it through this one.
        resource = chosen[0].table.resource
        return [], f"it is in a pod, and {resource} selects by {unknown}, which a pod hides"
    if chosen:
        return [], f"it belongs to {chosen[0].table.resource}, which {chosen[0].unserved}"
    reasons = (f"{r.table.resource}: {why}" for r, why in zip(rules, objections, strict=True))
    return [], "; ".join(dict.fromkeys(reasons)) or "no resource is configured for it"
