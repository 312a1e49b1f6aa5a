"""Workers come from the forkserver, a fresh interpreter, so that they inherit no gRPC.

This imports little, so that the forkserver can load its code while the supervisor loads its own.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from multiprocessing import forkserver

from devwarden.proto import launch
from devwarden.proto.kinds import KINDS, scanners
from devwarden.proto.settings import Settings
from devwarden.supervisor.processes.activity import activity, stat_fields

context = multiprocessing.get_context("forkserver")


class Forkserver:
    """This process forks all workers. multiprocessing starts it again when it has died."""

    def __init__(self, run_dir: str, settings: Settings) -> None:
        """Its socket goes beneath `run_dir`, where no cleaner of /tmp can take it away."""
        folder = os.path.join(run_dir, "forkserver")
        shutil.rmtree(folder, ignore_errors=True)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        # Through a descriptor, the socket's path is short however deep the folder lies.
        tempfile.tempdir = f"/proc/self/fd/{os.open(folder, os.O_PATH)}"
        # Python would otherwise import from the current folder, as root.
        os.environ["PYTHONSAFEPATH"] = "1"
        # multiprocessing would compile and run the program's script again in every worker.
        vars(sys.modules["__main__"]).pop("__file__", None)
        kinds = (KINDS[unit.kind] for unit in scanners(settings) if unit.kind)
        own = [f"devwarden.workers.{name}" for kind in kinds for name in kind.preload_when_on]
        context.set_forkserver_preload([*own, launch.PRELOAD])
        # It and multiprocessing's resource tracker are the supervisor's only direct children.
        self.pids: tuple[int, ...] = ()
        with suppress(OSError):  # The first worker tries again, and says what is wrong.
            forkserver.ensure_running()

    def ensure_running(self) -> None:
        """It may block."""
        forkserver.ensure_running()
        if len(self.pids) < 2 or any(_parent(pid) != os.getpid() for pid in self.pids):
            self.pids = _children()

    def stop(self) -> None:
        """Kill both.

        The tracker would otherwise wait for the last worker, and systemd would warn of a left-over
        process.
        """
        for pid in _children():
            os.kill(pid, signal.SIGKILL)

    def runnable(self) -> bool:
        return any(activity(pid).runnable for pid in self.pids)

    def kill(self) -> None:
        for pid in self.pids:
            with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
                if b"forkserver" in command.read():
                    os.kill(pid, signal.SIGKILL)


def _children() -> tuple[int, ...]:
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    return tuple(pid for pid in pids if _parent(pid) == os.getpid())


def _parent(pid: int) -> int | None:
    try:
        return int(stat_fields(f"/proc/{pid}")[1])
    except (OSError, IndexError):
        return None
