"""What devwarden-isolation.service runs. With no order, it puts everything back and ends."""

import errno
import os
import sys
import time
from contextlib import suppress

from devwarden.proto import cpulist, isolation
from devwarden.proto.facts import Confined
from devwarden.proto.isolation import Order, Outcome
from devwarden.proto.settings import RUN_DIR
from devwarden.proto.text import printable
from devwarden.workers.cpu.isolation import cgroups, irqbalance, masks
from devwarden.workers.cpu.isolation.masks import Mask
from devwarden.workers.cpu.isolation.plan import Cpus, Undo, plan
from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import Tree

# The order is read every POLL seconds. The node is swept every SWEEP seconds, since IRQs, threads
# and pods come and go.
POLL, SWEEP = 0.5, 5.0
OWN_DIR, UNDO = "/run/devwarden-isolation", "undo.json"
# These errors mean that the kernel places that IRQ or thread itself.
_FIXED = errno.EIO, errno.EPERM, errno.EINVAL
_GONE = errno.ENOENT, errno.ESRCH, errno.ECONNREFUSED
_FINDERS = (
    *(masks.slices, irqbalance.masks, masks.irqs, masks.workqueues),
    *(masks.kernel_threads, masks.pause_containers),
)


class Isolation:
    """Compares the node with the order on each sweep, and corrects what differs."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._folder = tree, tree.path(OWN_DIR)
        self._undo = isolation.read(self._folder, UNDO, dict[str, Undo]) or {}
        # These containers have been checked, each with the cpuset that it had then.
        self._seen: set[tuple[str, Cpus]] = set()

    def sweep(self, order: Order) -> Outcome:
        online = cpulist.parse(sysfs.read(self._tree.path("/sys/devices/system/cpu/online")))
        exclusive, problems, fixed = frozenset(order.exclusive), [], []
        if exclusive >= online:
            problems.append("every online CPU is exclusive; leave one to the host")
            exclusive = frozenset()
        controllers = sysfs.read(self._tree.path(f"{cgroups.ROOT}/cgroup.controllers"))
        if (exclusive or order.confined.containers) and "cpuset" not in controllers:
            problems.append("no task is moved, as that takes cgroup v2 with its cpuset controller")
        found = (
            [m for find in _FINDERS for m in find(self._tree)] if exclusive or self._undo else []
        )
        for mask, cpus in self._plan(found, exclusive, online):
            try:
                mask.write(cpus)
            except OSError as error:
                if error.errno in _FIXED and mask.name[:4] == "IRQ ":
                    fixed.append(mask.name)
                elif error.errno not in _GONE:
                    where = cpulist.render(cpus)
                    problems.append(f"{mask.name} cannot be put on CPUs {where}: {error.strerror}")
        for mask in (mask for mask in found if mask.has_pods and exclusive):
            problems.append(f"{mask.name} is left as it is, since the kubelet's pods run in it")
        self._release(order.confined, online)
        if not (exclusive or problems):
            self._remember({})
        return Outcome(tuple(problems[:10]), tuple(fixed))

    def _plan(self, found: list[Mask], exclusive: Cpus, online: Cpus) -> list[tuple[Mask, Cpus]]:
        """Return the masks to write, after storing what it would take to undo them."""
        # An irqbalance that is late with one answer must not be forgotten.
        undo = {name: each for name, each in self._undo.items() if name.startswith("irqbalance")}
        changes = []
        for mask in found:
            # An IRQ that appeared after we changed the default mask starts out with our mask.
            inherited = self._undo.get(masks.NEW_IRQS) if mask.name[:4] == "IRQ " else None
            last = self._undo.get(mask.name, inherited)
            avoid = frozenset() if mask.has_pods else exclusive
            undo[mask.name], cpus = plan(last, mask.cpus, avoid, online)
            changes += [(mask, cpus)] if cpus else []
        self._remember(undo)
        return changes

    def _remember(self, undo: dict[str, Undo]) -> None:
        if undo != self._undo:
            isolation.write(self._folder, UNDO, undo)
            self._undo = undo

    def _release(self, confined: Confined, online: Cpus) -> None:
        """Clear the affinity that containers inherit from the runtime, unless they set one."""
        folders = cgroups.containers(self._tree.path(cgroups.ROOT)) if confined.containers else {}
        proc, seen, self._seen = self._tree.path("/proc"), self._seen, set()
        for container in folders.keys() & confined.containers:
            cpuset = cpulist.parse(sysfs.read(f"{folders[container]}/cpuset.cpus.effective"))
            self._seen.add((container, cpuset))
            threads, inherited = cgroups.threads(folders[container]), cpuset & confined.runtime_cpus
            masks_now = {cgroups.affinity(proc, tid) & online for tid in threads} - {frozenset()}
            if (container, cpuset) in seen or inherited == cpuset or masks_now != {inherited}:
                continue
            # A second pass catches threads started meanwhile. The cpuset still confines them.
            for tid in (tid for _ in range(2) for tid in cgroups.threads(folders[container])):
                with suppress(OSError):
                    os.sched_setaffinity(tid, range(cpulist.MAX_CPU + 1))


def main(root: str = "/") -> int:
    tree = Tree(root)
    os.makedirs(tree.path(OWN_DIR), exist_ok=True)
    folder, node = tree.path(RUN_DIR), Isolation(tree)
    last, due, said = Order(), 0.0, Outcome()
    while order := isolation.read(folder, isolation.ORDER, Order):
        if order != last or time.monotonic() >= due:
            outcome = node.sweep(order)
            if order.exclusive != last.exclusive:
                print(f"the host keeps off CPUs: {cpulist.render(order.exclusive) or 'none'}")
            _say(outcome, said)
            isolation.write(folder, isolation.OUTCOME, outcome)
            last, due, said = order, time.monotonic() + SWEEP, outcome
        time.sleep(POLL)
    _say(outcome := node.sweep(Order()), Outcome())
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, isolation.OUTCOME))
    return 1 if outcome.problems else 0


def _say(outcome: Outcome, said: Outcome) -> None:
    for problem in outcome.problems:
        if problem not in said.problems:
            print(f"<3>{printable(problem)}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
