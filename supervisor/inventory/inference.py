"""This module works out what an allocation stands for when its grant does not say.

That is a grant of an earlier release or of the plugin that devwarden replaced, or one that only
PodResources has told us of.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import get_args

from devwarden.proto import cpulist
from devwarden.proto.devices import Device, Marker, Resource, ResourceId, Sharing
from devwarden.supervisor.allocations.allocation import (
    Allocation,
    Key,
    Share,
    bundle_share,
    hardware_share,
    id_share,
    split_id,
)
from devwarden.supervisor.allocations.events import SharesFound
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.snapshot import Snapshot


def _texts(allocation: Allocation) -> Iterator[str]:
    """Yield every marker that its grant could bear."""
    yield from (f"{node.path} {node.permissions}" for node in allocation.grant.nodes)
    yield from (f"={name.partition('=')[2]}" for name in allocation.cdi_names)
    for variable, value in allocation.grant.env.items():
        yield from (f"={part}" for part in value.split(","))
        with suppress(ValueError):
            yield from (f"{variable}={number}" for number in cpulist.parse(value))


def infer(
    key: Key,
    allocation: Allocation,
    resource: Resource | None,
    by_id: Mapping[str, Device],
    markers: Mapping[str, Marker],
) -> SharesFound:
    """Add the shares that can be told by now. `by_id` has the devices of its resource."""
    named: dict[str, Sharing] = {}
    for marker in filter(None, map(markers.get, _texts(allocation))):
        both = marker.sharing, named.get(marker.hardware, marker.sharing)
        named[marker.hardware] = min(both, key=get_args(Sharing).index)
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
    return SharesFound(key, tuple(dict.fromkeys(shares)), kind)


def joined_members(
    record: Allocations, snapshots: Mapping[ResourceId, Snapshot]
) -> Iterator[SharesFound]:
    """A bundle's CDI name gives a container that restarts the members that have joined since."""
    for key, held in record.grants().items():
        snapshot = snapshots.get(held.resource_id)
        if held.cdi_names and snapshot and snapshot.resource.bundle:
            known = {share.key for share in held.shares}
            members = (entry.device for entry in snapshot.entries if not entry.withheld)
            if new := [hardware_share(d) for d in members if d.key not in known]:
                yield SharesFound(key, (*held.shares, *new), held.kind)


def _find(device_id: str, by_id: Mapping[str, Device]) -> Device | None:
    stem, number = split_id(device_id)
    if (device := by_id.get(device_id)) and not device.units:
        return device
    device = by_id.get(stem)
    return device if device and device.units and number is not None else None


def _sized(share: Share, by_id: Mapping[str, Device]) -> Share:
    """Fill in a share's size and NUMA node, if they are not known."""
    device = by_id.get(share.id) if share.has_ids and not share.size else None
    return id_share(device, share.hardware) if device and device.key == share.key else share
