"""Keeps the claims in the record, on disk and in their CDI specs, in step with the kubelet."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from devwarden.proto.claims import KUBELET_STATE, ClaimRef, state_stamp
from devwarden.proto.messages import Answer
from devwarden.proto.settings import Settings
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.claim_lifetime import ending_pods
from devwarden.supervisor.allocations.events import (
    ClaimPrepared,
    ClaimUnprepared,
    ClaimUsersFound,
    KubeletClaimsRead,
)
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet.dra import decisions, kubelet_state, specs
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.disk import SerialThread, done_within
from devwarden.supervisor.system.folder_watch import FolderWatch
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import PATIENCE, StateFile

# Seconds between looks at the specs and the pods' folders, of which nothing tells us.
RECHECK = 5.0
# Seconds that Unprepare, and Prepare of a held claim, wait for the disk. Both succeed without it.
BRIEF = 1.0

# Has the kube worker fetch a claim.
Fetch = Callable[[ClaimRef], Awaitable[Answer]]


class ClaimKeeper:
    """The one place that changes claims. After any change, `refreshed` writes them down."""

    def __init__(
        self,
        allocations: Allocations,
        file: StateFile[list[Claim]],
        problems: Problems,
        fetch: Fetch,
        refresh: Callable[[], None],
    ) -> None:
        # The version of `dra_manager_state` that was last read in full.
        self.stamp: tuple[int, ...] = ()
        # The UIDs of the pods that have a claim only because they may still run, and those of them
        # that the runtime has since found to have ended.
        self.ending: set[str] = set()
        self._ended: set[str] = set()
        self._allocations = allocations
        self._file = file
        self._problems = problems
        self._fetch = fetch
        self._refresh = refresh
        self._kubelet_root = self._cdi_dir = ""
        self._watch: FolderWatch | None = None
        self._stored = dict(allocations.claims)
        # The UIDs of the new claims that Prepare has yet to get onto the disk.
        self._unstored: set[str] = set()
        # None until every worker has reported: before that, nothing is known of any device.
        self._catalog: Catalog | None = None
        # By UID.
        self._specs: dict[str, tuple[Claim, bytes | None]] = {}
        self._thread = SerialThread("claims")
        self._state_changed, self._specs_changed, self._users_wanted = (
            asyncio.Event() for _ in range(3)
        )
        self._read_stamp: tuple[int, ...] = ()
        jobs = self._follow_kubelet(), self._keep_specs(), self._find_users()
        self._tasks = list(map(tasks.start_essential, jobs))

    def configure(self, settings: Settings) -> None:
        kubelet_root, self._cdi_dir = settings.node.kubelet_root, settings.cdi.dir
        self._specs_changed.set()
        if kubelet_root and kubelet_root != self._kubelet_root:
            self._kubelet_root = kubelet_root
            if self._watch:
                self._watch.close()
            self._watch = FolderWatch(kubelet_root, self._heard)
            # Before anything is served: the first list must already leave out what is held.
            self._take(kubelet_state.read(kubelet_root))

    def pods_ended(self, pod_uids: Collection[str]) -> None:
        """Take in the runtime's word that these pods no longer run."""
        if news := self.ending.intersection(pod_uids) - self._ended:
            self._ended |= news
            self._state_changed.set()

    def renew(self, catalog: Catalog, is_stale: decisions.IsStale) -> bool:
        """Give the claims the nodes that their cards have now. True if that has changed any."""
        record = self._allocations
        version, self._catalog = record.version, catalog
        for claim in list(record.claims.values()):
            record.apply(decisions.renewal(claim, catalog, is_stale))
        self._specs_changed.set()
        return version != self._allocations.version

    def refreshed(self) -> None:
        claims = self._allocations.claims
        if claims != self._stored:
            self._stored = dict(claims)
            self._unstored.intersection_update(claims)
            self._file.save_soon(list(claims.values()))
            self._specs_changed.set()
            self._problems.set("clashes", "dra", specs.clashes(claims.values()))

    async def add(self, claim: Claim) -> None:
        """Return once it is stored and its spec is written. It is held even if that fails.

        A claim that has been granted before is on record, so its pod need not wait for the disk.
        """
        uid, earlier = claim.ref.uid, self._allocations.claims.get(claim.ref.uid)
        had = earlier.devices if earlier and not earlier.unprepared else ()
        if [each.choice for each in had] != [each.choice for each in claim.devices]:
            self._unstored.add(uid)
        self._allocations.apply(ClaimPrepared(claim))
        self._refresh()
        if uid in self._unstored:
            await _written(self._file.path, self._store(), PATIENCE)
            self._unstored.discard(uid)
        else:
            with suppress(Refusal):
                await _written("", self._store(), BRIEF)
        await _written(f"its CDI spec in {self._cdi_dir}", self._write_specs(), PATIENCE)

    async def unprepare(self, uid: str) -> None:
        """It ends once the kubelet has let go of it too, and none of its pods runs."""
        if uid in self._allocations.claims:
            self._allocations.apply(ClaimUnprepared(uid))
            self._state_changed.set()
            self._refresh()
            with suppress(Refusal):  # Without this mark, it ends when its pods' folders go.
                await _written("", self._store(), BRIEF)

    def _store(self) -> asyncio.Future[None]:
        return self._file.save(list(self._allocations.claims.values()))

    def _write_specs(self) -> asyncio.Future[None]:
        last = self._specs
        self._specs = {
            uid: last[uid]
            if uid in last and last[uid][0] is claim
            else (claim, specs.render(claim))
            for uid, claim in self._allocations.claims.items()
        }
        wanted = {uid: spec for uid, (_, spec) in self._specs.items()}
        return self._thread.run(specs.write, self._cdi_dir, wanted)

    async def _keep_specs(self) -> None:
        """The kubelet does not prepare a claim again for a container that restarts."""
        while True:
            await self._until(self._specs_changed)
            if self._catalog:
                writing = self._write_specs()
                try:
                    await _written(f"the claims' CDI specs in {self._cdi_dir}", writing, PATIENCE)
                except Refusal as refusal:
                    self._problems.set("claim specs", "cdi", [str(refusal)])
                    await asyncio.wait([writing])
                else:
                    self._problems.clear("claim specs")

    def _heard(self, names: list[str] | None) -> None:
        if (names is None or KUBELET_STATE in names) and self._current_stamp() != self._read_stamp:
            self._state_changed.set()

    def _current_stamp(self) -> tuple[int, ...]:
        return state_stamp(self._kubelet_root)

    async def _follow_kubelet(self) -> None:
        while True:
            await self._until(self._state_changed)
            if self._kubelet_root:
                reading = await asyncio.to_thread(kubelet_state.read, self._kubelet_root)
                if reading.stamp != self._current_stamp():
                    self._state_changed.set()  # It could undo a Prepare that has come since.
                elif self._take(reading):
                    self._refresh()

    def _take(self, reading: kubelet_state.ClaimsReading) -> bool:
        """True if there was any news in it."""
        record, before = self._allocations, self._summary()
        self._problems.set("kubelet's claims", "kubelet", [reading.problem])
        record.apply(
            read := KubeletClaimsRead(reading.claims, reading.pods, frozenset(self._ended))
        )
        self.ending = ending_pods(record.claims, read)
        self._ended &= self.ending
        self._read_stamp = reading.stamp
        if any(claim.undecided_pods for claim in record.claims.values()):
            self._users_wanted.set()
        else:
            self.stamp = reading.stamp
        return before != self._summary()

    def _summary(self) -> object:
        return self._allocations.version, self.stamp, self.ending

    async def _find_users(self) -> None:
        """Of a pod that has joined a prepared claim. Its containers wait a moment to be pinned."""
        record = self._allocations
        while await self._users_wanted.wait():
            self._users_wanted.clear()
            stamp = self._read_stamp
            for asked in [claim for claim in record.claims.values() if claim.undecided_pods]:
                fetched = (await self._fetch(asked.ref)).claim
                if fetched:
                    record.apply(ClaimUsersFound(asked.ref.uid, fetched.users))
            if not self._users_wanted.is_set():
                self.stamp = stamp
            self._refresh()

    async def _until(self, event: asyncio.Event) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(event.wait(), RECHECK)
        event.clear()


async def _written(what: str, job: asyncio.Future[None], limit: float) -> None:
    # So that an error which comes too late for anyone to look at it is not logged as forgotten.
    job.add_done_callback(lambda done: done.cancelled() or done.exception())
    if not await done_within(limit, job):
        raise Refusal(f"{what} cannot be written: the disk does not answer")
    try:
        job.result()
    except OSError as error:
        raise Refusal(f"{what} cannot be written: {error.strerror}") from None
