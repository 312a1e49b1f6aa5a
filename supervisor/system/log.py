"""One line an event, on stderr. A thread writes it, so that a stalled journal stalls nothing."""

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from devwarden.supervisor.system.text import printable

log = logging.getLogger("devwarden")
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


def _to_journal() -> bool:
    info = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"


class Writer(logging.Handler):
    """A log handler that queues lines for its thread, and drops them when the queue is full."""

    def __init__(self) -> None:
        super().__init__()
        self._journal = _to_journal()
        self._lines: queue.Queue[str | None] = queue.Queue(10_000)
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()
        logging.basicConfig(handlers=[self], format="%(message)s")
        log.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        if self._journal:
            prefix = f"<{_PRIORITIES.get(record.levelno, 2)}>"
        else:
            prefix = f"{time.strftime('%F %T')} {record.levelname.lower():7} "
        with suppress(queue.Full):
            self._lines.put_nowait(prefix + printable(self.format(record)) + "\n")

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(0.2)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                sys.stderr.write(line)
                sys.stderr.flush()


class Problems:
    """What is wrong at present, by source. Each is logged once, when it appears."""

    def __init__(self) -> None:
        self._by_source: dict[str, tuple[str, ...]] = {}

    def set(self, source: str, problems: Iterable[str] = ()) -> None:
        known = self._by_source.pop(source, ())
        if current := tuple(dict.fromkeys(problems)):
            self._by_source[source] = current
        for problem in current:
            if problem not in known:
                log.error("%s", problem)

    def all(self) -> tuple[str, ...]:
        return tuple(problem for problems in self._by_source.values() for problem in problems)
