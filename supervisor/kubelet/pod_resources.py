"""Asks the kubelet's PodResources API which pods hold which IDs."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from devwarden.proto.stubs import podresources_pb2 as api
from devwarden.supervisor.inventory.allocations import Holders
from devwarden.supervisor.inventory.snapshot import DIGITS
from devwarden.supervisor.kubelet.channels import dial
from devwarden.supervisor.kubelet.plugin_dir import POD_RESOURCES_SOCKET
from devwarden.supervisor.system import tasks

# The API has no watch. Poll slowly, unless a device waits for a pod to let go.
SLOW = 10.0
URGENT = 1.0
# Between any two questions.
GAP = 0.5
LIMIT = 3.0


def _holders(answer: bytes) -> Holders:
    found: dict[str, dict[str, tuple[str, ...]]] = defaultdict(lambda: defaultdict(tuple))
    for pod in api.ListPodResourcesResponse.FromString(answer).pods:
        ids: dict[str, set[str]] = defaultdict(set)
        for container in pod.containers:
            for devices in container.devices:
                ids[devices.resource_name].update(devices.ids)
        name = f"{pod.namespace}/{pod.name}"
        for resource, held in ids.items():
            # The stem "" stands for any of the resource's IDs.
            for token in {"", *held, *(device_id.rstrip(DIGITS) for device_id in held)}:
                found[resource][token] = tuple(sorted((*found[resource][token], name)))
    return {resource: dict(tokens) for resource, tokens in found.items()}


class PodResources:
    """Polls the API, and keeps its last answer."""

    def __init__(self, kubelet_root: str, heard: Callable[[Holders | None, float], None]) -> None:
        """`heard` gets each answer, or None for a failure, and the time of the question."""
        self.kubelet_root = kubelet_root
        self.holders: Holders = {}
        self.known = False
        self._urgent = False
        self._heard = heard
        self._wanted = asyncio.Event()
        self._answered = asyncio.Event()
        self._task = tasks.start_essential(self._run())

    def ask_soon(self) -> None:
        self._wanted.set()

    def set_urgent(self, urgent: bool) -> None:
        self._urgent = urgent
        if urgent:
            self.ask_soon()

    async def freshen(self) -> None:
        """Wait for a new answer, but not so long that a hung kubelet would hang the caller."""
        if self.kubelet_root:
            self._answered.clear()
            self.ask_soon()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), GAP + 0.2)

    async def _run(self) -> None:
        while True:
            asked = asyncio.get_running_loop().time()
            holders = await self._list()
            self.holders = self.holders if holders is None else holders
            self.known = bool(self.kubelet_root) and holders is not None
            self._heard(holders, asked)
            self._answered.set()
            await asyncio.sleep(GAP)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), URGENT if self._urgent else SLOW)
            self._wanted.clear()

    async def _list(self) -> Holders | None:
        if not self.kubelet_root:
            return {}  # A host tree with no kubelet of its own has no pods.
        path = os.path.join(self.kubelet_root, POD_RESOURCES_SOCKET)
        try:
            async with dial(path) as channel, asyncio.timeout(LIMIT):
                list_pods: Any = channel.unary_unary("/v1.PodResourcesLister/List")
                answer = await list_pods(b"")
            return await asyncio.to_thread(_holders, answer)
        except (grpc.RpcError, DecodeError, OSError, RuntimeError):
            return None
