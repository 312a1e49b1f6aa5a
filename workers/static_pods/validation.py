"""Finds, with its line, what would make the kubelet refuse a manifest.

It has only rules that are certain, since a false alarm would keep a good pod from running. For the
rest, an edit is shown to the kubelet itself before it replaces a pod: see trial.py.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from itertools import islice

from msgspec import inspect

from devwarden.proto.files.documents import BadFile, closest, did_you_mean
from devwarden.proto.files.yamltree import Item
from devwarden.workers.static_pods import manifest
from devwarden.workers.static_pods.manifest import is_extended
from devwarden.workers.static_pods.reading import field, scalar

# A file with more unknown keys is no manifest, and guessing at each key would take long.
MAX_UNKNOWN_KEYS = 100
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_TABLES_OF_TEXT = ("labels", "annotations", "nodeSelector")
# This says what each of these keys of a pod's spec refers to, at whatever depth it stands.
_API_OBJECTS = {
    key: kind
    for kind, keys in {
        "a Secret": "secret secretRef secretKeyRef imagePullSecrets azureFile",
        "a ConfigMap": "configMap configMapRef configMapKeyRef",
        "a service account": "serviceAccount serviceAccountName serviceAccountToken",
        "a PersistentVolumeClaim": "persistentVolumeClaim ephemeral",
        "a ResourceClaim": "resourceClaims claims",
        "an object of the API server": "csi glusterfs clusterTrustBundle podCertificate",
    }.items()
    for key in keys.split()
}


def validate(root: Item, text: str) -> list[str]:
    """Raise BadFile at the first error. Return warnings."""
    if text.lstrip().startswith("{"):
        try:
            json.loads(text, parse_int=str)
        except json.JSONDecodeError as error:
            raise BadFile(root.path, f"is not valid JSON: {error.msg}", error.lineno) from None
    _choice(_required(root, "apiVersion"), "v1")
    _choice(_required(root, "kind"), "Pod")
    root.table().pop("status", None)  # The kubelet makes its own.
    warnings = list(_misspelt_keys(root))
    for second in islice(re.finditer(r"(?m)^kind:", text), 1, 2):
        wrong = "the kubelet ignores all but a file's first document; keep one pod to a file"
        warnings.append(str(BadFile(root.path, wrong, text.count("\n", 0, second.start()) + 1)))
    metadata, spec = _required(root, "metadata"), _required(root, "spec")
    _name(_required(metadata, "name"), dots=True)
    if field(metadata, "namespace").value:
        _name(field(metadata, "namespace"))
    _required(spec, "containers")
    _choice(field(spec, "restartPolicy"), "Always", "OnFailure", "Never")
    volumes = _unique_names(field(spec, "volumes").items())
    _unique_names(_containers(root))
    for container in _containers(root):
        _check_container(container, volumes)
        _check_amounts(field(container, "resources"))
    return warnings


def lines_of_limits(root: Item) -> dict[str, int]:
    """Return a line on which the pod asks for each resource."""
    tables = (field(each, "resources", "limits").table() for each in _containers(root))
    return {resource: item.line for table in tables for resource, item in table.items()}


def _containers(root: Item) -> list[Item]:
    return [c for key in ("initContainers", "containers") for c in field(root, "spec", key).items()]


def _misspelt_keys(root: Item) -> Iterator[str]:
    """Check every value's type, and yield a warning for each key that looks like a typo."""
    for count, (item, known) in enumerate(_check_types(root, _pod_type()), 1):
        if count > MAX_UNKNOWN_KEYS:
            wrong = f"has over {MAX_UNKNOWN_KEYS} keys that no pod has; is it the right file?"
            raise BadFile(item.path, wrong, item.line)
        if guess := closest(item.name[:100], known, 0.8):
            yield str(item.error(f"the kubelet ignores this key; did you mean {guess!r}?"))


@cache
def _pod_type() -> inspect.Type:
    # It is loaded late, since it is large, and most nodes have no static pods.
    from lightkube.models.core_v1 import Pod

    return inspect.type_info(Pod)


