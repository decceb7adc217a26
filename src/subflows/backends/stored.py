"""Runs that run in this process and are kept in a store, where other processes' runs can be reached too."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.factory import factory_of
from subflows.agents.overrides import GivenOverrides, put_in_force
from subflows.agents.registry import Registry
from subflows.backends.local import LocalBackend, first_attempt
from subflows.backends.recovery import Recovery
from subflows.backends.requests import Adopter, RunRequest
from subflows.backends.stored_events import StoredEvents
from subflows.core.errors import StoreError, UsageError, unknown
from subflows.core.events.readers import Event
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.replay import Replay
from subflows.core.jobs.tree import Job, Run
from subflows.core.records import WorkflowRecord
from subflows.core.scheduling.budgets import Budget, NamedLedger
from subflows.core.scheduling.tasks import Tasks
from subflows.core.sessions.state import SessionRun, SessionState
from subflows.core.usage import Usage
from subflows.store.async_store import AsyncStore, attempt_of
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import Definition, Lease, already_running, is_final, number_of
from subflows.store.store import Store
from subflows.workflows import definitions


@dataclass(frozen=True, slots=True)
class NextAttempt:
    """What a start or a resume has decided. It is the same whether this process or a worker will run it."""

    session: SessionState
    request: RunRequest
    definition: Definition
    earlier: RunSnapshot | None
    """The run that is resumed."""

    def take(self, store: Store, lease: Lease | None = None) -> RunSnapshot:
        """Store it, with this process as its driver. This blocks."""
        owner, request = self.session.owner, self.request
        notifies = request.background and self.session.outbox.relay is not None
        if self.earlier is not None:
            return store.claim(owner, self.earlier.id, self.definition, lease, notifies, request.recovers)
        call_id = request.tool_call_id
        reuse, kind, families = request.reuse, request.reuse_kind, request.families
        return store.create(owner, self.definition, call_id, reuse, lease, request.origins, notifies, kind, families)


class StoredBackend(LocalBackend):
    store: AsyncStore

    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry = registry
        self._blocking = store
        self._recoveries: dict[SessionState, Recovery] = {}

    async def open(self, tasks: Tasks) -> None:
        self.store = AsyncStore(self._blocking, tasks)
        self._delivering = anyio.Lock()
        await self.store.open()

    async def leave(self, session: SessionState) -> None:
        try:
            await self._stop_recovering(session)
        finally:
            await session.aclose()

    async def _stop_recovering(self, session: SessionState) -> None:
        if not self._recoveries:
            return
        family = list(session.family())
        session.refuse_runs()
        for recovery in [self._recoveries.pop(each) for each in family if each in self._recoveries]:
            await recovery.aclose()

    async def aclose(self) -> None:
        await self.store.aclose()

    # Starting

    async def start(self, session: SessionState, request: RunRequest) -> SessionRun:
        await checkpoint_if_cancelled()
        limits = session.limits_for(request.limits)
        definition = definitions.define(request.workflow, request.input, limits, request.limits, self._registry)
        definition = replace(definition, untrusted=request.untrusted, budgets=session.budgets)
        definition = definitions.with_overrides(definition, request.overrides)
        if request.reuse is not None:
            await self.store.flush(request.reuse)
        return await self._begin(NextAttempt(session, request, definition, None))

    async def dry_replay(self, session: SessionState, request: RunRequest) -> Replay[Job]:
        if request.reuse is None:
            return await super().dry_replay(session, request)
        earlier = await self.store.run(session.owner, request.reuse)
        replay = await self.store.read(self._blocking.dry_replay, earlier, request.families, self.store)
        replay.reuse = request.reuse_kind or replay.reuse
        return replay

    async def resume(self, session: SessionState, id: str, request: RunRequest) -> None:
        earlier = await self.store.run(session.owner, id)
        if id in session.live:  # an attempt that has lost the store may still be stopping
            raise already_running(id)
        earlier.check_resumable()
        stored = await self.store.read(lambda: earlier.definition)
        if stored.is_evaluation and request.input is None:
            raise UsageError(
                f"{id} is an evaluation, whose cases are not stored. Use session.evaluate(..., resume={id!r}), "
                "or `subflows resume` if the command line started it."
            )
        definition = definitions.revise(stored, request.workflow, session.limits, request.limits, self._registry)
        definition = replace(definition, budgets=tuple(dict.fromkeys(stored.budgets + session.budgets)))
        definition = definitions.with_overrides(definition, request.overrides)
        await self._begin(NextAttempt(session, request, definition, earlier))

    async def recover(self, session: SessionState, adopter: Adopter) -> list[str]:
        if session not in self._recoveries:
            self._recoveries[session] = Recovery(session, self.store, self.resume, self._delivering)
        return await self._recoveries[session].start(adopter)

    async def _begin(self, attempt: NextAttempt) -> SessionRun:
        session, request, earlier = attempt.session, attempt.request, attempt.earlier
        definition = replace(attempt.definition, model=definitions.model_of(self._registry))
        if earlier is None:
            run = first_attempt(session, request)
        else:
            workflow = request.workflow or definitions.recall(earlier.id, definition.workflow, self._registry)
            run = later_attempt(session, earlier, definition, workflow, request.deps, request.overrides)
        take = partial(replace(attempt, definition=definition).take, self._blocking)
        has_results = earlier is not None or request.reuse_kind is not None
        await self.store.begin(run, take, replay=has_results, rerun=request.rerun)
        session.launch(run, background=request.background)
        return run

    # Budgets

    def ledger_named(self, name: str) -> NamedLedger:
        return self.store.ledger_named(name)

    async def spent(self, budget: Budget) -> Usage:
        return await self.store.spent(budget)

    # Following

    async def wait(self, session: SessionState, id: str, paused: bool) -> WorkflowRecord:
        if await self._latest_here(session, id) is not None:
            return await super().wait(session, id, paused)
        return await self._record(await self.store.wait(session.owner, id, paused=paused))

    async def _latest_here(self, session: SessionState, id: str) -> Run | None:
        """This session's attempt of the run, unless another session has taken the run further since."""
        run = _attempt_in(session, id)
        if run is None or not run.done.is_set() or is_final(run.status, run.endings):
            return run
        try:
            stored = await self.store.run(session.owner, id)
        except (UsageError, StoreError):  # closed, pruned or out of reach
            return _attempt_in(session, id)
        latest = _attempt_in(session, id)  # this session may have resumed it meanwhile
        has_moved_on = stored.attempt > attempt_of(run).number or (run.parked and stored.status != "paused")
        if has_moved_on and latest is run:
            return None
        return latest

    async def _record(self, stored: RunSnapshot) -> WorkflowRecord:
        return WorkflowRecord(await self.store.read(stored.load))

    async def inspect(self, session: SessionState, id: str) -> WorkflowRecord:
        return await self._record(await self.store.run(session.owner, id))

    async def runs(self, session: SessionState, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        return [WorkflowRecord(stored) for stored in await self.store.runs(session.owner, status, limit)]

    async def artifact(self, session: SessionState, id: str, name: str) -> bytes:
        stored = await self.store.run(session.owner, id)
        references = await self.store.read(lambda: stored.artifacts)
        if name not in references:
            raise unknown("artifact", name, references)
        content = await self.store.read(self._blocking.blob, session.owner, references[name]["sha256"])
        if content is None:
            raise UsageError(f"{id} has just been pruned.")
        return content

    def events(self, session: SessionState, id: str, after: int) -> AsyncIterator[Event]:
        here = _attempt_in(session, id)
        if here is None or id in session.live:
            return StoredEvents(self.store, session.owner, id, after, here)
        return StoredEvents(self.store, session.owner, id, after, find_here=partial(self._latest_here, session, id))

    # Steering

    async def cancel(self, session: SessionState, id: str) -> None:
        if (run := self.store.live(session.owner, id)) is not None:
            await session.cancel([run])
            if not run.done.is_set() or attempt_of(run).error is not None:
                return
        else:
            await self.store.cancel(session.owner, id)
            if id in session.live:  # its last commit was in flight
                await session.live[id].done.wait()
        await cancel_batches(session, self._registry, self.store, number_of(id))

    async def cancel_stored(self, session: SessionState, suppress_notification: bool) -> None:
        store = self.store
        unended = await store.read(self._blocking.unended, session.owner)
        for id in unended:  # all are asked before any is waited for
            await store.write(self._blocking.cancel, session.owner, id)
        for id in unended:
            await self.cancel(session, id)
        if suppress_notification:
            await store.write(self._blocking.orphans.drop_notifications, session.owner)


async def cancel_batches(session: SessionState, registry: Registry, store: AsyncStore, number: int) -> None:
    """Those that a cancelled run has left open. `session` is its owner's."""
    stored = await store.read(store.blocking.numbered, number)
    if stored is not None and stored.status == "cancelled" and stored.summary.batches:
        from subflows.agents.batches.endings import cancel_stored

        budgets = await store.read(lambda: stored.definition.budgets)
        await cancel_stored(session, registry.client, stored.id, stored.summary.batches, budgets)


def later_attempt(
    session: SessionState,
    stored: RunSnapshot,
    definition: Definition,
    workflow: Workflow,
    deps: Any,
    overrides: GivenOverrides | None = None,
) -> Run:
    """A run that goes by what is stored, for a resume or on a worker."""
    input = definitions.rebuild_input(definition.input, workflow)
    registry = factory_of(session).registry
    if overrides is None:
        overrides = definitions.recall_overrides(stored.id, definition, registry)
    run = session.prepare(
        workflow,
        input,
        definition.limits,
        deps,
        stored.tool_call_id,
        untrusted=definition.untrusted,
        budgets=definition.budgets,
    )
    put_in_force(run, overrides, registry)
    return run


def _attempt_in(session: SessionState, id: object) -> Run | None:
    run = session.runs.get(id) if isinstance(id, str) else None
    return run if isinstance(run, Run) else None
