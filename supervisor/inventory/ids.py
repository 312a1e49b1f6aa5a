"""This lists a resource's IDs with their health. An ID that a pod holds is always among them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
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


# This has the verdict on each numbered ID of one stem, as a run that has no numbers yet.
Verdicts = dict[int, IdRun]


class Ids:
    """This class lists all IDs of one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        # The keys are a stem and whether it is numbered. Runs are in the order of their numbers.
        self._by_stem: dict[tuple[str, bool], list[IdRun]] = {}
        held = grouped(snapshot.held, lambda each: (each.share.id, each.share.numbered))
        if snapshot.resource.bundle:
            self._by_stem["", True] = _of_bundle(snapshot, held.pop(("", True), []))
        for entry in () if snapshot.resource.bundle else snapshot.entries:
            key = entry.device.id, entry.device.units > 0
            list_ids = _of_divided_device if entry.device.units else _of_whole_device
            self._by_stem[key] = list_ids(entry, held.pop(key, []))
        for (stem, numbered), holders in held.items():
            if numbered:
                self._by_stem[stem, True] = list(_runs(_retired(holders, 0, 0)))
            elif not self.find(stem):
                masked = any(each.readmitting for each in holders)
                self._by_stem[stem, False] = [_kept_for(holders[0], masked=masked)]
        self.runs = [run for runs in self._by_stem.values() for run in runs]

    def find(self, device_id: str) -> IdRun | None:
        if runs := self._by_stem.get((device_id, False)):
            return runs[0]
        stem, number = split_id(device_id)
        if number is None or not (runs := self._by_stem.get((stem, True))):
            return None
        run = runs[bisect_right(runs, number, key=_start) - 1]
        return run if number in (run.numbers or ()) else None


def _of_whole_device(entry: Entry, held: list[HeldIds]) -> list[IdRun]:
    device = entry.device
    run = IdRun(device.id, None, device.location.numa, entry.reason)
    if held and entry.reason:
        masked = not entry.faulty and any(each.readmitting for each in held)
        # Where other hardware now has the ID, the kubelet must still find its holder's NUMA node.
        numa = run.numa if held[0].share.key == device.key else held[0].share.numa
        run = replace(run, numa=numa, masked=masked)
    for each in _exceptions(held, entry.keeps_holders):
        run = _as_exception(run, each)
    return [run]


def _of_divided_device(entry: Entry, held: list[HeldIds]) -> list[IdRun]:
    device, numa = entry.device, entry.device.location.numa
    retired = _retired(held, device.units, device.unit_size, may_mask=not entry.faulty)
    exceptions = _exceptions(held, entry.keeps_holders)
    if not (retired or exceptions or (entry.reason and any(each.readmitting for each in held))):
        return [IdRun(device.id, range(device.units), numa, entry.reason)]
    room = 0 if entry.reason else device.units if entry.room is None else entry.room
    kept = set().union(*(each.numbers for each in held)).difference(retired)
    free = (n for n in range(device.units) if n not in kept and n not in retired)
    bad = IdRun(device.id, None, numa, entry.reason or entry.shortage, not entry.faulty)
    return list(_runs(retired | _fill(bad, held, [*sorted(kept), *free], room), exceptions))


def _of_bundle(snapshot: Snapshot, held: list[HeldIds]) -> list[IdRun]:
    """The numbers of a bundle mean nothing, so when it shrinks, those that are free go first."""
    bundle, entries = snapshot.resource.bundle, snapshot.entries
    assert bundle
    good, members = len(snapshot.healthy_keys), len(entries)
    if not bundle.per_device:
        good, members = good > 0 and (good == members or not bundle.needs_all), members > 0
    room, total = good * bundle.units, members * bundle.units
    why = "; ".join(islice((f"{e.device.name}: {e.reason}" for e in entries if e.reason), 4))
    enough = all if bundle.needs_all else any
    is_usable = enough(entry.keeps_holders or not entry.reason for entry in entries)
    exceptions = _exceptions(held, is_usable and any(entry.keeps_holders for entry in entries))
    may_mask = bundle.per_device or not any(entry.faulty for entry in entries)
    resized = [each for each in held if each.share.size not in (0, bundle.unit_size)]
    if not (resized or exceptions) and all(each.highest < room for each in held):
        runs = IdRun("", range(room), None), IdRun("", range(room, total), None, why)
        return [run for run in runs if run.numbers]
    retired = _retired(resized, 0, 0, may_mask=may_mask)
    room = max(room - retired_units(resized, 0, bundle.unit_size), 0)
    kept = set().union(*(each.numbers for each in held)).difference(retired)
    free = (n for n in count() if n not in kept and n not in retired)
    numbers = [*sorted(kept), *islice(free, max(total - len(kept), 0))]
    bad = IdRun("", None, None, why or "pods hold more of it than there now is", may_mask)
    return list(_runs(retired | _fill(bad, held, numbers, room), exceptions))


def _fill(bad: IdRun, held: list[HeldIds], numbers: list[int], room: int) -> Verdicts:
    """The first `room` numbers are Healthy, and the rest are like `bad`.

    If `bad` is masked, that holds only for the IDs whose holders are being admitted again.
    """
    readmitting = set().union(*(each.numbers for each in held if each.readmitting))
    healthy, unmasked = IdRun(bad.stem, None, bad.numa), replace(bad, masked=False)
    rest = {n: bad if n in readmitting else unmasked for n in numbers[room:]}
    return dict.fromkeys(numbers[:room], healthy) | rest


def _retired(
    held: list[HeldIds], units: int, unit_size: float, *, may_mask: bool = True
) -> Verdicts:
    verdicts: Verdicts = {}
    # A pod's init container and its other containers can hold the same IDs. The first one counts.
    for each in reversed(held):
        run = _kept_for(each, masked=may_mask and each.readmitting)
        verdicts |= dict.fromkeys(retired_numbers(each, units, unit_size), run)
    return verdicts


def _kept_for(held: HeldIds, *, masked: bool) -> IdRun:
    why = f"it is no longer offered, and stays listed for {held.holder}"
    return IdRun(held.share.id, None, held.share.numa, why, masked, retired=True)


def _exceptions(held: list[HeldIds], keeps_holders: bool) -> list[HeldIds]:
    """Return the holders whose grant is void, and those that may stay on a withheld device."""
    return [each for each in held if each.void or (keeps_holders and not each.misdirected)]


def _as_exception(run: IdRun, held: HeldIds) -> IdRun:
    """Fail the IDs of a grant that is void, and mask those of a holder that may stay."""
    return replace(run, reason=held.void or run.reason, masked=not held.void)


def _runs(verdicts: Verdicts, exceptions: Iterable[HeldIds] = ()) -> Iterator[IdRun]:
    """Make the exceptions, and join the consecutive numbers that have one verdict."""
    for held in exceptions:
        offered = (n for n in held.numbers if not verdicts[n].retired)
        verdicts |= {n: _as_exception(verdicts[n], held) for n in offered}
    for verdict, numbers in groupby(sorted(verdicts), verdicts.__getitem__):
        for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            yield replace(verdict, numbers=range(run[0], run[-1] + 1))


def _start(run: IdRun) -> int:
    return run.numbers.start if run.numbers else 0
