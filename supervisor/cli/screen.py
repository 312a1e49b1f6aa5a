"""This module prints to the terminal.

Nothing that passes through here acts as markup or a control code.
"""

import shutil
import sys
import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from devwarden.proto import cpulist
from devwarden.proto.text import printable

WIDTH = 100
_COLOURS = {"Healthy": "green", "Unhealthy": "red", "Drained": "yellow"}
_COLOURS |= {"waiting": "yellow", "rejected": "red"}


class Screen:
    """This class prints lines and tables within 100 columns, in colour only on a terminal."""

    def __init__(self) -> None:
        self.terminal = sys.stdout.isatty()
        width = min(shutil.get_terminal_size().columns, WIDTH) if self.terminal else WIDTH
        self.console = Console(width=width, force_terminal=self.terminal, highlight=False)

    def line(self, text: str = "", style: str = "", indent: int = 0, wrap: bool = True) -> None:
        whole = Text(printable(text), style)
        for part in whole.wrap(self.console, self.console.width - indent) if wrap else [whole]:
            part.rstrip()
            self.console.print(" " * indent, part, sep="", soft_wrap=True)

    def notes(self, texts: Iterable[str]) -> None:
        """Print what needs attention in the table above."""
        for text in texts:
            self.line(text, "yellow", indent=2)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim", show_header=any(header))
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell) or "-", _COLOURS.get(cell, "")) for cell in row))
        for segments in self.console.render_lines(table, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            text.rstrip()
            self.console.print(text)


def age(since: float) -> str:
    seconds = max(time.time() - since, 0)
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def local_time(unix_time: float) -> str:
    return time.strftime("%F %T", time.localtime(unix_time))


def fold(rows: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """Join the rows that differ only in the number that ends their first cell: cpu4-7."""
    # The flag says whether the name has a number, since "roce" is another device than "roce1".
    groups: dict[tuple[str, bool, tuple[str, ...]], list[int]] = {}
    for name, *rest in rows:
        stem = name.rstrip("0123456789")
        digits = name[len(stem) :]
        if digits and digits == str(int(digits)):
            groups.setdefault((stem, True, tuple(rest)), []).append(int(digits))
        else:
            groups[name, False, tuple(rest)] = []
    return [(stem + cpulist.render(numbers), *rest) for (stem, _, rest), numbers in groups.items()]


def fold_names(names: Iterable[str]) -> str:
    return " ".join(name for (name,) in fold((name,) for name in names))
