"""Keeps the claims' CDI specs on disk. The kubelet prepares no claim again for a restart."""

import asyncio

from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet.dra import specs, variables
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
        self._task: asyncio.Task[None] | None = None
        self._claims: dict[str, Claim] = {}
        # These are kept by UID. The specs were made from those claims and these variables.
        self._envs: dict[str, dict[str, variables.Env]] = {}
        self._specs: dict[str, bytes | None] = {}
        self._thread = SerialThread("claims")
        self._changed = asyncio.Event()

    def configure(self, folder: str) -> None:
        self.folder = folder
        self._changed.set()

    def update(self) -> None:
        """Write the specs in the background if the claims have changed."""
        if not self._task:
            self._task = tasks.start_essential(self._keep_in_place())
            self._changed.set()
        self._render()

    def write(self) -> asyncio.Future[None]:
        """Return a future that is done once the specs are on disk, or fails with OSError."""
        self._render()
        return self._thread.run(specs.write, self.folder, self._specs)

    def _render(self) -> None:
        """A claim's variables depend on the other claims of its containers, so all are decided."""
        if self._claims != (claims := self._record.claims):
            envs, problems = variables.decide(claims.values())
            self._specs = {
                uid: self._specs[uid]
                if (claim, envs[uid]) == (self._claims.get(uid), self._envs.get(uid))
                else specs.render(claim, envs[uid])
                for uid, claim in claims.items()
            }
            self._claims, self._envs = dict(claims), envs
            self._problems.set("variables", "dra", problems)
            self._changed.set()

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
