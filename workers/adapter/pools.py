"""The resource and the variables of a pool, as the SR-IOV plugin has them."""

import json
from collections.abc import Iterable, Mapping

from devwarden.proto.devices import Device, Offer, Resource
from devwarden.proto.sriov_info import EXTRA
from devwarden.workers.adapter.function import Function
from devwarden.workers.adapter.rules import Rule

# The keys are the names that the plugin uses in its _INFO variable.
_VHOST = {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"}
VHOST_MODULES = {"/dev/vhost-net": "vhost_net", "/dev/net/tun": "tun"}


def vhost_nodes(rule: Rule) -> tuple[str, ...]:
    return tuple(_VHOST.values()) if rule.vhost else ()


def _variable(rule: Rule) -> str:
    return "PCIDEVICE_" + rule.table.resource.upper().replace(".", "_").replace("/", "_")


def resource(rule: Rule) -> Resource:
    """Placement treats any function of a card as it does an HCA."""
    name, info = rule.table.resource, f"{_variable(rule)}_INFO"
    return Resource(name, rule.kind, "spread", {info: "json"}, role="hca")


def joined(offers: Iterable[Offer]) -> tuple[Offer, ...]:
    """Return one offer for each resource, with the devices of all its offers."""
    by_name: dict[str, tuple[Resource, list[Device]]] = {}
    for offer in offers:
        by_name.setdefault(offer.resource.name, (offer.resource, []))[1].extend(offer.devices)
    return tuple(Offer(each, tuple(devices)) for each, devices in by_name.values())


def env(rule: Rule, function: Function, sections: Mapping[str, dict[str, str]]) -> dict[str, str]:
    """Return the two variables. `sections` describe the nodes of the function's own kind."""
    info = {"generic": {"deviceID": function.bus_id}, **sections}
    if rule.vhost:
        info["vhost"] = _VHOST
    if rule.extra is not None:
        info[EXTRA] = rule.extra.get("*", {}) | rule.extra.get(function.pci, {})
    variable = _variable(rule)
    return {variable: function.bus_id, f"{variable}_INFO": json.dumps({function.bus_id: info})}
