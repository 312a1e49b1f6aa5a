"""GetPreferredAllocation: which of the free IDs a container had best get."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice

from devwarden.proto.devices import Device
from devwarden.supervisor.inventory.snapshot import DIGITS, View


@dataclass
class Stock:
    """One device's part in a request."""

    device: Device
    free: list[str]
    # IDs that this container is getting.
    taken: int

    @property
    def used(self) -> int:
        """IDs that other containers hold."""
        return (self.device.units or 1) - len(self.free) - self.taken

    @property
    def cache(self) -> tuple[int | None, int | None]:
        return self.device.numa, self.device.cache

    @property
    def core(self) -> int | str:
        return self.device.key if self.device.core is None else self.device.core

    def take(self, most: int) -> list[str]:
        ids, self.free = self.free[:most], self.free[most:]
        self.taken += len(ids)
        return ids


def prefer(view: View, available: Sequence[str], must: Sequence[str], size: int) -> list[str]:
    chosen = dict.fromkeys(must)
    need = max(size - len(chosen), 0)
    if view.resource.placement != "none" and need:
        stocks = _stocks(view, available, chosen)
        chosen |= dict.fromkeys(_POLICIES[view.resource.placement](stocks, need))
    # The kubelet's list can be ahead of ours, or behind it.
    rest = (device_id for device_id in available if device_id not in chosen)
    return [*chosen, *islice(rest, max(size - len(chosen), 0))]


def _stocks(view: View, available: Sequence[str], must: dict[str, None]) -> list[Stock]:
    free = set(available).difference(must)
    by_stem: dict[str, list[str]] = defaultdict(list)
    for device_id in free:
        by_stem[device_id.rstrip(DIGITS)].append(device_id)
    taken = Counter(entry.device.key for entry in map(view.find, must) if entry)
    stocks = []
    for entry in view.entries:
        device = entry.device
        ids = by_stem[device.id] if device.units else list(free & {device.id})
        if len(ids) < 1000:  # Among many units, order is not worth the time.
            ids.sort(key=lambda device_id: (len(device_id), device_id))
        stocks.append(Stock(device, [] if entry.reason else ids, taken[device.key]))
    return stocks


def _fill(stocks: Sequence[Stock], need: int) -> Iterator[str]:
    for stock in stocks:
        ids = stock.take(need)
        need -= len(ids)
        yield from ids


def _pack(stocks: list[Stock], need: int) -> Iterator[str]:
    return _fill(sorted(stocks, key=lambda s: (not s.taken, -s.used)), need)


def _single(stocks: list[Stock], need: int) -> Iterator[str]:
    def fit(stock: Stock) -> tuple[bool, bool, int]:
        short = len(stock.free) < need
        return not stock.taken, short, -len(stock.free) if short else len(stock.free)

    return _fill(sorted(stocks, key=fit), need)


def _spread(stocks: list[Stock], need: int) -> Iterator[str]:
    def load(stock: Stock) -> tuple[int, int]:
        return stock.taken, stock.used

    while need and (left := sorted((s for s in stocks if s.free), key=load)):
        # One round: a further ID from each of the devices that have given the fewest.
        tiers = [list(tier) for _, tier in groupby(left, load)]
        for tier in [tier for tier in tiers if tier[0].taken == left[0].taken]:
            if len(tier) > need:
                tier = _nearest(tier, need, [s for s in stocks if s.taken])
            need -= len(tier)
            yield from chain.from_iterable(stock.take(1) for stock in tier)
            if not need:
                return


def _compact(stocks: list[Stock], need: int) -> Iterator[str]:
    free = [stock for stock in stocks if stock.free]
    return _fill(_nearest(free, need, [s for s in stocks if s.taken]), need)


def _nearest(free: list[Stock], need: int, held: list[Stock]) -> list[Stock]:
    """Try each cache, each NUMA node and the whole machine; keep the tightest result."""
    areas: dict[object, list[Stock]] = defaultdict(list)
    near = {stock.device.numa for stock in held}
    for stock in free:
        areas[stock.cache].append(stock)
        areas[stock.device.numa].append(stock)
        if stock.device.numa in near:
            areas["near"].append(stock)

    def spans(option: tuple[list[Stock], list[Stock]]) -> tuple[int, ...]:
        picked, area = option
        cores = {stock.core for stock in picked + held}
        caches = len({stock.cache for stock in picked + held})
        nodes = len({stock.device.numa for stock in picked + held})
        stranded = sum(stock.core in cores for stock in area) - len(picked)
        # Last, the smallest area that will do, to keep the large ones for large requests.
        return len(cores), caches > 1, nodes, caches, stranded, len(area)

    enough = [area for area in areas.values() if len(area) >= need]
    return min(((_whole_cores(area, need, held), area) for area in [*enough, free]), key=spans)[0]


def _whole_cores(area: list[Stock], need: int, held: list[Stock]) -> list[Stock]:
    by_core: dict[int | str, list[Stock]] = defaultdict(list)
    for stock in area:
        by_core[stock.core].append(stock)
    picked = [s for core in dict.fromkeys(s.core for s in held) for s in by_core.pop(core, [])]
    room = Counter(place for stock in area for place in (stock.cache, stock.device.numa))

    caches, nodes = {s.cache for s in held}, {s.device.numa for s in held}

    def order(core: list[Stock]) -> tuple[int, ...]:
        numa, cache = core[0].device.numa, core[0].cache
        by_node = numa not in nodes, -room[numa], numa or 0
        return -len(core), *by_node, cache not in caches, -room[cache], cache[1] or 0

    cores = sorted(by_core.values(), key=order)
    while cores and len(cores[0]) <= need - len(picked):
        picked += cores.pop(0)
    if cores and (short := need - len(picked)) > 0:
        # Part of a core: one close by, and one that is broken already before a whole one.
        caches, nodes = {s.cache for s in picked + held}, {s.device.numa for s in picked + held}
        picked += min(
            (core for core in cores if len(core) >= short),
            key=lambda c: (c[0].device.numa not in nodes, c[0].cache not in caches, len(c)),
        )
    return picked[:need]


_POLICIES = {"spread": _spread, "pack": _pack, "compact": _compact, "single": _single}
