"""This module tells the record of the kubelet's checkpoint, and of its restarts."""

import asyncio
import time
from collections.abc import Callable, Iterator

from msgspec import Struct

from devwarden.proto.devices import ResourceId
from devwarden.proto.facts import AllocationSummary, Granted
from devwarden.proto.files import checkpoint as checkpoint_file
from devwarden.proto.text import encodable
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.events import CheckpointRead, KubeletSeen
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet import checkpoint, files, pod_resources
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.kubelet.pod_resources import PodResources
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule

# Whoever waits for a checkpoint to be read looks again after this many seconds.
LOOK_AGAIN = 0.001


class CheckpointTracker(Struct, dict=True):
    """The tracker reads each new checkpoint, and tells the workers what has been granted."""

    _record: Allocations
    _folder: PluginDir
    # It marks a grant as this daemon's.
    run_dir: str
    _pods: PodResources
    _claims_stamp: Callable[[], tuple[int, ...] | None]
    _problems: Problems
    _schedule: Schedule

    def __post_init__(self) -> None:
        self.run_dir = encodable(self.run_dir)
        self._loop = asyncio.get_running_loop()
        self._stamp: tuple[int, ...] = ()
        self._problem, self._was_readable = "", False
        self._parsed: checkpoint.Parsed = {}
        # The first list must already leave out what is held, so this reading is not put off.
        self._take(self._read())
        self.note_kubelet()
        tasks.start_essential(self._follow())

    def stamp(self) -> tuple[int, ...]:
        """Return what identifies the version of the checkpoint that is on disk just now."""
        return checkpoint_file.stamp(self._folder.path)

    def note_kubelet(self) -> tuple[int, int] | None:
        """Tell the record which kubelet is running, and return what identifies its socket."""
        if kubelet := self._folder.kubelet():
            inode, made_at = kubelet
            started = self._loop.time() - max(time.time() - made_at / 1e9, 0)
            self._record.apply(KubeletSeen(f"{self._record.boot_id}/{inode}/{made_at}", started))
        return kubelet

    async def catch_up(self, seconds: float) -> bool:
        """Wait until the record has the present checkpoint. Return False if the time runs out."""
        until = self._loop.time() + seconds
        while self._stamp != self.stamp():
            if self._loop.time() > until:
                return False
            self._folder.look_at_checkpoint.set()
            await asyncio.sleep(LOOK_AGAIN)
        return True

    async def holdings_now(self, resource: ResourceId) -> tuple[AllocationSummary, ...] | None:
        """Return what is held by the present checkpoint, or None if that cannot be read."""
        if not await self.catch_up(pod_resources.LIMIT) or self._problem or not self._stamp:
            return None
        return tuple(_holding(a) for a in self._record.live() if a.resource_id == resource)

    def entries_by_pod(self) -> dict[str, list[object]]:
        """Return the UID and IDs of each entry, by pod name. An unreadable file gives none."""
        found: dict[str, list[object]] = {}
        for each in self._record.live() if self._stamp and not self._problem else ():
            if each.pod and each.pod_uid:
                found.setdefault(each.pod, []).append((each.pod_uid, each.ids))
        return found

    def facts(self, topics: set[str]) -> Iterator[Granted]:
        if Granted.topic_of() not in topics:
            return
        record, known = self._record, self._was_readable or not self._problem
        holdings = tuple(map(_holding, record.everything().values())) if known else None
        undecided = sorted(uid for c in record.claims.values() for uid in c.undecided_pods)
        yield Granted(self._stamp, holdings, self._claims_stamp(), tuple(undecided))

    async def _follow(self) -> None:
        while await self._folder.look_at_checkpoint.wait():
            self._folder.look_at_checkpoint.clear()
            if self._problem or self.stamp() != self._stamp:
                self._take(await asyncio.to_thread(self._read))
                self._schedule.soon()

    def _read(self) -> files.Reading[list[Allocation]]:
        path = checkpoint_file.path(self._folder.path)
        return files.read(path, lambda data: checkpoint.parse(data, self.run_dir, self._parsed))

    def _take(self, reading: files.Reading[list[Allocation]]) -> None:
        self._stamp, self._problem = reading.stamp, reading.problem
        self._problems.set("checkpoint", "kubelet", [reading.problem])
        if reading.content is not None:
            self._was_readable = True
            if self._record.apply(CheckpointRead(reading.content)):
                # A pod is being admitted, perhaps with devices of another plugin still to come.
                self._pods.note_admission()
                self._pods.wanted.set()


def _holding(allocation: Allocation) -> AllocationSummary:
    size = next((share.size for share in allocation.shares if share.numbered), 0.0)
    return AllocationSummary(
        allocation.pod_uid,
        allocation.container,
        allocation.resource,
        allocation.kind,
        len(allocation.ids),
        size,
        allocation.grant.env,
        tuple(node.path for node in allocation.grant.nodes),
        (*allocation.cdi_names, *allocation.grant.cdi),
        allocation.pod,
        allocation.api == "dra",
    )
