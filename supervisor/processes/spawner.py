"""This module starts worker processes, each with its pipes and one of its unit's locks."""

import asyncio
import fcntl
import os
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from urllib.parse import quote

from msgspec import Struct

from devwarden.proto import launch
from devwarden.proto.messages import Unit
from devwarden.supervisor.processes.forkserver import Forkserver, context
from devwarden.supervisor.system.disk import SerialThread

# The limit is for each unit, and counts stuck processes. Each holds a file lock, which a restart
# cannot forget.
MAX_PROCESSES = 2
# Those locks are in this folder of the run folder.
LOCKS = "workers"
# On a machine that is booting, a fork or the loading of a worker's code may take this many seconds.
START_LIMIT = 15.0
_FDS_TO_START = 8


class TooManyProcesses(Exception):
    """Each of the unit's locks is held by an earlier process that has not ended."""


class Child(Struct, frozen=True):
    """A child is a new worker process, with the supervisor's ends of its pipes."""

    process: BaseProcess
    inbound: Connection
    outbound: Connection


class Spawner:
    """This class forks workers, one at a time, on a thread of its own."""

    def __init__(self, run_dir: str, forkserver: Forkserver, output: int) -> None:
        """`output` is the descriptor that workers get as their stdout and stderr."""
        self.forkserver = forkserver
        self._output = Connection(os.dup(output), readable=False)
        self._folder = os.path.join(run_dir, LOCKS)
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        # Starting a process waits for the forkserver, which the event loop must never do.
        self._thread = SerialThread("spawn")

    def spawn(self, unit: Unit) -> asyncio.Future[Child]:
        return self._thread.run(self._start, unit, asyncio.get_running_loop())

    def _start(self, unit: Unit, loop: asyncio.AbstractEventLoop) -> Child:
        with ExitStack() as theirs, ExitStack() as ours:
            lock = theirs.enter_context(self._take_lock(unit))
            down, outbound = context.Pipe(duplex=False)
            theirs.enter_context(down)
            ours.enter_context(outbound)
            inbound, up = context.Pipe(duplex=False)
            theirs.enter_context(up)
            ours.enter_context(inbound)
            # Running out of descriptors halfway through a request would crash the forkserver.
            with ExitStack() as spare:
                for _ in range(_FDS_TO_START):
                    spare.callback(os.close, os.dup(lock.fileno()))
            self.forkserver.ensure_running()
            arguments = (unit.name, unit.worker, down, up, self._output, lock)
            process = context.Process(target=launch.enter, args=arguments)
            guard = asyncio.run_coroutine_threadsafe(self._replace_if_frozen(), loop)
            theirs.callback(guard.cancel)
            process.start()
            ours.pop_all()
            return Child(process, inbound, outbound)

    async def _replace_if_frozen(self) -> None:
        """Kill a forkserver that stays blocked.

        Time is counted in steps, so that neither a pause of ours nor a busy CPU adds much.
        """
        blocked = 0
        while blocked < START_LIMIT:
            await asyncio.sleep(1)
            blocked += not self.forkserver.runnable()
        self.forkserver.kill()

    def _take_lock(self, unit: Unit) -> Connection:
        """A locked file, wrapped as a Connection so that multiprocessing hands it to the child."""
        for number in range(MAX_PROCESSES):
            path = os.path.join(self._folder, f"{quote(unit.name, safe='')}.{number}")
            lock = Connection(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
            try:
                fcntl.flock(lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            except BlockingIOError:
                lock.close()
        raise TooManyProcesses
