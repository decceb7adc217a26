"""Runs that are driven here and kept in a store, where other processes' runs can be reached too."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from typing import Self

from subflows.agents.registry import Registry
from subflows.backends.local import LocalBackend, RunRequest
from subflows.core.errors import StoreError, UsageError, unknown
from subflows.core.events import Event
from subflows.core.limits import Limits, given
from subflows.core.records import WorkflowRecord
from subflows.core.runs import Run
from subflows.core.session_state import SessionState
from subflows.core.tasks import Tasks
from subflows.store.async_store import AsyncStore
from subflows.store.database import Database
from subflows.store.events import StoredEvents
from subflows.store.journal import RunJournal
from subflows.store.tables import check_resumable
from subflows.tools.work_folders import work_home
from subflows.workflows import definitions


class StoredBackend(LocalBackend):
    keeper: AsyncStore

    def __init__(self, registry: Registry, database: Database) -> None:
        super().__init__(registry)
        self.database = database

    async def open(self, tasks: Tasks) -> None:
        path = getattr(self.database, "path", None)
        self.keeper = AsyncStore(self.database, tasks, path and work_home(path))
        await self.keeper.open()

    async def aclose(self) -> None:
        await self.keeper.aclose()

    async def _enter(self, run: Run, call: RunRequest) -> None:
        definition = definitions.define(call.workflow, call.input, run.root.limits, self.registry)
        definition["own_limits"] = given(call.limits)
        await self.keeper.create(run, json.dumps(definition), call.reuse, call.rerun)

    async def resume(self, session: SessionState, id: str, call: RunRequest) -> None:
        keeper = self.keeper
        row = await keeper.run(session.owner, id)
        row.live |= id in session.live  # a drive that has lost the store may still be stopping
        check_resumable(row)
        stored = await keeper.read(keeper.tables.definition, row.number)
        workflow = call.workflow or definitions.recall(id, stored["workflow"], self.registry)
        stored["workflow"] = definitions.describe(workflow, self.registry)
        # The limits of the session that began it still hold, unless this one sets others. The run's own go before both.
        stored["own_limits"] = stored.get("own_limits", stored["limits"]) | given(call.limits)
        stored["limits"] |= given(session.limits) | stored["own_limits"]
        stored |= definitions.model_of(self.registry)
        input = definitions.rebuild_input(stored["input"], workflow)
        run = session.prepare(workflow, input, Limits(**stored["limits"]), call.deps, row.data["tool_call_id"])
        await keeper.claim(run, id, json.dumps(stored), call.rerun)
        session.launch(run, background=True)

    async def wait(self, session: SessionState, id: str, paused: bool) -> WorkflowRecord:
        if await self.latest_here(session, id) is not None:
            return await super().wait(session, id, paused)
        return await self.keeper.wait(session.owner, id, paused)

    async def latest_here(self, session: SessionState, id: str) -> Run | None:
        """This session's drive of the run, unless another session has taken the run further since."""
        run = session.runs.get(id) if isinstance(id, str) else None
        if run is None or not run.done.is_set() or run.status == "completed" or not isinstance(run.journal, RunJournal):
            return run
        try:
            row = await self.keeper.run(session.owner, id)
        except (UsageError, StoreError):  # closed, pruned or out of reach
            return session.runs.get(id)
        moved_on = row.attempt > run.journal.attempt or (run.parked and row.status != "paused")
        return None if moved_on and session.runs.get(id) is run else session.runs.get(id)

    async def inspect(self, session: SessionState, id: str) -> WorkflowRecord:
        return await self.keeper.record(await self.keeper.run(session.owner, id))

    async def runs(self, session: SessionState, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        return await self.keeper.records(session.owner, status, limit)

    async def artifact(self, session: SessionState, id: str, name: str) -> bytes:
        keeper = self.keeper
        references = await keeper.read(keeper.tables.artifacts, (await keeper.run(session.owner, id)).number)
        if name not in references:
            raise unknown("artifact", name, references)
        content = await keeper.read(keeper.tables.blob, session.owner, references[name]["sha256"])
        if content is None:
            raise UsageError(f"{id} has just been pruned.")
        return content

    async def cancel(self, session: SessionState, id: str) -> None:
        if (run := self.keeper.live(session.owner, id)) is not None:
            await session.cancel([run])
        else:
            await self.keeper.cancel(session.owner, id)
            if id in session.live:  # its last commit was in flight
                await session.live[id].done.wait()

    def events(self, session: SessionState, id: str) -> AsyncIterator[Event]:
        return _Events(self, session, id)


class _Events:
    """Finds out which drive to follow at the first read, since that may need the store."""

    def __init__(self, backend: StoredBackend, session: SessionState, id: str) -> None:
        self._backend, self._state, self._id = backend, session, id
        self._events = StoredEvents(backend.keeper, session.owner, id, session.runs.get(id))
        self._unsure = id in session.runs and id not in session.live

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._unsure:
            here = await self._backend.latest_here(self._state, self._id)
            self._events, self._unsure = StoredEvents(self._backend.keeper, self._state.owner, self._id, here), False
        return await anext(self._events)

    async def aclose(self) -> None:
        self._unsure = False
        await self._events.aclose()
