"""`devwarden run`: the daemon."""

import fcntl
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from devwarden.supervisor.cli.parser import CommandError
from devwarden.supervisor.config.load import ConfigError, read, require_host_root
from devwarden.supervisor.processes.forkserver import Forkserver


def _lock(run_dir: str) -> None:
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
    os.umask(0o022)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the event loop takes it.
    # asyncio does without ssl, and so can a process that has no network: that saves megabytes.
    sys.modules["ssl"] = None  # type: ignore[assignment]
    try:
        config, refusal = read(flags), ""
    except ConfigError as error:
        from devwarden.supervisor.config_keeper import last_good

        config, refusal = last_good(flags, error), str(error)
    paths = config.settings.paths
    require_host_root(paths)
    try:
        os.makedirs(paths.run_dir, exist_ok=True)
        _lock(paths.run_dir)
        forkserver = Forkserver(paths.run_dir)
    except OSError as error:
        fix = "run as root, or name another --run-dir"
        raise CommandError(f"cannot use {paths.run_dir}: {error.strerror}; {fix}") from None
    # Only now, so that the forkserver loads its code while this process loads its own.
    gc.disable()
    from devwarden.supervisor.config_keeper import Start
    from devwarden.supervisor.daemon import serve

    gc.freeze()
    gc.enable()
    serve(Start(flags, config, refusal), forkserver)
    with suppress(OSError):
        forkserver.stop()
    return 0
