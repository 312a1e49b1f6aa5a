"""A problem is something that is wrong at present, and that an operator can put right."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

# Scripts go by these, so one may be added but never renamed. docs/operating.md explains each.
# A report has the messages of some kinds in full, so those must never quote a user's file or
# program. supervisor/cli/shareable/texts.py lists them.
Kind = Literal[
    "config",
    "pool_file",
    "compat_file",
    "topology_file",
    "resource",
    "device",
    "worker",
    "kubelet",
    "api_server",
    "dra",
    "pinning",
    "static_pod",
    "hook",
    "isolation",
    "state",
    "cdi",
    "metrics",
    "control",
]


class Problem(Struct, frozen=True):
    """`--json` prints these field names."""

    kind: Kind
    message: str
    # This names the device or resource that it is about, where there is one.
    subject: str = ""


def of_kind(kind: Kind, messages: Iterable[str]) -> tuple[Problem, ...]:
    return tuple(Problem(kind, message) for message in messages if message)
