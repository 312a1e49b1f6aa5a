"""Reads the manifests, reports those that are bad, and asks for the worker that publishes them."""

import os
from typing import Any

from msgspec import Struct

from devwarden.proto.facts import Capacity, DevicePreferences, PodEventsTaken
from devwarden.proto.jobs import STATIC_POD_PUBLISHER, StaticPodsSpec
from devwarden.proto.messages import Answer, Host, Report, Unit
from devwarden.proto.problems import of_kind
from devwarden.workers.host import sysfs
from devwarden.workers.host.files import EditedFiles
from devwarden.workers.runtime.base import Scanner
from devwarden.workers.static_pods import published, sources


class PublisherSpec(Struct, frozen=True):
    config: StaticPodsSpec
    sources: sources.Sources


class StaticPodScanner(Scanner[StaticPodsSpec]):
    """A node that has no static pods gets no publisher."""

    capabilities = ("LEASE",)

    def __init__(self, host: Host, spec: StaticPodsSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._edited = EditedFiles(self)
        self._found: sources.Sources | None = None
        # Once there has been a pod, the publisher must be there to forget it.
        self._wanted = bool(memo)

    def probe(self) -> Report:
        folder, problems = self.tree.path(sources.FOLDER), []
        try:
            if self._edited.refresh(sources.paths(folder), [folder]):
                self._found = sources.parse_all(self._edited.texts)
        except OSError as error:
            if os.path.lexists(folder) or self._has_published():
                problems.append(f"{folder} cannot be read: {error.strerror}; no pod is changed")
            elif self._found:
                self._found = sources.Sources()
        # A question is answered once the files have been read as they are now.
        if problems or not self._edited.changing:
            self.answers += (Answer(ask.serial) for ask in self.asks)
            self.asks = []
        if not (found := self._found):
            return Report(problems=of_kind("static_pod", problems), memo=self._wanted or None)
        self._wanted = self._wanted or bool(found.valid or found.refused) or self._has_published()
        needs = Capacity.topic_of(), DevicePreferences.topic_of(), PodEventsTaken.topic_of()
        # It asks the kubelet seldom while all is well, and may have to wait for the answer.
        patience = 5 * self.host.interval + 5
        spec = PublisherSpec(self.spec, found)
        unit = Unit(
            STATIC_POD_PUBLISHER,
            "static_pods.publisher:Publisher",
            spec,
            needs,
            patience,
            durable=True,
            acts=True,
        )
        return Report(
            units=(unit,) if self._wanted else (),
            problems=of_kind("static_pod", (*problems, *found.errors)),
            memo=self._wanted or None,
        )

    def _has_published(self) -> bool:
        return any(name[0] != "." for name in sysfs.names(self.tree.path(published.FOLDER)))
