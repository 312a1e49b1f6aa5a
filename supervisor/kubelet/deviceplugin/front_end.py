"""This module serves each snapshot on an endpoint of its own."""

from collections.abc import Mapping

import grpc
from msgspec.structs import replace

from devwarden.proto.devices import ResourceId
from devwarden.proto.status import Latency, ResourceStatus
from devwarden.supervisor.allocations.events import SharesFound
from devwarden.supervisor.inventory.inference import joined_members
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.deviceplugin.admission import Backend
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceLists
from devwarden.supervisor.kubelet.deviceplugin.registration import Endpoint
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.log import log


class DevicePluginFrontEnd:
    """This class is the inventory's front end for the kubelet's device plugin API."""

    def __init__(self, lists: DeviceLists, folder: PluginDir, backend: Backend) -> None:
        # This server is never started. gRPC shuts down with its last object, and starting up again
        # needs free descriptors: a failure then is for good.
        self._anchor = grpc.aio.server()
        self._backend = backend
        self._lists = lists
        self._folder = folder
        self._specs = backend.specs
        self._endpoints: dict[str, Endpoint] = {}
        self._leaving: dict[str, Endpoint] = {}

    @property
    def registered(self) -> int:
        return sum(not endpoint.why_not for endpoint in self._endpoints.values())

    @property
    def masks_any(self) -> bool:
        return any(listed.masks_any for listed in self._lists.servable.values())

    def revise(self, snapshots: Mapping[ResourceId, Snapshot]) -> list[SharesFound]:
        return list(joined_members(self._backend.record, snapshots))

    def publish(self, snapshots: Mapping[ResourceId, Snapshot]) -> None:
        self._lists.update(snapshots)
        lists = self._lists.servable
        self._specs.update(listed.snapshot for listed in lists.values())
        for name, endpoint in list(self._endpoints.items()):
            if name in lists:
                endpoint.service.show(lists[name])
            else:
                log.info("%s: withdrawn", name)
                self._leaving[name] = self._endpoints.pop(name)
                tasks.start_essential(self._withdraw(name))
        for name in lists.keys() - self._endpoints.keys() - self._leaving.keys():
            if self._specs.ready(name):
                self._endpoints[name] = Endpoint(lists[name], self._folder, self._backend)

    def in_effect(self, resource: ResourceId) -> bool:
        if resource.api != "deviceplugin":
            return True
        endpoint = self._endpoints.get(resource.name)
        return endpoint.service.delivered if endpoint else resource.name not in self._leaving

    def is_registered(self, resource: str) -> bool:
        return resource in self._endpoints and not self._endpoints[resource].why_not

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
        for endpoint in (*self._endpoints.values(), *self._leaving.values()):
            endpoint.unlink()

    def cause_checkpoint(self) -> None:
        """The kubelet writes its checkpoint on every list, so send the shortest once more."""
        if services := [e.service for e in self._endpoints.values() if e.service.watched]:
            min(services, key=lambda service: service.listed.total).send_again()

    async def _withdraw(self, name: str) -> None:
        await self._leaving[name].withdraw()
        del self._leaving[name]
        self._backend.schedule.soon()
