"""multiprocessing's forkserver, a fresh interpreter from which workers inherit no gRPC.

All use of multiprocessing's private names is here. This imports little, so that the forkserver can
be started first and load its code while the supervisor loads its own.
"""

import multiprocessing
import os
import tempfile
from contextlib import ExitStack
from multiprocessing import forkserver, resource_tracker
from typing import Any

from devwarden.proto import launch

_server: Any = vars(forkserver)["_forkserver"]
# Holds the place of the descriptor through which the forkserver's socket is reached.
_socket = os.open(os.devnull, os.O_PATH)
# There is no shared memory to track, so save the process that would track it.
vars(resource_tracker)["_resource_tracker"]._fd = os.open(os.devnull, os.O_WRONLY)

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["devwarden.supervisor.main", launch.PRELOAD])


def ensure_running(scratch: str | None = None) -> None:
    """Its socket is made beneath `scratch`, and is gone from there when this returns."""
    # Python would otherwise import from the current folder, as root.
    os.environ["PYTHONSAFEPATH"] = "1"
    own, last = vars(multiprocessing.current_process())["_config"], pid()
    with ExitStack() as stack:
        # Through descriptors, no path is too long, nothing is left behind and no cleaner of
        # temporary files can take the socket away.
        folder = os.open(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)), os.O_PATH)
        stack.callback(os.close, folder)
        own["tempdir"] = f"/proc/self/fd/{folder}"
        stack.callback(own.update, tempdir=os.devnull)  # So that no other call can start one.
        _server.ensure_running()
        if pid() != last:
            socket = os.open(_server._forkserver_address, os.O_PATH)
            stack.callback(os.close, socket)
            _server._forkserver_address = f"/proc/self/fd/{os.dup2(socket, _socket, False)}"


def pid() -> int | None:
    found: int | None = _server._forkserver_pid
    return found
