"""Carries out `drain` and `undrain`: for all the devices that a request names, or for none."""

import asyncio
import time
from collections.abc import Mapping

from devwarden.proto.control import REPROBE_LIMIT, ControlError, Request
from devwarden.proto.messages import Reprobe
from devwarden.proto.status import Drain
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.spelling import Named, Names, unfold
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.processes.worker import SupervisedWorker

MAX_REASON = 500


def named_in(request: Request, names: Names) -> list[Named]:
    return names.all() if request.all else [n for word in request.words for n in names.find(word)]


def _to_lift(request: Request, names: Names, drains: Mapping[str, Drain]) -> set[str]:
    """Return the keys that an undrain is about, whether or not they are drained."""
    if request.all:
        return set(drains)
    keys, wholes = set[str](), set[str]()
    for word in request.words:
        # A drained device may have been removed since.
        spellings = {word, *unfold(word)}
        absent = {
            key for key, drain in drains.items() if not spellings.isdisjoint((key, drain.name))
        }
        try:
            devices = [each.device for each in names.find(word, with_parts=True)]
        except ControlError:
            if not absent:
                raise
            devices = []
        own = {key for device in devices for key in (device.key, *device.hardware)}
        own |= {d.attributes.pci_address for d in devices if not d.part_of} & drains.keys()
        keys |= own if len(devices) == 1 and not own.isdisjoint(drains) else own | absent
        covered = (device for device in devices if device.key not in drains)
        wholes |= {key for device in covered for key in device.drained_by} - own
    if left := [drains[key].name for key in (wholes - keys) & drains.keys()]:
        raise ControlError(f"nothing was changed: all of {min(left)} is drained; undrain that")
    return keys


class Draining:
    """Each method returns the devices' keys and whether it changed any, or raises ControlError."""

    def __init__(self, drains: Drains, inventory: Inventory, units: UnitTree) -> None:
        self._drains = drains
        self._inventory = inventory
        self._units = units

    async def drain(self, request: Request) -> tuple[set[str], bool]:
        named = named_in(request, self._inventory.names())
        if len(request.reason) > MAX_REASON:
            raise ControlError(f"the reason is too long: keep it to {MAX_REASON} characters")

        changed = False

        def add(drains: Mapping[str, Drain]) -> dict[str, Drain]:
            nonlocal changed
            after = dict(drains)
            for each in named:
                reason = request.reason
                # Draining the node for an upgrade must not wipe out "bad cable".
                if each.key in after and (each.in_bulk or not reason):
                    reason = after[each.key].reason
                changed |= each.key not in drains or drains[each.key].reason != reason
                # Workers make way for a reset for a while after this time, so each drain renews it.
                after[each.key] = Drain(each.key, each.name, reason, time.time())
            return after

        await self._drains.change(add)
        return {each.device.key for each in named}, changed

    async def undrain(self, request: Request) -> tuple[set[str], bool]:
        keys = set[str]()

        def lift(drains: Mapping[str, Drain]) -> dict[str, Drain]:
            keys.update(_to_lift(request, self._inventory.names(), drains))
            return {key: drain for key, drain in drains.items() if key not in keys}

        await self._drains.take_turn()
        probed = _to_lift(request, self._inventory.names(), self._drains.by_key)
        if request.all and request.clear:
            probed |= {each.key for each in self._inventory.names().all()}
        faults = self._faults(probed)
        await self._insist_on_clean(probed, clear=request.clear)
        is_cleared = request.clear and faults != self._faults(probed)
        changed = await self._drains.change(lift)
        return keys | probed, changed or is_cleared

    def _faults(self, keys: set[str]) -> set[tuple[str, str]]:
        """Return what their workers have against these devices."""
        offers = (offer for report in self._units.reports() for offer in report.offers)
        return {(d.key, d.fault) for offer in offers for d in offer.devices if d.key in keys}

    async def clear(self, keys: set[str]) -> str:
        """Have the workers forget these devices' faults. Return why one is not clean, or ""."""
        return next(filter(None, (why for _, why in await self.probe(keys, clear=True))), "")

    async def probe(self, keys: set[str], *, clear: bool = False) -> list[tuple[str, str]]:
        """A card may have been reset or divided meanwhile, and must not be offered as it was.

        Return the key of each device that was probed, and why its faults cannot be cleared.
        """
        probes = [
            _probe(worker, key, clear=clear)
            for name, worker in self._units.workers.items()
            if worker.unit.reprobes or (clear and worker.unit.clears)
            for key in keys.intersection(self._inventory.sources.keys_of(name))
            if clear or (key in self._drains.by_key and not worker.fault)
        ]
        return await asyncio.gather(*probes)

    async def _insist_on_clean(self, keys: set[str], *, clear: bool) -> None:
        probes = await self.probe(keys, clear=clear)
        if unclean := [(key, why) for key, why in probes if why]:
            names = {each.device.key: each.name for each in self._inventory.names().all()}
            wrong = "; ".join(f"{names.get(key, key)} is not clean: {why}" for key, why in unclean)
            done = "undrained" if len(probes) > len(unclean) else "changed"
            raise ControlError(f"nothing was {done}: {wrong}")


async def _probe(worker: SupervisedWorker, key: str, *, clear: bool) -> tuple[str, str]:
    """Return the key, and why its faults cannot be cleared."""
    before = worker.report
    answer = await worker.ask(Reprobe(key if clear else ""), REPROBE_LIMIT)
    # A report follows at once, if there is any news.
    for _ in range(25):
        if worker.report is before:
            await asyncio.sleep(0.02)
    return key, answer.refusal if clear else ""
