"""The session, which puts the parts together."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args
from weakref import WeakKeyDictionary

import anyio

from subflows.agents.factory import JobFactory
from subflows.agents.overrides import GivenOverrides, checked_overrides
from subflows.agents.profiles.profile import Profile
from subflows.agents.registry import Registry
from subflows.backends.local import LocalBackend
from subflows.backends.requests import Adopter, RunRequest
from subflows.core.context import Context
from subflows.core.errors import UsageError, unknown
from subflows.core.events.readers import Event
from subflows.core.files import checked_encoding
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.messages import check_message
from subflows.core.jobs.tree import Tracer
from subflows.core.limits import Limits, check_number, merge
from subflows.core.records import RunStatus, WorkflowRecord, WorkflowRecords
from subflows.core.scheduling.budgets import Budget
from subflows.core.scheduling.tasks import current_tasks
from subflows.core.sessions.notifications import Notification
from subflows.core.sessions.state import Services, SessionRun, SessionState
from subflows.core.usage import Usage
from subflows.models.protocol import Model
from subflows.scripts import Script
from subflows.tools.worktrees.worktrees import Workspace
from subflows.workflows.origins import LATEST, Origin, newest_of
from subflows.workflows.saved import SavedWorkflows

if TYPE_CHECKING:
    from subflows.evaluations.plans import Plan
    from subflows.evaluations.reports import Evaluation

T = TypeVar("T")

_STATUSES = get_args(RunStatus)


@dataclass(slots=True)
class SessionParts:
    """What a session is made of. The command line, the inspector and the toolkit reach it through `parts_of`."""

    # A root session and its children share these.
    registry: Registry
    factory: JobFactory
    backend: LocalBackend

    limits: Limits
    owner: str | None
    notify: Callable[[Notification], object] | None
    on_event: Callable[[Event], object] | None
    budget: Budget | None = None
    encoding: str | None = None
    entered: SessionState | None = None
    """Set when the session opens, and kept after it has closed."""
    replies: SessionState | None = field(default=None, init=False)
    """The child in which a toolkit's `reply` runs."""
    newest: dict[str, str] = field(default_factory=dict, init=False)
    """The id of the last run that this session started, by each key of its `Origin`."""
    sources: WeakKeyDictionary[SessionRun, str] = field(default_factory=WeakKeyDictionary, init=False)
    """Of the scripts that it has run with no store, for as long as their runs are kept."""

    def __post_init__(self) -> None:
        for name, callback in (("notify", self.notify), ("on_event", self.on_event)):
            if callback is not None and not callable(callback):
                raise UsageError(f"{name} must be a function of one argument; got {type(callback).__name__}.")
        if self.owner is not None and not isinstance(self.owner, str):
            raise UsageError(f"owner must be a string or None; got {type(self.owner).__name__}. Pass str(owner).")
        if self.budget is not None:
            _check_budget(self.budget)

    @property
    def state(self) -> SessionState:
        """Raises unless the session has opened, on the calling thread."""
        if self.entered is None:
            raise UsageError("the session is not open. Use it in `async with subflows.Session(...) as session:`.")
        if threading.get_ident() != self.entered.tasks.thread:
            raise UsageError("the session belongs to the event loop of another thread. Call it from that loop.")
        return self.entered

    async def start(self, request: RunRequest) -> SessionRun:
        """Every new run comes this way."""
        state = self.state
        state.check_open()
        if request.rerun and request.reuse is None:
            raise UsageError("rerun picks among reused jobs. Say which run to reuse.")
        self.backend.check(request)
        origin = self.origin_of(request.workflow)
        request = await self.resolve_reuse(request, origin)
        run = await self.backend.start(state, request)
        self.newest.update(dict.fromkeys(origin.keys, run.id))
        if self.backend.store is None and isinstance(request.workflow, Script):
            self.sources[run] = request.workflow.source
        return run

    async def evaluate(self, plan: Plan, request: RunRequest, resume: str | None) -> SessionRun | WorkflowRecord:
        from subflows.evaluations.runs import begin

        return await begin(plan, request, resume, self.state, self.backend, self.registry, self.start)

    async def resolve_reuse(self, request: RunRequest, origin: Origin) -> RunRequest:
        request = replace(request, origins=origin.keys)
        if request.reuse != LATEST:
            return replace(request, reuse_kind=None if request.reuse is None else "run")
        origin.check_named()
        store = self.backend.store
        if store is None or not request.sees_store:
            newest = self.latest_here(origin)
        else:
            runs = await store.read(origin.runs_in, store.blocking, self.owner)
            found = newest_of(runs.values())
            newest, request = None if found is None else found.id, replace(request, families=tuple(runs))
        return replace(request, reuse=newest, reuse_kind="latest", rerun=request.rerun if newest else ())

    async def send(self, id: str, path: str, text: str, *, is_from_model: bool) -> list[str]:
        check_message(path, text)
        return await self.backend.send(self.state, id, path, text, is_from_model)

    def origin_of(self, workflow: Workflow) -> Origin:
        saved, store = self.registry.saved, self.backend.store
        saved_id = saved.id_of(workflow) if isinstance(saved, SavedWorkflows) else None
        return Origin.of(workflow, saved_id, None if store is None else store.blocking.path)

    def latest_here(self, origin: Origin) -> str | None:
        """The newest run of a workflow among this session's own."""
        ids = {self.newest.get(key) for key in origin.keys}
        return next((id for id in reversed(self.state.runs) if id in ids), None)


