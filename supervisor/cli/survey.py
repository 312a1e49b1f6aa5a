"""This module looks at the node once, through the daemon's own workers, and changes nothing."""

import asyncio
import fcntl
import logging
import os
import stat
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

from msgspec.structs import replace

from devwarden.proto.atomic import replace_file
from devwarden.proto.facts import Fact
from devwarden.proto.jobs import checkers, kube, runtime_for_survey
from devwarden.proto.messages import Unit
from devwarden.proto.settings import Paths, Settings
from devwarden.proto.status import Status
from devwarden.proto.text import printable
from devwarden.supervisor.cli.parser import CommandError
from devwarden.supervisor.config.load import require_host_root
from devwarden.supervisor.control.status import build_status
from devwarden.supervisor.parts import assemble
from devwarden.supervisor.processes.forkserver import Forkserver
from devwarden.supervisor.processes.spawner import LOCKS, Spawner
from devwarden.supervisor.refresh import Refresher
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.disk import SerialThread, done_within
from devwarden.supervisor.system.log import open_pipe
from devwarden.supervisor.system.state_files import PATIENCE

# One worker's report can set another going, so all must have been done for this long.
QUIET = 0.3
# A survey waits this many seconds for the ones before it.
TURN_LIMIT = 120.0


def survey(
    settings: Settings, *, checking: bool = False, capture: str = ""
) -> tuple[Status, list[Fact]]:
    """Return the status that a daemon would have, and the facts that its workers would publish.

    With `checking`, the units of `devwarden check` run too. The folder `capture` is left with what
    the workers have read, and with their state.
    """
    require_host_root(settings.paths)
    logging.disable()
    helpers = checkers(settings) if checking else kube(settings, "look")
    helpers += runtime_for_survey(settings)
    with tempfile.TemporaryDirectory(prefix="devwarden-", ignore_cleanup_errors=True) as scratch:
        run_dir = _lasting_run_dir(settings.paths) or scratch
        # A process that outlived us with our stderr would keep a script waiting for its end.
        forkserver = Forkserver(scratch, settings)
        output = open_pipe(lambda line: print(printable(line), file=sys.stderr))
        spawner, loop = Spawner(run_dir, forkserver, output), asyncio.new_event_loop()
        try:
            loop.run_until_complete(_take_turn(run_dir))
            return loop.run_until_complete(_look(settings, helpers, spawner, scratch, capture))
        finally:
            forkserver.stop()


def _lasting_run_dir(paths: Paths) -> str:
    """Return a folder where the workers' locks outlive this run, so no third one gets stuck."""
    if os.access(os.path.join(paths.run_dir, LOCKS), os.W_OK):
        return paths.run_dir
    # No daemon has run in this boot, or this user may not share its locks.
    own = os.path.join(tempfile.gettempdir(), f"devwarden-locks-{os.getuid()}")
    with suppress(FileExistsError):
        os.mkdir(own, 0o700)
    found = os.lstat(own)
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid():
        return os.path.join(own, quote(os.fsencode(paths.host_root), safe="")[-200:])
    return ""


async def _take_turn(run_dir: str) -> None:
    """Beside the daemon's worker a unit has room for one more, so looks go one at a time."""
    lock = os.open(os.path.join(run_dir, LOCKS), os.O_RDONLY)
    locking = SerialThread("turn").run(fcntl.flock, lock, fcntl.LOCK_EX)
    if not await done_within(TURN_LIMIT, locking):
        raise CommandError("another `devwarden discover` or `check` is still running; end it first")


def _copy_state(state_dir: str, scratch: str) -> None:
    """Copy what the daemon knows: drains, history, claims, cached labels and HCAs in pods."""
    for name in ("drains.json", "memos.json", "history.json", "claims.json"):
        with suppress(OSError), open(f"{state_dir}/{name}", "rb") as file:
            replace_file(f"{scratch}/{name}", file.read(), 0o600, sync=False)


async def _look(
    settings: Settings, helpers: Sequence[Unit], spawner: Spawner, scratch: str, capture: str
) -> tuple[Status, list[Fact]]:
    state_dir, scratch = settings.paths.state_dir, capture or scratch
    copied = await done_within(PATIENCE, SerialThread("state").run(_copy_state, state_dir, scratch))
    paths = replace(settings.paths, state_dir=scratch, run_dir=scratch)
    parts = await assemble(settings := replace(settings, paths=paths), spawner, may_act=False)
    if not copied:
        silent = f"the state folder {state_dir} does not answer, so no drain is shown"
        parts.problems.set(state_dir, "state", [silent])
    units, loop = parts.units, asyncio.get_running_loop()
    refresher = Refresher(parts)
    refresher.configure(settings, helpers, capture)
    refreshing = tasks.start_essential(refresher.run())
    busy = loop.time()
    while loop.time() < busy + QUIET:
        await asyncio.sleep(0.02)
        if not all(w.problem() or (w.report and w.settled) for w in units.workers.values()):
            busy = loop.time()
    parts.lists.update(parts.inventory.snapshots())
    facts = [fact for report in units.reports() for fact in report.facts]
    status = replace(build_status(parts, lambda _: True), histories=tuple(parts.history.all()))
    refreshing.cancel()
    units.stop()
    await parts.files.folder.close()
    return status, facts
