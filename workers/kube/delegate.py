"""The base of a kind's own controller, which decides that kind's Allocates."""

from collections.abc import Iterator
from typing import Any

from devwarden.proto.messages import Answer, Ask
from devwarden.proto.problems import Problem
from devwarden.workers.kube.controller import Controller
from devwarden.workers.runtime.base import Worker


class Delegate(Controller):
    """The session builds it from a `Context` and the `NodeFollower`."""

    def update(self, spec: Any, worker: Worker[Any]) -> None:
        """Take in the delegate's own spec, as plain data, and the worker's facts."""
        raise NotImplementedError

    async def answer(self, ask: Ask) -> Answer:
        raise NotImplementedError

    def problems(self) -> Iterator[Problem]:
        raise NotImplementedError
