"""One connection to the runtime's NRI socket: it registers, then answers calls."""

import socket
import time
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from devwarden.proto.stubs import nri_pb2
from devwarden.proto.stubs.ttrpc_pb2 import Request, Response
from devwarden.workers.cpu.pinning import ttrpc
from devwarden.workers.runtime.base import Worker

_PACKAGE = "nri.pkg.api.v1alpha1"
_UNIMPLEMENTED = 12


class NriLink:
    """Holds an NRI connection. `serve` answers a request, or returns None for an unknown one."""

    def __init__(
        self,
        worker: Worker[Any],
        connection: socket.socket,
        serve: Callable[["NriLink", str, bytes], bytes | None],
    ) -> None:
        self._worker = worker
        self._socket = connection
        self._serve = serve
        self._decoder = ttrpc.Decoder()
        self.opened_at = time.monotonic()
        self.synchronized_at: float | None = None
        # This collects the parts of a Synchronize that have arrived.
        self.listing = nri_pb2.SynchronizeRequest()
        # This says why the connection was closed, and is "" while it is open.
        self.ended = ""
        worker.watch(connection.fileno(), self._receive)
        # Plugins are called in the order of their index. Nothing here depends on the order.
        plugin = nri_pb2.Registration(name="devwarden", index="10").SerializeToString()
        request = Request(service=f"{_PACKAGE}.Runtime", method="RegisterPlugin", payload=plugin)
        try:
            self._send(ttrpc.RUNTIME, 1, ttrpc.REQUEST, request)
        except OSError as error:
            self.close(str(error))

    def close(self, reason: str) -> None:
        if not self.ended:
            self.ended = reason
            self._worker.unwatch(self._socket.fileno())
            self._socket.close()

    def _send(self, connection: int, call: int, kind: int, body: Request | Response) -> None:
        message = ttrpc.Message(connection, call, kind, body.SerializeToString())
        self._socket.sendall(ttrpc.encode(message))

    def _receive(self) -> bool:
        try:
            data = self._socket.recv(1 << 18)
            if not data:
                raise ttrpc.WireError("the runtime hung up")
            messages = list(self._decoder.feed(data))
            for message in messages:
                self._handle(message)
        except (OSError, ValueError, DecodeError, ttrpc.WireError) as error:
            # An error in a response would fail the container. Hanging up lets it start.
            self.close(str(error))
            return True
        return bool(messages)

    def _handle(self, message: ttrpc.Message) -> None:
        if (message.connection, message.type) == (ttrpc.RUNTIME, ttrpc.RESPONSE):
            status = Response.FromString(message.body).status
            if status.code:
                raise ttrpc.WireError(f"the runtime refused the plugin: {status.message}")
        elif (message.connection, message.type) == (ttrpc.PLUGIN, ttrpc.REQUEST):
            request = Request.FromString(message.body)
            payload = self._serve(self, request.method, request.payload)
            status = Response.Status(code=_UNIMPLEMENTED if payload is None else 0)
            response = Response(status=status, payload=payload)
            self._send(ttrpc.PLUGIN, message.call, ttrpc.RESPONSE, response)
