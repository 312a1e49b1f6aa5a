"""The worker that follows `[node] topology_file`."""

import os
from functools import partial
from typing import Any

from devwarden.proto.facts import DeclaredPlaces
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import of_kind
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.host.last_good import parse_or_last_good
from devwarden.workers.runtime.base import Scanner
from devwarden.workers.topology import nccl


class TopologyWorker(Scanner[str]):
    """Publishes the file's places. Its spec is the file's path."""

    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: str, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._edited = EditedFiles(self)
        self._report = Report()

    def reconfigure(self, spec: str) -> None:
        self.spec = spec
        self._edited.forget()

    def probe(self) -> Report:
        if self._edited.refresh([self.spec], [os.path.dirname(self.spec)]):
            text, parse = self._edited.texts[self.spec], partial(nccl.parse, self.spec)
            places, problem = parse_or_last_good(parse, text, "", "placement goes on without it")
            facts = (DeclaredPlaces(places),) if places else ()
            self._report = Report(facts=facts, problems=of_kind("topology_file", [problem]))
        return self._report
