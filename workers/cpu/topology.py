"""The machine's CPUs. An offline CPU loses its topology in sysfs, so what was seen is kept."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.workers.host import sysfs


class CpuInfo(Struct, frozen=True):
    number: int
    numa: int | None
    # The cache is named by the lowest CPU that shares this one's last-level cache.
    cache: int | None
    # These are the threads of its core, itself included.
    siblings: tuple[int, ...]


class Topology:
    def __init__(self, tree: sysfs.Tree) -> None:
        self.present: frozenset[int] = frozenset()
        self.online: frozenset[int] = frozenset()
        self._system = tree.path("/sys/devices/system")
        self._cpus: dict[int, CpuInfo] = {}

    def known(self, among: Iterable[int] | None = None) -> tuple[CpuInfo, ...]:
        numbers = self._cpus.keys() if among is None else self._cpus.keys() & among
        return tuple(self._cpus[number] for number in sorted(numbers))

    def learn(self, cpus: tuple[CpuInfo, ...]) -> None:
        self._cpus |= {cpu.number: cpu for cpu in cpus}

    def info(self, number: int) -> CpuInfo:
        return self._cpus.get(number) or CpuInfo(number, None, None, (number,))

    def refresh(self, among: Iterable[int] | None = None) -> bool:
        """Return whether anything changed. With `among`, read only those CPUs' topology."""
        online = self._list("cpu/online")
        # An empty read has failed, since at least the CPU that runs this code is online.
        if changed := bool(online) and online != self.online:
            self.online, self.present = online, online | self._list("cpu/present")
        # A CPU is online a moment before its topology shows.
        wanted = self.online if among is None else self.online.intersection(among)
        unknown = sorted(wanted.difference(self._cpus))
        nodes = self._nodes() if unknown else {}
        return sum(self._read_cpu(number, nodes.get(number)) for number in unknown) > 0 or changed

    def _list(self, path: str) -> frozenset[int]:
        return cpulist.parse(sysfs.read(f"{self._system}/{path}"))

    def _nodes(self) -> dict[int, int]:
        names = sysfs.names(f"{self._system}/node")
        numbers = [int(name[4:]) for name in names if name[:4] == "node" and name[4:].isdigit()]
        return {cpu: node for node in numbers for cpu in self._list(f"node/node{node}/cpulist")}

    def _last_cache(self, folder: str) -> frozenset[int]:
        indexes = [n for n in sysfs.names(f"{self._system}/{folder}") if n.startswith("index")]
        levels = [(sysfs.read(f"{self._system}/{folder}/{n}/level"), n) for n in indexes]
        return self._list(f"{folder}/{max(levels)[1]}/shared_cpu_list") if levels else frozenset()

    def _read_cpu(self, number: int, numa: int | None) -> bool:
        siblings = tuple(sorted(self._list(f"cpu/cpu{number}/topology/thread_siblings_list")))
        if not siblings:
            return False
        sharers = self._last_cache(f"cpu/cpu{number}/cache")
        # These lists leave offline CPUs out, so join up with what earlier ones said.
        caches = (self._cpus[cpu].cache for cpu in sharers if cpu in self._cpus)
        cache = next(caches, min(sharers, default=None))
        core = tuple(sorted({cpu for thread in siblings for cpu in self.info(thread).siblings}))
        self._cpus[number] = CpuInfo(number, numa, cache, core)
        for thread in self._cpus.keys() & core:
            self._cpus[thread] = replace(self._cpus[thread], siblings=core)
        return True
