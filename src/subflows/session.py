"""The session: puts the core, agents and models together."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.profiles import Profile
from subflows.agents.roster import Roster
from subflows.core.errors import UsageError, unknown
from subflows.core.events import Event, EventReader
from subflows.core.flows import Workflow
from subflows.core.hosts import Host
from subflows.core.limits import Limits, override
from subflows.core.notifications import Notification
from subflows.core.records import WorkflowRecord, WorkflowRecords
from subflows.models.protocol import Model
from subflows.saved import Saved

T = TypeVar("T")


class Session:
    """Owns runs, models and slots. Use it in `async with`: leaving the block cancels whatever still runs.

    Any task on the same event loop may call it.

    Args:
        model: A litellm name, `"local"`, or a `Model`. Left out: `SUBFLOWS_MODEL`, else `"local"`.
        profiles: Named settings that agents can pick.
        tools: Typed functions that agents can pick.
        limits: For every run, unless it sets its own.
        owner: Whose runs these are. Tools get it in their `ToolContext`.
        saved: Workflows that scripts and the toolkit may start by name: a mapping, or a folder of files.
        notify: Called once when a background run completes or fails. Sync or async.
        on_event: Called with every event of every run. Sync or async.
    """

    def __init__(
        self,
        model: str | Model | None = None,
        *,
        profiles: Iterable[Profile] = (),
        tools: Iterable[Callable[..., Any]] = (),
        limits: Limits | None = None,
        owner: str | None = None,
        notify: Callable[[Notification], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        saved: Mapping[str, Workflow] | str | os.PathLike[str] | None = None,
    ) -> None:
        self._roster = Roster(model, profiles, tools, Saved(saved))
        self._configure(override(Limits(), limits), owner, notify, on_event)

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
            self._entered = Host(None, self._roster, *self._settings)
        elif self._entered.parent is None or self._entered.closed:
            raise UsageError("a session is entered once. Make a new one, or use session.child().")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Cancel this session's runs and its children's, without notifications, and wait until they have stopped."""
        if self._entered is None:
            return
        host = self._host
        try:
            await host.aclose()
        finally:
            if host.parent is None:
                with anyio.CancelScope(shield=True):
                    await self._roster.resources.aclose()
                    await host.tasks.drain()

    def child(
        self,
        owner: str | None = None,
        notify: Callable[[Notification], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        limits: Limits | None = None,
    ) -> Session:
        """A session of its own runs, say one per chat, on this one's models, profiles, tools and slots.

        It is open at once, and ends with `aclose()`, `async with`, or its parent.
        """
        parent = self._host
        parent.check_open()
        child = object.__new__(type(self))
        child._roster = self._roster
        child._configure(override(parent.limits, limits), owner, notify, on_event)
        child._entered = Host(parent, parent.services, *child._settings)
        return child

    async def run(
        self,
        workflow: Callable[..., Awaitable[T]],
        input: Any = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
    ) -> T:
        """Run a workflow to its end. Returns its value, or raises its exception or `RunCancelled`."""
        await checkpoint_if_cancelled()
        value: T = await self._host.start(workflow, input, limits, deps, background=False).value()
        return value

    async def start(
        self,
        workflow: Callable[..., Awaitable[Any]],
        input: Any = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        tool_call_id: str | None = None,
    ) -> str:
        """Start a workflow in the background, and return its id before its first line runs."""
        await checkpoint_if_cancelled()
        return self._host.start(workflow, input, limits, deps, background=True, tool_call_id=tool_call_id).id

    async def wait(self, id: str, until: Literal["ended"] = "ended") -> WorkflowRecord:
        """The run's record, once it has ended in whatever way. Cancelling this call never cancels the run."""
        if until != "ended":
            raise unknown("state to wait for", until, ["ended"])
        run = self._host.find(id)
        await run.done.wait()
        return WorkflowRecord(run.root)

    async def cancel(self, id: str) -> None:
        """Cancel a run, and return once its jobs have stopped. From inside that run, only ask."""
        await self._host.cancel([self._host.find(id)])

    async def cancel_all(self, suppress_notification: bool = False) -> None:
        """Cancel this session's live runs. `suppress_notification` also drops notifications not yet delivered."""
        if suppress_notification:
            self._host.drop_notifications()
        await self._host.cancel(list(self._host.live.values()))

    def events(self, id: str) -> AsyncIterator[Event]:
        """A run's past events, then its live ones until it ends."""
        return EventReader(self._host.find(id))

    @property
    def workflows(self) -> Mapping[str, WorkflowRecord]:
        """The live runs and the last 1,000 ended ones, by id."""
        return WorkflowRecords(self._entered.runs if self._entered else {})
