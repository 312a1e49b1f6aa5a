"""This module serves the device plugin API for one resource, from its device list."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import grpc
from google.protobuf.message import DecodeError

from devwarden.proto.status import Latency
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.kubelet.deviceplugin.admission import Admissions, Backend
from devwarden.supervisor.kubelet.deviceplugin.device_list import DeviceList
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.system.log import log

# Every list rewrites the kubelet's checkpoint, so changes that follow one closely go out together.
LIST_GAP = 0.05
# A rewrite between a container's calls would make the placer take them for two containers' calls.
# So a change waits up to this many seconds for their end.
HOLD_BACK = 0.25
# The kubelet reads these once. With advice always on, a reload can change it without registering.
OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)

Context = grpc.aio.ServicerContext[bytes, bytes]


class Service:
    """This class serves the five RPCs, and the streams on which the kubelet watches the list."""

    def __init__(self, listed: DeviceList, backend: Backend, on_stream: Callable[[], None]) -> None:
        self._admissions = admissions = Admissions(listed, backend)
        self.lists_sent = 0
        self.streams_opened = 0
        self.latencies: list[Latency] = []
        self._backend = backend
        self._on_stream = on_stream
        self._version = self._repeats = 0
        # Each open stream was last sent this version of the list.
        self._streams: dict[asyncio.Event, int] = {}
        unary = grpc.unary_unary_rpc_method_handler
        self.handler = grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": unary(self._options),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
                "Allocate": unary(self._timed("Allocate", admissions.allocate)),
                "GetPreferredAllocation": unary(
                    self._timed("GetPreferredAllocation", admissions.advise)
                ),
                "PreStartContainer": unary(self._pre_start),
            },
        )

    @property
    def listed(self) -> DeviceList:
        return self._admissions.listed

    @property
    def watched(self) -> bool:
        return bool(self._streams)

    @property
    def delivered(self) -> bool:
        return all(version == self._version for version in self._streams.values())

    def show(self, listed: DeviceList) -> None:
        if listed is not (last := self.listed):
            self._admissions.show(listed)
            if listed.ids.runs != last.ids.runs:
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
        self._admissions.kubelet_pods = None
        self._on_stream()
        try:
            while True:
                wake.clear()
                version, listed = self._version, self.listed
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
        tracker, placer = self._backend.checkpoint, self._backend.placer
        until = time.monotonic() + HOLD_BACK
        while (now := time.monotonic()) < until and placer.is_admitting(tracker.stamp(), now):
            await asyncio.sleep(0.01)

    def _timed(
        self, method: str, answer: Callable[[bytes], Awaitable[bytes]]
    ) -> Callable[[bytes, Context], Awaitable[bytes]]:
        latency = Latency(self.listed.resource.name, method)
        self.latencies.append(latency)

        async def handle(request: bytes, context: Context) -> bytes:
            started = time.perf_counter()
            self._backend.pod_resources.call_began()
            try:
                return await answer(request)
            except (Refusal, DecodeError) as refusal:
                latency.refusals += 1
                log.warning("refused %s: %s", method, refusal)
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal)[:1000])
            finally:
                self._backend.pod_resources.call_ended()
                latency.observe(time.perf_counter() - started)

        return handle
