"""The few NVML calls that devwarden makes. Any of them can block for good."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml
from msgspec import Struct

# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack, and its values that stop work.
_RECOVERY_FIELD = 230
_RECOVERY_ACTIONS = {1: "a reset", 2: "a reboot", 4: "a reset", 6: "a bus reset", 7: "a reboot"}
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
_HIDDEN = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION)
_NEEDS_RESET = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_EXPLANATIONS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 is missing; install the NVIDIA driver",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded; run modprobe nvidia",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "libnvidia-ml.so.1 does not match the loaded NVIDIA driver; reload the driver or reboot"
    ),
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus; reset it or reboot",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the driver asks for a reset",
}


class NvmlError(Exception):
    """A call into NVML failed. Its text says what that means for the card."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(_EXPLANATIONS.get(code, f"NVML says: {text}"))
        self.hidden = code in _HIDDEN
        self.needs_reset = code in _NEEDS_RESET


class Identity(Struct, frozen=True):
    """Index, minor number and UUID are three different things. Only the UUID lasts."""

    uuid: str
    address: str
    model: str
    minor: int | None = None
    index: int | None = None
    # In MiB. 0: not asked for.
    memory: int = 0


class Reading(Struct, frozen=True):
    """What one look at a card found."""

    fault: str = ""
    # Only a reset ends this fault, so its end proves one.
    needs_reset: bool = False
    warnings: tuple[str, ...] = ()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise NvmlError(error.value, str(error)) from error


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card or driver lacks the feature."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return None
        raise


def _address(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _shut_down() -> None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def count() -> int:
    """By NVML's own account, neither of these calls initialises a card."""
    with _translated():
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            _shut_down()


class Session:
    """NVML, open on the card at a PCI address or an index. Methods raise NvmlError."""

    def __init__(self, place: str | int) -> None:
        self._place = place
        self._events: Any = None
        with _translated():
            pynvml.nvmlInit()
            try:
                # Lookup by UUID would initialise the other cards as it searches.
                self._card = (
                    pynvml.nvmlDeviceGetHandleByIndex(place)
                    if isinstance(place, int)
                    else pynvml.nvmlDeviceGetHandleByPciBusId(place)
                )
            except pynvml.NVMLError:
                _shut_down()
                raise

    def close(self) -> None:
        self._free_events()
        _shut_down()

    def identify(self, with_memory: bool) -> Identity:
        card, place = self._card, self._place
        with _translated():
            pci = _optional(pynvml.nvmlDeviceGetPciInfo, card)
            return Identity(
                uuid=pynvml.nvmlDeviceGetUUID(card),
                address=_address(pci) if pci else "",
                model=_optional(pynvml.nvmlDeviceGetName, card) or "",
                minor=_optional(pynvml.nvmlDeviceGetMinorNumber, card),
                index=place if isinstance(place, int) else pynvml.nvmlDeviceGetIndex(card),
                memory=self._memory() if with_memory else 0,
            )

    def nvlink_peers(self) -> tuple[str, ...]:
        """The PCI address at the far end of each link that is up: a GPU's, or an NVSwitch's."""
        peers = []
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            # Only placement asks, so no error is a fault. Most cards refuse most numbers.
            with suppress(pynvml.NVMLError):
                if pynvml.nvmlDeviceGetNvLinkState(self._card, link):
                    peers.append(
                        _address(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(self._card, link))
                    )
        return tuple(peers)

    def _memory(self) -> int:
        """Cards that share the system's memory report none."""
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, self._card)
        return int(memory.total) >> 20 if memory else 0

    def in_mig_mode(self) -> bool:
        with _translated():
            modes = _optional(pynvml.nvmlDeviceGetMigMode, self._card)
        return bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)

    def examine(self) -> Reading:
        card = self._card
        with _translated():
            # Every card answers this one, so it finds a lost card that supports none of the rest.
            self._memory()
            errors = _optional(
                pynvml.nvmlDeviceGetTotalEccErrors,
                card,
                pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                pynvml.NVML_VOLATILE_ECC,
            )
            rows = _optional(pynvml.nvmlDeviceGetRemappedRows, card)
            action = self._recovery_action()
        _, _, remap_pending, remap_failed = rows or (0, 0, 0, 0)
        if errors:
            return Reading("uncorrectable ECC errors; reset it", needs_reset=True)
        if action:
            return Reading(f"the driver asks for {action}", needs_reset=True)
        if remap_failed:
            return Reading("a bad memory row could not be remapped; replace the card")
        if remap_pending:
            return Reading(warnings=("a memory row will be remapped at the next reset",))
        return Reading()

    def _recovery_action(self) -> str:
        try:
            (field,) = pynvml.nvmlDeviceGetFieldValues(self._card, [_RECOVERY_FIELD])
        except pynvml.NVMLError as error:
            # Drivers from before this field may call it an invalid argument.
            if error.value in (*_ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT):
                return ""
            raise
        known = field.nvmlReturn == pynvml.NVML_SUCCESS
        return _RECOVERY_ACTIONS.get(field.value.uiVal, "") if known else ""

    def listen(self) -> None:
        """Start to record XIDs, where the card has such events."""
        with _translated():
            self._events = _optional(pynvml.nvmlEventSetCreate)
            try:
                if self._events is not None:
                    kind = pynvml.nvmlEventTypeXidCriticalError
                    pynvml.nvmlDeviceRegisterEvents(self._card, kind, self._events)
            except pynvml.NVMLError as error:
                if error.value not in _ABSENT:
                    raise
                self._free_events()

    @property
    def listening(self) -> bool:
        return self._events is not None

    def next_xid(self, seconds: float) -> int | None:
        with _translated():
            try:
                event = pynvml.nvmlEventSetWait(self._events, int(seconds * 1000))
            except pynvml.NVMLError as error:
                # Here "lost" may speak of any card. Whether it is this one, `examine` tells.
                if error.value in (pynvml.NVML_ERROR_TIMEOUT, pynvml.NVML_ERROR_GPU_IS_LOST):
                    return None
                raise
        is_xid = event.eventType == pynvml.nvmlEventTypeXidCriticalError
        return int(event.eventData) if is_xid else None

    def _free_events(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(events)
