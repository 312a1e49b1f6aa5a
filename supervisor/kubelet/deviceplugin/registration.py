"""This module keeps one resource registered with whichever kubelet is running."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.channels import RECEIVE_LIMIT, dial
from devwarden.supervisor.kubelet.deviceplugin.admission import Backend
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceList
from devwarden.supervisor.kubelet.deviceplugin.service import LIST_GAP, OPTIONS, Service
from devwarden.supervisor.kubelet.plugin_dir import PluginDir, listens, socket_name
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.log import log

# The kubelet allows itself 10 s to dial back inside Register.
REGISTER_LIMIT = 12.0
STREAM_LIMIT = 5.0
FIRST_RETRY = 0.005
MAX_RETRY = 2.0


class Endpoint:
    """An endpoint makes one resource's socket and gRPC server anew for each registration."""

    def __init__(self, listed: DeviceList, folder: PluginDir, backend: Backend) -> None:
        self._wake = asyncio.Event()
        self.service = Service(listed, backend, self._wake.set)
        self.registrations = 0
        # It says why the resource is not registered, and is empty while it is.
        self.why_not = "registering"
        self._name = listed.resource.name
        self._folder = folder
        self._backend = backend
        self._socket = ""
        self._withdrawn = False
        folder.watchers.add(self._wake)
        self._task = tasks.start_essential(self._run())

    def unlink(self) -> None:
        with suppress(OSError):
            os.unlink(self._socket)

    async def withdraw(self) -> None:
        """End with an empty list, or the kubelet would count the devices for five more minutes."""
        self.service.show(DeviceList(Snapshot(self.service.listed.resource, ())))
        for _ in range(20):
            await asyncio.sleep(LIST_GAP)
            if self.service.delivered:
                break
        self._folder.watchers.discard(self._wake)
        # The task is not cancelled, since that would break a gRPC server that is starting or
        # stopping.
        self._withdrawn = True
        self._wake.set()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        retry = FIRST_RETRY
        while not self._withdrawn:
            kubelet, began = self._folder.kubelet(), loop.time()
            if kubelet and listens(self._folder.kubelet_socket):
                self._set(await self._session(kubelet))
                if self._folder.kubelet() == kubelet:
                    # The kubelet must see the old stream end first, or that would end the new one.
                    retry = LIST_GAP if loop.time() - began > MAX_RETRY else max(retry, LIST_GAP)
            elif not self.registrations:
                self._set(f"no kubelet listens on {self._folder.kubelet_socket}")
            # A socket that is new may not listen yet, so try again soon after every change.
            if await self._until(lambda: self._folder.kubelet() != kubelet, retry):  # noqa: B023
                retry = FIRST_RETRY
            else:
                retry = min(retry * 2, MAX_RETRY)

    async def _session(self, kubelet: tuple[int, int]) -> str:
        """Serve on a new socket until that is of no more use. Return why."""

        def broken() -> str:
            if self._folder.kubelet() not in (kubelet, None):
                return "the kubelet restarted"
            return "" if os.path.exists(self._socket) else "its socket was deleted"

        # A kubelet that is starting must find its pods' IDs Healthy in its very first list.
        self._backend.checkpoint.note_kubelet()
        self._backend.pod_resources.wanted.set()
        await self._backend.schedule.now()
        server = grpc.aio.server(handlers=[self.service.handler], options=[RECEIVE_LIMIT])
        try:
            name = socket_name(self._folder.path, self._name)
            self._socket = os.path.join(self._folder.path, name)
            server.add_insecure_port(f"unix:{self._socket}")
            await server.start()
            return await self._serve(name, broken)
        except OSError as error:
            return error.strerror or str(error)
        except (RuntimeError, grpc.aio.BaseError):
            return f"cannot make a socket in {self._folder.path}: is it writable, are files free?"
        finally:
            await server.stop(None)
            self.unlink()

    async def _serve(self, name: str, broken: Callable[[], str]) -> str:
        service, opened = self.service, self.service.streams_opened
        request = api.RegisterRequest(
            version="v1beta1", endpoint=name, resource_name=self._name, options=OPTIONS
        )
        async with dial(self._folder.kubelet_socket) as channel:
            register: Any = channel.unary_unary("/v1beta1.Registration/Register")
            # The call gets no timeout of gRPC's own, which would be on the wall clock.
            call = register(request.SerializeToString())
            call.add_done_callback(lambda _: self._wake.set())
            await self._until(lambda: call.done() or broken(), REGISTER_LIMIT)
            if not call.done():
                return broken() or "the kubelet does not answer"
            if await call.code() != grpc.StatusCode.OK:
                return f"the kubelet refused it: {await call.details()}"
        # Only an arriving stream proves that the registration took.
        await self._until(lambda: service.streams_opened > opened or broken(), STREAM_LIMIT)
        if service.streams_opened == opened:
            return broken() or "the kubelet accepted it, but never asked for its devices"
        self.registrations += 1
        self._set("")
        await self._until(lambda: not service.watched or broken())
        return broken() or "the kubelet ended the stream; is it running?"

    async def _until(self, condition: Callable[[], object], limit: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not (condition() or self._withdrawn):
                    self._wake.clear()
                    await self._wake.wait()
                return True
        return False

    def _set(self, why_not: str) -> None:
        if why_not == self.why_not or self._withdrawn:
            return
        self.why_not, listed = why_not, self.service.listed
        if why_not:
            log.warning("%s: not registered: %s", self._name, why_not)
        else:
            log.info("%s: registered, %d of %d Healthy", self._name, listed.healthy, listed.total)
        self._backend.schedule.soon()
