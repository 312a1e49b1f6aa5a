"""The log has one line for each event, on stderr.

Only one thread writes there, so a stalled journal stalls no more.

Whatever else would print, in a worker or in this process, is given a pipe that leads here.
"""

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from devwarden.proto.text import printable

log = logging.getLogger("devwarden")
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
# This many lines wait for a stalled reader. Any more are dropped, and counted.
BACKLOG = 10_000
# Of what others print, a longer line is cut into pieces of this many bytes.
_LONGEST_LINE = 2000
# An exit waits this many seconds for the last lines.
_FLUSH_LIMIT = 0.2


def _to_journal() -> bool:
    info = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"


def _journal_entry(record: logging.LogRecord, text: str) -> bytes:
    """Encode a line that has `fields`, which stderr cannot carry.

    Printable text has no line breaks.
    """
    if not (own := getattr(record, "fields", None)):
        return b""
    lines = [f"MESSAGE={text}", f"PRIORITY={_PRIORITIES[record.levelno]}"]
    lines += ["SYSLOG_IDENTIFIER=devwarden", *(f"DEVWARDEN_{k}={printable(v)}" for k, v in own)]
    return "\n".join([*lines, ""]).encode()


def _send_to_journal(entry: bytes) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        return bool(journal.sendto(entry, "/run/systemd/journal/socket"))
    return False


class Writer(logging.Handler):
    """This handler queues lines for its thread, and drops them when the queue is full."""

    def __init__(self) -> None:
        super().__init__()
        self._journal = _to_journal()
        # An event in it is set once all lines before it have been written.
        self._lines: queue.Queue[tuple[str, bytes] | threading.Event] = queue.Queue(BACKLOG)
        self._dropped = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()
        logging.basicConfig(handlers=[self], format="%(message)s")
        log.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        if self._journal:
            prefix = f"<{_PRIORITIES.get(record.levelno, 2)}>"
        else:
            prefix = f"{time.strftime('%F %T')} {record.levelname.lower():7} "
        text = printable(self.format(record))
        entry = _journal_entry(record, text) if self._journal else b""
        try:
            self._lines.put_nowait((f"{prefix}{text}\n", entry))
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(_FLUSH_LIMIT)

    def _write(self) -> None:
        # sys.stderr is avoided, since multiprocessing takes its lock to start a process.
        with open(2, "w", errors="backslashreplace", buffering=1, closefd=False) as stderr:
            while True:
                item = self._lines.get()
                if isinstance(item, threading.Event):
                    item.set()
                    continue
                line, entry = item
                with suppress(OSError):
                    if not (entry and _send_to_journal(entry)):
                        stderr.write(line)
                if self._dropped and self._lines.empty():
                    dropped, self._dropped = self._dropped, 0
                    log.warning("%d lines were dropped while nothing read this log", dropped)


def open_pipe(take: Callable[[str], None]) -> int:
    """A descriptor whose every line is handed to `take`, on a thread of its own."""

    def relay() -> None:
        with open(reading, "rb") as pipe:
            for line in iter(partial(pipe.readline, _LONGEST_LINE), b""):
                if text := line.decode(errors="replace").rstrip():
                    take(text)

    reading, writing = os.pipe()
    threading.Thread(target=relay, name="output", daemon=True).start()
    return writing
