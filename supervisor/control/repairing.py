"""Carries out `verify` and `repair`: for all the devices that a request names, or for none."""

from msgspec import Struct

from devwarden.proto.control import ControlError, Request
from devwarden.proto.devices import Device, natural
from devwarden.proto.kinds import is_hotplug
from devwarden.proto.repairs import TestResult
from devwarden.supervisor.control.draining import Draining, named_in
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.lockouts import card_of
from devwarden.supervisor.observers.repair.lazy import LazyRepair


class Repairing(Struct):
    """Each method raises ControlError if it cannot do what is asked."""

    repair: LazyRepair
    inventory: Inventory
    draining: Draining

    async def verify(self, request: Request) -> list[TestResult]:
        served: dict[str, tuple[str, Device]] = {
            key: (record.kind, record.device)
            for resource in self.inventory.resources.values()
            if is_hotplug(resource.resource.kind)
            for key, record in resource.devices.items()
        }
        keys: dict[str, None] = {}
        for named in named_in(request, self.inventory.names()):
            key = named.device.key
            # A card that is not served itself stands for its parts.
            parts = [each for each, (_, device) in served.items() if key in device.drained_by]
            if not (parts or named.in_bulk):
                raise ControlError(f"nothing was tested: {named.name} is no adapter or GPU in use")
            keys |= dict.fromkeys([key] if key in served else parts)
        if not keys:
            raise ControlError("nothing was tested: there is no adapter or GPU among those")
        # A drained card is not watched, so what is known of it may be old.
        await self.draining.probe({each for key in keys for each in served[key][1].drained_by})
        devices = sorted((served[key] for key in keys), key=lambda each: natural(each[1].name))
        return await self.repair.get().verify(devices)

    async def release(self, request: Request) -> set[str]:
        """Return the keys of the released cards' devices."""
        repairer, cards = self.repair.get(), {}
        for word in request.words:
            if address := repairer.card_called(word):
                cards[address] = word
            else:
                cards |= {card_of(n.device): n.name for n in self.inventory.names().find(word)}
        await repairer.release(cards)
        return {device.key for device in self.inventory.devices() if card_of(device) in cards}
