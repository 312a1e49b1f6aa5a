"""The connection to the API server, which follows the kubeconfig as it is at each request.

lightkube's own transport would ignore `tls-server-name` and `proxy-url`, run only some exec
plugins, and keep a client certificate until it expires.
"""

import asyncio
import time
from collections import Counter
from typing import NamedTuple

import httpx2

from devwarden.proto.files.checkpoint import file_stamp
from devwarden.proto.files.documents import BadFile
from devwarden.workers.kube import credentials, kubeconfig
from devwarden.workers.kube.credentials import Credentials
from devwarden.workers.kube.kubeconfig import Kubeconfig, Unusable
from devwarden.workers.kube.token_bucket import TokenBucket

# A watch is restarted after this many seconds, as a connection can die silently.
WATCH_LIMIT = 120.0
# This many watches may start at once, then one a second, as lightkube restarts them with no pause.
WATCH_BURST = 20


class _Route(NamedTuple):
    config: Kubeconfig
    stamps: dict[str, tuple[int, ...]]
    credentials: Credentials
    transport: httpx2.AsyncHTTPTransport

    @property
    def is_current(self) -> bool:
        unchanged = all(file_stamp(path) == stamp for path, stamp in self.stamps.items())
        return unchanged and time.time() < self.credentials.expires


class Connection(httpx2.AsyncBaseTransport):
    """Sends each request to the kubeconfig's server, whatever host it names."""

    def __init__(self, path: str) -> None:
        self.path = path
        # This names the server in messages.
        self.server = "its address"
        self.requests = Counter[str]()
        self._watches = TokenBucket(WATCH_BURST, 1.0)
        self._route: _Route | None = None
        self._opening: asyncio.Task[_Route] | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if watching := "watch" in request.url.params:
            await self._watches.take()
        route = await self._current()
        request.url = httpx2.URL(route.config.server + request.url.raw_path.decode())
        request.headers["Host"] = request.url.netloc.decode()
        request.headers["User-Agent"] = "devwarden"
        if route.credentials.authorization:
            request.headers["Authorization"] = route.credentials.authorization
        if name := route.config.cluster.tls_server_name:
            request.extensions["sni_hostname"] = name
        self.requests["WATCH" if watching else request.method] += 1
        response = await route.transport.handle_async_request(request)
        if response.status_code == 401 and route is self._route:
            self.retire()
        return response

    def retire(self) -> None:
        """Make the next request reconnect. Those that are under way get time to finish."""
        if self._route:
            loop, close = asyncio.get_running_loop(), self._route.transport.aclose
            loop.call_later(WATCH_LIMIT, lambda: loop.create_task(close()))
        self._route = None

    async def _current(self) -> _Route:
        if self._route and self._route.is_current:
            return self._route
        if not self._opening or self._opening.done():
            self.retire()
            self._opening = asyncio.create_task(self._open())
            self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        # An exec plugin may take longer than the request that has started it can wait.
        return await asyncio.shield(self._opening)

    async def _open(self) -> _Route:
        stamps = {self.path: file_stamp(self.path)}
        config = kubeconfig.load(self.path)
        stamps |= {path: file_stamp(path) for path in config.files()}
        try:
            server, proxy = map(httpx2.URL, (config.server, config.cluster.proxy_url))
            if not all(0 <= (url.port or 0) < 1 << 16 for url in (server, proxy)):
                raise Unusable("its server or its proxy-url has a port that is out of range")
            self.server = str(server.copy_with(userinfo=b""))
            proof = await credentials.obtain(config)
            transport = httpx2.AsyncHTTPTransport(
                config.tls(proof.client_pem),
                trust_env=False,
                proxy=config.cluster.proxy_url or None,
            )
        except BadFile as error:
            raise Unusable(str(error)) from None
        except httpx2.InvalidURL:
            raise Unusable("its server or its proxy-url is not a URL") from None
        except ValueError:
            raise Unusable(
                "a field that ends in -data is not base64, or a value has a NUL"
            ) from None
        self._route = _Route(config, stamps, proof, transport)
        return self._route
