"""The kubelet's side of the daemon: an endpoint for each view, and a record of what was granted."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import grpc

from devwarden.proto.devices import Grant
from devwarden.proto.messages import Answer
from devwarden.proto.status import ResourceStatus
from devwarden.supervisor.inventory import grants
from devwarden.supervisor.inventory.allocations import Holders, tracked
from devwarden.supervisor.inventory.snapshot import Refusal, View
from devwarden.supervisor.kubelet.cdi import Specs
from devwarden.supervisor.kubelet.deviceplugin.registration import Endpoint
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.kubelet.pod_resources import Pods
from devwarden.supervisor.reconciler import Core
from devwarden.supervisor.system.log import log


class KubeletSide:
    def __init__(self, core: Core) -> None:
        # Never started. gRPC shuts down with its last object, and starting up again needs free
        # descriptors: a failure then is for good.
        self._anchor = grpc.aio.server()
        self.endpoints: dict[str, Endpoint] = {}
        self.pods = Pods(core.settings.node.kubelet_root, self._heard_of_pods)
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._folder = PluginDir(core.settings.paths.plugin_dir)
        self._specs = Specs(core.problems, core.refresh_soon)
        self._leaving: dict[str, tuple[Endpoint, asyncio.Task[None]]] = {}

    def publish(self) -> None:
        views = {view.resource.name: view for view in self._core.views()}
        self._specs.update(self._core.settings.cdi, views.values(), self._core.ledger.holds)
        self.pods.kubelet_root = self._core.settings.node.kubelet_root
        self.pods.urgent = self._core.inventory.contended
        if self.pods.urgent:
            self.pods.ask_soon()
        for name, endpoint in list(self.endpoints.items()):
            if name in views:
                endpoint.service.show(views[name])
            else:
                log.info("%s: withdrawn", name)
                del self.endpoints[name]
                self._leaving[name] = endpoint, asyncio.create_task(self._withdraw(name, endpoint))
        for name in views.keys() - self.endpoints.keys() - self._leaving.keys():
            if self._specs.ready(name):
                self.endpoints[name] = Endpoint(views[name], self._folder, self, self._registered)

    def delivered(self, resource: str) -> bool:
        endpoint = self.endpoints.get(resource)
        return endpoint.service.delivered if endpoint else resource not in self._leaving

    def annotate(self, status: ResourceStatus) -> ResourceStatus:
        if not (endpoint := self.endpoints.get(status.name)):
            return status
        return replace(
            status,
            registered=not endpoint.why_not,
            reason=endpoint.why_not or status.reason,
            registrations=endpoint.registrations,
            lists_sent=endpoint.service.lists_sent,
        )

    def unlink(self) -> None:
        for endpoint in (*self.endpoints.values(), *(e for e, _ in self._leaving.values())):
            endpoint.unlink()

    def granted(self, view: View, picked: dict[str, int], ids: Sequence[str]) -> None:
        if tracked(view):
            ledger, now = self._core.ledger, self._loop.time()
            name, joins = view.resource.name, view.resource.joins
            changed = sum(ledger.grant(name, view.by_key[key].device, now) for key in picked)
            if "same" in joins.values():
                env = grants.combine(view, picked).env
                env = {k: value for k, value in env.items() if joins.get(k) == "same"}
                for device_id in ids:
                    if entry := view.find(device_id):
                        changed += ledger.note_variables(name, entry.device.key, device_id, env)
            if changed:
                self._holds_changed()
        self.pods.ask_soon()

    def cdi_names(self, view: View, picked: dict[str, int]) -> dict[str, Grant]:
        return self._specs.names(view, picked)

    async def ask(self, view: View, picked: dict[str, int]) -> Answer:
        resource = view.resource
        if not (worker := self._core.fleet.units.get(resource.delegate)):
            raise Refusal(f"{resource.name}: worker {resource.delegate} is not running")
        return await worker.ask(picked)

    async def _withdraw(self, name: str, endpoint: Endpoint) -> None:
        await endpoint.withdraw()
        del self._leaving[name]
        self._core.refresh_soon()

    def _registered(self) -> None:
        self._core.ledger.doubt(self._loop.time())
        self.pods.ask_soon()
        self._core.refresh_soon()

    def _heard_of_pods(self, holders: Holders | None, asked: float) -> None:
        core = self._core
        in_use = {claim for report in core.reports() for claim in report.in_use}
        if holders is None:
            core.ledger.doubt(self._loop.time())
        elif core.ledger.confirm(holders, core.views(), in_use, asked):
            self._holds_changed()

    def _holds_changed(self) -> None:
        self._core.holds_file.save_soon(list(self._core.ledger.holds.values()))
        self._core.refresh_soon()
