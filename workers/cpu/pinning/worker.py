"""The pinning worker: each probe compares the containers with the plan, and corrects them."""

import os
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.claims import state_stamp
from devwarden.proto.facts import Confined, Dedicated, Granted, Occupied, PodsWanted, ReservedCpus
from devwarden.proto.files import checkpoint
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import of_kind
from devwarden.workers.cpu.pinning import cpu_manager, dedicated, inheritance
from devwarden.workers.cpu.pinning.endpoints import endpoints
from devwarden.workers.cpu.pinning.grants import Grants, entitlements
from devwarden.workers.cpu.pinning.nri import Nri
from devwarden.workers.cpu.pinning.plan import Container, Limits, PinningPlan, plan
from devwarden.workers.cpu.pinning.retries import Retries
from devwarden.workers.cpu.pinning.runtime import RuntimeClient
from devwarden.workers.cpu.pinning.spec import PinningSpec
from devwarden.workers.host import sysfs
from devwarden.workers.host.events import FolderWatch, on_uevent
from devwarden.workers.runtime.base import Worker, recall

if TYPE_CHECKING:
    from devwarden.workers.cpu.pinning.cri import CriPinner

# The kubelet links a container's log here as soon as it has started it.
_CONTAINER_LOGS = "/var/log/containers"
# Without that folder, CRI is polled this often, in seconds, so a start is seen within a second.
_CRI_PERIOD = 0.5
# The runtime may be absent for this many deadlines unreported, since devwarden starts before it.
_RUNTIME_GRACE = 6
# Wait this many seconds for the record of allocations. The runtime waits two for our answer.
_RECORD_DELAY = 1.0


class Memo(Struct, frozen=True):
    """Holds what is known of the running containers while the runtime cannot be asked.

    This is a stored format. Earlier releases stored only the list that is `held` here.
    """

    held: tuple[int, ...]
    dedicated: Dedicated = Dedicated()


