"""A session's connections, for every request that no maker's SDK sends."""

from __future__ import annotations

import json
import urllib.request
from collections.abc import Callable, Coroutine, Mapping
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import anyio

from subflows.models.protocol import Request
from subflows.models.wire.loop import LoopThread, is_on_asyncio
from subflows.models.wire.transport import CONNECT_SECONDS, IDLE_SECONDS, Response, Send, Transfer, deliver, sending

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Connections:
    """aiohttp needs asyncio, so under trio it runs on a thread."""

    def __init__(self, *, needs_thread: bool = False) -> None:
        self._thread = LoopThread() if needs_thread or not is_on_asyncio() else None
        self._session: aiohttp.ClientSession | None = None

    async def run(self, work: Callable[[Send], Coroutine[Any, Any, T]], send: Send = lambda piece: None) -> T:
        """Await `work` on the loop where `session` can be used."""
        if self._thread is None:
            return await work(send)
        return await self._thread.run(work, send)

    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = self._new_session()
        return self._session

    def _new_session(self) -> aiohttp.ClientSession:
        return new_session()

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            if self._thread is None:
                await self._close()
                return
            async with aclosing(self._thread):
                await self.run(lambda send: self._close())

    async def _close(self) -> None:
        if self._session is not None:
            await self._session.close()


class JsonApi:
    """An address that takes requests as JSON. No redirect is followed, since the key would go along."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        import aiohttp  # noqa: F401  (now, and not on the event loop at the first request)

        self.url = url
        self._headers = {"content-type": "application/json", **headers}
        address = urlsplit(url)
        self.proxy = None
        if address.hostname not in _LOOPBACK:
            self.proxy = proxy_for(address.hostname or "", address.scheme)

    async def post(self, body: Mapping[str, Any], request: Request, transfer: Transfer) -> None:
        connections = request.resources.get(Connections)
        data = json.dumps(body, separators=(",", ":")).encode()

        async def call(send: Send) -> None:
            with transfer.running(send):
                with sending():
                    response = await connections.session().post(
                        self.url, data=data, headers=self._headers, proxy=self.proxy, allow_redirects=False
                    )
                async with response:
                    await transfer.receive(response_of(response))

        await connections.run(call, partial(deliver, request))


def new_session(**options: Any) -> aiohttp.ClientSession:
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),  # `max_concurrency` limits
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        **options,
    )


def response_of(response: aiohttp.ClientResponse) -> Response:
    return Response(response.status, response.headers, response.content.iter_any(), response.content.at_eof)


def proxy_for(host: str, *schemes: str) -> str | None:
    """The environment's proxy for the first of these schemes that has one, unless `NO_PROXY` names the host.

    aiohttp's `trust_env` would find it too, but in a worker thread for every request, and would send `.netrc`'s keys.
    """
    proxies = urllib.request.getproxies()
    proxy = next(filter(None, map(proxies.get, schemes)), None)
    if proxy is None or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
