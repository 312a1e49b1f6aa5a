"""`devwarden drain` and `undrain`."""

import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from devwarden.proto import control
from devwarden.proto.status import DeviceStatus, Holder, Status
from devwarden.proto.text import encodable, printable
from devwarden.supervisor.cli.client import WaitReporter, print_json, run_dir
from devwarden.supervisor.cli.parser import OK, WARNING, CommandError
from devwarden.supervisor.cli.screen import fold, fold_names
from devwarden.supervisor.system.pod_cgroups import is_on_node

# Seconds between questions while it waits.
POLL = 0.5
# An undrain that takes more than this many seconds says what it waits for.
QUIET_FOR = 3.0


def words_of(flags: dict[str, Any]) -> tuple[str, ...]:
    if bool(flags["devices"]) == flags["all"]:
        raise CommandError("name the devices or a resource, or else give --all")
    return tuple(map(encodable, flags["devices"]))


def drain(flags: dict[str, Any]) -> int:
    if flags["timeout"] is not None and not flags["wait"]:
        raise CommandError("--timeout needs --wait")
    folder, words, reason = run_dir(flags), words_of(flags), encodable(flags["reason"])
    request = control.Request("drain", words, flags["all"], reason)
    status = control.ask(folder, request)
    for line in () if flags["json"] else _describe(status, words):
        print(printable(line), flush=True)
    left = _wait(folder, status, flags["timeout"]) if flags["wait"] else status.holders
    if flags["json"]:
        _print_outcome(status, left or ())
    elif left is None and status.holders:
        print("The last holder has gone.")
    return WARNING if flags["wait"] and left is not None else OK


def _print_outcome(status: Status, holders: Iterable[Holder]) -> None:
    fields = "name", "key", "resource", "drained", "healthy", "reason", "recovers_in"
    devices = [{field: getattr(device, field) for field in fields} for device in status.devices]
    about_pods = {"holders": list(holders), "pods_known": status.pods_known}
    print_json({"changed": status.changed, "keys": status.keys, "devices": devices, **about_pods})


def _describe(status: Status, words: tuple[str, ...]) -> Iterable[str]:
    names = list(dict.fromkeys(device.name for device in status.devices))
    resources = [r for r in status.resources if r.name in {d.resource for d in status.devices}]
    verb, them = ("are", "them") if len(names or words) > 1 else ("is", "it")
    verb += "" if status.changed else " already"
    if names:
        yield f"{fold_names(names)} {verb} drained from {', '.join(r.name for r in resources)}."
    else:
        yield f"{' '.join(words)} {verb} drained." if status.keys else "There is nothing to drain."
    if pods := sorted({holder.pod for holder in status.holders if holder.pod}):
        yield f"Still held by: {', '.join(pods)}"
    elif not status.pods_known:
        yield f"Which pods hold {them} is unknown: the kubelet's PodResources API does not answer."
    elif status.holders:
        yield "Still held by a pod that is only just being admitted."
    else:
        yield f"No pod holds {them}."
    yield from work_in_hand(status)


def work_in_hand(status: Status) -> Iterable[str]:
    """Tell of the resets and tests on the status's devices, which nothing can call back."""
    keys = {device.key for device in status.devices}
    for card in status.repair.cards if status.repair else ():
        if card.step in ("resetting", "verifying") and not keys.isdisjoint(card.keys):
            yield f"{card.name} is {card.step}; what has begun will run to its end."


def _wait(folder: str, status: Status, timeout: float | None) -> tuple[Holder, ...] | None:
    """Return None once nothing holds the devices, or else the holders when the time is up."""
    waiting = WaitReporter(timeout)
    request, trouble = control.Request("holders", status.keys), ""
    # By UID: the pods that have let go, as far as the kubelet is concerned, and may still run.
    ending: dict[str, Holder] = {}
    while True:
        ending |= {holder.pod_uid: holder for holder in status.holders if holder.pod_uid}
        ending = {uid: holder for uid, holder in ending.items() if is_on_node(uid)}
        holders = {
            h.pod or h.pod_uid or "a recent grant" for h in (*status.holders, *ending.values())
        }
        if not (obstacle := trouble or (holders and f"held by {', '.join(sorted(holders))}")):
            return None
        if not waiting.goes_on(obstacle):
            return tuple(sorted({*status.holders, *ending.values()}))
        time.sleep(POLL)
        try:
            answer = control.ask(folder, request, min(max(waiting.seconds_left, 2), 10))
        except control.ControlError as error:
            trouble = str(error)  # A restart is sat out.
            continue
        status, trouble = answer, "" if answer.ready else "the daemon is still starting"


def _state(device: DeviceStatus) -> str:
    if device.recovers_in is not None:
        return f"good again, and will be Healthy in {math.ceil(device.recovers_in)} s"
    return "Healthy" if device.healthy else f"still Unhealthy: {device.reason}"


def print_states(status: Status, news: str) -> None:
    rows = ((device.name, device.resource, _state(device)) for device in status.devices)
    for name, resource, state in fold(rows):
        print(printable(f"{name} {news}; in {resource} it is {state}"))


def undrain(flags: dict[str, Any]) -> int:
    request = control.Request("undrain", words_of(flags), flags["all"], clear=flags["clear"])
    why = "the devices are probed first, which takes about 100 s if a driver hangs"
    notice = threading.Timer(QUIET_FOR, WaitReporter().goes_on, [why])
    notice.start()
    try:
        status = control.ask(run_dir(flags), request, 2 * control.REPROBE_LIMIT)
    finally:
        notice.cancel()
    if flags["json"]:
        _print_outcome(status, status.holders)
        return OK
    if flags["all"] and not status.devices:
        print("Nothing is drained.")
    elif not status.devices:
        names = printable(" ".join(request.words))
        print(f"{names} is not drained any more, and is not listed at present.")
    print_states(status, "is not drained")
    if status.devices and not status.changed:
        print("Nothing has changed.")
    return OK
