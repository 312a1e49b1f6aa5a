"""The census tells the cluster's worker what the node has, and what of it has failed."""

from collections.abc import Iterator

from msgspec.structs import replace

from devwarden.proto.devices import Attributes
from devwarden.proto.facts import Census, DeviceGroup, Shortfall
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.observers.readiness import Readiness
from devwarden.supervisor.processes.unit_tree import UnitTree


def census(
    inventory: Inventory, history: History, units: UnitTree, readiness: Readiness, topics: set[str]
) -> Iterator[Census]:
    # With only a part of the devices, a label could go, and with it the pods that select by it.
    if not (Census.topic_of() in topics and readiness.ready and readiness.reports.settled):
        return
    snapshots, known = sorted(inventory.snapshots().items()), inventory.conditions
    groups = tuple(group for _, snapshot in snapshots for group in _groups(snapshot))
    failed = [
        # Another card may have the name of one that is missing.
        (past.name if known.has(key) else f"{key} (was {past.name})", past.changes[-1].reason)
        for key, past in history.failed.items()
        if known.has(key) or key in known.missing or (past.kind and key in known.unlisted)
    ]
    # A card that does not come back from a reboot shows only in a count.
    failed += known.shortfalls()
    for name, worker in units.workers.items():
        if worker.report and (text := worker.report.fact(Shortfall).text):
            failed.append((name, text))
    yield Census(groups, tuple(failed))


def _groups(snapshot: Snapshot) -> list[DeviceGroup]:
    resource = snapshot.resource
    # Units of memory are no slots.
    sliced = resource.placement != "single"
    groups: dict[tuple[Attributes, int], list[str]] = {}
    for device in (entry.device for entry in snapshot.entries):
        attributes = replace(device.attributes, pci_address="", index=None)
        groups.setdefault((attributes, (sliced and device.units) or 1), []).append(device.part_of)
    return [
        DeviceGroup(
            resource.name, resource.kind, *alike, len(wholes), tuple(sorted({*wholes} - {""}))
        )
        for alike, wholes in groups.items()
    ]
