"""A flow: one call of a workflow function, and the jobs that it started. A run's root is one, and so is a subflow."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import inspect
import json
import os
import threading
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from subflows.core.errors import LimitError, UsageError
from subflows.core.jobs import STOPPED, Failure, Job, JobState
from subflows.core.journal import JobRow
from subflows.core.ledgers import Ledger, ledger_for
from subflows.core.limits import EVERY_LIMIT, Limits, merge
from subflows.core.results import Tally, Usage
from subflows.core.slots import FlowGate
from subflows.core.values import annotation_of, as_data, as_text, decode

if TYPE_CHECKING:
    from subflows.core.runs import Run

Workflow = Callable[..., Awaitable[Any]]
Closer = Callable[[], Awaitable[None]]

OTHER_JOBS_PER_AGENT = 32

_LOADING = JobState.LOADING

_current: contextvars.ContextVar[tuple[object, str | None]] = contextvars.ContextVar("subflows", default=(None, None))
"""The `token` of the run that the calling code is part of, and the path of its subflow if it is in one."""


def is_part_of(run: Run) -> bool:
    """Whether the calling code is part of this run."""
    return _current.get()[0] is run.token


def calling_flow(run: Run) -> Flow | None:
    """The flow of this run that the calling code is part of. A task inherits it from the one that started it."""
    token, path = _current.get()
    if token is not run.token:
        return None
    flow = run.root if path is None else run.jobs.get(path)  # a stray task may outlast an item that has left
    return flow if isinstance(flow, Flow) else None


class Author(enum.Enum):
    """Who wrote a flow's function."""

    HOST = enum.auto()
    BOTH = enum.auto()
    """The host wrote it, and a model has changed it."""
    MODEL = enum.auto()


_HOST = Author.HOST


