"""After a reboot, readiness waits until the devices that were Healthy are Healthy again.

The kubelet starts after us, and fails for good every pod whose device is not Healthy by then.
"""

import math
from collections.abc import Collection, Mapping

from msgspec import Struct

from devwarden.supervisor.system.log import log
from devwarden.supervisor.system.state_files import StateFile

# Links go down during a shutdown, so a device counts as Healthy for this long after it fails.
SHUTDOWN = 120.0


class HealthyDevices(Struct, frozen=True):
    """These devices were Healthy in one boot. This is a stored format."""

    boot_id: str
    # Each pair is a resource and a device key.
    healthy: tuple[tuple[str, str], ...]


class BootHold:
    """This class remembers what is Healthy, and after a reboot says what is still `awaited`."""

    def __init__(self, file: StateFile[HealthyDevices], boot_id: str, until: float) -> None:
        self._file = file
        self._stored = file.initial() or HealthyDevices(boot_id, ())
        # The state folder hung at the start, so it is not known which devices to wait for.
        self.is_blind = not file.is_known
        self._boot_id = boot_id
        self.until = until
        self._healthy: Mapping[str, frozenset[str]] | None = None
        self._due = math.inf
        # Each of these devices stopped being Healthy at that time.
        self._failed_at: dict[tuple[str, str], float] = {}
        self.awaited = set(self._stored.healthy) if self._stored.boot_id != boot_id else set()
        if self.awaited:
            log.info(
                "waiting for %d devices that were Healthy before the reboot", len(self.awaited)
            )

    def healthy_in_this_boot(self) -> set[str]:
        """Return the keys that have lately been Healthy, under this daemon or the one before."""
        return {key for _, key in self._stored.healthy if self._stored.boot_id == self._boot_id}

    def update(
        self, healthy: Mapping[str, frozenset[str]], excused: Collection[str], now: float
    ) -> float:
        """`healthy` has the device keys of each resource. Return when to call again."""
        if self.awaited:
            # A resource may have been renamed, or moved to the other API, before the reboot.
            anywhere = frozenset[str]().union(*healthy.values())
            self.awaited = {
                (resource, key)
                for resource, key in self._stored.healthy
                if key not in healthy.get(resource, anywhere) and key not in excused
            }
            if self.awaited and now < self.until:
                return self.until
            if self.awaited:
                log.warning("no longer waiting for %s: boot_hold has passed", self.describe())
                self.awaited = set()
        if healthy != self._healthy or now >= self._due:
            self._healthy = healthy
            self._store({(name, key) for name, keys in healthy.items() for key in keys}, now)
        return self._due

    def _store(self, healthy: set[tuple[str, str]], now: float) -> None:
        stored = set(self._stored.healthy)
        failed_at = {device: self._failed_at.get(device, now) for device in stored - healthy}
        self._failed_at = {device: at for device, at in failed_at.items() if now < at + SHUTDOWN}
        self._due = min(self._failed_at.values(), default=math.inf) + SHUTDOWN
        counted = healthy.union(self._failed_at)
        if counted != stored or self._stored.boot_id != self._boot_id:
            self._stored = HealthyDevices(self._boot_id, tuple(sorted(counted)))
            self._file.save_soon(self._stored)

    def describe(self) -> str:
        names = [f"{key} of {resource}" for resource, key in sorted(self.awaited)]
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
