"""A memo is what a worker wants its successors to know. The supervisor never looks inside."""

from collections.abc import Collection
from typing import Any

from msgspec import Struct

from devwarden.proto.messages import Unit
from devwarden.supervisor.system.state_files import StateFile


class Memo(Struct, frozen=True):
    """This is one unit's memo. This is a stored format."""

    # It holds only for this boot, or for every boot if this is empty.
    boot_id: str
    value: Any


class Memos:
    """This class keeps the memos of all units in one file."""

    def __init__(self, file: StateFile[dict[str, Memo]], boot: str) -> None:
        self._file = file
        self._boot = boot
        self._memos = self._valid(file.initial())
        # While the file is unread, these names are known from its copy.
        self._known = None if file.reading.done() else set(self._memos)

    def get(self, name: str) -> Any:
        return self._memos[name].value if name in self._memos else None

    def set(self, unit: Unit, value: Any) -> None:
        if value != self.get(name := unit.memo_name or unit.name):
            self._memos[name] = Memo("" if unit.durable else self._boot, value)
            self._file.save_soon(dict(self._memos))

    def _valid(self, stored: dict[str, Memo] | None) -> dict[str, Memo]:
        return {name: m for name, m in (stored or {}).items() if m.boot_id in ("", self._boot)}

    async def read_late(self) -> Collection[str]:
        """Wait for a state folder that hung at the start, and return the names that it adds."""
        if self._known is None:
            return ()
        stored = self._valid(await self._file.reading)
        late = {name: memo for name, memo in stored.items() if name not in self._known}
        self._memos |= late
        self._file.save_soon(dict(self._memos))
        return late
