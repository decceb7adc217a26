import asyncio
from contextlib import contextmanager

import anyio
import pytest
import trio

from subflows.models.wire.loop import is_on_asyncio
from subflows.models.wire.transport import Transfer
from tests.models.servers import Provider


@pytest.fixture
def stalls_once_sent(monkeypatch):
    """A short `stall_timeout` counts from the server's first request, however long a busy machine takes to send it."""
    servers, serve, running = [], Provider.__enter__, Transfer.running

    @contextmanager
    def running_once_sent(transfer, send):
        seconds, transfer._stall_timeout = transfer._stall_timeout, 60

        async def start(sleep):
            while not servers[-1].requests:
                await sleep(0.01)
            transfer._stall_timeout, transfer._timer.deadline = seconds, anyio.current_time() + seconds

        with running(transfer, send):
            if is_on_asyncio():
                transfer.starting = asyncio.create_task(start(asyncio.sleep))
            else:
                trio.lowlevel.spawn_system_task(start, trio.sleep)
            yield

    monkeypatch.setattr(Provider, "__enter__", lambda self: servers.append(self) or serve(self))
    monkeypatch.setattr(Transfer, "running", running_once_sent)