def _check_budget(budget: object) -> None:
    if not isinstance(budget, Budget):
        raise UsageError(f'budget must be a subflows.Budget, such as Budget("team", cost=5); got {budget!r:.100}.')


def parts_of(session: Session) -> SessionParts:
    return session._parts  # noqa: SLF001 - the one way in for the rest of the package


class Session:
    """Runs workflows, and shares models and slots between them. Leaving its `async with` cancels what still runs.

    Any task on the same event loop may call it.

    Args:
        model: A `Model`, or a name such as `"openai/gpt-6-luna"`. The default is `SUBFLOWS_MODEL`, else `"local"`.
        models: More models that scripts and graphs may name. The toolkit shows their prices.
        profiles: Named settings that agents can pick.
        tools: Typed functions that agents can pick, `MCPTools`, and a `WebSearch`.
        limits: The limits of every run, unless it sets its own.
        store: A SQLite file or `postgresql://` URL that keeps runs, so that they can be resumed.
        cluster: `temporal://host:7233/queue`, to have workers do the runs, with their models, tools and `deps`.
        owner: Whose runs these are. Tools get it in their `ToolContext`.
        saved: Workflows that scripts and the toolkit may start by name: a mapping, or a folder of files.
        notify: Gets a `Notification` when a background run completes or fails, or a run asks. Sync or async.
        on_event: Called with every event of every run. Sync or async.
        traces: A `Traces`, for OpenTelemetry spans.
        workspace: The git checkout that commands run in, worktrees copy, and `ctx.apply` changes.
        budget: What its runs may spend, together with all others under that budget's name.
        on_close: `"suspend"` leaves running runs `interrupted` in the store, for `recover`. Its children do the same.
        encoding: The encoding of text files that are not Unicode, such as `"cp1252"`.
    """

    def __init__(
        self,
        model: str | Model | None = None,
        *,
        models: Iterable[str | Model] = (),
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
        workspace: str | os.PathLike[str] | None = None,
        budget: Budget | None = None,
        on_close: Literal["cancel", "suspend"] = "cancel",
        encoding: str | None = None,
    ) -> None:
        if on_close not in ("cancel", "suspend"):
            raise unknown("on_close", on_close, ["cancel", "suspend"])
        if on_close == "suspend" and store is None:
            raise UsageError('on_close="suspend" needs a store to leave the runs in. Give Session(store=...) one.')
        if traces is not None and not hasattr(traces, "observe"):
            raise UsageError(f"traces must be a subflows.Traces(); got {traces!r}.")
        home = None if workspace is None else Workspace(workspace, store)
        registry = Registry(model, profiles, tools, SavedWorkflows(saved, encoding), home, models)
        backend = _backend_for(registry, store, cluster)
        merged, encoding = merge(Limits(), limits), checked_encoding(encoding)
        self._parts = SessionParts(
            registry, JobFactory(registry), backend, merged, owner, notify, on_event, budget, encoding
        )
        self._suspends = on_close == "suspend"
        self._traces = traces
        self._opened = AsyncExitStack()

    @property
    def _state(self) -> SessionState:
        return self._parts.state

    @property
    def _backend(self) -> LocalBackend:
        return self._parts.backend

    async def __aenter__(self) -> Self:
        state = self._parts.entered
        if state is None:
            try:
                self._parts.entered = await self._open()
            except BaseException:
                await self._opened.aclose()
                raise
        elif state.parent is None or state.closed:
            raise UsageError("a session is entered once. Make a new one, or use session.child().")
        return self

    async def _open(self) -> SessionState:
        parts, tasks = self._parts, current_tasks()
        self._opened.push_async_callback(parts.backend.aclose)
        await parts.backend.open(tasks)
        backend = parts.backend
        services = Services(
            tasks,
            parts.factory,
            Context,
            backend.store,
            self._traces,
            backend.ledger_named,
            self._suspends,
            parts.encoding,
        )
        state = SessionState(
            None, services, parts.limits, parts.owner, parts.notify, parts.on_event, budget=parts.budget
        )
        parts.backend.admit(state)
        await parts.factory.open(tasks, self._opened)
        return state

    async def __aexit__(self, *exception: object) -> None:
        try:
            await self.aclose()
        finally:
            if self._state.parent is None:
                await self._opened.aclose()  # told of no exception, so that no task group wraps the block's

    async def aclose(self) -> None:
        """Cancel this session's runs and its children's, without notifications, and wait until they have stopped.

        With a store, a paused run is parked instead: its questions and deadlines stay open. With
        `on_close="suspend"`, a running one has `cancel_grace` for its calls in flight, and is left `interrupted`.
        """
        if self._parts.entered is None:
            return
        state = self._state
        try:
            await self._backend.leave(state)
        finally:
            # Called from inside a run it has only asked, and the runs need the store until the block is left.
            if state.parent is None and not state.is_caller:
                with anyio.CancelScope(shield=True):
                    await self._parts.factory.client.aclose()
                    await self._backend.aclose()
                    await state.tasks.drain()

    def child(
        self,
        owner: str | None = None,
        notify: Callable[[Notification], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        limits: Limits | None = None,
        budget: Budget | None = None,
    ) -> Session:
        """Make a session for one chat or user. It sees only its own runs.

        It shares this session's models, profiles, tools, slots and store. It is open at once, and ends with `aclose()`,
        `async with`, or its parent.

        Args:
            owner: Whose runs these are. Left out, this session's owner.
            notify: Gets the notifications of its runs.
            on_event: Gets the events of its runs.
            limits: The fields that it sets override the parent's. Its budgets cover all the child's runs together.
            budget: A lasting budget. The parent's binds the child too.
        """
        parent = self._state
        parent.check_open()
        if owner is None:
            owner = parent.owner
        merged = parent.limits_for(limits)
        parts = replace(self._parts, limits=merged, owner=owner, notify=notify, on_event=on_event, budget=budget)
        parts.entered = SessionState(parent, parent.services, merged, owner, notify, on_event, limits, budget)
        parts.backend.admit(parts.entered)
        child = object.__new__(type(self))
        child._parts = parts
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
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> T:
        """Run a workflow to its end. Returns its value, or raises its exception or `RunCancelled`.

        Args:
            workflow: An async function, a `Script`, a `Graph`, or what `load` gave.
            input: What the workflow gets after `ctx`.
            limits: The fields that it sets override the session's.
            deps: Your own objects, such as clients, for `ctx.deps` and for tools. They are never stored.
            reuse: An earlier run. Its agents and steps are served wherever their path and request are the same.
                With `"latest"`, each is served from the owner's newest run of this workflow that has it.
            rerun: Globs of job paths. Those jobs run again, even if they could be served.
            overrides: For each glob of agents' paths, the `model`, `reasoning`, `system`, `sampling` or `profile` that
                those agents get, over what their calls gave. A glob that fits no agent is logged as a warning.
        """
        globs, overrides = _globs(rerun), _checked(overrides)
        request = RunRequest(workflow, input, limits, deps, reuse, globs, background=False, overrides=overrides)
        value: T = await self._backend.value(await self._parts.start(request), request)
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
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        tool_call_id: str | None = None,
        detach: bool = False,
    ) -> str:
        """Start a run in the background, and return its id before its first line runs.

        It takes the arguments of `run`, and two more.

        Args:
            tool_call_id: A label of yours, such as the id of the model's call. Events and notifications carry it.
            detach: Let the run go on after this session has closed. This needs a `cluster`, whose workers drive it.
        """
        globs, overrides = _globs(rerun), _checked(overrides)
        request = RunRequest(workflow, input, limits, deps, reuse, globs, tool_call_id, detach, overrides=overrides)
        return (await self._parts.start(request)).id

    async def resume(
        self,
        id: str,
        workflow: Callable[..., Awaitable[Any]] | None = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
        rerun: Iterable[str] = (),
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        detach: bool = False,
    ) -> str:
        """Continue a stored run that is not live, in the background and under the same id.

        A completed run is taken if it has failed jobs, which are retried. A step that has finished in it runs again
        only if it is `once=False` or named in `rerun`. Otherwise the resume fails, and names it.

        Args:
            id: The run's id.
            workflow: The Python function that it ran. Leave it out for a script, a graph or a saved workflow.
            limits: The fields that it sets override the run's stored limits.
            deps: As for `run`. Give them again, since they are not stored.
            rerun: Globs of job paths. Those jobs run again, even if they could be served.
            overrides: As for `run`. They replace the stored ones, which hold otherwise.
            detach: Let the run go on after this session has closed. This needs a `cluster`.
        """
        globs, overrides = _globs(rerun), _checked(overrides)
        request = RunRequest(workflow, limits=limits, deps=deps, rerun=globs, detach=detach, overrides=overrides)
        self._backend.check(request)
        await self._backend.resume(self._state, id, request)
        return id

    async def evaluate(
        self,
        workflow: Callable[..., Awaitable[Any]],
        cases: Any,
        variants: Mapping[str, Mapping[str, Mapping[str, Any]]],
        *,
        score: Callable[[Any, Any], Any] | None = None,
        at_least: float | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        resume: str | None = None,
    ) -> Evaluation:
        """Run a workflow on each case under each variant, and report how good and how costly each variant is.

        It is one run, in which the variants share the agents that they don't change.

        Args:
            workflow: Called with a `ctx` and one case.
            cases: An iterable, or a pandas, polars or Arrow table.
            variants: A name for each set of `overrides`, whose globs start at `workflow`. `{}` changes nothing.
            score: Gets a case and its output, and gives a bool or 0 to 1. Sync or async. A failed case scores 0.
                Without it, a score is the agreement with the first variant.
            at_least: The score that is good enough. A variant then stops once it is known to reach that, to miss it,
                or to cost more than one that reaches it.
            limits: As for `run`. At a budget, the report has the cases so far.
            deps: As for `run`.
            resume: The id of an evaluation to go on with, which had the same cases, variants and `at_least`.
        """
        from subflows.evaluations.plans import Plan
        from subflows.evaluations.reports import Evaluation

        plan = Plan.checked(workflow, cases, variants, score, at_least)
        request = RunRequest(None, limits=limits, deps=deps, background=False)
        run = await self._parts.evaluate(plan, request, resume)
        result = run.result if isinstance(run, WorkflowRecord) else await self._backend.value(run, request)
        return Evaluation(run.id, plan, result)

    async def recover(
        self,
        child: Callable[[Any], Session | Awaitable[Session]] | None = None,
        *,
        deps: Callable[[Any], Any] | None = None,
    ) -> list[str]:
        """Resume the interrupted scripts, graphs and saved workflows, and deliver lost notifications. Gives the ids.

        From then on, until the session closes, it takes up the runs that other processes leave, and wakes parked
        runs whose answer, deadline or batch has come. It logs each run that it can't resume.

        Args:
            child: Gives the session for an owner's runs, sync or async. Without it, only this owner's are taken.
            deps: Gives the `deps` for an owner's runs, sync or async.
        """
        state = self._state
        state.check_open()
        for name, function in (("child", child), ("deps", deps)):
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function that takes an owner; got {type(function).__name__}.")

        async def session_for(owner: str | None) -> SessionState:
            if child is None:
                return state
            if owner is None and state.owner is not None:
                raise UsageError("it has no owner, and this session has one. Call recover on a session that has none.")
            given = await _result_of(child, owner)
            parts = parts_of(given) if isinstance(given, Session) else None
            if parts is None or parts.backend is not self._backend or parts.owner != owner:
                raise UsageError(f"child({owner!r}) must give a child of this session that has that owner.")
            return parts.state

        deps_for = functools.partial(_result_of, deps or (lambda owner: None))
        return await self._backend.recover(state, Adopter(session_for, deps_for, child is not None))

    async def spent(self, budget: Budget) -> Usage:
        """Return what all sessions have spent of `budget` in its current period."""
        _check_budget(budget)
        _ = self._state  # raises unless the session has opened
        return await self._backend.spent(budget)

    async def wait(self, id: str, until: Literal["ended", "paused"] = "ended") -> WorkflowRecord:
        """Wait for a run, and return its record, however it ended. Cancelling this call never cancels the run.

        Args:
            id: The run's id.
            until: With `"paused"`, also return when the run waits for a person, a timer or a batch.
        """
        if until not in ("ended", "paused"):
            raise unknown("state to wait for", until, ["ended", "paused"])
        return await self._backend.wait(self._state, id, until == "paused")

    async def answer(self, id: str, name: str, value: Any, reason: str | None = None) -> None:
        """Answer a question, from any process. A run that is not live then needs `resume` or `recover`.

        Args:
            id: The run's id.
            name: The question's key in `record.questions`.
            value: The answer. One that does not fit the schema raises `UsageError`, and the question stays open.
            reason: With the answer `False` to an approval, this tells the agent why.
        """
        await self._backend.answer(self._state, id, name, value, reason)

    async def send(self, id: str, path: str, text: str) -> list[str]:
        """Send a message to an unsettled agent, from any process. The agent reads it before its next request.

        Returns the paths that the message reached. One to a glob also reaches the agents that start later, so
        there may be none yet. Raises `UsageError` if the agents that it names can't take it.

        Args:
            id: The run's id.
            path: The agent's path, or a glob of paths.
            text: The message.
        """
        return await self._parts.send(id, path, text, is_from_model=False)

    async def inspect(self, id: str) -> WorkflowRecord:
        """Return the record of this owner's stored run `id`, as it is now."""
        return await self._backend.inspect(self._state, id)

    async def runs(self, status: RunStatus | None = None, *, limit: int | None = None) -> list[WorkflowRecord]:
        """Return the records of this owner's stored runs, newest first.

        Past 5,000 jobs in all, a record reads its jobs when they are first used.

        Args:
            status: Give only the runs that have this status.
            limit: Give at most so many.
        """
        if status is not None and status not in _STATUSES:
            raise unknown("status", status, _STATUSES)
        check_number("limit", limit, whole=True)
        return await self._backend.runs(self._state, status, limit)

    async def artifact(self, id: str, name: str) -> bytes:
        """Return the content of the artifact `name` of the run `id`. Text is encoded as UTF-8."""
        return await self._backend.artifact(self._state, id, name)

    async def cancel(self, id: str) -> None:
        """Cancel the run `id`, in whichever process it runs, and return once its jobs have stopped.

        Called from inside the run itself, it requests the cancellation and returns at once.
        """
        await self._backend.cancel(self._state, id)

    async def cancel_all(self, suppress_notification: bool = False, *, stored: bool = False) -> None:
        """Cancel this session's live runs.

        Args:
            suppress_notification: Also drop the notifications that have not been delivered yet, such as that of a run
                which completed a moment ago. A cancelled run never notifies, with or without this.
            stored: Also cancel this owner's other runs that have not ended: parked, interrupted, or live elsewhere.
        """
        if suppress_notification:
            self._state.drop_notifications()
        await self._backend.cancel_all(self._state)
        if stored:
            await self._backend.cancel_stored(self._state, suppress_notification)

    def events(self, id: str, after: int | None = None) -> AsyncIterator[Event]:
        """Iterate over a run's past events, and then its live ones until it ends.

        Args:
            id: The run's id.
            after: The `number` of the last event that you have had. Only later ones are given.
        """
        if after is not None and (type(after) is not int or not 0 <= after < 2**62):
            raise UsageError(f"after must be the `number` of an event, or None; got {after!r:.100}.")
        return self._backend.events(self._state, id, after or 0)

    @property
    def workflows(self) -> Mapping[str, WorkflowRecord]:
        """The live runs and the last 1,000 ended ones, by id."""
        state = self._parts.entered
        return WorkflowRecords({} if state is None else state.runs)


