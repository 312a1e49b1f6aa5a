"""Pinning as an NRI plugin: the runtime asks before it creates a container.

A registration can hold up the whole runtime (see stops.py), so one connection is kept for as long
as it lasts, and running containers are moved through CRI. NRI's own call for that,
UpdateContainers, takes two locks in the opposite order to every container event before NRI 0.12.1,
and can so stop the runtime for good. Only where no CRI answers is a container moved by connecting
once more, and answering that connection's Synchronize.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.stubs import nri_pb2 as pb
from devwarden.workers.cpu.pinning import inheritance
from devwarden.workers.cpu.pinning.nri_link import NriLink
from devwarden.workers.cpu.pinning.plan import Container, Limits
from devwarden.workers.host.sockets import dial, peer_pid
from devwarden.workers.runtime.base import Worker

_EVENTS = {
    "CreateContainer": pb.CREATE,
    "PostStartContainer": pb.POST_START,
    "UpdateContainer": pb.UPDATE,
    "StopContainer": pb.STOP,
    "RemoveContainer": pb.REMOVE,
}
# These versions first had NRI 0.6.1, in which a registration takes its locks in the right order.
_SAFE_FROM = {"containerd": (1, 7, 16), "cri-o": (1, 31, 0)}
_HANDSHAKE_LIMIT = 30.0
_PAUSE_AFTER_FAILURE = 5.0
# This gap keeps a runtime that hangs up on every connection from being dialled in a tight loop.
_REDIAL_GAP = 1.0
# The runtime starts to call a connection some time after its Synchronize, and does not say when.
# The previous connection stays open for this long, so that no container's creation is missed.
_OVERLAP = 10.0


def deadlock_risk(runtime: str) -> str:
    """Return why it is unsafe to register with a runtime of this name and version, or ""."""
    found = re.match(r"(\S+) v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", runtime)
    safe = _SAFE_FROM.get(found[1], ()) if found else ()
    if not found or tuple(map(int, found.groups()[1:])) >= safe:
        return ""
    fixed_in = ".".join(map(str, safe))
    return f"registering with its NRI can deadlock it, which {found[1]} {fixed_in} has mended"


class Nri:
    """Pins each container as the runtime creates it."""

    def __init__(
        self,
        worker: Worker[Any],
        path: str,
        decide: Callable[[Collection[Container]], Mapping[str, Limits]],
        moving: Callable[[], Mapping[str, Limits]],
    ) -> None:
        self._worker = worker
        self._path = path
        self._decide = decide
        self._moving = moving
        self._links: list[NriLink] = []
        self._dial_at = 0.0
        self._runtime = ""
        # This is 0 if the PID is unknown, or the host root shows another machine.
        self.runtime_pid = 0
        self._moves_at_listing = False
        # containerd can announce a container's start, or list it, just after its end.
        self._ended: deque[str] = deque(maxlen=256)
        self.containers: dict[str, Container] = {}
        # This says why the last handshake failed, or is taking so long.
        self.trouble = ""

    @property
    def connected(self) -> bool:
        return bool(self._links)

    @property
    def ready(self) -> bool:
        return any(link.synchronized_at is not None for link in self._links)

    @property
    def may_register(self) -> bool:
        registering = any(link.synchronized_at is None for link in self._links)
        return not registering and time.monotonic() >= self._dial_at

    def describe(self) -> str:
        return f"NRI ({self._runtime} at {self._path})"

    def poll(self) -> None:
        now = time.monotonic()
        for link in self._links:
            if link.synchronized_at is None:
                if now - link.opened_at > _HANDSHAKE_LIMIT:
                    # Hanging up would leave it in the runtime's queue, and a redial adds another.
                    self.trouble = f"NRI at {self._path}: the runtime has not taken us on yet"
                if link.ended:
                    self.trouble = f"NRI at {self._path}: {link.ended}"
                    self._dial_at = now + _PAUSE_AFTER_FAILURE
            elif link.ended:
                self._dial_at = max(self._dial_at, link.opened_at + _REDIAL_GAP)
        live = [link for link in self._links if not link.ended]
        settled = [(link, at) for link in live if (at := link.synchronized_at) is not None]
        if settled:
            # The runtime takes connections one at a time: all but the newest are being called.
            keep = 1 if now - settled[-1][1] > _OVERLAP else 2
            for link, _ in settled[:-keep]:
                link.close("replaced")
        self._links = [link for link in live if not link.ended]

    def register(self, *, with_moves: bool) -> bool:
        """Connect to NRI. With `with_moves`, answer its listing with the changes needed."""
        if connection := dial(self._path):
            self._moves_at_listing = with_moves
            self.runtime_pid = peer_pid(connection) if self._worker.tree.real else 0
            self._links.append(NriLink(self._worker, connection, self._serve))
        return bool(connection)

    def close(self) -> None:
        while self._links:
            self._links.pop().close("closed")

    def _serve(self, link: NriLink, method: str, payload: bytes) -> bytes | None:
        if method == "Configure":
            runtime = pb.ConfigureRequest.FromString(payload)
            self._runtime = f"{runtime.runtime_name} {runtime.runtime_version}"
            mask = sum(1 << event - 1 for event in _EVENTS.values())
            return pb.ConfigureResponse(events=mask).SerializeToString()
        if method == "Synchronize":
            return self._synchronize(link, payload).SerializeToString()
        if method == "StateChange":
            change = pb.StateChange.FromString(payload)
            request = pb.ContainerRequest(pod=change.pod, container=change.container)
            return self._on_event(change.event, request)
        if method in _EVENTS:
            return self._on_event(_EVENTS[method], pb.ContainerRequest.FromString(payload))
        return b"" if method == "Shutdown" else None

    def _synchronize(self, link: NriLink, payload: bytes) -> pb.SynchronizeResponse:
        link.listing.more = False
        link.listing.MergeFromString(payload)
        if link.listing.more:
            return pb.SynchronizeResponse(more=True)
        listing, link.listing = link.listing, pb.SynchronizeRequest()
        pods = {pod.id: pod for pod in listing.pods}
        self.containers = {
            each.id: _container(pods[each.pod_id], each)
            for each in listing.containers
            if each.state != pb.Container.STOPPED
            and each.pod_id in pods
            and each.id not in self._ended
        }
        link.synchronized_at, self.trouble = time.monotonic(), ""
        response = pb.SynchronizeResponse()
        changes = self._decide(self.containers.values()) if self._moves_at_listing else {}
        for id, change in changes.items():
            if self.containers[id].started:
                response.updates.append(_update(id, change))
                # Only the next listing tells whether this worked.
                self.containers[id] = self.containers[id].moved(change, confirmed=False)
        return response

    def _on_event(self, event: int, request: pb.ContainerRequest) -> bytes:
        """Answer an event. With two connections it comes twice, and only one may set a field."""
        seen = _container(request.pod, request.container)
        id = seen.id
        if event in (pb.STOP, pb.REMOVE):
            self.containers.pop(id, None)
            self._ended.append(id)
        elif id in self._ended:
            pass
        elif event == pb.POST_START:
            self.containers[id] = replace(seen, started=True)
        elif event == pb.CREATE and id not in self.containers:
            if change := self._admit(replace(seen, started=False, new=True)):
                response = pb.CreateResponse()
                response.adjust.linux.resources.CopyFrom(_resources(change))
                if inheritance.would_lose(change.cpus, inheritance.cpus_of(self.runtime_pid)):
                    response.adjust.hooks.create_runtime.append(inheritance.HOOK)
                return response.SerializeToString()
        elif event == pb.UPDATE and request.container.state != pb.Container.STOPPED:
            asked = _limits(request.resources)
            if (ours := self._moving().get(id)) and asked.cpus == ours.cpus:
                return b""  # This update is ours, and counts once CRI says that it worked.
            # The pod is being resized, or someone has asked the runtime for other CPUs.
            if change := self._admit(seen.moved(asked)):
                return pb.UpdateResponse(updates=[_update(id, change)]).SerializeToString()
        return b""

    def _admit(self, container: Container) -> Limits | None:
        """Record a container, and return our change to the limits that it is about to get."""
        self.containers[container.id] = container
        if change := self._decide(self.containers.values()).get(container.id):
            self.containers[container.id] = container.moved(change)
        return change


def _container(pod: pb.Pod, container: pb.Container) -> Container:
    return Container(
        container.id,
        pod.uid,
        container.name,
        f"{pod.namespace}/{pod.name}",
        _limits(container.linux.resources),
        started=container.state in (pb.Container.RUNNING, pb.Container.PAUSED),
        has_hook=any(inheritance.HOOK_NAME in hook.args for hook in container.hooks.create_runtime),
    )


def _limits(resources: pb.Resources) -> Limits:
    cpu = resources.cpu
    return Limits(
        cpulist.parse(cpu.cpus), cpu.quota.value, cpu.period.value, cpulist.parse(cpu.mems)
    )


def _resources(change: Limits) -> pb.Resources:
    resources = pb.Resources()
    resources.cpu.cpus, resources.cpu.mems = map(cpulist.render, (change.cpus, change.mems))
    if change.quota:
        resources.cpu.quota.value, resources.cpu.period.value = change.quota, change.period
    return resources


def _update(id: str, change: Limits) -> pb.Update:
    # CRI-O would otherwise drop the plugin over one container that it cannot change.
    linux = pb.Update.Linux(resources=_resources(change))
    return pb.Update(container_id=id, linux=linux, ignore_failure=True)
