"""An allocation passes through these states, and the record keeps a row for each."""

import math
from enum import Enum, auto

from msgspec import Struct

from devwarden.supervisor.allocations.allocation import Allocation


class State(Enum):
    """A state says what is known of a holder. Every state but RELEASED withholds the hardware."""

    # The holder runs, or nothing has said otherwise.
    HELD = auto()
    # PodResources left it out, as it does an init container, so only the checkpoint can end it.
    UNLISTED = auto()
    # The holder has gone, but a container may still run on the hardware.
    ENDED = auto()
    # The hardware is free. The row stays so that a stale checkpoint cannot bring it back.
    RELEASED = auto()
    # It is a part of a claim, and ends when the claim does.
    CLAIMED = auto()


class Row(Struct):
    """A row has one allocation and its state. Only the allocation is stored."""

    allocation: Allocation
    state: State = State.HELD
    # This daemon last granted the IDs at this time.
    granted_at: float = -math.inf
    # A kubelet that has restarted in this boot has yet to admit the holder again.
    readmitting: bool = False
    # PodResources first showed the holder at this time, under a kubelet that had not admitted it.
    shown_at: float | None = None
