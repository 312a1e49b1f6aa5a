"""Reads the records of /dev/kmsg, or of a plain file in the same format."""

import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

# The fields are the priority, the serial number and the time in microseconds. The priority is
# below 8 only for the kernel's own lines: it gives another facility to all that programs write.
_KERNELS_RECORD = re.compile(rb"^[0-7],(\d{1,18}),(\d{1,18}),[^;\n]*;(.*)", re.MULTILINE)
# The kernel makes no longer record.
_LONGEST = 8192


class Record(NamedTuple):
    serial: int
    time: float
    text: bytes


class Kmsg:
    """Holds the log open, from its oldest record on. Each call may raise OSError."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.is_device = stat.S_ISCHR(os.fstat(self.fd).st_mode)
        # The last call of `read` came to the end of the log.
        self.at_end = False
        # The kernel has overwritten records before they were read.
        self.overrun = False
        self._path = path
        self._unfinished = b""

    def is_replaced(self) -> bool:
        """Return whether a plain file has been replaced or cut short, and must be opened again."""
        if self.is_device:
            return False
        now = os.stat(self._path)
        is_same = os.path.samestat(now, os.fstat(self.fd))
        return not is_same or now.st_size < os.lseek(self.fd, 0, os.SEEK_CUR)

    def read(self, seconds: float) -> Iterator[Record]:
        """Yield the kernel's own records, until there are no more or the time is up."""
        self.at_end, until = False, time.monotonic() + seconds
        while not self.at_end and time.monotonic() < until:
            try:
                data = os.read(self.fd, 1 << 16)
            except BlockingIOError:
                data = b""
            except BrokenPipeError:
                self.overrun = True
                continue
            self.at_end = not data
            lines, _, rest = (self._unfinished + data).rpartition(b"\n")
            self._unfinished = rest[:_LONGEST]
            for serial, microseconds, text in _KERNELS_RECORD.findall(lines):
                yield Record(int(serial), int(microseconds) / 1e6, text[:_LONGEST])

    def close(self) -> None:
        os.close(self.fd)
