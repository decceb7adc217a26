"""Following a run's events through the store."""

from __future__ import annotations

from collections import deque
from typing import Any, Self

import anyio

from subflows.core.events import Event, EventReader
from subflows.core.runs import Run
from subflows.store.async_store import POLL_SECONDS, AsyncStore
from subflows.store.journal import RunJournal
from subflows.store.rows import RunRow, number_of


class StoredEvents:
    """The events of every drive. Those of a drive in this session come from memory; else it polls while one is live."""

    def __init__(self, keeper: AsyncStore, owner: str | None, id: str, here: Run | None) -> None:
        self._keeper = keeper
        self._owner = owner
        self._id = id
        self._number = number_of(id)
        self._row: RunRow | None = None
        self._seen = 0
        self._ready: deque[list[Any]] = deque()
        self._here = None if here is None else EventReader(here)
        self._earlier = here.journal.earlier_events if here and isinstance(here.journal, RunJournal) else None
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._here is not None and self._seen == self._earlier and not self._closed:
            return await anext(self._here)
        while not self._ready and not self._closed:
            await self._fetch()
            assert self._row is not None
            if not self._ready:
                if not self._row.live:
                    break
                await anyio.sleep(POLL_SECONDS)
        if self._closed or not self._ready or self._row is None:
            raise StopAsyncIteration
        self._seen += 1
        type, path, time, data = self._ready.popleft()
        return Event(type, self._id, path, time, data, self._row.data["tool_call_id"])

    async def _fetch(self) -> None:
        keeper = self._keeper
        self._row = await keeper.run(self._owner, self._id)
        self._ready.extend(await keeper.read(keeper.tables.events, self._number, self._seen))

    async def aclose(self) -> None:
        self._closed = True
