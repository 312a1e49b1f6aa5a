"""Defines the control socket. A connection takes one line of JSON, and returns one reply."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import msgspec
from msgspec import Struct

from devwarden.proto.messages import Restart
from devwarden.proto.status import Status

SOCKET = "control.sock"


# Probing a drained card may take this many seconds, since it must be opened first.
REPROBE_LIMIT = 90.0
# The static pods' two workers may take this many seconds to answer.
STATIC_PODS_LIMIT = 40.0
_Query = Literal["status", "static_pods", "metrics", "holders", "report"]
_OfRepair = Literal["verify", "pause", "resume", "release"]


class ControlError(Exception):
    """The daemon could not be asked, or refused."""


class NoDaemon(ControlError):
    """No daemon listens, or this user may not ask it."""


class Request(Struct, frozen=True):
    # "static_pods" gives the status once the manifests have been read as they are now.
    command: Literal[_Query, "drain", "undrain", "reload", "restart", _OfRepair]
    # These name devices or resources. With "holders" they are keys.
    words: tuple[str, ...] = ()
    all: bool = False
    reason: str = ""
    # With "undrain", this first clears the faults that no probe shows, such as a fatal XID.
    clear: bool = False
    restart: Restart | None = None

    @property
    def in_bulk(self) -> bool:
        """Of all that a word can mean, only a resource has a slash in its name."""
        return self.all or any("/" in word for word in self.words)

    @property
    def only_looks(self) -> bool:
        return self.command in get_args(_Query)


class Reply(Struct, frozen=True):
    """Holds the status once the request has been carried out, or the reason why it was not."""

    status: Status | None = None
    error: str = ""


@contextmanager
def socket_path(run_dir: str) -> Iterator[str]:
    """Yield a path to the socket that fits an address's 107 bytes, however deep the folder is."""
    folder = os.open(run_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET}"
    finally:
        os.close(folder)


def ask(run_dir: str, request: Request, timeout: float | None = 10.0) -> Status:
    where = os.path.join(run_dir, SOCKET)
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_path(run_dir) as path:
            connection.settimeout(timeout)
            connection.connect(path)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                reply = msgspec.json.decode(stream.read(), type=Reply)
    except (FileNotFoundError, ConnectionRefusedError):
        fix = "start it (systemctl start devwarden), or name its --run-dir"
        raise NoDaemon(f"no daemon listens on {where}: {fix}") from None
    except PermissionError:
        raise NoDaemon(f"{where} is for root and the [control] group: use sudo") from None
    except (OSError, msgspec.DecodeError) as error:
        silence = f"the daemon gave no answer on {where}: {error}"
        unknown = f"{silence}; the outcome is unknown, and `devwarden status` will show it"
        raise ControlError(silence if request.only_looks else unknown) from None
    if reply.status is None:
        raise ControlError(reply.error)
    return reply.status
