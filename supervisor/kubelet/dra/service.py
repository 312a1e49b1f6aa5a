"""The kubelet's calls to a DRA driver: Prepare, Unprepare and the stream of health."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import grpc

from devwarden.proto.claims import DRIVER, ClaimRef
from devwarden.proto.settings import Settings
from devwarden.proto.status import Latency
from devwarden.proto.stubs import dra_pb2 as api
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.kubelet.dra import kubelet_state, specs
from devwarden.supervisor.kubelet.dra.health import DeviceHealth
from devwarden.supervisor.kubelet.dra.prepare import Preparer
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.system.clock import wait_and_clear
from devwarden.supervisor.system.log import log

PLUGIN = "v1.DRAPlugin"
HEALTH = ("v1alpha1.DRAResourceHealth", "v1.DRAResourceHealth")
# Prepare keeps trying for this many seconds. The kubelet gives it 45, and after an error takes over
# a minute to call again.
PREPARE_LIMIT = 30.0
# The health is repeated after this many seconds, since the kubelet forgets it after 30.
RESEND = 10.0

Context = grpc.aio.ServicerContext[bytes, bytes]
_Methods = dict[str, "grpc.RpcMethodHandler[bytes, bytes]"]


class Service:
    """Decodes the calls, and answers for every claim that it was asked about."""

    def __init__(self, preparer: Preparer) -> None:
        # The node's one pool has the node's name.
        self._pool = self._run_dir = ""
        self.latencies = tuple(
            Latency(DRIVER, f"Node{x}Resources") for x in ("Prepare", "Unprepare")
        )
        self._preparer = preparer
        self._health: dict[str, DeviceHealth] = {}
        self._streams: set[asyncio.Event] = set()
        calls = zip(self.latencies, (self._prepare, self._unprepare), strict=True)
        unary: _Methods = {
            each.method: grpc.unary_unary_rpc_method_handler(_timed(each, call))
            for each, call in calls
        }
        stream: _Methods = {"NodeWatchResources": grpc.unary_stream_rpc_method_handler(self._watch)}
        self.handlers = [
            grpc.method_handlers_generic_handler(f"k8s.io.kubelet.pkg.apis.dra.{PLUGIN}", unary),
            *(grpc.method_handlers_generic_handler(name, stream) for name in HEALTH),
        ]

    def configure(self, settings: Settings) -> None:
        self._pool, self._run_dir = settings.node.name, settings.paths.run_dir

    def show(self, health: dict[str, DeviceHealth]) -> None:
        if health != self._health:
            self._health = health
            for wake in self._streams:
                wake.set()

    async def _prepare(self, refs: list[ClaimRef], context: Context) -> bytes:
        limit = min(PREPARE_LIMIT, (context.time_remaining() or 2 * PREPARE_LIMIT) * 2 / 3)
        results = await asyncio.gather(*(self._prepare_one(ref, limit) for ref in refs))
        claims = {ref.uid: result for ref, result in zip(refs, results, strict=True)}
        return api.PrepareResponse(claims=claims).SerializeToString()

    async def _prepare_one(self, ref: ClaimRef, limit: float) -> api.PrepareResponse.Result:
        try:
            claim = await self._preparer.prepare(ref, limit)
        except Refusal as refusal:
            self.latencies[0].refusals += 1
            self._preparer.refusals[ref.uid] = str(refusal)
            log.warning("refused claim %s: %s", ref, refusal)
            return api.PrepareResponse.Result(error=str(refusal)[:1000])
        return encode(claim, self._pool, self._run_dir)

    async def _unprepare(self, refs: list[ClaimRef], _context: Context) -> bytes:
        await asyncio.gather(*(self._preparer.unprepare(ref.uid) for ref in refs))
        claims = {ref.uid: api.UnprepareResponse.Result() for ref in refs}
        return api.UnprepareResponse(claims=claims).SerializeToString()

    async def _watch(self, _request: bytes, context: Context) -> None:
        self._streams.add(wake := asyncio.Event())
        try:
            while True:
                await context.write(self._encoded_health())
                # Each message makes the kubelet write a file, so a node with no claims sends none.
                await wait_and_clear(wake, RESEND if self._health else None)
        except grpc.aio.BaseError:
            pass  # The kubelet left in the middle of a write.
        finally:
            self._streams.discard(wake)

    def _encoded_health(self) -> bytes:
        response = api.HealthResponse()
        for name, health in self._health.items():
            response.devices.add(
                device=api.HealthResponse.Identifier(pool_name=self._pool, device_name=name),
                health=health.code,
                last_updated_time=int(time.time()),
                message=health.reason[:250],
            )
        return response.SerializeToString()


def encode(claim: Claim, pool: str, run_dir: str) -> api.PrepareResponse.Result:
    result = api.PrepareResponse.Result()
    for part in specs.parts(claim):
        notes = [kubelet_state.note(device, claim.boot_id, run_dir) for device in part.devices]
        result.devices.add(
            request_names=[part.choice.request, *notes],
            pool_name=pool,
            device_name=part.name,
            cdi_device_ids=part.cdi_ids,
            share_id=part.choice.share or None,
        )
    return result


def _timed(
    latency: Latency, call: Callable[[list[ClaimRef], Context], Awaitable[bytes]]
) -> Callable[[bytes, Context], Awaitable[bytes]]:
    async def handle(request: bytes, context: Context) -> bytes:
        started, claims = time.perf_counter(), api.ClaimsRequest.FromString(request).claims
        try:
            return await call([ClaimRef(c.namespace, c.name, c.uid) for c in claims], context)
        finally:
            latency.observe(time.perf_counter() - started)

    return handle
