"""This lists a resource's IDs with their health. An ID that a pod holds is always among them."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, groupby, islice

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.grouping import grouped
from devwarden.supervisor.allocations.allocation import HeldIds, split_id
from devwarden.supervisor.inventory.snapshot import Entry, Snapshot
from devwarden.supervisor.inventory.withholding import retired_numbers, retired_units


class IdRun(Struct, frozen=True, gc=False):
    """A run has IDs with one verdict: `stem` + each of `numbers`, or with None, `stem` alone."""

    stem: str
    numbers: range | None
    numa: int | None
    # It says why they must not be granted, and is empty if they may be.
    reason: str = ""
    # Nothing is wrong with the hardware, and a starting kubelet would kill their holder for
    # `reason`. So that kubelet is told that they are Healthy, and they are granted to nobody.
    masked: bool = False
    # They are listed only because they are held.
    retired: bool = False

    @property
    def size(self) -> int:
        return 1 if self.numbers is None else len(self.numbers)

    @property
    def shown_healthy(self) -> bool:
        return self.masked or not self.reason


class Ids:
    """This class lists all IDs of one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.runs: list[IdRun] = []
        self._plain: dict[str, IdRun] = {}
        # Each stem has its runs in the order of their numbers, and the first number of each run.
        self._numbered: dict[str, tuple[list[IdRun], list[int]]] = {}
        held = grouped(snapshot.held, lambda each: (each.share.id, each.share.numbered))
        if snapshot.resource.bundle:
            holders, entries = held.pop(("", True), []), snapshot.entries
            enough = all if snapshot.resource.bundle.needs_all else any
            keeps = enough(entry.keeps_holders or not entry.reason for entry in entries)
            keeps = keeps and any(entry.keeps_holders for entry in entries)
            self._add(_for_holders(_of_bundle(snapshot, holders), holders, keeps))
        for entry in () if snapshot.resource.bundle else snapshot.entries:
            holders = held.pop((entry.device.id, entry.device.units > 0), [])
            self._add(_for_holders(_of_device(entry, holders), holders, entry.keeps_holders))
        for (stem, numbered), holders in held.items():
            if numbered:
                self._add(sorted(_retired(holders, 0, 0), key=_start))
            elif not self.find(stem):
                first, masked = holders[0], any(each.readmitting for each in holders)
                self._add([IdRun(stem, None, first.share.numa, _kept(first), masked, True)])

    def find(self, device_id: str) -> IdRun | None:
        if run := self._plain.get(device_id):
            return run
        stem, number = split_id(device_id)
        if number is None or stem not in self._numbered:
            return None
        runs, starts = self._numbered[stem]
        run = runs[bisect_right(starts, number) - 1]
        return run if number in (run.numbers or ()) else None

    def _add(self, runs: Sequence[IdRun]) -> None:
        """Add the runs of one stem."""
        self.runs += runs
        if runs and runs[0].numbers is None:
            self._plain[runs[0].stem] = runs[0]
        elif runs:
            self._numbered[runs[0].stem] = list(runs), list(map(_start, runs))


def _for_holders(runs: list[IdRun], held: list[HeldIds], keeps_holders: bool) -> list[IdRun]:
    """Mask the IDs of the holders that may stay, and fail those of a grant that is void."""
    for each in held:
        if each.void:
            runs = list(_with_verdict(runs, each, each.void, masked=False))
        elif keeps_holders and not each.misdirected:
            runs = list(_with_verdict(runs, each, "", masked=True))
    return runs


def _with_verdict(runs: list[IdRun], held: HeldIds, why: str, *, masked: bool) -> Iterator[IdRun]:
    """Cut the held IDs out of the runs, and yield them in their place with another verdict."""
    parts = list(_ranges(held.numbers)) if held.share.numbered else []
    for run in runs:
        changed = run if run.retired else replace(run, reason=why or run.reason, masked=masked)
        if run.numbers is None:
            yield changed
            continue
        start, stop = run.numbers.start, run.numbers.stop
        for part in parts:
            if common := range(max(part.start, start), min(part.stop, stop)):
                if start < common.start:
                    yield replace(run, numbers=range(start, common.start))
                yield replace(changed, numbers=common)
                start = common.stop
        if start < stop:
            yield replace(run, numbers=range(start, stop))


