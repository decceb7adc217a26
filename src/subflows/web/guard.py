"""Who may speak to the server: whoever has its address, from no other site."""

from __future__ import annotations

import os
import secrets
import time
from pathlib import Path

import anyio.to_thread
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
_NO_TOKEN = "the token is missing or out of date. Open the whole address that `subflows ui` printed."
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


class Ticket:
    """Stands in for the token on a browser's command line, which every user of the machine can list.

    A file that only its owner can read would do, but a sandboxed browser can't open one.
    """

    SECONDS = 120

    def __init__(self) -> None:
        self.code = secrets.token_urlsafe(24)
        self._expires = time.monotonic() + self.SECONDS

    async def redeem(self, scope: Scope) -> bool:
        """True once, for a request that shows it in time, unless that is known to come from another user."""
        if not _begins_with(scope, self.code) or await anyio.to_thread.run_sync(_is_from_another_user, scope):
            return False
        expires, self._expires = self._expires, float("-inf")
        return time.monotonic() < expires


class Guard:
    """The token is the first part of every path. A cookie would go to every other port of this machine as well."""

    def __init__(self, app: ASGIApp, port: int, token: str, ticket: Ticket | None = None) -> None:
        self.app = app
        self.ticket = ticket
        self.token = token
        self.hosts = {name if port == 80 else f"{name}:{port}" for name in ("127.0.0.1", "localhost")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._refusal(scope)
        if refusal is None and _begins_with(scope, self.token):
            await self.app({**scope, "root_path": f"/{self.token}"}, receive, hardened)
        elif refusal is None and self.ticket is not None and await self.ticket.redeem(scope):
            await RedirectResponse(f"/{self.token}/", 303)(scope, receive, hardened)
        else:
            await JSONResponse({"error": refusal or _NO_TOKEN}, 403)(scope, receive, hardened)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if host not in self.hosts:
            return f"this server answers only as {' or '.join(sorted(self.hosts))}."
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return "requests from other sites are refused."
        return None


def _begins_with(scope: Scope, secret: str) -> bool:
    given = scope["path"].removeprefix("/").partition("/")[0]
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_from_another_user(scope: Scope) -> bool:
    """Whoever lists a ticket may be quicker than the browser. Only Linux says who is at the other end."""
    ports = [f"{scope[end][1] or 0:04X}" for end in ("client", "server")]
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, user, *_ = line.split()
            if [local[-4:], remote[-4:]] == ports and int(user) not in (os.getuid(), 0):
                return True
    return False
