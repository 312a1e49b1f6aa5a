"""This module reads a file in which the kubelet records its grants or its claims."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from devwarden.proto.files.checkpoint import file_stamp

T = TypeVar("T")


class Reading(NamedTuple, Generic[T]):
    """This is the result of one look at a file. `content` is None if it is missing or broken."""

    stamp: tuple[int, ...]
    content: T | None = None
    problem: str = ""


def read(path: str, parse: Callable[[bytes], T]) -> Reading[T]:
    """It may block."""
    stamp = file_stamp(path)
    try:
        with open(path, "rb") as file:
            return Reading(stamp, parse(file.read()))
    except FileNotFoundError:
        return Reading(stamp)  # A kubelet that has never run has granted nothing.
    except (OSError, ValueError, DecodeError, RecursionError) as error:
        fix = "look for checkpoint errors in the kubelet's log"
        return Reading(stamp, None, f"{path} cannot be read ({error}); {fix}")
