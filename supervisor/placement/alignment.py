"""Judges how a container's devices lie, and whether they could have lain better."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, islice

from devwarden.proto.devices import Role
from devwarden.proto.status import Spread
from devwarden.supervisor.placement.machine import SWITCH, Area, Machine, common_depth, home

# Device keys, by role.
Devices = Mapping[Role, Sequence[str]]
# Of the sets of NUMA nodes of one size. With up to ten nodes, that is all of them.
_SETS_TO_TRY = 256


def spread(machine: Machine, given: Devices) -> Spread:
    if len(machine.nodes(key for keys in given.values() for key in keys)) > 1:
        return "split"
    paths = [machine.paths[key] for key in (*given["gpu"], *given["hca"])]
    under_one = paths and all(common_depth(path, paths[0]) >= SWITCH for path in paths)
    return "switch" if under_one else "numa"


class Alignment:
    """Aligned: each GPU has an HCA in its home, and all lie on the fewest NUMA nodes."""

    def __init__(self, machine: Machine, given: Devices, everything: Devices) -> None:
        """`everything` has all the devices of the container's resources, free or not."""
        self._machine, self._given = machine, given
        with_hca = machine.areas(everything["hca"])
        self._homes = {key: home(machine.paths[key], with_hca) for key in everything["gpu"]}
        self._nodes = sorted(machine.nodes(key for keys in everything.values() for key in keys))
        counts = range(1, len(self._nodes) + 1)
        # None: not even the empty machine has an aligned set of these sizes.
        self.fewest_nodes = next((n for n in counts or [0] if self._exists(everything, n)), None)

    @property
    def is_met(self) -> bool:
        machine, given = self._machine, self._given
        with_hca = machine.areas(given["hca"])
        paired = not with_hca or all(self._homes[key] in with_hca for key in given["gpu"])
        nodes = machine.nodes(key for keys in given.values() for key in keys)
        return paired and len(nodes) <= (self.fewest_nodes or 0)

    def was_possible(self, free: Devices) -> bool:
        return self.fewest_nodes is not None and self._exists(free, self.fewest_nodes)

    def _exists(self, among: Devices, node_count: int) -> bool:
        places, given = self._machine.places, self._given
        by_node: dict[tuple[Role, int | None], list[str]] = {}
        for role, keys in among.items():
            for key in keys:
                by_node.setdefault((role, places[key].numa), []).append(key)
        for nodes in islice(combinations(self._nodes, node_count), _SETS_TO_TRY):
            here = {
                role: [key for node in (*nodes, None) for key in by_node.get((role, node), ())]
                for role in given
            }
            if all(len(here[role]) >= len(given[role]) for role in given) and self._pairs_up(here):
                return True
        return False

    def _pairs_up(self, among: Devices) -> bool:
        if not (hcas := len(self._given["hca"])):
            return True
        with_hca = self._machine.areas(among["hca"])
        homes = Counter[Area](self._homes[k] for k in among["gpu"] if self._homes[k] in with_hca)
        return sum(count for _, count in homes.most_common(hcas)) >= len(self._given["gpu"])
