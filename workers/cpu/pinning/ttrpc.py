"""NRI's wire format: two ttrpc byte streams, cut into mux frames that share one socket."""

import struct
from collections.abc import Iterator

from msgspec import Struct

# Each stream is named after the side that serves its calls.
PLUGIN, RUNTIME = 1, 2
REQUEST, RESPONSE = 1, 2
MAX_BODY = 4 << 20

_MUX = struct.Struct(">II")  # The fields are connection and length.
_TTRPC = struct.Struct(">IIBB")  # The fields are length, call, type and flags.
# The runtime reads each mux frame whole into a buffer of this size, and hangs up on a larger one.
_PIECE = 4096


class WireError(Exception):
    """The connection is broken, and nothing after this point can be trusted."""


class Message(Struct, frozen=True):
    connection: int
    # This is ttrpc's stream ID. It is odd, and the same in a request and its response.
    call: int
    type: int
    body: bytes


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise WireError(f"a frame of {size} bytes is over the limit of {limit}")


def encode(message: Message) -> bytes:
    _check_size(len(message.body), MAX_BODY)
    data = _TTRPC.pack(len(message.body), message.call, message.type, 0) + message.body
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return b"".join(_MUX.pack(message.connection, len(piece)) + piece for piece in pieces)


class Decoder:
    """Turns bytes, cut anywhere, into messages. A size is refused before its bytes are awaited."""

    def __init__(self) -> None:
        self._trunk = bytearray()
        self._streams = {PLUGIN: bytearray(), RUNTIME: bytearray()}

    def feed(self, data: bytes) -> Iterator[Message]:
        self._trunk += data
        while len(self._trunk) >= _MUX.size:
            connection, size = _MUX.unpack_from(self._trunk)
            if connection not in self._streams:
                raise WireError(f"a frame is for connection {connection}, which NRI does not have")
            _check_size(size, _TTRPC.size + MAX_BODY)
            end = _MUX.size + size
            if len(self._trunk) < end:
                return
            self._streams[connection] += self._trunk[_MUX.size : end]
            del self._trunk[:end]
            yield from self._messages(connection)

    def _messages(self, connection: int) -> Iterator[Message]:
        stream = self._streams[connection]
        while len(stream) >= _TTRPC.size:
            size, call, kind, _flags = _TTRPC.unpack_from(stream)
            _check_size(size, MAX_BODY)
            end = _TTRPC.size + size
            if len(stream) < end:
                return
            body = bytes(stream[_TTRPC.size : end])
            del stream[:end]
            yield Message(connection, call, kind, body)
