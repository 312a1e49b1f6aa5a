"""This module tells when a folder of another program's changes. It need not exist yet."""

import asyncio
from collections.abc import Callable

from inotify_simple import INotify, flags

_EVENTS = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.MOVE_SELF
_EVENTS |= flags.CLOSE_WRITE
POLL_WITH_INOTIFY = 5.0
POLL_WITHOUT = 0.2


class FolderWatch:
    """This class calls `heard` with the names that have changed, or with None when any may have."""

    def __init__(self, path: str, heard: Callable[[list[str] | None], None]) -> None:
        self._path = path
        self._heard = heard
        self._loop = asyncio.get_running_loop()
        self._inotify: INotify | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._look()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._inotify:
            self._loop.remove_reader(self._inotify.fileno())
            self._inotify.close()

    def _look(self) -> None:
        if self._timer:
            self._timer.cancel()
        delay = POLL_WITH_INOTIFY if self._watch() else POLL_WITHOUT
        self._timer = self._loop.call_later(delay, self._look)
        self._heard(None)

    def _watch(self) -> bool:
        """Until the folder exists, the short poll finds it."""
        try:
            if not self._inotify:
                self._inotify = INotify()
                self._loop.add_reader(self._inotify.fileno(), self._read)
            self._inotify.add_watch(self._path, _EVENTS)
        except OSError:
            return False
        return True

    def _read(self) -> None:
        assert self._inotify
        names = [event.name for event in self._inotify.read(timeout=0)]
        # An event with no name is about the folder itself, or is an overflow.
        if all(names):
            self._heard(names)
        else:
            self._look()
