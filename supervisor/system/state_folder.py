"""The state folder can hang while the daemon starts, or be removed while it runs."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from devwarden.proto.settings import Paths
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.clock import until_next
from devwarden.supervisor.system.disk import SerialThread, done_within
from devwarden.supervisor.system.log import log
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import StateFile, running_mark

# A start is logged as slow after SLOW seconds, removed files are looked for every LOOK_EVERY, and a
# stop waits FLUSH_LIMIT for the disk.
SLOW, LOOK_EVERY, FLUSH_LIMIT = 0.5, 3.0, 0.7
# A start waits this many seconds, and longer when there is no copy to go by.
LIMIT_WITH_COPY, LIMIT = 2.0, 15.0
# What the last daemon knew of the devices still counts for this many seconds.
RECENT = 60.0


class StateFolder:
    """This class waits for its files to be read, but not for ever, and keeps them in place."""

    def __init__(self, paths: Paths, files: Sequence[StateFile[Any]], problems: Problems) -> None:
        self._path = paths.state_dir
        self._mark = Path(running_mark(paths))
        self._files = files
        self._problems = problems
        self._thread = SerialThread("state")
        # A daemon ran a moment ago. Each keeps the time of the folder of copies up to date.
        self.was_just_in_use = False
        with suppress(OSError):
            self.was_just_in_use = 0 <= time.time() - self._mark.parent.stat().st_mtime < RECENT

    async def open(self) -> None:
        await done_within(SLOW, *(file.reading for file in self._files))
        if unread := [file for file in self._files if not file.reading.done()]:
            copied = all(file.has_copy for file in unread)
            limit = LIMIT_WITH_COPY if copied else LIMIT
            log.warning("waiting up to %g s for the state folder %s", limit, self._path)
            if not await done_within(limit, *(file.reading for file in unread)):
                unknown = "drains are unknown, so pods keep what they hold and no more is offered"
                meanwhile = "its copy from this boot is used" if copied else unknown
                wrong = f"the state folder {self._path} does not answer; until it does, {meanwhile}"
                self._problems.set(self._path, "state", [wrong])
        with suppress(OSError):
            self._mark.touch()
        self._task = tasks.start_essential(self._keep_in_place())

    async def close(self) -> None:
        self._task.cancel()
        await done_within(FLUSH_LIMIT, *(asyncio.create_task(f.flushed()) for f in self._files))
        with suppress(OSError):
            self._mark.unlink()

    async def _keep_in_place(self) -> None:
        if unread := [file.reading for file in self._files if not file.reading.done()]:
            await asyncio.wait(unread)
            log.info("the state folder %s has answered", self._path)
        while True:
            self._problems.set(self._path, "state", await self._restore())
            with suppress(OSError):
                os.utime(self._mark.parent)
            await asyncio.sleep(until_next(LOOK_EVERY))

    async def _restore(self) -> list[str]:
        """Return what went wrong."""
        wrong = []
        for file in await self._thread.run(lambda: [f for f in self._files if f.is_missing()]):
            try:
                await file.restore()
            except OSError as error:
                wrong.append(f"{file.path} is gone, and cannot be written again: {error.strerror}")
            else:
                log.warning("%s was removed, and has been written again", file.path)
        return wrong
