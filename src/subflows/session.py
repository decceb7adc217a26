"""The session, which puts the parts together, and `run` for one workflow in a session of its own."""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, TypeVar, Unpack, get_args

import anyio

from subflows.agents.factory import JobFactory
from subflows.agents.profiles import Profile
from subflows.agents.registry import Registry
from subflows.backends.local import LocalBackend, RunRequest
from subflows.core.errors import UsageError, unknown
from subflows.core.events import Event
from subflows.core.flows import Workflow
from subflows.core.limits import Limits, check_number, merge
from subflows.core.notifications import Notification
from subflows.core.records import RunStatus, WorkflowRecord, WorkflowRecords
from subflows.core.session_state import Services, SessionState, Tracer
from subflows.core.tasks import current_tasks
from subflows.models.protocol import Model
from subflows.workflows.saved import SavedWorkflows

if TYPE_CHECKING:
    from subflows.store.async_store import AsyncStore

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
        store: A SQLite file or `postgresql://` URL that keeps runs, so that they can be resumed. Else: memory.
        cluster: `temporal://host:7233/queue`, to have runs driven by workers, with their models, tools and `deps`.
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
        cluster: str | None = None,
        owner: str | None = None,
        notify: Callable[[Notification], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        saved: Mapping[str, Workflow] | str | os.PathLike[str] | None = None,
        traces: Tracer | None = None,
    ) -> None:
        if traces is not None and not hasattr(traces, "observe"):
            raise UsageError(f"traces must be a subflows.Traces(); got {traces!r}.")
        self._registry = Registry(model, profiles, tools, SavedWorkflows(saved))
        self._factory = JobFactory(self._registry)
        self._traces = traces
        self._opened = AsyncExitStack()
        self._backend = _backend_for(self._registry, store, cluster)
        self._configure(merge(Limits(), limits), owner, notify, on_event)

    def _configure(self, limits: Limits, owner: str | None, notify: Any, on_event: Any) -> None:
        for name, callback in (("notify", notify), ("on_event", on_event)):
            if callback is not None and not callable(callback):
                raise UsageError(f"{name} must be a function of one argument; got {type(callback).__name__}.")
        if owner is not None and not isinstance(owner, str):
            raise UsageError(f"owner must be a string or None; got {type(owner).__name__}. Pass str(owner).")
        self._settings = (limits, owner, notify, on_event)
        self._entered: SessionState | None = None

    @property
    def _state(self) -> SessionState:
        if self._entered is None:
            raise UsageError("the session is not open. Use it in `async with subflows.Session(...) as session:`.")
        if threading.get_ident() != self._entered.tasks.thread:
            raise UsageError("the session belongs to the event loop of another thread. Call it from that loop.")
        return self._entered

    @property
    def _keeper(self) -> AsyncStore | None:
        return self._backend.keeper

    async def __aenter__(self) -> Self:
        if self._entered is None:
            tasks = current_tasks()
            try:
                self._opened.push_async_callback(self._backend.aclose)
                await self._backend.open(tasks)
                services = Services(tasks, self._factory, self._backend.keeper, self._traces)
                state = SessionState(None, services, *self._settings)
                self._backend.admit(state)
                await self._factory.open(tasks, self._opened)
            except BaseException:
                await self._opened.aclose()
                raise
            self._entered = state
        elif self._entered.parent is None or self._entered.closed:
            raise UsageError("a session is entered once. Make a new one, or use session.child().")
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self.aclose()
        finally:
            if self._state.parent is None:
                await self._opened.aclose()  # told of no exception, so that no task group wraps the block's

    async def aclose(self) -> None:
        """Cancel this session's runs and its children's, without notifications, and wait until they have stopped.

        With a store, a paused run is parked instead: its questions and deadlines stay open.
        """
        if self._entered is None:
            return
        state = self._state
        try:
            await self._backend.leave(state)
        finally:
            # Called from inside a run it has only asked, and the runs need the store until the block is left.
            if state.parent is None and not state.is_caller:
                with anyio.CancelScope(shield=True):
                    await self._factory.client.aclose()
                    await self._backend.aclose()
                    await state.tasks.drain()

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
        parent = self._state
        parent.check_open()
        child = object.__new__(type(self))
        child._registry, child._factory, child._backend = self._registry, self._factory, self._backend
        child._configure(parent.limits_for(limits), owner, notify, on_event)
        child._entered = SessionState(parent, parent.services, *child._settings, limits)
        self._backend.admit(child._entered)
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
        value: T = await self._backend.run(
            *self._checked(RunRequest(workflow, input, limits, deps, reuse, _globs(rerun)))
        )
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
        detach: bool = False,
    ) -> str:
        """Like `run`, in the background. Returns the run's id before its first line runs.

        With `detach` the run is the cluster's, and goes on after this session has closed.
        """
        call = RunRequest(workflow, input, limits, deps, reuse, _globs(rerun), tool_call_id, detach)
        return await self._backend.start(*self._checked(call))

    def _checked(self, call: RunRequest) -> tuple[SessionState, RunRequest]:
        state = self._state
        state.check_open()
        if call.rerun and call.reuse is None:
            raise UsageError("rerun picks among reused jobs. Say which run to reuse.")
        self._backend.check(call)
        return state, call

    async def resume(
        self,
        id: str,
        workflow: Callable[..., Awaitable[Any]] | None = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        rerun: Iterable[str] = (),
        detach: bool = False,
    ) -> str:
        """Continue a stored run that neither completed nor is live, in the background, under the same id.

        A Python workflow is passed in again, unless it is one of the session's saved ones.
        """
        call = RunRequest(workflow, None, limits, deps, None, _globs(rerun), None, detach)
        self._backend.check(call)
        await self._backend.resume(self._state, id, call)
        return id

    async def wait(self, id: str, until: Literal["ended", "paused"] = "ended") -> WorkflowRecord:
        """The run's record, once it has ended in whatever way, or paused if `until` says so.

        Cancelling this call never cancels the run.
        """
        if until not in ("ended", "paused"):
            raise unknown("state to wait for", until, ["ended", "paused"])
        return await self._backend.wait(self._state, id, until == "paused")

    async def answer(self, id: str, name: str, value: Any) -> None:
        """Answer a question, from any process. A run that is not live then needs `resume`.

        An answer that does not fit the schema raises `UsageError`, and the question stays open.
        """
        await self._backend.answer(self._state, id, name, value)

    async def inspect(self, id: str) -> WorkflowRecord:
        """The record of one of this owner's stored runs, as it is now."""
        return await self._backend.inspect(self._state, id)

    async def runs(self, status: RunStatus | None = None, *, limit: int | None = None) -> list[WorkflowRecord]:
        """This owner's stored runs, newest first. Each reads its jobs from the store when they are first used."""
        if status is not None and status not in _STATUSES:
            raise unknown("status", status, _STATUSES)
        check_number("limit", limit, whole=True)
        return await self._backend.runs(self._state, status, limit)

    async def artifact(self, id: str, name: str) -> bytes:
        """The content of one of a run's artifacts. Text is UTF-8."""
        return await self._backend.artifact(self._state, id, name)

    async def cancel(self, id: str) -> None:
        """Cancel a run, in whichever process, and return once its jobs have stopped. From inside it, only ask."""
        await self._backend.cancel(self._state, id)

    async def cancel_all(self, suppress_notification: bool = False) -> None:
        """Cancel this session's live runs. `suppress_notification` also drops notifications not yet delivered."""
        if suppress_notification:
            self._state.drop_notifications()
        await self._backend.cancel_all(self._state)

    def events(self, id: str) -> AsyncIterator[Event]:
        """A run's past events, then its live ones until it ends."""
        return self._backend.events(self._state, id)

    @property
    def workflows(self) -> Mapping[str, WorkflowRecord]:
        """The live runs and the last 1,000 ended ones, by id."""
        return WorkflowRecords(self._entered.runs if self._entered else {})


