"""Finds out whether a container is stopping, when it is unsafe to register with NRI.

From containerd 1.7.26 and 2.0.3, a registration waits for every container that is in its grace
period, and all other containers on the node wait for the registration. No API shows a stop that is
under way, so this checks the kubelet's pods and containerd's log. Either one is enough to wait.
"""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from devwarden.proto.facts import KubeletPods
from devwarden.workers.cpu.pinning.plan import Container
from devwarden.workers.cpu.pinning.spec import PATIENCE
from devwarden.workers.host.sockets import K3S_SOCKET

# At most this many bytes of a log file are read, or this many lines of the journal.
_TAIL_BYTES, _TAIL_LINES = 4 << 20, 10_000
# Check again after this many seconds while a container is stopping, as a stop can be cancelled.
_ASK_EVERY = 5.0
# These distributions run a containerd that logs to a file.
_K3S_LOGS = [f"/var/lib/rancher/{name}/agent/containerd/containerd.log" for name in ("k3s", "rke2")]
_BOOTED = "containerd successfully booted"
# At its default level, containerd logs the start and the end of each call.
_STOP = re.compile(r'StopContainer for \\*"(\w+)\\*" (with timeout|failed|returns)')


def read_log(file: str, real_root: bool) -> list[str]:
    """Return containerd's recent log lines, newest first, or none if they cannot be read."""
    if real_root and not file:
        file = next(filter(os.path.exists, _K3S_LOGS), "") if os.path.exists(K3S_SOCKET) else ""
    with suppress(OSError):
        if file:
            with open(file, "rb") as log:
                log.seek(max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0))
                return log.read(_TAIL_BYTES).decode(errors="replace").splitlines()[::-1]
        if real_root:
            newest = ["--boot", "--reverse", f"--lines={_TAIL_LINES}"]
            command = ["journalctl", "--quiet", "--output=cat", *newest, "_COMM=containerd"]
            try:
                found = subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout
            except subprocess.TimeoutExpired as slow:
                found = slow.stdout or b""
            return found.decode(errors="replace").splitlines()
    return []


def unfinished_stops(newest_first: Iterable[str]) -> set[str]:
    """Return the IDs of containers that this run of containerd is still stopping."""
    last_word: dict[str, str] = {}
    for line in newest_first:
        if _BOOTED in line:
            break
        if match := _STOP.search(line):
            last_word.setdefault(match[1], match[2])
    return {id for id, word in last_word.items() if word == "with timeout"}


class Stops:
    """Asks the kubelet, which knows of pods that were removed outright, and containerd's log."""

    def __init__(self, log_file: str, real_root: bool) -> None:
        self._log = log_file, real_root
        # These hold the last reason to wait, the container concerned, and when to check again.
        self._objection, self._stopping, self._stands_until = "", "", 0.0
        # This goes into the Report, as only the supervisor knows when the kubelet may be asked.
        self.pods_wanted_after = 0.0

    def objection(
        self, running: Mapping[str, Container] | None, pods: KubeletPods | None
    ) -> str | None:
        """Return what to wait for before registering, or "", or None until the kubelet answers.

        `running` is None where only NRI could list the containers.
        """
        now = time.monotonic()
        if now < self._stands_until and (running is None or self._stopping in running):
            return self._objection
        if running:
            self.pods_wanted_after = self.pods_wanted_after or now
            if not pods or pods.asked < self.pods_wanted_after:
                return self._objection or None
        self.forget()
        self._stopping, self._objection = self._find_stopping(running, pods)
        self._stands_until = now + _ASK_EVERY if self._objection else 0.0
        return self._objection

    def forget(self) -> None:
        self._objection, self._stands_until, self.pods_wanted_after = "", 0.0, 0.0

    def _find_stopping(
        self, running: Mapping[str, Container] | None, pods: KubeletPods | None
    ) -> tuple[str, str]:
        """Return the ID of a container that is stopping, and words for what to wait for."""
        if running is not None and not running:
            return "", ""
        if running and pods and pods.names is not None:
            for id, container in sorted(running.items()):
                if container.pod not in pods.names:
                    return id, f"pod {container.pod}, which the kubelet does not list, has ended"
        for id in sorted(unfinished_stops(read_log(*self._log))):
            if running is None or id in running:
                return id, f"container {running[id] if running else id[:13]} has stopped"
        return "", ""
