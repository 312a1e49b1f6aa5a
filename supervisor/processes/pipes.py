"""The supervisor's end of one worker's pipes. Nothing here ever blocks."""

import asyncio
import os
import signal
from collections.abc import Callable

from devwarden.proto import framing
from devwarden.proto.messages import Message
from devwarden.supervisor.processes.spawner import Child

# The exit code that multiprocessing gives when it cannot learn the real one.
_FORKSERVER_GONE = 255


class Pipes:
    """Sends messages to one worker, hands on those that it sends, and says when it has ended."""

    def __init__(
        self, child: Child, received: Callable[[Message], None], ended: Callable[[str], None]
    ) -> None:
        self.pid = child.process.pid
        self._child = child
        self._received = received
        self._ended = ended
        self._decoder = framing.Decoder()
        self._unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        for end in (child.inbound, child.outbound):
            os.set_blocking(end.fileno(), False)
        self._loop.add_reader(child.inbound.fileno(), self._read)

    def send(self, message: Message) -> None:
        self._unsent += framing.encode(message)
        self._write()

    def close(self) -> None:
        """Kill the process without waiting for it: in state D it may never go."""
        self._loop.remove_reader(self._child.process.sentinel)
        self._loop.remove_reader(self._child.inbound.fileno())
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

    def _read(self) -> None:
        inbound = self._child.inbound
        try:
            data = os.read(inbound.fileno(), 1 << 16)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(inbound.fileno())
            self._loop.add_reader(self._child.process.sentinel, self._exited)
        try:
            for message in self._decoder.feed(data):
                self._received(message)
                if inbound.closed:
                    return
        except framing.FrameError as error:
            self._ended(f"broke its pipe: {error}")

    def _exited(self) -> None:
        code = self._child.process.exitcode or 0
        if code < 0:
            self._ended(f"was ended by signal {-code} ({signal.strsignal(-code)})")
        elif code == _FORKSERVER_GONE:
            self._ended("ended with the forkserver")
        else:
            self._ended(f"exited with status {code}")
