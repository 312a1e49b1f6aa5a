"""An NVML session on one card: its identity, faults and events. Any call can block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import pynvml
from msgspec import Struct

from devwarden.workers.gpu.nvidia.calls import (
    UNSUPPORTED,
    StartError,
    address,
    fields,
    if_known,
    optional,
    unless,
)
from devwarden.workers.runtime.health import NO_FAULT, HealthFinding

# These recovery actions mean that the card must get no more work. Under 4, which is "drain and
# reset", its jobs may finish. One card's failure can make the driver ask for a reboot on them all.
_RECOVERY_ACTIONS = {
    1: HealthFinding("fail", "the driver asks for a reset", "reset", useless=True),
    2: HealthFinding("fail", "the driver asks for a reboot", "reboot"),
    4: HealthFinding("fail", "the driver asks for a reset", "reset"),
    6: HealthFinding("fail", "the driver asks for a bus reset", "reset", useless=True),
    7: HealthFinding("fail", "the driver asks for a reboot", "reboot"),
}
_WHOLE_CARD = 0xFFFFFFFF


class Identity(Struct, frozen=True):
    """Identifies a card. Its index, minor number and UUID all differ, and only the UUID lasts."""

    uuid: str
    address: str
    model: str
    minor: int | None = None
    index: int | None = None
    # The size is in MiB, or 0 if it was not asked for.
    memory: int = 0


class CardReading(Struct, frozen=True):
    fault: HealthFinding = NO_FAULT
    # Only a reset ends this fault, so its end proves that the card was reset.
    needs_reset: bool = False
    warnings: tuple[str, ...] = ()
    # This counts the uncorrectable errors since the last reset.
    ecc_errors: int = 0
    # This is what the driver says that the card needs, or None if the driver is too old to say.
    recovery_action: int | None = None
    memory: int = 0


class Event(NamedTuple):
    """An event is an XID or, if `xid` is None, a new MIG layout."""

    xid: int | None
    # The XID is confined to this GPU instance.
    instance: int | None = None


def _register(card: Any, events: Any, kinds: int) -> bool:
    pynvml.nvmlDeviceRegisterEvents(card, kinds, events)
    return True


@contextmanager
def _initialised() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise StartError(error.value) from error
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def recovery_fault(action: int | None) -> HealthFinding:
    """Return the fault that a recovery action stands for."""
    return _RECOVERY_ACTIONS.get(action or 0, NO_FAULT)


def without_peer_access(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return those pairs of PCI addresses between which NVLink peer-to-peer does not work."""
    no_objection = None, pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_P2P_STATUS_UNKNOWN
    with _initialised():
        addresses = sorted({each for pair in pairs for each in pair})
        cards = {each: pynvml.nvmlDeviceGetHandleByPciBusId(each) for each in addresses}
        status = partial(if_known, pynvml.nvmlDeviceGetP2PStatus)
        over_nvlink = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        return [
            (one, other)
            for one, other in pairs
            if status(cards[one], cards[other], over_nvlink) not in no_objection
        ]


def count() -> int:
    """Count the cards. According to NVML, neither of these calls initialises one."""
    with _initialised():
        return int(pynvml.nvmlDeviceGetCount())


class NvmlSession:
    """NVML, open on the card at a PCI address or an index. Methods raise NVMLError."""

    def __init__(self, locator: str | int) -> None:
        self._locator = locator
        self._events: Any = None
        with ExitStack() as opened:
            opened.enter_context(_initialised())
            # Lookup by UUID would initialise the other cards as it searches.
            self.card = (
                pynvml.nvmlDeviceGetHandleByIndex(locator)
                if isinstance(locator, int)
                else pynvml.nvmlDeviceGetHandleByPciBusId(locator)
            )
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._free_events()
        self._opened.close()

    def identify(self, with_memory: bool) -> Identity:
        card, locator = self.card, self._locator
        pci = optional(pynvml.nvmlDeviceGetPciInfo, card)
        return Identity(
            uuid=pynvml.nvmlDeviceGetUUID(card),
            address=address(pci) if pci else "",
            model=optional(pynvml.nvmlDeviceGetName, card) or "",
            minor=optional(pynvml.nvmlDeviceGetMinorNumber, card),
            index=locator if isinstance(locator, int) else pynvml.nvmlDeviceGetIndex(card),
            memory=self.memory() if with_memory else 0,
        )

    def in_mig_mode(self) -> bool:
        modes = unless(UNSUPPORTED, pynvml.nvmlDeviceGetMigMode, self.card)
        return bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)

    def examine(self, contained: float) -> CardReading:
        """Check for faults. `contained` ECC errors are known to have hit only an application."""
        # Every card answers this one, so it finds a lost card that supports none of the rest.
        memory = self.memory()
        kinds = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        errors = optional(pynvml.nvmlDeviceGetTotalEccErrors, self.card, *kinds) or 0
        named = fields(self.card, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        action = next(iter(named), None)
        fault = recovery_fault(action)
        if fault.text and errors:
            fault = fault._replace(text=f"{fault.text} after uncorrectable ECC errors")
        elif action is None and errors > contained:
            # The count does not say whether they were contained. Their XID does.
            fault = HealthFinding("fail", "uncorrectable ECC errors; reset it", "reset")
        harmless = (
            "it has had uncorrectable ECC errors, which cost only the applications that they hit"
        )
        warnings = (harmless,) if errors and not fault.text else ()
        return CardReading(fault, bool(fault.text), warnings, errors, action, memory)

    def listen(self) -> None:
        xids = pynvml.nvmlEventTypeXidCriticalError
        self._events = optional(pynvml.nvmlEventSetCreate)
        if self._events is None:
            return
        register = partial(_register, self.card, self._events)
        # Only cards with MIG have the second event.
        both = xids | pynvml.nvmlEventMigConfigChange
        if not (if_known(register, both) or optional(register, xids)):
            self._free_events()

    @property
    def listening(self) -> bool:
        return self._events is not None

    def next_event(self, seconds: float) -> Event | None:
        # Here "lost" may refer to any card. `examine` finds out whether it is this one.
        no_event = pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_GPU_IS_LOST
        event = unless(no_event, pynvml.nvmlEventSetWait, self._events, int(seconds * 1000))
        if event is None:
            return None
        if event.eventType != pynvml.nvmlEventTypeXidCriticalError:
            return Event(None)
        instance = None if event.gpuInstanceId == _WHOLE_CARD else int(event.gpuInstanceId)
        return Event(int(event.eventData), instance)

    def memory(self) -> int:
        """Return MiB, or 0 for a card that shares system memory. MIG mode needs privilege here."""
        memory = optional(pynvml.nvmlDeviceGetMemoryInfo, self.card)
        return int(memory.total) >> 20 if memory else 0

    def _free_events(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(events)