def dry_session(like: Session) -> Session:
    """A root session with this one's profiles, tools, saved workflows and limits, that pays for and writes nothing."""
    from subflows.testing import FakeModel
    from subflows.workflows.dry_runs import DryRunFactory

    limits, owner, *_ = like._settings
    dry = Session(FakeModel(), limits=limits, owner=owner)
    dry._registry, dry._factory = like._registry, DryRunFactory(like._registry, FakeModel())
    return dry


def _backend_for(registry: Registry, store: str | os.PathLike[str] | None, cluster: str | None) -> LocalBackend:
    if store is None and cluster is None:
        return LocalBackend(registry)
    from subflows.backends.stored import StoredBackend
    from subflows.store.async_store import database_at

    if cluster is None:
        assert store is not None
        return StoredBackend(registry, database_at(store))
    from subflows.backends.cluster.client import ClusterBackend

    return ClusterBackend(registry, store, cluster)


def _globs(rerun: Iterable[str] | None) -> list[str]:
    globs = [rerun] if isinstance(rerun, str) else list(rerun or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f"rerun takes globs of job paths, such as ['review-*']; got {rerun!r}.")
    return globs


class Options(TypedDict, total=False):
    model: str | Model | None
    profiles: Iterable[Profile]
    tools: Iterable[Any]
    limits: Limits | None
    store: str | os.PathLike[str] | None
    cluster: str | None
    owner: str | None
    notify: Callable[[Notification], object] | None
    on_event: Callable[[Event], object] | None
    saved: Mapping[str, Workflow] | str | os.PathLike[str] | None
    traces: Tracer | None
    deps: Any
    reuse: str | None
    rerun: Iterable[str]


async def run(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """Run a workflow and return its value. The options are those of `Session` and of `Session.run`."""
    for option in options.keys() - Options.__optional_keys__:
        raise unknown("option", option, Options.__annotations__)
    for_session: dict[str, Any] = dict(options)
    for_run = {name: for_session.pop(name) for name in ("deps", "reuse", "rerun") if name in for_session}
    async with Session(**for_session) as session:
        return await session.run(workflow, input, **for_run)


def run_sync(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """`run`, from sync code. Where this thread already has an event loop, as in a notebook, it uses another thread."""
    main = functools.partial(run, workflow, input, **options)
    return _in_thread(main) if _loop_is_running() else anyio.run(main)


def _loop_is_running() -> bool:
    asyncio, trio = sys.modules.get("asyncio"), sys.modules.get("trio")
    return bool((asyncio and asyncio._get_running_loop()) or (trio and trio.lowlevel.in_trio_run()))


def _in_thread(main: Callable[[], Any]) -> Any:
    import asyncio

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    task = loop.create_task(main(), context=context)
    done = threading.Event()

    def drive() -> None:
        try:
            with runner:
                runner.run(asyncio.wait([task]))
        except (KeyboardInterrupt, SystemExit):  # the task holds it too, and the caller raises it
            pass
        finally:
            done.set()

    threading.Thread(target=drive, name="subflows", daemon=True).start()
    try:
        done.wait()
    except BaseException:
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)
        done.wait()
        raise
    return task.result()
