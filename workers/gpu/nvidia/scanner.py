"""Asks for a worker for each NVIDIA GPU, and for the one that talks to Volcano's scheduler."""

import time
from collections.abc import Sequence
from typing import Any

from devwarden.proto.devices import Offer
from devwarden.proto.facts import GpuIndex, Listing
from devwarden.proto.kinds import NvidiaSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.problems import Problem
from devwarden.proto.worker_classes import WorkerClass
from devwarden.workers.gpu.nvidia import nvml, offers
from devwarden.workers.gpu.nvidia.card import DRIVER_CARDS, CardSpec
from devwarden.workers.gpu.volcano import names as volcano
from devwarden.workers.host import sysfs
from devwarden.workers.runtime.base import Scanner

# Polls between two counts by NVML.
_RECOUNT = 10


class NvidiaScanner(Scanner[NvidiaSpec]):
    """Asks NVML only when the driver lists no cards, and even then about no card in particular."""

    spec_type = NvidiaSpec

    def __init__(self, host: Host, spec: NvidiaSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._count = 0
        self._trouble = ""
        self._count_at = 0.0

    def preview(self) -> tuple[Offer, ...]:
        return (Offer(offers.resource(self.spec)),)

    def probe(self) -> Report:
        places = self._places()
        # Without persistence mode, opening a card takes seconds.
        patience = 2 * self.host.deadline
        indices = tuple(GpuIndex.topic_of(str(place)) for place in places)
        units = [
            Unit(
                f"nvidia/{place}",
                WorkerClass.NVIDIA_CARD,
                CardSpec(self.spec, place),
                indices,
                patience,
            )
            for place in places
        ]
        resource = offers.resource(self.spec)
        if resource.delegate:
            units.append(
                Unit(
                    resource.delegate,
                    WorkerClass.VOLCANO,
                    self.spec,
                    needs=(Listing.topic_of(resource.name),),
                    patience=volcano.PATIENCE,
                    acts=True,
                )
            )
        problem = f"no NVIDIA GPU to offer: {self._trouble or 'the driver has none'} (will retry)"
        problems = () if places else (Problem("device", problem),)
        return Report((Offer(resource),), units=tuple(units), problems=problems)

    def _places(self) -> Sequence[str | int]:
        if not self._addresses() and time.monotonic() >= self._count_at:
            try:
                self._count, self._trouble = nvml.count(), ""
            except nvml.NvmlError as error:
                # The cards that were counted keep their workers, which tell what became of them.
                self._trouble = str(error)
            self._count_at = time.monotonic() + _RECOUNT * self.host.interval
        # Counting may have loaded the driver.
        if addresses := self._addresses():
            self._count = 0
        return addresses or range(self._count)

    def _addresses(self) -> list[str]:
        names = sysfs.names(self.tree.path(DRIVER_CARDS))
        return list(filter(sysfs.PCI_ADDRESS.fullmatch, names))