class Flow(Job):
    """Settles when its function has ended and its last job has settled.

    It is WAITING while a task of its function waits for jobs, and while its jobs outlast the function.

    Args:
        untrusted: A script or a model wrote `input`, which limits what it and its subflows may attach.
    """

    kind = "workflow"

    __slots__ = (
        "agents", "arguments", "author", "closers", "depth", "function", "gate", "holds_model_code",
        "ledger", "ledgers", "limits",
        "max_agents", "max_others", "open", "others", "prefix", "scripts", "spent", "untrusted", "waits",
    )  # fmt: skip

    def __init__(
        self,
        run: Run,
        parent: Flow | None,
        name: str,
        workflow: Workflow,
        input: Any,
        limits: Limits,
        untrusted: bool = False,
    ) -> None:
        super().__init__(run, parent, name)
        self.arguments = arguments_for(workflow, input)
        self.function: Workflow | None = workflow
        self.limits = limits
        self.prefix: str = "" if parent is None else self.path + "/"
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.gate: FlowGate = FlowGate(parent.gate if parent else run.session.gate, limits.max_concurrency, self.order)
        self.open: dict[Job, None] = {}
        self.closers: tuple[Closer, ...] = ()
        self.waits = 0  # its tasks that wait for jobs
        own = ledger_for(limits, parent.limits if parent else None)
        self.ledger = own[0] if own else None
        self.ledgers: tuple[Ledger, ...] = (parent.ledgers if parent else run.ledgers) + own
        self.author = _HOST
        # The run is a script or a graph that a model wrote, and no saved workflow lies between that and this flow.
        self.holds_model_code: bool = parent is not None and parent.holds_model_code and not untrusted
        self.untrusted: bool = untrusted or (parent is not None and parent.untrusted)
        self.agents = self.others = 0  # the jobs under it, its subflows' included
        self.scripts: int | None = None  # if it runs the outermost script, the other scripts under it
        self.max_agents = limits.max_jobs
        self.max_others: int | None = None

    @property
    def usage(self) -> Usage:
        return self.spent.total()

    @usage.setter
    def usage(self, usage: Usage) -> None:
        self.spent = Tally(usage)

    @property
    def confined(self) -> bool:
        return self.author is not _HOST

    def lineage(self) -> Iterator[Flow]:
        flow: Flow | None = self
        while flow is not None:
            yield flow
            flow = flow.parent

    def check(self, name: str) -> None:
        """Raise unless a job of this name may start now."""
        if threading.get_ident() != self.run.tasks.thread:
            raise UsageError("jobs can't be started from another thread. Start them in the workflow, or make it async.")
        if self.halted or self.function is None:
            state = "is cancelled" if self.halted else "has ended"
            raise UsageError(f"can't start job {name!r}: the workflow {state}.")
        if type(name) is not str or not name.strip() or self.run.has_path(self.prefix + name):
            self.check_name(name)

    def check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"a job's name must be a non-empty string; got {name!r}.")
        path = self.prefix + name
        if self.run.has_path(path):
            site = self.run.jobs[path].site if path in self.run.jobs else None
            where = f" (first used at {os.path.basename(site[0])}:{site[1]})" if site else ""
            raise UsageError(f'duplicate job name {path!r}{where}. Names are unique in a run; try f"{name}-{{i}}".')

    def confine(self, host_jobs: int | None = None) -> None:
        """A model wrote this flow's function, so `max_script_jobs` applies to all that starts under it.

        If the model only changed it, the jobs so far and the `host_jobs` that the host wrote come on top.
        """
        self.author = Author.BOTH if host_jobs else Author.MODEL
        if self.parent is None and host_jobs is None:
            self.holds_model_code = True
        cap = self.limits.max_script_jobs
        if cap is None:
            return
        self.max_agents = cap
        self.max_others = max(cap, 32) * OTHER_JOBS_PER_AGENT
        if host_jobs is not None:
            self.max_agents += self.agents + host_jobs
            self.max_others += self.others + host_jobs
        if self.limits.max_jobs is not None:
            self.max_agents = min(self.max_agents, self.limits.max_jobs)

    def count_script(self) -> None:
        """Each script takes a process, so the scripts under one script are capped as its agents are."""
        for flow in self.lineage():
            if flow is self or flow.scripts is None:
                continue
            flow.scripts += 1
            cap = self.limits.max_script_jobs
            if cap is not None and flow.scripts > cap:
                error = LimitError(f"a script can start {cap} other scripts; the host sets max_script_jobs.")
                self.stop_maps(error, flow.depth)
                raise error
            return
        self.scripts = 0

    def check_room(self, job: Job) -> None:
        """Raise if this flow, or one above it, has as many such jobs as it may."""
        is_agent = job.kind == "agent"
        error = None
        flow: Flow | None = self
        while flow is not None:
            if is_agent and flow.max_agents is not None and flow.agents >= flow.max_agents:
                limit = "max_jobs" if flow.max_agents == flow.limits.max_jobs else "max_script_jobs"
                error = error or _too_many(flow.max_agents, "agents", limit)
                self.stop_maps(error, flow.depth)
            if not is_agent and flow.max_others is not None and flow.others >= flow.max_others:
                error = error or _too_many(
                    flow.max_others, "tool calls, subflows, questions and timers", "max_script_jobs"
                )
                self.stop_maps(error, flow.depth)
            flow = flow.parent
        if error is not None:
            raise error

    def stop_maps(self, error: Exception, depth: int = 0) -> None:
        """A limit of the flow at this depth has refused work here. Stop each map between the two."""
        for item in self.item.lineage() if self.item else ():
            if item.window.flow.depth >= depth:
                item.meet_limit(error)

    def depth_of(self, ledger: Ledger | None) -> int:
        """The depth of the flow that has this budget. A session's counts as the run's."""
        return next((flow.depth for flow in self.lineage() if flow.ledger is ledger), 0)

    def count(self, job: Job) -> None:
        """Count a job against this flow and those above it, or raise."""
        self.check_room(job)
        is_agent = job.kind == "agent"
        flow: Flow | None = self
        while flow is not None:
            flow.agents += is_agent
            flow.others += not is_agent
            flow = flow.parent

    def check_depth(self) -> None:
        for flow in self.lineage():
            if (cap := flow.limits.max_depth) is not None and self.depth - flow.depth >= cap:
                raise LimitError(
                    f"subflows are nested too deeply (max_depth is {cap}). Flatten them; the host sets it."
                )

    def make_subflow(
        self,
        name: str,
        workflow: Workflow,
        input: Any,
        limits: Limits | None,
        untrusted: bool = False,
        worktree: bool = False,
    ) -> Flow:
        self.check(name)
        self.check_depth()
        limits = merge(self.limits, limits, narrow_only=EVERY_LIMIT)
        if worktree:
            return self.run.session.services.factory.make_worktree(self, name, workflow, input, limits, untrusted)
        return Flow(self.run, self, name, workflow, input, limits, untrusted)

    def admit(self, job: Job, is_counted: bool = True) -> None:
        """Take a new job, and serve or launch it."""
        if is_counted:
            self.count(job)
        self.open[job] = None
        if job.state is _LOADING:
            self.run.add(job)
            job.load()
            return
        replay = self.run.replay
        row = None if replay is None else replay.look_up(job)  # first, since its event says why it runs again
        self.run.add(job)
        if job.ending is not None:  # an `on_event` has cancelled it already
            return
        if replay is None:
            job.launch()
        else:
            replay.launch(job, row)

    def child_loaded(self, job: Job) -> None:
        if (replay := self.run.replay) is None:
            job.launch()
        else:
            replay.launch(job, replay.look_up(job))

    def child_settled(self, job: Job) -> None:
        del self.open[job]
        if self.function is None and not self.open:
            self.settle()

    def count_waits(self, change: int) -> None:
        self.waits += change
        self._update_idle()

    def _update_idle(self) -> None:
        if self.function is None:
            self.set_idle(bool(self.open))
        else:
            self.set_idle(self.waits > 0 and not self.halted)

    def drop_request(self, row_id: int) -> None:
        self.arguments = ()

    def fingerprint(self) -> str:
        return "workflow:"

    def row(self, attempt: int) -> JobRow:
        row = super().row(attempt)
        if self.ledger is not None:
            row.charged = self.ledger.charged
        return row

    def carry(self, usage: Usage, charged: tuple[int, float] | None) -> None:
        """Start from what its earlier attempts spent."""
        self.usage = usage
        if self.ledger is not None:
            self.ledger.carry(usage, charged)

    def restore(self, row: JobRow) -> bool:
        """A subflow is always entered again. It keeps its spend, and its place among its siblings' results."""
        if row.attempt:
            self.carry(row.usage, row.charged)
        if not row.rank:
            return False
        self.reused, self.rank = True, row.rank
        self.launch()
        return True

    def launch(self) -> None:
        # A subflow that only inherits a timeout needs no timer: its parent's runs out first.
        inherited = self.parent is not None and self.limits.timeout == self.parent.limits.timeout
        self.start(None if inherited else self.limits.timeout)

    async def work(self) -> Any:
        from subflows.core.context import Context

        assert self.function is not None
        _current.set((self.run.token, None if self.parent is None else self.path))
        call = self.function(Context(self), *self.arguments)
        if inspect.isasyncgen(call):
            raise UsageError(
                f"workflow {name_of(self.function)!r} has a `yield`, which makes it an async generator. "
                "Return its result, and pass partial results to ctx.emit(name, value)."
            )
        if not inspect.isawaitable(call):
            raise UsageError(f"workflow {name_of(self.function)!r} is not async. Define it with `async def`.")
        try:
            value = await self.run.tasks.interruptible(call)
        finally:
            if self.closers:
                await self._close()
        if self.parent is None and self.run.journal is not None:
            _check_storable(value)
        return value

    def add_closer(self, closer: Closer) -> None:
        """Await this when the function ends, however it ends."""
        if self.function is None:
            raise UsageError("can't read a map's items: its workflow has ended.")
        self.closers += (closer,)

    def remove_closer(self, closer: Closer) -> None:
        self.closers = tuple(each for each in self.closers if each != closer)

    async def _close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for closer in self.closers:
                stack.push_async_callback(closer)

    def on_task_done(self) -> None:
        if self.function is not None:
            self._end_function()
        if self.open:
            self._update_idle()
        else:
            self.settle()

    def _end_function(self) -> None:
        self.function = None
        self.arguments = ()
        if self.failure is not None and not self.halted:
            self._stop_jobs()
        elif self.failure is None and self.parent is not None:
            self.shown = as_text(self.output)
        if self.others:  # so that a large fan-out of agents is not searched
            for job in [job for job in self.open if job.ends_with_function]:
                job.cancel("cancelled because its workflow ended")
        if self.run.replay is not None:
            self.run.replay.release(self.open)

    def halt(self) -> None:
        self._halt_function()  # first, or it would wake to its jobs' results and carry on
        timed_out = self.failure is not None and self.failure.kind == "timeout"
        for job in list(self.open):
            job.cancel("cancelled because its workflow timed out" if timed_out else "cancelled with its workflow")

    def stop(self) -> None:
        if self.function is not None and not self.halted:
            self.failure = Failure("cancelled", STOPPED)
            self._halt_function()
        self._stop_jobs()

    def _halt_function(self) -> None:
        super().halt()
        self._update_idle()

    def _stop_jobs(self) -> None:
        for job in list(self.open):
            job.stop()

    def settle(self) -> None:
        self.gate.clear()
        super().settle()


