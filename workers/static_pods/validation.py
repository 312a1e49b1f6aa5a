"""Finds, with its line, what would make the kubelet refuse a manifest.

It has only rules that are certain, since a false alarm would keep a good pod from running. For the
rest, an edit is shown to the kubelet itself before it replaces a pod: see trial.py.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from msgspec import inspect

from devwarden.proto.documents import BadFile, closest, did_you_mean
from devwarden.proto.yamltree import Item
from devwarden.workers.static_pods.manifest import containers, field, is_extended, quantity

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(\.[0-9]+)?")
# The kubelet reads YAML 1.1.
_TRUTH = re.compile(r"[yYnN]|[yY]es|YES|[nN]o|NO|[oO]n|ON|[oO]ff|OFF|[tT]rue|TRUE|[fF]alse|FALSE")
_TABLES_OF_TEXT = ("labels", "annotations", "nodeSelector")


def validate(root: Item, text: str) -> list[str]:
    """Raise BadFile at the first error. Return warnings."""
    if text.lstrip().startswith("{"):
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            raise BadFile(root.path, f"is not valid JSON: {error.msg}", error.lineno) from None
    _choice(_required(root, "apiVersion"), "v1")
    _choice(_required(root, "kind"), "Pod")
    warnings = list(_check_types(root, _pod_type()))
    for second in islice(re.finditer(r"(?m)^kind:", text), 1, 2):
        wrong = "the kubelet ignores all but a file's first document; keep one pod to a file"
        warnings.append(str(BadFile(root.path, wrong, text.count("\n", 0, second.start()) + 1)))
    metadata, spec = _required(root, "metadata"), _required(root, "spec")
    _name(_required(metadata, "name"), dots=True)
    if field(metadata, "namespace").text():
        _name(field(metadata, "namespace"))
    _required(spec, "containers")
    _choice(field(spec, "restartPolicy"), "Always", "OnFailure", "Never")
    volumes = _unique_names(field(spec, "volumes").items())
    _unique_names(containers(root))
    for container in containers(root):
        _check_container(container, volumes)
    return warnings


@cache
def _pod_type() -> inspect.Type:
    # Loaded late: it is large, and most nodes have no static pods.
    from lightkube.models.core_v1 import Pod

    return inspect.type_info(Pod)


def _check_types(item: Item, kind: inspect.Type) -> Iterator[str]:
    """Yield a warning for each key that the kubelet would pass over."""
    if isinstance(kind, inspect.UnionType):
        choices = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
        kind = choices[0] if len(choices) == 1 else inspect.AnyType()
    if item.value is None or item.name in ("sizeLimit", "divisor"):  # Amounts may be numbers.
        return
    if isinstance(kind, inspect.StructType):
        known = {each.encode_name: each.type for each in kind.fields}
        for key, child in item.table().items():
            if key in known:
                yield from _check_types(child, known[key])
            elif guess := closest(key[:100], known, 0.8):
                yield str(child.error(f"the kubelet ignores this key; did you mean {guess!r}?"))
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
    bare = item.text() if item.is_bare or not isinstance(item.value, str) else ""
    if isinstance(kind, inspect.StrType) and (_NUMBER.fullmatch(bare) or _TRUTH.fullmatch(bare)):
        raise item.error("expected text; put this value in quotes")
    if isinstance(kind, inspect.IntType) and not re.match(r"[-+.0-9]", bare):
        raise item.error("expected a number, without quotes")
    if isinstance(kind, inspect.BoolType) and not _TRUTH.fullmatch(bare):
        raise item.error("expected true or false, without quotes")


def _check_container(container: Item, volumes: dict[str, int]) -> None:
    _required(container, "image")
    _choice(field(container, "imagePullPolicy"), "Always", "IfNotPresent", "Never")
    for mount in field(container, "volumeMounts").items():
        if (name := _required(mount, "name")).text() not in volumes:
            hint = did_you_mean(name.text()[:63], volumes) if volumes else "add it to spec.volumes"
            raise name.error(f"there is no volume {name.text()[:63]!r}; {hint}")
    written = field(container, "resources", "limits").table()
    limits = {resource: quantity(item) for resource, item in written.items()}
    for resource, item in field(container, "resources", "requests").table().items():
        if is_extended(resource) and limits.get(resource) != quantity(item):
            raise item.error("devices are asked for under `limits`, which a request must equal")
        if quantity(item) > limits.get(resource, quantity(item)):
            raise item.error("the request is above the limit")


def _required(parent: Item, key: str) -> Item:
    if not (item := field(parent, key)).value:
        guess = closest(key, parent.table().keys() - {key}, 0.8)
        raise item.error(f"is missing; is {guess!r} meant?" if guess else "is missing")
    return item


def _choice(item: Item, *choices: str) -> None:
    if item.text() not in ("", *choices):
        raise item.error(f"{item.text()[:40]!r} is unknown; {did_you_mean(item.text(), choices)}")


def _name(item: Item, dots: bool = False) -> str:
    name, longest = item.text(), 253 if dots else 63
    parts = name.split(".") if dots else [name]
    if len(name) > longest or not all(re.fullmatch(_LABEL, part) for part in parts):
        rule = f"use up to {longest} lower-case letters, digits and inner '-'"
        raise item.error(f"{name[:63]!r} is not a name that the kubelet takes; {rule}")
    return name


def _unique_names(entries: list[Item]) -> dict[str, int]:
    """The line of each."""
    lines: dict[str, int] = {}
    for item in (_required(entry, "name") for entry in entries):
        if (name := _name(item)) in lines:
            raise item.error(f"{name!r} is used twice, first on line {lines[name]}")
        lines[name] = item.line
    return lines
