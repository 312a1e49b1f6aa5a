"""This module tells systemd how the service is doing. Without systemd, does nothing."""

import asyncio
import os
import socket
from contextlib import suppress

from devwarden.proto.text import printable


class Notifier:
    """This class speaks sd_notify: readiness, a status line and the watchdog."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._status = ""

    def send(self, **fields: object) -> None:
        if self._address:
            lines = (f"{name}={printable(str(value))}" for name, value in fields.items())
            with suppress(OSError):
                self._socket.sendto("\n".join(lines).encode(), self._address)

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self.send(STATUS=text)

    def feed_watchdog(self) -> None:
        """Feed it from the event loop, so that a loop which stops gets the service restarted."""
        if self._watchdog:
            self.send(WATCHDOG=1)
            asyncio.get_running_loop().call_later(self._watchdog / 4, self.feed_watchdog)
