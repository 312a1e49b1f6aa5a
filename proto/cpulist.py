"""Reads and writes CPU lists in the kernel's form, such as "0-3,8"."""

import re
from collections.abc import Iterable

# Linux supports at most 8192 CPUs.
MAX_CPU = 8191
_PART = re.compile(r"([0-9]{1,18})(?:\s*+-\s*+([0-9]{1,18}))?")


def parse(text: str) -> frozenset[int]:
    """Raise ValueError on anything but numbers and ranges. Spaces around them are fine."""
    ranges = []
    for written in {part.strip() for part in text.split(",")} - {""}:
        match = _PART.fullmatch(written)
        if not match:
            raise ValueError(f"{written[:40]!r} is not a CPU or a range; write a list like 2,4-7")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range {first}-{last} runs backwards")
        if last > MAX_CPU:
            raise ValueError(
                f"{written[:40]} goes past CPU {MAX_CPU}, the highest that Linux supports"
            )
        ranges.append((first, last))
    # The ranges are sorted, so that a CPU is added once, however many ranges hold it.
    cpus: list[int] = []
    for first, last in sorted(ranges):
        cpus += range(max(first, cpus[-1] + 1 if cpus else 0), last + 1)
    return frozenset(cpus)


def render(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
