"""Starts worker processes, each with its pipes and its seat."""

import asyncio
import fcntl
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from urllib.parse import quote

from devwarden.proto import launch
from devwarden.proto.messages import Unit
from devwarden.supervisor.processes import forkserver

# A unit's processes, stuck ones included. Each holds a file lock, which a restart cannot forget.
SEATS = 2
# Seconds for a fork, or for a new process to load its code, on a machine that is booting.
START_LIMIT = 15.0
_FDS_TO_START = 8


class NoSeat(Exception):
    """Every seat is held by an earlier process that has not ended."""


@dataclass(frozen=True)
class Child:
    process: BaseProcess
    inbound: Connection
    outbound: Connection


class Spawner:
    def __init__(self, run_dir: str) -> None:
        self._folder = os.path.join(run_dir, "workers")
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        # Starting a process waits for the forkserver, which the event loop must never do.
        self._thread = ThreadPoolExecutor(1, "spawn")

    def spawn(self, unit: Unit) -> asyncio.Future[Child]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._thread, self._start, unit, loop)

    def _start(self, unit: Unit, loop: asyncio.AbstractEventLoop) -> Child:
        with ExitStack() as theirs, ExitStack() as ours:
            seat = theirs.enter_context(self._take_seat(unit))
            down, outbound = forkserver.context.Pipe(duplex=False)
            theirs.enter_context(down)
            ours.enter_context(outbound)
            inbound, up = forkserver.context.Pipe(duplex=False)
            theirs.enter_context(up)
            ours.enter_context(inbound)
            # Running out of descriptors halfway through a request would crash the forkserver.
            with ExitStack() as spare:
                for _ in range(_FDS_TO_START):
                    spare.callback(os.close, os.dup(seat.fileno()))
            forkserver.ensure_running(self._folder)
            arguments = (unit.name, unit.worker, down, up, seat)
            process = forkserver.context.Process(target=launch.enter, args=arguments)
            guard = asyncio.run_coroutine_threadsafe(self._replace_if_frozen(), loop)
            theirs.callback(guard.cancel)
            process.start()
            ours.pop_all()
            return Child(process, inbound, outbound)

    async def _replace_if_frozen(self) -> None:
        await asyncio.sleep(START_LIMIT)
        if pid := forkserver.pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _take_seat(self, unit: Unit) -> Connection:
        """A locked file, wrapped as a Connection so that multiprocessing hands it to the child."""
        for number in range(SEATS):
            path = os.path.join(self._folder, f"{quote(unit.name, safe='')}.{number}")
            seat = Connection(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
            try:
                fcntl.flock(seat.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                return seat
            except BlockingIOError:
                seat.close()
        raise NoSeat
