"""Judges whether a pod that has been published has started well."""

import math
import re

from devwarden.workers.static_pods.kubelet import KubeletPod
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.trial import NOT_TAKEN
from devwarden.workers.static_pods.world import World

# The kubelet could not allocate a device, which can be a matter of timing. It uses the same word
# when a static pod needs more CPU or memory than it can free.
_ALLOCATION_FAILED = re.compile(r"UnexpectedAdmissionError(?!.*preempt)")


class Probation:
    """Follows one run of a pod. Time counts only while the kubelet answers."""

    def __init__(self, published_at: float) -> None:
        self.published_at = published_at
        # It has run for long enough without a restart, or has finished.
        self.is_steady = False
        # This says why it has not started, and is empty while it still may.
        self.failure = ""
        # These say since when it has been up, has been held up, and has had no container running.
        self._up_since = self._held_up_since = self._idle_since = math.inf
        self._restarts = 0

    def update(
        self, world: World, manifest: Manifest, seen: KubeletPod | None, *, is_retry: bool
    ) -> None:
        now, table = world.now, world.config.table
        if not seen:
            self._up_since = self._held_up_since = self._idle_since = math.inf
            self.is_steady = False
            self.failure = NOT_TAKEN if world.is_overdue(self.published_at) else ""
            return
        if seen.restarts != self._restarts:
            self._restarts, self._up_since, self._idle_since = seen.restarts, math.inf, math.inf
        self._up_since = min(self._up_since, now) if seen.up else math.inf
        self._held_up_since = min(self._held_up_since, now) if seen.obstacles else math.inf
        self._idle_since = math.inf if seen.working else min(self._idle_since, now)
        uptime = table.min_uptime + manifest.liveness_delay
        self.is_steady = seen.state == "finished" or now >= self._up_since + uptime
        self.failure = ""
        if seen.state == "rejected":
            is_bad_luck = _ALLOCATION_FAILED.match(seen.reason) and not is_retry
            self.failure = "" if is_bad_luck else f"the kubelet rejected it: {seen.reason}"
        elif seen.state == "failed" or seen.is_crash_looping or (seen.restarts > 1 and not seen.up):
            self.failure = seen.last_crash or seen.reason or "a container keeps ending"
        elif seen.obstacles and now >= self._held_up_since + table.min_uptime:
            self.failure = ": ".join(filter(None, seen.obstacles[0]))
        elif not self.is_steady and now > self._idle_since + table.start_timeout:
            waited = f"no container was seen running for {table.start_timeout:g} s"
            self.failure = f"{waited}; `journalctl -u kubelet` says why"
