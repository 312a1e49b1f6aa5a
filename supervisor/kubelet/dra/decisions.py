"""Whether a claim may have its devices, and what they grant just now. These are pure functions."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from devwarden.proto.claims import AllocatedClaim, Choice, ClaimRef
from devwarden.proto.devices import Grant
from devwarden.supervisor.allocations.allocation import Share
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice, claimed
from devwarden.supervisor.allocations.events import ClaimRenewed
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.refusal import Refusal

# It tells whether a grant of this kind may lead to another card than that of the share.
IsStale = Callable[[str, Share, Grant], bool]


def prepare(
    ref: ClaimRef,
    allocated: AllocatedClaim,
    claims: Mapping[str, Claim],
    catalog: Catalog,
    boot_id: str,
) -> Claim:
    """Return the claim with its devices, or raise Refusal.

    A claim keeps what it already has, through a fault, a drain and any change of the config.
    """
    earlier = claims.get(ref.uid) or Claim(ref)
    had = {} if earlier.unprepared else {device.choice: device for device in earlier.devices}
    devices = tuple(
        _again(had[choice], catalog, rebooted=earlier.boot_id != boot_id)
        if choice in had
        else _new(choice, ref, claims, catalog)
        for choice in allocated.choices
    )
    _check_slots((d for d in devices if not (d.choice in had or d.choice.admin)), catalog)
    pod_uids = set(earlier.pod_uids)
    if earlier.unprepared or not pod_uids:
        pod_uids.update(user.pod_uid for user in allocated.users)
    return Claim(ref, devices, allocated.users, tuple(sorted(pod_uids)), boot_id)


def _new(
    choice: Choice, ref: ClaimRef, claims: Mapping[str, Claim], catalog: Catalog
) -> ClaimedDevice:
    if not (item := catalog.items.get(choice.device)):
        raise Refusal(f"{choice.device[:100]} is not served through DRA; re-create the pod")
    device = item.entry.device
    # An administrator may have a failed device, unless it has gone and so grants nothing.
    if item.reason and (not choice.admin or device.grant == Grant()):
        raise Refusal(f"{device.name} is Unhealthy: {item.reason}")
    # The scheduler frees the device of a pod that is deleted by force while it still runs.
    for other in () if choice.admin else claims.values():
        same = (each for each in other.devices if each.choice.device == choice.device)
        if other.ref.uid != ref.uid and any(not each.choice.admin for each in same):
            raise Refusal(f"{device.name} is still held by claim {other.ref}")
    return claimed(choice, item.resource, device)


def _again(device: ClaimedDevice, catalog: Catalog, *, rebooted: bool) -> ClaimedDevice:
    found = catalog.find(device.share.key, device.resource)
    if found and rebooted:
        device = replace(device, stale=True)
    # After a reboot the pod is not running, and must not start on a failed or drained device.
    failed = found and (found[1].faulty or (rebooted and found[1].drained))
    if found and failed and device.stale and not device.choice.admin:
        raise Refusal(f"{device.name} is Unhealthy: {found[1].reason}")
    if (device := renewed(device, catalog)).stale:
        raise Refusal(f"{device.name} is gone, or is no longer offered; re-create the pod")
    return device


def _check_slots(devices: Iterable[ClaimedDevice], catalog: Catalog) -> None:
    slots = (each for each in devices if each.share.numbered)
    for (resource, request), count in Counter(
        (d.resource, d.choice.request) for d in slots
    ).items():
        if count > 1 and catalog.one_slot_only(resource):
            why = "more slots of a shared device are not more of it"
            raise Refusal(f"request {request} must ask for 1, not {count}: {why}")


def renewal(claim: Claim, catalog: Catalog, is_stale: IsStale) -> ClaimRenewed:
    """Give the claim the nodes that its cards have now.

    Only `is_stale` knows of a card that went, or went and came back, while we were stopped.
    """
    devices = (renewed(d, catalog, moved=is_stale(d.kind, d.share, d.grant)) for d in claim.devices)
    checked = (replace(d, stale=True) if is_stale(d.kind, d.share, d.grant) else d for d in devices)
    return ClaimRenewed(claim.ref.uid, tuple(checked))


def renewed(device: ClaimedDevice, catalog: Catalog, *, moved: bool = False) -> ClaimedDevice:
    """Return the device with the nodes that its card has now.

    Its variables change only if it is stale or `moved`.
    """
    found = catalog.find(device.share.key, device.resource)
    if not found or found[1].starting:
        return device
    resource, entry = found
    now = entry.device
    if entry.faulty and not now.grant.nodes and (device.stale or device.grant.nodes):
        return replace(device, stale=True)
    if now.hardware != device.share.hardware:
        # A CPU is offered with other siblings by now. It has no nodes that could have changed.
        return replace(device, stale=device.stale and bool(device.grant.nodes))
    if device.stale and entry.faulty and not device.choice.admin:
        return device  # A card that is down lacks some of its variables, such as a GID index.
    if device.stale:
        return replace(device, name=now.name, grant=now.grant, joins=resource.joins, stale=False)
    if not now.grant.nodes:
        return device  # The config no longer grants any, which applies to what is free.
    if moved:
        # It keeps the variables that its card lacks while it is down.
        grant = replace(now.grant, env=(device.grant.env if entry.faulty else {}) | now.grant.env)
        return replace(device, name=now.name, grant=grant, joins=resource.joins)
    return replace(
        device, grant=replace(device.grant, nodes=now.grant.nodes, mounts=now.grant.mounts)
    )
