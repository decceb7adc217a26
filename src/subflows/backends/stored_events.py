"""Following a run's events through the store."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import anyio

from subflows.core.events.readers import Event, EventReader
from subflows.core.jobs.tree import Run
from subflows.store.async_store import POLL_SECONDS, AsyncStore
from subflows.store.reading.cursors import Cursor, read_on
from subflows.store.rows import number_of


class StoredEvents:
    """The events of every attempt. Those of one in this session come from memory; else it polls while one is live.

    Args:
        here: The latest attempt, if it is this session's.
        find_here: Gives `here` at the first read, where finding it needs the store.
    """

    def __init__(
        self,
        store: AsyncStore,
        owner: str | None,
        id: str,
        after: int,
        here: Run | None = None,
        *,
        find_here: Callable[[], Awaitable[Run | None]] | None = None,
    ) -> None:
        number_of(id)  # refuses a malformed id at the call
        self._store = store
        self._owner = owner
        self._id = id
        self._after = after
        self._here = here
        self._find_here = find_here
        self._reader: EventReader | None = None
        self._cursor = Cursor(after, may_know_drafts=after > 0)
        self._ready: deque[Event] = deque()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._find_here is not None and not self._closed:
            self._here = await self._find_here()
            self._find_here = None
        while not self._closed:
            if self._ready:
                return self._ready.popleft()
            if self._reader is not None:
                return await anext(self._reader)
            if self._here is not None:
                await self._fetch_earlier(self._here)
                continue
            is_live = await self._fetch()
            if not self._ready:
                if not is_live:
                    break
                await anyio.sleep(POLL_SECONDS)
        raise StopAsyncIteration

    async def _fetch(self) -> bool:
        """Read the next events. False if there will be none after them."""
        run = await self._store.run(self._owner, self._id)
        events, self._cursor = await self._store.read(read_on, run, self._cursor)
        self._ready.extend(events)
        return run.live

    async def _fetch_earlier(self, here: Run) -> None:
        """Read the next events of the attempts before this session's, or else go over to that one."""
        if self._cursor.event < here.events.earlier:
            events = await self._read_stored(self._cursor.event)
            self._ready.extend(event for event in events if (event.number or 0) <= here.events.earlier)
        if self._ready:
            self._cursor = Cursor(self._ready[-1].number or 0)
        else:
            self._reader = EventReader(here, self._read_stored, self._after)

    async def _read_stored(self, after: int) -> list[Event]:
        run = await self._store.run(self._owner, self._id)
        return list(map(run.as_event, await self._store.read(run.events_after, after)))

    async def aclose(self) -> None:
        self._closed = True
