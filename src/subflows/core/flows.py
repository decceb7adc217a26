"""A flow: one call of a workflow function, and the jobs that it started. A run's root is one, and so is a subflow."""

from __future__ import annotations

import contextvars
import inspect
import json
import os
import threading
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from subflows.core.budgets import Ledger, ledger_for
from subflows.core.errors import LimitError, UsageError
from subflows.core.jobs import STOPPED, Failure, Job
from subflows.core.journal import JobRow
from subflows.core.limits import Limits
from subflows.core.results import Usage
from subflows.core.slots import FlowGate
from subflows.core.values import annotation_of, as_text, decode

if TYPE_CHECKING:
    from subflows.core.runs import Run

Workflow = Callable[..., Awaitable[Any]]

OTHER_JOBS_PER_AGENT = 32

current_run: contextvars.ContextVar[object] = contextvars.ContextVar("subflows_run", default=None)
"""The `token` of the run that the calling code is part of."""
current_subflow: contextvars.ContextVar[tuple[object, str] | None] = contextvars.ContextVar("subflow", default=None)
"""That token, and the path of the subflow that the calling code is part of."""


class Flow(Job):
    """Settles when its function has ended and its last job has settled."""

    kind = "workflow"

    __slots__ = (
        "agents",
        "arguments",
        "confined",
        "depth",
        "function",
        "gate",
        "ledger",
        "ledgers",
        "limits",
        "max_agents",
        "max_others",
        "open",
        "others",
        "outside",
        "prefix",
    )  # fmt: skip

    def __init__(
        self, run: Run, parent: Flow | None, name: str, workflow: Workflow, input: Any, limits: Limits
    ) -> None:
        super().__init__(run, parent, name)
        self.arguments = arguments_for(workflow, input)
        self.function: Workflow | None = workflow
        self.limits = limits
        self.prefix: str = "" if parent is None else self.path + "/"
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.gate: FlowGate = FlowGate(parent.gate if parent else run.session.gate, limits.max_concurrency, self.order)
        self.open: dict[Job, None] = {}
        self.outside = 0  # waits for jobs that another flow started
        own = ledger_for(limits, parent.limits if parent else None)
        self.ledger = own[0] if own else None
        self.ledgers: tuple[Ledger, ...] = (parent.ledgers if parent else run.session.ledgers) + own
        self.confined = False
        self.agents = self.others = 0
        self.max_agents = limits.max_jobs
        self.max_others: int | None = None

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
        if type(name) is not str or not name.strip() or self.prefix + name in self.run.jobs:
            self.check_name(name)

    def check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"a job's name must be a non-empty string; got {name!r}.")
        if (first := self.run.jobs.get(self.prefix + name)) is not None:
            where = f" (first used at {os.path.basename(first.site[0])}:{first.site[1]})" if first.site else ""
            raise UsageError(
                f'duplicate job name {first.path!r}{where}. Names are unique in a run; try f"{name}-{{i}}".'
            )

    def confine(self) -> None:
        """A model wrote this flow's function, so `max_script_jobs` applies to all that starts under it."""
        self.confined = True
        if (cap := self.limits.max_script_jobs) is not None:
            self.max_agents = cap if self.max_agents is None else min(cap, self.max_agents)
            self.max_others = max(cap, 32) * OTHER_JOBS_PER_AGENT

    def count(self, job: Job) -> None:
        """Count a job against this flow and those above it, or raise."""
        is_agent = job.kind == "agent"
        flow: Flow | None = self
        while flow is not None:
            used, cap = (flow.agents, flow.max_agents) if is_agent else (flow.others, flow.max_others)
            if cap is not None and used >= cap:
                what = "agents" if is_agent else "subflows, questions and timers"
                limit = "max_jobs" if is_agent and cap == flow.limits.max_jobs else "max_script_jobs"
                raise LimitError(f"workflow job limit exceeded (max {cap}). Start fewer {what}; the host sets {limit}.")
            flow = flow.parent
        flow = self
        while flow is not None:
            flow.agents += is_agent
            flow.others += not is_agent
            flow = flow.parent

    def check_depth(self) -> None:
        for flow in self.lineage():
            if (cap := flow.limits.max_depth) is not None and self.depth - flow.depth >= cap:
                raise LimitError(f"subflows are nested too deeply (max_depth is {cap}). Flatten them, or raise it.")

    def admit(self, job: Job) -> None:
        self.count(job)
        self.open[job] = None
        replay = self.run.replay
        row = None if replay is None else replay.look_up(job)
        self.run.add(job)
        if not self.idle and self.open:
            self.rest(True)
        if job.ending is not None:  # an `on_event` has cancelled it already
            return
        if replay is None:
            job.launch()
        else:
            replay.launch(job, row)

    def lose(self, job: Job) -> None:
        del self.open[job]
        if not self.open:
            self.rest(self.outside > 0 and self.function is not None)
            if self.function is None:
                self.settle()

    def wait_outside(self, change: int) -> None:
        """It is no busier for waiting on another flow's job than on its own."""
        self.outside += change
        if self.function is not None:
            self.rest(bool(self.open or self.outside))

    def request(self) -> str:
        return "workflow:"

    def describe(self, row: JobRow) -> None:
        if self.ledger is not None:
            row.data["charged"] = self.ledger.charged

    def carry(self, stored: dict[str, Any]) -> None:
        """Start from what its earlier drives spent."""
        self.usage = Usage(*stored.get("usage", ()))
        if self.ledger is not None:
            self.ledger.carry(self.usage, stored.get("charged"))

    def restore(self, row: JobRow) -> bool:
        """A subflow is always entered again. It keeps its spend, and its place among its siblings' results."""
        if row.attempt:
            self.carry(row.data)
        if "rank" not in row.data:
            return False
        self.reused, self.rank = True, row.data["rank"]
        self.launch()
        return True

    def launch(self) -> None:
        # A subflow that only inherits a timeout needs no timer: its parent's runs out first.
        inherited = self.parent is not None and self.limits.timeout == self.parent.limits.timeout
        self.start(None if inherited else self.limits.timeout)

    async def work(self) -> Any:
        from subflows.core.context import Context

        assert self.function is not None
        current_run.set(self.run.token)
        if self.parent is not None:
            current_subflow.set((self.run.token, self.path))
        call = self.function(Context(self), *self.arguments)
        if not inspect.isawaitable(call):
            raise UsageError(f"workflow {name_of(self.function)!r} is not async. Define it with `async def`.")
        return await self.run.tasks.interruptible(call)

    def worked(self) -> None:
        if self.function is not None:
            self.function = None
            self.arguments = ()
            if self.failure is not None and not self.halted:
                self._stop_jobs()
            elif self.failure is None and self.parent is not None:
                self.shown = as_text(self.output)
            for job in [job for job in self.open if job.ends_with_function] if self.others else ():
                job.cancel("cancelled because its workflow ended")
            if self.run.replay is not None:
                self.run.replay.release(self.open)
        if not self.open:
            if self.outside and self.ending is None:
                self.rest(False)
            self.settle()

    def halt(self) -> None:
        super().halt()  # the function first, or it would wake to its jobs' results and carry on
        timed_out = self.failure is not None and self.failure.kind == "timeout"
        for job in list(self.open):
            job.cancel("cancelled because its workflow timed out" if timed_out else "cancelled with its workflow")

    def stop(self) -> None:
        if self.function is not None and not self.halted:
            self.failure = Failure("cancelled", STOPPED)
            super().halt()  # the function alone
        self._stop_jobs()

    def _stop_jobs(self) -> None:
        for job in list(self.open):
            job.stop()

    def settle(self) -> None:
        self.gate.clear()
        super().settle()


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
