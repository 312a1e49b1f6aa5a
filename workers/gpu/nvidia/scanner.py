"""Asks for a worker for each NVIDIA GPU."""

import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from pynvml import NVMLError

from devwarden.proto.devices import Offer, Skipped
from devwarden.proto.facts import (
    Drained,
    GpuCard,
    GpuNodes,
    GpuPeering,
    KernelLog,
    MigStrategy,
    Shortfall,
)
from devwarden.proto.kinds.nvidia import NvidiaSpec
from devwarden.proto.messages import Host, Report, Unit
from devwarden.proto.problems import Problem, of_kind
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import compat, nvml, offers, procfs, recording, selection
from devwarden.workers.gpu.nvidia.calls import explained
from devwarden.workers.gpu.nvidia.delivery import DeliveryWatch
from devwarden.workers.gpu.nvidia.monitor import OPEN_LIMIT
from devwarden.workers.gpu.nvidia.nvml import Identity
from devwarden.workers.gpu.nvidia.offers import CardSpec
from devwarden.workers.host import sysfs
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.host.last_good import parse_or_last_good
from devwarden.workers.host.pci import NO_DRIVER, Bus, reserved, unusable
from devwarden.workers.runtime.base import Scanner, recall

# NVML counts the cards once in this many polls.
_RECOUNT = 10
_NO_CARDS = "the driver has none"
_CARD_WORKER = "gpu.nvidia.card:NvidiaCardWorker"
_GUARD_WORKER = "gpu.nvidia.guard:GuardWorker"


class Memo(Struct, frozen=True):
    """What the next scanner must know. This is a stored format."""

    # This is the last good text of the config file of NVIDIA's plugin.
    text: str = ""


