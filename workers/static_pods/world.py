"""All that a static pod's next step depends on, and that it shares with the other pods."""

import math
import os
import time
from collections.abc import Callable

from devwarden.proto.facts import Capacity, DeviceEvent, DevicePreference
from devwarden.proto.jobs import StaticPodsSpec
from devwarden.proto.settings import PodEventKind
from devwarden.proto.status import Holder
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import kubelet
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.records import Record
from devwarden.workers.static_pods.supply import Supply, kubelet_runs

# The kubelet gets this many seconds to take a file. If it misses the event, it needs up to 20.
TAKE_LIMIT = 30.0
# A kubelet that is starting may leave its port closed for this many seconds.
PORT_GRACE = 30.0
# So many events wait for the supervisor at most.
MAX_EVENTS = 256


class World:
    """Each probe begins with a `look`, so that all pods act on the same moment."""

    def __init__(
        self,
        tree: Tree,
        displaced: Callable[[], list[Record]],
        take_turn: Callable[[Record, tuple[DevicePreference, ...]], bool],
    ) -> None:
        self.tree = tree
        # It returns the pods that may need their devices again, and do not hold them now.
        self.displaced = displaced
        # It returns True once it is this pod's turn, and the kubelet will be advised as it prefers.
        self.take_turn = take_turn
        # These lines have yet to go to the log.
        self.lines: list[str] = []
        # The kubelet has last given this as the node's name.
        self._node = ""
        self._answering_since = self._closed_since = math.inf

    def look(self, config: StaticPodsSpec, folder: Published, capacity: Capacity) -> None:
        self.config, self.folder, self.now = config, folder, time.monotonic()
        self.port = kubelet.port(self.tree, config.table)
        # This holds the kubelet's static pods, or None without an answer.
        self.pods = pods = kubelet.ask(self.port) if self.port else None
        self._answering_since = math.inf if pods is None else min(self._answering_since, self.now)
        closed = pods is None and kubelet_runs(config.plugin_dir)
        self._closed_since = min(self._closed_since, self.now) if closed else math.inf
        # The kubelet runs, and yet cannot be asked.
        self.blind = not self.port or self.now > self._closed_since + PORT_GRACE
        self._node = next((pod.node for pod in (pods or {}).values()), self._node)
        stored = folder.stored
        stored.kubelet_root = config.kubelet_root
        # The kubelet keeps a pod's folder until all its containers have ended.
        stored.ending = [run for run in stored.ending if folder.empty_dirs.has_pod(run.uid)]
        self.ending = stored.ending
        node = self._node or config.node_name
        self.supply = Supply(capacity, config.plugin_dir, node, self.ending)

    @property
    def silence(self) -> str:
        """Return why no pod may be ended just now: the kubelet is down, or has yet to answer."""
        return "the kubelet does not answer" if self.pods is None and not self.blind else ""

    def is_overdue(self, since: float) -> bool:
        """Return whether the kubelet has had time enough for a file that it got at this time."""
        return self.now > max(since, self._answering_since) + TAKE_LIMIT

    def announce(self, record: Record, kind: PodEventKind, reason: str) -> None:
        """Pass an event of this pod on to the hooks."""
        name, resources = record.current.pod, tuple(record.current.needs)
        pod = Holder(f"{name}-{self.supply.node}", record.run.uid if record.run else "", "", "")
        event = DeviceEvent(
            kind, time.time(), "", "", resources, reason, (pod,), os.urandom(16).hex()
        )
        self.folder.stored.events = [*self.folder.stored.events, event][-MAX_EVENTS:]
        if kind in ("pod_moved", "pod_crashing"):  # The others are logged as problems.
            self.lines.append(f"{name}: {reason}")
