"""Defines what each worker of `devwarden report` writes down about the host."""

from typing import Literal

from msgspec import Struct

# This file of a report has what drivers' libraries answered, as a JSON object.
ANSWERS = "answers.json"


class Seen(Struct, frozen=True, array_like=True):
    """Describes one entry of the host's tree. A worker writes one after another, as msgpack."""

    kind: Literal["folder", "file", "link", "answer"]
    # The path starts at the host root, and passes through no link. An answer has its question here.
    path: bytes
    # This is a link's target or a file's content, or None if the file was not read. An answer is
    # JSON, or None if it has yet to come.
    data: bytes | None = None
