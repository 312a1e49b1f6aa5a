"""This says when the next refresh is due. Any part may ask for one without knowing what it does."""

import asyncio
import math

# Changes that come within this many seconds of each other are taken in by one refresh.
GATHER = 0.002


class Schedule:
    """This class keeps the earliest of all the requests for a refresh."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._due, self._began = asyncio.Event(), asyncio.Event()

    def at(self, when: float) -> None:
        if when < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._due.set)

    def soon(self) -> None:
        self.at(self._loop.time() + GATHER)

    async def now(self) -> None:
        """Return after a refresh that has seen everything that happened before this call."""
        self._due.set()
        await self._began.wait()

    async def wait(self) -> None:
        """Return when a refresh is due. The caller must then do it without awaiting anything."""
        await self._due.wait()
        self._due.clear()
        if self._timer:
            self._timer.cancel()
        # Those who wait in `now` run again only once the caller has finished.
        self._began.set()
        self._timer, self._began = None, asyncio.Event()
