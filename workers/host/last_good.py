"""Keeps a file's last good content in force after a bad edit."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from devwarden.proto.files.documents import BadFile

T = TypeVar("T")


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
        with suppress(BadFile):  # There may be none, or an earlier release had wider limits.
            return parse(last_good), f"{error}; its last good content stays in force"
        return None, f"{error}; {otherwise}" if otherwise else str(error)
