"""The worker of one Intel GPU."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import (
    Attributes,
    Device,
    Marker,
    Offer,
    Placement,
    Remedy,
    ResetScope,
    Resource,
    Scale,
)
from devwarden.proto.kinds.intel_gpu import KIND
from devwarden.proto.messages import Answer, Ask, Host, Report
from devwarden.proto.settings import IntelGpu
from devwarden.workers.gpu.intel import drm
from devwarden.workers.host import events, pci, sysfs
from devwarden.workers.host.kernel_faults import KernelFaults, KernelMemo
from devwarden.workers.runtime import health
from devwarden.workers.runtime.base import Worker, recall
from devwarden.workers.runtime.health import HealthFinding

SURVIVABILITY = "in survivability mode; flash its firmware"
_PLACEMENTS: dict[str, Placement] = {"balanced": "spread", "packed": "pack", "none": "none"}


class CardSpec(Struct, frozen=True):
    table: IntelGpu
    card: drm.Card


class Memo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    # A WEDGED uevent has named this way of recovery, under this binding of the driver. The kernel
    # shows it nowhere else, so it counts until the driver is bound anew.
    recovery: str = ""
    binding: int = 0
    kernel: KernelMemo = KernelMemo()


def resource(table: IntelGpu, driver: str) -> Resource:
    name = table.resource.replace("{driver}", driver)
    scale = Scale("[[intel_gpu]] slots", table.slots)
    return Resource(name, KIND.name, _PLACEMENTS[table.placement], scale=scale, role="gpu")


def _lost(text: str, remedy: Remedy = "inspect") -> HealthFinding:
    """Return a fault after which the driver fails every call that the card's holder makes."""
    return HealthFinding("fail", text, remedy, useless=True)


class IntelCardWorker(Worker[CardSpec]):
    def __init__(self, host: Host, spec: CardSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, Memo) or Memo()
        self._wedge, self._binding = last.recovery, last.binding
        self._kernel = KernelFaults(self, last.kernel)
        events.on_uevent(self, self._on_uevent)

    def _on_uevent(self, event: dict[str, str]) -> bool:
        function = self.spec.card.function
        if not f"/sys{event.get('DEVPATH')}/".startswith(f"{function}/"):
            return False
        # "none" announces a reset from which the driver has recovered by itself.
        if event.get("WEDGED", "none") != "none":
            self._wedge, self._binding = event["WEDGED"], pci.binding(function)
        return True

    def preview(self) -> tuple[Offer, ...]:
        return (self._offer(read_config=False),)

    def probe(self) -> Report:
        card = self.spec.card
        self._kernel.update([card.function])
        memo = Memo(self._wedge, self._binding, self._kernel.memo)
        if sysfs.read(f"{card.function}/sriov_numvfs") not in ("", "0"):
            skipped = drm.skipped(card, "it has VFs, which are offered in its place")
            return Report(skipped=(skipped,), memo=memo)
        return Report((self._offer(read_config=True),), memo=memo)

    def answer(self, ask: Ask) -> None:
        """Clear what the kernel's log has said. Whatever the probe still finds stays."""
        self._kernel.clear(self.spec.card.function)
        self.answers.append(Answer(ask.serial))

    def _offer(self, read_config: bool) -> Offer:
        device = self._device()
        device = health.judged(device, list(self._findings(device, read_config)))
        return Offer(resource(self.spec.table, self.spec.card.driver), (device,))

    def _device(self) -> Device:
        card, slots = self.spec.card, self.spec.table.slots
        grant = drm.grant(self.tree, card)
        grant = grant if self.spec.table.by_path else replace(grant, mounts=())
        nodes = (f"{node.path} {node.permissions}" for node in grant.nodes)
        location = sysfs.location(card.function)
        return Device(
            name=card.name,
            key=card.key,
            id=f"{card.name}-" if slots > 1 else card.name,
            units=slots if slots > 1 else 0,
            location=location,
            attributes=Attributes(card.pci_address, card.vendor, card.device_id, card.driver),
            hardware=(card.key,),
            markers=tuple(Marker(text, card.key) for text in (f"={card.key}", *nodes)),
            grant=grant,
            own_nodes=drm.own_nodes(card),
            reset=ResetScope(location.parent or card.pci_address),
            details={"probe": "sysfs", "driver": card.driver, "device_id": card.device_id},
        )

    def _findings(self, device: Device, read_config: bool) -> Iterator[HealthFinding]:
        function = self.spec.card.function
        if fault := self._fault(device):
            yield fault
        elif read_config and not pci.asleep(function) and pci.off_the_bus(function):
            yield _lost("it does not answer on the PCI bus", "reboot")
        yield from self._kernel.findings(function)

    def _fault(self, device: Device) -> HealthFinding | None:
        """Return the fault that names and links show. Nothing here can hang on the card."""
        card = self.spec.card
        if not sysfs.is_folder(card.function):
            return _lost("gone from the PCI bus")
        if drm.in_survivability_mode(card.function):
            return _lost(SURVIVABILITY)
        if not sysfs.link_name(f"{card.device}/driver"):
            return _lost("unbound from its driver")
        if not self.tree.exists(f"/sys/class/drm/{card.name}"):
            return _lost("its driver shows no DRM card; see the kernel log")
        # Only a new binding ends a wedge. With 0, the driver has been unbound just now.
        if self._wedge and pci.binding(card.function) in (self._binding, 0):
            # The driver lists the ways that would work. Its own way is to flash the firmware.
            remedy: Remedy = "inspect" if self._wedge == "vendor-specific" else "reset"
            return _lost(f"wedged (recovery: {self._wedge}); rebind its driver", remedy)
        granted = {node.path for node in device.grant.nodes}
        # Compute needs the render node, so the card's own is not enough where there should be both.
        names = [name for name in sysfs.names(f"{card.device}/drm") if name.startswith("renderD")]
        for name in names or [card.name]:
            if f"/dev/dri/{name}" not in granted:
                # A running container has a node of its own.
                return HealthFinding("fail", f"/dev/dri/{name} is missing")
        return None
