"""The worker that follows `[node] topology_file`."""

import os
from typing import Any

from devwarden.proto.documents import BadFile
from devwarden.proto.facts import DeclaredPlaces
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import of_kind
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.runtime.base import Scanner
from devwarden.workers.topology import nccl


class TopologyWorker(Scanner[str]):
    """Publishes the file's places. Its spec is the file's path."""

    spec_type = str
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
            text = self._edited.texts[self.spec]
            try:
                if isinstance(text, BadFile):
                    raise text
                self._report = Report(facts=(DeclaredPlaces(nccl.parse(self.spec, text)),))
            except BadFile as error:
                wrong = f"{error}; placement goes on without it"
                self._report = Report(problems=of_kind("topology_file", [wrong]))
        return self._report
