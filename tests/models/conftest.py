import asyncio

import pytest

from subflows.models.providers.remote import Watch
from tests.models.servers import Provider


@pytest.fixture
def stalls_once_sent(monkeypatch):
    """A short `stall_timeout` counts from the server's first request, however long a busy machine takes to send it."""
    servers, serve, watch = [], Provider.__enter__, Watch.__aenter__

    def put_off(self):
        if not servers[-1].requests:
            self.heard()
            asyncio.get_running_loop().call_later(0.01, put_off, self)

    async def enter(self):
        put_off(await watch(self))
        return self

    monkeypatch.setattr(Provider, "__enter__", lambda self: servers.append(self) or serve(self))
    monkeypatch.setattr(Watch, "__aenter__", enter)
