"""Tells the record which claims the kubelet has, and which containers use them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from devwarden.proto.claims import KUBELET_STATE, state_stamp
from devwarden.proto.messages import Answer, FetchClaim
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.claim_lifetime import ending_pods
from devwarden.supervisor.allocations.events import ClaimUsersFound, KubeletClaimsRead
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet.dra import kubelet_state
from devwarden.supervisor.kubelet.files import Reading
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.clock import wait_and_clear
from devwarden.supervisor.system.folder_watch import FolderWatch
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule

# Nothing tells us when a pod's folder goes, so we look again after this many seconds.
RECHECK = 5.0

# It has the kube worker fetch a claim from the API server.
Fetch = Callable[[FetchClaim], Awaitable[Answer]]


class ClaimTracker:
    """Reads `dra_manager_state` whenever it changes."""

    def __init__(
        self, record: Allocations, fetch: Fetch, problems: Problems, schedule: Schedule
    ) -> None:
        # This version of `dra_manager_state` was last read in full.
        self.stamp: tuple[int, ...] = ()
        # It says why that file cannot be read just now.
        self.problem = ""
        # These pods have a claim only because they may still run.
        self.ending: set[str] = set()
        # The runtime has found these of them to have ended.
        self._ended: frozenset[str] = frozenset()
        self._record = record
        self._fetch = fetch
        self._problems = problems
        self._schedule = schedule
        self._kubelet_root = ""
        self._watch: FolderWatch | None = None
        self._read_stamp: tuple[int, ...] = ()
        self._state_changed, self._users_wanted = asyncio.Event(), asyncio.Event()
        self._tasks = [tasks.start_essential(job) for job in (self._follow(), self._find_users())]

    def configure(self, kubelet_root: str) -> None:
        if kubelet_root and kubelet_root != self._kubelet_root:
            self._kubelet_root = kubelet_root
            if self._watch:
                self._watch.close()
            self._watch = FolderWatch(kubelet_root, self._heard)
            # The first list must already leave out what is held, so this reading is not put off.
            self._take(*kubelet_state.read(kubelet_root))

    def read_soon(self) -> None:
        self._state_changed.set()

    async def catch_up(self, pod_uids: Collection[str]) -> None:
        """Learn all that the kubelet has by now, and which containers of these pods use it."""
        while not await self._read():
            pass
        await self._ask_about(lambda claim: not claim.undecided_pods.isdisjoint(pod_uids))

    def pods_ended(self, pod_uids: Collection[str]) -> None:
        """Take in the runtime's word that these pods no longer run."""
        if news := self.ending.intersection(pod_uids) - self._ended:
            self._ended |= news
            self.read_soon()

    def _heard(self, names: list[str] | None) -> None:
        may_differ = names is None or KUBELET_STATE in names
        if may_differ and state_stamp(self._kubelet_root) != self._read_stamp:
            self.read_soon()

    async def _follow(self) -> None:
        while True:
            await wait_and_clear(self._state_changed, RECHECK)
            if self._kubelet_root and not await self._read():
                self.read_soon()

    async def _read(self) -> bool:
        """Return False if the file has changed meanwhile. A stale reading could undo a Prepare."""
        reading, pod_uids = await asyncio.to_thread(kubelet_state.read, self._kubelet_root)
        if is_current := reading.stamp == state_stamp(self._kubelet_root):
            self._take(reading, pod_uids)
        return is_current

    def _take(self, reading: Reading[dict[str, Claim]], pod_uids: frozenset[str]) -> None:
        record, before = self._record, (self.stamp, self.ending)
        self.problem = reading.problem
        self._problems.set("kubelet's claims", "kubelet", [reading.problem])
        event = KubeletClaimsRead(reading.content, pod_uids, self._ended)
        changed = record.apply(event)
        self.ending = ending_pods(record.claims, event)
        self._ended &= self.ending
        self._read_stamp = reading.stamp
        if any(claim.undecided_pods for claim in record.claims.values()):
            self._users_wanted.set()
        else:
            self.stamp = reading.stamp
        if changed or before != (self.stamp, self.ending):
            self._schedule.soon()

    async def _find_users(self) -> None:
        """Ask which containers of a pod that has joined a claim use it. Pinning waits for this."""
        while await self._users_wanted.wait():
            self._users_wanted.clear()
            stamp = self._read_stamp
            await self._ask_about(lambda claim: bool(claim.undecided_pods))
            if not self._users_wanted.is_set():
                self.stamp = stamp
            self._schedule.soon()

    async def _ask_about(self, is_wanted: Callable[[Claim], bool]) -> None:
        for claim in list(filter(is_wanted, self._record.claims.values())):
            if fetched := (await self._fetch(FetchClaim(claim.ref))).claim:
                self._record.apply(ClaimUsersFound(claim.ref.uid, fetched.users))
