"""This module stands in for the kubelet's device manager in `devwarden try`. It runs no pods."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc

from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.kubelet.plugin_dir import KUBELET_SOCKET


class Plugin:
    """This class holds one registration, and the lists that its stream has brought."""

    def __init__(self, path: str, changed: threading.Condition) -> None:
        self.path = path
        # Each list comes with its time of arrival, on the monotonic clock.
        self.lists: list[tuple[float, api.ListAndWatchResponse]] = []
        self.ended = False
        self._changed = changed
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
        self.channel: Any = grpc.insecure_channel(f"unix:{path}", options)

    def call(self, method: str, request: bytes = b"", timeout: float = 30) -> bytes:
        answer: bytes = self.channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")(
            request, timeout
        )
        return answer

    def health(self) -> dict[str, str]:
        return {d.id: d.health for d in self.lists[-1][1].devices} if self.lists else {}

    def allocate(self, ids: Sequence[str]) -> api.ContainerGrant:
        request = api.AllocateRequest(containers=[api.DeviceIds(ids=ids)]).SerializeToString()
        return api.AllocateResponse.FromString(self.call("Allocate", request)).containers[0]

    def watch(self, got_list: Callable[[], None]) -> None:
        with suppress(grpc.RpcError, ValueError):  # The second means that the channel is closed.
            message: bytes
            for message in self.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                with self._changed:
                    self.lists.append(
                        (time.monotonic(), api.ListAndWatchResponse.FromString(message))
                    )
                    self._changed.notify_all()
                got_list()
        with self._changed:
            self.ended = True
            self._changed.notify_all()


class FakeKubelet:
    """This class takes registrations on a kubelet's socket, and watches each plugin's list."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        # The keys are resources. The newest registration wins.
        self.plugins: dict[str, Plugin] = {}
        self.changed = threading.Condition()
        self._server: grpc.Server | None = None

    def start(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        for name in os.listdir(self.folder):
            with suppress(FileNotFoundError):
                if name.endswith(".sock"):
                    os.unlink(os.path.join(self.folder, name))
        register: Any = grpc.unary_unary_rpc_method_handler(
            self.register, request_deserializer=api.RegisterRequest.FromString
        )
        handler = grpc.method_handlers_generic_handler(
            "v1beta1.Registration", {"Register": register}
        )
        self._server = grpc.server(ThreadPoolExecutor(8), [handler])
        self._server.add_insecure_port(f"unix:{os.path.join(self.folder, KUBELET_SOCKET)}")
        self._server.start()

    def stop(self) -> None:
        if self._server:
            self._server.stop(None).wait()
        with self.changed:
            plugins, self.plugins, self._server = self.plugins, {}, None
        for plugin in plugins.values():
            plugin.channel.close()

    def register(self, request: api.RegisterRequest, context: grpc.ServicerContext) -> bytes:
        plugin = Plugin(os.path.join(self.folder, request.endpoint), self.changed)
        try:
            plugin.call("GetDevicePluginOptions", timeout=10)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNKNOWN, f"cannot dial {request.endpoint}")
        with self.changed:
            if not context.is_active():
                plugin.channel.close()
                return b""
            self.plugins[request.resource_name] = plugin
        threading.Thread(target=self.watch, args=(plugin,), daemon=True).start()
        return b""

    def watch(self, plugin: Plugin) -> None:
        plugin.watch(self.got_list)

    def got_list(self) -> None:
        """Do nothing. At this point a real kubelet writes its checkpoint."""
