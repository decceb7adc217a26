"""Runs that are driven here and kept in a store, where other processes' runs can be reached too."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from typing import Self

from subflows import definitions
from subflows.agents.roster import Roster
from subflows.agents.work_folders import work_home
from subflows.backends.memory import Call, Memory
from subflows.core.errors import StoreError, UsageError, unknown
from subflows.core.events import Event
from subflows.core.hosts import Host
from subflows.core.limits import Limits, given
from subflows.core.records import WorkflowRecord
from subflows.core.runs import Run
from subflows.store.database import Database
from subflows.store.events import StoredEvents
from subflows.store.journal import RunJournal
from subflows.store.keeper import Keeper
from subflows.store.tables import check_resumable


class Stored(Memory):
    keeper: Keeper

    def __init__(self, roster: Roster, database: Database) -> None:
        super().__init__(roster)
        self.database = database

    async def open(self, host: Host) -> None:
        self.keeper = Keeper(self.database, host.tasks)
        await self.keeper.open()
        self.roster.recall, self.roster.recall_blob = self.keeper.conversation, self.keeper.tables.blob
        if path := getattr(self.database, "path", None):
            self.roster.work_home = work_home(path)

    async def aclose(self) -> None:
        await self.keeper.aclose()

    async def _enter(self, run: Run, call: Call) -> None:
        definition = definitions.define(call.workflow, call.input, run.root.limits, self.roster)
        definition["own_limits"] = given(call.limits)
        await self.keeper.create(run, json.dumps(definition), call.reuse, call.rerun)

    async def resume(self, host: Host, id: str, call: Call) -> None:
        keeper = self.keeper
        row = await keeper.run(host.owner, id)
        row.live |= id in host.live  # a drive that has lost the store may still be stopping
        check_resumable(row)
        stored = await keeper.read(keeper.tables.definition, row.number)
        workflow = call.workflow or definitions.recall(id, stored["workflow"], self.roster)
        stored["workflow"] = definitions.describe(workflow, self.roster)
        # The limits of the session that began it still hold, unless this one sets others. The run's own go before both.
        stored["own_limits"] = stored.get("own_limits", stored["limits"]) | given(call.limits)
        stored["limits"] |= given(host.limits) | stored["own_limits"]
        stored |= definitions.model_of(self.roster)
        input = definitions.rebuild_input(stored["input"], workflow)
        run = host.prepare(workflow, input, Limits(**stored["limits"]), call.deps, row.data["tool_call_id"])
        await keeper.claim(run, id, json.dumps(stored), call.rerun)
        host.launch(run, background=True)

    async def wait(self, host: Host, id: str, paused: bool) -> WorkflowRecord:
        if await self.latest_here(host, id) is not None:
            return await super().wait(host, id, paused)
        return await self.keeper.wait(host.owner, id, paused)

    async def latest_here(self, host: Host, id: str) -> Run | None:
        """This session's drive of the run, unless another session has taken the run further since."""
        run = host.runs.get(id) if isinstance(id, str) else None
        if run is None or not run.done.is_set() or run.status == "completed" or not isinstance(run.journal, RunJournal):
            return run
        try:
            row = await self.keeper.run(host.owner, id)
        except (UsageError, StoreError):  # closed, pruned or out of reach
            return host.runs.get(id)
        moved_on = row.attempt > run.journal.attempt or (run.parked and row.status != "paused")
        return None if moved_on and host.runs.get(id) is run else host.runs.get(id)

    async def inspect(self, host: Host, id: str) -> WorkflowRecord:
        return await self.keeper.record(await self.keeper.run(host.owner, id))

    async def runs(self, host: Host, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        return await self.keeper.records(host.owner, status, limit)

    async def artifact(self, host: Host, id: str, name: str) -> bytes:
        keeper = self.keeper
        references = await keeper.read(keeper.tables.artifacts, (await keeper.run(host.owner, id)).number)
        if name not in references:
            raise unknown("artifact", name, references)
        content = await keeper.read(keeper.tables.blob, host.owner, references[name]["sha256"])
        if content is None:
            raise UsageError(f"{id} has just been pruned.")
        return content

    async def cancel(self, host: Host, id: str) -> None:
        if (run := self.keeper.live(host.owner, id)) is not None:
            await host.cancel([run])
        else:
            await self.keeper.cancel(host.owner, id)
            if id in host.live:  # its last commit was in flight
                await host.live[id].done.wait()

    def events(self, host: Host, id: str) -> AsyncIterator[Event]:
        return _Events(self, host, id)


class _Events:
    """Finds out which drive to follow at the first read, since that may need the store."""

    def __init__(self, backend: Stored, host: Host, id: str) -> None:
        self._backend, self._host, self._id = backend, host, id
        self._events = StoredEvents(backend.keeper, host.owner, id, host.runs.get(id))
        self._unsure = id in host.runs and id not in host.live

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._unsure:
            here = await self._backend.latest_here(self._host, self._id)
            self._events, self._unsure = StoredEvents(self._backend.keeper, self._host.owner, self._id, here), False
        return await anext(self._events)

    async def aclose(self) -> None:
        self._unsure = False
        await self._events.aclose()
