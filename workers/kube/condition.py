"""The Node's condition that names the failed devices."""

import time
from collections.abc import Sequence

from devwarden.workers.kube.apiserver import Object
from devwarden.workers.kube.wording import summary, timestamp

TYPE = "DeviceFailure"
_FAILED, _FINE = "DeviceFailed", "NoDeviceFailed"


def present(node: Object) -> Object:
    """Return our condition on the Node, ignoring one of this type from another program."""
    found = (c for c in node.get("status", {}).get("conditions") or () if c.get("type") == TYPE)
    return next((each for each in found if each.get("reason") in (_FAILED, _FINE)), {})


def patch(node: Object, failed: Sequence[tuple[str, str]] | None) -> Object:
    """Return the patch for `failed`, each device's name and reason. None removes the condition."""
    last = present(node)
    if failed is None:
        return last and {"status": {"conditions": [{"type": TYPE, "$patch": "delete"}]}}
    new = {
        "type": TYPE,
        "status": str(bool(failed)),
        "reason": _FAILED if failed else _FINE,
        "message": summary(failed) or "no device has failed",
    }
    if new.items() <= last.items():
        return {}
    new["lastHeartbeatTime"] = timestamp(time.time())
    if new["status"] != last.get("status"):
        new["lastTransitionTime"] = new["lastHeartbeatTime"]
    return {"status": {"conditions": [new]}}
