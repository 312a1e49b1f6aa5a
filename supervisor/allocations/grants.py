"""This module joins the grants of several devices into what one container receives."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.devices import Grant, Join, natural

# A part is a device's name, its grant, and how many of its IDs are granted.
Part = tuple[str, Grant, int]


def _join(how: Join, values: list[tuple[str, int]]) -> str:
    texts = [text for text, _ in values]
    match how:
        case "ranges":
            return cpulist.render(cpulist.parse(",".join(texts)))
        case "json":
            merged = {key: value for text in texts for key, value in json.loads(text).items()}
            return json.dumps(merged, sort_keys=True, separators=(",", ":"))
        case "sum":
            return str(sum(int(text) * count for text, count in values))
        case "exact":
            return "=" + ",".join(dict.fromkeys(text.removeprefix("=") for text in texts))
        case "list" | "same":
            return ",".join(dict.fromkeys(texts))


def _together(grants: Sequence[Grant], env: dict[str, str]) -> Grant:
    return Grant(
        nodes=tuple({node.path: node for grant in grants for node in grant.nodes}.values()),
        mounts=tuple(dict.fromkeys(mount for grant in grants for mount in grant.mounts)),
        env=env,
        cdi=tuple(dict.fromkeys(name for grant in grants for name in grant.cdi)),
    )


def _values(parts: Iterable[Part]) -> dict[str, list[tuple[str, int]]]:
    values: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for _, grant, count in parts:
        for name, value in grant.env.items():
            values[name].append((value, count))
    return values


def join(parts: Iterable[Part], joins: Mapping[str, Join]) -> Grant:
    """Join the grants of devices of one resource."""
    parts = sorted(parts, key=lambda part: natural(part[0]))
    env = {
        name: _join(joins.get(name, "list"), given)
        for name, given in _values(parts).items()
        if joins.get(name) != "same" or [t for t, _ in given] == [given[0][0]] * len(parts)
    }
    whole = _together([grant for _, grant, _ in parts], env)
    # Another program's spec may override the variables, on which a device without a name depends.
    return whole if all(grant.cdi for _, grant, _ in parts) else replace(whole, cdi=())


def join_resources(grants: Sequence[Grant], joins: Mapping[str, Join]) -> Grant:
    """Join the grants that `join` has made for several resources."""
    env = {
        name: _join(joins.get(name, "list"), given)
        for name, given in _values(("", grant, 1) for grant in grants).items()
        if joins.get(name) != "same" or len(set(given)) == 1
    }
    return _together(grants, env)


def combine(parts: Iterable[Part], joins: Mapping[str, Join], extra: Grant | None = None) -> Grant:
    """Join the grants of one resource's devices, and add `extra`, whose variables win."""
    grant = join(parts, joins)
    return _together([grant, extra], grant.env | extra.env) if extra else grant
