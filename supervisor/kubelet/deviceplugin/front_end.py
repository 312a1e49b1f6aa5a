"""Serves each snapshot on an endpoint of its own, and records what it grants."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence

import grpc
from msgspec.structs import replace

from devwarden.proto.devices import Grant
from devwarden.proto.messages import Answer
from devwarden.proto.status import Latency, ResourceStatus
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.cdi import CdiSpecs
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.kubelet.deviceplugin.registration import Endpoint
from devwarden.supervisor.kubelet.holders import HolderTracker
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.system.log import log

# Has the named unit decide an Allocate, given how many IDs the kubelet picked of each device.
AskDelegate = Callable[[str, dict[str, int]], Awaitable[Answer]]


class DevicePluginFrontEnd:
    """The inventory's front end for the kubelet's device plugin API."""

    def __init__(
        self,
        lists: DeviceLists,
        folder: PluginDir,
        specs: CdiSpecs,
        holders: HolderTracker,
        ask: AskDelegate,
        changed: Callable[[], None],
    ) -> None:
        """`changed` is called when a registration begins or ends."""
        # Never started. gRPC shuts down with its last object, and starting up again needs free
        # descriptors: a failure then is for good.
        self._anchor = grpc.aio.server()
        self.ask = ask
        self._lists = lists
        self._folder = folder
        self._specs = specs
        self._holders = holders
        self._changed = changed
        self._endpoints: dict[str, Endpoint] = {}
        self._leaving: dict[str, tuple[Endpoint, asyncio.Task[None]]] = {}

    @property
    def registered(self) -> int:
        return sum(not endpoint.why_not for endpoint in self._endpoints.values())

    def publish(self, snapshots: Mapping[str, Snapshot]) -> None:
        self._lists.update(snapshots)
        lists = self._lists.servable
        self._specs.update(listed.snapshot for listed in lists.values())
        for name, endpoint in list(self._endpoints.items()):
            if name in lists:
                endpoint.service.show(lists[name])
            else:
                log.info("%s: withdrawn", name)
                del self._endpoints[name]
                self._leaving[name] = endpoint, asyncio.create_task(self._withdraw(name, endpoint))
        for name in lists.keys() - self._endpoints.keys() - self._leaving.keys():
            if self._specs.ready(name):
                self._endpoints[name] = Endpoint(lists[name], self._folder, self, self._registered)

    def in_effect(self, resource: str) -> bool:
        endpoint = self._endpoints.get(resource)
        return endpoint.service.delivered if endpoint else resource not in self._leaving

    def with_registration(self, status: ResourceStatus) -> ResourceStatus:
        if not (endpoint := self._endpoints.get(status.name)):
            return status
        return replace(
            status,
            registered=not endpoint.why_not,
            reason=endpoint.why_not or status.reason,
            registrations=endpoint.registrations,
            lists_sent=endpoint.service.lists_sent,
        )

    def latencies(self) -> tuple[Latency, ...]:
        return tuple(each for e in self._endpoints.values() for each in e.service.latencies)

    def remove_sockets(self) -> None:
        for endpoint in (*self._endpoints.values(), *(e for e, _ in self._leaving.values())):
            endpoint.unlink()

    def granted(self, snapshot: Snapshot, picked: dict[str, int], ids: Sequence[str]) -> None:
        self._holders.granted(snapshot, picked, ids)

    def cdi_names(self, snapshot: Snapshot, picked: dict[str, int]) -> dict[str, Grant]:
        return self._specs.names(snapshot, picked)

    async def _withdraw(self, name: str, endpoint: Endpoint) -> None:
        await endpoint.withdraw()
        del self._leaving[name]
        self._changed()

    def _registered(self) -> None:
        self._holders.kubelet_may_have_restarted()
        self._changed()