def _check_storable(result: Any) -> None:
    try:
        as_data(result)
    except ValueError as error:
        raise UsageError(
            f"the run's result can't be stored as JSON ({error}). Return plain data, a dataclass or a pydantic "
            "object, and keep bytes with ctx.artifact. Then resume the run: its jobs are stored."
        ) from None


def _too_many(cap: int, what: str, limit: str) -> LimitError:
    advice = ": give each several items in one prompt, and use ctx.tool for what needs no model" * (what == "agents")
    return LimitError(f"workflow job limit exceeded (max {cap}). Start fewer {what}{advice}; the host sets {limit}.")


def name_of(workflow: object) -> str:
    name = getattr(workflow, "__name__", None) or getattr(workflow, "name", None)
    return name if isinstance(name, str) else type(workflow).__name__


def arguments_for(workflow: Workflow, input: Any) -> tuple[Any, ...]:
    """What follows `ctx` in the call."""
    if type(workflow) is types.FunctionType and not workflow.__defaults__ and workflow.__code__.co_argcount == 2:
        return (input,)
    if not callable(workflow):
        hint = " Pass the function without calling it." if inspect.iscoroutine(workflow) else ""
        raise UsageError(f"a workflow is an `async def name(ctx, input)`; got {type(workflow).__name__}.{hint}")
    try:
        signature = inspect.signature(workflow, follow_wrapped=False)
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
            signature = inspect.signature(workflow)
    except ValueError:
        return (input,)
    for arguments in ((), (None,)) if input is None else ((input,),):
        if _accepts(signature, 1 + len(arguments)):
            return arguments
    if _accepts(signature, 1):
        raise UsageError(f"workflow {name_of(workflow)!r} takes no input. Add a parameter after ctx, or pass none.")
    raise UsageError(f"workflow {name_of(workflow)!r} must take (ctx) or (ctx, input), not {signature}.")


def input_type(workflow: Workflow) -> Any:
    """The annotation of the parameter after `ctx`."""
    try:
        parameters = list(inspect.signature(workflow).parameters)
    except ValueError:
        return Any
    return annotation_of(workflow, parameters[1]) if len(parameters) > 1 else Any


def typed_input(workflow: Workflow, value: Any) -> Any:
    """Plain JSON as the type of the workflow's input parameter. Raises `ValueError` if it does not fit."""
    if not arguments_for(workflow, value):
        return None
    annotation = input_type(workflow)
    return value if annotation is Any else decode(json.dumps(value), annotation)


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
