"""Chooses between NRI and CRI, anew on every poll: a runtime can restart with other settings."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from devwarden.workers.cpu.pinning.endpoints import Endpoints, first_listening
from devwarden.workers.cpu.pinning.nri import Nri
from devwarden.workers.cpu.pinning.plan import Container, Limits
from devwarden.workers.runtime.base import Worker

if TYPE_CHECKING:
    from devwarden.workers.cpu.pinning.cri import Cri

# containerd opens its CRI socket a moment before NRI's, and gRPC, once loaded, stays in memory.
_NRI_HEAD_START = 3.0
# In intervals. CRI does not announce that a container's limits were changed by someone else.
_REREAD_EVERY = 60


class Runtime:
    """Keeps the best method of pinning connected: NRI, or else CRI."""

    def __init__(
        self,
        worker: Worker[Any],
        endpoints: Endpoints,
        decide: Callable[[Collection[Container]], Mapping[str, Limits]],
    ) -> None:
        self.endpoints = endpoints
        self._worker = worker
        self._nri = Nri(worker, endpoints.nri, decide) if endpoints.nri else None
        self._cri: Cri | None = None
        # Why a runtime that listens is of no use.
        self.trouble = ""

    def poll(self) -> "Nri | Cri | None":
        """The method that works at present, with its containers up to date."""
        self.trouble = ""
        if nri := self._nri:
            nri.poll()
            self.trouble = nri.trouble
            if nri.connected:
                # Never both: the runtime would hold a CRI update to ask this very worker about it.
                self._drop_cri()
                return nri if nri.ready else None
        if not (cri := self._cri or self._dial_cri()):
            return None
        cri.poll(self._worker.host.deadline / 2)
        self.trouble = cri.trouble or self.trouble
        if not cri.connected:
            self._drop_cri()
        return cri if cri.ready else None

    def close(self) -> None:
        self._drop_cri()
        if self._nri:
            self._nri.close()

    def _drop_cri(self) -> None:
        if self._cri:
            self._cri.close()
        self._cri = None

    def _dial_cri(self) -> "Cri | None":
        path = first_listening(self.endpoints.cri)
        if path and not (self._nri and _is_new(path)):
            from devwarden.workers.cpu.pinning.cri import Cri

            self._cri = Cri(path, self._worker.host.interval * _REREAD_EVERY)
        return self._cri


def _is_new(path: str) -> bool:
    try:
        return abs(time.time() - os.stat(path).st_mtime) < _NRI_HEAD_START
    except OSError:
        return True
