"""This module asks the kubelet which pods there are, and which IDs they hold."""

import asyncio
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from devwarden.proto.stubs import podresources_pb2 as api
from devwarden.supervisor.allocations.events import PodList
from devwarden.supervisor.kubelet.channels import dial
from devwarden.supervisor.kubelet.plugin_dir import POD_RESOURCES_SOCKET

# An answer may take this many seconds.
LIMIT = 3.0
# After this many seconds without a sign of an admission, none is taken to be under way.
CALM = 0.3
# It has a folder for each pod, called namespace_name_UID.
POD_LOGS = "/var/log/pods"


class PodResources:
    """This is the client.

    A call during an admission can make the kubelet give one device to two pods.
    """

    def __init__(self, kubelet_root: str) -> None:
        # It is empty for a host tree with no kubelet of its own, which has no pods.
        self.kubelet_root = kubelet_root
        # Any part sets it to have `PodTracker` ask the kubelet soon.
        self.wanted = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._calls_in_flight, self._busy_at = 0, -math.inf
        self._decoder = Decoder()

    def configure(self, kubelet_root: str) -> None:
        self.kubelet_root = kubelet_root
        self.wanted.set()

    def call_began(self) -> None:
        """Note that an Allocate or a GetPreferredAllocation has come in."""
        self._calls_in_flight += 1

    def call_ended(self) -> None:
        self._calls_in_flight -= 1
        self.note_admission()

    def note_admission(self) -> None:
        self._busy_at = self._loop.time()

    async def wait_for_calm(self) -> None:
        while self._calls_in_flight or self._loop.time() < self._busy_at + CALM:
            await asyncio.sleep(CALM / 3)

    async def list_pods(self, entries: Mapping[str, object]) -> PodList | None:
        """Return None if there is no answer. The caller must know that no IDs are in flight."""
        if not self.kubelet_root:
            return None
        try:
            async with dial(os.path.join(self.kubelet_root, POD_RESOURCES_SOCKET)) as channel:
                async with asyncio.timeout(LIMIT):
                    call: Any = channel.unary_unary("/v1.PodResourcesLister/List")
                    answer = await call(b"")
            return await asyncio.to_thread(self._decoder.decode, answer, entries)
        except (grpc.RpcError, DecodeError, OSError, RuntimeError):
            return None


class Decoder:
    """This class decodes a pod's devices only if they may differ from those in the last answer.

    The kubelet sends one message for each ID, in a new order each time, and a node's pods can hold
    over 100,000 IDs of the shared CPU pool. A pod's IDs change only with its entries in the
    checkpoint, so those tell which pods need decoding.
    """

    def __init__(self) -> None:
        # Each pod has its IDs by resource here, and the entries and sizes that they went with.
        self._last: dict[str, tuple[object, dict[str, frozenset[str]]]] = {}

    def decode(self, answer: bytes, entries: Mapping[str, object]) -> PodList:
        """`entries` has the checkpoint's entries by pod, from before the kubelet was asked."""
        last, self._last = self._last, {}
        by_resource: dict[str, dict[str, frozenset[str]]] = {}
        for pod in api.UndecodedResponse.FromString(answer).pods:
            name = f"{pod.namespace}/{pod.name}"
            inputs = entries.get(name), list(map(len, pod.containers))
            last_inputs, found = last.pop(name, (None, {}))
            if name not in entries or inputs != last_inputs:
                found = _ids_by_resource(pod.containers)
            # Two pods can have one name for a while, and the entries do not tell them apart.
            self._last[name] = None if name in self._last else inputs, found
            for resource, ids in found.items():
                by_resource.setdefault(resource, {})[name] = ids
        return PodList(frozenset(self._last), by_resource)


def _ids_by_resource(containers: Iterable[bytes]) -> dict[str, frozenset[str]]:
    found: dict[str, list[str]] = {}
    for container in map(api.ListPodResourcesResponse.Container.FromString, containers):
        for devices in container.devices:
            found.setdefault(devices.resource_name, []).extend(devices.ids)
    return {resource: frozenset(ids) for resource, ids in found.items()}


def names_by_uid() -> dict[str, str]:
    """The checkpoint has only UIDs, and PodResources only names. It may block."""
    try:
        folders = [folder.split("_") for folder in os.listdir(POD_LOGS)]
    except OSError:
        return {}
    return {parts[2]: f"{parts[0]}/{parts[1]}" for parts in folders if len(parts) == 3}
