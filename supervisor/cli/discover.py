"""`devwarden discover` shows what this config would serve, and what it would leave out."""

from typing import Any

from devwarden.proto.kinds import scanners
from devwarden.proto.settings import DEVICE_TABLES
from devwarden.proto.status import DeviceStatus
from devwarden.supervisor.cli.client import print_json
from devwarden.supervisor.cli.parser import OK, WARNING
from devwarden.supervisor.cli.replay import with_its_config
from devwarden.supervisor.cli.screen import Screen, fold
from devwarden.supervisor.cli.status import health_word, show_problems, show_reasons
from devwarden.supervisor.cli.survey import survey
from devwarden.supervisor.config.load import load


def _row(device: DeviceStatus) -> tuple[str, ...]:
    ids = f"{device.id}0 to {device.id}{device.units - 1}" if device.units else device.id
    parts: list[str] = []
    if grant := device.grant:
        parts += [node.path for node in grant.nodes]
        parts += [*grant.mounts, *(f"{name}={value}" for name, value in grant.env.items())]
    return device.name, health_word(device), ids or "any", " ".join(parts)


def main(flags: dict[str, Any]) -> int:
    status, _ = survey(settings := load(with_its_config(flags)))
    if flags["json"]:
        fields = ("resources", "devices", "skipped", "problems", "problem_details")
        print_json({name: getattr(status, name) for name in fields})
        return WARNING if status.problems else OK
    screen = Screen()
    for resource in status.resources:
        why = f": {resource.reason}" if resource.reason else ""
        screen.line(f"{resource.name}: {resource.healthy} of {resource.total} Healthy{why}", "bold")
    if not status.resources:
        screen.line("Nothing would be served.", "bold")
    for node in sorted({d.numa for d in status.devices}, key=lambda n: (n is None, n)):
        for resource in status.resources:
            devices = [d for d in status.devices if (d.numa, d.resource) == (node, resource.name)]
            if devices:
                place = "No NUMA node" if node is None else f"NUMA node {node}"
                screen.line()
                screen.line(f"{place}, {resource.name}", "bold")
                rows = list(map(_row, devices))
                screen.table(
                    ("DEVICE", "HEALTH", "IDS", "GRANT"), fold(rows) if resource.bundled else rows
                )
                show_reasons(screen, devices, folded=False)
    if status.skipped:
        screen.line()
        screen.line("Left out", "bold")
        screen.table(("DEVICE", "REASON"), [(s.name, s.reason) for s in status.skipped])
    searched = {unit.kind for unit in scanners(settings)}
    if off := [name for name in DEVICE_TABLES if name not in searched]:
        screen.line()
        screen.line(f"The config has no table for these, so none is looked for: {', '.join(off)}")
    show_problems(screen, status)
    return WARNING if status.problems else OK
