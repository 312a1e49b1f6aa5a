"""Where each container belongs: pure functions of the pools, the grants and what is running."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import asdict, replace

from devwarden.proto import cpulist
from devwarden.workers.cpu.pinning.grants import Entitlement, Grants
from devwarden.workers.cpu.pinning.spec import PinningSpec

# These are the kernel's default CFS period and its smallest quota, in microseconds.
DEFAULT_PERIOD = 100_000
MIN_QUOTA = 1_000
# This lifts a quota. In an update, 0 would leave it as it is.
NO_QUOTA = -1


class Limits(Struct, frozen=True):
    """Empty `cpus` means all CPUs, and a quota or period of 0 or less is not set."""

    cpus: frozenset[int] = frozenset()
    quota: int = 0
    period: int = 0
    # Its memory comes from these NUMA nodes. An empty set means all of them.
    mems: frozenset[int] = frozenset()


class Container(Struct, frozen=True):
    """Describes a container that has been created and has not ended."""

    id: str
    pod_uid: str
    name: str
    # This is "namespace/pod", for messages.
    pod: str
    limits: Limits = Limits()
    # containerd takes an update to a container that is starting, and then does not apply it.
    started: bool = True
    # This is False from when `limits` are sent until the runtime shows them.
    confirmed: bool = True
    # We saw it being created, so it has had no time to fill its memory.
    new: bool = False
    # A hook clears the affinity that it inherits from the runtime: see inheritance.py.
    has_hook: bool = False

    def moved(self, change: Limits, *, confirmed: bool = True) -> "Container":
        """Return the container after an update, which leaves alone what it does not set."""
        limits = replace(self.limits, **{name: its for name, its in asdict(change).items() if its})
        return replace(self, limits=limits, confirmed=confirmed)

    def __str__(self) -> str:
        return f"{self.pod}/{self.name}"


class PinningPlan(Struct, frozen=True):
    # This gives the limits to set, by ID, for each container that is not yet where it belongs.
    # The CPUs are always given, and the rest only when it must change.
    changes: dict[str, Limits]
    # The containers hold these exclusive CPUs, online or not.
    held: frozenset[int]
    problems: tuple[str, ...]


def plan(
    spec: PinningSpec, online: frozenset[int], grants: Grants, containers: Collection[Container]
) -> PinningPlan:
    granted = {c.id: grants.get((c.pod_uid, c.name), Entitlement()) for c in containers}
    held = frozenset[int]().union(*(grant.exclusive for grant in granted.values()))
    free = online - held
    shared, default = free.intersection(spec.shared), free.intersection(spec.default)
    reserved = held.union(spec.exclusive)
    unreserved = online - reserved
    # Left with only offline CPUs, a container would run on all others, exclusive ones included.
    fallback = default or unreserved or free or online

    changes, problems = {}, []
    for container in containers:
        grant = granted[container.id]
        if grant.exclusive or grant.shared_units:
            cpus = grant.exclusive & online | (shared if grant.shared_units else frozenset())
            if not cpus:
                problems.append(_stranded(f"{container}", _source(spec, grant), fallback))
        elif spec.default:
            cpus = default
        elif reserved:
            cpus = unreserved
        elif container.limits.cpus:
            cpus = online  # It still has the CPUs of a pool file that has changed since.
        else:
            continue
        cpus = cpus or fallback
        quota, period = _quota(spec, grant, cpus, container.limits)
        if cpus != container.limits.cpus or quota or not container.confirmed:
            if grant.update_breaks_gpu and container.started:
                left = f"is not moved to CPUs {cpulist.render(cpus)}"
                if quota and cpus == container.limits.cpus:
                    left = "keeps its CFS quota"
                problems.append(
                    f"{container} {left}: its grant lacks device nodes, so an update "
                    "could cut it off from its GPU; re-create its pod"
                )
            else:
                mems = _mems(grant, container, spec)
                changes[container.id] = Limits(cpus, quota, period, mems)
    if spec.default and not default:
        problems.append(_stranded("every other container", "the default pool", fallback))
    elif not spec.default and not unreserved:
        problems.append(_stranded("every other container", "the rest of the machine", fallback))
    return PinningPlan(changes, held, tuple(sorted(problems)))


def _quota(
    spec: PinningSpec, grant: Entitlement, cpus: frozenset[int], now: Limits
) -> tuple[int, int]:
    """Return the quota and period to set, or zeros. A container's own lower quota is kept."""
    period = now.period or DEFAULT_PERIOD
    of_units = max(MIN_QUOTA, grant.shared_units * period // spec.config.table.units_per_cpu)
    if grant.shared_units and not grant.exclusive:
        return (0, 0) if 0 < now.quota <= of_units else (of_units, period)
    if cpus <= grant.exclusive and not grant.shared_units:
        # On CPUs of its own, a quota protects nobody, and stalls a thread that polls.
        return (NO_QUOTA, period) if now.quota > 0 else (0, 0)
    own = grant.exclusive or (now.cpus if now.cpus.issubset(spec.exclusive) else ())
    if now.quota < 0 and own:
        # It lost its quota on CPUs of its own, and now shares others. The runtime has forgotten
        # that quota, so it gets as much time as its own CPUs gave it.
        return len(own) * period + (of_units if grant.shared_units else 0), period
    return 0, 0


def _mems(grant: Entitlement, container: Container, spec: PinningSpec) -> frozenset[int]:
    """Return NUMA nodes for a new container only: moving memory in use can stall or kill one."""
    if not container.new or container.limits.cpus or container.limits.mems:
        return frozenset()
    found = {cpu: node for cpu, node in spec.nodes if cpu in grant.exclusive}
    if not found or len(found) < len(grant.exclusive):
        return frozenset()
    # On Grace a GPU's memory is a node with no CPUs, and CUDA can use only nodes in the cpuset.
    return frozenset((*found.values(), *spec.cpuless_nodes))


def _source(spec: PinningSpec, grant: Entitlement) -> str:
    if grant.exclusive:
        return f"its exclusive set ({cpulist.render(grant.exclusive)})"
    return spec.shared_resource or "the shared pool"


def _stranded(who: str, source: str, fallback: frozenset[int]) -> str:
    return (
        f"{who} runs on CPUs {cpulist.render(fallback)}, because {source} has no CPU that is "
        "online and free; bring one online, or correct the pool file"
    )
