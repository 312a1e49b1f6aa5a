"""`devwarden drain` and `undrain`."""

from typing import Any

from devwarden.proto import control
from devwarden.supervisor.cli.client import run_dir
from devwarden.supervisor.cli.parser import OK
from devwarden.supervisor.system.text import encodable, printable


def drain(flags: dict[str, Any]) -> int:
    device, reason = (encodable(flags[k]) for k in ("device", "reason"))
    status = control.ask(run_dir(flags), control.Request("drain", device, reason))
    resources = [r for r in status.resources if r.name in {d.resource for d in status.devices}]
    names = ", ".join(resource.name for resource in resources)
    if not status.devices:
        print(printable(f"{device} is drained."))
        return OK
    drained = ", ".join(dict.fromkeys(listed.name for listed in status.devices))
    print(printable(f"{drained} {'are' if ',' in drained else 'is'} drained from {names}."))
    pods = sorted({pod for listed in status.devices for pod in listed.pods})
    if pods:
        print(printable(f"Still held by: {', '.join(pods)}"))
    elif not status.pods_known:
        print("Which pods hold it is unknown: the kubelet's PodResources API does not answer.")
    elif others := sorted({pod for r in resources if not r.tracked for pod in r.pods}):
        print(printable(f"It may still be held by: {', '.join(others)}"))
    else:
        print("No pod holds it.")
    return OK


def undrain(flags: dict[str, Any]) -> int:
    request = control.Request("undrain", printable(flags["device"]), clear=flags["clear"])
    status = control.ask(run_dir(flags), request, 2 * control.REPROBE_LIMIT)
    if not status.devices:
        print(
            printable(f"{flags['device']} is not drained any more, and is not listed at present.")
        )
    for device in status.devices:
        state = "Healthy" if device.healthy else f"still Unhealthy: {device.reason}"
        print(printable(f"{device.name} is not drained; in {device.resource} it is {state}"))
    return OK
