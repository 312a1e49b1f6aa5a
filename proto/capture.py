"""Defines what each worker of `devwarden report` writes down about the host's files."""

from typing import Literal

from msgspec import Struct


class Seen(Struct, frozen=True, array_like=True):
    """Describes one entry of the host's tree. A worker writes one after another, as msgpack."""

    kind: Literal["folder", "file", "link"]
    # The path starts at the host root, and passes through no link.
    path: bytes
    # This is a link's target or a file's content, or None if the file was not read.
    data: bytes | None = None
