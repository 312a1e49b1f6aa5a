"""One look at the node, through the daemon's own workers, that changes nothing."""

import asyncio
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from devwarden.proto.messages import Unit
from devwarden.proto.settings import Settings
from devwarden.proto.status import Status
from devwarden.supervisor.config import load as config
from devwarden.supervisor.processes.spawner import Spawner
from devwarden.supervisor.reconciler import Core
from devwarden.supervisor.status import describe

# One worker's report can set another going, so all must have been done for this long.
QUIET = 0.3


def survey(settings: Settings, helpers: Sequence[Unit] = ()) -> tuple[Status, dict[str, Any]]:
    """The status that a daemon would have, and the facts that its workers would publish."""
    config.require_host_root(settings.paths)
    logging.disable()
    with tempfile.TemporaryDirectory(prefix="devwarden-", ignore_cleanup_errors=True) as scratch:
        # A copy, to know what the daemon knows: drains, cached labels, HCAs that are in pods.
        for name in ("drains.json", "memos.json"):
            with suppress(OSError):
                shutil.copy(os.path.join(settings.paths.state_dir, name), scratch)
        settings = replace(settings, paths=replace(settings.paths, state_dir=scratch))
        work = _look(settings, helpers, Spawner(scratch))
        return asyncio.new_event_loop().run_until_complete(work)


async def _look(
    settings: Settings, helpers: Sequence[Unit], spawner: Spawner
) -> tuple[Status, dict[str, Any]]:
    core = Core(settings, spawner, lambda: math.inf, lambda _: True, may_act=False)
    core.configure(settings, helpers)
    loop = asyncio.get_running_loop()
    busy = loop.time()
    while loop.time() < busy + QUIET:
        await asyncio.sleep(0.02)
        if not all(w.fault or (w.report and w.settled) for w in core.fleet.units.values()):
            busy = loop.time()
    core.refresh()
    facts = {topic: fact for report in core.reports() for topic, fact in report.facts.items()}
    status = describe(core, {}, lambda _: True)
    core.fleet.stop()
    await asyncio.wait([asyncio.create_task(core.memos.file.flushed())], timeout=1)
    return status, facts
