"""Judges how a container's devices lie, and whether they could have lain better."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, islice

from devwarden.proto.devices import Role
from devwarden.proto.status import Spread
from devwarden.supervisor.placement.machine import SWITCH, Machine, common_depth

# It maps each role to device keys.
Devices = Mapping[Role, Sequence[str]]
# This many sets of NUMA nodes of one size are tried. With up to ten nodes, that is all of them.
_SETS_TO_TRY = 256


def spread(machine: Machine, given: Devices) -> Spread:
    if len(machine.nodes(key for keys in given.values() for key in keys)) > 1:
        return "split"
    paths = [machine.paths[key] for key in (*given["gpu"], *given["hca"])]
    under_one = paths and all(common_depth(path, paths[0]) >= SWITCH for path in paths)
    return "switch" if under_one else "numa"


class Alignment:
    """Aligned: each GPU has an HCA in its home and CPUs on its NUMA node, on the fewest nodes."""

    def __init__(self, machine: Machine, given: Devices, everything: Devices) -> None:
        """`everything` has all the devices of the container's resources, free or not."""
        self._machine, self._given = machine, given
        self._nodes = sorted(machine.nodes(key for keys in everything.values() for key in keys))
        counts = range(1, len(self._nodes) + 1)
        # It is None if not even the empty machine has an aligned set of these sizes.
        self.fewest_nodes = self._fewest(everything, counts or [0])

    @property
    def is_met(self) -> bool:
        machine, given = self._machine, self._given
        with_hca = machine.areas(given["hca"])
        paired = not with_hca or all(machine.homes[key] in with_hca for key in given["gpu"])
        nodes = machine.nodes(key for keys in given.values() for key in keys)
        of_gpus, of_cpus = machine.nodes(given["gpu"]), machine.nodes(given["cpu"])
        # With fewer CPUs than nodes, not every node can have one.
        with_cpus = of_gpus.keys() <= of_cpus.keys() or of_cpus.total() < len(of_gpus)
        return paired and with_cpus and len(nodes) <= (self.fewest_nodes or 0)

    def was_possible(self, free: Devices) -> bool:
        return self.fewest_nodes is not None and self._fewest(free, [self.fewest_nodes]) is not None

    def _fewest(self, among: Devices, node_counts: Iterable[int]) -> int | None:
        """Return the first of these counts of NUMA nodes that can hold an aligned set."""
        machine, wanted = self._machine, {role: len(keys) for role, keys in self._given.items()}
        on_node = Counter((role, machine.places[k].numa) for role in among for k in among[role])
        with_hca = machine.areas(among["hca"])
        paired = Counter(
            (machine.places[key].numa, machine.homes[key])
            for key in among["gpu"]
            if machine.homes[key] in with_hca
        ).most_common()

        def holds(nodes: tuple[int | None, ...]) -> bool:
            if any(sum(on_node[role, node] for node in nodes) < wanted[role] for role in wanted):
                return False
            # Where each node can be given a CPU, only the GPUs of nodes that have one count.
            if wanted["cpu"] >= len(nodes) - 1 and not on_node["cpu", None]:
                nodes = tuple(node for node in nodes if node is None or on_node["cpu", node])
                if sum(on_node["gpu", node] for node in nodes) < wanted["gpu"]:
                    return False
            largest = [count for (node, _), count in paired if node in nodes][: wanted["hca"]]
            return not wanted["hca"] or sum(largest) >= wanted["gpu"]

        for count in node_counts:
            sets = islice(combinations(self._nodes, count), _SETS_TO_TRY)
            if any(holds((*nodes, None)) for nodes in sets):
                return count
        return None
