"""This module loads the front end for DRA only on a node that uses it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from devwarden.proto.claims import note_prefix, state_path
from devwarden.proto.devices import ResourceId
from devwarden.proto.facts import Fact
from devwarden.proto.settings import Settings
from devwarden.supervisor.allocations.events import Event
from devwarden.supervisor.allocations.files import RecordFiles
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.renumbering import Renumbering
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet import files
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.reports import Reports
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule

if TYPE_CHECKING:
    from devwarden.supervisor.kubelet.dra.front_end import DraFrontEnd


class DraParts(NamedTuple):
    """The front end is built with these parts."""

    record: Allocations
    files: RecordFiles
    renumbering: Renumbering
    folder: PluginDir
    units: UnitTree
    reports: Reports
    machine: Callable[[], Machine]
    problems: Problems
    schedule: Schedule


def _has_our_claims(kubelet_root: str, run_dir: str) -> bool:
    """Return whether the kubelet will have us unprepare any, whatever the config says."""
    ours = note_prefix(run_dir).encode()
    return bool(files.read(state_path(kubelet_root), lambda data: ours in data).content)


class LazyDra:
    """This class builds that front end once the config has [dra] or the node has claims."""

    def __init__(self, parts: DraParts, settings: Settings) -> None:
        self.loaded: DraFrontEnd | None = None
        self._parts = parts
        root, run_dir = settings.node.kubelet_root, settings.paths.run_dir
        self._had_claims = bool(parts.record.claims or (root and _has_our_claims(root, run_dir)))

    def configure(self, settings: Settings) -> None:
        if not self.loaded and (settings.dra or self._had_claims):
            from devwarden.supervisor.kubelet.dra.front_end import DraFrontEnd

            self.loaded = DraFrontEnd(self._parts)
        if self.loaded:
            self.loaded.configure(settings)

    def revise(self, snapshots: Mapping[ResourceId, Snapshot]) -> Sequence[Event]:
        return self.loaded.revise(snapshots) if self.loaded else ()

    def publish(self, snapshots: Mapping[ResourceId, Snapshot]) -> None:
        if self.loaded:
            self.loaded.publish(snapshots)

    def in_effect(self, resource: ResourceId) -> bool:
        return not self.loaded or self.loaded.in_effect(resource)

    def facts(self, topics: set[str]) -> Iterable[Fact]:
        return self.loaded.facts(topics) if self.loaded else ()

    def stamp(self) -> tuple[int, ...] | None:
        return self.loaded.tracker.stamp if self.loaded else None

    def ending_pods(self) -> set[str]:
        return self.loaded.tracker.ending if self.loaded else set()
