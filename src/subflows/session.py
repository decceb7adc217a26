"""The session: puts the core, agents and models together."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.profiles import Profile
from subflows.agents.roster import Roster
from subflows.core.errors import UsageError, unknown
from subflows.core.events import Event, EventReader
from subflows.core.flows import Workflow
from subflows.core.hosts import Host, Tracer
from subflows.core.limits import Limits, check_number, given, override
from subflows.core.notifications import Notification
from subflows.core.records import RunStatus, WorkflowRecord, WorkflowRecords
from subflows.core.replay import Replay
from subflows.core.runs import Run
from subflows.models.protocol import Model
from subflows.saved import Saved

if TYPE_CHECKING:
    from subflows.store.database import Database
    from subflows.store.keeper import Keeper

T = TypeVar("T")

_STATUSES = get_args(RunStatus)


class Session:
    """Owns runs, models and slots. Use it in `async with`: leaving the block cancels whatever still runs.

    Any task on the same event loop may call it.

    Args:
        model: A litellm name, `"local"`, or a `Model`. Left out: `SUBFLOWS_MODEL`, else `"local"`.
        profiles: Named settings that agents can pick.
        tools: Typed functions that agents can pick, and `MCPTools`.
        limits: For every run, unless it sets its own.
        store: A SQLite file that keeps runs, so that they can be resumed. Without one they stay in memory.
        owner: Whose runs these are. Tools get it in their `ToolContext`.
        saved: Workflows that scripts and the toolkit may start by name: a mapping, or a folder of files.
        notify: Called once when a background run completes or fails. Sync or async.
        on_event: Called with every event of every run. Sync or async.
        traces: A `Traces`, for OpenTelemetry spans.
    """

    def __init__(
        self,
        model: str | Model | None = None,
        *,
        profiles: Iterable[Profile] = (),
        tools: Iterable[Any] = (),
        limits: Limits | None = None,
        store: str | os.PathLike[str] | None = None,
        owner: str | None = None,
        notify: Callable[[Notification], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        saved: Mapping[str, Workflow] | str | os.PathLike[str] | None = None,
        traces: Tracer | None = None,
    ) -> None:
        if traces is not None and not hasattr(traces, "observe"):
            raise UsageError(f"traces must be a subflows.Traces(); got {traces!r}.")
        self._roster = Roster(model, profiles, tools, Saved(saved), traces)
        self._opened = AsyncExitStack()
        self._database: Database | None = None
        self._keeper: Keeper | None = None
        if store is not None:
            from subflows.store.keeper import database_at

            self._database = database_at(store)
        self._configure(Limits(**given(limits)), owner, notify, on_event)

    def _configure(self, limits: Limits, owner: str | None, notify: Any, on_event: Any) -> None:
        for name, callback in (("notify", notify), ("on_event", on_event)):
            if callback is not None and not callable(callback):
                raise UsageError(f"{name} must be a function of one argument; got {type(callback).__name__}.")
        if owner is not None and not isinstance(owner, str):
            raise UsageError(f"owner must be a string or None; got {type(owner).__name__}. Pass str(owner).")
        self._settings = (limits, owner, notify, on_event)
        self._entered: Host | None = None

    @property
    def _host(self) -> Host:
        if self._entered is None:
            raise UsageError("the session is not open. Use it in `async with subflows.Session(...) as session:`.")
        if threading.get_ident() != self._entered.tasks.thread:
            raise UsageError("the session belongs to the event loop of another thread. Call it from that loop.")
        return self._entered

    async def __aenter__(self) -> Self:
        if self._entered is None:
            host = Host(None, self._roster, *self._settings)
            try:
                await self._open(host)
            except BaseException:
                await self._opened.aclose()
                raise
            self._entered = host
        elif self._entered.parent is None or self._entered.closed:
            raise UsageError("a session is entered once. Make a new one, or use session.child().")
        return self

    async def _open(self, host: Host) -> None:
        if self._database is not None:
            from subflows.store.keeper import Keeper

            keeper = self._keeper = Keeper(self._database, host.tasks)
            self._opened.push_async_callback(keeper.aclose)
            await keeper.open()
            self._roster.recall, self._roster.recall_blob = keeper.conversation, keeper.tables.blob
            if path := getattr(self._database, "path", None):
                self._roster.work_home = path.with_name(f"{path.name}-work")
        await self._roster.connect(self._opened)

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self.aclose()
        finally:
            if self._host.parent is None:
                await self._opened.aclose()  # told of no exception, so that no task group wraps the block's

    async def aclose(self) -> None:
        """Cancel this session's runs and its children's, without notifications, and wait until they have stopped.

        With a store, a paused run is parked instead: its questions and deadlines stay open.
        """
        if self._entered is None:
            return
        host = self._host
        try:
            await host.aclose()
        finally:
            if host.parent is None:
                with anyio.CancelScope(shield=True):
                    await self._roster.resources.aclose()
                    if self._keeper is not None:
                        await self._keeper.aclose()
                    await host.tasks.drain()

    def child(
        self,
        owner: str | None = None,
        notify: Callable[[Notification], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        limits: Limits | None = None,
    ) -> Session:
        """A session of its own runs, say one per chat, on this one's models, profiles, tools, slots and store.

        It is open at once, and ends with `aclose()`, `async with`, or its parent.
        """
        parent = self._host
        parent.check_open()
        child = object.__new__(type(self))
        child._roster, child._keeper = self._roster, self._keeper
        child._configure(override(parent.limits, limits), owner, notify, on_event)
        child._entered = Host(parent, parent.services, *child._settings, limits)
        return child

    async def run(
        self,
        workflow: Callable[..., Awaitable[T]],
        input: Any = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        reuse: str | None = None,
        rerun: Iterable[str] = (),
    ) -> T:
        """Run a workflow to its end. Returns its value, or raises its exception or `RunCancelled`.

        Args:
            workflow: An async function, a `Script` or the like.
            input: What it gets after `ctx`.
            limits: Overrides the fields that it sets.
            deps: For `ctx.deps` and tools. Never stored.
            reuse: An earlier run. Its agents and steps are served wherever their path and request are the same.
            rerun: Globs of the paths that run again all the same.
        """
        run = await self._prepare(workflow, input, limits, deps, reuse, rerun, None)
        self._host.launch(run, background=False)
        value: T = await run.value()
        return value

    async def start(
        self,
        workflow: Callable[..., Awaitable[Any]],
        input: Any = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        reuse: str | None = None,
        rerun: Iterable[str] = (),
        tool_call_id: str | None = None,
    ) -> str:
        """Like `run`, in the background. Returns the run's id before its first line runs."""
        run = await self._prepare(workflow, input, limits, deps, reuse, rerun, tool_call_id)
        self._host.launch(run, background=True)
        return run.id

    async def _prepare(
        self,
        workflow: Workflow,
        input: Any,
        limits: Limits | None,
        deps: Any,
        reuse: str | None,
        rerun: Iterable[str],
        tool_call_id: str | None,
    ) -> Run:
        await checkpoint_if_cancelled()
        run, globs = self._host.prepare(workflow, input, limits, deps, tool_call_id), _globs(rerun)
        if globs and reuse is None:
            raise UsageError("rerun picks among reused jobs. Say which run to reuse.")
        if self._keeper is not None:
            from subflows.definitions import define

            await self._keeper.create(run, json.dumps(define(workflow, input, limits, self._roster)), reuse, globs)
        elif reuse is not None:
            earlier = self._host.find(reuse)
            run.replay = Replay.of_run(earlier, globs)
            run.artifacts, run.blobs = dict(earlier.artifacts), dict(earlier.blobs)
        return run

    async def resume(
        self,
        id: str,
        workflow: Callable[..., Awaitable[Any]] | None = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        rerun: Iterable[str] = (),
    ) -> str:
        """Continue a stored run that neither completed nor is live, in the background, under the same id.

        A Python workflow is passed in again, unless it is one of the session's saved ones.
        """
        from subflows import definitions
        from subflows.store.tables import check_resumable

        host, keeper, globs = self._host, self._keeper, _globs(rerun)
        if keeper is None:
            raise UsageError("resume needs a store. Give Session(store=...) one, or start a new run with reuse=.")
        row = await keeper.run(host.owner, id)
        check_resumable(row)
        stored = await keeper.read(keeper.tables.definition, row.number)
        workflow = workflow or definitions.recall(id, stored["workflow"], self._roster)
        stored.update(workflow=definitions.describe(workflow, self._roster), limits=stored["limits"] | given(limits))
        input = definitions.rebuild_input(stored["input"], workflow)
        run = host.prepare(workflow, input, Limits(**stored["limits"]), deps, row.data["tool_call_id"])
        await keeper.claim(run, id, json.dumps(stored), globs)
        host.launch(run, background=True)
        return id

    def _elsewhere(self, id: str) -> Keeper | None:
        """The store, if only it knows how this run stands."""
        return None if isinstance(id, str) and id in self._host.runs else self._keeper

    async def wait(self, id: str, until: Literal["ended", "paused"] = "ended") -> WorkflowRecord:
        """The run's record, once it has ended in whatever way, or paused if `until` says so.

        Cancelling this call never cancels the run.
        """
        if until not in ("ended", "paused"):
            raise unknown("state to wait for", until, ["ended", "paused"])
        if keeper := self._elsewhere(id):
            return await keeper.wait(self._host.owner, id, until == "paused")
        run = self._host.find(id)
        while until == "paused" and not run.done.is_set():
            if run.status == "paused" and self._keeper is not None:
                await self._keeper.catch_up(run)
            if run.status == "paused":
                return WorkflowRecord(run)
            if not run.done.is_set():
                await run.changed()
        await run.done.wait()
        return WorkflowRecord(run)

    async def answer(self, id: str, name: str, value: Any) -> None:
        """Answer a question, from any process. A run that is not live then needs `resume`.

        An answer that does not fit the schema raises `UsageError`, and the question stays open.
        """
        from subflows.answering import answer

        await answer(self._host, self._keeper, id, name, value)

    async def inspect(self, id: str) -> WorkflowRecord:
        """The record of one of this owner's stored runs, as it is now."""
        if self._keeper is None:
            return WorkflowRecord(self._host.find(id))
        return await self._keeper.record(await self._keeper.run(self._host.owner, id))

    async def runs(self, status: RunStatus | None = None, *, limit: int | None = None) -> list[WorkflowRecord]:
        """This owner's stored runs, newest first. Each reads its jobs from the store when they are first used."""
        if status is not None and status not in _STATUSES:
            raise unknown("status", status, _STATUSES)
        check_number("limit", limit, whole=True)
        if self._keeper is not None:
            return await self._keeper.records(self._host.owner, status, limit)
        return [WorkflowRecord(run) for run in reversed(self._host.runs.values()) if status in (None, run.status)][
            :limit
        ]

    async def artifact(self, id: str, name: str) -> bytes:
        """The content of one of a run's artifacts. Text is UTF-8."""
        host, keeper = self._host, self._keeper
        if keeper is None:
            references = host.find(id).artifacts
        else:
            references = await keeper.read(keeper.tables.artifacts, (await keeper.run(host.owner, id)).number)
        if name not in references:
            raise unknown("artifact", name, references)
        sha256 = references[name]["sha256"]
        content = (
            host.find(id).blobs[sha256] if keeper is None else await keeper.read(keeper.tables.blob, host.owner, sha256)
        )
        if content is None:
            raise UsageError(f"{id} has just been pruned.")
        return content

    async def cancel(self, id: str) -> None:
        """Cancel a run, in whichever process, and return once its jobs have stopped. From inside it, only ask."""
        host, keeper = self._host, self._keeper
        run = host.find(id) if keeper is None else keeper.live(host.owner, id)
        if run is not None:
            await host.cancel([run])
        elif keeper is not None:
            await keeper.cancel(host.owner, id)
            if id in host.live:  # its last commit was in flight
                await host.live[id].done.wait()

    async def cancel_all(self, suppress_notification: bool = False) -> None:
        """Cancel this session's live runs. `suppress_notification` also drops notifications not yet delivered."""
        if suppress_notification:
            self._host.drop_notifications()
        await self._host.cancel(list(self._host.live.values()))

    def events(self, id: str) -> AsyncIterator[Event]:
        """A run's past events, then its live ones until it ends."""
        host = self._host
        if self._keeper is None:
            return EventReader(host.find(id))
        from subflows.store.events import StoredEvents

        return StoredEvents(self._keeper, host.owner, id, host.runs.get(id))

    @property
    def workflows(self) -> Mapping[str, WorkflowRecord]:
        """The live runs and the last 1,000 ended ones, by id."""
        return WorkflowRecords(self._entered.runs if self._entered else {})


def _globs(rerun: Iterable[str] | None) -> list[str]:
    globs = [rerun] if isinstance(rerun, str) else list(rerun or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f"rerun takes globs of job paths, such as ['review-*']; got {rerun!r}.")
    return globs
