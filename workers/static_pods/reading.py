"""Turns the YAML or JSON that an operator wrote into a manifest.

The kubelet is never given that text. Its reader lets a merge win over a key that comes before it,
and refuses a blank first document and `2.0` for a whole number. It is given JSON of what is read
here, where values without quotes have the types that the kubelet itself would give them.
"""

import base64
import math
import re
from contextlib import suppress

from devwarden.proto.files import yamltree
from devwarden.proto.files.yamltree import Item
from devwarden.workers.static_pods.manifest import Json, Manifest

_TRUE = re.compile(r"[yY]|[yY]es|YES|[oO]n|ON|[tT]rue|TRUE")
_FALSE = re.compile(r"[nN]|[nN]o|NO|[oO]ff|OFF|[fF]alse|FALSE")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]{1,22}|0[bB][01]{1,64}|[0-9]{1,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
# An API server or a kubelet has written these, if the file came from `kubectl get -o yaml`.
_NOT_THE_OPERATORS = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields", "ownerReferences"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_KUBELETS_ANNOTATIONS = "kubernetes.io/config."


def field(item: Item, *keys: str) -> Item:
    """Return the item under these keys. Unlike `Item.get`, it minds their letter case."""
    for key in keys:
        item = item.table().get(key) or Item(item.path, item.line, key, None)
    return item


def scalar(item: Item) -> str | int | float | bool:
    """Return a single value, with its type."""
    text = item.text(strip=False)
    if item.tag == "binary":
        try:
            return base64.b64decode(text).decode()
        except ValueError:
            raise item.error("expected UTF-8 text in base64") from None
    if not (item.is_bare or item.tag in ("int", "float", "bool")):
        return text
    if _TRUE.fullmatch(text) or _FALSE.fullmatch(text):
        return bool(_TRUE.fullmatch(text))
    digits = text if text.startswith("_") else text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        with suppress(ValueError):  # 08 is no integer, and is read below.
            return int(digits, 8 if _OCTAL.fullmatch(digits) else 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def _plain(item: Item) -> object:
    """Return the item as JSON data. A key without a value is the same as no key."""
    if isinstance(item.value, dict):
        # Labels are the exception: there the key alone has a meaning.
        is_map = item.name in ("labels", "annotations", "nodeSelector", "matchLabels")
        pairs = item.value.items()
        return {key: _plain(each) for key, each in pairs if is_map or each.value is not None}
    if isinstance(item.value, list):
        return list(map(_plain, item.value))
    return None if item.value is None else scalar(item)


def manifest(root: Item) -> Manifest:
    """Return what a file means. It must have passed the checks of its types."""
    pod: Json = {key: _plain(field(root, key)) for key in ("apiVersion", "kind", "spec")}
    metadata = pod["metadata"] = _plain(field(root, "metadata"))
    assert isinstance(metadata, dict)
    for key in _NOT_THE_OPERATORS:
        metadata.pop(key, None)
    metadata["namespace"] = metadata.get("namespace") or "default"
    written = metadata.pop("annotations", {}).items()
    if own := {key: text for key, text in written if not key.startswith(_KUBELETS_ANNOTATIONS)}:
        metadata["annotations"] = own
    return Manifest.of(pod)


def released_manifest(text: str) -> Manifest:
    """Return what a text means that release 0.1.0 has checked, and has stored or published."""
    return manifest(yamltree.parse("", text, like_kubelet=True))
