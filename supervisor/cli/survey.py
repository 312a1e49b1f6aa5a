"""One look at the node, through the daemon's own workers, that changes nothing."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from devwarden.proto.facts import Fact
from devwarden.proto.messages import Unit
from devwarden.proto.settings import Settings
from devwarden.proto.status import Status
from devwarden.supervisor.config.load import require_host_root
from devwarden.supervisor.parts import assemble
from devwarden.supervisor.processes.forkserver import Forkserver
from devwarden.supervisor.processes.spawner import Spawner

# One worker's report can set another going, so all must have been done for this long.
QUIET = 0.3


def survey(settings: Settings, helpers: Sequence[Unit] = ()) -> tuple[Status, list[Fact]]:
    """The status that a daemon would have, and the facts that its workers would publish."""
    require_host_root(settings.paths)
    logging.disable()
    with tempfile.TemporaryDirectory(prefix="devwarden-", ignore_cleanup_errors=True) as scratch:
        # A copy, to know what the daemon knows: drains, cached labels, HCAs that are in pods.
        for name in ("drains.json", "memos.json"):
            with suppress(OSError):
                shutil.copy(os.path.join(settings.paths.state_dir, name), scratch)
        settings = replace(settings, paths=replace(settings.paths, state_dir=scratch))
        work = _look(settings, helpers, Spawner(scratch, Forkserver(scratch)))
        return asyncio.new_event_loop().run_until_complete(work)


async def _look(
    settings: Settings, helpers: Sequence[Unit], spawner: Spawner
) -> tuple[Status, list[Fact]]:
    parts = assemble(settings, spawner, may_act=False)
    reconciler, units, loop = parts.reconciler, parts.units, asyncio.get_running_loop()
    reconciler.configure(settings, parts.boot_id, helpers)
    busy = loop.time()
    while loop.time() < busy + QUIET:
        await asyncio.sleep(0.02)
        if not all(w.fault or (w.report and w.settled) for w in units.workers.values()):
            busy = loop.time()
    parts.lists.update(parts.inventory.snapshots())
    facts = [fact for report in units.reports() for fact in report.facts]
    status = parts.status.build(lambda _: True)
    units.stop()
    await asyncio.wait([asyncio.create_task(parts.memos.file.flushed())], timeout=1)
    return status, facts
