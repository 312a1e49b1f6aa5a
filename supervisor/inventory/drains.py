"""Devices that an operator has taken out of scheduling."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import punctuation

from devwarden.proto.control import ControlError
from devwarden.proto.devices import Device
from devwarden.proto.documents import closest
from devwarden.proto.status import Drain
from devwarden.supervisor.inventory.allocation import DIGITS
from devwarden.supervisor.system.disk import NotSynced, done_within
from devwarden.supervisor.system.log import log
from devwarden.supervisor.system.state_files import PATIENCE, StateFile

MAX_REASON = 500


def resolve(word: str, devices: Sequence[Device]) -> Device:
    """The one piece of hardware that an operator means: by name, or else by any key or ID."""

    def answers_to(device: Device) -> bool:
        if bare in (device.key, device.id.rstrip(punctuation), *device.hardware):
            return bool(bare)
        return bool(device.units and device.id) and word.rstrip(DIGITS) == device.id

    # A pod can hold the ID of a slot that its device no longer has.
    bare = word.partition("::")[0]
    found = [d for d in devices if word == d.name] or list(filter(answers_to, devices))
    at_address = (d for d in devices if word.lower() == d.attributes.pci_address and not d.part_of)
    found = found or list(at_address if word else ())
    keys = sorted({device.key for device in found})
    if len(keys) > 1:
        raise ControlError(f"{word!r} can mean several devices; name one of {', '.join(keys)}")
    if not keys:
        guess = closest(word[:100], (device.name for device in devices))
        hint = f"did you mean {guess!r}?" if guess else "`devwarden status` lists them"
        raise ControlError(f"no device is called {word!r}; {hint}")
    return found[0]


class Drains:
    """The drains in force, by key. `by_key` is replaced on each change, never edited."""

    def __init__(self, file: StateFile[list[Drain]]) -> None:
        self.by_key = {drain.key: drain for drain in file.initial() or ()}
        self.on_change: Callable[[], None] = lambda: None
        self._file = file
        # The read or write that is under way. `by_key` follows the disk, however late that ends.
        self._busy = None if file.reading.done() else asyncio.create_task(self._read_late())

    async def add(self, word: str, devices: Sequence[Device], reason: str) -> set[str]:
        """Drain the device that the word means. Return its key."""
        device = resolve(word, devices)
        if len(reason) > MAX_REASON:
            raise ControlError(f"the reason is too long: keep it to {MAX_REASON} characters")
        # A thread that is granted with its sibling today can be a device of its own tomorrow.
        part = word != device.key and word in device.hardware
        key, name = (word, word) if part else (device.key, device.name)
        await self._take_turn()
        await self._commit(self.by_key | {key: Drain(key, name, reason, time.time())})
        return {device.key}

    async def remove(self, word: str, devices: Sequence[Device]) -> set[str]:
        """Lift every drain on the device that the word means. Return the keys concerned."""
        await self._take_turn()
        keys = self._drained_as(word, devices)
        await self._commit({key: drain for key, drain in self.by_key.items() if key not in keys})
        return keys

    def _drained_as(self, word: str, devices: Sequence[Device]) -> set[str]:
        """A drained device may have been removed since."""
        with suppress(ControlError):
            device = resolve(word, devices)
            if (keys := {device.key, *device.hardware}) & self.by_key.keys():
                return keys
        absent = {key for key, drain in self.by_key.items() if word in (key, drain.name)}
        if not absent and (whole := self.by_key.get(resolve(word, devices).part_of)):
            raise ControlError(f"nothing was changed: all of {whole.name} is drained; undrain that")
        return absent or {resolve(word, devices).key}

    async def _take_turn(self) -> None:
        while self._busy and not self._busy.done():
            if not await done_within(PATIENCE / 2, self._busy):
                wrong = f"the disk does not answer for {self._file.path}"
                raise ControlError(f"nothing was changed: {wrong}; try again once it does")

    async def _commit(self, drains: dict[str, Drain]) -> None:
        """What a command answers is what holds after a restart, or it says that it cannot tell."""
        self._busy = writing = asyncio.create_task(self._write(drains))
        if not await done_within(PATIENCE, writing):
            raise ControlError(
                f"the outcome is unknown: the disk does not answer for {self._file.path}. The "
                "change takes effect if the write ever ends, and `devwarden status` will show that"
            )
        if wrong := writing.result():
            raise ControlError(wrong)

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

    async def _read_late(self) -> str:
        self._take({drain.key: drain for drain in await self._file.reading or ()})
        return ""

    def _take(self, drains: dict[str, Drain]) -> None:
        for key in self.by_key.keys() - drains.keys():
            log.info("%s is no longer drained", self.by_key[key].name)
        self.by_key = drains
        self.on_change()
