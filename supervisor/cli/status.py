"""`devwarden status` shows what is served, how it is doing, and why."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from devwarden.proto import control
from devwarden.proto.jobs import STATIC_POD_PUBLISHER
from devwarden.proto.status import DeviceStatus, ResourceStatus, Status, WorkerStatus
from devwarden.proto.text import encodable
from devwarden.supervisor.cli.client import print_json, run_dir
from devwarden.supervisor.cli.parser import CRITICAL, OK, WARNING
from devwarden.supervisor.cli.repair_status import show_past_repairs, show_repairs
from devwarden.supervisor.cli.screen import Screen, age, fold, fold_names, local_time

# A resource with more devices than this has its like rows folded.
MANY = 16
_HEADER = ("DEVICE", "HEALTH", "SINCE", "NUMA", "LINK", "PROBE", "PID", "RESTARTS", "PODS")
_SPREADS = {"switch": "under one switch", "numa": "on one NUMA node", "split": "split"}


def exit_code(status: Status) -> int:
    """A drain is on purpose, and alarms nobody."""
    failed = {d.resource for d in status.devices if not d.healthy and not d.drained}
    for resource in status.resources:
        if not resource.registered or (resource.name in failed and not resource.healthy):
            return CRITICAL
    if any(pod.state == "rejected" for pod in status.static_pods):
        return CRITICAL
    pods = any(pod.needs_attention for pod in status.static_pods)
    pods |= any(claim.reason for claim in status.claims)
    empty = not status.resources or any(not resource.total for resource in status.resources)
    return WARNING if failed or empty or pods or status.problems else OK


def _device_exit_code(status: Status) -> int:
    """A card that has failed counts even if it is missing, or is too broken to be offered."""
    unlisted = set(status.failed_keys) - {device.key for device in status.devices}
    return OK if all(d.healthy or d.drained for d in status.devices) and not unlisted else CRITICAL


def health_word(device: DeviceStatus) -> str:
    return "Healthy" if device.healthy else "Drained" if device.drained else "Unhealthy"


def _reason(device: DeviceStatus) -> str:
    return f"{device.reason} (remedy: {device.remedy})" if device.remedy else device.reason


def show_reasons(screen: Screen, devices: Sequence[DeviceStatus], *, folded: bool) -> None:
    notes = [(d.name, text) for d in devices for text in (_reason(d), *d.warnings) if text]
    screen.notes(f"{name}: {text}" for name, text in (fold(notes) if folded else notes))


def show_problems(screen: Screen, status: Status) -> None:
    if status.problems:
        screen.line("Problems", "bold red")
    for problem in status.problems:
        screen.line(problem, indent=2)


def show_containers(screen: Screen, status: Status) -> None:
    """Show the containers that have several devices."""
    several = (each for each in status.containers if len(each.devices) > 1)
    if named := [(f"{each.pod or each.pod_uid}/{each.container}", each) for each in several]:
        rows = [
            (name, fold_names(each.devices), _SPREADS[each.spread], "yes" if each.aligned else "no")
            for name, each in named
        ]
        screen.table(("CONTAINER", "DEVICES", "LOCALITY", "ALIGNED"), sorted(rows))
        screen.notes(f"{name}: {each.reason}" for name, each in named if each.reason)


def show_claims(screen: Screen, status: Status) -> None:
    if claims := sorted(status.claims, key=lambda claim: claim.name):
        rows = [(each.name, fold_names(each.devices), " ".join(each.pods)) for each in claims]
        screen.table(("CLAIM", "DEVICES", "PODS"), rows)
        screen.notes(f"{c.name} is not prepared: {c.reason}" for c in claims if c.reason)
        screen.line()


def _show_static_pods(screen: Screen, status: Status) -> None:
    if pods := status.static_pods:
        rows = [
            (p.name, p.file, p.state, "yes" if p.ready else "no", str(p.restarts)) for p in pods
        ]
        screen.table(("STATIC POD", "FILE", "STATE", "READY", "RESTARTS"), rows)
        screen.notes(pod.describe() for pod in pods if pod.reason or pod.edit)
        screen.line()


def _numa(device: DeviceStatus) -> str:
    return "" if device.numa is None else str(device.numa)


def _row(device: DeviceStatus, worker: WorkerStatus | None) -> tuple[str, ...]:
    more = f" +{len(device.pods) - 2}" if len(device.pods) > 2 else ""
    return (
        device.name,
        f" x{device.units}" if device.units else "",
        health_word(device),
        age(device.since),
        _numa(device),
        device.details.get("link", ""),
        device.details.get("probe", ""),
        str(worker.pid or worker.state) if worker else "",
        str(worker.restarts) if worker else "",
        " ".join(device.pods[:2]) + more,
    )


def _heading(resource: ResourceStatus) -> str:
    state = "registered" if resource.registered else "not registered"
    why = f": {resource.reason}" if resource.reason else ""
    return f"{resource.name}: {resource.healthy} of {resource.total} Healthy, {state}{why}"


def show(screen: Screen, status: Status, *, unfolded: bool = False) -> None:
    workers = {worker.name: worker for worker in status.workers}
    for resource in status.resources:
        screen.line(_heading(resource), "bold" if resource.registered else "bold red")
        devices = [device for device in status.devices if device.resource == resource.name]
        folded = not unfolded and (len(devices) > MANY or resource.bundled)
        rows = [_row(device, workers.get(device.worker)) for device in devices]
        if rows:
            shown = fold(rows) if folded else rows
            screen.table(_HEADER, [(name + units, *rest) for name, units, *rest in shown])
        elif not resource.retired:
            screen.line("no device is offered; `devwarden discover` says why", indent=2)
        show_reasons(screen, devices, folded=folded)
        screen.notes(resource.retired)
        if resource.pods and devices and not any(device.pods for device in devices):
            screen.line(f"held by {', '.join(resource.pods)}", indent=2)
        screen.line()
    if not status.resources:
        screen.line("No resources are served; `devwarden discover` says why.")
    if status.repair:
        show_repairs(screen, status.repair)
    _show_static_pods(screen, status)
    show_claims(screen, status)
    show_containers(screen, status)
    listed = {key for d in status.devices for key in (d.key, d.attributes.pci_address)}
    for drain in status.drains:
        if drain.key not in listed:
            name = drain.name if drain.name == drain.key else f"{drain.name} ({drain.key})"
            why = f": {drain.reason}" if drain.reason else ""
            screen.line(f"{name} is drained, and not listed{why}")
    serving = {STATIC_POD_PUBLISHER, *(device.worker for device in status.devices)}
    for worker in status.workers:
        told = any(problem.startswith(worker.note) for problem in status.problems)
        if worker.name not in serving and worker.note and not told:
            screen.line(f"{worker.name}: {worker.note}")
    if not status.ready:
        screen.line("Still starting, or waiting for devices that were Healthy before the reboot.")
    show_problems(screen, status)


def _show_device(screen: Screen, status: Status) -> None:
    for device in status.devices:
        screen.line(f"{device.name} in {device.resource}: {health_word(device)}", "bold")
        worker = next((w for w in status.workers if w.name == device.worker), None)
        facts = [("reason", device.reason), ("remedy", device.remedy)]
        facts += (("warning", text) for text in device.warnings)
        facts += [("identity", device.key), ("NUMA node", _numa(device))]
        facts += [("PCIe path", " ".join(device.pcie_path)), ("part of", device.parent)]
        facts += [*device.details.items(), ("pods", " ".join(device.pods))]
        facts.append(("claims", " ".join(device.claims)))
        if worker:
            process = f"{worker.state}, PID {worker.pid or '-'}, {worker.restarts} restarts"
            facts.append(("worker", f"{worker.name}, {process}, {worker.hangs} hangs"))
        if device.grant:
            facts.append(("nodes", " ".join(node.path for node in device.grant.nodes)))
            facts += [("env", f"{name}={value}") for name, value in device.grant.env.items()]
        screen.table(("", ""), [fact for fact in facts if fact[1]])
        screen.line("Recent changes", "bold")
        changes = [
            (local_time(c.time), "Healthy" if c.healthy else "Unhealthy", c.reason)
            for c in device.history
        ]
        screen.table(("TIME", "HEALTH", "REASON"), changes)
        show_past_repairs(screen, device.repairs)
    unlisted = set(status.keys) - {device.key for device in status.devices}
    for each in status.skipped:
        if each.key in unlisted:
            screen.line(f"{each.name} is left out: {each.reason}")
    if repairs := status.repair:
        keys = {device.key for device in status.devices}
        if own := tuple(card for card in repairs.cards if not keys.isdisjoint(card.keys)):
            show_repairs(screen, replace(repairs, cards=own))


def _print(screen: Screen, status: Status, flags: dict[str, Any]) -> None:
    if flags["json"]:
        print_json(status, one_line=flags["watch"])
    elif flags["device"]:
        _show_device(screen, status)
    else:
        show(screen, status, unfolded=flags["all"])


def _watch(screen: Screen, folder: str, request: control.Request, flags: dict[str, Any]) -> int:
    """Redraw a terminal each second, or print each change to a pipe. Outlast a restart."""
    last: Status | str | None = None
    redraw = screen.terminal and not flags["json"]
    while True:
        current: Status | str
        try:
            status = control.ask(folder, request)
            workers = tuple(replace(worker, probe_seconds=0) for worker in status.workers)
            current = replace(status, workers=workers)
        except control.ControlError as error:
            if last is None:
                raise
            current = str(error)
        if redraw or current != last:
            with screen.console:
                if redraw:
                    screen.console.clear()
                if not isinstance(current, str):
                    _print(screen, status, flags)
                elif flags["json"]:
                    print_json({"error": current}, one_line=True)
                else:
                    screen.line(current)
        last = current
        time.sleep(1)


def main(flags: dict[str, Any]) -> int:
    screen, folder = Screen(), run_dir(flags)
    request = control.Request("status", (encodable(flags["device"]),) if flags["device"] else ())
    if flags["watch"]:
        return _watch(screen, folder, request, flags)
    status = control.ask(folder, request)
    _print(screen, status, flags)
    return _device_exit_code(status) if flags["device"] else exit_code(status)