class NvidiaScanner(Scanner[NvidiaSpec]):
    """Finds the cards. It asks NVML only if the driver lists none, and then only for a count."""

    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: NvidiaSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        recording.start()
        self._count = 0
        self._why_none = _NO_CARDS
        self._count_at = 0.0
        self._bus = Bus(self.tree, host.interval)
        self._edited = EditedFiles(self)
        self._delivery = DeliveryWatch(self)
        self._last_good = (recall(memo, Memo) or Memo()).text
        # This is None if the file is bad and has never been good.
        self._config: compat.PluginConfig | None = None
        self._file_problems: tuple[str, ...] = ()

    def reconfigure(self, spec: NvidiaSpec) -> None:
        self.spec = spec
        self._edited.forget()

    def preview(self) -> tuple[Offer, ...]:
        return (
            ()
            if self.spec.compat_file
            else self._declared(compat.PluginConfig(self.spec.table), ())
        )

    def probe(self) -> Report:
        self._read_file()
        problems = list(of_kind("compat_file", self._file_problems))
        if not (config := self._config):
            return Report(skipped=tuple(self._unserved()), problems=tuple(problems))
        spec, locators = replace(self.spec, table=config.table), self._locators()
        # A card that is busy or failing can take seconds over one call.
        patience = 2 * self.host.deadline
        of_cards = (GpuCard.topic_of(str(locator)) for locator in locators)
        needs = Drained.topic_of(), KernelLog.topic_of(), GpuPeering.topic_of(), *of_cards
        addresses = tuple(each for each in locators if isinstance(each, str))
        delivery, guard, undelivered = self._delivery.look(spec)
        problems += undelivered
        cards = (CardSpec(spec, each, config.slicing, addresses, delivery) for each in locators)
        unit = partial(Unit, worker=_CARD_WORKER, needs=needs, patience=patience, reprobes=True)
        units = [unit(f"nvidia/{card.locator}", spec=card) for card in cards]
        if guard:
            numbering = tuple(GpuNodes.topic_of(str(locator)) for locator in locators)
            units.append(Unit("nvidia/cdi-guard", _GUARD_WORKER, guard, numbering, acts=True))
        short = ""
        if len(locators) < (expected := spec.table.expected):
            short = f"the driver has {len(locators)} NVIDIA GPUs, not the {expected} expected"
        unlisted = tuple(self._unlisted(spec.table, locators))
        if not locators:
            wrong = f"no NVIDIA GPU to offer: {self._why_none} (will retry)"
            problems.append(Problem("device", wrong))
        else:
            problems += unusable("NVIDIA GPU", unlisted)
            if short:
                problems.append(Problem("device", f"{short}; see `lspci -d 10de:` and `dmesg`"))
        memo = Memo(self._last_good) if self._last_good else None
        return Report(
            self._declared(config, locators),
            skipped=unlisted,
            units=tuple(units),
            problems=tuple(problems),
            facts=(MigStrategy(spec.table.mig_strategy), Shortfall(short)),
            memo=memo,
        )

    def _declared(
        self, config: compat.PluginConfig, locators: Sequence[object]
    ) -> tuple[Offer, ...]:
        """Offer the usual resource even while empty, unless all cards may be in other ones."""
        table = config.table
        others = table.mig_strategy == "mixed" or any(own.resource for own in table.cards)
        if locators and others and table.strategy == "whole":
            return ()
        usual = config.slicing.get(table.resource) or selection.Slicing(table.resource, table.slots)
        return (Offer(offers.resource(replace(self.spec, table=table), usual)),)

    def _read_file(self) -> None:
        path, table = self.spec.compat_file, self.spec.table
        if not path:
            self._config, self._file_problems, self._last_good = compat.PluginConfig(table), (), ""
        elif self._edited.refresh([path], [os.path.dirname(path)]):
            text, parse = self._edited.texts[path], partial(compat.read, path, table=table)
            without = "no NVIDIA GPU is served"
            self._config, problem = parse_or_last_good(parse, text, self._last_good, without)
            self._file_problems = (problem,)
            if self._config and not problem:
                self._file_problems, self._last_good = self._config.problems, str(text)

    def _locators(self) -> Sequence[str | int]:
        if not procfs.addresses(self.tree) and time.monotonic() >= self._count_at:
            try:
                with self.taking_up_to(OPEN_LIMIT * self.host.deadline):
                    self._count, self._why_none = nvml.count(), _NO_CARDS
            except NVMLError as error:
                # The cards that were counted keep their workers, which report what became of them.
                self._why_none = explained(error)
            self._count_at = time.monotonic() + _RECOUNT * self.host.interval
        # Counting may have loaded the driver.
        if addresses := procfs.addresses(self.tree):
            self._count = 0
        return addresses or range(self._count)

    def _unserved(self) -> Iterator[Skipped]:
        """Account for the cards while there are no settings to serve them by."""
        why = f"{self.spec.compat_file} cannot be used"
        for address in procfs.addresses(self.tree):
            card = procfs.identity(self.tree, address)
            yield Skipped(
                address, card.uuid or address, why, False, address, offers.own_nodes(card)
            )

    def _unlisted(self, table: Nvidia, locators: Sequence[str | int]) -> Iterator[Skipped]:
        """Yield the GPUs on the bus that the driver lacks. Those that are wanted have failed."""
        listed = [locator for locator in locators if isinstance(locator, str)]
        if locators and not listed:
            return  # Cards that are known by index cannot be matched with the bus.
        for address, function in self._bus.gpus("10de"):
            driver = sysfs.link_name(f"{function}/driver")
            # While other cards work, one that the driver has bound is about to be listed.
            if address in listed or (listed and driver == "nvidia"):
                continue
            skip_reason = reserved(function) or self._unwanted(table, address, listed)
            if listed and driver:
                skip_reason = skip_reason or f"it is bound to {driver}"
            fault = NO_DRIVER if listed else self._why_none
            yield Skipped(
                address, address, skip_reason or fault, pci_address=address, failed=not skip_reason
            )

    def _unwanted(self, table: Nvidia, address: str, listed: Sequence[str]) -> str:
        """Return why the settings cannot mean this card, whose UUID and model are not known."""
        if why := selection.objection(table, Identity("", address, "")):
            return why
        wanted = {uuid.lower() for uuid in table.select.uuids}
        if wanted and wanted <= {procfs.identity(self.tree, a).uuid.lower() for a in listed}:
            return "[nvidia] select names only other cards"
        return ""
