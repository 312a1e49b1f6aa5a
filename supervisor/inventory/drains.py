"""Devices that an operator has taken out of scheduling."""

import asyncio
import time
from collections.abc import Iterable

from devwarden.proto.control import ControlError
from devwarden.proto.devices import Device
from devwarden.proto.documents import closest
from devwarden.proto.status import Drain
from devwarden.supervisor.system.log import Problems, log
from devwarden.supervisor.system.state_files import StateFile

MAX_REASON = 500


def resolve(word: str, devices: Iterable[Device]) -> list[Device]:
    """The one piece of hardware that an operator means, as each of its resources has it."""
    devices = list(devices)

    def spellings(device: Device) -> tuple[str, ...]:
        return device.key, device.id.rstrip(":-"), *device.claims

    found = [d for d in devices if word == d.name] or [
        d for d in devices if word and word.partition("::")[0] in spellings(d)
    ]
    keys = sorted({device.key for device in found})
    if len(keys) > 1:
        raise ControlError(f"{word!r} can mean several devices; name one of {', '.join(keys)}")
    if not keys:
        guess = closest(word[:100], (device.name for device in devices))
        hint = f"did you mean {guess!r}?" if guess else "`devwarden status` lists them"
        raise ControlError(f"no device is called {word!r}; {hint}")
    return found


class Drains:
    def __init__(self, state_dir: str, problems: Problems) -> None:
        self._file = StateFile(state_dir, "drains.json", list[Drain], problems)
        self.by_key = {drain.key: drain for drain in self._file.load() or ()}
        self._lock = asyncio.Lock()

    async def add(self, device: Device, reason: str) -> None:
        if len(reason) > MAX_REASON:
            raise ControlError(f"the reason is too long: keep it to {MAX_REASON} characters")
        async with self._lock:
            drain = Drain(device.key, device.name, reason, time.time())
            await self._commit(self.by_key | {drain.key: drain})

    async def remove(self, keys: set[str]) -> None:
        async with self._lock:
            lifted = [self.by_key[key] for key in keys if key in self.by_key]
            await self._commit({k: drain for k, drain in self.by_key.items() if k not in keys})
        for drain in lifted:
            log.info("%s is no longer drained", drain.name)

    async def _commit(self, drains: dict[str, Drain]) -> None:
        """Nothing takes effect that a restart would undo."""
        try:
            await self._file.save(list(drains.values()))
        except OSError as error:
            wrong = f"{self._file.path} cannot be written: {error.strerror}"
            raise ControlError(f"nothing was changed: {wrong}") from None
        self.by_key = drains
