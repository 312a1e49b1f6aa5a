"""This module is the supervisor's end of one worker's pipes. Nothing here ever blocks."""

import asyncio
import os
import select
import signal
from collections.abc import Callable

from msgspec import Struct

from devwarden.proto import framing
from devwarden.proto.messages import Message
from devwarden.supervisor.processes.activity import Activity, activity
from devwarden.supervisor.processes.spawner import Child

# multiprocessing gives this exit code when it cannot learn the real one.
_FORKSERVER_GONE = 255
# A read of no more bytes is a heartbeat. After heartbeats alone, the inbox rests for some seconds.
HEARTBEAT_BYTES, REST = 32, 0.008
_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class Inbox:
    """The inbox watches the pipes from all workers, which poll and speak at the same moment.

    Their heartbeats then cost the supervisor few wake-ups. With one wake-up for each, idle CPU
    is over its limit in `make bench`.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        # Each descriptor's function reads once, and returns how many bytes it got.
        self._readers: dict[int, Callable[[], int]] = {}
        self._loop = asyncio.get_running_loop()
        # It wakes the event loop when any pipe has data, and then not again until it is told to.
        self._waker = select.epoll()
        self._waker.register(self._epoll, _ONCE)
        self._loop.add_reader(self._waker, self._woken)

    def add(self, fd: int, read: Callable[[], int]) -> None:
        self._readers[fd] = read
        self._epoll.register(fd, select.EPOLLIN)

    def remove(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._epoll.unregister(fd)

    def _woken(self) -> None:
        if not self._waker.poll(0):
            return
        if self._read_all() <= HEARTBEAT_BYTES:
            self._loop.call_later(REST, self._end_rest)
        else:
            self._waker.modify(self._epoll, _ONCE)

    def _end_rest(self) -> None:
        self._read_all()
        self._waker.modify(self._epoll, _ONCE)

    def _read_all(self) -> int:
        """Return the size of the largest read."""
        ready = (fd for fd, _ in self._epoll.poll(0) if fd in self._readers)
        return max((self._readers[fd]() for fd in ready), default=0)


class Pipes(Struct, dict=True):
    """This class exchanges messages with one worker, and says when it has ended."""

    _inbox: Inbox
    _child: Child
    _received: Callable[[Message], None]
    _ended: Callable[[str], None]

    def __post_init__(self) -> None:
        child = self._child
        self.pid = child.process.pid
        self._decoder = framing.Decoder()
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        for end in (child.inbound, child.outbound):
            os.set_blocking(end.fileno(), False)
        self._inbox.add(child.inbound.fileno(), self._read)

    def send(self, message: Message) -> None:
        self._unsent += framing.encode(message)
        self._write()

    def activity(self) -> Activity:
        """It counts as runnable too while we have yet to read what it has sent."""
        assert self.pid
        seen, pipe = activity(self.pid), select.poll()
        pipe.register(self._child.inbound, select.POLLIN)
        unread = any(events & select.POLLIN for _, events in pipe.poll(0))
        return seen._replace(runnable=True) if unread else seen

    def close(self) -> None:
        """Kill the process without waiting for it: in state D it may never go."""
        self._loop.remove_reader(self._child.process.sentinel)
        self._inbox.remove(self._child.inbound.fileno())
        self._loop.remove_writer(self._child.outbound.fileno())
        self._child.process.kill()
        self._child.inbound.close()
        self._child.outbound.close()

    def _write(self) -> None:
        fd = self._child.outbound.fileno()
        try:
            del self._unsent[: os.write(fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # It has died, and the other pipe will say so.
        if self._unsent:
            self._loop.add_writer(fd, self._write)
        else:
            self._loop.remove_writer(fd)

    def _read(self) -> int:
        inbound = self._child.inbound
        try:
            data = os.read(inbound.fileno(), 1 << 16)
        except BlockingIOError:
            return 0
        if not data:
            self._inbox.remove(inbound.fileno())
            self._loop.add_reader(self._child.process.sentinel, self._exited)
        try:
            for message in self._decoder.feed(data):
                self._received(message)
                if inbound.closed:
                    break
        except framing.FrameError as error:
            self._ended(f"broke its pipe: {error}")
        return len(data)

    def _exited(self) -> None:
        code = self._child.process.exitcode or 0
        if code < 0:
            self._ended(f"was ended by signal {-code} ({signal.strsignal(-code)})")
        elif code == _FORKSERVER_GONE:
            self._ended("ended with the forkserver")
        else:
            self._ended(f"exited with status {code}")
