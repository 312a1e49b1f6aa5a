"""Labels the Node with its HCAs' link layers and rates."""

from collections.abc import Mapping, Sequence

from devwarden.proto.facts import DeviceGroup, Fact
from devwarden.proto.kinds.entry import NewLabels
from devwarden.proto.text import label_value

_RDMA = "devwarden.local/rdma"


def _rate_label(layer: str) -> str:
    return f"{_RDMA}.{label_value(layer).lower()}.rate"


def labels(
    groups: Sequence[DeviceGroup], facts: Sequence[Fact], last: Mapping[str, str]
) -> NewLabels:
    rates: dict[str, int] = {}
    for attributes in (group.attributes for group in groups):
        if layer := attributes.link_layer:
            rates[layer] = max(rates.get(layer, 0), attributes.rate_gbps or 0)
    # A port that has been down since the daemon started shows no rate.
    for layer in rates:
        if not rates[layer] and (before := last.get(_rate_label(layer), "")).isdecimal():
            rates[layer] = int(before)
    if rates:
        fastest = max(sorted(rates, reverse=True), key=rates.__getitem__)
        yield f"{_RDMA}.link-layer", fastest
        yield f"{_RDMA}.rate", rates[fastest] or None
    for layer, rate in rates.items():
        yield _rate_label(layer), rate or None
