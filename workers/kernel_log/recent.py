"""Keeps the kernel's latest events in bounded memory, so that a flood hides no other event."""

from collections import deque
from collections.abc import Iterable

from devwarden.proto.kernel_log import KernelEvent, KernelEventKind

# This many sorts of event are kept, and this many events of a sort that has a text.
MAX_SORTS, _PER_SORT = 256, 4
# These only ever warn, and some come by the thousand. They are the first to be dropped.
_MINOR: frozenset[KernelEventKind] = frozenset(
    ("pcie_corrected", "low_power", "overheated", "transmit_timeout")
)
# A minor event that comes again within this many seconds is not news.
_QUIET = 60.0


class RecentEvents:
    def __init__(self, events: Iterable[KernelEvent]) -> None:
        # The sort that was heard last comes last.
        self._sorts: dict[tuple[object, ...], deque[KernelEvent]] = {}
        for event in events:
            self.add(event)

    def add(self, event: KernelEvent) -> bool:
        """Return whether the event is news."""
        # One XID's number stands for fatal and harmless errors, which its text tells apart.
        sort = event.address, event.kind, event.code, event.instance, "Fatal" in event.text
        kept = self._sorts.get(sort) or deque(maxlen=_PER_SORT if event.text else 1)
        is_repeat = kept and not kept[-1].old and event.time < kept[-1].time + _QUIET
        if is_repeat and event.kind in _MINOR:
            return False
        kept.append(event)
        self._sorts.pop(sort, None)
        self._sorts[sort] = kept
        if len(self._sorts) > MAX_SORTS:
            del self._sorts[min(self._sorts, key=self._importance)]
        return True

    def _importance(self, sort: tuple[object, ...]) -> int:
        """Rank a sort. A node with many VFs starts more functions than there is room for."""
        kind = self._sorts[sort][-1].kind
        return 0 if kind in _MINOR else 1 if kind == "firmware_started" else 2

    def all(self) -> tuple[KernelEvent, ...]:
        """Return the events in the order in which they were logged."""
        events = (event for kept in self._sorts.values() for event in kept)
        return tuple(sorted(events, key=lambda event: event.serial))
