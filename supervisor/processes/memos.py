"""What each unit's worker wants its successors to know. The supervisor never looks inside."""

import os
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from devwarden.proto.messages import Unit
from devwarden.supervisor.system.log import Problems
from devwarden.supervisor.system.state_files import StateFile


class Memo(Struct, frozen=True, dict=True):
    """One unit's memo. This is a stored format."""

    # The boot that it holds for. Empty: every boot.
    boot_id: str
    value: Any

    @cached_property
    def encoded(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(self))


def read_boot_id(host_root: str) -> str:
    for root in (host_root, "/"):
        try:
            with open(os.path.join(root, "proc/sys/kernel/random/boot_id")) as file:
                return file.read().strip()
        except OSError:
            continue
    return "unknown"


def _encodable(memos: dict[str, Memo]) -> object:
    """Each memo is encoded once, so that a change costs only what its own unit has to say."""
    return {name: memo.encoded for name, memo in memos.items()}


class Memos:
    """The memos of all units, kept in one file."""

    def __init__(self, state_dir: str, boot: str, problems: Problems) -> None:
        self.file = StateFile(state_dir, "memos.json", dict[str, Memo], problems, _encodable)
        self._boot = boot
        stored = self.file.load() or {}
        self._memos = {name: memo for name, memo in stored.items() if memo.boot_id in ("", boot)}

    def get(self, name: str) -> Any:
        return self._memos[name].value if name in self._memos else None

    def set(self, unit: Unit, value: Any) -> None:
        if value != self.get(unit.name):
            self._memos[unit.name] = Memo("" if unit.durable else self._boot, value)
            self.file.save_soon(dict(self._memos))
