"""The Node's condition that names the failed devices."""

import time
from collections.abc import Sequence

from devwarden.workers.kube.apiserver import Object
from devwarden.workers.kube.wording import summary, timestamp

TYPE = "DeviceFailure"


def present(node: Object) -> Object:
    conditions = node.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each.get("type") == TYPE), {})


def patch(node: Object, failed: Sequence[tuple[str, str]] | None) -> Object:
    """`failed` has each device's name and reason; None takes the condition away."""
    last = present(node)
    if failed is None:
        return last and {"status": {"conditions": [{"type": TYPE, "$patch": "delete"}]}}
    new = {
        "type": TYPE,
        "status": str(bool(failed)),
        "reason": "DeviceFailed" if failed else "NoDeviceFailed",
        "message": summary(failed) or "no device has failed",
    }
    if new.items() <= last.items():
        return {}
    new["lastHeartbeatTime"] = timestamp(time.time())
    if new["status"] != last.get("status"):
        new["lastTransitionTime"] = new["lastHeartbeatTime"]
    return {"status": {"conditions": [new]}}
