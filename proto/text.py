"""Makes text safe to show."""

import re
from collections.abc import Sequence

# In a report, this stands for text that could have held a secret.
LEFT_OUT = "<left out>"


def printable(text: str) -> str:
    """Spell out control characters, so that text from users or devices stays text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, size: int) -> str:
    """Return printable text of at most so many bytes."""
    return printable(text).encode()[:size].decode(errors="ignore")


def first_few(names: Sequence[str], most: int) -> str:
    """Return a list such as "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def label_value(text: str) -> str:
    return "-".join(re.sub(r"[^-\w. ]", "", text, flags=re.ASCII).split())[:63].strip("-_.")


def encodable(text: str) -> str:
    """A file's name or an argument need not be UTF-8, and JSON must be."""
    return text.encode(errors="replace").decode()
