"""Pinning through CRI: list the containers, and update each one once it has started.

It polls, because containerd 1.7 hands each CRI event to only one subscriber, and that must be
the kubelet. This module loads gRPC.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import grpc
import msgspec
from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.stubs import cri_pb2 as pb
from devwarden.workers.cpu.pinning.plan import Container, Limits
from devwarden.workers.cpu.pinning.spec import NO_SUCH_CONTAINER
from devwarden.workers.host.cri import Cri, OciCpu

# Each update runs the OCI runtime, which can take longer than a probe may.
_UPDATE_LIMIT = 30.0
_UPDATES_AT_ONCE = 8
_State = pb.ListContainersResponse


class CriPinner(Cri):
    def __init__(self, path: str, reread_every: float) -> None:
        super().__init__(path)
        self._reread_every = reread_every
        # This is 0 if the PID is unknown, or the host root shows another machine.
        self.runtime_pid = 0
        self._reread_at: dict[str, float] = {}
        self.updates: dict[str, tuple[Limits, grpc.Future[bytes]]] = {}
        self.containers: dict[str, Container] = {}
        # The runtime has listed its containers at least once.
        self.ready = False

    def poll(self, seconds: float) -> None:
        """Catch up with the runtime. What does not fit into `seconds` is left for the next poll."""
        until = time.monotonic() + seconds
        if not (self.version or self.fetch_version(seconds)):
            return
        try:
            listing = self.call("ListContainers", b"", until - time.monotonic())
            live = {
                each.id: each
                for each in pb.ListContainersResponse.FromString(listing).containers
                # A container without this label is not the kubelet's.
                if each.state != _State.EXITED and "io.kubernetes.pod.uid" in each.labels
            }
            self.containers = {id: self._container(each) for id, each in live.items()}
            self._reread_at = {id: at for id, at in self._reread_at.items() if id in live}
            self.ready, self.trouble = True, ""
            for id, each in live.items():
                if each.state == _State.RUNNING and time.monotonic() >= self._reread_at.get(id, 0):
                    self._read(id, until - time.monotonic())
        except grpc.RpcError as error:
            self._failed(error)

    def apply(self, changes: Mapping[str, Limits]) -> Mapping[str, Limits]:
        """Send changes, and return those sent. Never wait: the runtime asks NRI about each."""
        sent = {}
        for id, change in changes.items():
            if len(self.updates) < _UPDATES_AT_ONCE and id not in self.updates:
                linux = pb.Resources(
                    cpuset_cpus=cpulist.render(change.cpus),
                    cpuset_mems=cpulist.render(change.mems),
                    cpu_quota=change.quota,
                    cpu_period=change.period,
                )
                request = pb.UpdateContainerResourcesRequest(container_id=id, linux=linux)
                call = self._method("UpdateContainerResources")
                self.updates[id] = change, call.future(request.SerializeToString(), _UPDATE_LIMIT)
                sent[id] = change
        return sent

    def finished(self) -> Iterator[tuple[str, Limits, str]]:
        """Yield each finished update: the container's ID, the change, and any refusal."""
        for id, (change, future) in list(self.updates.items()):
            if future.done():
                del self.updates[id]
                error = future.exception()
                if isinstance(error, grpc.RpcError):
                    unknown = error.code() == grpc.StatusCode.NOT_FOUND
                    why = (error.details() or error.code().name)[:300]
                    yield id, change, NO_SUCH_CONTAINER if unknown else why
                else:
                    yield id, change, ""

    def _container(self, listed: _State.Container) -> Container:
        """Return a listed container. It counts as started once `_read` has its limits."""
        if known := self.containers.get(listed.id):
            return known
        uid, namespace, pod, name = (
            listed.labels.get(f"io.kubernetes.{key}", "")
            for key in ("pod.uid", "pod.namespace", "pod.name", "container.name")
        )
        return Container(listed.id, uid, name, f"{namespace}/{pod}", started=False, new=self.ready)

    def _read(self, id: str, seconds: float) -> None:
        try:
            limits = self._limits(id, seconds)
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNKNOWN):
                return  # It has been removed since the listing.
            raise
        self.containers[id] = replace(self.containers[id], limits=limits, started=True)
        self._reread_at[id] = time.monotonic() + self._reread_every

    def _limits(self, id: str, seconds: float) -> Limits:
        until = time.monotonic() + seconds
        linux = self.container_status(id, seconds).status.resources.linux
        cpu = OciCpu(linux.cpuset_cpus, linux.cpuset_mems, linux.cpu_quota, linux.cpu_period)
        if not cpu.cpus:
            # containerd's status lacks what NRI has set, which only the container's spec shows.
            with suppress(msgspec.DecodeError):
                in_spec = self.container_spec(id, until - time.monotonic()).resources.cpu
                cpu = in_spec if in_spec.cpus else cpu
        return Limits(cpulist.parse(cpu.cpus), cpu.quota, cpu.period, cpulist.parse(cpu.mems))
