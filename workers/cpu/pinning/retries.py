"""When to ask the runtime again for a change that has not happened."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from devwarden.workers.cpu.pinning.plan import Limits

_MAX_DELAY = 30.0
# A container that is ending refuses a change too, and under NRI the second try only confirms.
_TRIES_BEFORE_TELLING = 3


class _Tried(Struct, frozen=True):
    change: Limits
    count: int
    again_at: float


class Retries:
    """Spaces out the changes that the runtime keeps refusing."""

    def __init__(self, first_delay: float) -> None:
        self._first_delay = first_delay
        self._tried: dict[str, _Tried] = {}

    def due(self, changes: Mapping[str, Limits], now: float) -> dict[str, Limits]:
        """Return those of the wanted changes that are new or have waited long enough."""
        self._tried = {id: t for id, t in self._tried.items() if changes.get(id) == t.change}
        waiting = {id for id, tried in self._tried.items() if now < tried.again_at}
        return {id: change for id, change in changes.items() if id not in waiting}

    def sent(self, changes: Mapping[str, Limits], now: float) -> None:
        for id, change in changes.items():
            before = self._tried[id].count if id in self._tried else 0
            delay = min(_MAX_DELAY, self._first_delay * 2 ** min(before, 16))
            self._tried[id] = _Tried(change, before + 1, now + delay)

    def stuck(self) -> Iterable[str]:
        return (id for id, tried in self._tried.items() if tried.count > _TRIES_BEFORE_TELLING)
