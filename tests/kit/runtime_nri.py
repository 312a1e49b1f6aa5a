"""The runtime's end of NRI. It frames by itself, so that it can disagree with devwarden."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from devwarden.proto.stubs import nri_pb2 as nri
from devwarden.proto.stubs.ttrpc_pb2 import Request, Response

EVENTS = {
    "CreateContainer": 4,
    "PostStartContainer": 7,
    "UpdateContainer": 8,
    "StopContainer": 10,
    "RemoveContainer": 11,
}


class Plugin:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.socket = connection
        self.events = 0
        self._call = -1
        connection.settimeout(timeout)

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self.socket.recv(size - len(data))):
                raise ConnectionResetError
            data += part
        return data

    def read(self, stream: int) -> tuple[int, bytes]:
        data = b""
        while len(data) < 10 or len(data) < 10 + int.from_bytes(data[:4], "big"):
            connection, size = struct.unpack(">II", self._exactly(8))
            if connection != stream or size > 4096:
                raise ConnectionAbortedError("containerd would hang up on this frame")
            data += self._exactly(size)
        return int.from_bytes(data[4:8], "big"), data[10:]

    def write(self, stream: int, call: int, kind: int, body: bytes) -> None:
        data = struct.pack(">IIBB", len(body), call, kind, 0) + body
        self.socket.sendall(struct.pack(">II", stream, len(data)) + data)

    def call(self, method: str, message) -> bytes:
        self._call += 2
        service = "nri.pkg.api.v1alpha1.Plugin"
        request = Request(service=service, method=method, payload=message.SerializeToString())
        self.write(1, self._call, 1, request.SerializeToString())
        call, body = self.read(1)
        response = Response.FromString(body)
        assert (call, response.status.code) == (self._call, 0), f"{method} failed: {response}"
        return response.payload


class NriServer:
    def __init__(
        self,
        path: Path,
        lock: threading.RLock,
        listing: Callable[[], list[nri.ContainerRequest]],
        take: Callable[[nri.Update], None],
        per_event_calls: bool = False,
        per_message: int = 1 << 20,
        refusal: str = "",
    ) -> None:
        self._lock, self._listing, self._take = lock, listing, take
        self._per_event_calls, self._per_message = per_event_calls, per_message
        self._refusal, self.refusals = refusal, 0
        # containerd's is 2 s, which a busy test machine could exceed by itself.
        self.timeout = 30.0
        self.plugins: list[Plugin] = []
        self.registrations = 0
        path.unlink(missing_ok=True)
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for plugin in self.plugins:
            plugin.socket.close()

    def tell(self, method: str, request: nri.ContainerRequest) -> list[bytes]:
        """The answers. A plugin that is late or gone is dropped, and the event goes ahead."""
        event, message = EVENTS[method], request
        if event in (7, 11) and not self._per_event_calls:
            method = "StateChange"
            message = nri.StateChange(event=event, pod=request.pod, container=request.container)
        answers = []
        for plugin in [each for each in self.plugins if each.events >> event - 1 & 1]:
            try:
                plugin.socket.settimeout(self.timeout)
                answers.append(plugin.call(method, message))
            except OSError:
                plugin.socket.close()
                self.plugins.remove(plugin)
        return answers

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                plugin = Plugin(self._listener.accept()[0], 30)
                try:
                    self._welcome(plugin)
                except OSError:
                    plugin.socket.close()

    def _welcome(self, plugin: Plugin) -> None:
        call, body = plugin.read(2)
        assert Request.FromString(body).method == "RegisterPlugin"
        self.registrations += 1
        status = Response.Status(code=2 if self._refusal else 0, message=self._refusal)
        plugin.write(2, call, 2, Response(status=status).SerializeToString())
        if self._refusal:
            self.refusals += 1
            raise ConnectionRefusedError
        hello = nri.ConfigureRequest(runtime_name="standin", runtime_version="1")
        plugin.events = nri.ConfigureResponse.FromString(plugin.call("Configure", hello)).events
        with self._lock:
            left, more = self._listing(), True
            while more:
                part, left = left[: self._per_message], left[self._per_message :]
                more = bool(left)
                request = nri.SynchronizeRequest(
                    pods=[each.pod for each in part],
                    containers=[each.container for each in part],
                    more=more,
                )
                response = nri.SynchronizeResponse.FromString(plugin.call("Synchronize", request))
                assert response.more == more and not (more and response.updates)
            self.plugins.append(plugin)
            for update in response.updates:
                assert update.ignore_failure, "CRI-O would drop the plugin if this update failed"
                self._take(update)
