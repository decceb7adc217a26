"""`session.recover`: taking up what other processes have left, at once and from then on."""

from __future__ import annotations

import contextvars
import functools
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from subflows.backends.requests import Adopter, RunRequest
from subflows.core.errors import StoreError, UsageError, error_text
from subflows.core.scheduling.tasks import Signal
from subflows.core.sessions.notifications import NOTIFIED, Notification, ending_notification, question_notification
from subflows.core.sessions.state import SessionState
from subflows.store.async_store import AsyncStore
from subflows.store.coordination.orphans import Candidate, Undelivered
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import NotResumable, UnknownRun, id_of

logger = logging.getLogger("subflows")

POLL_SECONDS = 0.5
RETRY_SECONDS = 30
"""After the host's `child` or `deps` has raised."""
_ALONE_SECONDS = 1
_MOST_ALONE = 10


class Recovery:
    """One session's. Several may share a store, since a run is claimed in one transaction."""

    def __init__(
        self,
        session: SessionState,
        store: AsyncStore,
        resume: Callable[[SessionState, str, RunRequest], Awaitable[None]],
        delivering: anyio.Lock,
    ) -> None:
        """All that share a driver share `delivering`, since `adopt` can't tell them apart."""
        self._session = session
        self._store = store
        self._orphans = store.blocking.orphans
        self._resume = resume
        self._delivering = delivering
        self._not_before: dict[Candidate | Undelivered, float] = {}
        self._turn = anyio.Lock()
        self._scope = anyio.CancelScope()
        self._stopped: Signal | None = None  # exists once it polls

    async def start(self, adopter: Adopter) -> list[str]:
        """Gives the ids of the runs that it has resumed now."""
        async with self._turn:
            self._adopter = adopter
            self._owners = None if adopter.takes_every_owner else [self._session.owner]
            self._not_before.clear()
            resumed = await self._look(is_first=True)
        if self._stopped is None and not self._session.closed:
            self._stopped = self._session.tasks.signal()
            self._session.tasks.spawn(self._poll, contextvars.copy_context(), self._stopped.set)
        return resumed

    async def aclose(self) -> None:
        self._scope.cancel()
        if self._stopped is not None:
            await self._session.tasks.outlast(self._stopped)

    async def _poll(self) -> None:
        assert self._stopped is not None
        try:
            with self._scope:
                while True:
                    await anyio.sleep(POLL_SECONDS)
                    try:
                        async with self._turn:
                            await self._look(is_first=False)
                    except Exception as error:
                        logger.warning("runs can't be recovered for now: %s", error_text(error))
                        await anyio.sleep(5)
        finally:
            self._stopped.set()

    async def _look(self, *, is_first: bool) -> list[str]:
        store, due = self._store, {}
        for candidate in await store.read(self._orphans.candidates, self._owners):
            if self._is_due(candidate) and (run := await store.write(self._orphans.examine, candidate)) is not None:
                due[candidate] = run
        resumed = []
        for place, (candidate, run) in enumerate(sorted(due.items(), key=lambda each: _order(each[1]))):
            if await self._guarded(candidate, "resumed", functools.partial(self._take_up, run)):
                resumed.append(run.id)
                if run.summary.tries > 1 and place < min(_MOST_ALONE, len(due) - 1):
                    await anyio.sleep(_ALONE_SECONDS)
        find = functools.partial(self._orphans.undelivered, self._owners, own_too=is_first)
        for notification in await store.read(find):
            if self._is_due(notification) and not self._is_on_its_way(notification):
                await self._guarded(notification, "reported", functools.partial(self._deliver, notification))
        return sorted(resumed, key=lambda id: (len(id), id))

    def _is_due(self, what: Candidate | Undelivered) -> bool:
        return self._session.tasks.now() >= self._not_before.get(what, -math.inf)

    async def _guarded(self, what: Candidate | Undelivered, verb: str, act: Callable[[], Awaitable[Any]]) -> bool:
        """One run's trouble keeps no other from being recovered."""
        try:
            await act()
        except (NotResumable, UnknownRun):  # another process was quicker
            return False
        except StoreError:
            raise
        except Exception as error:
            is_ours = isinstance(error, UsageError)
            self._not_before[what] = math.inf if is_ours else self._session.tasks.now() + RETRY_SECONDS
            if not self._session.closed:
                said = error_text(error)
                logger.warning("%s can't be %s: %s", id_of(what.number), verb, said, exc_info=not is_ours)
            return False
        return True

    async def _take_up(self, run: RunSnapshot) -> None:
        if await self._store.read(lambda: run.definition.needs_code):
            raise UsageError("it ran a Python function that is not saved. Pass that to `resume`, or add it to `saved`.")
        session, deps = await self._adopter.session_for(run.owner), await self._adopter.deps_for(run.owner)
        await self._resume(session, run.id, RunRequest(None, deps=deps, recovers=run.attempt))

    async def _deliver(self, found: Undelivered) -> None:
        store, id = self._store, id_of(found.number)
        session = await self._adopter.session_for(found.owner)
        if session.outbox.relay is None:
            self._not_before[found] = math.inf
            return
        async with self._delivering:
            notification = await store.read(_notification, await store.run(found.owner, id), found.question)
            # During any wait, another recovery or a new attempt of the run may have taken it on.
            if self._is_on_its_way(found) or not await store.write(self._orphans.adopt, found):
                return
            if self._is_on_its_way(found):
                return
            if notification is None:
                session.outbox.discard(id, found.question)
            else:
                session.check_open()
                session.outbox.resend(notification)

    def _is_on_its_way(self, found: Undelivered) -> bool:
        """Whether a session of this process is about to deliver it, or has just done so."""
        return self._session.outbox.claims.has(id_of(found.number), found.question)


def _order(run: RunSnapshot) -> tuple[int, int]:
    """A run that has died more than once goes first, and has a moment alone. If it kills the process, the rest are
    then not blamed. Among equals the order turns each time, so the guilty one soon leads by itself.
    """
    tries = run.summary.tries
    return -tries, run.number if tries % 2 else -run.number


def _notification(run: RunSnapshot, question: str | None) -> Notification | None:
    """`None` if it is no longer true."""
    if question is None:
        return ending_notification(run, is_stored=True) if run.status in NOTIFIED else None
    return question_notification(run, run.questions[question]) if question in run.questions else None
