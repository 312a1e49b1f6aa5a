"""What `devwarden check` says about how well the exclusive CPUs are isolated."""

import os
from collections.abc import Iterable, Iterator, Sequence

from devwarden.proto import cpulist, isolation
from devwarden.proto.facts import Finding
from devwarden.proto.grouping import grouped
from devwarden.proto.isolation import Outcome
from devwarden.proto.kinds.cpu import CpuSpec
from devwarden.proto.text import first_few
from devwarden.workers.cpu.choice import options, reach
from devwarden.workers.cpu.isolation import cgroups, irqbalance, masks, partitions, power
from devwarden.workers.cpu.isolation.plan import Cpus
from devwarden.workers.cpu.poolfile import Pool
from devwarden.workers.cpu.topology import Topology
from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import Tree

_SUBJECT = "CPU isolation"


def findings(
    tree: Tree, config: CpuSpec, run_dir: str, pools: Sequence[Pool], topology: Topology
) -> Iterator[Finding]:
    tuned = options(pools, topology)
    for each in (*partitions.lacking(tree, tuned), *power.plan(tree, tuned, topology.online)[1]):
        yield Finding("warning", f"pool {each.pool}", each.wrong, each.fix)
    exclusive = frozenset(c for p in pools if p.role == "exclusive" for c in reach(p, topology))
    if exclusive:
        yield from _pools(pools, exclusive, topology)
        if os.path.isdir(tree.path("/proc/irq")):
            yield from _host(tree, config, run_dir, exclusive & topology.online, topology.online)


def _pools(pools: Sequence[Pool], exclusive: Cpus, topology: Topology) -> Iterator[Finding]:
    owners = {cpu: pool.name for pool in pools for cpu in reach(pool, topology)}
    for pool in (pool for pool in pools if pool.role == "exclusive"):
        subject, own = f"pool {pool.name}", reach(pool, topology)
        if 0 in own:
            wrong = "it sells CPU 0, where the kernel keeps timers and IRQs that cannot be moved"
            yield Finding(
                "warning", subject, wrong, "put CPU 0 and its sibling in the default pool"
            )
        siblings = {thread for cpu in own for thread in topology.info(cpu).siblings} - set(own)
        for name, theirs in sorted(grouped(siblings, lambda cpu: owners.get(cpu, "")).items()):
            other = f"pool {name}" if name else "the host"
            wrong = (
                f"it splits cores with {other}, which has their threads {cpulist.render(theirs)}"
            )
            yield Finding("warning", subject, wrong, "put all threads of a core in one pool")
    if topology.present <= exclusive:
        wrong = "every CPU is in an exclusive pool, so other containers must run on those too"
        yield Finding("warning", "CPU pools", wrong, "give a pool `default` some CPUs")


def _host(
    tree: Tree, config: CpuSpec, run_dir: str, exclusive: Cpus, online: Cpus
) -> Iterator[Finding]:
    def intruding(found: Iterable[masks.Mask]) -> list[masks.Mask]:
        return [mask for mask in found if mask.cpus & exclusive and mask.name not in left]

    outcome = isolation.read(run_dir, isolation.OUTCOME, Outcome) or Outcome()
    left = {*outcome.fixed, *outcome.permitted}
    isolated, rest = cpulist.render(exclusive), cpulist.render(online - exclusive)
    irqs = intruding(masks.irqs(tree))
    numbers = cpulist.render(mask.irq for mask in irqs if mask.irq is not None)
    interrupts = irqs and (f"IRQs {numbers}" if numbers else masks.NEW_IRQS)
    threads = {mask.name.split(" (")[0] for mask in intruding(masks.kernel_threads(tree))}
    pauses = len(intruding(masks.pause_containers(tree)))
    services = _listed("host services", _services(tree, exclusive))
    sandboxes = pauses and f"the pause containers of {pauses} pods"
    balanced = intruding(irqbalance.masks(tree)) and "what irqbalance places"
    workqueues = intruding(masks.workqueues(tree)) and "unbound workqueues"
    # Each pair names a kind of host work, and how to keep it off these CPUs by hand.
    kinds = (
        (services, f"boot with systemd.cpu_affinity={rest}"),
        (_listed("kernel threads", threads), f"boot with nohz_full={isolated}"),
        (sandboxes, f"start the runtime with CPUAffinity={rest}"),
        (interrupts, f"boot with irqaffinity={rest}"),
        (balanced, f"set IRQBALANCE_BANNED_CPULIST={isolated}"),
        (workqueues, f"boot with workqueue.unbound_cpus={rest}"),
    )
    found = [(what, by_hand) for what, by_hand in kinds if what]
    for what, by_hand in found:
        fix = f"set [cpu] isolate = true, or {by_hand}"
        if config.table.isolate:
            fix = f"start devwarden and {isolation.UNIT}.path, and see `devwarden status`"
        yield Finding("warning", _SUBJECT, f"{what} can run on exclusive CPUs", fix)
    if not found:
        yield Finding(
            "ok", _SUBJECT, f"nothing of the host's that can be moved is on CPUs {isolated}"
        )


def _services(tree: Tree, exclusive: Cpus) -> Iterator[str]:
    """Yield the services whose tasks' real affinity, however set, has an exclusive CPU."""
    proc = tree.path("/proc")
    for pid in filter(str.isdigit, sysfs.names(proc)):
        listing = sysfs.read(f"{proc}/{pid}/cgroup")
        if (cgroup := listing.rpartition(":")[2]) not in ("", "/") and cgroups.PODS not in listing:
            tasks = f"{proc}/{pid}/task"
            tids = map(int, sysfs.names(tasks))
            if any(cgroups.affinity(tasks, tid) & exclusive for tid in tids):
                yield os.path.basename(cgroup).removesuffix(".service")


def _listed(kind: str, found: Iterable[str]) -> str:
    names = sorted(set(found))
    return f"{kind} ({first_few(names, 6)})" if names else ""
