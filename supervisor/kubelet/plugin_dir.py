"""The kubelet's plugin folder: what is in it, and when that changes."""

import asyncio
import os
import re
import socket
from contextlib import suppress

from inotify_simple import INotify, flags

from devwarden.proto import checkpoint

KUBELET_SOCKET = "kubelet.sock"
# Beneath the kubelet's root, beside the plugin folder.
POD_RESOURCES_SOCKET = "pod-resources/kubelet.sock"
_MAX_PATH = 107
_OURS = re.compile(r"devwarden-.*[0-9a-f]{8}\.sock")
_EVENTS = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.MOVE_SELF
_EVENTS |= flags.CLOSE_WRITE
POLL_WITH_INOTIFY = 5.0
POLL_WITHOUT = 0.2


def listens(path: str) -> bool:
    """False only when it is certain that nobody does."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            probe.connect(path)
    except (ConnectionRefusedError, FileNotFoundError):
        return False
    except OSError:
        pass
    return True


def socket_name(folder: str, resource: str) -> str:
    """A new name each time: a kubelet may ignore a registration that reuses a live one."""
    end = f"{os.urandom(4).hex()}.sock"
    room = _MAX_PATH - len(os.fsencode(os.path.join(folder, f"devwarden-{end}")))
    if room < 0:
        raise OSError(0, f"{folder} is {-room} bytes too long for a socket; shorten --plugin-dir")
    label = re.sub(r"[^\w.]", "-", resource) + "-"
    return f"devwarden-{label[max(len(label) - room, 0) :]}{end}"


class PluginDir:
    """Wakes its `watchers` when a socket comes or goes, and tells one kubelet from the next."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.kubelet_socket = os.path.join(path, KUBELET_SOCKET)
        self.watchers: set[asyncio.Event] = set()
        self.checkpoint_watchers: set[asyncio.Event] = set()
        self._inotify: INotify | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._remove_dead_sockets()
        self._look()

    def kubelet(self) -> tuple[int, int] | None:
        """What tells this kubelet's socket from the next one's. Inode numbers alone are reused."""
        try:
            info = os.stat(self.kubelet_socket)
        except OSError:
            return None
        return info.st_ino, info.st_mtime_ns

    def _remove_dead_sockets(self) -> None:
        with suppress(OSError):
            for name in filter(_OURS.fullmatch, os.listdir(self.path)):
                if not listens(os.path.join(self.path, name)):
                    os.unlink(os.path.join(self.path, name))

    def _look(self) -> None:
        if self._timer:
            self._timer.cancel()
        delay = POLL_WITH_INOTIFY if self._watch() else POLL_WITHOUT
        self._timer = asyncio.get_running_loop().call_later(delay, self._look)
        for watcher in self.watchers | self.checkpoint_watchers:
            watcher.set()

    def _watch(self) -> bool:
        """Watch the folder. Until it exists, the short poll finds it."""
        try:
            if not self._inotify:
                self._inotify = INotify()
                asyncio.get_running_loop().add_reader(self._inotify.fileno(), self._read)
            self._inotify.add_watch(self.path, _EVENTS)
        except OSError:
            return False
        return True

    def _read(self) -> None:
        assert self._inotify
        names = [event.name for event in self._inotify.read(timeout=0)]
        # An event with no name is about the folder itself, or is an overflow.
        if any(not name or name.endswith(".sock") for name in names):
            self._look()
        elif checkpoint.NAME in names:
            for watcher in self.checkpoint_watchers:
                watcher.set()