def dry_session(like: Session) -> Session:
    """A root session with this one's profiles, tools, saved workflows and limits, that pays for and writes nothing."""
    from subflows.testing import FakeModel
    from subflows.workflows.dry_runs import DryRunFactory

    real = parts_of(like)
    dry = Session(FakeModel(), limits=real.limits, owner=real.owner, encoding=real.encoding)
    parts = parts_of(dry)
    parts.registry = real.registry
    parts.factory = DryRunFactory(real.registry, FakeModel())
    return dry


def _backend_for(registry: Registry, store: str | os.PathLike[str] | None, cluster: str | None) -> LocalBackend:
    if store is None and cluster is None:
        return LocalBackend()
    from subflows.backends.stored import StoredBackend
    from subflows.store.store import Store

    if cluster is None:
        assert store is not None
        return StoredBackend(registry, Store(store))
    from subflows.backends.cluster.client import ClusterBackend

    return ClusterBackend(registry, store, cluster)


async def _result_of(function: Callable[[Any], Any], argument: Any) -> Any:
    value = function(argument)
    return await value if inspect.isawaitable(value) else value


def _checked(overrides: object) -> GivenOverrides | None:
    return None if overrides is None else checked_overrides(overrides)


def _globs(rerun: Iterable[str] | None) -> tuple[str, ...]:
    globs = (rerun,) if isinstance(rerun, str) else tuple(rerun or ())
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f"rerun takes globs of job paths, such as ['review-*']; got {rerun!r}.")
    return globs
