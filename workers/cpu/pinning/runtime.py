"""Chooses between NRI and CRI, anew on every poll: a runtime can restart with other settings."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from devwarden.proto.facts import KubeletPods
from devwarden.workers.cpu.pinning.endpoints import Endpoints
from devwarden.workers.cpu.pinning.nri import Nri, deadlock_risk
from devwarden.workers.cpu.pinning.plan import Container, Limits
from devwarden.workers.cpu.pinning.spec import NO_SUCH_CONTAINER
from devwarden.workers.cpu.pinning.stops import Stops
from devwarden.workers.host.sockets import dial, first_listening, peer_pid
from devwarden.workers.runtime.base import Worker

if TYPE_CHECKING:
    from devwarden.workers.cpu.pinning.cri import CriPinner

# Wait this many seconds for CRI: a starting runtime can open NRI's socket before CRI answers.
_CRI_GRACE = 2.0
# A CRI call may take this many seconds while NRI may be waiting for us. NRI waits two seconds.
_BRIEF = 0.5
# Limits are read again after this many intervals, as CRI does not announce others' changes.
_REREAD_EVERY = 60


class RuntimeClient:
    """NRI pins new containers, and CRI moves running ones. Without NRI, CRI does both."""

    def __init__(
        self,
        worker: Worker[Any],
        endpoints: Endpoints,
        decide: Callable[[Collection[Container]], Mapping[str, Limits]],
    ) -> None:
        self.endpoints = endpoints
        self.stops = Stops(endpoints.log_file, worker.tree.real)
        self._worker = worker
        self.nri = Nri(worker, endpoints.nri, decide, self.moving) if endpoints.nri else None
        self._cri: CriPinner | None = None
        # This is when NRI was first found listening since we last registered.
        self._nri_seen_at = math.inf
        self.refusals: dict[str, str] = {}
        # These CRI sockets do not know NRI's containers, and so belong to another runtime.
        self._foreign: set[str] = set()
        # These say why a runtime that listens is of no use, and why its NRI is not used.
        self.trouble = self.why_no_nri = ""

    def moving(self) -> Mapping[str, Limits]:
        """Return the changes that are on their way through CRI, by container ID."""
        return {id: change for id, (change, _) in self._cri.updates.items()} if self._cri else {}

    def poll(self) -> "Nri | CriPinner | None":
        """Return the method that works at present, with its containers up to date."""
        self.trouble = self.why_no_nri = ""
        if nri := self.nri:
            nri.poll()
            self.trouble = nri.trouble
            if nri.ready:
                self._collect_moves(nri)
                if not self.moving():
                    self._drop_cri()
                return nri
            self._foreign.clear()
        cri = self._poll_cri()
        if nri and not nri.connected:
            self._register(nri, cri)
        nri_expected = nri and (nri.connected or self.why_no_nri or self.stops.pods_wanted_after)
        return cri if cri and cri.ready and (nri_expected or not self.endpoints.nri_only) else None

    def apply(self, changes: Mapping[str, Limits]) -> Mapping[str, Limits]:
        """Move running containers. Return the changes that were tried."""
        if not changes:
            return {}
        if not self._cri and (cri := self._dial_cri()):
            cri.fetch_version(_BRIEF)
            if not cri.connected:
                self._drop_cri()
        if self._cri:
            return self._cri.apply(changes)
        # With no CRI, only the answer to a new connection's listing can move a container.
        nri = self.nri
        safe = nri and nri.may_register and self._check_for_stops(nri.containers)
        return changes if nri and safe and nri.register(with_moves=True) else {}

    def close(self) -> None:
        self._drop_cri()
        self.stops.forget()
        if self.nri:
            self.nri.close()

    def _poll_cri(self) -> "CriPinner | None":
        if not (cri := self._cri or self._dial_cri()):
            return None
        self._collect_moves(cri)
        cri.poll(_BRIEF if self.nri and self.nri.connected else self._worker.host.deadline / 2)
        self.trouble = cri.trouble or self.trouble
        if not cri.connected:
            if cri.version:
                self._nri_seen_at = math.inf  # The runtime has gone, and the next may have no NRI.
            self._drop_cri()
        return self._cri

    def _collect_moves(self, method: "Nri | CriPinner") -> None:
        if not (cri := self._cri):
            return
        for id, change, refusal in cri.finished():
            self.refusals[id] = refusal
            if refusal == NO_SUCH_CONTAINER and method is self.nri and id in method.containers:
                self._foreign.add(cri.path)
            if id in method.containers and not refusal:
                method.containers[id] = method.containers[id].moved(change)
        self.refusals = {i: r for i, r in self.refusals.items() if r and i in method.containers}

    def _register(self, nri: Nri, cri: "CriPinner | None") -> None:
        """Register with NRI, unless that could stall the runtime."""
        if not nri.may_register or (cri and cri.trouble):
            return
        running = {i: c for i, c in cri.containers.items() if c.started} if cri else None
        risk = deadlock_risk(cri.version) if cri and not self.endpoints.nri_only else ""
        if risk or running or running is None:
            if not self._nri_listens():
                self.stops.forget()
                return
            if not cri and self.endpoints.cri and time.monotonic() < self._nri_seen_at + _CRI_GRACE:
                return self._worker.probe_within(_CRI_GRACE / 4)
            if risk or not self._check_for_stops(running):
                self.why_no_nri = risk or self.why_no_nri
                return
        self.stops.forget()
        self._nri_seen_at = math.inf
        nri.register(with_moves=not cri)

    def _check_for_stops(self, running: Mapping[str, Container] | None) -> bool:
        """Return whether it is safe to register now, and note the reason if it is not."""
        until = self.stops.objection(running, self._worker.fact(KubeletPods))
        self.why_no_nri = f"registering with NRI waits until {until}" if until else ""
        return until == ""

    def _nri_listens(self) -> bool:
        """Check that NRI listens, but once only: it logs each connection that never registers."""
        if self._nri_seen_at == math.inf and first_listening((self.endpoints.nri,)):
            self._nri_seen_at = time.monotonic()
        return self._nri_seen_at < math.inf

    def _drop_cri(self) -> None:
        if self._cri:
            self._cri.close()
        self._cri = None

    def _dial_cri(self) -> "CriPinner | None":
        if path := first_listening(tuple(p for p in self.endpoints.cri if p not in self._foreign)):
            from devwarden.workers.cpu.pinning.cri import CriPinner

            self._cri = CriPinner(path, self._worker.host.interval * _REREAD_EVERY)
            if self._worker.tree.real and (link := dial(path)):
                with link:
                    self._cri.runtime_pid = peer_pid(link)
        return self._cri
