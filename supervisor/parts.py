"""The parts that find and judge devices. The daemon serves with them; `discover` only looks."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from devwarden.proto.devices import Place
from devwarden.proto.facts import DeclaredPlaces, Wishes
from devwarden.proto.messages import Unit
from devwarden.proto.settings import Paths, Settings
from devwarden.proto.status import Drain
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.files import holds_file
from devwarden.supervisor.allocations.migrations import open_record
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.config.load import ConfigFiles
from devwarden.supervisor.config_keeper import config_file
from devwarden.supervisor.control.status import StatusBuilder
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.observers.boot_hold import HealthyDevices
from devwarden.supervisor.observers.events import StoredEvents
from devwarden.supervisor.observers.facts import InventoryFacts
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.observers.past import HistoryFile, Past
from devwarden.supervisor.placement.layouts import Layouts
from devwarden.supervisor.placement.placer import Placer
from devwarden.supervisor.processes.memos import Memo, Memos, memos_file
from devwarden.supervisor.processes.spawner import Spawner
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.refresh import Refresher
from devwarden.supervisor.reports import Reports
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule
from devwarden.supervisor.system.state_files import StateFile, read_boot_id
from devwarden.supervisor.system.state_folder import StateFolder


class StateFiles(NamedTuple):
    """Every file of the state folder."""

    config: StateFile[ConfigFiles]
    drains: StateFile[list[Drain]]
    holds: StateFile[list[Allocation]]
    healthy: StateFile[HealthyDevices]
    memos: StateFile[dict[str, Memo]]
    history: StateFile[dict[str, Past]]
    claims: StateFile[list[Claim]]
    events: StateFile[StoredEvents]


class Parts(NamedTuple):
    """For whoever wires them further. No part is given this: each gets what it needs."""

    problems: Problems
    state: StateFolder
    files: StateFiles
    drains: Drains
    allocations: Allocations
    inventory: Inventory
    history: History
    lists: DeviceLists
    units: UnitTree
    schedule: Schedule
    placer: Placer
    layouts: Layouts
    status: StatusBuilder


def _state_files(paths: Paths, problems: Problems) -> StateFiles:
    return StateFiles(
        config_file(paths, problems),
        StateFile(paths, "drains.json", list[Drain], problems),
        holds_file(paths, problems),
        StateFile(paths, "healthy.json", HealthyDevices, problems),
        memos_file(paths, problems),
        HistoryFile(paths, "history.json", dict[str, Past], problems),
        StateFile(paths, "claims.json", list[Claim], problems),
        StateFile(paths, "events.json", StoredEvents, problems),
    )


def _declared_places(units: UnitTree) -> dict[str, Place]:
    fact = units.fact(DeclaredPlaces)
    return fact.places if fact else {}


async def assemble(settings: Settings, spawner: Spawner, *, may_act: bool) -> Parts:
    """Reads the state folder, and loads no gRPC."""
    paths, problems = settings.paths, Problems()
    files = _state_files(paths, problems)
    state = StateFolder(paths, files, problems)
    await state.open()
    boot_id, now = read_boot_id(paths.host_root), asyncio.get_running_loop().time()
    allocations = open_record(
        files.holds.initial() or (), files.claims.initial() or (), boot_id, now
    )
    inventory, lists = Inventory(allocations, settings.health), DeviceLists(problems)
    history = History(files.history, inventory)
    schedule = Schedule()
    drains, memos = Drains(files.drains, history.drains, schedule), Memos(files.memos, boot_id)
    units = UnitTree(spawner, memos, problems, schedule, may_act=may_act)
    places, wishes = partial(_declared_places, units), partial(units.fact, Wishes)
    placer = Placer(allocations, inventory.snapshots, places, wishes)
    layouts = Layouts(placer, allocations)
    status = StatusBuilder(
        inventory, history, allocations, lists, units, drains, problems, placer, layouts
    )
    return Parts(
        problems,
        state,
        files,
        drains,
        allocations,
        inventory,
        history,
        lists,
        units,
        schedule,
        placer,
        layouts,
        status,
    )


def start_looking(
    parts: Parts, settings: Settings, helpers: Iterable[Unit], capture: str
) -> asyncio.Task[None]:
    """Run the workers and refresh the inventory, with no front end and no observer."""
    units, inventory = parts.units, parts.inventory
    reports = Reports(units, inventory, parts.drains, set())
    facts = [InventoryFacts(inventory, parts.drains)]
    refresher = Refresher(
        parts.schedule, units, reports, parts.allocations, inventory, parts.problems, facts
    )
    refresher.configure(settings, helpers, capture)
    return tasks.start_essential(refresher.run())
