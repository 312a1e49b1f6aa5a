"""A container's first resource goes where the others have room, and those follow it.

The kubelet asks about one resource at a time, in any order, and never says what else the container
wants. So the first resource is placed for the GPUs that the container would probably get.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from devwarden.proto.devices import ROLES, Role
from devwarden.proto.grouping import grouped
from devwarden.supervisor.placement import gpus
from devwarden.supervisor.placement.gpus import Context
from devwarden.supervisor.placement.machine import Area, Machine, Rank, areas_of, common_depth
from devwarden.supervisor.placement.policies import Candidate, nearest
from devwarden.supervisor.placement.room import FreeDevices


def _keys(candidates: Sequence[Candidate]) -> list[str]:
    return [candidate.device.key for candidate in candidates]


class Joint:
    """This class chooses one container's devices of one role."""

    def __init__(
        self, room: FreeDevices, role: Role, has: Mapping[Role, list[str]], unwanted: set[Role]
    ) -> None:
        """`has` is what the container was granted. Similar ones never asked for `unwanted`."""
        self._room, self._machine = room, room.machine
        self._role, self._has, self._unwanted = role, has, unwanted
        self._nodes = frozenset(self._machine.nodes(key for keys in has.values() for key in keys))

    @classmethod
    def alone(cls, machine: Machine, role: Role) -> "Joint":
        """Give the other roles no say: nothing of them is free, granted or wanted."""
        nothing: dict[Role, list[str]] = {each: [] for each in ROLES}
        return cls(FreeDevices(machine, nothing), role, nothing, set(ROLES))

    @property
    def goes_by_load(self) -> bool:
        """Return whether the least used devices come first. Nearness outweighs an HCA's load."""
        gpus_follow = self._expects("gpu", 1) and self._room.free["gpu"]
        return self._role != "hca" or not (any(self._has.values()) or gpus_follow)

    def choose(self, free: list[Candidate], need: int, held: list[Candidate]) -> list[Candidate]:
        """This is a `policies.Chooser`."""
        if self._role == "gpu":
            others = [*self._has["gpu"], *_keys(held)]
            context = self._gpu_context(need + len(others))
            chosen = gpus.choose(self._room, _keys(free), need, others, context)
            return [candidate for candidate in free if candidate.device.key in chosen]
        if self._role == "hca" and self._machine.keys["gpu"]:
            return self._beside_gpus(free, need, held)
        return self._by_node(free, need, held)

    def _beside_gpus(
        self, free: list[Candidate], need: int, held: list[Candidate]
    ) -> list[Candidate]:
        """Choose HCAs for the GPUs that the container has, or is likely to get."""
        own = [*self._has["hca"], *_keys(held)]
        if not self._nodes and self._expects("gpu", 1):
            free = self._least_used_near_gpus(free, need)
        served = self._has["gpu"] or self._likely_gpus(free, need, own)
        if not served and not self._nodes and not own:
            spare = [c for c in free if not self._near_free_gpu(self._machine.paths[c.device.key])]
            return self._by_node(spare if len(spare) >= need else free, need, held)
        return self._near(served, free, need, own)

    def _expects(self, role: Role, guess: float) -> int:
        """Return how many the container will probably still ask for."""
        settled = self._has[role] or role in self._unwanted or not self._machine.keys[role]
        return 0 if settled else math.ceil(guess)

    def _gpu_context(self, gpu_count: int) -> Context:
        machine = self._machine
        hcas = self._expects("hca", gpu_count / machine.gpus_per_hca)
        cpus = self._expects("cpu", len(machine.keys["cpu"]) * gpu_count / len(machine.keys["gpu"]))
        leftovers = bool(machine.keys["hca"]) and not (hcas or self._has["hca"])
        return Context(self._nodes, tuple(self._has["hca"]), hcas, cpus, leftovers)

    def _paired_gpus(self, room: FreeDevices) -> list[str]:
        """Return the GPUs that have a free HCA, from the resource that has the most GPUs."""
        main = max(self._machine.of_role("gpu"), key=lambda snapshot: len(snapshot.entries))
        return [key for key in room.free["gpu"] if key in main.by_key and room.is_paired(key)]

    def _likely_gpus(self, hcas: list[Candidate], need: int, own: list[str]) -> list[str]:
        """Return the GPUs that the container would best get later, to go with so many HCAs."""
        machine, count = self._machine, need + len(own)
        room = FreeDevices(machine, {**self._room.free, "hca": [*_keys(hcas), *own]})
        free = self._paired_gpus(room)
        most = min(self._expects("gpu", count * machine.gpus_per_hca), len(free))
        nodes = self._nodes.union(machine.nodes(own))

        def misfit(keys: list[str]) -> tuple[int, bool, int]:
            homes = {machine.homes[key] for key in keys}
            return len(nodes.union(machine.nodes(keys))), len(homes) > count, -len(keys)

        # Where cards share an HCA, the container may want fewer than its HCAs could serve.
        plans = []
        for size in sorted({most, min(count * machine.linked_parts, most)} - {0}):
            context = Context(nodes, hcas=count, cpus=self._gpu_context(size).cpus)
            plans.append(gpus.choose(room, free, size, (), context))
        return min(plans, key=misfit, default=[])

    def _least_used_near_gpus(self, free: list[Candidate], need: int) -> list[Candidate]:
        """It may want no GPU after all, and such containers must not pile onto one HCA."""
        if not any(candidate.used for candidate in free):
            return free
        near = [c for c in free if self._near_free_gpu(self._machine.paths[c.device.key])]
        near = near if len(near) >= need else free
        limit = sorted(candidate.used for candidate in near)[need - 1]
        return [candidate for candidate in near if candidate.used <= limit]

    def _near_free_gpu(self, path: Area) -> bool:
        return not self._room.gpu_homes.isdisjoint(areas_of(path))

    def _near(
        self, served: list[str], free: list[Candidate], need: int, own: list[str]
    ) -> list[Candidate]:
        """Choose HCAs for these GPUs: one in the home of each, and then more in turns."""
        machine = self._machine
        homes = Counter(machine.homes[key] for key in served)
        nodes: set[int | None] = {None, *self._nodes, *machine.nodes(served)}
        taken, from_port = Counter[Area](), Counter[str]()
        ports = grouped(sorted(free, key=lambda c: c.used), lambda c: machine.port(c.device.key))
        paths = {port: machine.paths[found[0].device.key] for port, found in ports.items()}
        closeness = {
            path: sum(common_depth(path, machine.paths[key]) for key in served)
            for path in paths.values()
        }
        wanted_by_others = {path: self._near_free_gpu(path) for path in closeness}

        def take(key: str) -> None:
            taken.update(areas_of(machine.paths[key]))
            from_port[machine.port(key)] += 1
            nodes.add(machine.places[key].numa)

        def rank(port: str) -> Rank:
            path = paths[port]
            its = [area for area in areas_of(path) if area in homes]
            return (
                # The nearby GPU with the fewest HCAs so far comes first.
                min((taken[area] for area in its), default=math.inf),
                -sum(homes[area] for area in its if not taken[area]),  # It serves more GPUs.
                path[0] not in nodes,
                # A free GPU, which another container may get, would lose this HCA.
                not its and wanted_by_others[path],
                -closeness[path],
                from_port[port],
                ports[port][0].used,
            )

        for key in own:
            take(key)
        chosen: list[Candidate] = []
        while len(chosen) < need:
            chosen.append(ports[min((p for p in ports if ports[p]), key=rank)].pop(0))
            take(chosen[-1].device.key)
        return chosen

    def _by_node(self, free: list[Candidate], need: int, held: list[Candidate]) -> list[Candidate]:
        """Choose devices that need only be on the right NUMA nodes."""
        machine = self._machine
        by_node = grouped(free, lambda candidate: machine.places[candidate.device.key].numa)
        sizes = {node: len(found) for node, found in by_node.items() if node is not None}
        leaders = self._has["gpu"] or self._has["hca"] or self._has["cpu"] or _keys(held)
        weights = machine.nodes(leaders)
        if not weights:
            cores = {n: _cores_needed(by_node[n], need) for n in sizes if sizes[n] >= need}
            whole = [node for node in cores if cores[node] == min(cores.values())]
            if roomiest := self._roomiest(whole):
                return _least_used([c for node in roomiest for c in by_node[node]], need, held)
            weights = self._fewest_nodes(sizes, need)
        threads = max(Counter(candidate.core for candidate in free).values())
        chosen: list[Candidate] = []
        for node, count in _shares(need, weights, sizes, threads).items():
            chosen += _least_used(by_node[node], count, [c for c in held if c.numa == node])
        if short := need - len(chosen):
            gone = set(_keys(chosen))
            chosen += _least_used(
                [c for c in free if c.device.key not in gone], short, held + chosen
            )
        return chosen

    def _roomiest(self, nodes: list[int]) -> list[int]:
        """Return the nodes with most free of the other roles, or least if none is wanted."""
        room, machine, role = self._room, self._machine, self._role
        wanted = any(self._expects(other, 1) for other in machine.keys if other != role)

        def room_on(node: int) -> tuple[int, ...]:
            here = [key for key in room.free["gpu"] if machine.places[key].numa == node]
            paired = list(filter(room.is_paired, here))
            links = sum(machine.bonds[one][other] for one in paired for other in paired)
            homes = len({machine.homes[key] for key in paired})
            others = (counts[node] for other, counts in room.on_nodes.items() if other != role)
            return len(paired), links, -homes, *others

        rooms = {node: room_on(node) for node in nodes}
        best = (max if wanted else min)(rooms.values(), default=())
        return [node for node in nodes if rooms[node] == best]

    def _fewest_nodes(self, sizes: Mapping[int, int], need: int) -> Counter[int]:
        """Choose nodes for a request that no single node can hold. Each counts by its free GPUs."""
        weights, free_gpus = Counter[int](), self._room.on_nodes["gpu"]
        for node in sorted(sizes, key=lambda node: (not free_gpus[node], -sizes[node])):
            if sum(sizes[each] for each in weights) < need:
                weights[node] = max(free_gpus[node], 1)
        return weights


def _least_used(free: list[Candidate], need: int, held: list[Candidate]) -> list[Candidate]:
    if any(candidate.used for candidate in free):
        return sorted(free, key=lambda candidate: candidate.used)[:need]
    return nearest(free, need, held)


def _cores_needed(free: list[Candidate], need: int) -> int:
    threads = sorted(Counter(candidate.core for candidate in free).values(), reverse=True)
    return bisect_left(list(accumulate(threads)), need) + 1


def _shares(need: int, weights: Counter[int], sizes: Mapping[int, int], step: int) -> Counter[int]:
    """Return how many each node gives: by its weight, `step` at a time, and at most what it has."""
    shares = Counter[int]()
    while (short := need - shares.total()) and (
        open_nodes := [node for node in weights if shares[node] < sizes.get(node, 0)]
    ):
        node = min(open_nodes, key=lambda node: (shares[node] / weights[node], -weights[node]))
        shares[node] += min(step, short, sizes[node] - shares[node])
    return shares
