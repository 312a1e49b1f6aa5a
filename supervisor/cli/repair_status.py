"""This module shows repairs in `devwarden status`."""

from collections.abc import Sequence

from devwarden.proto.repairs import RepairEvent, Repairs
from devwarden.supervisor.cli.screen import Screen, age, local_time

_MODES = {"off": "off", "plan": "only planned, so nothing is done", "on": "on"}


def show_repairs(screen: Screen, repairs: Repairs) -> None:
    """Show each repair's step, and what it waits for or would do."""
    paused = ", and paused" if repairs.paused else ""
    screen.line(f"Repair is {_MODES[repairs.mode]}{paused}", "bold")
    if repairs.stopped:
        screen.notes([f"no repair goes on: {repairs.stopped}"])
    rows = [
        (c.name, c.step, age(c.since), age(c.started), c.remedy or "", " ".join(c.pods))
        for c in repairs.cards
    ]
    if rows:
        screen.table(("CARD", "STEP", "SINCE", "STARTED", "REMEDY", "PODS"), rows)
    for card in repairs.cards:
        steps = ("waits for", card.waits_for), ("would", card.plan)
        screen.notes(f"{card.name}: {verb} {text}" for verb, text in steps if text)
    screen.line()


def show_past_repairs(screen: Screen, events: Sequence[RepairEvent]) -> None:
    if events:
        screen.line("Repairs", "bold")
        rows = [(local_time(e.time), e.event, f"{e.seconds:.0f}s", e.message) for e in events]
        screen.table(("TIME", "EVENT", "AFTER", "WHAT HAPPENED"), rows)
