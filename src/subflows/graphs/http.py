"""The requests of `http` nodes."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import anyio
from pydantic import BaseModel

from subflows.core.errors import UsageError

if TYPE_CHECKING:
    import httpx

MAX_BODY = 10 * 2**20
MAX_REDIRECTS = 10

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[^\s/:@*\[\]]+))(?::(?P<port>\d{1,5}))?")
_FIXED_START = re.compile(r"[^{]*?://[^/?#{]*(?=[/?#]|$)|[^{]*$")


class Response(BaseModel):
    status: int
    headers: dict[str, str]
    body: Any


class Hosts:
    """Each is `name`, for any of its ports, or `name:port`."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._allowed: set[tuple[str, int | None]] = set()
        self.names = [hosts] if isinstance(hosts, str) else list(hosts)
        for host in self.names:
            if not isinstance(host, str) or not (parts := _HOST.fullmatch(host.strip().lower())):
                raise UsageError(f"allow_hosts takes names such as 'example.com' or 'localhost:8000'; got {host!r}.")
            self._allowed.add((parts["v6"] or parts["name"], int(parts["port"]) if parts["port"] else None))

    def check(self, address: str | httpx.URL) -> None:
        """Raises `UsageError`. It reads the address with the parser of the client that would call it."""
        import httpx

        try:
            url = httpx.URL(address)
        except httpx.InvalidURL as error:
            raise UsageError(f"the URL is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError("the URL must start with http:// or https://, and a host.")
        port = url.port or (443 if url.scheme == "https" else 80)
        if not {(url.host, None), (url.host, port)} & self._allowed:
            raise UsageError(f"the host {url.netloc.decode()!r} is not in allow_hosts.")

    def check_template(self, template: str) -> None:
        """The same, as far as can be told before it is rendered."""
        if fixed := _FIXED_START.match(template.strip()):
            self.check(fixed[0])
        elif not self._allowed:
            raise UsageError("no host is allowed. Name some in allow_hosts.")

    async def fetch(self, method: str, url: str, headers: dict[str, str], body: Any, timeout: float) -> Response:
        import httpx

        self.check(url)
        for name, value in headers.items():
            if not value.isascii() or re.search(r"[\r\n\0]", value):  # the client's own error would quote the value
                raise UsageError(f"the header {name!r} must be one line of ASCII.")
        with anyio.move_on_after(timeout):
            client = await anyio.to_thread.run_sync(lambda: httpx.AsyncClient(timeout=None))  # it reads certificates
            async with client:
                request = client.build_request(method, url, headers=headers, json=body)
                for _ in range(MAX_REDIRECTS + 1):
                    self.check(request.url)
                    async with contextlib.aclosing(await client.send(request, stream=True)) as response:
                        if response.next_request is None:
                            return await _read(response)
                    request, earlier = response.next_request, request.url
                    if (request.url.scheme, request.url.netloc) != (earlier.scheme, earlier.netloc):
                        for name in headers:  # any of them may be a key that is meant for the first host alone
                            request.headers.pop(name, None)
            raise UsageError(f"the server redirected more than {MAX_REDIRECTS} times.")
        raise TimeoutError(f"no whole response within {timeout:g} s. Raise the node's timeout.")


async def _read(response: httpx.Response) -> Response:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > MAX_BODY:
            raise UsageError(f"the response is over {MAX_BODY // 2**20} MB. Ask for less.")
    body: Any = content.decode(response.encoding or "utf-8", "replace")
    if "json" in response.headers.get("content-type", "").lower():
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(body)
    headers = {name: value for name, value in response.headers.items() if name != "set-cookie"}
    return Response(status=response.status_code, headers=headers, body=body)
