"""Devices that an operator has taken out of scheduling."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from string import punctuation

from devwarden.proto.control import ControlError
from devwarden.proto.devices import Device
from devwarden.proto.documents import closest
from devwarden.proto.status import Drain
from devwarden.supervisor.inventory.allocation import DIGITS
from devwarden.supervisor.system.log import Problems, log
from devwarden.supervisor.system.state_files import StateFile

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

    def __init__(self, state_dir: str, problems: Problems) -> None:
        self._file = StateFile(state_dir, "drains.json", list[Drain], problems)
        self.by_key = {drain.key: drain for drain in self._file.load() or ()}
        self._lock = asyncio.Lock()

    async def add(self, word: str, devices: Sequence[Device], reason: str) -> set[str]:
        """Drain the device that the word means. Return its key."""
        device = resolve(word, devices)
        if len(reason) > MAX_REASON:
            raise ControlError(f"the reason is too long: keep it to {MAX_REASON} characters")
        async with self._lock:
            # A thread that is granted with its sibling today can be a device of its own tomorrow.
            part = word != device.key and word in device.hardware
            key, name = (word, word) if part else (device.key, device.name)
            drain = Drain(key, name, reason, time.time())
            await self._commit(self.by_key | {drain.key: drain})
        return {device.key}

    async def remove(self, word: str, devices: Sequence[Device]) -> set[str]:
        """Lift every drain on the device that the word means. Return the keys concerned."""
        keys = self._drained_as(word, devices)
        async with self._lock:
            lifted = [self.by_key[key] for key in keys if key in self.by_key]
            await self._commit({k: drain for k, drain in self.by_key.items() if k not in keys})
        for drain in lifted:
            log.info("%s is no longer drained", drain.name)
        return keys

    def _drained_as(self, word: str, devices: Sequence[Device]) -> set[str]:
        """A drained device may have been removed since."""
        with suppress(ControlError):
            device = resolve(word, devices)
            if (keys := {device.key, *device.hardware}) & self.by_key.keys():
                return keys
        absent = {key for key, drain in self.by_key.items() if word in (key, drain.name)}
        return absent or {resolve(word, devices).key}

    async def _commit(self, drains: dict[str, Drain]) -> None:
        """Nothing takes effect that a restart would undo."""
        try:
            await self._file.save(list(drains.values()))
        except OSError as error:
            wrong = f"{self._file.path} cannot be written: {error.strerror}"
            raise ControlError(f"nothing was changed: {wrong}") from None
        self.by_key = drains