def _of_device(entry: Entry, held: list[HeldIds]) -> list[IdRun]:
    device, numa = entry.device, entry.device.location.numa
    numbers = range(device.units) if device.units else None
    if not held or (entry.room is None and not entry.reason and not device.units):
        return [IdRun(device.id, numbers, numa, entry.reason)]
    if numbers is None:
        masked = not entry.faulty and any(each.readmitting for each in held)
        # Where other hardware now has the ID, the kubelet must still find its holder's NUMA node.
        numa = numa if held[0].share.key == device.key else held[0].share.numa
        return [IdRun(device.id, None, numa, entry.reason, masked)]
    retired = list(_retired(held, device.units, device.unit_size, may_mask=not entry.faulty))
    if not retired and not (entry.reason and any(each.readmitting for each in held)):
        return [IdRun(device.id, numbers, numa, entry.reason)]
    room = 0 if entry.reason else device.units if entry.room is None else entry.room
    gone = {number for run in retired for number in run.numbers or ()}
    kept = set().union(*(each.numbers for each in held)) - gone
    free = (number for number in numbers if number not in kept and number not in gone)
    pattern = IdRun(device.id, None, numa, entry.reason or entry.shortage, not entry.faulty)
    return sorted([*retired, *_fill(pattern, held, kept, list(free), room)], key=_start)


def _of_bundle(snapshot: Snapshot, held: list[HeldIds]) -> list[IdRun]:
    """The numbers of a bundle mean nothing, so when it shrinks, those that are free go first."""
    bundle, entries = snapshot.resource.bundle, snapshot.entries
    assert bundle
    good, members = len(snapshot.healthy_keys), len(entries)
    if not bundle.per_device:
        good, members = good > 0 and (good == members or not bundle.needs_all), members > 0
    room, total = good * bundle.units, members * bundle.units
    bad = "; ".join(islice((f"{e.device.name}: {e.reason}" for e in entries if e.reason), 4))
    may_mask = bundle.per_device or not any(entry.faulty for entry in entries)
    resized = [each for each in held if each.share.size not in (0, bundle.unit_size)]
    if not resized and all(each.highest < room for each in held):
        runs = IdRun("", range(room), None), IdRun("", range(room, total), None, bad)
        return [run for run in runs if run.numbers]
    retired = list(_retired(resized, 0, 0, may_mask=may_mask))
    taken = retired_units(resized, 0, bundle.unit_size)
    gone = set().union(*(each.numbers for each in resized))
    kept = set().union(*(each.numbers for each in held)) - gone
    free = (number for number in count() if number not in kept and number not in gone)
    pattern = IdRun("", None, None, bad or "pods hold more of it than there now is", may_mask)
    runs_left = _fill(
        pattern, held, kept, list(islice(free, max(total - len(kept), 0))), max(room - taken, 0)
    )
    return sorted([*retired, *runs_left], key=_start)


def _fill(
    bad: IdRun, held: list[HeldIds], kept: set[int], free: list[int], room: int
) -> Iterator[IdRun]:
    """`room` IDs are Healthy: held ones first, then the lowest free. The rest are like `bad`."""
    ordered = [*sorted(kept), *free]
    readmitting = set().union(*(each.numbers for each in held if each.readmitting and bad.masked))
    masked = readmitting.intersection(ordered[room:])
    for numbers in _ranges(ordered[:room]):
        yield IdRun(bad.stem, numbers, bad.numa)
    for numbers in _ranges(masked):
        yield IdRun(bad.stem, numbers, bad.numa, bad.reason, masked=True)
    for numbers in _ranges(set(ordered[room:]) - masked):
        yield IdRun(bad.stem, numbers, bad.numa, bad.reason)


def _retired(
    held: Iterable[HeldIds], units: int, unit_size: float, *, may_mask: bool = True
) -> Iterator[IdRun]:
    # A pod's init container and its other containers can hold the same IDs.
    seen: set[int] = set()
    for each in held:
        numbers = retired_numbers(each, units, unit_size) - seen
        seen |= numbers
        masked = may_mask and each.readmitting
        for part in _ranges(numbers):
            yield IdRun(each.share.id, part, each.share.numa, _kept(each), masked, retired=True)


def _kept(held: HeldIds) -> str:
    return f"it is no longer offered, and stays listed for {held.holder}"


def _ranges(numbers: Collection[int]) -> Iterator[range]:
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield range(run[0], run[-1] + 1)


def _start(run: IdRun) -> int:
    return run.numbers.start if run.numbers else 0
