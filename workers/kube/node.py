"""Following this machine's Node, and keeping parts of it as they should be."""

import time
from collections.abc import Callable

from devwarden.workers.kube.apiserver import Object
from devwarden.workers.kube.controller import Context, Controller
from devwarden.workers.kube.token_bucket import TokenBucket

# BURST patches may go at once, and then one every PERIOD ticks, however often a port flaps.
BURST, PERIOD = 10, 30.0


class NodeFollower(Controller):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.purpose = f"cannot read node {self.api.name}"
        self.node: Object | None = None
        # These controllers are triggered when the Node changes.
        self.listeners: list[Controller] = []

    async def sync(self) -> None:
        self.take(await self.api.node())

    async def watch(self) -> None:
        def is_gone(change: str, node: Object) -> bool:
            self.take(node)
            return change == "DELETED"

        await self.api.watch_node(is_gone)

    def take(self, node: Object) -> None:
        if node != self.node:
            self.node = node
            self.changed()
            for listener in self.listeners:
                listener.trigger()


class NodeWriter(Controller):
    def __init__(
        self,
        context: Context,
        follower: NodeFollower,
        purpose: str,
        patch_for: Callable[[Object], Object],
    ) -> None:
        super().__init__(context)
        self.purpose = purpose
        self._follower = follower
        self._patch_for = patch_for
        self._bucket = TokenBucket(BURST, PERIOD * self.tick)
        follower.listeners.append(self)

    async def sync(self) -> None:
        if self._follower.node and self._patch_for(self._follower.node):
            await self._bucket.wait()
            # Read the Node again, since the watched copy can be older than our last patch.
            node = await self.api.node()
            if patch := self._patch_for(node):
                node = await self.api.patch_node(patch)
                self._bucket.spend(time.monotonic())
            self._follower.take(node)
