"""The two files in the run folder through which the daemon and the isolation service talk."""

import os
from typing import TypeVar

import msgspec
from msgspec import Struct

from devwarden.proto.atomic import replace_file
from devwarden.proto.facts import Confined

T = TypeVar("T")
# The service is started when the first appears. It puts everything back and ends when that goes.
ORDER, OUTCOME = "isolation.json", "isolation-outcome.json"
UNIT = "devwarden-isolation"


class Order(Struct, frozen=True):
    """What the daemon wants."""

    # The host is to keep off these.
    exclusive: tuple[int, ...] = ()
    confined: Confined = Confined()


class Outcome(Struct, frozen=True):
    """The service's last look at the node. It is written again after each."""

    problems: tuple[str, ...] = ()
    # What the kernel does not let anyone move, by name.
    fixed: tuple[str, ...] = ()


def read(folder: str, name: str, kind: type[T]) -> T | None:
    """None if there is no such file. It raises what else goes wrong."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return msgspec.json.decode(file.read(), type=kind)
    except FileNotFoundError:
        return None


def write(folder: str, name: str, value: object) -> None:
    replace_file(os.path.join(folder, name), msgspec.json.encode(value), 0o644, sync=False)
