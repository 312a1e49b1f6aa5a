"""This decides which claims remain, from our claims and the kubelet's. These are pure functions."""

from collections.abc import Mapping

from msgspec.structs import replace

from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.events import KubeletClaimsRead


def ending_pods(claims: Mapping[str, Claim], read: KubeletClaimsRead) -> set[str]:
    """Return the UIDs of the pods that keep a claim only for as long as they run."""
    ending: set[str] = set()
    for uid, claim in claims.items():
        theirs = (read.claims or {}).get(uid)
        if theirs or claim.unprepared:
            ending.update(set(claim.pod_uids).difference(theirs.pod_uids if theirs else ()))
    return ending


def remaining_claims(
    ours: Mapping[str, Claim], read: KubeletClaimsRead, boot_id: str
) -> dict[str, Claim]:
    """Return the claims that remain. Any pod with a folder may run, unless it is known to be over.

    Unprepare does not prove that a claim is over. While another driver has yet to unprepare it, the
    kubelet lets new pods join it. And as it ends a second pod of the claim that it never started,
    Kubernetes 1.34 unprepares the claim under the first.
    """
    alive = read.pod_uids - read.ended
    merged = {}
    for uid, claim in ours.items():
        in_this_boot = claim.boot_id == boot_id
        if claim.unprepared:
            if in_this_boot and (pods := alive.intersection(claim.pod_uids)):
                merged[uid] = claim.for_pods(pods)
        # A kubelet that has lost its file never unprepares a claim, whose pods may still run.
        elif read.claims is None or (in_this_boot and read.pod_uids.intersection(claim.pod_uids)):
            merged[uid] = claim
    for uid, theirs in (read.claims or {}).items():
        claim = ours.get(uid) or Claim(theirs.ref)
        pods = alive.intersection(claim.pod_uids)
        rejoined = claim.unprepared and not set(theirs.pod_uids) <= set(claim.pod_uids)
        if not claim.devices or (rejoined and not pods):
            claim = theirs.in_boot(boot_id)
            staying = {key: ours[key] for key in ours.keys() & (read.claims or {})} | merged
            if _is_overtaken(claim, staying):
                claim = replace(claim, devices=())
        elif rejoined:
            claim = replace(claim, unprepared=False)
        merged[uid] = claim.for_pods(pods.union(theirs.pod_uids))
    return merged


def _is_overtaken(restored: Claim, claims: Mapping[str, Claim]) -> bool:
    """Return whether another claim has been given its hardware while its notes were unwritten.

    The kubelet writes them only once every driver has answered. If our state is lost before that,
    its CPUs can be picked again. It has had no CDI spec since, so none of its containers runs.
    """
    others = (claim for uid, claim in claims.items() if uid != restored.ref.uid)
    held = [device for claim in others for device in claim.held if not device.share.numbered]
    taken = {key for device in held for key in device.share.hardware}
    return any(not taken.isdisjoint(device.share.hardware) for device in restored.held)
