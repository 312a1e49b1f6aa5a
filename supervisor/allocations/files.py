"""This module keeps the record of allocations in the state folder."""

import asyncio
import math

from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.migrations import holds_from_version_1
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.system.state_files import StateFile

# The kubelet's checkpoint has a new grant within this many seconds, so one write stores both.
CHECKPOINT_FOLLOWS = 0.1


class HoldsFile(StateFile[list[Allocation]]):
    migrations = (holds_from_version_1,)

    def _write(self, value: list[Allocation]) -> None:
        self._store(self._encode([each.encoded for each in value]))


class RecordFiles:
    """This observer stores the grants and the claims whenever they have changed."""

    def __init__(
        self, record: Allocations, holds: HoldsFile, claims: StateFile[list[Claim]]
    ) -> None:
        """The record must be as it was loaded from these files."""
        self.claims_path = claims.path
        self._record = record
        self._holds, self._claims = holds, claims
        self._stored_version, self._stored_claims = record.version, dict(record.claims)

    def observe(self, now: float) -> float:
        record = self._record
        if self._stored_version != record.version:
            self._stored_version = record.version
            # Another plugin's allocation is stored only if it touches our hardware.
            grants = [each for each in record.grants().values() if each.kind or each.shares]
            self._holds.save_soon(grants, CHECKPOINT_FOLLOWS)
            if record.claims != self._stored_claims:
                self._stored_claims = dict(record.claims)
                self._claims.save_soon(list(record.claims.values()))
        return math.inf

    def save_claims(self) -> asyncio.Future[None]:
        """Return a future that is done once the claims are on disk, or fails with OSError."""
        return self._claims.save(list(self._record.claims.values()))
