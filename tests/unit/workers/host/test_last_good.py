"""A bad edit leaves a file's last good content in force."""

import pytest

from devwarden.proto.files.documents import BadFile
from devwarden.workers.host.last_good import parse_or_last_good

KEPT = "its last good content stays in force"


def parse(text):
    if not text.isdigit():
        raise BadFile("a", "is no number")
    return int(text)


@pytest.mark.parametrize(
    ("text", "last_good", "outcome"),
    [
        ("2", "1", (2, "")),
        ("two", "1", (1, f"a: is no number; {KEPT}")),
        (BadFile("a", "cannot be read"), "1", (1, f"a: cannot be read; {KEPT}")),
        ("two", "", (None, "a: is no number; nothing is served")),
    ],
)
def test_what_is_in_force(text, last_good, outcome):
    assert parse_or_last_good(parse, text, last_good, "nothing is served") == outcome
