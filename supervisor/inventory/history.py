"""Each device's failures, recoveries and drains, through restarts and reboots."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.facts import DeviceEvent
from devwarden.proto.settings import EventKind
from devwarden.proto.status import Change, DeviceHistory, Drain
from devwarden.supervisor.inventory.inventory import Condition, Inventory
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.state_files import StateFile

# Of one device, and of devices. The oldest go first.
MAX_CHANGES, MAX_DEVICES = 50, 4096
MAX_REASON = 300
# Seconds between writes, so that a flapping link does not keep the disk busy.
WRITE_GAP = 2.0


class Past(Struct, frozen=True, gc=False):
    """What has happened to one device. This is a stored format."""

    name: str
    changes: tuple[Change, ...] = ()
    # None: it is not in service, like a port that has never had a cable, and so cannot have failed.
    failed: bool | None = None
    drained: bool = False


def advance(last: Past, now: Condition) -> tuple[Past, list[EventKind]]:
    """Faults under a drain do not count: that is when cables are pulled and cards are reset."""
    events: list[EventKind] = []
    fault, drain = now.fault, now.drain
    failed, changes, reason = last.failed, last.changes, (drain or fault)[:MAX_REASON]
    if bool(drain) != last.drained:
        events.append("drained" if drain else "undrained")
    if fault and now.meant:
        failed = None if failed else failed
    elif not drain and not (fault and failed is None):
        if bool(fault) != bool(failed):
            events.append("failed" if fault else "recovered")
        failed = bool(fault)
    if not changes or changes[-1].reason != reason:
        changes = (*changes, Change(time.time(), not reason, reason))[-MAX_CHANGES:]
    return Past(now.name, changes, failed, bool(drain)), events


def _is_out(past: Past) -> bool:
    return bool(past.failed and past.changes and not past.drained)


def _joined(past: Past | None, recent: Sequence[Change]) -> tuple[Change, ...]:
    earlier = [change for change in past.changes if change.time < recent[0].time] if past else []
    repeats = bool(earlier) and earlier[-1].reason == recent[0].reason[:MAX_REASON]
    return (*earlier, *recent[1 if repeats else 0 :])


class History:
    """By device key, so that it follows the hardware through renames and into other resources."""

    def __init__(self, file: StateFile[dict[str, Past]], inventory: Inventory) -> None:
        self._file = file
        self._inventory = inventory
        # The one that has been unchanged for longest comes first.
        self._by_key = dict(file.initial() or {})
        # Those that have failed, and have been neither repaired nor drained.
        self.failed = {key: past for key, past in self._by_key.items() if _is_out(past)}
        self._timer: asyncio.TimerHandle | None = None
        self._unsaved = False
        self._late = None if file.reading.done() else tasks.start_essential(self._read_late())

    def review(self, tell: Callable[[DeviceEvent], None]) -> bool:
        """Take in what has changed in the inventory. True if that has changed `failed`."""
        failed = dict(self.failed)
        for now in self._inventory.take_conditions():
            key, reason = now.key, now.drain or now.fault
            last = self._by_key.get(key) or Past(now.name)
            past, events = advance(last, now)
            if past != last:
                self._by_key.pop(key, None)
                self._by_key[key], self._unsaved = past, True
                self.failed.pop(key, None)
                self.failed |= {key: past} if _is_out(past) else {}
            for kind in events:
                holders = self._inventory.holders([key])
                tell(DeviceEvent(kind, time.time(), now.name, key, now.resources, reason, holders))
        while len(self._by_key) > MAX_DEVICES:
            del self._by_key[oldest := next(iter(self._by_key))]
            self.failed.pop(oldest, None)
        if not self._timer:
            self._save_and_rest()
        return failed != self.failed

    def lead_up_to(self, key: str, recent: Sequence[Change]) -> tuple[Change, ...]:
        """`recent`, which a resource has in memory, after what is stored of the time before."""
        return _joined(self._by_key.get(key), recent)

    def drains(self) -> list[Drain]:
        """Return a drain for each device that was last seen drained."""
        return [
            Drain(key, past.name, change.reason.partition(": ")[2], change.time)
            for key, past in self._by_key.items()
            if past.drained
            for change in past.changes[-1:]
        ]

    def all(self) -> Iterator[DeviceHistory]:
        return (DeviceHistory(past.name, key, past.changes) for key, past in self._by_key.items())

    def save(self) -> None:
        if self._unsaved and not self._late:
            self._unsaved = False
            self._file.save_soon(dict(self._by_key))

    def _save_and_rest(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(WRITE_GAP, self._save_and_rest) if self._unsaved else None
        self.save()

    async def _read_late(self) -> None:
        """The state folder hung at the start, and what has happened since goes after its own."""
        stored = await self._file.reading or {}
        for key, past in self._by_key.items():
            changes = _joined(stored.get(key), past.changes)
            self._by_key[key] = replace(past, changes=changes[-MAX_CHANGES:])
        self._by_key, self._late = stored | self._by_key, None
