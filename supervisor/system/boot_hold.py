"""Holds readiness after a reboot until the devices that were Healthy before are Healthy again.

The kubelet starts after us, and fails for good every pod whose device is not Healthy by then.
"""

import math
from dataclasses import dataclass

from devwarden.supervisor.system.log import Problems, log
from devwarden.supervisor.system.state_files import StateFile

# Links go down during a shutdown, so a device counts as Healthy for this long after it fails.
SHUTDOWN = 120.0


@dataclass(frozen=True)
class Roll:
    """A stored format."""

    boot_id: str
    # Resource and device key.
    healthy: tuple[tuple[str, str], ...]


class BootHold:
    def __init__(self, state_dir: str, boot_id: str, problems: Problems, until: float) -> None:
        self.file = StateFile(state_dir, "healthy.json", Roll, problems)
        self._roll = self.file.load() or Roll(boot_id, ())
        self._boot_id = boot_id
        self._until = until
        # When each device stopped being Healthy.
        self._lapsed: dict[tuple[str, str], float] = {}
        self.awaited = set(self._roll.healthy) if self._roll.boot_id != boot_id else set()
        if self.awaited:
            log.info(
                "waiting for %d devices that were Healthy before the reboot", len(self.awaited)
            )

    def update(self, healthy: set[tuple[str, str]], drained: set[str], now: float) -> float:
        """Return when to call again."""
        if self.awaited:
            expected = self._roll.healthy
            self.awaited = {d for d in expected if d not in healthy and d[1] not in drained}
            if self.awaited and now < self._until:
                return self._until
            if self.awaited:
                log.warning("no longer waiting for %s: boot_hold has passed", self.describe())
                self.awaited = set()
        failed = set(self._roll.healthy) - healthy
        lapsed = {device: self._lapsed.get(device, now) for device in failed}
        self._lapsed = {device: at for device, at in lapsed.items() if now < at + SHUTDOWN}
        roll = Roll(self._boot_id, tuple(sorted(healthy.union(self._lapsed))))
        if roll != self._roll:
            self._roll = roll
            self.file.save_soon(roll)
        return min(self._lapsed.values(), default=math.inf) + SHUTDOWN

    def describe(self) -> str:
        names = [f"{key} of {resource}" for resource, key in sorted(self.awaited)]
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
