"""This module tells the record what PodResources says. That API has no watch, so it is polled."""

import asyncio
import math
from collections.abc import Iterator

from devwarden.proto.facts import KubeletPods, PodsWanted
from devwarden.supervisor.allocations.events import PodList, PodsListed, PodsNamed
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.kubelet import pod_resources
from devwarden.supervisor.kubelet.deviceplugin.admission import Backend
from devwarden.supervisor.kubelet.deviceplugin.front_end import DevicePluginFrontEnd
from devwarden.supervisor.kubelet.plugin_dir import PluginDir, listens
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.clock import wait_and_clear

# Calls are GAP seconds apart, and URGENT more while something waits or SLOW more while it does not.
SLOW, URGENT, GAP = 10.0, 0.5, 0.5
# Unless the pods have changed, we make the kubelet rewrite its checkpoint at most this often.
QUICK_REWRITE, SLOW_REWRITE = 1.0, 10.0


class PodTracker:
    """This class asks PodResources when that is safe.

    As an observer, it learns how urgent an answer is.
    """

    def __init__(
        self,
        backend: Backend,
        inventory: Inventory,
        units: UnitTree,
        folder: PluginDir,
        front_end: DevicePluginFrontEnd,
    ) -> None:
        # PodResources has answered the last call.
        self.pods_known = False
        self._record, self._schedule = backend.record, backend.schedule
        self._client, self._checkpoint = backend.pod_resources, backend.checkpoint
        self._inventory, self._units = inventory, units
        self._folder, self._front_end = folder, front_end
        self._loop = asyncio.get_running_loop()
        # The fact is renewed only when a worker wants one that was asked for after some time.
        self._fact, self._fact_wanted_after = KubeletPods(0.0, None), 0.0
        self._urgent, self._rewrite_gap = False, math.inf
        self._rewritten: tuple[float, frozenset[str]] = -math.inf, frozenset()
        self._answered = asyncio.Event()
        tasks.start_essential(self._poll())

    def observe(self, now: float) -> float:
        wanted = [report.fact(PodsWanted) for report in self._units.reports()]
        contended = self._inventory.contended or any(each.for_release for each in wanted)
        urgent = contended or bool(self._record.readmitting)
        # Once the pod of a masked ID has ended, the kubelet takes the ID for free and Healthy.
        gap = QUICK_REWRITE if self._front_end.masks_any else SLOW_REWRITE if urgent else math.inf
        if gap < self._rewrite_gap or urgent > self._urgent:
            self._rewritten = -math.inf, frozenset()
            self._client.wanted.set()
        self._urgent, self._rewrite_gap = urgent, gap
        self._fact_wanted_after = max((each.after for each in wanted), default=0)
        if self._fact.asked < self._fact_wanted_after:
            self._client.wanted.set()
        return math.inf

    def facts(self, topics: set[str]) -> Iterator[KubeletPods]:
        yield self._fact

    async def freshen(self) -> None:
        """Wait for a new answer, but not so long that a hung kubelet would hang the caller."""
        if self._client.kubelet_root:
            self._answered.clear()
            self._client.wanted.set()
            await wait_and_clear(self._answered, GAP + 0.2)

    async def _poll(self) -> None:
        wanted = self._client.wanted
        while True:
            await wanted.wait()
            await self._ask()
            await asyncio.sleep(GAP)
            if self._record.grants():
                await wait_and_clear(wanted, URGENT if self._urgent else SLOW)
                wanted.set()

    async def _ask(self) -> None:
        record, client = self._record, self._client
        if client.kubelet_root and any(not each.pod for each in record.grants().values()):
            record.apply(PodsNamed(await asyncio.to_thread(pod_resources.names_by_uid)))
        await client.wait_for_calm()
        client.wanted.clear()
        asked, kubelet = self._loop.time(), self._checkpoint.note_kubelet()
        # A starting kubelet answers, with no pods, while its predecessor's socket is still there.
        identified = kubelet and listens(self._folder.kubelet_socket)
        entries = self._checkpoint.entries_by_pod()
        pods = await client.list_pods(entries) if client.kubelet_root else PodList()
        self.pods_known = bool(client.kubelet_root) and pods is not None
        if self._fact.asked < self._fact_wanted_after:
            names = tuple(sorted(pods.names)) if pods and self.pods_known else None
            self._fact = KubeletPods(asked, names)
        if pods is not None and identified and self._folder.kubelet() == kubelet:
            record.apply(PodsListed(pods, asked))
            self._rewrite_if_needed(pods, asked)
        await self._schedule.now()
        self._answered.set()

    def _rewrite_if_needed(self, pods: PodList, now: float) -> None:
        """The call has made the kubelet forget ended pods, but not yet write that down."""
        at, names = self._rewritten
        waiting = self._rewrite_gap < math.inf and self._record.needs_fresh_checkpoint
        if waiting and (pods.names != names or now >= at + self._rewrite_gap):
            self._rewritten = now, pods.names
            self._front_end.cause_checkpoint()