class PinningWorker(Worker[PinningSpec]):
    """Keeps every container on the CPUs that it was granted, or on the default pool."""

    niceness = 0  # Containers wait for this worker.

    def __init__(self, host: Host, spec: PinningSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, Memo) or Memo(recall(memo, tuple[int, ...]) or ())
        self._held, self._dedicated = frozenset(last.held), last.dedicated
        self._confined = Confined()
        self._waited_in_vain_for: object = None
        self._logs = FolderWatch(self)
        self._set_up()
        on_uevent(self, lambda event: event.get("SUBSYSTEM") == "cpu")

    def _set_up(self) -> None:
        allowed = endpoints(self.spec.config.table, self.tree.real)
        self._runtime = RuntimeClient(self, allowed, self._changes)
        self._retries = Retries(self.host.interval)
        self._answered_at = time.monotonic()

    def reconfigure(self, spec: PinningSpec) -> None:
        self.spec = spec
        if endpoints(spec.config.table, self.tree.real) != self._runtime.endpoints:
            self._runtime.close()
            self._set_up()

    def probe(self) -> Report:
        root = self.spec.config.node.kubelet_root
        if conflict := cpu_manager.conflict(cpu_manager.policy(root)):
            self._runtime.close()
            self._held, self._answered_at = frozenset(), time.monotonic()
            self._confined, self._dedicated = Confined(), Dedicated()
            return self._report("not pinning", [f"{conflict}; {cpu_manager.remedy(root)}"])

        runtime = self._runtime
        method = runtime.poll()
        note, problems = "waiting for the container runtime", []
        if method:
            note, problems = f"pinning through {method.describe()}", self._reconcile(method)
        if no_nri := runtime.why_no_nri or (runtime.nri and runtime.nri.trouble):
            note += f"; {no_nri}"
        if method and not method.trouble:
            self._answered_at = time.monotonic()
        elif time.monotonic() - self._answered_at > self.host.deadline * _RUNTIME_GRACE:
            why = runtime.trouble or runtime.why_no_nri or "no container runtime answers"
            problems.append(f"containers are not pinned: {why}; {runtime.endpoints.advice()}")
        return self._report(note, problems)

    def _reconcile(self, method: "Nri | CriPinner") -> list[str]:
        containers = method.containers.values()
        wanted, grants = self._plan(containers)
        now = time.monotonic()
        self._held = wanted.held
        runtime_cpus = inheritance.cpus_of(method.runtime_pid)
        self._confined = inheritance.confined(containers, runtime_cpus)
        changes = {id: each for id, each in wanted.changes.items() if method.containers[id].started}
        self._retries.sent(self._runtime.apply(self._retries.due(changes, now)), now)
        if isinstance(method, Nri) and not changes:
            self._runtime.stops.forget()
        if self._runtime.moving():
            self.probe_within(0.05)
        if not isinstance(method, Nri):
            logs = self.tree.path(_CONTAINER_LOGS)
            self._logs.add([logs])
            if not os.path.isdir(logs):
                self.probe_within(_CRI_PERIOD)
        problems = list(wanted.problems)
        if grants is not None:
            unbalanced, last = self.spec.unbalanced, self._dedicated
            self._dedicated, unmet = dedicated.needs(containers, grants, unbalanced, last)
            problems += unmet
        for id in self._retries.stuck():
            why = self._runtime.refusals.get(id, "it gives no reason")
            problems.append(
                f"the runtime does not move {method.containers[id]} to CPUs "
                f"{cpulist.render(changes[id].cpus)} ({why}); see its log, "
                "and check that the cpuset controller is enabled"
            )
        return problems

    def _changes(self, containers: Collection[Container]) -> dict[str, Limits]:
        return self._plan(containers)[0].changes

    def _plan(self, containers: Collection[Container]) -> tuple[PinningPlan, Grants | None]:
        """Return the plan and the grants, which are None until the record knows who holds what."""
        granted = self._catch_up()
        if not granted or granted.holdings is None:
            return PinningPlan({}, self._held, ()), None
        grants = entitlements(granted.holdings, self.spec.config.table)
        path = self.tree.path("/sys/devices/system/cpu/online")
        if not (online := cpulist.parse(sysfs.read(path))):
            wrong = f"{path} cannot be read; mount sysfs there"
            return PinningPlan({}, self._held, (wrong,)), grants
        held = frozenset[int]().union(*(grant.exclusive for grant in grants.values()))
        drained = self.drained()
        # Use the shared CPUs that a new grant would name. If none is left, use the whole pool.
        shared = tuple(c for c in self.spec.shared if c not in held and f"cpu{c}" not in drained)
        spec = self._with_memory(replace(self.spec, shared=shared or self.spec.shared))
        # A running container that may have CPUs from a claim is not moved until that is known.
        known = [c for c in containers if not (c.started and c.pod_uid in granted.undecided_pods)]
        return plan(spec, online, grants, known), grants

    def _with_memory(self, spec: PinningSpec) -> PinningSpec:
        """Name only the NUMA nodes that have memory now. A container cannot start on any other."""
        if not spec.nodes:
            return spec
        usable = cpulist.parse(sysfs.read(self.tree.path("/sys/devices/system/node/has_memory")))
        nodes = tuple((cpu, node) for cpu, node in spec.nodes if node in usable)
        cpuless = usable.difference(node for _, node in spec.nodes)
        return replace(spec, nodes=nodes, cpuless_nodes=tuple(sorted(cpuless)))

    def _catch_up(self) -> Granted | None:
        """Wait briefly for the record to catch up: NRI can ask about a pod just admitted."""
        config, until = self.spec.config, time.monotonic() + _RECORD_DELAY
        while True:
            granted = self.fact(Granted)
            # These are the versions of the kubelet's device checkpoint and of its DRA state.
            with_claims = granted and granted.claims_stamp is not None
            of_claims = state_stamp(config.node.kubelet_root) if with_claims else None
            stamps = checkpoint.stamp(config.plugin_dir), of_claims
            taken_in = granted and (granted.stamp, granted.claims_stamp)
            if stamps in (taken_in, self._waited_in_vain_for):
                return granted
            if time.monotonic() >= until:
                # Stop waiting. The next facts trigger a probe, which corrects the container.
                self._waited_in_vain_for = stamps
            self.receive_facts(until - time.monotonic())

    def _report(self, note: str, problems: list[str]) -> Report:
        held = tuple(sorted(self._held))
        return Report(
            note=note,
            problems=of_kind("pinning", problems),
            facts=(
                self._confined,
                self._dedicated,
                Occupied(tuple(f"cpu{cpu}" for cpu in held)),
                ReservedCpus(held),
                PodsWanted(self._runtime.stops.pods_wanted_after),
            ),
            memo=Memo(held, self._dedicated),
        )
