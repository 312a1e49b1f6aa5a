"""Has the kubelet judge an edit before that replaces a pod which runs.

The kubelet ends a pod whose file it can no longer parse, and has no dry run. So it is first given
a copy of the edit under another name, with no devices and with a node selector that no node
matches. A copy that shows among its pods, rejected for that selector, has passed its validation.
"""

import os

import yaml

from devwarden.proto.yamltree import Item
from devwarden.workers.static_pods import manifest
from devwarden.workers.static_pods.manifest import Manifest, field, is_extended

_TAG = "tag:yaml.org,2002:"


def make(edit: Manifest) -> Manifest:
    # Never the same twice: a pod that returns while it is being removed skips admission.
    name = f"devwarden-trial-{os.urandom(4).hex()}"
    root = manifest.parse("", edit.text)
    metadata, spec = field(root, "metadata").table(), field(root, "spec").table()
    metadata.pop("uid", None)
    metadata["name"] = manifest.parse("", name)
    selector = manifest.parse("", "devwarden.local/trial: never")
    selector.table().update(field(root, "spec", "nodeSelector").table() | selector.table())
    spec["nodeSelector"] = selector
    for container in manifest.containers(root):
        for key in ("limits", "requests"):
            amounts = field(container, "resources", key).table()
            for resource in list(filter(is_extended, amounts)):
                del amounts[resource]
    text = yaml.serialize(_node(root), Dumper=yaml.BaseDumper, allow_unicode=True)
    return Manifest(text, f"{edit.pod.partition('/')[0]}/{name}")


def _node(item: Item) -> yaml.Node:
    """What was written bare stays bare, so that the kubelet takes it for the same type."""
    if isinstance(item.value, dict):
        pairs = [(_scalar(key, bare=False), _node(each)) for key, each in item.value.items()]
        return yaml.MappingNode(f"{_TAG}map", pairs)
    if isinstance(item.value, list):
        return yaml.SequenceNode(f"{_TAG}seq", list(map(_node, item.value)))
    return _scalar("null", bare=True) if item.value is None else _scalar(item.value, item.is_bare)


def _scalar(text: str, bare: bool) -> yaml.Node:
    return yaml.ScalarNode(f"{_TAG}str", text, style=None if bare else '"')
