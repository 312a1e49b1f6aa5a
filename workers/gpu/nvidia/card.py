"""The worker of one NVIDIA GPU."""

import os
import re
import time
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Device, DeviceNode, Offer, Skipped
from devwarden.proto.facts import GpuIndex
from devwarden.proto.kinds import NvidiaSpec
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import Problem
from devwarden.workers.gpu.intel import drm
from devwarden.workers.gpu.nvidia import offers, xids
from devwarden.workers.gpu.nvidia.nvml import Identity, NvmlError, Reading, Session
from devwarden.workers.host import sysfs
from devwarden.workers.runtime.base import Worker, recall

DRIVER_CARDS = "/proc/driver/nvidia/gpus"
_CONTROL = "/dev/nvidiactl"
_UVM = "/dev/nvidia-uvm"
_SHARED_NODES = (_CONTROL, _UVM, "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
_MIG = "in MIG mode, which devwarden does not serve"
# Opening NVML is costly, so a card that keeps failing is tried ever more rarely: in polls.
_LONGEST_PAUSE = 30


class CardSpec(Struct, frozen=True):
    """The settings, and where to find one card."""

    nvidia: NvidiaSpec
    # Its PCI address, or its NVML index where the driver lists no addresses.
    place: str | int


class Memo(Struct, frozen=True):
    """What the card's next worker must know. This is a stored format."""

    card: Identity | None = None
    strikes: tuple[xids.Strike, ...] = ()
    # The driver's binding that the strikes happened under.
    binding: int = 0
    # When the card took its index, on the monotonic clock.
    indexed_at: float = 0.0


class NvidiaCardWorker(Worker[CardSpec]):
    """Judges one card through NVML, and listens for its XIDs."""

    spec_type = CardSpec

    def __init__(self, host: Host, spec: CardSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        remembered = recall(memo, Memo) or Memo()
        self._card, self._strikes = remembered.card, remembered.strikes
        self._binding, self._indexed_at = remembered.binding, remembered.indexed_at
        self._session: Session | None = None
        self._error: NvmlError | None = None
        self._reading = Reading()
        self._peers: tuple[str, ...] = ()
        self._new_xid = False
        self._in_mig_mode = False
        self._pause = 1
        self._retry_at = 0.0

    def reconfigure(self, spec: CardSpec) -> None:
        super().reconfigure(spec)
        # Another strategy may need the memory's size, and other checks may need the events.
        self._close()
        self._retry_at = 0.0

    def preview(self) -> tuple[Offer, ...]:
        card = self._card or self._named_by_driver()
        if not card or offers.objection(self.spec.nvidia, card):
            # Only NVML knows enough. If it hangs already here, there was nothing to list anyway.
            with suppress(NvmlError):
                self._open()
            card = self._card
        return self._report(card, Reading()).offers if card else ()

    def probe(self) -> Report:
        table = self.spec.nvidia.table
        if self._new_xid:
            # A card often hangs after an XID: have that remembered before it is asked anything.
            self._new_xid = False
            self.probe_within(0)
        else:
            self._reading = self._read()
        reading = self._reading
        self._yield_index()
        card = self._card or self._named_by_driver()
        if self._error and self._error.hidden and not self._card:
            return self._skip(card, f"hidden from devwarden ({self._error})")
        if not card:
            problem = f"cannot identify the NVIDIA GPU at {self._where()}: {reading.fault}"
            return replace(self._skip(card, reading.fault), problems=(Problem("device", problem),))
        self._strikes = xids.standing(self._strikes, reading, table, time.monotonic())
        faults = (reading.fault, xids.fault(self._strikes, table))
        if table.disables("all"):
            faults = ("", "")
        report = self._report(card, replace(reading, fault="; ".join(filter(None, faults))))
        memo = Memo(self._card, self._strikes, self._binding, self._indexed_at)
        index = GpuIndex(str(self.spec.place), card.index, self._indexed_at)
        return replace(report, memo=memo, facts=(index,))

    def _yield_index(self) -> None:
        """NVML gives a card that comes late an index which an earlier card has kept."""
        own, card = str(self.spec.place), self._card
        others = [f for f in self.facts if isinstance(f, GpuIndex) and f.subject != own]
        if card and any(f.index == card.index and f.since < self._indexed_at for f in others):
            free = set(range(len(others) + 1)) - {fact.index for fact in others}
            self._card, self._indexed_at = replace(card, index=min(free)), time.monotonic()

    def wait(self) -> None:
        """NVML's events have no descriptor, so waiting for them and for the pipe take turns."""
        while self._session and self._session.listening:
            started = time.monotonic()
            turn = max(0.0, min(self.due - started, 0.5, self.host.deadline / 4))
            try:
                self._hear(self._session, turn)
            except NvmlError as error:
                self._fail(error)
                return
            if self._new_xid:
                return
            # NVML may come back early, and must not make this spin.
            if self.handle(started + turn - time.monotonic()) or time.monotonic() >= self.due:
                return
        super().wait()

    def _hear(self, session: Session, seconds: float) -> None:
        """Record the XIDs that are waiting, or the first to come."""
        for _ in range(256):  # A storm must not starve the heartbeat.
            if not session.listening or (xid := session.next_xid(seconds)) is None:
                break
            seconds = 0
            if xids.counts(xid, self.spec.nvidia.table):
                self._new_xid |= all(strike.xid != xid for strike in self._strikes)
                self._strikes = xids.record(self._strikes, xid, time.monotonic())

    def _read(self) -> Reading:
        if self._session or time.monotonic() >= self._retry_at:
            try:
                session = self._session or self._open()
                self._in_mig_mode = session.in_mig_mode()
                reading = Reading() if self.spec.nvidia.table.disables("all") else session.examine()
            except NvmlError as error:
                self._fail(error)
            else:
                self._error, self._pause = None, 1
                return reading
        return Reading(str(self._error), bool(self._error and self._error.needs_reset))

    def _open(self) -> Session:
        table = self.spec.nvidia.table
        self._session = session = Session(self.spec.place)
        try:
            card = session.identify(with_memory=table.strategy != "whole")
            binding = drm.binding(self._function(card))
            old = self._card
            same = old is not None and old.uuid == card.uuid
            if not same or binding != self._binding:
                self._strikes = ()
            # NVML renumbers when a card drops out, but pods keep the index that they were given.
            self._card = replace(card, index=old.index) if old and same else card
            self._binding = binding
            self._indexed_at = self._indexed_at if same else time.monotonic()
            self._peers = session.nvlink_peers()
            if not table.disables("all", "xids"):
                session.listen()
        except NvmlError:
            self._close()
            raise
        return session

    def _fail(self, error: NvmlError) -> None:
        """Let go of the card: a handle does not outlive a reset, and would stand in its way."""
        self._close()
        self._error = error
        self._retry_at = time.monotonic() + self._pause * self.host.interval
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            # The XID that explains a failure often arrives with it.
            with suppress(NvmlError):
                self._hear(session, 0)
            session.close()

    def _named_by_driver(self) -> Identity | None:
        address = self.spec.place
        if isinstance(address, int):
            return None
        text = sysfs.read(self.tree.path(f"{DRIVER_CARDS}/{address}/information"))
        fields = dict(re.findall(r"^([^:\n]+):[ \t]*(.*)$", text, re.MULTILINE))
        uuid, minor = fields.get("GPU UUID", ""), fields.get("Device Minor", "")
        # It is all question marks until the driver has initialised the card.
        if not re.fullmatch(r"GPU-[-0-9a-f]+", uuid):
            return None
        return Identity(
            uuid, address, fields.get("Model", ""), int(minor) if minor.isdigit() else None
        )

    def _where(self) -> str:
        place = self.spec.place
        return f"index {place}" if isinstance(place, int) else place

    def _function(self, card: Identity) -> str:
        return self.tree.path(f"/sys/bus/pci/devices/{card.address}")

    def _skip(self, card: Identity | None, reason: str) -> Report:
        name, key = (offers.name(card), card.uuid) if card else (self._where(),) * 2
        return Report(skipped=(Skipped(name, key, reason),))

    def _report(self, card: Identity, reading: Reading) -> Report:
        spec = self.spec.nvidia
        scheduled = offers.scheduled(spec)
        objection = offers.objection(spec, card)
        # The scheduler numbers cards by counting them, so there a MIG card stays, as Unhealthy.
        if self._in_mig_mode and (objection or not scheduled):
            return self._skip(card, _MIG)
        if objection:
            reason = reading.fault or objection
            problem = f"cannot offer the NVIDIA GPU at {self._where()}: {reason}"
            return replace(self._skip(card, reason), problems=(Problem("device", problem),))
        location = sysfs.location(os.path.realpath(self._function(card)))
        location = replace(location, peers=self._peers)
        device = replace(
            offers.device(spec, card),
            fault=_MIG if self._in_mig_mode else reading.fault,
            warnings=reading.warnings,
            # A hint would describe the kubelet's pick, which the scheduler's replaces.
            location=replace(location, numa=None) if scheduled else location,
        )
        if spec.table.device_nodes:
            device = self._with_nodes(device, card)
        return Report((Offer(offers.resource(spec), (device,)),))

    def _with_nodes(self, device: Device, card: Identity) -> Device:
        own = f"/dev/nvidia{card.minor}"
        present = [path for path in (own, *_SHARED_NODES) if self.tree.has_node(path)]
        missing = [path for path in (own, _CONTROL) if path not in present]
        fault = f"{missing[0]} is missing; run nvidia-smi to create it" if missing else ""
        no_uvm = f"{_UVM} is missing, and CUDA needs it; run nvidia-modprobe -u -c 0"
        return replace(
            device,
            fault=device.fault or fault,
            warnings=device.warnings + (() if _UVM in present else (no_uvm,)),
            grant=replace(device.grant, nodes=tuple(map(DeviceNode, present))),
        )
