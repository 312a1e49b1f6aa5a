"""Serves all the resources that are routed to DRA as one driver, with one pool."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from devwarden.proto.claims import AllocatedClaim, ClaimRef
from devwarden.proto.devices import DRA_PREFIX
from devwarden.proto.facts import PodAnswers, RuntimeCdi, Slices, SlicesPublished
from devwarden.proto.jobs import KUBE
from devwarden.proto.settings import Settings
from devwarden.proto.status import ClaimStatus, Latency, ResourceStatus
from devwarden.supervisor.inventory.allocations import Allocations
from devwarden.supervisor.inventory.claim import Claim
from devwarden.supervisor.inventory.inventory import Inventory
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.dra import health, preparing
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.dra.keeper import ClaimKeeper
from devwarden.supervisor.kubelet.dra.registration import Endpoint
from devwarden.supervisor.kubelet.dra.service import Backend, Service
from devwarden.supervisor.kubelet.dra.slices import Slicer
from devwarden.supervisor.kubelet.plugin_dir import PluginDir
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.placement.machine import Machine
from devwarden.supervisor.processes.unit_tree import UnitTree
from devwarden.supervisor.reconciler import Reconciler
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import StateFile

# Seconds that hardware waits for the slices to give it up, before it passes on all the same.
# Prepare would refuse it, so waiting only spares a pod that would then never start.
HANDOVER_LIMIT = 10.0
_NO_KUBECONFIG = (
    "pods still have claims, which cannot be prepared again without the API server; "
    "set [node] kubeconfig again until they have ended"
)


class DraFrontEnd:
    """The inventory's front end for DRA. Without [dra], it stays until the last claim has ended."""

    def __init__(
        self,
        inventory: Inventory,
        allocations: Allocations,
        file: StateFile[list[Claim]],
        folder: PluginDir,
        units: UnitTree,
        reconciler: Reconciler,
        machine: Callable[[], Machine],
        problems: Problems,
    ) -> None:
        self._inventory = inventory
        self._allocations = allocations
        self._units = units
        self._reconciler = reconciler
        self._machine = machine
        self._problems = problems
        self._loop = asyncio.get_running_loop()
        fetch = partial(units.ask, KUBE, {})
        self.keeper = ClaimKeeper(allocations, file, problems, fetch, reconciler.refresh)
        self._service = Service(Backend(self.keeper, fetch, self._decide))
        self._endpoint = Endpoint(self._service.handlers, folder, reconciler.refresh_soon)
        self._settings = Settings()
        self._slicer = Slicer()
        # None until every worker has reported. Part of the devices would look like a change.
        self._catalog: Catalog | None = None
        self._made_of: Machine | None = None
        self._offered: tuple[tuple[object, ...], Slices] | None = None
        self._offered_at = 0.0
        self._health_of: object = None

    def configure(self, settings: Settings) -> None:
        self._settings, self._service.pool = settings, settings.node.name
        self._service.run_dir = settings.paths.run_dir
        self.keeper.configure(settings)

    def publish(self, snapshots: Mapping[str, Snapshot]) -> None:
        claims, settings = self._allocations.claims, self._settings
        if self._catalog or self._reconciler.settled:
            self._take_devices(snapshots)
        if answers := self._units.fact(PodAnswers):
            self.keeper.pods_ended(answers.ended)
        self.keeper.refreshed()
        cut_off = claims and not settings.node.kubeconfig
        self._problems.set("kubeconfig", "dra", [_NO_KUBECONFIG] if cut_off else [])
        # Until the slices are empty the scheduler can still send a claim, which needs an answer.
        needed = settings.dra or claims or not self._in_effect
        self._endpoint.listen(settings.node.kubelet_root if needed else "")
        if not needed:
            self._service.refusals.clear()

    def in_effect(self, resource: str) -> bool:
        return self._in_effect or not resource.startswith(DRA_PREFIX)

    def slices(self) -> Slices | None:
        """None: whatever the API server has may stay."""
        return self._offered[1] if self._offered else None

    def registered(self, resources: Mapping[str, object]) -> int:
        return sum(name.startswith(DRA_PREFIX) for name in resources) * self._endpoint.registered

    def with_registration(self, status: ResourceStatus) -> ResourceStatus:
        if status.api != "dra":
            return status
        published = self._units.fact(SlicesPublished)
        refusal = self._catalog.refusals.get(status.name, "") if self._catalog else ""
        # What is only left for its claims offers nothing, and needs no more than the kubelet.
        why = self._endpoint.why_not() or (refusal or self._unpublished() if self._in_use else "")
        return replace(
            status,
            registered=not why,
            reason=why or status.reason,
            registrations=self._endpoint.registrations,
            lists_sent=published.serial if published else int(not why),
        )

    def with_refusal(self, status: ClaimStatus) -> ClaimStatus:
        return replace(status, reason=self._service.refusals.get(status.uid, ""))

    def latencies(self) -> tuple[Latency, ...]:
        return self._service.latencies

    def remove_socket(self) -> None:
        self._endpoint.unlink()

    @property
    def _in_use(self) -> bool:
        return bool(self._settings.dra and self._settings.dra.resources)

    @property
    def _in_effect(self) -> bool:
        wanted, published = self.slices(), self._units.fact(SlicesPublished)
        if not wanted or (published and published.serial == wanted.serial):
            return True
        return self._loop.time() > self._offered_at + HANDOVER_LIMIT

    def _objection(self) -> str:
        """Why a pod would start without its devices."""
        runtime = self._units.fact(RuntimeCdi)
        return (
            runtime.objection if runtime else "the container runtime has not said that it has CDI"
        )

    def _unpublished(self) -> str:
        waiting = "the API server does not have its ResourceSlices yet"
        return self._objection() or ("" if self._units.fact(SlicesPublished) else waiting)

    def _take_devices(self, snapshots: Mapping[str, Snapshot]) -> None:
        # The model is made anew only when a device has changed, and not for a grant.
        if (machine := self._machine()) is not self._made_of or not self._catalog:
            self._made_of, self._catalog = machine, Catalog(snapshots)
            refusals = (f"{name}: {why}" for name, why in self._catalog.refusals.items())
            self._problems.set("slices", "resource", refusals)
        catalog, claims = self._catalog, self._allocations.claims
        is_stale = self._inventory.renumbering.is_stale
        stale = [is_stale(d.kind, d.share, d.grant) for c in claims.values() for d in c.devices]
        if (catalog, stale, claims) != self._health_of:
            if self.keeper.renew(catalog, is_stale):
                self._reconciler.refresh_soon()
            self._health_of = catalog, stale, dict(claims)
            self._service.show(dict(health.of_claims(claims.values(), catalog)))
        # After a restart, the slices stay as they are until it is known that they can be honoured.
        if not self._in_use or (self._endpoint.registrations and self._units.fact(RuntimeCdi)):
            self._offer(catalog, machine, may=self._in_use and not self._objection())

    def _offer(self, catalog: Catalog, machine: Machine, *, may: bool) -> None:
        if self._offered and self._offered[0] == (catalog, may):
            return
        last, content = self.slices(), self._slicer.slices(catalog, machine) if may else ()
        if not last or last.slices != content:
            # A flapping port must not put the limit off for ever.
            published = self._units.fact(SlicesPublished)
            if not last or (published and published.serial == last.serial):
                self._offered_at = self._loop.time()
                self._loop.call_later(HANDOVER_LIMIT + 0.1, self._reconciler.refresh_soon)
            last = Slices(last.serial + 1 if last else 1, content)
        self._offered = (catalog, may), last

    def _decide(self, ref: ClaimRef, allocated: AllocatedClaim) -> Claim:
        # What has happened in the last moments must count.
        self._reconciler.refresh()
        if not self._catalog:
            raise Refusal("devwarden is still finding the node's devices")
        if self._in_use and (objection := self._objection()):
            raise Refusal(objection)
        record = self._allocations
        return preparing.prepare(ref, allocated, record.claims, self._catalog, record.boot_id)
