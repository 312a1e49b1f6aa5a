"""The kubelet admits a container with two calls: GetPreferredAllocation, then Allocate."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from devwarden.proto.devices import Device, Grant
from devwarden.proto.messages import Admission, Answer
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.allocations.allocation import DIGITS, Allocation, shares_of
from devwarden.supervisor.allocations.events import Allocated
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet import checkpoint
from devwarden.supervisor.kubelet.cdi import CdiSpecs
from devwarden.supervisor.kubelet.checkpoint_tracker import CheckpointTracker
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceList
from devwarden.supervisor.kubelet.pod_resources import PodResources
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.placement.placer import Placer
from devwarden.supervisor.system.schedule import Schedule

KEPT_DECISIONS = 256
# Advice waits this many seconds for a delegate. The Allocate that follows is more patient.
ADVICE_LIMIT = 3.0
# Advice waits this many seconds for a checkpoint that has only just been written.
CATCH_UP = 0.01

# This has the named unit decide an Allocate.
AskDelegate = Callable[[str, Admission], Awaitable[Answer]]
_Wanted = api.PreferredAllocationRequest.Container


class Backend(NamedTuple):
    """Every resource's endpoint uses these parts."""

    record: Allocations
    checkpoint: CheckpointTracker
    pod_resources: PodResources
    specs: CdiSpecs
    placer: Placer
    ask: AskDelegate
    schedule: Schedule


class _Decision(NamedTuple):
    """A decision has one container's response and allocation. It lacks IDs, so it can be reused."""

    response: bytes
    allocation: Allocation


