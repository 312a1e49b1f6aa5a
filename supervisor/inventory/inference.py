"""Works out what an allocation stands for when its grant does not say.

That is a grant of an earlier release or of the plugin that devwarden replaced, or one that only
PodResources has told us of.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import get_args

from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.devices import Device, Marker, Resource, Sharing
from devwarden.supervisor.inventory.allocation import (
    Allocation,
    Share,
    bundle_share,
    id_share,
    split_id,
)


def index_signs(devices: Iterable[Device]) -> dict[str, Marker]:
    return {sign.text: sign for device in devices for sign in device.markers}


def _texts(allocation: Allocation) -> Iterator[str]:
    """Every sign that its grant could bear."""
    yield from (f"{node.path} {node.permissions}" for node in allocation.grant.nodes)
    yield from (f"={name.partition('=')[2]}" for name in allocation.cdi_names)
    for variable, value in allocation.grant.env.items():
        yield from (f"={part}" for part in value.split(","))
        with suppress(ValueError):
            yield from (f"{variable}={number}" for number in cpulist.parse(value))


def infer(
    allocation: Allocation,
    resource: Resource | None,
    by_id: Mapping[str, Device],
    signs: Mapping[str, Marker],
) -> Allocation:
    """Add the shares that can be told by now. `by_id` has the devices of its resource."""
    named: dict[str, Sharing] = {}
    for sign in filter(None, map(signs.get, _texts(allocation))):
        both = sign.sharing, named.get(sign.hardware, sign.sharing)
        named[sign.hardware] = min(both, key=get_args(Sharing).index)
    shares = [_sized(share, by_id) for share in allocation.shares]
    unexplained = [h.ids[0] for h in allocation.held_ids if h.share not in allocation.shares]
    if resource and resource.bundle and unexplained:
        shares.append(bundle_share(resource))
    elif resource and unexplained:
        devices = {d.key: d for d in (_find(each, by_id) for each in unexplained) if d}
        for device in devices.values():
            hardware = tuple(key for key in device.hardware if key in named or not named)
            # Without any of the hardware that the grant names, the ID has passed to another device.
            if resource.delegate or hardware:
                shares.append(id_share(device, () if resource.delegate else hardware))
    covered = {key for share in shares for key in share.hardware}
    shares += (
        Share(key, hardware=(key,), sharing=sharing)
        for key, sharing in named.items()
        if key not in covered
    )
    kind = resource.kind if resource else allocation.kind
    return replace(allocation, shares=tuple(shares), kind=kind)


def _find(device_id: str, by_id: Mapping[str, Device]) -> Device | None:
    stem, number = split_id(device_id)
    if (device := by_id.get(device_id)) and not device.units:
        return device
    device = by_id.get(stem)
    return device if device and device.units and number is not None else None


def _sized(share: Share, by_id: Mapping[str, Device]) -> Share:
    """Version 1 stored neither a share's size nor its NUMA node."""
    device = by_id.get(share.id) if share.has_ids and not share.size else None
    return id_share(device, share.hardware) if device and device.key == share.key else share
