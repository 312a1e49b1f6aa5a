"""`devwarden wait`: returns once pods that ask for these resources can be admitted."""

import math
import sys
import time
from typing import Any

from devwarden.proto import control
from devwarden.proto.devices import DRA_PREFIX
from devwarden.proto.status import Status
from devwarden.proto.text import printable
from devwarden.supervisor.cli.client import run_dir
from devwarden.supervisor.cli.parser import OK, WARNING

POLL = 0.2


def _obstacle(status: Status, names: list[str], any_health: bool) -> str:
    if not names and not status.ready:
        return "the daemon is still starting"
    served = {resource.name: resource for resource in status.resources}
    for name in names or served:
        # After a move, the side that it has left has only what pods still hold.
        both = filter(None, (served.get(name), served.get(DRA_PREFIX + name) if names else None))
        resource = max(both, key=lambda each: each.healthy, default=None)
        if not resource:
            return f"{name} is not served (these are: {', '.join(served) or 'none'})"
        if not (resource.registered and resource.lists_sent):
            return f"{name} is not registered: {resource.reason}"
        if names and not any_health and not resource.healthy:
            return f"{name} has no Healthy device"
    return ""


def main(flags: dict[str, Any]) -> int:
    folder, timeout = run_dir(flags), flags["timeout"]
    end = math.inf if timeout is None else time.monotonic() + timeout
    said = ""
    while True:
        try:
            limit = min(max(end - time.monotonic(), 1), 10)
            status = control.ask(folder, control.Request("status"), limit)
            obstacle = _obstacle(status, flags["resources"], flags["any_health"])
        except control.ControlError as error:
            obstacle = str(error)
        if not obstacle:
            return OK
        if time.monotonic() >= end:
            print(printable(f"devwarden: gave up after {timeout:g} s: {obstacle}"), file=sys.stderr)
            return WARNING
        if obstacle != said:
            said = obstacle
            print(printable(f"waiting: {obstacle}"), file=sys.stderr)
        time.sleep(POLL)
