"""The device plugin API for one resource, answered from its device list."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import grpc
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from devwarden.proto.devices import Device, Grant
from devwarden.proto.messages import Admission, Answer
from devwarden.proto.status import Latency
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.allocations.allocation import DIGITS, Allocation, shares_of
from devwarden.supervisor.kubelet import checkpoint
from devwarden.supervisor.kubelet.cdi import CdiSpecs
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceList
from devwarden.supervisor.kubelet.holders import HolderTracker
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.placement.placer import Placer, Question
from devwarden.supervisor.system.log import log

# Every list rewrites the kubelet's checkpoint, so changes that follow one closely go out together.
LIST_GAP = 0.05
# That would also split a container's calls in two, so a change waits up to this long for their end.
HOLD_BACK = 0.25
# More bytes, or more devices, are worked on in a thread, which lets the event loop take turns.
MANY_BYTES, MANY_DEVICES = 1 << 16, 64
KEPT_GRANTS = 256
# Seconds that advice waits for a delegate. The Allocate that follows is more patient.
ADVICE_LIMIT = 3.0
# The kubelet reads these once. With advice always on, a reload can change it without registering.
OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)

Context = grpc.aio.ServicerContext[bytes, bytes]


class AskDelegate(Protocol):
    """Has the named unit decide an Allocate, given how many IDs were picked of each device."""

    async def __call__(
        self, name: str, picked: dict[str, int], *, admission: Admission
    ) -> Answer: ...


class Backend(NamedTuple):
    """What every resource's RPCs need."""

    holders: HolderTracker
    specs: CdiSpecs
    placer: Placer
    ask: AskDelegate


class _Decision(NamedTuple):
    """One container's response, and its allocation short of the IDs."""

    response: bytes
    allocation: Allocation


