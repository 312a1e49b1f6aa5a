"""A limit on how often something is done."""

import asyncio
import time


class TokenBucket:
    """Allows `burst` actions at once, and then one in each period."""

    def __init__(self, burst: int, period: float) -> None:
        self._slack, self._period = (burst - 1) * period, period
        self._full_at = 0.0

    @property
    def next_at(self) -> float:
        return self._full_at - self._slack

    def is_full(self, now: float) -> bool:
        return now >= self._full_at

    def spend(self, now: float) -> None:
        self._full_at = max(self._full_at, now) + self._period

    async def wait(self) -> None:
        await asyncio.sleep(self.next_at - time.monotonic())

    async def take(self) -> None:
        now, turn = time.monotonic(), self.next_at
        self.spend(now)
        await asyncio.sleep(turn - now)
