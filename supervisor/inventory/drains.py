"""This module keeps the drains, by which an operator takes devices out of scheduling."""

import asyncio
from collections.abc import Callable, Mapping

from devwarden.proto.atomic import NotSynced
from devwarden.proto.control import ControlError
from devwarden.proto.status import Drain
from devwarden.supervisor.system.disk import done_within
from devwarden.supervisor.system.log import log
from devwarden.supervisor.system.schedule import Schedule
from devwarden.supervisor.system.state_files import PATIENCE, StateFile


class Drains:
    """This keeps the drains in force, by key. `by_key` is replaced on each change, never edited."""

    def __init__(
        self, file: StateFile[list[Drain]], recall: Callable[[], list[Drain]], schedule: Schedule
    ) -> None:
        """`recall` returns the drains that the history knows of, to replace a damaged file."""
        self._file, self._recall = file, recall
        self.by_key = self._read(file.initial())
        # It is False while the state folder hangs and this boot has made no copy of the file.
        self.known = file.is_known
        self._schedule = schedule
        # This read or write is under way. `by_key` follows the disk, however late that ends.
        self._busy = None if file.reading.done() else asyncio.create_task(self._read_late())

    async def take_turn(self) -> None:
        """Wait until `by_key` is what the disk has."""
        while self._busy and not self._busy.done():
            if not await done_within(PATIENCE / 2, self._busy):
                wrong = f"the disk does not answer for {self._file.path}"
                raise ControlError(f"nothing was changed: {wrong}; try again once it does")

    async def change(self, edit: Callable[[Mapping[str, Drain]], dict[str, Drain]]) -> bool:
        """Store the edited drains, and return whether they differ.

        What a command answers is what holds after a restart, or it says that it cannot tell.
        """
        await self.take_turn()
        before, after = self.by_key, edit(self.by_key)
        self._busy = writing = asyncio.create_task(self._write(after))
        if not await done_within(PATIENCE, writing):
            raise ControlError(
                f"the outcome is unknown: the disk does not answer for {self._file.path}. The "
                "change takes effect if the write ever ends, and `devwarden status` will show that"
            )
        if wrong := writing.result():
            raise ControlError(wrong)
        return after != before

    async def _write(self, drains: dict[str, Drain]) -> str:
        """Return what went wrong."""
        path, wrong = self._file.path, ""
        try:
            await self._file.save(list(drains.values()))
        except NotSynced as error:
            unsynced = f"{path} was written, but not synced ({error.strerror})"
            wrong = f"it is in force, but the outcome after a reboot is unknown: {unsynced}"
        except OSError as error:
            return f"nothing was changed: {path} cannot be written: {error.strerror}"
        self._take(drains)
        return wrong

    def _read(self, stored: list[Drain] | None) -> dict[str, Drain]:
        if self._file.was_damaged and (stored := self._recall()):
            log.warning("%d drains were restored from the history", len(stored))
            self._file.save_soon(stored)
        return {drain.key: drain for drain in stored or ()}

    async def _read_late(self) -> str:
        self._take(self._read(await self._file.reading))
        return ""

    def _take(self, drains: dict[str, Drain]) -> None:
        for key in self.by_key.keys() - drains.keys():
            log.info("%s is no longer drained", self.by_key[key].name)
        self.by_key, self.known = drains, True
        self._schedule.soon()
