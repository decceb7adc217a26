"""The step behind an `http` node, and the hosts that it may reach."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, urlsplit

import anyio
import anyio.to_thread
from pydantic import BaseModel, RootModel, model_serializer

from subflows.core.errors import UsageError
from subflows.core.imports import load
from subflows.core.secrets.values import HIDDEN, Secrets
from subflows.models.wire.loop import LoopThread, is_on_asyncio

if TYPE_CHECKING:
    from yarl import URL

T = TypeVar("T")

_MAX_URL = 65536
_UNESCAPED = "!$%&'()*+,/:;=?@[\\]^|"
"""Characters that are sent as the graph wrote them, in a path or a query."""

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[^\s/:@*\[\]]+))(?::(?P<port>\d{1,5}))?")
_FIXED_START = re.compile(r"[^{]*?://[^/?#{]*(?=[/?#]|$)|[^{]*$")


class Response(BaseModel):
    status: int
    headers: dict[str, str]
    body: Any


class _Masked(RootModel[tuple[Any, Any]]):
    """An argument of a step, and what a record shows in its place. The step's fingerprint is of the argument."""

    def get_secret_value(self) -> Any:
        return self.root[0]

    @model_serializer
    def _shown(self) -> Any:
        return self.root[1]


class Hosts:
    """The hosts that a graph may reach. Each is `name`, for any of its ports, or `name:port`."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self.names = [hosts] if isinstance(hosts, str) else list(hosts)
        self._allowed = {_name_and_port(host) for host in self.names}

    def check(self, address: str) -> URL:
        """Return the URL to request, or raise `UsageError`. The client gets this object, and parses nothing again."""
        url = _parse(address)
        if not {(url.host, None), (url.host, url.port)} & self._allowed:
            raise UsageError(f"the host {url.host_port_subcomponent!r} is not in allow_hosts.")
        return url

    def check_template(self, template: str) -> None:
        """Check as much of a URL as is known before its template is rendered."""
        if fixed := _FIXED_START.match(template.strip()):
            self.check(fixed[0])
        elif not self._allowed:
            raise UsageError("no host is allowed. Name some in allow_hosts.")

    def step(self, method: str, url: str, headers: dict[str, str], body: Any, timeout: float) -> tuple[Any, ...]:
        """The function and the arguments for `ctx.step`, which keeps the arguments of a step that fails."""

        async def fetch(*shown: object) -> Response:
            return await self.fetch(method, url, headers, body, timeout)

        secrets = Secrets(url, headers, body)
        shown = (secrets.hide(url), dict.fromkeys(headers, HIDDEN), secrets.hide_within(body))
        return fetch, method, *map(_Masked, zip((url, headers, body), shown, strict=True)), timeout

    async def fetch(self, method: str, url: str, headers: dict[str, str], body: Any, timeout: float) -> Response:
        if any(HIDDEN in text for text in (url, *headers.values())):
            raise UsageError(f"the request has {HIDDEN} in place of a secret. Write the secret in the node itself.")
        checked = self.check(url)
        # The first import reads certificates, which would block the event loop.
        await anyio.to_thread.run_sync(load, "subflows.graphs.http_client")
        from subflows.graphs.http_client import Request, follow

        request = Request.build(method, checked, headers, body)
        with anyio.move_on_after(timeout):
            reply = await _on_asyncio(lambda: follow(request, self.check))
            hide = Secrets(url, headers).hide_within  # a server may quote them
            return Response(status=reply.status, headers=hide(reply.headers), body=hide(reply.body))
        raise TimeoutError(f"no whole response within {timeout:g} s. Raise the node's timeout.")


async def _on_asyncio(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """aiohttp needs asyncio, so under trio the work runs on a thread."""
    if is_on_asyncio():
        return await work()
    async with contextlib.aclosing(LoopThread()) as thread:
        return await thread.run(lambda send: work(), lambda piece: None)


def _name_and_port(host: object) -> tuple[str, int | None]:
    parts = _HOST.fullmatch(host.strip().lower()) if isinstance(host, str) else None
    if parts is None:
        raise UsageError(f"allow_hosts takes names such as 'example.com' or 'localhost:8000'; got {host!r}.")
    name = parts["v6"] or parts["name"]
    with contextlib.suppress(ValueError):
        name = ipaddress.IPv6Address(name).compressed  # as a parsed URL spells it
    port = int(parts["port"]) if parts["port"] else None
    return name, port


def _parse(address: str) -> URL:
    from yarl import URL

    if len(address) > _MAX_URL:
        raise UsageError(f"the URL is not valid: it is longer than {_MAX_URL:,} characters.")
    if re.search(r"[\x00-\x1f\x7f]", address):
        raise UsageError("the URL is not valid: it has a control character, such as a line break.")
    try:
        url, parts = URL(address), urlsplit(address)
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError("the URL must start with http:// or https://, and a host.")
        # yarl would undo escapes such as %2F, which breaks a signed URL and lets %2E%2E climb out of a path.
        path, query = quote(parts.path or "/", _UNESCAPED), quote(parts.query, _UNESCAPED + "`{}")
        return url.join(URL.build(path=path, query_string=query, encoded=True))
    except ValueError as error:
        reason = "write any @ / ? # in its password as %40 %2F %3F %23." if "@" in address else error  # it quotes them
        raise UsageError(f"the URL is not valid: {reason}") from None