class Admissions:
    """This class answers those calls for one resource, from its present list."""

    def __init__(self, listed: DeviceList, backend: Backend) -> None:
        self.listed = listed
        self._backend = backend
        # The present list's decisions are kept, by the devices that they are made of.
        self._decisions: dict[tuple[object, ...], _Decision] = {}
        # Under a delegate, the kubelet's pods are kept from its call for advice until its Allocate.
        self.kubelet_pods: frozenset[str] | None = None

    def show(self, listed: DeviceList) -> None:
        self.listed = listed
        self._decisions.clear()

    async def allocate(self, request: bytes) -> bytes:
        """Answer Allocate, or raise Refusal and record nothing."""
        backend = self._backend

        # 1. Check each container's IDs, and work out what they grant.
        containers = api.AllocateRequest.FromString(request).containers
        decisions = [
            await self._ask_delegate(each.ids)
            if self.listed.resource.delegate
            else self._from_memory(self.listed.pick(each.ids))
            for each in containers
        ]

        # 2. Record each allocation, and tell the placer what the container has so far.
        for container, decision in zip(containers, decisions, strict=True):
            allocation = replace(decision.allocation, ids=tuple(sorted(set(container.ids))))
            now = time.monotonic()
            if backend.record.apply(Allocated(allocation, now)):
                backend.schedule.soon()
            backend.placer.granted(
                self.listed.snapshot, allocation, backend.checkpoint.stamp(), now
            )

        # 3. Answer. The checkpoint and PodResources will say which pod it was.
        backend.pod_resources.wanted.set()
        return b"".join(decision.response for decision in decisions)

    def _from_memory(self, granted: dict[str, int]) -> _Decision:
        key = (*granted.items(), *self._backend.specs.names(self.listed.snapshot, granted))
        if key not in self._decisions:
            if len(self._decisions) >= KEPT_DECISIONS:
                self._decisions.clear()
            self._decisions[key] = self._decide(granted, {}, None)
        return self._decisions[key]

    async def _ask_delegate(self, ids: Sequence[str]) -> _Decision:
        listed, resource = self.listed, self.listed.resource
        pods, self.kubelet_pods = self.kubelet_pods, None
        picked = listed.pick(ids)
        devices = {key: listed.snapshot.by_key[key].device for key in picked}
        holdings = await self._backend.checkpoint.holdings_now(resource.id)
        admission = Admission(sum(picked.values()), holdings, pods)
        answer = await self._backend.ask(resource.delegate, admission)
        # The list may have changed meanwhile.
        return self._decide(_accept(self.listed, answer), devices, answer.grant)

    def _decide(
        self, granted: dict[str, int], picked: dict[str, Device], extra: Grant | None
    ) -> _Decision:
        """`picked` has the devices of the kubelet's IDs, where a delegate has chosen others."""
        backend, snapshot, resource = self._backend, self.listed.snapshot, self.listed.resource
        cdi = backend.specs.names(snapshot, granted)
        grant = _without_cdi_paths(snapshot.grant(granted, extra), cdi)
        shares = shares_of(resource, picked, {key: snapshot.by_key[key].device for key in granted})
        boot_id, run_dir = backend.record.boot_id, backend.checkpoint.run_dir
        annotation = checkpoint.annotation(resource.kind, boot_id, shares, run_dir)
        allocation = Allocation(resource.name, (), shares, grant, tuple(cdi), kind=resource.kind)
        return _Decision(_encode(grant, cdi, annotation), allocation)

    async def advise(self, request: bytes) -> bytes:
        """Answer GetPreferredAllocation."""
        tracker, placer = self._backend.checkpoint, self._backend.placer
        containers = api.PreferredAllocationRequest.FromString(request).containers
        keys = await self._delegates_choice(containers) if self.listed.resource.delegate else ()
        stamp = tracker.stamp()
        await tracker.catch_up(CATCH_UP)
        response, snapshot = api.PreferredAllocationResponse(), self.listed.snapshot
        for each in containers:
            available, now = _advisable(self.listed, each, keys), time.monotonic()
            ids = placer.advise(snapshot, available, each.must_include, each.size, stamp, now)
            response.containers.add(ids=ids)
        return response.SerializeToString()

    async def _delegates_choice(self, containers: Sequence[_Wanted]) -> tuple[str, ...]:
        """Return the keys of the devices that the delegate would grant, or none if it cannot say.

        This is also the one moment of an admission at which the kubelet can be asked for its pods.
        A call to PodResources makes the kubelet forget the IDs that it has set aside and not yet
        allocated. It has set none aside, unless its request names some that must be included.
        """
        self.kubelet_pods = None
        if len(containers) != 1:
            return ()
        backend, resource = self._backend, self.listed.resource
        client, entries = backend.pod_resources, backend.checkpoint.entries_by_pod()
        if not containers[0].must_include and (pods := await client.list_pods(entries)):
            self.kubelet_pods = pods.names
        holdings = await backend.checkpoint.holdings_now(resource.id)
        admission = Admission(containers[0].size, holdings, self.kubelet_pods, dry_run=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(ADVICE_LIMIT):
                return (await backend.ask(resource.delegate, admission)).keys
        return ()


def _advisable(listed: DeviceList, wanted: _Wanted, keys: Sequence[str]) -> list[str]:
    """Return the IDs to choose from: only those of the devices in `keys`, if they are enough."""
    available = wanted.available[:]
    if listed.masks_any:
        # The kubelet takes these for Healthy, and Allocate would refuse them.
        available = [i for i in available if not ((run := listed.ids.find(i)) and run.reason)]
    if stems := {entry.device.id for key in keys if (entry := listed.snapshot.by_key.get(key))}:
        own = [i for i in available if i in stems or i.rstrip(DIGITS) in stems]
        if len({*own, *wanted.must_include}) >= wanted.size:
            return own
    return available


def _accept(listed: DeviceList, answer: Answer) -> dict[str, int]:
    if answer.refusal:
        raise Refusal(f"{listed.resource.name}: {answer.refusal}")
    for key in answer.keys:
        entry = listed.snapshot.by_key.get(key)
        if not entry or entry.reason:
            raise listed.unhealthy(key, entry.reason if entry else "it is not listed")
    return dict.fromkeys(answer.keys, 1)


def _without_cdi_paths(grant: Grant, cdi: dict[str, Grant]) -> Grant:
    """Leave out what the CDI names stand for, since its paths may be stale when it is replayed."""
    named = {each for given in cdi.values() for each in (*given.nodes, *given.mounts)}
    nodes = tuple(node for node in grant.nodes if node not in named)
    return replace(grant, nodes=nodes, mounts=tuple(m for m in grant.mounts if m not in named))


def _encode(grant: Grant, cdi: dict[str, Grant], annotation: str) -> bytes:
    """Encode the response for one container. Several, joined, are the response for them all."""
    response = api.AllocateResponse()
    container = response.containers.add()
    container.annotations[checkpoint.ANNOTATION] = annotation
    for name, value in grant.env.items():
        container.envs[name] = value
    for name in (*cdi, *grant.cdi):
        container.cdi_devices.add(name=name)
    for node in grant.nodes:
        container.devices.add(
            container_path=node.container_path, host_path=node.path, permissions=node.permissions
        )
    for path in grant.mounts:
        container.mounts.add(container_path=path, host_path=path, read_only=True)
    return response.SerializeToString()