def _check_types(item: Item, kind: inspect.Type) -> Iterator[tuple[Item, list[str]]]:
    """Yield each key that the kubelet would pass over, with the keys that could stand there."""
    if isinstance(kind, inspect.UnionType):
        choices = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
        kind = choices[0] if len(choices) == 1 else inspect.AnyType()
    if item.value is None or item.name in ("sizeLimit", "divisor"):  # Amounts may be numbers.
        return
    if isinstance(kind, inspect.StructType):
        known = {each.encode_name: each.type for each in kind.fields}
        for key, child in item.table().items():
            if key not in known:
                yield child, list(known)
            elif key in _API_OBJECTS and child.value:
                wrong = f"a static pod cannot use {_API_OBJECTS[key]}; remove this"
                raise child.error(f"{wrong}, and mount a hostPath for any files that it needs")
            else:
                yield from _check_types(child, known[key])
    elif isinstance(kind, inspect.ListType):
        if not isinstance(item.value, list):
            raise item.error("expected a list here")
        for child in item.value:
            yield from _check_types(child, kind.item_type)
    elif isinstance(kind, inspect.DictType) and item.name in _TABLES_OF_TEXT:
        for child in item.table().values():
            _check_scalar(child, inspect.StrType())
    elif isinstance(kind, inspect.StrType | inspect.IntType | inspect.BoolType):
        _check_scalar(item, kind)


def _check_scalar(item: Item, kind: inspect.Type) -> None:
    """No value is repeated in a message, since it may be a secret."""
    found = type(scalar(item))
    if isinstance(kind, inspect.StrType) and found is not str:
        raise item.error("expected text; put this value in quotes")
    if isinstance(kind, inspect.IntType) and found is not int:
        raise item.error("expected a number, without quotes or a fraction, of up to 18 digits")
    if isinstance(kind, inspect.BoolType) and found is not bool:
        raise item.error("expected true or false, without quotes")


def _check_container(container: Item, volumes: dict[str, int]) -> None:
    _required(container, "image")
    _choice(field(container, "imagePullPolicy"), "Always", "IfNotPresent", "Never")
    for mount in field(container, "volumeMounts").items():
        if (name := _required(mount, "name")).text() not in volumes:
            hint = did_you_mean(name.text()[:63], volumes) if volumes else "add it to spec.volumes"
            raise name.error(f"there is no volume {name.text()[:63]!r}; {hint}")


def _check_amounts(resources: Item) -> None:
    written, requests = field(resources, "limits").table(), field(resources, "requests").table()
    limits = {resource: _quantity(item) for resource, item in written.items()}
    for resource, amount in limits.items():
        item = written[resource]
        if is_extended(resource) and (amount > 10**9 or amount % 1):
            raise item.error(f"expected a whole number of devices, not {item.text()!r}")
        if resource.startswith(manifest.HUGE_PAGES):
            _check_huge_pages(item, amount)
            if {"cpu", "memory"}.isdisjoint({*limits, *requests}):
                raise item.error("a container with huge pages must also ask for cpu or memory")
    for resource, item in requests.items():
        is_exact = is_extended(resource) or resource.startswith(manifest.HUGE_PAGES)
        if is_exact and limits.get(resource) != _quantity(item):
            what = "devices" if is_extended(resource) else "huge pages"
            raise item.error(f"{what} are asked for under `limits`, which a request must equal")
        if _quantity(item) > limits.get(resource, _quantity(item)):
            raise item.error("the request is above the limit")


def _check_huge_pages(item: Item, amount: Decimal) -> None:
    if not (size := manifest.page_size(item.name)):
        raise item.error("expected a size of page in this name, as in hugepages-2Mi")
    if int(amount) % size:
        raise item.error("expected an amount of memory that is a whole number of such pages")


def _quantity(item: Item) -> Decimal:
    with item.blamed():
        return manifest.quantity(scalar(item))


def _required(parent: Item, key: str) -> Item:
    if not (item := field(parent, key)).value:
        guess = closest(key, parent.table().keys() - {key}, 0.8)
        raise item.error(f"is missing; is {guess!r} meant?" if guess else "is missing")
    return item


def _choice(item: Item, *choices: str) -> None:
    if (text := str(scalar(item))[:40]) not in ("", *choices):
        raise item.error(f"{text!r} is unknown; {did_you_mean(text, choices)}")


def _name(item: Item, dots: bool = False) -> str:
    name, longest = str(scalar(item)), 253 if dots else 63
    parts = name.split(".") if dots else [name]
    if len(name) > longest or not all(re.fullmatch(_LABEL, part) for part in parts):
        rule = f"use up to {longest} lower-case letters, digits and inner '-'"
        raise item.error(f"{name[:63]!r} is not a name that the kubelet takes; {rule}")
    return name


def _unique_names(entries: list[Item]) -> dict[str, int]:
    """Return the line of each entry, by its name."""
    lines: dict[str, int] = {}
    for item in (_required(entry, "name") for entry in entries):
        if (name := _name(item)) in lines:
            raise item.error(f"{name!r} is used twice, first on line {lines[name]}")
        lines[name] = item.line
    return lines
