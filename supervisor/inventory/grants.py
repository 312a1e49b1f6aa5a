"""Joins the grants of several devices into what one container receives."""

import json
from collections import defaultdict
from collections.abc import Mapping

from devwarden.proto import cpulist
from devwarden.proto.devices import Grant, Join, natural
from devwarden.supervisor.inventory.snapshot import Snapshot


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
            return "=" + ",".join(dict.fromkeys(texts))
        case "list" | "same":
            return ",".join(dict.fromkeys(texts))


def combine(snapshot: Snapshot, picked: Mapping[str, int], extra: Grant | None = None) -> Grant:
    """`picked` counts the IDs by device key. The variables of `extra` win."""
    devices = [snapshot.by_key[key].device for key in picked]
    devices.sort(key=lambda device: natural(device.name))
    extra = extra or Grant()
    values: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for device in devices:
        for name, value in device.grant.env.items():
            values[name].append((value, picked[device.key]))
    joins = snapshot.resource.joins
    env = {
        name: _join(joins.get(name, "list"), given)
        for name, given in values.items()
        if joins.get(name) != "same" or [t for t, _ in given] == [given[0][0]] * len(devices)
    }
    grants = [*(device.grant for device in devices), extra]
    return Grant(
        nodes=tuple({node.path: node for grant in grants for node in grant.nodes}.values()),
        mounts=tuple(dict.fromkeys(mount for grant in grants for mount in grant.mounts)),
        env=env | extra.env,
        cdi=tuple(dict.fromkeys(name for grant in grants for name in grant.cdi)),
    )
