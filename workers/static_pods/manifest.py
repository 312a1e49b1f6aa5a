"""What a pod's manifest comes to: its name, and the devices that it asks for."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal

import yaml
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


def with_host_paths(text: str, paths: Mapping[str, str]) -> str:
    """Return the manifest with each of these volumes as a hostPath.

    The rest keeps its quotes, tags and merges, so that the kubelet reads it as it did before.
    """
    root = parse("", text)
    volumes = field(root, "spec", "volumes")
    for index, volume in enumerate(volumes.items()):
        if volumes.node and (name := field(volume, "name").text()) in paths:
            new = {"name": name, "hostPath": {"path": paths[name], "type": "Directory"}}
            volumes.node.value[index] = parse("", json.dumps(new)).node
    assert root.node
    _use_block_style(root.node)
    return str(yaml.serialize(root.node, Dumper=yaml.BaseDumper))


def _use_block_style(node: yaml.Node) -> None:
    """Between braces, PyYAML would write a null that is left blank as an empty string."""
    if isinstance(node, yaml.CollectionNode):
        node.flow_style = False
        for each in node.value:
            for child in each if isinstance(each, tuple) else (each,):
                _use_block_style(child)


def _requests(container: Item) -> Iterator[Request]:
    for resource, item in field(container, "resources", "limits").table().items():
        if is_extended(resource) and (count := quantity(item)):
            if count != int(count) or count > 10**9:
                raise item.error(f"expected a whole number of devices, not {item.text()!r}")
            yield Request(field(container, "name").text(), resource, int(count), item.line)
