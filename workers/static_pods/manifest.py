"""What a pod's manifest comes to: its name, and the devices that it asks for."""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from msgspec import Struct

from devwarden.proto import yamltree
from devwarden.proto.documents import Allowance
from devwarden.proto.yamltree import Item

_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,3}|[numkMGTPE]|[KMGTPE]i|)"
)
_POWERS = {"n": -3, "u": -2, "m": -1, "": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


class Request(Struct, frozen=True):
    """What one container asks of one device plugin's resource. This is a stored format."""

    container: str
    resource: str
    count: int
    line: int


class Manifest(Struct, frozen=True):
    """One version of a static pod. This is a stored format."""

    text: str
    # "namespace/name". The kubelet adds the node's name to it.
    pod: str
    # In the order in which the kubelet allocates.
    requests: tuple[Request, ...] = ()
    # How many IDs of each resource it holds at most.
    needs: dict[str, int] = {}


def parse(path: str, text: str, values: Allowance | None = None) -> Item:
    return yamltree.parse(path, text, values, like_kubelet=True)


def field(item: Item, *keys: str) -> Item:
    """Unlike `Item.get`, by the exact spelling, as the kubelet reads it."""
    for key in keys:
        item = item.table().get(key) or Item(item.path, item.line, key, None)
    return item


def containers(root: Item) -> list[Item]:
    """In the order in which they start."""
    return [c for key in ("initContainers", "containers") for c in field(root, "spec", key).items()]


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def quantity(item: Item) -> Decimal:
    if not (match := _QUANTITY.fullmatch(item.text() or "0")):
        raise item.error(f"{item.text()[:40]!r} is not an amount, such as 2, 500m or 4Gi")
    number, suffix = match.groups()
    if suffix.removesuffix("i") not in _POWERS:
        return Decimal(number + suffix)
    return Decimal(number) * Decimal(1024 if "i" in suffix else 1000) ** _POWERS[suffix[:1]]


def summarize(root: Item, text: str) -> Manifest:
    namespace, name = (field(root, "metadata", key).text() for key in ("namespace", "name"))
    passing = field(root, "spec", "initContainers").items()
    requests: list[Request] = []
    # The kubelet hands the devices of an init container that has ended on to later containers.
    lasting, most = Counter[str](), Counter[str]()
    for container in containers(root):
        requests += (own := list(_requests(container)))
        with_it = lasting + Counter({request.resource: request.count for request in own})
        most |= with_it
        if container not in passing or field(container, "restartPolicy").text() == "Always":
            lasting = with_it
    return Manifest(text, f"{namespace or 'default'}/{name}", tuple(requests), dict(most))


def _requests(container: Item) -> Iterator[Request]:
    for resource, item in field(container, "resources", "limits").table().items():
        if is_extended(resource) and (count := quantity(item)):
            if count != int(count) or count > 10**9:
                raise item.error(f"expected a whole number of devices, not {item.text()!r}")
            yield Request(field(container, "name").text(), resource, int(count), item.line)
