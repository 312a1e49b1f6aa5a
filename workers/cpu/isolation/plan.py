"""What one CPU mask of the host's should be, and what it must go back to."""

from msgspec import Struct

Cpus = frozenset[int]


class Undo(Struct, frozen=True, array_like=True):
    """What is remembered of one mask, for as long as this boot lasts."""

    # As it would be without us.
    original: Cpus
    # What it may show through our doing, the newest last. irqbalance shows a change late.
    ours: tuple[Cpus, ...]


def plan(last: Undo | None, now: Cpus, exclusive: Cpus, online: Cpus) -> tuple[Undo, Cpus | None]:
    """What to remember, and what to write, if anything. With no exclusive CPUs, it goes back.

    A mask only loses exclusive CPUs, and what someone else sets becomes its original. So there is
    no tug of war with tuned, or with an operator.
    """
    if not (last and any(now & online == each & online for each in last.ours)):
        last = Undo(now, (now,))
    wanted = last.original - exclusive
    if last.original & online and not wanted & online:
        wanted = online - exclusive
    if wanted == last.ours[-1] and wanted & online == now & online:
        return Undo(last.original, (wanted,)), None
    earlier = (each for each in last.ours if each != wanted)
    return Undo(last.original, (*earlier, wanted)), wanted
