"""`devwarden run`: the daemon."""

import asyncio
import fcntl
import os
import signal
from contextlib import suppress
from typing import Any

from devwarden.supervisor.cli.parser import CommandError
from devwarden.supervisor.config import load as config
from devwarden.supervisor.daemon import Daemon
from devwarden.supervisor.processes.spawner import Spawner
from devwarden.supervisor.system.log import Writer


def _claim(run_dir: str) -> None:
    """The lock goes with the process, however that ends."""
    lock = os.open(os.path.join(run_dir, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pid = os.read(lock, 20).decode(errors="replace").strip()
        raise CommandError(f"already running on {run_dir}, as PID {pid}; stop it first") from None
    with suppress(OSError):
        os.ftruncate(lock, 0)
        os.write(lock, b"%d\n" % os.getpid())


def main(flags: dict[str, Any]) -> int:
    settings = config.load(flags)
    paths = settings.paths
    config.require_host_root(paths)
    os.umask(0o022)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the event loop takes it.
    try:
        os.makedirs(paths.run_dir, exist_ok=True)
        _claim(paths.run_dir)
        spawner = Spawner(paths.run_dir)
    except OSError as error:
        fix = "run as root, or name another --run-dir"
        raise CommandError(f"cannot use {paths.run_dir}: {error.strerror}; {fix}") from None
    with suppress(OSError):  # Reported when something is to be stored; devices come first.
        os.makedirs(paths.state_dir, exist_ok=True)
    writer = Writer()

    async def serve() -> None:
        daemon = Daemon(settings, lambda: config.load(flags), spawner)
        await daemon.run()

    # Not asyncio.run, whose clean-up would wait for threads that a slow disk may hold.
    asyncio.new_event_loop().run_until_complete(serve())
    writer.finish()
    return 0
