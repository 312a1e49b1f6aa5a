"""Keeps the claims' CDI specs on disk. The kubelet prepares no claim again for a restart."""

import asyncio

from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet.dra import specs
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.clock import wait_and_clear
from devwarden.supervisor.system.disk import SerialThread, write_failure
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import PATIENCE

# Nothing tells us when a spec is removed, so we look again after this many seconds.
RECHECK = 5.0


class SpecFiles:
    """Leaves the folder alone until `update` or `write` is first called."""

    def __init__(self, record: Allocations, problems: Problems) -> None:
        self.folder = ""
        self._record = record
        self._problems = problems
        self._claims: dict[str, Claim] | None = None
        # Each claim's spec is kept by UID, beside the claim that it was made from.
        self._rendered: dict[str, tuple[Claim, bytes | None]] = {}
        self._thread = SerialThread("claims")
        self._changed = asyncio.Event()

    def configure(self, folder: str) -> None:
        self.folder = folder
        self._changed.set()

    def update(self) -> None:
        """Write the specs in the background if the claims have changed."""
        if self._claims is None:
            self._task = tasks.start_essential(self._keep_in_place())
        if self._claims != self._record.claims:
            self._claims = dict(self._record.claims)
            self._problems.set("clashes", "dra", specs.clashes(self._claims.values()))
            self._changed.set()

    def write(self) -> asyncio.Future[None]:
        """Return a future that is done once the specs are on disk, or fails with OSError."""
        last, self._rendered = self._rendered, {}
        for uid, claim in self._record.claims.items():
            known = uid in last and last[uid][0] is claim
            self._rendered[uid] = last[uid] if known else (claim, specs.render(claim))
        wanted = {uid: spec for uid, (_, spec) in self._rendered.items()}
        return self._thread.run(specs.write, self.folder, wanted)

    async def _keep_in_place(self) -> None:
        while True:
            await wait_and_clear(self._changed, RECHECK)
            writing = self.write()
            if why := await write_failure(writing, PATIENCE):
                wrong = f"the claims' CDI specs in {self.folder} cannot be written: {why}"
                self._problems.set("claim specs", "cdi", [wrong])
                await asyncio.wait([writing])
            else:
                self._problems.clear("claim specs")
