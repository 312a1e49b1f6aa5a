"""Prepare and Unprepare of one claim, each from start to end. Both are right when repeated."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, field

from devwarden.proto.claims import ClaimRef
from devwarden.proto.messages import FetchClaim
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.events import ClaimPrepared, ClaimUnprepared
from devwarden.supervisor.allocations.files import RecordFiles
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet.dra import decisions
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.dra.spec_files import SpecFiles
from devwarden.supervisor.kubelet.dra.tracker import ClaimTracker, Fetch
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.system.disk import write_failure
from devwarden.supervisor.system.schedule import Schedule
from devwarden.supervisor.system.state_files import PATIENCE

# Prepare tries again after this many seconds, or four times as many if the API server failed.
RETRY = 0.5
# A call that can succeed without the disk waits only this many seconds for it.
BRIEF = 1.0


class Preparer(Struct):
    """Carries out the kubelet's calls. `catalog` raises Refusal while no claim can be served."""

    record: Allocations
    fetch: Fetch
    catalog: Callable[[], Catalog]
    files: RecordFiles
    specs: SpecFiles
    tracker: ClaimTracker
    schedule: Schedule
    # It says, by UID, why a claim has not been prepared.
    refusals: dict[str, str] = field(default_factory=dict)
    # These new claims have yet to reach the disk.
    _unstored: set[str] = field(default_factory=set)

    async def prepare(self, ref: ClaimRef, limit: float) -> Claim:
        """Return the claim once it is stored and its spec is written, or raise Refusal."""
        # 1. Fetch the claim, and check its devices.
        claim = await self._decide(ref, limit)

        # 2. Record it. Its devices are held from here on, even if a later step fails.
        self._unstored &= self.record.claims.keys()
        if not claim.repeats(self.record.claims.get(ref.uid)):
            self._unstored.add(ref.uid)
        self.record.apply(ClaimPrepared(claim))
        await self.schedule.now()

        # 3. Store it. The pod of a claim that was stored before need not wait for the disk.
        is_new = ref.uid in self._unstored
        why = await write_failure(self.files.save_claims(), PATIENCE if is_new else BRIEF)
        if why and is_new:
            raise Refusal(f"{self.files.claims_path} cannot be written: {why}")
        self._unstored.discard(ref.uid)

        # 4. Write the CDI spec, from which the runtime gives containers their devices.
        if why := await write_failure(self.specs.write(), PATIENCE):
            raise Refusal(f"its CDI spec in {self.specs.folder} cannot be written: {why}")
        self.refusals.pop(ref.uid, None)
        return claim

    async def unprepare(self, uid: str) -> None:
        """Mark the claim. It never fails, since the kubelet would keep the pod Terminating."""
        self.refusals.pop(uid, None)
        if uid in self.record.claims:
            self.record.apply(ClaimUnprepared(uid))
            self.tracker.read_soon()
            await self.schedule.now()
            # If the mark is lost, the claim ends when its pods' folders go.
            await write_failure(self.files.save_claims(), BRIEF)

    async def _decide(self, ref: ClaimRef, limit: float) -> Claim:
        """Keep trying, since most refusals pass: the API server restarts, or a link comes up."""
        record, allocated, why = self.record, None, "the API server has not answered"
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not (allocated := (answer := await self.fetch(FetchClaim(ref))).claim):
                    why = self.refusals[ref.uid] = f"cannot read it: {answer.refusal}"
                    await asyncio.sleep(4 * RETRY)
                # A container's variables depend on its other claims, which may be shared ones.
                await self.tracker.catch_up({user.pod_uid for user in allocated.users})
                while True:
                    await self.schedule.now()  # What has happened in the last moments must count.
                    try:
                        # Of an amount, the scheduler does not know which CPUs other claims have.
                        if self.tracker.problem and any(c.amount for c in allocated.choices):
                            raise Refusal(self.tracker.problem)
                        catalog = self.catalog()
                        return decisions.prepare(
                            ref, allocated, record.claims, catalog, record.boot_id
                        )
                    except Refusal as refusal:
                        why = self.refusals[ref.uid] = str(refusal)
                    await asyncio.sleep(RETRY)
        raise Refusal(why)