class Service:
    """The five RPCs, and the streams on which the kubelet watches the list."""

    def __init__(self, listed: DeviceList, backend: Backend, on_stream: Callable[[], None]) -> None:
        self.listed = listed
        self.lists_sent = 0
        self.streams_opened = 0
        # Calls of GetPreferredAllocation that are under way.
        self.advising = 0
        self.latencies: list[Latency] = []
        self._backend = backend
        self._on_stream = on_stream
        self._version = self._repeats = 0
        # The present list's, by the devices that they are made of.
        self._decisions: dict[tuple[object, ...], _Decision] = {}
        # Under a delegate: the kubelet's pods, from its request for advice until its Allocate.
        self._kubelet_pods: frozenset[str] | None = None
        # The version of the list that each open stream was last sent.
        self._streams: dict[asyncio.Event, int] = {}
        unary = grpc.unary_unary_rpc_method_handler
        self.handler = grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": unary(self._options),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
                "Allocate": unary(self._timed("Allocate", self._allocate)),
                "GetPreferredAllocation": unary(
                    self._timed("GetPreferredAllocation", self._prefer)
                ),
                "PreStartContainer": unary(self._pre_start),
            },
        )

    @property
    def watched(self) -> bool:
        return bool(self._streams)

    @property
    def delivered(self) -> bool:
        return all(version == self._version for version in self._streams.values())

    def show(self, listed: DeviceList) -> None:
        last, self.listed = self.listed, listed
        if listed is last:
            return
        self._decisions.clear()
        if listed.runs != last.runs:
            self._wake_streams()

    def send_again(self) -> None:
        self._repeats += 1
        self._wake_streams()

    def _wake_streams(self) -> None:
        self._version += 1
        for wake in self._streams:
            wake.set()

    async def _options(self, _request: bytes, _context: Context) -> bytes:
        return OPTIONS.SerializeToString()

    async def _pre_start(self, _request: bytes, _context: Context) -> bytes:
        return b""

    async def _list_and_watch(self, _request: bytes, context: Context) -> None:
        metadata = context.invocation_metadata() or ()
        self._backend.specs.set_kubelet(" ".join(str(v) for k, v in metadata if k == "user-agent"))
        wake, sent = asyncio.Event(), None
        self._streams[wake] = -1
        self.streams_opened += 1
        self._kubelet_pods = None
        self._on_stream()
        try:
            while True:
                wake.clear()
                version, listed = self._version, self.listed
                if listed.worst_size > MANY_BYTES:
                    await asyncio.to_thread(getattr, listed, "encoded")
                message = listed.encoded, self._repeats
                if message != sent:
                    await context.write(listed.encoded)
                    self.lists_sent += 1
                self._streams[wake], sent = version, message
                await asyncio.sleep(LIST_GAP)
                await wake.wait()
                await self._let_admission_end()
        except grpc.aio.BaseError:
            pass  # The kubelet left in the middle of a write.
        finally:
            del self._streams[wake]
            self._on_stream()

    async def _let_admission_end(self) -> None:
        holders, placer = self._backend.holders, self._backend.placer
        until = time.monotonic() + HOLD_BACK
        while (now := time.monotonic()) < until and placer.is_admitting(holders.stamp(), now):
            await asyncio.sleep(0.01)

    def _timed(
        self, method: str, answer: Callable[[bytes], Awaitable[bytes]]
    ) -> Callable[[bytes, Context], Awaitable[bytes]]:
        latency = Latency(self.listed.resource.name, method)
        self.latencies.append(latency)

        async def handle(request: bytes, context: Context) -> bytes:
            started = time.perf_counter()
            self._backend.holders.call_began()
            try:
                return await answer(request)
            except (Refusal, DecodeError) as refusal:
                latency.refusals += 1
                log.warning("refused %s: %s", method, refusal)
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal)[:1000])
            finally:
                self._backend.holders.call_ended()
                latency.observe(time.perf_counter() - started)

        return handle

    async def _prefer(self, request: bytes) -> bytes:
        self.advising += 1
        try:
            return await self._advice(request)
        finally:
            self.advising -= 1

    async def _advice(self, request: bytes) -> bytes:
        holders, placer = self._backend.holders, self._backend.placer
        keys = await self._delegates_choice(request) if self.listed.resource.delegate else ()
        await holders.catch_up(stamp := holders.stamp())
        listed = self.listed
        question = placer.question(listed.snapshot, stamp, time.monotonic())
        if len(request) > MANY_BYTES or question.device_count > MANY_DEVICES:
            return await asyncio.to_thread(_preferences, listed, question, request, keys)
        return _preferences(listed, question, request, keys)

    async def _delegates_choice(self, request: bytes) -> tuple[str, ...]:
        """Return the keys of the devices that the delegate would grant, or none if it cannot say.

        This is also the one moment of an admission at which the kubelet can be asked for its pods.
        The question makes it forget IDs that it has set aside and not yet allocated, and it has
        set none aside unless it names some that must be included.
        """
        wishes = api.PreferredAllocationRequest.FromString(request).containers
        self._kubelet_pods = None
        if len(wishes) != 1:
            return ()
        holders, resource = self._backend.holders, self.listed.resource
        if not wishes[0].must_include:
            self._kubelet_pods = await holders.pods_now()
        holdings = await holders.holdings_now(resource.name)
        admission = Admission(holdings, self._kubelet_pods, dry_run=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(ADVICE_LIMIT):
                unpicked = {"": wishes[0].size}
                answer = await self._backend.ask(resource.delegate, unpicked, admission=admission)
                return answer.keys
        return ()

    async def _allocate(self, request: bytes) -> bytes:
        decided: list[tuple[_Decision, Sequence[str]]] = []
        for container in api.AllocateRequest.FromString(request).containers:
            listed = self.listed
            if delegate := listed.resource.delegate:
                pods, self._kubelet_pods = self._kubelet_pods, None
                picked = listed.pick(container.ids, check_health=False)
                devices = {key: listed.snapshot.by_key[key].device for key in picked}
                holdings = await self._backend.holders.holdings_now(listed.resource.name)
                admission = Admission(holdings, pods)
                answer = await self._backend.ask(delegate, picked, admission=admission)
                decision = self._decide(_accept(self.listed, answer), devices, answer.grant)
            else:
                decision = self._cached_decision(listed.pick(container.ids))
            decided.append((decision, container.ids))
        holders, placer = self._backend.holders, self._backend.placer
        for decision, ids in decided:
            allocation = replace(decision.allocation, ids=tuple(sorted(set(ids))))
            holders.granted(allocation)
            # The answer need not wait for this, and the kubelet's next call comes after it.
            grant = self.listed.snapshot, allocation, holders.stamp(), time.monotonic()
            asyncio.get_running_loop().call_soon(placer.granted, *grant)
        return b"".join(decision.response for decision, _ in decided)

    def _cached_decision(self, granted: dict[str, int]) -> _Decision:
        key = (*granted.items(), *self._backend.specs.names(self.listed.snapshot, granted))
        if key not in self._decisions:
            if len(self._decisions) >= KEPT_GRANTS:
                self._decisions.clear()
            self._decisions[key] = self._decide(granted, {}, None)
        return self._decisions[key]

    def _decide(
        self, granted: dict[str, int], picked: dict[str, Device], extra: Grant | None
    ) -> _Decision:
        """`picked` are the devices of the kubelet's IDs, where a delegate has chosen others."""
        snapshot, resource = self.listed.snapshot, self.listed.resource
        grant = snapshot.grant(granted, extra)
        cdi = self._backend.specs.names(snapshot, granted)
        shares = shares_of(resource, picked, {key: snapshot.by_key[key].device for key in granted})
        holders = self._backend.holders
        note = checkpoint.annotation(resource.kind, holders.boot_id, shares, holders.run_dir)
        grant = _without_named(grant, cdi)
        allocation = Allocation(resource.name, (), shares, grant, tuple(cdi), kind=resource.kind)
        return _Decision(_encode(grant, cdi, note), allocation)


def _preferences(
    listed: DeviceList, question: Question, request: bytes, keys: Sequence[str]
) -> bytes:
    """Advise the IDs of the devices in `keys`, as far as enough of them are on offer."""
    stems = {entry.device.id for key in keys if (entry := listed.snapshot.by_key.get(key))}
    response = api.PreferredAllocationResponse()
    for wish in api.PreferredAllocationRequest.FromString(request).containers:
        available: Sequence[str] = wish.available
        if listed.spares_any:
            # The kubelet takes these for Healthy, and Allocate would refuse them.
            available = [i for i in available if not ((run := listed.ids.find(i)) and run.reason)]
        if stems:
            own = [i for i in available if i in stems or i.rstrip(DIGITS) in stems]
            available = own if len({*own, *wish.must_include}) >= wish.size else available
        ids = question.answer(available, wish.must_include, wish.size)
        response.containers.add(ids=ids)
    return response.SerializeToString()


def _accept(listed: DeviceList, answer: Answer) -> dict[str, int]:
    if answer.refusal:
        raise Refusal(f"{listed.resource.name}: {answer.refusal}")
    for key in answer.keys:
        entry = listed.snapshot.by_key.get(key)
        if not entry or entry.reason:
            raise listed.unhealthy(key, entry.reason if entry else "it is not listed")
    return dict.fromkeys(answer.keys, 1)


def _without_named(grant: Grant, cdi: dict[str, Grant]) -> Grant:
    """Leave out what the CDI names stand for, since its paths may be stale when it is replayed."""
    named = {each for given in cdi.values() for each in (*given.nodes, *given.mounts)}
    nodes = tuple(node for node in grant.nodes if node not in named)
    return replace(grant, nodes=nodes, mounts=tuple(m for m in grant.mounts if m not in named))


def _encode(grant: Grant, cdi: dict[str, Grant], annotation: str) -> bytes:
    """A response for one container. Joined, several make the response for all of them."""
    response = api.AllocateResponse()
    container = response.containers.add()
    container.annotations[checkpoint.ANNOTATION] = annotation
    for name, value in grant.env.items():
        container.envs[name] = value
    for name in (*cdi, *grant.cdi):
        container.cdi_devices.add(name=name)
    for node in grant.nodes:
        path = node.path
        container.devices.add(container_path=path, host_path=path, permissions=node.permissions)
    for path in grant.mounts:
        container.mounts.add(container_path=path, host_path=path, read_only=True)
    return response.SerializeToString()
