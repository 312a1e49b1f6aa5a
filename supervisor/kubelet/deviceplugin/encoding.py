"""This module encodes ListAndWatch messages from runs of IDs, and knows their size limit.

It writes bytes directly, since building 200,000 protobuf objects would hold up the event loop.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from devwarden.proto.devices import Scale
from devwarden.supervisor.inventory.ids import IdRun

LIMIT = 4 << 20


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _around(run: IdRun, digits: int, healthy: bool) -> tuple[bytes, bytes]:
    """Return one device's bytes before and after the digits of its ID."""
    stem = run.stem.encode()
    tail = _field(2, b"Healthy" if healthy else b"Unhealthy")
    if run.numa is not None:
        tail += _field(3, _field(1, b"\x08" + _varint(run.numa) if run.numa else b""))
    head = b"\x0a" + _varint(len(stem) + digits) + stem
    return b"\x0a" + _varint(len(head) + digits + len(tail)) + head, tail


def _by_width(numbers: range) -> Iterator[tuple[int, range]]:
    for digits in range(1, len(str(numbers.stop)) + 1):
        first = 10 ** (digits - 1) if digits > 1 else 0
        if part := range(max(numbers.start, first), min(numbers.stop, 10**digits)):
            yield digits, part


def encode(runs: Iterable[IdRun]) -> bytes:
    message = bytearray()
    for run in runs:
        if run.numbers is None:
            message += b"".join(_around(run, 0, run.shown_healthy))
            continue
        for digits, part in _by_width(run.numbers):
            head, tail = _around(run, digits, run.shown_healthy)
            for number in part:
                message += b"%b%d%b" % (head, number, tail)
    return bytes(message)


def worst_size(runs: Iterable[IdRun]) -> int:
    """Return the size with every device Unhealthy, which is the longer word."""
    total = 0
    for run in runs:
        for digits, part in [(0, range(1))] if run.numbers is None else _by_width(run.numbers):
            total += (sum(map(len, _around(run, digits, False))) + digits) * len(part)
    return total


def value_that_fits(runs: Sequence[IdRun], scale: Scale) -> int | None:
    """Return the value of the setting, nearest to its present one, with which the list fits."""

    def scaled(count: int, value: int) -> int:
        if scale.divides:
            # The count was rounded down, so assume the most that it can stand for.
            return ((count + 1) * scale.value - 1) // value
        return count * value // scale.value

    def fits(value: int) -> bool:
        resized = (replace(run, numbers=range(scaled(run.size, value))) for run in runs)
        return worst_size(resized) <= LIMIT

    values = range(scale.value + 1, 1 << 30) if scale.divides else range(scale.value - 1, 0, -1)
    first = bisect_left(values, True, key=fits)
    return values[first] if first < len(values) else None
