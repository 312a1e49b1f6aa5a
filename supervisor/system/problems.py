"""This module keeps the supervisor's list of what is wrong."""

from collections.abc import Iterable

from devwarden.proto.problems import Kind, Problem, of_kind
from devwarden.proto.text import encodable
from devwarden.supervisor.system.log import log


class Problems:
    """This lists what is wrong at present, by source. Each is logged once, when it appears."""

    def __init__(self) -> None:
        self._by_source: dict[str, dict[Problem, None]] = {}

    def set(self, source: str, kind: Kind, messages: Iterable[str]) -> None:
        self.replace(source, of_kind(kind, map(encodable, messages)))

    def clear(self, source: str) -> None:
        self._by_source.pop(source, None)

    def replace(self, source: str, problems: Iterable[Problem]) -> None:
        known = self._by_source.pop(source, {})
        if current := dict.fromkeys(problems):
            self._by_source[source] = current
        for problem in current:
            if problem not in known:
                # A report goes by the kind to tell whether the message may be shared.
                log.error("%s", problem.message, extra={"fields": [("PROBLEM", problem.kind)]})

    def all(self) -> tuple[Problem, ...]:
        return tuple(problem for problems in self._by_source.values() for problem in problems)
