"""Keeping a session's remote runs up to date, with one poll of the store for all of them."""

from __future__ import annotations

import contextvars
import logging

import anyio

from subflows.backends.cluster.changes import changes
from subflows.backends.cluster.remote_runs import RemoteRun
from subflows.backends.stored_events import StoredEvents
from subflows.core.errors import StoreError
from subflows.core.scheduling.tasks import Signal
from subflows.store.async_store import POLL_SECONDS, AsyncStore

logger = logging.getLogger("subflows")


class Follower:
    def __init__(self, store: AsyncStore) -> None:
        self.store = store
        self.remotes: dict[RemoteRun, None] = {}
        self.turn = anyio.Lock()
        self.idle: Signal | None = None  # exists while the task that polls does
        self.pause = anyio.CancelScope()

    def add(self, remote: RemoteRun) -> None:
        self.remotes[remote] = None
        if self.idle is None:
            self.idle = self.store.tasks.signal()
            self.store.tasks.spawn(self._poll, contextvars.copy_context(), self._set_idle)

    async def _poll(self) -> None:
        now, took = self.store.tasks.now, 0.0
        try:
            while self.remotes:
                with anyio.CancelScope() as self.pause:
                    await anyio.sleep(min(max(POLL_SECONDS, took), 2))  # with very many runs, leave the reader free
                began = now()
                try:
                    await self.refresh(*self.remotes)
                except StoreError as error:
                    logger.warning("the cluster's runs go on, but can't be followed for now: %s", error)
                took = now() - began
        finally:
            self._set_idle()

    def _set_idle(self) -> None:
        if self.idle is not None:
            self.idle.set()
            self.idle = None

    async def refresh(self, *remotes: RemoteRun) -> None:
        async with self.turn:
            bookmarks = [remote.bookmark for remote in remotes if not remote.done.is_set()]
            found = await self.store.read(changes, self.store.blocking, bookmarks) if bookmarks else {}
            for remote in remotes:
                if remote.bookmark.number in found and not remote.done.is_set():
                    change = found[remote.bookmark.number]
                    if change is None:
                        remote.drop(deleted=True)
                    else:
                        remote.apply(change)
                if remote.done.is_set():
                    self.remotes.pop(remote, None)

    async def aclose(self) -> None:
        self.remotes.clear()
        self.pause.cancel()
        if self.idle is not None:
            await self.store.tasks.outlast(self.idle)


class FollowedEvents(StoredEvents):
    """A run's record is never behind the event that its reader has just been given."""

    def __init__(self, follower: Follower, remote: RemoteRun, after: int) -> None:
        super().__init__(follower.store, remote.session.owner, remote.id, after)
        self._follower = follower
        self._remote_run = remote

    async def _fetch(self) -> bool:
        is_live = await super()._fetch()
        remote = self._remote_run
        if remote.bookmark.cursor.event < self._cursor.event:
            with anyio.CancelScope(shield=True):
                await self._follower.refresh(remote)
        was_dropped = remote.session.closed and remote.done.is_set()  # it may go on for days, but not in this session
        return is_live and not was_dropped
