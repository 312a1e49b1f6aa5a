"""Keeps a file's last good content in force after a bad edit."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from devwarden.proto.files.documents import BadFile

T = TypeVar("T")


def keep_last_good(
    last: T | None, errors: Iterable[object], kept: str, otherwise: str = ""
) -> tuple[T | None, list[str]]:
    """Refuse an edit. Return what stays in force, and each error with its consequence."""
    consequence = otherwise if last is None else f"{kept} in force"
    return last, [f"{error}; {consequence}" if consequence else str(error) for error in errors]


def parse_or_last_good(
    parse: Callable[[str], T], text: str | BadFile, last_good: str, otherwise: str = ""
) -> tuple[T | None, str]:
    """Return what is in force, and what is wrong with the file.

    If nothing is wrong, the caller stores the text in its memo as the next `last_good`. If no text
    can be parsed, the result is None and the problem ends with `otherwise`.
    """
    try:
        if isinstance(text, BadFile):
            raise text
        return parse(text), ""
    except BadFile as error:
        last = None
        with suppress(BadFile):  # There may be none, or an earlier release had wider limits.
            last = parse(last_good)
        last, (problem,) = keep_last_good(last, [error], "its last good content stays", otherwise)
        return last, problem
