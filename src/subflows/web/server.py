"""The inspector on a loopback port."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator

import anyio
import anyio.to_thread
import uvicorn

from subflows.core.errors import UsageError
from subflows.session import Session
from subflows.web.api import Api
from subflows.web.guard import Guard, Ticket
from subflows.web.resumes import Resumes, SessionFor


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the caller's, who has runs to stop


@contextlib.asynccontextmanager
async def serving(
    session: Session, session_for: SessionFor, port: int = 0, ticket: Ticket | None = None
) -> AsyncIterator[str]:
    """Gives the page's address. Leaving the block stops the runs that were resumed there. Needs asyncio."""
    with _listen(port) as listener:
        port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
        async with anyio.create_task_group() as group:
            api = Api(session, Resumes(group, session_for))
            config = uvicorn.Config(
                Guard(api.app, port, token, ticket), lifespan="off", ws="none", proxy_headers=False,
                server_header=False, log_config=None, access_log=False, timeout_graceful_shutdown=2,
            )  # fmt: skip
            server = _Server(config)

            async def serve() -> None:
                with anyio.CancelScope(shield=True):  # it is stopped by its flag, so that it closes its connections
                    await server.serve([listener])
                    await anyio.to_thread.run_sync(api.comparisons.close)

            group.start_soon(serve)
            try:
                yield f"http://127.0.0.1:{port}/{token}/"
            finally:
                api.closing = server.should_exit = True
                group.cancel_scope.cancel()


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"a port is a number up to 65535; got {port}.")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise UsageError(f"can't listen on port {port} ({why}). Pick another, or leave --port out.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener
