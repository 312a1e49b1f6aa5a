"""Events on the Node, and on the pods that hold a device, when it fails, recovers or is drained."""

import asyncio
import hashlib
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator

from devwarden.proto.facts import DeviceEvent
from devwarden.proto.settings import EventKind
from devwarden.workers.kube.apiserver import ApiTrouble, Object
from devwarden.workers.kube.budget import Budget
from devwarden.workers.kube.duty import Context, Duty
from devwarden.workers.kube.wording import summary, timestamp

# In ticks. One device is told of so many times at once, and then once in each period.
DEVICE_BURST, DEVICE_PERIOD = 6, 300.0
# The same for all devices together, and how long one change waits for others to go with it.
ROUND_BURST, ROUND_PERIOD, GATHER = 20, 15.0, 0.3
_WORDS: dict[EventKind, tuple[str, str]] = {
    "failed": ("Warning", "DeviceFailed"),
    "recovered": ("Normal", "DeviceRecovered"),
    "drained": ("Warning", "DeviceDrained"),
    "undrained": ("Normal", "DeviceUndrained"),
}
# The annotation that has the IDs of the events which an Event tells of.
IDS = "devwarden.local/event-ids"
# The latest event of its kind, and for how many it stands.
Counted = tuple[DeviceEvent, int]


class Backlog:
    """Keeps the last event of each device and kind until it may be told. The time is handed in."""

    def __init__(self, tick: float) -> None:
        self._tick = tick
        # By device key. The latest comes last.
        self._waiting: dict[str, dict[EventKind, Counted]] = {}
        self._budgets: dict[str, Budget] = {}
        # By device key: the serial number of its first event that waits.
        self._first: dict[str, int] = {}

    @property
    def oldest(self) -> float:
        """The serial number of the first event that waits."""
        return min(self._first.values(), default=math.inf)

    def add(self, serial: int, event: DeviceEvent) -> None:
        self._first.setdefault(event.key, serial)
        kinds = self._waiting.setdefault(event.key, {})
        _, earlier = kinds.pop(event.event, (None, 0))
        kinds[event.event] = event, earlier + 1
        self._budgets.setdefault(event.key, Budget(DEVICE_BURST, DEVICE_PERIOD * self._tick))

    def next_at(self) -> float:
        return min((self._budgets[key].next_at for key in self._waiting), default=math.inf)

    def take(self, now: float) -> list[list[Counted]]:
        """Those that may go, as groups of one kind, in an order that ends on each one's state."""
        groups: dict[tuple[int, EventKind], list[Counted]] = {}
        for key in [key for key in self._waiting if self._budgets[key].next_at <= now]:
            self._budgets[key].spend(now)
            del self._first[key]
            for age, (kind, counted) in enumerate(reversed(self._waiting.pop(key).items())):
                groups.setdefault((-age, kind), []).append(counted)
        self._budgets = {
            key: budget
            for key, budget in self._budgets.items()
            if key in self._waiting or not budget.is_whole(now)
        }
        return [groups[place] for place in sorted(groups)]


def _text(event: DeviceEvent, count: int) -> str:
    if event.event == "undrained":
        text = f"no longer drained{event.reason and ', but Unhealthy: '}{event.reason}"
    else:
        text = event.reason or "Healthy again"
    return f"{text} ({count} times since it was last told of)" if count > 1 else text


def event(node: str, about: Object, group: list[Counted]) -> Object:
    kind, reason = _WORDS[group[0][0].event]
    when = timestamp(max(each.time for each, _ in group))
    ids = ",".join(each.id for each, _ in group)
    # The name follows from the events, so a repeat makes no second Event, even after a restart.
    digest = hashlib.sha256(f"{about['uid']},{ids}".encode()).hexdigest()[:16]
    name = f"{about['name'][:200].rstrip('-.')}.{digest}"
    return {
        "metadata": {
            "name": name,
            "namespace": about.get("namespace", "default"),
            "annotations": {IDS: ids},
        },
        "involvedObject": about,
        "type": kind,
        "reason": reason,
        "message": summary((each.device, _text(each, count)) for each, count in group),
        "source": {"component": "devwarden", "host": node},
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": 1,
    }


def about_node(node: str) -> Object:
    """The name stands for the UID, as in the kubelet's own Events."""
    return {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}


def _events(node: str, group: list[Counted]) -> Iterator[Object]:
    yield event(node, about_node(node), group)
    by_pod: dict[tuple[str, str], list[Counted]] = {}
    for counted in group:
        for pod in {(holder.pod, holder.pod_uid) for holder in counted[0].pods if holder.pod}:
            by_pod.setdefault(pod, []).append(counted)
    for (pod_name, uid), own in by_pod.items():
        namespace, _, name = pod_name.partition("/")
        about = {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": namespace,
            "name": name,
            "uid": uid,
        }
        yield event(node, about, own)


class EventWriter(Duty):
    """Posts what the backlog lets go."""

    purpose = "cannot post Events"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._backlog = Backlog(self.tick)
        self._budget = Budget(ROUND_BURST, ROUND_PERIOD * self.tick)
        self._outbox: deque[Object] = deque()
        # The serial numbers of the last event that was added, and up to which all are posted.
        self._taken = self.done = 0

    def add(self, events: Iterable[tuple[int, DeviceEvent]]) -> None:
        """The supervisor keeps sending each event, with its serial number, until it is `done`."""
        for serial, each in events:
            if serial > self._taken:
                self._taken = serial
                self._backlog.add(serial, each)
                self.poke()

    async def sync(self) -> None:
        if not self._outbox and self._backlog.next_at() <= time.monotonic():
            await asyncio.sleep(GATHER * self.tick)
            await self._budget.take()
            for group in self._backlog.take(time.monotonic()):
                self._outbox.extend(_events(self.api.name, group))
        while self._outbox:
            try:
                await self.api.create_event(self._outbox[0])
            except ApiTrouble as trouble:
                # A pod's namespace may be on its way out. A conflict means that it has arrived.
                of_pod = self._outbox[0]["involvedObject"]["kind"] == "Pod"
                if trouble.code not in ((403, 404, 409, 422) if of_pod else (409,)):
                    raise
            self._outbox.popleft()
        if (done := int(min(self._backlog.oldest - 1, self._taken))) != self.done:
            self.done = done
            self.changed()

    async def watch(self) -> None:
        await asyncio.sleep(min(self._backlog.next_at() - time.monotonic(), 86400))
