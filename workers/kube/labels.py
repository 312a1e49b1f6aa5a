"""Fetches the Node's labels for the pool files' `nodeSelector`, and remembers them."""

import time
from typing import Any

from msgspec import Struct

from devwarden.proto.facts import NodeLabels
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import Problem
from devwarden.proto.settings import NodeInfo
from devwarden.workers.kube import apiserver
from devwarden.workers.runtime.base import Worker, recall

# In polls, which come every second by default.
_REFRESH = 30
_RETRY = 5


class Cache(Struct, frozen=True):
    """The labels last fetched. This is a stored format."""

    node: str
    labels: dict[str, str]


class LabelWorker(Worker[NodeInfo]):
    """Publishes the Node's labels, from its cache while the API server is away."""

    spec_type = NodeInfo

    def __init__(self, host: Host, spec: NodeInfo, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._cache = recall(memo, Cache)
        self._trouble = ""
        self._fetch_at = 0.0
        self._started = False

    def reconfigure(self, spec: NodeInfo) -> None:
        super().reconfigure(spec)
        self._fetch_at = 0.0

    def probe(self) -> Report:
        if self._cache and self._cache.node != self.spec.name:
            self._cache = None
        if self._cache and not self._started:
            # At boot the API server may be away, or even wait for this node's pods.
            self.probe_within(0)
        elif time.monotonic() >= self._fetch_at:
            self._fetch()
        self._started = True
        using = "the last known ones are used" if self._cache else "none are known yet"
        problem = f"cannot fetch the labels of node {self.spec.name}, so {using}: {self._trouble}"
        return Report(
            problems=(Problem("api_server", problem),) if self._trouble else (),
            facts=(NodeLabels(self._cache.labels),) if self._cache else (),
            memo=self._cache,
        )

    def _fetch(self) -> None:
        try:
            with apiserver.connect(self.spec) as api:
                self._cache = Cache(self.spec.name, api.node()["metadata"].get("labels", {}))
            self._trouble = ""
        except apiserver.ApiTrouble as trouble:
            self._trouble = str(trouble)
        polls = _RETRY if self._trouble else _REFRESH
        self._fetch_at = time.monotonic() + polls * self.host.interval
