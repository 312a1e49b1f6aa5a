"""Finds which of our devices a claim has, and which containers on this node are given them."""

import math
from collections.abc import Iterator

from lightkube.utils.quantity import parse_quantity

from devwarden.proto.claims import CAPACITY, DRIVER, AllocatedClaim, Choice, ClaimRef, ClaimUser
from devwarden.workers.kube.apiserver import ApiServer, ApiTrouble, Object


async def fetch(api: ApiServer, ref: ClaimRef) -> AllocatedClaim:
    claim = await api.claim(ref.namespace, ref.name)
    if claim["metadata"]["uid"] != ref.uid:
        raise ApiTrouble("it has been deleted, and another claim has its name")
    if not (allocation := claim.get("status", {}).get("allocation")):
        raise ApiTrouble("the scheduler has not allocated it; a pod with a claim takes no nodeName")
    results = [r for r in allocation.get("devices", {}).get("results", ()) if r["driver"] == DRIVER]
    if foreign := {result["pool"] for result in results} - {api.name}:
        raise ApiTrouble(f"its devices are those of node {min(foreign)}, and this is {api.name}")
    choices = map(_choice, results)
    pods = await api.pods(ref.namespace)
    return AllocatedClaim(tuple(choices), tuple(u for pod in pods for u in users(pod, ref.name)))


def _choice(result: Object) -> Choice:
    amount = math.ceil(parse_quantity(result.get("consumedCapacity", {}).get(CAPACITY)) or 0)
    admin, share = bool(result.get("adminAccess")), result.get("shareID", "")
    return Choice(_base(result["request"]), result["device"], admin, amount, share)


def _base(request: str) -> str:
    """Strip the alternative from "request/alternative", since containers name the request."""
    return request.partition("/")[0]


def users(pod: Object, claim: str) -> Iterator[ClaimUser]:
    meta, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    named = (*spec.get("resourceClaims", ()), *status.get("resourceClaimStatuses", ()))
    # The aliases are the pod's own names for the claim.
    aliases = {each["name"] for each in named if each.get("resourceClaimName") == claim}
    # The scheduler makes a claim of its own for the limits that a DeviceClass stands for.
    extended = status.get("extendedResourceClaimStatus", {})
    mappings = extended["requestMappings"] if extended.get("resourceClaimName") == claim else ()
    if not (aliases or mappings) or status.get("phase") in ("Succeeded", "Failed"):
        return
    who, found = (f"{meta['namespace']}/{meta['name']}", meta["uid"]), False
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        asked = container.get("resources", {}).get("claims", ())
        requests = [_base(each.get("request", "")) for each in asked if each["name"] in aliases]
        requests += (m["requestName"] for m in mappings if m["containerName"] == container["name"])
        if requests:
            found = True
            yield ClaimUser(*who, container["name"], tuple(requests) if all(requests) else ())
    if not found:
        yield ClaimUser(*who)
