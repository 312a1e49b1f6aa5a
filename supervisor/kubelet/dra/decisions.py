"""Whether a claim may have its devices, and what they grant just now. These are pure functions."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from devwarden.proto.claims import AllocatedClaim, Choice, ClaimRef
from devwarden.proto.devices import Device, Grant, numbered
from devwarden.supervisor.allocations.allocation import DIGITS
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice, by_choice, claimed
from devwarden.supervisor.allocations.events import ClaimRenewed
from devwarden.supervisor.inventory.snapshot import Entry
from devwarden.supervisor.kubelet.dra import cpus
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.refusal import Refusal

# It tells whether a device's grant may lead to another card than its own, or to none.
IsStale = Callable[[ClaimedDevice], bool]


def prepare(
    ref: ClaimRef,
    allocated: AllocatedClaim,
    claims: Mapping[str, Claim],
    catalog: Catalog,
    boot_id: str,
) -> Claim:
    """Return the claim with its devices, or raise Refusal.

    A claim keeps what it already has through a fault, a drain and any change of the config, since
    its pod may be running. After a reboot or an Unprepare, its devices are checked again.
    """
    earlier = claims.get(ref.uid) or Claim(ref)
    had = _kept(earlier, allocated, catalog)
    others = [claim for claim in claims.values() if claim.ref.uid != ref.uid]
    rebooted = earlier.boot_id != boot_id
    chosen = {c: [_again(d, catalog, rebooted=rebooted) for d in own] for c, own in had.items()}
    # An amount comes last, since it can do with any CPUs that the claim's other devices leave.
    for choice in sorted(allocated.choices, key=lambda each: each.amount > 0):
        if choice not in had:
            so_far = Claim(ref, tuple(device for own in chosen.values() for device in own))
            chosen[choice] = _new(choice, so_far, others, catalog)
    devices = tuple(device for choice in allocated.choices for device in chosen[choice])
    _check_slots((d for d in devices if not (d.choice in had or d.choice.admin)), catalog)
    pod_uids = set(earlier.pod_uids)
    if earlier.unprepared or not pod_uids:
        pod_uids.update(user.pod_uid for user in allocated.users)
    return Claim(ref, devices, allocated.users, tuple(sorted(pod_uids)), boot_id)


def _kept(
    earlier: Claim, allocated: AllocatedClaim, catalog: Catalog
) -> dict[Choice, list[ClaimedDevice]]:
    """Return what the claim keeps. Once it has been unprepared, that is only the CPUs picked.

    A pod may still run on those. But they go to a further pod only while they are Healthy.
    """
    had = {c: own for c, own in by_choice(earlier.devices).items() if c in allocated.choices}
    if not earlier.unprepared:
        return had
    picked = {choice: own for choice, own in had.items() if choice.amount}
    for device in (device for own in picked.values() for device in own):
        if (found := catalog.find(device)) and found[1].reason:
            raise Refusal(f"{device.name} is Unhealthy: {found[1].reason}")
    return picked


def _new(
    choice: Choice, claim: Claim, others: Sequence[Claim], catalog: Catalog
) -> list[ClaimedDevice]:
    """Return the devices for one choice. `claim` has those of the choices before it."""
    # The scheduler can give out what is held. It frees the device of a pod that is deleted by force
    # while it still runs, and it does not know that a CPU and the block that has it are the same.
    held = [] if choice.admin else [(c, d) for c in (*others, claim) for d in c.held]
    by_hardware = {key: holder for holder, device in held for key in device.share.hardware}
    if item := catalog.items.get(choice.device):
        resource, reasons = item.resource, [(item.entry, item.reason)]
    elif group := catalog.groups.get(choice.device):
        entries = group.entries
        if group.is_amount and not choice.admin:
            entries = _pick(choice, group, claim, by_hardware)
        resource, reasons = group.resource, [(entry, entry.reason) for entry in entries]
    else:
        raise Refusal(f"{choice.device[:100]} is not served through DRA; re-create the pod")
    for entry, reason in reasons:
        device = entry.device
        # An administrator may have a failed device, unless it has gone and so grants nothing.
        if reason and (not choice.admin or entry.bars_admins or device.grant == Grant()):
            raise Refusal(f"{device.name} is Unhealthy: {reason}")
        holders = [] if device.units else list(filter(None, map(by_hardware.get, device.hardware)))
        if item:
            holders += (holder for holder, each in held if each.choice.device == choice.device)
        if holders:
            raise Refusal(f"{device.name} is still held by claim {holders[0].ref}")
    return [claimed(choice, resource, entry.device) for entry, _ in reasons]


def _pick(
    choice: Choice, group: cpus.CpuGroup, claim: Claim, held: Mapping[str, Claim]
) -> tuple[Entry, ...]:
    if not choice.amount:
        fix = "turn on its gate DRAConsumableCapacity, and re-create the pod"
        raise Refusal(f"the scheduler has given it no amount of {choice.device}; {fix}")
    healthy = [entry for entry in group.entries if not entry.reason]
    free = [entry for entry in healthy if held.keys().isdisjoint(entry.device.hardware)]
    if (count := cpus.threads(free)) < choice.amount:
        bad = cpus.threads(group.entries) - cpus.threads(healthy)
        rest = f"claims hold {cpus.threads(healthy) - count}, and {bad} are Unhealthy"
        raise Refusal(
            f"it needs {choice.amount} CPUs of {choice.device}, but {count} are free: {rest}"
        )
    own = {device.share.key for device in claim.held}
    return tuple(cpus.pick(free, choice.amount, (e for e in healthy if e.device.key in own)))


def _again(device: ClaimedDevice, catalog: Catalog, *, rebooted: bool) -> ClaimedDevice:
    found = catalog.find(device)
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
            why = "extra slots give no larger share of the device"
            raise Refusal(f"request {request} must ask for 1, not {count}: {why}")


def renewal(claim: Claim, catalog: Catalog, is_stale: IsStale) -> ClaimRenewed:
    """Give the claim the nodes that its cards have now.

    Only `is_stale` knows of a card that went, or went and came back, while we were stopped.
    """
    devices = []
    for old in claim.devices:
        new = renewed(old, catalog, moved=(stale := is_stale(old)))
        stale = stale if new == old else is_stale(new)
        devices.append(replace(new, stale=True) if stale else new)
    return ClaimRenewed(claim.ref.uid, tuple(devices))


def renewed(device: ClaimedDevice, catalog: Catalog, *, moved: bool = False) -> ClaimedDevice:
    """Return the device with the nodes that its card has now.

    A container that restarts gets this grant, so it keeps its variables wherever they still hold.
    They are renewed if the grant is `stale`, as after a reboot, if the card has been renamed, or if
    it has `moved`, which means that it has other nodes or another card has its former names.
    """
    found = catalog.find(device)
    if not found or found[1].starting:
        return device  # Nothing newer is known of it.
    resource, entry = found
    now = entry.device
    if not numbered(device.grant.nodes):
        device = replace(device, own_nodes=now.own_nodes)
    had_nodes = device.stale or numbered(device.grant.nodes)
    if entry.faulty and had_nodes and not numbered(now.grant.nodes):
        # The card has lost its nodes, and they may be another card's by now.
        return replace(device, stale=True)
    if now.hardware != device.share.hardware:
        # A CPU is offered with other siblings by now. It has no nodes that could have changed.
        return replace(device, stale=device.stale and bool(device.grant.nodes))
    if device.stale and entry.faulty and not device.choice.admin:
        return device  # A card that is down lacks some of its variables, such as a GID index.
    if device.stale:
        return replace(device, name=now.name, grant=now.grant, joins=resource.joins, stale=False)
    # If the config no longer grants any nodes, that applies to what is free.
    grant = now.grant if now.grant.nodes else device.grant
    if (moved and now.grant.nodes) or _is_renamed(device, now):
        return replace(device, name=now.name, grant=replace(grant, env=_env(device, entry)))
    return replace(device, grant=replace(device.grant, nodes=grant.nodes, mounts=grant.mounts))


def _is_renamed(device: ClaimedDevice, now: Device) -> bool:
    """Return whether the card has a new name, or has a new netdev in its variables."""
    before, after = (",".join(each.grant.env.values()).split(",") for each in (device, now))
    return now.name != device.name or any(
        n in after and n not in before for n in now.naming.netdevs
    )


def _env(device: ClaimedDevice, entry: Entry) -> dict[str, str]:
    """Return the claim's own variables, with the values that they should have now.

    The config may no longer set one, and a card that is down has no GID index. Such a variable
    stays, with the card's new name and nodes in it.
    """
    now = entry.device
    nodes = {node.rstrip(DIGITS): node for node in numbered(now.grant.nodes)}
    words = {old: nodes.get(old.rstrip(DIGITS), old) for old in numbered(device.grant.nodes)}
    words[device.name] = now.name
    pattern = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, words))})(?!\w)")
    return {
        name: now.grant.env.get(name) or pattern.sub(lambda old: words[old[0]], value)
        for name, value in device.grant.env.items()
        if name in now.grant.env or entry.faulty or device.joins.get(name) != "same"
    }
