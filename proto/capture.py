"""What the workers of `devwarden report` write down, each into a file of its own."""

from typing import Literal

from msgspec import Struct


class Seen(Struct, frozen=True, array_like=True):
    """One entry of the host's tree. They follow each other as msgpack."""

    kind: Literal["folder", "file", "link"]
    # From the host root, through no link.
    path: bytes
    # A link's target, or a file's content. None: the file was not read, or could not be.
    data: bytes | None = None
