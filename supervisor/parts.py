"""The parts that find and judge devices. The daemon serves with them; `discover` only looks."""

import asyncio
from typing import NamedTuple

from devwarden.proto.settings import Settings
from devwarden.supervisor.inventory.allocation import Allocation, from_version_1
from devwarden.supervisor.inventory.allocations import Allocations
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.processes.memos import Memos, read_boot_id
from devwarden.supervisor.processes.spawner import Spawner
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.reconciler import Reconciler
from devwarden.supervisor.status import StatusBuilder
from devwarden.supervisor.system.log import Problems
from devwarden.supervisor.system.state_files import StateFile


class Parts(NamedTuple):
    """For whoever wires them further. No part is given this: each gets what it needs."""

    boot_id: str
    problems: Problems
    drains: Drains
    memos: Memos
    allocations: Allocations
    allocations_file: StateFile[list[Allocation]]
    inventory: Inventory
    lists: DeviceLists
    units: UnitTree
    reconciler: Reconciler
    status: StatusBuilder


def assemble(settings: Settings, spawner: Spawner, *, may_act: bool) -> Parts:
    """Reads the state folder, and loads no gRPC."""
    folder, problems = settings.paths.state_dir, Problems()
    boot_id = read_boot_id(settings.paths.host_root)
    drains, memos = Drains(folder, problems), Memos(folder, boot_id, problems)
    file = StateFile(folder, "holds.json", list[Allocation], problems, migrations=[from_version_1])
    allocations = Allocations(file.load() or (), boot_id, asyncio.get_running_loop().time())
    inventory, lists = Inventory(allocations, settings.health), DeviceLists(problems)
    units = UnitTree(spawner, memos, problems, may_act=may_act)
    reconciler = Reconciler(inventory, units, drains, problems)
    status = StatusBuilder(inventory, allocations, lists, units, drains, problems)
    return Parts(
        boot_id,
        problems,
        drains,
        memos,
        allocations,
        file,
        inventory,
        lists,
        units,
        reconciler,
        status,
    )
