"""The inventory remembers each device and resource in a record, and logs each change."""

import logging
import time
from collections import deque
from collections.abc import Iterable

from devwarden.proto.devices import Device, Offer, Resource, ResourceId, natural
from devwarden.proto.grouping import grouped
from devwarden.proto.status import Change, Drain, Holder
from devwarden.supervisor.allocations.allocation import HeldIds
from devwarden.supervisor.inventory.health import Verdict
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.system.log import log

HISTORY = 20


class DeviceRecord:
    """This class follows one device in one resource, over time."""

    def __init__(self, device: Device, kind: str, unit: str) -> None:
        # The unit last reported the device so. The fault is the device's own or its worker's.
        self.device = device
        self.kind = kind
        self.unit = unit
        self.fault = ""
        # No worker has reported it since this time on the monotonic clock.
        self.gone_at: float | None = None
        self.verdict = Verdict()
        self.drain: Drain | None = None
        # It was last published so.
        self.entry: Entry | None = None
        # `since` is the Unix time of its last change of health, and `transitions` counts them.
        self.since = 0.0
        self.transitions = 0
        self.history: deque[Change] = deque(maxlen=HISTORY)

    def advance(self, entry: Entry, resource: ResourceId) -> bool:
        """Make this the present entry. True if its health, or the reason for that, has changed."""
        last, self.entry, device = self.entry, entry, entry.device
        if last and last.device.name != device.name:
            log.info("%s: %s was renamed to %s", resource, last.device.name, device.name)
        for warning in device.warnings:
            if not last or warning not in last.device.warnings:
                log.warning("%s: %s: %s", resource, device.name, warning)
        cause = entry.reason if entry.withheld else self.verdict.fault
        if self.history and self.history[-1].reason == cause:
            return False
        self.history.append(Change(time.time(), not cause, cause))
        if not last or bool(last.reason) != bool(cause):
            self.since = time.time()
            self.transitions += last is not None
        return True

    def recovers_in(self, now: float) -> float | None:
        """Return the seconds until it is Healthy, if `recover_after` is all that it waits for."""
        due = self.verdict.recovers_at
        only_waits = self.entry and self.entry.reason == self.verdict.reason
        return max(due - now, 0) if due is not None and only_waits else None

    def log_health(self, resource: ResourceId, holders: Iterable[Holder]) -> None:
        assert self.entry
        device, reason = self.entry.device, self.entry.reason
        pods = sorted({holder.pod for holder in holders if holder.pod})
        text = f"{resource}: {device.name} is {f'Unhealthy: {reason}' if reason else 'Healthy'}"
        # A device that only waits for a pod has that pod in its reason.
        if pods and (self.entry.faulty or self.drain or not reason):
            text += f" (held by {', '.join(pods)})"
        health = "Drained" if self.drain else "Unhealthy" if reason else "Healthy"
        fields = [("DEVICE", device.name), ("KEY", device.key), ("RESOURCE", str(resource))]
        fields += [("HEALTH", health), *(("POD", pod) for pod in pods)]
        log.log(logging.WARNING if reason else logging.INFO, "%s", text, extra={"fields": fields})


class ResourceRecord:
    """This class follows one resource, over time."""

    def __init__(self, resource: Resource, root: str) -> None:
        self.resource = resource
        # Its workers run beneath this scanner, since two kinds of device cannot share a name. It is
        # empty while no worker offers the resource, which then lives on only for its holders.
        self.root = root
        # The keys are units, and the latest offer comes last.
        self.offers: dict[str, Offer] = {}
        self.devices: dict[str, DeviceRecord] = {}
        self.snapshot = Snapshot(resource, ())
        # It may be published once every worker beneath its root has reported.
        self.complete = False
        # Each names devices that have the same ID or key, of which only one is listed.
        self.clashes: list[str] = []

    def set_offer(self, unit: str, offer: Offer | None) -> None:
        self.offers.pop(unit, None)
        if offer:
            self.offers[unit] = offer
        if self.offers:
            # A scanner's word counts only until a worker with devices has spoken.
            latest = max(reversed(self.offers.values()), key=lambda each: bool(each.devices))
            self.resource = latest.resource

    def take_snapshot(self, held: tuple[HeldIds, ...]) -> None:
        listed, self.clashes = self._in_order({each.share.key for each in held})
        offered = (device for offer in self.offers.values() for device in offer.devices)
        for key, devices in grouped(offered, lambda device: device.key).items():
            if len(names := {device.name for device in devices}) > 1:
                both = f"{self.resource.id}: {' and '.join(sorted(names))}"
                self.clashes.append(f"{both} share the key {key}, so only one is listed")
        entries = tuple(record.entry for record in listed if record.entry)
        if (new := Snapshot(self.resource, entries, held)) != self.snapshot:
            self.snapshot = new

    def _in_order(self, held: set[str]) -> tuple[list[DeviceRecord], list[str]]:
        """Of two devices with one ID, the one whose key is `held` is listed."""
        by_id: dict[str, DeviceRecord] = {}
        clashes = []
        for key, record in self.devices.items():
            device_id = record.entry.device.id if record.entry else record.device.id
            first = by_id.setdefault(device_id, record)
            if first is not record:
                both = f"{first.device.key} and {key}"
                clashes.append(f"{self.resource.id}: {both} share the ID {device_id}")
                if key in held:
                    by_id[device_id] = record
        return [by_id[device_id] for device_id in sorted(by_id, key=natural)], clashes
