"""Reads the files that people write, however their editor saved them."""

import fnmatch
import glob
import json
import os
import re
import stat
from collections.abc import Iterable

MAX_BYTES = 1 << 20
# Text that is copied from a web page has these for spaces, and an editor does not show them.
NO_BREAK_SPACE = "\xa0"
_LEFTOVERS = re.compile(
    r"(^[.#].*|.*~|.*\.(dpkg-\w+|ucf-\w+|rpm(new|save|orig)|bak|old|orig|rej|sw[a-p]|tmp|save))$"
)


class BadFile(Exception):
    """Its text names the file, the line where one is known, and what is wrong."""

    def __init__(self, path: str, wrong: str, line: int = 0) -> None:
        super().__init__(f"{path}:{line}: {wrong}" if line else f"{path}: {wrong}")
        self.wrong = wrong


class OverLimit(BadFile):
    """It refuses the whole file, where another fault would cost only its own entry."""


class Allowance:
    """Limits how much of something is read, so that reading stays quick."""

    def __init__(self, most: int, wrong: str) -> None:
        """`wrong` has a {} for the limit."""
        self._most, self._wrong = most, wrong.format(most)
        self.spent = 0

    @property
    def exceeded(self) -> bool:
        return self.spent > self._most

    def spend(self, amount: int, path: str, line: int = 0) -> None:
        self.spent += amount
        if self.exceeded:
            raise OverLimit(path, self._wrong, line)


def read_bytes(path: str) -> bytes:
    try:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        with open(path, "rb", opener=lambda _, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise BadFile(path, "is not a regular file")
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise BadFile(path, f"is over the limit of {MAX_BYTES >> 20} MiB; is it the right file?")
    return data


def read_text(path: str) -> str:
    data = read_bytes(path)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadFile(path, "is not UTF-8 text; save it as UTF-8", line) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_or_error(path: str) -> str | BadFile:
    try:
        return read_text(path)
    except BadFile as error:
        return error


def find_files(pattern: str) -> list[str]:
    """Return the glob's matches in order, less what editors and package managers leave behind."""
    folder, name = os.path.split(pattern)
    if not glob.has_magic(pattern):
        return [pattern] if os.path.lexists(pattern) else []
    found: list[str] = []
    for parent in glob.glob(folder) if glob.has_magic(folder) else [folder]:
        try:
            names = fnmatch.filter(os.listdir(parent), name)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            # Unlike glob, do not take a folder that cannot be read for an empty one.
            raise BadFile(parent, f"cannot be read: {error.strerror}") from None
        found += (os.path.join(parent, n) for n in names if not _LEFTOVERS.match(n))
    return sorted(path for path in found if not os.path.isdir(path))


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    import difflib

    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else ""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    guess = closest(word, choices)
    return f"did you mean {guess!r}?" if guess else f"use one of {', '.join(choices)}"


def not_offered(resource: str, known: Iterable[str]) -> str:
    guess = closest(resource[:400], known, 0.8)
    hint = f"did you mean {guess!r}?" if guess else "start its plugin, or see `devwarden discover`"
    return f"no plugin offers {resource[:400]}; {hint}"
