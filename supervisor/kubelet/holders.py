"""Keeps the record of allocations in step with our grants and with what the kubelet says."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from devwarden.proto.facts import Granted, Holding, KubeletPods
from devwarden.proto.files import checkpoint as checkpoint_file
from devwarden.proto.text import encodable
from devwarden.supervisor.inventory.allocation import Allocation
from devwarden.supervisor.inventory.allocations import Allocations, PodList
from devwarden.supervisor.kubelet import checkpoint, pod_resources
from devwarden.supervisor.kubelet.plugin_dir import PluginDir, listens
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import StateFile

# PodResources has no watch. Seconds between questions: while anything is held, while something
# waits for an answer, and at the least.
SLOW, URGENT, GAP = 10.0, 0.5, 0.5
# Seconds without a sign of an admission, after which none is taken to be under way.
CALM = 0.3
CATCH_UP = 0.01
# Seconds between rewrites of the checkpoint that we bring about, unless the pods have changed.
QUICK_REWRITE, SLOW_REWRITE = 1.0, 10.0


class HolderTracker:
    """Reads the checkpoint when it changes, asks PodResources when that is safe, and stores all."""

    def __init__(
        self,
        allocations: Allocations,
        file: StateFile[list[Allocation]],
        folder: PluginDir,
        run_dir: str,
        kubelet_root: str,
        problems: Problems,
        refresh: Callable[[], None],
        refresh_soon: Callable[[], None],
    ) -> None:
        # Marks a grant as ours.
        self.run_dir = encodable(run_dir)
        # Empty: a host tree with no kubelet of its own, which has no pods.
        self._kubelet_root = kubelet_root
        # PodResources has answered the last question.
        self.pods_known = False
        # Has the kubelet write its checkpoint again, which drops the pods that have ended.
        self.cause_rewrite: Callable[[], None] = lambda: None
        self.pods = KubeletPods(0.0, None)
        self._pods_wanted_after = 0.0
        self._allocations = allocations
        self._file = file
        self._folder = folder
        self._problems = problems
        self._refresh, self._refresh_soon = refresh, refresh_soon
        self._loop = asyncio.get_running_loop()
        self._stored_version = allocations.version
        self._stamp: tuple[int, ...] = ()
        self._checkpoint_problem, self._checkpoint_read = "", False
        self._fact: tuple[object, Granted] | None = None
        self._urgent, self._rewrite_gap = False, math.inf
        self._calls_in_flight, self._busy_at = 0, -math.inf
        self._rewritten: tuple[float, frozenset[str]] = -math.inf, frozenset()
        self._wanted, self._answered, self._folder_changed = (asyncio.Event() for _ in range(3))
        # Before anything is served: the first list must already leave out what is held.
        self._take_checkpoint(self._read_checkpoint())
        self._note_kubelet()
        folder.checkpoint_watchers.add(self._folder_changed)
        self._tasks = [tasks.start_essential(job) for job in (self._follow(), self._poll())]

    @property
    def boot_id(self) -> str:
        return self._allocations.boot_id

    def set_kubelet_root(self, kubelet_root: str) -> None:
        self._kubelet_root = kubelet_root
        self._wanted.set()

    def call_began(self) -> None:
        """An Allocate or a GetPreferredAllocation has come in."""
        self._calls_in_flight += 1

    def call_ended(self) -> None:
        self._calls_in_flight -= 1
        self._busy_at = self._loop.time()

    def granted(self, allocation: Allocation) -> None:
        version = self._allocations.version
        self._allocations.grant(allocation, self._loop.time())
        self._wanted.set()
        if self._allocations.version != version:
            self._refresh_soon()

    def stamp(self) -> tuple[int, ...]:
        """Of the checkpoint as it is just now."""
        return checkpoint_file.stamp(self._folder.path)

    async def catch_up(self, stamp: tuple[int, ...]) -> None:
        """Give the record a moment to take in a checkpoint that has only just been written."""
        until = self._loop.time() + CATCH_UP
        while self._stamp != stamp and self._loop.time() < until:
            await asyncio.sleep(CATCH_UP / 10)

    async def holdings_now(self, resource: str) -> tuple[Holding, ...] | None:
        """Wait until the record has the present checkpoint. Return None if that cannot be read."""
        until = self._loop.time() + pod_resources.LIMIT
        while self._stamp != self.stamp():
            if self._loop.time() > until:
                return None
            self._folder_changed.set()
            await asyncio.sleep(CATCH_UP / 10)
        if self._checkpoint_problem or not self._stamp:
            return None
        return tuple(_holding(a) for a in self._allocations.live() if a.resource == resource)

    async def pods_now(self) -> frozenset[str] | None:
        """Ask for the kubelet's pods at once. The caller must know that no IDs are in flight."""
        pods = await pod_resources.list_pods(self._kubelet_root) if self._kubelet_root else None
        return pods.names if pods else None

    def registering(self) -> None:
        """A kubelet that is starting must find its pods' IDs Healthy in its very first list."""
        self._note_kubelet()
        self._wanted.set()
        self._refresh()

    def refreshed(self, *, contended: bool, sparing: bool) -> None:
        """Say whether a device waits for a pod to end, and whether any ID is being spared."""
        # A spared ID whose pod has ended is free and Healthy to the kubelet, and so cannot wait.
        urgent = contended or bool(self._allocations.readmitting)
        gap = QUICK_REWRITE if sparing else SLOW_REWRITE if urgent else math.inf
        if gap < self._rewrite_gap or urgent > self._urgent:
            self._rewritten = -math.inf, frozenset()
            self._wanted.set()
        self._urgent, self._rewrite_gap = urgent, gap
        if self._stored_version != self._allocations.version:
            self._stored_version = self._allocations.version
            # What is another plugin's, and touches no hardware of ours, needs no storing.
            self._file.save_soon(
                [a for a in self._allocations.by_key.values() if a.kind or a.shares]
            )

    def want_pods(self, after: float) -> None:
        """Renew `pods`, unless the kubelet was asked for them after this time."""
        self._pods_wanted_after = after
        if self.pods.asked < after:
            self._wanted.set()

    def fact(self, claims_stamp: tuple[int, ...] | None) -> Granted:
        inputs = self._allocations.version, self._stamp, self._checkpoint_problem, claims_stamp
        if not self._fact or self._fact[0] != inputs:
            known = self._checkpoint_read or not self._checkpoint_problem
            holdings = tuple(map(_holding, self._allocations.everything().values()))
            claims = self._allocations.claims.values()
            undecided = tuple(sorted(uid for claim in claims for uid in claim.undecided_pods))
            granted = Granted(self._stamp, holdings if known else None, claims_stamp, undecided)
            self._fact = inputs, granted
        return self._fact[1]

    async def freshen(self) -> None:
        """Wait for a new answer, but not so long that a hung kubelet would hang the caller."""
        if self._kubelet_root:
            self._answered.clear()
            self._wanted.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), GAP + 0.2)

    def _note_kubelet(self) -> tuple[int, int] | None:
        if kubelet := self._folder.kubelet():
            inode, made_at = kubelet
            since = self._loop.time() - max(time.time() - made_at / 1e9, 0)
            self._allocations.set_kubelet(f"{self.boot_id}/{inode}/{made_at}", since)
        return kubelet

    async def _follow(self) -> None:
        while await self._folder_changed.wait():
            self._folder_changed.clear()
            if self._checkpoint_problem or self.stamp() != self._stamp:
                self._take_checkpoint(await asyncio.to_thread(self._read_checkpoint))
                self._refresh_soon()

    def _read_checkpoint(self) -> checkpoint.Reading:
        return checkpoint.read(self._folder.path, self.run_dir)

    def _take_checkpoint(self, reading: checkpoint.Reading) -> None:
        self._stamp, self._checkpoint_problem = reading.stamp, reading.problem
        self._problems.set("checkpoint", "kubelet", [reading.problem])
        if reading.allocations is not None:
            version, self._checkpoint_read = self._allocations.version, True
            self._allocations.take_checkpoint(reading.allocations)
            if self._allocations.version != version:
                # A pod is being admitted, perhaps with devices of another plugin still to come.
                self._busy_at = self._loop.time()
                self._wanted.set()

    async def _poll(self) -> None:
        while True:
            await self._wanted.wait()
            await self._ask()
            await asyncio.sleep(GAP)
            if self._allocations.by_key:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), URGENT if self._urgent else SLOW)
                self._wanted.set()

    async def _ask(self) -> None:
        if self._kubelet_root and any(not a.pod for a in self._allocations.by_key.values()):
            self._allocations.name_pods(await asyncio.to_thread(pod_resources.names_by_uid))
        # A List in the middle of an Allocate can make the kubelet give one device to two pods.
        while self._calls_in_flight or self._loop.time() < self._busy_at + CALM:
            await asyncio.sleep(CALM / 3)
        self._wanted.clear()
        asked, kubelet = self._loop.time(), self._note_kubelet()
        # A starting kubelet answers, with no pods, while its predecessor's socket is still there.
        identified = kubelet and listens(self._folder.kubelet_socket)
        pods = (
            await pod_resources.list_pods(self._kubelet_root) if self._kubelet_root else PodList()
        )
        self.pods_known = bool(self._kubelet_root) and pods is not None
        if self.pods.asked < self._pods_wanted_after:
            names = tuple(sorted(pods.names)) if pods and self.pods_known else None
            self.pods = KubeletPods(asked, names)
        if pods is not None and identified and self._folder.kubelet() == kubelet:
            self._allocations.take_pods(pods, asked)
            self._rewrite_if_needed(pods, asked)
        self._refresh()
        self._answered.set()

    def _rewrite_if_needed(self, pods: PodList, now: float) -> None:
        """The question has made the kubelet forget ended pods, but not yet write that down."""
        at, names = self._rewritten
        waiting = self._rewrite_gap < math.inf and self._allocations.needs_fresh_checkpoint
        if waiting and (pods.names != names or now >= at + self._rewrite_gap):
            self._rewritten = now, pods.names
            self.cause_rewrite()


def _holding(allocation: Allocation) -> Holding:
    size = next((share.size for share in allocation.shares if share.numbered), 0.0)
    return Holding(
        allocation.pod_uid,
        allocation.container,
        allocation.resource,
        allocation.kind,
        len(allocation.ids),
        size,
        allocation.grant.env,
        tuple(node.path for node in allocation.grant.nodes),
        bool(allocation.grant.cdi or allocation.cdi_names),
    )
