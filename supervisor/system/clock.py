"""This module has a clock for deadlines, which stands still while the supervisor does."""

import asyncio
from contextlib import suppress


def until_next(period: float) -> float:
    """Return the seconds to the next multiple of `period`.

    Workers poll then, so one wake-up serves all.
    """
    return period - asyncio.get_running_loop().time() % period


async def wait_and_clear(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set or the time is up, and clear it."""
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    event.clear()


class RunningClock:
    """This clock counts the seconds that the event loop has run, within a step for each pause.

    The service can be frozen, swapped out or starved of CPU. What a worker could not say in that
    time, or we could not hear, must not be held against it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._seen = self._now = self._loop.time()
        self._step = 1.0
        self._timer = self._loop.call_later(self._step, self._tick)

    def now(self) -> float:
        seen = self._loop.time()
        self._now += min(seen - self._seen, self._step * 1.25)
        self._seen = seen
        return self._now

    def set_step(self, seconds: float) -> None:
        """Set how often to look at the time. A longer gap between two looks is a pause."""
        self.now()
        self._timer.cancel()
        self._step = max(seconds, 0.05)
        self._tick()

    def _tick(self) -> None:
        self.now()
        self._timer = self._loop.call_later(until_next(self._step), self._tick)
