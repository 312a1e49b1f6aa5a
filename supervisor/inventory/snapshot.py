"""One resource as the kubelet should see it: an immutable snapshot that answers every RPC."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from devwarden.proto.devices import Device, Resource
from devwarden.supervisor.kubelet.deviceplugin import encoding as listing
from devwarden.supervisor.kubelet.deviceplugin.encoding import Run

DIGITS = "0123456789"


class Refusal(Exception):
    """Its text goes to the kubelet, and from there into the pod's events."""


@dataclass(frozen=True)
class Entry:
    device: Device
    # Why it is Unhealthy. Empty: Healthy.
    reason: str = ""
    # Not to be granted even as one of a bundle: it is gone, drained or another's.
    withheld: bool = False


@dataclass(frozen=True)
class View:
    resource: Resource
    entries: tuple[Entry, ...]

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        bundle = self.resource.bundle
        if not bundle:
            return tuple(
                Run(d.id, range(d.units) if d.units else None, d.numa, not entry.reason)
                for entry in self.entries
                for d in [entry.device]
            )
        good, members = sum(not entry.reason for entry in self.entries), len(self.entries)
        if not bundle.per_device:
            good, members = good > 0 and (good == members or not bundle.needs_all), members > 0
        healthy, total = good * bundle.units, members * bundle.units
        return Run("", range(healthy), None, True), Run("", range(healthy, total), None, False)

    @cached_property
    def total(self) -> int:
        return sum(run.size for run in self.runs)

    @cached_property
    def healthy(self) -> int:
        return sum(run.size for run in self.runs if run.healthy)

    @cached_property
    def worst_size(self) -> int:
        return listing.worst_size(self.runs)

    @cached_property
    def encoded(self) -> bytes:
        return listing.encode(self.runs)

    @cached_property
    def oversize(self) -> str:
        """Why the kubelet could not take this list, or ""."""
        if self.worst_size <= listing.LIMIT:
            return ""
        scale, fix = self.resource.scale, "serve fewer devices"
        runs = [Run("", range(self.total), None, False)] if self.resource.bundle else self.runs
        if scale and (value := listing.value_that_fits(runs, scale)):
            fix = f"set {scale.setting} to {value} or {'more' if scale.divides else 'less'}"
        size = f"{self.total} IDs need {self.worst_size} bytes"
        return f"{size}, over the kubelet's limit of 4 MiB: {fix}"

    def shaped_like(self, last: "View") -> "View":
        """Today's health on the IDs of an earlier view, for when today's IDs are too many."""
        earlier = {entry.device.key: entry.device for entry in last.entries}
        entries = tuple(
            replace(entry, device=replace(entry.device, id=was.id, units=was.units))
            for entry in self.entries
            if (was := earlier.get(entry.device.key))
        )
        return View(last.resource, entries)

    @cached_property
    def by_key(self) -> dict[str, Entry]:
        return {entry.device.key: entry for entry in self.entries}

    @cached_property
    def _by_id(self) -> dict[str, Entry]:
        return {entry.device.id: entry for entry in self.entries}

    def find(self, device_id: str) -> Entry | None:
        """The device behind an ID, outside a bundle."""
        if (entry := self._by_id.get(device_id)) and not entry.device.units:
            return entry
        stem = device_id.rstrip(DIGITS)
        entry = self._by_id.get(stem)
        return entry if entry and _below(device_id[len(stem) :], entry.device.units) else None

    def pick(self, ids: Iterable[str], *, check_health: bool = True) -> dict[str, int]:
        """How many of the IDs fall on each device, by key. Raises Refusal."""
        if self.resource.bundle:
            self._check_bundled(ids)
            return self.members()
        picked: dict[str, int] = {}
        for device_id in dict.fromkeys(ids):
            entry = self.find(device_id)
            if not entry:
                raise self._unknown(device_id)
            if entry.reason and check_health:
                raise self.unhealthy(device_id, entry.reason)
            picked[entry.device.key] = picked.get(entry.device.key, 0) + 1
        return picked

    def members(self) -> dict[str, int]:
        """The devices that any ID of a bundle grants."""
        healthy_only = self.resource.bundle and self.resource.bundle.per_device
        usable = (e for e in self.entries if not (e.reason if healthy_only else e.withheld))
        return {entry.device.key: 1 for entry in usable}

    def unhealthy(self, device_id: str, reason: str) -> Refusal:
        return Refusal(f"{self.resource.name}: device {device_id} is Unhealthy: {reason}")

    def _unknown(self, device_id: str) -> Refusal:
        return Refusal(f"{self.resource.name}: unknown device {device_id[:100]!r}")

    def _check_bundled(self, ids: Iterable[str]) -> None:
        healthy = self.healthy
        for device_id in ids:
            if not _below(device_id, healthy):
                if not _below(device_id, self.total):
                    raise self._unknown(device_id)
                bad = [f"{e.device.name}: {e.reason}" for e in self.entries if e.reason]
                raise self.unhealthy(device_id, "; ".join(bad[:4]))


def _below(digits: str, limit: int) -> bool:
    """Whether the text is a number under the limit, spelt exactly as the list spells it."""
    plain = digits.isascii() and digits.isdigit() and len(digits) < 20
    return plain and (digits[0] != "0" or digits == "0") and int(digits) < limit
