"""What all long-running work with the API server has in common: watching, and back-off."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from devwarden.proto.messages import Answer, Ask
from devwarden.proto.problems import Problem
from devwarden.workers.kube.apiserver import ApiServer, ApiTrouble
from devwarden.workers.runtime.base import Worker

# These are in ticks: the first and the longest wait after a failure, and the wait between polls
# that replace a watch.
FIRST_RETRY, LAST_RETRY, POLL = 0.25, 10.0, 30.0


class Context(NamedTuple):
    api: ApiServer
    # All waits are counted in ticks. A tick is a second, or the poll interval if that is shorter.
    tick: float
    # A controller calls this when the worker's report may have changed.
    changed: Callable[[], None]


class Controller:
    """Runs `sync` at first and after each `trigger`, and retries until it works."""

    # The message that reports a failure begins with this text.
    purpose = ""

    def __init__(self, context: Context) -> None:
        self.api, self.tick, self.changed = context
        # This says why the last try failed. It is "" after a success, and None before any try.
        self.trouble: str | None = None
        self._triggered = asyncio.Event()
        self._watch_retry = 0.0

    async def sync(self) -> None:
        raise NotImplementedError

    async def watch(self) -> None:
        """Return when something other than a trigger calls for a sync."""
        await asyncio.Future()

    def trigger(self) -> None:
        self._triggered.set()

    async def run(self) -> None:
        retry = FIRST_RETRY
        while True:
            self._triggered.clear()
            try:
                await self.sync()
            except ApiTrouble as trouble:
                # A conflict says only that someone else has written first.
                if trouble.code != 409 or retry == LAST_RETRY:
                    self._report(str(trouble))
                # Without jitter, all nodes would return at once to a server that has just started.
                await asyncio.sleep(retry * self.tick * random.uniform(0.7, 1))
                retry = min(retry * 2, LAST_RETRY)
            else:
                self._report("")
                retry = FIRST_RETRY
                await self._rest()

    def _report(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self.changed()

    async def _rest(self) -> None:
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch_or_poll())
            await self._triggered.wait()
            watching.cancel()

    async def _watch_or_poll(self) -> None:
        """Watch, and back off on failure. A watch that is always refused becomes a poll."""
        began = time.monotonic()
        with suppress(ApiTrouble):
            await self.watch()
            return self.trigger()
        lasted = time.monotonic() - began > POLL * self.tick
        self._watch_retry = (
            FIRST_RETRY if lasted else min(self._watch_retry * 2 or FIRST_RETRY, POLL)
        )
        await asyncio.sleep(self._watch_retry * self.tick)
        self.trigger()


class Delegate(Controller):
    """Decides one kind's Allocates. It is built from a `Context` and the `NodeFollower`."""

    def update(self, spec: Any, worker: Worker[Any]) -> None:
        """Take in the delegate's own spec, as plain data, and the worker's facts."""
        raise NotImplementedError

    async def answer(self, ask: Ask) -> Answer:
        raise NotImplementedError

    def problems(self) -> Iterator[Problem]:
        raise NotImplementedError
