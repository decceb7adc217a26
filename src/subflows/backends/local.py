"""Runs that run in this process and are kept in memory. The other backends change what they must of this one."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.factory import factory_of
from subflows.agents.overrides import put_in_force
from subflows.backends.memory_replays import RecentRuns
from subflows.backends.requests import Adopter, RunRequest
from subflows.core.errors import UsageError, unknown
from subflows.core.events.readers import Event, EventReader
from subflows.core.jobs import messages
from subflows.core.jobs.replay import Replay
from subflows.core.jobs.tree import Job, Run
from subflows.core.records import WorkflowRecord
from subflows.core.scheduling.budgets import Budget, MemoryLedger, NamedLedger
from subflows.core.scheduling.open_batches import OpenBatches
from subflows.core.scheduling.tasks import Tasks
from subflows.core.sessions.state import SessionRun, SessionState
from subflows.core.usage import NO_USAGE, Usage

if TYPE_CHECKING:
    from subflows.store.async_store import AsyncStore


class LocalBackend:
    """One serves a root session and its children, so each method is told whose call it is.

    A run of another owner is unknown to a session, in every method.
    """

    store: AsyncStore | None = None
    """Known once it is open."""
    has_workers = False
    """Other processes do its runs."""

    def __init__(self) -> None:
        self._ledgers: dict[str, MemoryLedger] = {}
        self._message_numbers = itertools.count(1)
        self._recent: dict[SessionState, RecentRuns] = {}

    async def open(self, tasks: Tasks) -> None:
        """Called before any other method."""
        self._tasks = tasks

    def admit(self, session: SessionState) -> None:
        """A session has opened. Raises if this backend can't keep its promises."""

    async def leave(self, session: SessionState) -> None:
        """A session is closing, with its children."""
        for each in session.family():
            self._recent.pop(each, None)
        await session.aclose()

    async def aclose(self) -> None:
        """Called after the root has left, or `open` has failed. It may be called twice."""

    # Starting

    def check(self, request: RunRequest) -> None:
        """Raises for an argument that this backend can't honour."""
        if request.detach:
            raise UsageError("detach hands a run to a cluster, and this session has none. Give Session(cluster=...).")

    async def start(self, session: SessionState, request: RunRequest) -> SessionRun:
        """Returns before the run's first line. If the caller is cancelled instead, no run is left behind."""
        await checkpoint_if_cancelled()
        run = first_attempt(session, request)
        if request.reuse_kind is not None:
            run.serve_from(self._replay(session, request))
        if request.reuse in session.live:
            run.local(OpenBatches).carry(session.find_local(request.reuse).local(OpenBatches).intents.values())
        session.launch(run, background=request.background)
        if session not in self._recent:
            self._recent[session] = RecentRuns(session)
        self._recent[session].add(run, request.origins)
        return run

    async def dry_replay(self, session: SessionState, request: RunRequest) -> Replay[Job]:
        """What a run with this `reuse` would be served."""
        return self._replay(session, request)

    def _replay(self, session: SessionState, request: RunRequest) -> Replay[Job]:
        replay: Replay[Job] = Replay((), {}, ())
        if request.reuse is not None:
            parent, latest = session.find_local(request.reuse), request.origins * (request.reuse_kind == "latest")
            replay = self._recent[session].replay(parent, request.rerun, latest)
        replay.reuse = request.reuse_kind
        return replay

    async def value(self, run: SessionRun, request: RunRequest) -> Any:
        """Wait for a foreground run's value. The run ends before the caller leaves."""
        assert isinstance(run, Run)
        return await run.value()

    async def resume(self, session: SessionState, id: str, request: RunRequest) -> None:
        raise UsageError("resume needs a store. Give Session(store=...) one, or start a new run with reuse=.")

    async def recover(self, session: SessionState, adopter: Adopter) -> list[str]:
        raise UsageError("recover needs a store. Give Session(store=...) one.")

    # Budgets

    def ledger_named(self, name: str) -> NamedLedger:
        if name not in self._ledgers:
            self._ledgers[name] = MemoryLedger(name, self._tasks)
        return self._ledgers[name]

    async def spent(self, budget: Budget) -> Usage:
        ledger = self._ledgers.get(budget.name)
        return NO_USAGE if ledger is None else ledger.usage(budget.per)

    # Following

    async def wait(self, session: SessionState, id: str, paused: bool) -> WorkflowRecord:
        run = session.find_local(id)
        while paused and not run.done.is_set():
            if run.status == "paused" and self.store is not None:
                await self.store.catch_up(run)
            if run.status == "paused":
                return WorkflowRecord(run)
            if not run.done.is_set():
                await run.changed()
        await run.done.wait()
        return WorkflowRecord(run)

    async def inspect(self, session: SessionState, id: str) -> WorkflowRecord:
        return WorkflowRecord(session.find_local(id))

    async def runs(self, session: SessionState, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        wanted = [run for run in reversed(session.runs.values()) if status in (None, run.status)]
        return [WorkflowRecord(run) for run in wanted[:limit]]

    async def artifact(self, session: SessionState, id: str, name: str) -> bytes:
        run = session.find_local(id)
        if name not in run.artifacts:
            raise unknown("artifact", name, run.artifacts)
        return run.artifacts.blobs[run.artifacts[name]["sha256"]]

    def events(self, session: SessionState, id: str, after: int) -> AsyncIterator[Event]:
        return EventReader(session.find_local(id), after=after)

    # Steering

    async def answer(self, session: SessionState, id: str, name: str, value: Any, reason: str | None) -> None:
        from subflows.backends.answering import answer

        await answer(session, self.store, id, name, value, reason)

    async def send(self, session: SessionState, id: str, path: str, text: str, is_from_model: bool) -> list[str]:
        if self.store is not None:
            return await self.store.send(session.owner, id, messages.SentMessage(0, path, text, is_from_model))
        run = session.find_local(id)
        if run.root.ending is not None:
            raise messages.has_ended(id, run.root.ending.status)
        return messages.deliver(run, messages.SentMessage(next(self._message_numbers), path, text, is_from_model))

    async def cancel(self, session: SessionState, id: str) -> None:
        await session.cancel([session.find_local(id)])

    async def cancel_all(self, session: SessionState) -> None:
        await session.cancel(session.local_runs(live=True))

    async def cancel_stored(self, session: SessionState, suppress_notification: bool) -> None:
        """Cancel all of the owner's runs that have not ended, wherever they are."""


def first_attempt(session: SessionState, request: RunRequest) -> Run:
    run = session.prepare(
        request.workflow, request.input, request.limits, request.deps, request.tool_call_id, untrusted=request.untrusted
    )
    put_in_force(run, request.overrides, factory_of(session).registry)
    return run
