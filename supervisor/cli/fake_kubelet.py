"""This module stands in for the kubelet's device manager in `devwarden try`. It runs no pods."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc

from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.kubelet.plugin_dir import KUBELET_SOCKET


class Plugin:
    """This class holds one registration, and the lists that its stream has brought."""

    def __init__(self, path: str) -> None:
        self.path = path
        # Each list comes with its time of arrival, on the monotonic clock.
        self.lists: list[tuple[float, api.ListAndWatchResponse]] = []
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
        self.channel: Any = grpc.insecure_channel(f"unix:{path}", options)

    def call(self, method: str, request: bytes = b"", timeout: float = 30) -> bytes:
        answer: bytes = self.channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")(
            request, timeout
        )
        return answer

    def allocate(self, ids: Sequence[str]) -> api.ContainerGrant:
        request = api.AllocateRequest(containers=[api.DeviceIds(ids=ids)]).SerializeToString()
        return api.AllocateResponse.FromString(self.call("Allocate", request)).containers[0]

    def stream(self) -> Iterator[tuple[float, api.ListAndWatchResponse]]:
        """Yield what belongs in `lists`, until the stream ends."""
        with suppress(grpc.RpcError, ValueError):  # The second means that the channel is closed.
            for message in self.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                yield time.monotonic(), api.ListAndWatchResponse.FromString(message)


class FakeKubelet:
    """This class takes registrations on a kubelet's socket, and watches each plugin's list."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        # The keys are resources. The newest registration wins.
        self.plugins: dict[str, Plugin] = {}

    def start(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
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
        self._server.stop(None).wait()

    def register(self, request: api.RegisterRequest, context: grpc.ServicerContext) -> bytes:
        plugin = Plugin(os.path.join(self.folder, request.endpoint))
        self.plugins[request.resource_name] = plugin
        threading.Thread(target=self.watch, args=(plugin,), daemon=True).start()
        return b""

    def watch(self, plugin: Plugin) -> None:
        for each in plugin.stream():
            plugin.lists.append(each)
