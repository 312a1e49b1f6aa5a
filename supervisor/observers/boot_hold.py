"""After a reboot, readiness waits until the devices that were Healthy are Healthy again.

The kubelet starts after us, and fails for good every pod whose device is not Healthy by then.
"""

import math
from collections.abc import Collection, Mapping

from msgspec import Struct

from devwarden.proto.text import first_few
from devwarden.supervisor.system.log import log
from devwarden.supervisor.system.state_files import StateFile

# Links go down during a shutdown, so a device counts as Healthy for this long after it fails.
SHUTDOWN = 120.0


class HealthyDevices(Struct, frozen=True):
    """These devices were Healthy in one boot. This is a stored format."""

    boot_id: str
    # Each pair is a resource and a device key.
    healthy: tuple[tuple[str, str], ...]
    # This has their drivers, by key.
    drivers: dict[str, str] = {}


class BootHold:
    """This class remembers what is Healthy, and after a reboot says what is still `awaited`."""

    def __init__(self, file: StateFile[HealthyDevices], boot_id: str, until: float) -> None:
        self._file = file
        self._stored = file.initial() or HealthyDevices(boot_id, ())
        # The state folder hung at the start, so it is not known which devices to wait for.
        self.is_blind = not file.is_known
        self._boot_id = boot_id
        self.until = until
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
        self,
        healthy: Mapping[str, frozenset[str]],
        drivers: Mapping[str, str],
        excused: Collection[str],
        now: float,
    ) -> float:
        """`healthy` has the keys of each resource, and `drivers` is by key. Return when to call."""
        if self.awaited:
            # A resource may have been renamed, or moved to the other API, before the reboot.
            anywhere = frozenset[str]().union(*healthy.values())
            # A new VF has the kernel's driver until a script binds it to vfio-pci again.
            before = self._stored.drivers.items()
            not_rebound = {key for key, driver in before if drivers.get(key, driver) != driver}
            self.awaited = {
                (resource, key)
                for resource, key in self._stored.healthy
                if key in not_rebound
                or (key not in healthy.get(resource, anywhere) and key not in excused)
            }
            if self.awaited and now < self.until:
                return self.until
            if self.awaited:
                log.warning("no longer waiting for %s: boot_hold has passed", self.describe())
                self.awaited = set()
        self._store({(name, key) for name, keys in healthy.items() for key in keys}, drivers, now)
        return min(self._failed_at.values(), default=math.inf) + SHUTDOWN

    def _store(self, healthy: set[tuple[str, str]], drivers: Mapping[str, str], now: float) -> None:
        stored = set(self._stored.healthy)
        failed_at = {device: self._failed_at.get(device, now) for device in stored - healthy}
        self._failed_at = {device: at for device, at in failed_at.items() if now < at + SHUTDOWN}
        counted = tuple(sorted(healthy.union(self._failed_at)))
        known = {**self._stored.drivers, **drivers}
        new = HealthyDevices(
            self._boot_id, counted, {k: known[k] for _, k in counted if k in known}
        )
        if new != self._stored:
            self._stored = new
            self._file.save_soon(new)

    def describe(self) -> str:
        return first_few([f"{key} of {resource}" for resource, key in sorted(self.awaited)], 5)
