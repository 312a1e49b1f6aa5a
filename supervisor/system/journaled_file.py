"""A journaled file holds a large table, and only the rows that change are appended to it.

The file starts as any other state file does. Each change follows as a record separator (0x1E),
`{"version": 1, "data": {key: row, or null for a removal}}` and a line feed. When the changes
outgrow the table, and at a stop, the file is written whole again.
"""

import os
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from devwarden.supervisor.system.state_files import StateFile

V = TypeVar("V")
_SEPARATOR = b"\x1e"
# A small table is written whole only once its changes have this many bytes.
_LEAST_JOURNAL = 1 << 16


class JournaledFile(StateFile[dict[str, V]]):
    """Only the file's own thread uses the attributes below."""

    # The file holds this table. It is None if the next write must be a whole one.
    _table: dict[str, V] | None = None
    _journal_size = 0
    _is_torn = False

    async def flushed(self) -> None:
        """Leave a plain state file, which releases that know no journal can read."""
        await super().flushed()
        with suppress(OSError):
            await self._thread.run(self._compact)

    def _decode(self, content: bytes) -> dict[str, V]:
        # A power cut can leave the last change cut short, or as zeros.
        whole, *changes = content.rstrip(b"\0").split(_SEPARATOR)
        table = super()._decode(whole)
        for number, text in enumerate(changes, 1):
            try:
                change = msgspec.json.decode(text, type=dict[str, Any])
            except msgspec.DecodeError:
                if number < len(changes):
                    raise
                break
            if not isinstance(rows := change.get("data"), dict):
                raise ValueError(f"change {number} has no rows")
            for key in rows:
                table.pop(key, None)
            kept = {key: row for key, row in rows.items() if row is not None}
            table |= self._convert(change | {"data": kept})
        return table

    def _read(self) -> dict[str, V] | None:
        table = super()._read()
        if table is not None and self._content:
            self._table = dict(table)
            if (start := self._content.find(_SEPARATOR)) >= 0:
                self._journal_size = len(self._content) - start
        # Nothing may be appended to a change that was cut short.
        self._is_torn = not (self._content and self._content.endswith(b"}\n"))
        return table

    def _write(self, value: dict[str, V]) -> None:
        last, content = self._table, self._content
        if last is None or not content or self._is_torn:
            return self._write_whole(value)
        changed: dict[str, V | None] = dict.fromkeys(last.keys() - value.keys())
        changed |= {key: row for key, row in value.items() if last.get(key) != row}
        record = _SEPARATOR + self._encode(changed)
        journal_size = self._journal_size + len(record)
        if journal_size > max(len(content) - self._journal_size, _LEAST_JOURNAL):
            return self._write_whole(value)
        if not _append(self.path, record, len(content)):
            return self._write_whole(value)
        is_copied = _append(self._copy, record, len(content))
        content += record
        self._table, self._journal_size = value, journal_size
        if not is_copied:
            self._keep(bytes(content))

    def _write_whole(self, value: dict[str, V]) -> None:
        self._table = None
        super()._write(value)
        self._table, self._journal_size, self._is_torn = value, 0, False

    def _compact(self) -> None:
        if self._journal_size and self._table is not None:
            self._write_whole(self._table)


def _append(path: str, record: bytes, size: int) -> bool:
    """Append durably to a file that still has this size, and return whether that succeeded."""
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
        if file.tell() == size:
            file.write(record)
            file.flush()
            os.fsync(file.fileno())
            return True
    return False
