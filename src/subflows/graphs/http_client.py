"""Sends an `http` node's request with aiohttp, follows its redirects and reads the response. It needs asyncio."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urljoin

import aiohttp
from yarl import URL

from subflows.core.errors import UsageError
from subflows.models.wire.connections import proxy_for

MAX_BODY = 10 * 2**20
MAX_REDIRECTS = 10

_MAX_HEADER = 100 * 2**10  # aiohttp's 8 KiB is too little for some sites' security policies
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: Any


@dataclass(frozen=True)
class Request:
    method: str
    url: URL
    headers: dict[str, str]
    """Their names are in lower case."""
    content: bytes | None

    @classmethod
    def build(cls, method: str, url: URL, headers: dict[str, str], body: Any) -> Request:
        for name, value in headers.items():
            is_one_line = value.isascii() and not re.search(r"[\r\n\0]", value)
            if not is_one_line or not _HEADER_NAME.fullmatch(name):  # the client's own error might quote the value
                raise UsageError(f"the header {name!r} must be one line of ASCII.")
        headers = {name.lower(): value for name, value in headers.items()}
        # The client works these out. With a wrong one, the server could read part of the body as another request.
        headers.pop("content-length", None)
        headers.pop("transfer-encoding", None)
        content = None
        if body is not None:
            content = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        return cls(method, url, headers, content)

    async def send(self, client: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        headers = dict(self.headers)
        if self.content is not None:
            headers.setdefault("content-type", "application/json")
        if self.url.user or self.url.password:
            credentials = f"{self.url.user or ''}:{self.url.password or ''}"
            headers["authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        url = self.url.with_user(None)
        proxy = proxy_for(url.host_port_subcomponent or "", url.scheme, "all")
        return await client.request(
            self.method, url, headers=headers, data=self.content, proxy=proxy, allow_redirects=False
        )

    def redirected(self, status: int, url: URL) -> Request:
        method, content = self.method, self.content
        becomes_get = (status in (302, 303) and method not in ("GET", "HEAD")) or (status == 301 and method == "POST")
        if becomes_get:
            method, content = "GET", None
        if (url.scheme, url.host, url.port) != (self.url.scheme, self.url.host, self.url.port):
            return Request(method, url, {}, content)  # any header may be a key that is meant for the first host alone
        if not url.user and not url.password:
            url = url.with_user(self.url.user).with_password(self.url.password)
        headers = {name: value for name, value in self.headers.items() if name != "cookie"}  # the jar sets them now
        return Request(method, url, headers, content)


async def follow(request: Request, check: Callable[[str], URL]) -> Reply:
    """Send the request, and follow its redirects as long as `check` accepts their addresses."""
    try:
        async with _client() as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with await request.send(client) as response:
                    location = response.headers.get("Location")
                    if response.status not in _REDIRECTS or location is None:
                        return await _read(response)
                request = request.redirected(response.status, check(_resolve(location, request.url)))
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        host = request.url.host_port_subcomponent
        raise ConnectionError(f"the request to {host!r} failed: {_reason(error)}.") from None
    raise UsageError(f"the server redirected more than {MAX_REDIRECTS} times.")


def _resolve(location: str, base: URL) -> str:
    """The address that a `Location` header names."""
    try:
        return urljoin(str(base), location)
    except ValueError as error:
        raise UsageError(f"the URL is not valid: {error}") from None


def _client() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),  # `unsafe` admits a host that is an IP address
        timeout=aiohttp.ClientTimeout(),  # the node's timeout is the only one
        skip_auto_headers=["Content-Type"],
        max_line_size=_MAX_HEADER,
        max_field_size=_MAX_HEADER,
        middlewares=[_send_once],
    )


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Keep aiohttp from sending a request again when the server hangs up. Only the node's `retry` may repeat one."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
        raise aiohttp.ClientConnectionError from None


def _reason(error: Exception) -> str:
    """Why a request failed. The text of most of aiohttp's errors quotes a URL, which may hold a key."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"can't connect ({error.os_error})"
    if isinstance(error, aiohttp.ClientConnectionError):
        return "the connection was lost"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered with status {error.status}"
    if isinstance(error, aiohttp.InvalidURL):
        return "its address, or the proxy's, is not valid"
    return "the response is cut short or malformed"


async def _read(response: aiohttp.ClientResponse) -> Reply:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > MAX_BODY:
            raise UsageError(f"the response is over {MAX_BODY // 2**20} MB. Ask for less.")
    try:
        body: Any = content.decode(response.charset or "utf-8", "replace")
    except LookupError:  # the server named a charset that does not exist
        body = content.decode(errors="replace")
    headers = _headers_of(response)
    if "json" in headers.get("content-type", "").lower():
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(body)
    return Reply(response.status, headers, body)


def _headers_of(response: aiohttp.ClientResponse) -> dict[str, str]:
    """Names are in lower case, the values of a repeated header are joined, and cookies are left out."""
    values: dict[str, list[str]] = {}
    for name, value in response.raw_headers:
        values.setdefault(name.decode(errors="replace").lower(), []).append(value.decode(errors="replace"))
    values.pop("set-cookie", None)
    return {name: ", ".join(each) for name, each in values.items()}
