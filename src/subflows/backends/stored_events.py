"""Following a run's events through the store."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import anyio

from subflows.core.events import Event, EventReader
from subflows.core.runs import Run
from subflows.store.async_store import POLL_SECONDS, AsyncStore, attempt_of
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
        here: Run | None = None,
        *,
        find_here: Callable[[], Awaitable[Run | None]] | None = None,
    ) -> None:
        number_of(id)  # refuses a malformed id at the call
        self._store = store
        self._owner = owner
        self._id = id
        self._here = here
        self._find_here = find_here
        self._reader: EventReader | None = None
        self._fetched = 0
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
            if self._here is not None and self._fetched == attempt_of(self._here).earlier_events:
                self._reader = self._reader or EventReader(self._here, self._read_own)
                return await anext(self._reader)
            is_live = await self._fetch()
            if not self._ready:
                if not is_live:
                    break
                await anyio.sleep(POLL_SECONDS)
        raise StopAsyncIteration

    async def _fetch(self) -> bool:
        """Read the next events. False if there will be none after them."""
        run = await self._store.run(self._owner, self._id)
        events = await self._store.read(run.events_after, self._fetched)
        if self._here is not None:
            events = events[: attempt_of(self._here).earlier_events - self._fetched]
        self._fetched += len(events)
        self._ready.extend(map(run.as_event, events))
        return run.live

    async def _read_own(self, after: int) -> list[Event]:
        """Events of the attempt in this session that have left its memory."""
        run = await self._store.run(self._owner, self._id)
        return list(map(run.as_event, await self._store.read(run.events_after, self._fetched + after)))

    async def aclose(self) -> None:
        self._closed = True
