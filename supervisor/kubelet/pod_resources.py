"""Asks the kubelet which pods there are, and which IDs they hold."""

import asyncio
import os
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from devwarden.proto.stubs import podresources_pb2 as api
from devwarden.supervisor.allocations.events import PodList
from devwarden.supervisor.kubelet.channels import dial
from devwarden.supervisor.kubelet.plugin_dir import POD_RESOURCES_SOCKET

# Seconds that an answer may take.
LIMIT = 3.0
# It has a folder for each pod, called namespace_name_UID.
POD_LOGS = "/var/log/pods"


async def list_pods(kubelet_root: str) -> PodList | None:
    """None when there is no answer. Never call it while an Allocate may be in flight."""
    try:
        async with dial(os.path.join(kubelet_root, POD_RESOURCES_SOCKET)) as channel:
            async with asyncio.timeout(LIMIT):
                call: Any = channel.unary_unary("/v1.PodResourcesLister/List")
                answer = await call(b"")
        return await asyncio.to_thread(_parse, answer)
    except (grpc.RpcError, DecodeError, OSError, RuntimeError):
        return None


def _parse(answer: bytes) -> PodList:
    names = set()
    by_resource: dict[str, dict[str, frozenset[str]]] = {}
    for pod in api.ListPodResourcesResponse.FromString(answer).pods:
        names.add(name := f"{pod.namespace}/{pod.name}")
        held: dict[str, list[str]] = {}
        for devices in (each for container in pod.containers for each in container.devices):
            held.setdefault(devices.resource_name, []).extend(devices.ids)
        for resource, ids in held.items():
            by_resource.setdefault(resource, {})[name] = frozenset(ids)
    return PodList(frozenset(names), by_resource)


def names_by_uid() -> dict[str, str]:
    """The checkpoint has only UIDs, and PodResources only names. It may block."""
    try:
        folders = [folder.split("_") for folder in os.listdir(POD_LOGS)]
    except OSError:
        return {}
    return {parts[2]: f"{parts[0]}/{parts[1]}" for parts in folders if len(parts) == 3}
