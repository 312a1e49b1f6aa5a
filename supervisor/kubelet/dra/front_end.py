"""Serves all the resources that are routed to DRA as one driver, with one pool."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from devwarden.proto.claims import CpuOffer, dropped_amounts
from devwarden.proto.devices import ResourceId
from devwarden.proto.facts import PodAnswers, RuntimeCdi, Slices, SlicesPublished
from devwarden.proto.jobs import KUBE
from devwarden.proto.settings import Dra, Settings
from devwarden.proto.status import ClaimStatus, Latency, ResourceStatus
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.events import ClaimRenewed
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.dra import decisions, health, slices
from devwarden.supervisor.kubelet.dra.catalog import Catalog
from devwarden.supervisor.kubelet.dra.prepare import Preparer
from devwarden.supervisor.kubelet.dra.registration import Endpoint
from devwarden.supervisor.kubelet.dra.service import Service
from devwarden.supervisor.kubelet.dra.spec_files import SpecFiles
from devwarden.supervisor.kubelet.dra.tracker import ClaimTracker
from devwarden.supervisor.kubelet.lazy_dra import DraParts
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.placement.machine import Machine

# Hardware waits this many seconds for the slices to give it up, and then passes on all the same.
# Prepare would refuse it, so waiting only spares a pod that would then never start.
HANDOVER_LIMIT = 10.0
_NO_KUBECONFIG = (
    "pods still have claims, which cannot be prepared again without the API server; "
    "set [node] kubeconfig again until they have ended"
)


class DraFrontEnd:
    """The front end for DRA. Without [dra], it stays registered until the last claim has ended."""

    def __init__(self, parts: DraParts) -> None:
        record, files, renumbering, folder, units, reports, machine, problems, schedule = parts
        self._record = record
        self._renumbering = renumbering
        self._units, self._reports = units, reports
        self._machine = machine
        self._problems = problems
        self._schedule = schedule
        self._loop = asyncio.get_running_loop()
        fetch = partial(units.ask, KUBE)
        self.tracker = ClaimTracker(record, fetch, problems, schedule)
        self._specs = SpecFiles(record, problems)
        self._preparer = Preparer(
            record, fetch, self._servable, files, self._specs, self.tracker, schedule
        )
        self._service = Service(self._preparer)
        self._endpoint = Endpoint(self._service.handlers, folder, schedule)
        self._settings = Settings()
        # It is None until every worker has reported, since a part would look like a change.
        self._catalog: Catalog | None = None
        self._made_of: Machine | None = None
        # These claims, by UID, were last checked against those devices, and had this health.
        self._checked: dict[str, Claim] = {}
        self._checked_against: object = None
        self._health: dict[str, dict[str, health.DeviceHealth]] = {}
        self._slices: Slices | None = None
        self._offered_at = 0.0
        # The slices were last worked out from these.
        self._sliced_for: object = None
        self._cpu_offers: dict[ResourceId, CpuOffer] = {}

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._service.configure(settings)
        self._specs.configure(settings.cdi.dir)
        self.tracker.configure(settings.node.kubelet_root)

    def revise(self, snapshots: Mapping[ResourceId, Snapshot]) -> list[ClaimRenewed]:
        """Bring the catalog up to date, and return the grants that the claims should have now."""
        if not (self._catalog or self._reports.settled):
            return []
        # The model of the machine is made anew only when a device has changed.
        machine, table = self._machine(), self._settings.dra or Dra()
        if machine is not self._made_of or not self._catalog or self._catalog.table != table:
            self._made_of, self._catalog = machine, Catalog(snapshots, table)
            refusals = (f"{name}: {why}" for name, why in self._catalog.refusals.items())
            self._problems.set("slices", "resource", refusals)
        return self._check_claims(self._catalog)

    def _check_claims(self, catalog: Catalog) -> list[ClaimRenewed]:
        """Check only the claims that have changed, unless a device has changed too."""
        claims, devices = self._record.claims, (catalog, self._renumbering.stamp)
        known = self._checked if devices == self._checked_against else {}
        self._checked, self._checked_against = dict(claims), devices
        due = {uid: claim for uid, claim in claims.items() if claim is not known.get(uid)}
        is_gone, is_stale = self._renumbering.is_gone, self._renumbering.is_stale_in_claim
        self._health = {
            uid: health.of_claim(claim, catalog, is_gone) if uid in due else self._health[uid]
            for uid, claim in claims.items()
        }
        return [decisions.renewal(claim, catalog, is_stale) for claim in due.values()]

    def publish(self, snapshots: Mapping[ResourceId, Snapshot]) -> None:
        claims, settings = self._record.claims, self._settings
        if self._catalog:
            self._specs.update()
            self._service.show(
                {name: h for own in self._health.values() for name, h in own.items()}
            )
            # After a reboot a device may still be on its way, and Prepare says what is missing.
            in_use = (claim for claim in claims.values() if claim.boot_id == self._record.boot_id)
            self._problems.set("stale claims", "dra", health.problems(in_use, self._catalog))
            self._publish_slices(self._catalog)
            self._note_cpu_offers(self._catalog)
        if answers := self._units.fact(PodAnswers):
            self.tracker.pods_ended(answers.ended)
        cut_off = claims and not settings.node.kubeconfig
        self._problems.set("kubeconfig", "dra", [_NO_KUBECONFIG] if cut_off else [])
        # Until the slices are empty the scheduler can still send a claim, which needs an answer.
        needed = settings.dra or claims or not self._in_effect
        self._endpoint.listen(settings.node.kubelet_root if needed else "")
        if not needed:
            self._preparer.refusals.clear()

    def in_effect(self, resource: ResourceId) -> bool:
        return self._in_effect or resource.api != "dra"

    def facts(self, topics: set[str]) -> Iterator[Slices]:
        """Yield the slices. While there are none, whatever the API server has may stay."""
        if self._slices:
            yield self._slices

    def registered(self, resources: Iterable[ResourceId]) -> int:
        return sum(each.api == "dra" for each in resources) * self._endpoint.registered

    def with_registration(self, status: ResourceStatus) -> ResourceStatus:
        if status.api != "dra":
            return status
        published = self._units.fact(SlicesPublished)
        refusal = (
            self._catalog.refusals.get(ResourceId.parse(status.name), "") if self._catalog else ""
        )
        # What is only left for its claims offers nothing, and needs no more than the kubelet.
        why = self._endpoint.why_not() or (refusal or self._unpublished() if self._in_use else "")
        return replace(
            status,
            registered=not why,
            reason=why or status.reason,
            registrations=self._endpoint.registrations,
            lists_sent=published.serial if published else int(not why),
            cpus=self._cpu_offers.get(ResourceId.parse(status.name)),
        )

    def with_refusal(self, status: ClaimStatus) -> ClaimStatus:
        return replace(status, reason=self._preparer.refusals.get(status.uid, ""))

    def latencies(self) -> tuple[Latency, ...]:
        return self._service.latencies

    def remove_socket(self) -> None:
        self._endpoint.unlink()

    @property
    def _in_use(self) -> bool:
        return bool(self._settings.dra and self._settings.dra.resources)

    @property
    def _in_effect(self) -> bool:
        wanted, published = self._slices, self._units.fact(SlicesPublished)
        if not wanted or (published and published.serial == wanted.serial):
            return True
        return self._loop.time() > self._offered_at + HANDOVER_LIMIT

    def _objection(self) -> str:
        """Return why a pod would start without its devices."""
        runtime = self._units.fact(RuntimeCdi)
        return (
            runtime.objection if runtime else "the container runtime has not said that it has CDI"
        )

    def _unpublished(self) -> str:
        waiting = "the API server does not have its ResourceSlices yet"
        return self._objection() or ("" if self._units.fact(SlicesPublished) else waiting)

    def _publish_slices(self, catalog: Catalog) -> None:
        # After a restart, the slices stay as they are until it is known that they can be honoured.
        if self._in_use and not (self._endpoint.registrations and self._units.fact(RuntimeCdi)):
            return
        may = self._in_use and not self._objection()
        held = slices.held_names(self._record.claims.values())
        if self._sliced_for == (catalog, may, held):
            return
        self._sliced_for, last = (catalog, may, held), self._slices
        content = slices.of_catalog(catalog, self._machine(), held) if may else Slices(0, ())
        if not last or replace(last, serial=0) != content:
            # A flapping port must not put the limit off for ever.
            published = self._units.fact(SlicesPublished)
            if not last or (published and published.serial == last.serial):
                self._offered_at = self._loop.time()
                self._loop.call_later(HANDOVER_LIMIT + 0.1, self._schedule.soon)
            self._slices = replace(content, serial=last.serial + 1 if last else 1)

    def _note_cpu_offers(self, catalog: Catalog) -> None:
        published, block = self._units.fact(SlicesPublished), catalog.table.cpu_block
        drops = bool(published and published.drops_amounts)
        self._cpu_offers = catalog.cpu_offers(drops_amounts=drops)
        problems = [
            f"{resource} has no {block} CPUs in whole cores on one NUMA node, so none is "
            "offered; change [dra] cpu_block"
            for resource, offer in self._cpu_offers.items()
            if offer.form == "blocks" and not offer.per_node
        ]
        self._problems.set("cpus", "dra", [dropped_amounts(block) * drops, *problems])

    def _servable(self) -> Catalog:
        if not self._catalog:
            raise Refusal("devwarden is still finding the node's devices")
        if self._in_use and (objection := self._objection()):
            raise Refusal(objection)
        return self._catalog
