"""Finds out whether a container is stopping, which is no time to register with NRI.

From containerd 1.7.26 and 2.0.3, a registration waits for every container that is in its grace
period, and all other containers on the node wait for the registration. No API shows a stop that is
under way, so two witnesses are asked, and each is enough.
"""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Mapping

from devwarden.proto.facts import KubeletPods
from devwarden.workers.cpu.pinning.plan import Container
from devwarden.workers.cpu.pinning.spec import PATIENCE

# How much is read of a file, and of the journal.
_TAIL_BYTES, _TAIL_LINES = 4 << 20, 10_000
_BOOTED = "containerd successfully booted"
# At its default level, containerd logs the start and the end of each call.
_STOP = re.compile(r'StopContainer for \\*"(\w+)\\*" (with timeout|failed|returns)')


def read_log(file: str, real_root: bool) -> list[str]:
    """containerd's recent lines, newest first. A log that cannot be read has none."""
    try:
        if file:
            with open(file, "rb") as log:
                log.seek(max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0))
                return log.read(_TAIL_BYTES).decode(errors="replace").splitlines()[::-1]
        if real_root:
            newest = ["--boot", "--reverse", f"--lines={_TAIL_LINES}"]
            command = ["journalctl", "--quiet", "--output=cat", *newest, "_COMM=containerd"]
            found = subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout
            return found.decode(errors="replace").splitlines()
    except subprocess.TimeoutExpired as slow:
        return (slow.stdout or b"").decode(errors="replace").splitlines()
    except OSError:
        pass
    return []


def unfinished_stops(newest_first: Iterable[str]) -> set[str]:
    """The IDs of the containers that this run of containerd has begun to stop, and no more."""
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
        self._objection = ""
        # For `Report.pods_wanted_after`. Only the supervisor knows when the kubelet may be asked.
        self.pods_wanted_after = 0.0

    def objection(self, running: Mapping[str, Container] | None, pods: KubeletPods | None) -> str:
        """Why not to register just now. `running` is None where only NRI could list them."""
        if running:
            self.pods_wanted_after = self.pods_wanted_after or time.monotonic()
            if not pods or pods.asked < self.pods_wanted_after:
                return self._objection or "the kubelet has said which pods it still wants"
        objection = self._ask_witnesses(running, pods)
        self.forget()
        if objection and running:
            self._objection, self.pods_wanted_after = objection, time.monotonic()
        return objection

    def forget(self) -> None:
        self._objection, self.pods_wanted_after = "", 0.0

    def _ask_witnesses(
        self, running: Mapping[str, Container] | None, pods: KubeletPods | None
    ) -> str:
        if running is not None and not running:
            return ""
        known = pods.names if pods else None
        if (
            running
            and known is not None
            and (ended := {c.pod for c in running.values()} - {*known})
        ):
            return f"pod {min(ended)}, which the kubelet does not list, has ended"
        for id in sorted(unfinished_stops(read_log(*self._log))):
            if running is None or id in running:
                return f"container {running[id] if running else id[:13]} has stopped"
        return ""
