"""A job: named work that settles into one result, exactly once."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import enum
import inspect
import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from subflows.core.bills import NO_SAVINGS, Forecast, Savings
from subflows.core.errors import LimitError, RunCancelled, UsageError, traceback_text
from subflows.core.events import debugging
from subflows.core.events.log import WIDTH, Entry, Trimmed
from subflows.core.jobs.functions import Workflow, arguments_for, name_of
from subflows.core.jobs.messages import NO_AGENT, Letter
from subflows.core.jobs.states import STOPPED, Failure, Interruption, JobState
from subflows.core.jobs.table import JobList, JobTable
from subflows.core.kinds import JobKind
from subflows.core.limits import EVERY_LIMIT, Limits, merge
from subflows.core.records import JobView, Question, RunStatus
from subflows.core.results import ErrorKind, JobStatus, Result, Status, cause_of
from subflows.core.rows import BatchClaim, JobRow, attachment_row
from subflows.core.scheduling.ledgers import Ledger, ledger_for
from subflows.core.scheduling.pauses import Activity, Countdown
from subflows.core.scheduling.slots import FlowGate
from subflows.core.scheduling.tasks import ALREADY_SET
from subflows.core.usage import NO_USAGE, Tally, Usage
from subflows.core.values import as_data, as_text
from subflows.core.waiting.eviction import Eviction

if TYPE_CHECKING:
    import anyio

    from subflows.core.jobs.journal import Journal
    from subflows.core.jobs.messages import Letter
    from subflows.core.replay import Replay
    from subflows.core.rows import Answers
    from subflows.core.scheduling.ledgers import Ledger
    from subflows.core.scheduling.tasks import Callback, Signal
    from subflows.core.sessions.state import SessionState
    from subflows.core.waiting.items import Item


_SHOWN_OF_A_FAILURE = 8000  # characters


# On Python 3.11, looking a member up on its class costs several times as much as reading a global.
_QUEUED, _RUNNING, _WAITING = JobState.QUEUED, JobState.RUNNING, JobState.WAITING
_COMMITTING, _SETTLED, _HALT = JobState.COMMITTING, JobState.SETTLED, Interruption.HALT


class Job:
    """Subclasses supply `work`. Its value becomes the output, unless it raises or the job is halted first.

    Only a job's own methods change its state. Others ask through `cancel`, `stop` and `fail`.
    """

    kind: ClassVar[JobKind]
    ends_with_function = False
    cuts: tuple[str, ...] = ()  # only an agent has any

    __slots__ = (
        "cancel_timer", "claim", "context", "created_at", "ended_at", "ending", "failure", "has_task", "interruption",
        "item", "name", "order", "output", "parent", "path", "rank", "reason", "result", "reused", "run", "scope",
        "shown", "site", "started_at", "state", "usage", "watchers", "writing",
    )  # fmt: skip

    def __init__(self, run: Run, parent: Flow | None, name: str) -> None:
        self.run = run
        self.parent = parent
        self.name = name
        self.path = name if parent is None else parent.prefix + name
        self.item: Item | None = None if parent is None else parent.item  # the innermost that it is or lies under
        self.site: tuple[str, int] | None = None  # the line that started it
        self.order = run.job_table.count
        self.rank = 0  # its place in the order of settling, from 1
        self.state = _QUEUED
        self.interruption: Interruption | None = None
        self.created_at = time.time()
        self.started_at: float | None = None
        self.ended_at: float | None = None
        self.usage = NO_USAGE
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.has_task = False
        self.scope: anyio.CancelScope | None = None  # set while that task is inside `work`
        self.cancel_timer: Callback | None = None
        self.output: Any = None
        self.shown: str | None = None  # the output as text, for records
        self.failure: Failure | None = None
        self.reused = False  # it is being served from the store; for a subflow, it had completed there
        self.reason: str | None = None  # why it runs again
        self.ending: Result[Any] | None = None
        self.result: Result[Any] | None = None
        self.watchers: list[Callable[[Job], object]] | None = None
        self.claim: BatchClaim | None = None  # set while an agent's request is in a provider's batch
        self.writing: Any = None  # the journal's own notes on its row

    # What records show

    @property
    def id(self) -> str | None:
        return None

    @property
    def status(self) -> JobStatus:
        if self.result is not None and self.state is _SETTLED:
            return self.result.status
        return "queued" if self.started_at is None else "running"

    @property
    def error(self) -> str | None:
        return self.result.error if self.result is not None and self.state is _SETTLED else None

    @property
    def error_kind(self) -> ErrorKind | None:
        return self.result.error_kind if self.result is not None and self.state is _SETTLED else None

    # What each kind of job supplies

    async def work(self) -> Any:
        raise NotImplementedError

    def fingerprint(self) -> str:
        """A digest of all that shapes its result."""
        raise NotImplementedError

    def earlier_fingerprints(self) -> Sequence[str]:
        """What earlier releases made of the same request. `matches` decides about a row that has one."""
        return ()

    def matches(self, row: JobRow) -> bool:
        """Whether the row is of this request."""
        return row.fingerprint == self.fingerprint()

    def restore(self, row: JobRow) -> bool:
        """Take up a row with this job's path and fingerprint. True if it is served from it, and needs no `launch`."""
        raise NotImplementedError

    @property
    def may_repeat(self) -> bool:
        """Whether it is known to do no harm if it runs again, after it has completed."""
        return True

    def load(self) -> None:
        """Called once for a job that was made LOADING. It calls `loaded` when it has its whole request."""
        raise NotImplementedError

    def launch(self) -> None:
        """Called once, when the job has joined its run and was not served."""
        self.start()

    def row(self, attempt: int) -> JobRow:
        """The job as the store keeps it. Subclasses add what their `restore` will need."""
        ending = self.ending
        status = self.status if ending is None else ending.status
        row = JobRow(
            self.path, self.fingerprint(), attempt, self.order, self.kind, status, self.name,
            self.created_at, self.started_at, self.ended_at, self.usage,
        )  # fmt: skip
        if status == "completed":
            row.output = self.shown
        elif ending is not None:
            row.error, row.error_kind = ending.error, ending.error_kind
        if status == "completed" or self.reused:
            row.rank = self.rank
        row.reused = self.reused and self.kind != "workflow"
        row.reason = self.reason
        if self.path in self.run.artifacts_by_job:
            row.artifacts = tuple(self.run.artifacts_by_job[self.path].values())
        if self.item is not None:
            row.item = self.item.path
        return row

    @property
    def model_label(self) -> str | None:
        """What a bill calls its model, if it has one."""
        return None

    def note_failure(self, row: JobRow, arguments: str | None) -> None:
        """For a job that called the user's function: keep what a person needs to see why that failed."""
        if self.ending is None or self.ending.status != "failed":
            return
        row.arguments = arguments and arguments[:_SHOWN_OF_A_FAILURE]
        if (cause := cause_of(self.ending)) is not None:
            row.traceback = traceback_text(cause)[-_SHOWN_OF_A_FAILURE:]

    @property
    def is_untold(self) -> bool:
        """Whether it is a question that is announced once the store has it."""
        return False

    def check_answers(self) -> None:
        """The run has received answers from the store, and one may be this job's."""

    def refuses_messages(self) -> str | None:
        """Why a message can't reach it, if so."""
        return NO_AGENT

    def unread(self) -> list[Letter]:
        """The messages that have reached it, and are not yet in its conversation."""
        return []

    @property
    def is_by_model(self) -> bool:
        return self.parent is not None and self.parent.holds_model_code

    @property
    def is_sending(self) -> bool:
        """Whether a request of it is in flight."""
        return False

    def size(self) -> int:
        """About how many bytes of text it holds, once it has settled."""
        return len(self.shown or "")

    def drop_cause(self) -> None:
        """Its traceback leads back to the job. Many such cycles would stall the loop in the garbage collector."""
        if self.result is not None and cause_of(self.result) is not None:
            self.result = self.ending = dataclasses.replace(self.result, _cause=None)

    def drop_request(self, row_id: int) -> None:
        """Its run has ended, and the store has it as this row. Let go of all that its record does not show."""

    # Starting

    def loaded(self) -> None:
        assert self.parent is not None
        self.state = _QUEUED
        self.parent.child_loaded(self)

    def serve(self, row: JobRow, output: Any) -> None:
        """Settle with a stored result."""
        self.reused, self.rank = True, row.rank
        self.output, self.shown = output, row.output
        self.started_at = self.created_at
        self.settle()

    def start(self, timeout: float | None = None) -> None:
        self.spawn()
        self.begin(timeout)

    def spawn(self) -> None:
        """Give the job a task that runs `work`."""
        assert self.context is not None
        self.has_task = True
        self.run.tasks.spawn(self._run_task, self.context, self._lose_task)

    def begin(self, timeout: float | None = None) -> None:
        """Move from QUEUED to RUNNING, and start the clock."""
        assert self.state is _QUEUED
        if timeout is not None:
            self.cancel_timer = Countdown(self.run.activity, timeout, lambda: self._time_out(timeout)).cancel
        self.state = _RUNNING
        self.started_at = now = time.time()
        if self.parent is None:
            self.run.emit("run.started", self, now, {"name": self.name})
        else:
            self.run.emit("job.started", self, now)

    # Running

    def set_idle(self, idle: bool) -> None:
        """Move between RUNNING and WAITING. In any other state, this does nothing."""
        if idle and self.state is _RUNNING:
            self.state = _WAITING
            self.run.activity.add(-1)
        elif not idle and self.state is _WAITING:
            self.state = _RUNNING
            self.run.activity.add(1)

    def spend(self, usage: Usage) -> None:
        """Add to the usage of this job and of every flow above it."""
        self.usage = usage if self.usage is NO_USAGE else self.usage + usage
        flow = self.parent
        while flow is not None:
            flow.spent.add(usage)
            flow = flow.parent

    def commit_then(self, then: Callback) -> None:
        if self.run.journal is None:
            then()
        else:
            self.run.journal.commit(self, then)

    async def commit(self) -> None:
        """Wait until the store has the job as it is now."""
        if self.run.journal is not None:
            done = self.run.tasks.signal()
            self.run.journal.commit(self, done.set)
            await done.wait()

    async def _run_task(self) -> None:
        try:
            if self.interruption is not _HALT:
                with self.run.tasks.scope() as self.scope:
                    self.output = await self.work()
        except Failure as failure:
            self.failure = self.failure or failure.with_traceback(None)
        except self.run.tasks.cancelled:
            if self.interruption is not _HALT:
                self.cancel()
        except KeyboardInterrupt as interrupt:
            self.run.interrupted(interrupt)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = self.failure or Failure.of(error)
        self.scope = None
        self.has_task = False
        self.on_task_done()

    def _lose_task(self) -> None:
        """The event loop cancelled the task before its first line."""
        self.cancel()
        self.has_task = False
        self.on_task_done()

    def on_task_done(self) -> None:
        """The job's task has ended, or the job was halted while it had none."""
        self.settle()

    # Ending early

    @property
    def halted(self) -> bool:
        return self.interruption is _HALT

    def check_stop(self) -> None:
        """Raise if the job may start nothing more."""
        if self.interruption is not None:
            raise Failure("cancelled", STOPPED)

    def cancel(self, why: str = "cancelled") -> None:
        """End the job now. A cancellation replaces a failure that is not yet final."""
        if self.ending is None:
            if self.failure is None or not self.failure.is_cancel:
                self.failure = Failure("cancelled", why)
            self.halt()

    def fail(self, failure: Failure) -> None:
        """End the job now, with this failure unless it has one already."""
        if self.ending is None:
            self.failure = self.failure or failure
            self.halt()

    def stop(self) -> None:
        """The workflow above has failed: finish what is under way, and start nothing more."""
        self.interruption = self.interruption or Interruption.STOP
        if self.scope is None:
            self.cancel(STOPPED)

    def give_up(self, failure: Failure) -> None:
        """Finish what is under way, and then end with this failure."""
        self.failure = self.failure or failure
        self.stop()

    def halt(self) -> None:
        """Interrupt the job's work. Its `failure` has been set."""
        self.interruption = _HALT
        if self.scope is not None:
            self.scope.cancel()
        elif not self.has_task:
            self.on_task_done()

    def _time_out(self, seconds: float) -> None:
        what = "workflow" if self.kind == "workflow" else "job"
        self.fail(Failure.of(LimitError(f"{what} timed out after {seconds:g} s"), "timeout"))

    # Settling

    def outcome(self, text: str | None = None, resumable: bool = False) -> Result[Any]:
        name, path, failure = self.name, self.path, self.failure
        if failure is None:
            return Result(name, path, "completed", self.output, text, None, None, self.id, resumable, self.usage)
        status: Status = "cancelled" if failure.is_cancel else "failed"
        return Result(
            name, path, status, None, text, failure.message, failure.kind, self.id, resumable, self.usage, failure.cause
        )

    def settle(self) -> None:
        """Move to COMMITTING. The result is published once the store has it."""
        if self.ending is not None:
            return
        if self.state is _WAITING:
            self.set_idle(False)
        if self.cancel_timer is not None:
            self.cancel_timer()
        self.state = _COMMITTING
        self.ending = self.outcome()
        self.ended_at = time.time()
        self.context = self.cancel_timer = self.output = self.failure = None
        run = self.run
        if not self.reused:
            self.rank = run.last_rank = run.last_rank + 1
        if run.journal is not None and self._must_be_durable():
            run.journal.commit(self, self._publish)
        else:
            self._publish()

    def _must_be_durable(self) -> bool:
        """A served result is in the store already, and a crash loses nothing of a cancelled job."""
        assert self.ending is not None
        return self.parent is None or not (self.reused or self.ending.status == "cancelled")

    def commit_failed(self, error: Exception) -> None:
        """The store could not take the job, so it must not end as completed."""
        if self.ending is None:
            self.failure = Failure.of(error)
            self.halt()
        elif self.state is _COMMITTING and self.ending.ok:
            self.failure = Failure.of(error)
            self.ending, self.failure = self.outcome(), None

    def _publish(self) -> None:
        run, result = self.run, self.ending
        assert result is not None
        self.result = result
        self.state = _SETTLED if run.left_as is None else JobState.PARKED
        watchers, self.watchers = self.watchers, None
        for watcher in watchers or ():
            watcher(self)
        if self.parent is None:
            run.end()
            return
        run.endings[result.status] += 1
        run.emit("job.ended", self, self.ended_at)
        if self.item is not None and self.item is not self.parent.item:
            run.eviction.add(self.item)
        self.parent.child_settled(self)
        run.activity.add(-1)

    def watch(self, watcher: Callable[[Job], object]) -> None:
        """Call back when the job has its result."""
        if self.watchers is None:
            self.watchers = [watcher]
        else:
            self.watchers.append(watcher)

    def unwatch(self, watcher: Callable[[Job], object]) -> None:
        if self.watchers is not None:
            self.watchers.remove(watcher)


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


T = TypeVar("T")


class Run:
    """One attempt of a run, in this process."""

    __slots__ = (
        "__weakref__",
        "_is_logged",
        "_locals",
        "_speech",
        "activity",
        "agents",
        "answers",
        "artifacts",
        "artifacts_by_job",
        "attached",
        "background",
        "blobs",
        "deps",
        "done",
        "earlier_events",
        "endings",
        "entries",
        "eviction",
        "id",
        "interrupt",
        "job_table",
        "jobs",
        "journal",
        "last_rank",
        "ledgers",
        "left_as",
        "listeners",
        "mail",
        "news",
        "questions",
        "races",
        "replay",
        "root",
        "savings",
        "session",
        "started",
        "tasks",
        "token",
        "tool_call_id",
        "trimmed",
        "unannounced",
        "unasked",
        "winners",
    )  # fmt: skip

    def __init__(
        self,
        session: SessionState,
        workflow: Workflow,
        input: Any,
        limits: Limits,
        deps: Any,
        tool_call_id: str | None,
        untrusted: bool = False,
        budgets: tuple[Ledger, ...] = (),
    ) -> None:
        self.session = session
        self.ledgers = session.ledgers + tuple(budget for budget in budgets if budget not in session.ledgers)
        self.tasks = session.tasks
        self.id = ""
        self.token = object()  # stands for the run in contexts, which may outlive it
        self.deps = deps
        self.tool_call_id = tool_call_id
        self.background = False
        self.unannounced = False
        self.listeners = 0
        self.job_table = JobTable(self)
        self.jobs = self.job_table.by_path  # only those in memory
        self.started = JobList(self.job_table, only_agents=False)
        self.agents = JobList(self.job_table, only_agents=True)
        self.eviction = Eviction(self)
        self.last_rank = 0
        self.savings = NO_SAVINGS
        self.races: Counter[str] = Counter()  # how often each set of jobs has raced
        self.winners: dict[str, str] = {}
        self.questions: dict[str, Question] = {}
        self.answers: Answers = {}  # from the store
        self.mail: dict[str, list[Letter]] = {}  # every message that has reached each path, read or not
        self.unasked: list[str] = []
        self.artifacts: dict[str, dict[str, Any]] = {}
        self.artifacts_by_job: dict[str, dict[str, dict[str, Any]]] = {}  # by the path of the job that kept them
        self.blobs: dict[str, bytes] = {}  # their contents and those of attachments, until a store has them
        self.attached: set[str] = set()  # those of `blobs` that are no artifact's
        self._locals: dict[Callable[[], Any], Any] = {}
        self.journal: Journal | None = None
        self.replay: Replay | None = None
        self.left_as: RunStatus | None = None  # set once it is parked: the status that the store keeps
        self.activity = Activity(self)
        self.endings: Counter[str] = Counter()
        self.entries: list[Any] = []  # laid end to end: a tuple each would burden the garbage collector
        self.trimmed = Trimmed()
        self.earlier_events = 0  # the numbers of this attempt's events come after this
        self._speech = 0  # entries that are streamed text, and so have no number
        self._is_logged = debugging.is_debugging()
        self.news: Signal | None = None  # exists while a reader waits
        self.done = self.tasks.signal()
        self.interrupt: KeyboardInterrupt | None = None
        self.root = Flow(self, None, name_of(workflow), workflow, input, limits, untrusted)

    def add(self, job: Job) -> None:
        self.job_table.add(job)
        if job.item is not None:
            job.item.jobs.append(job)
        self.activity.add(1)
        self.emit("job.queued", job, job.created_at, {"reason": job.reason} if job.reason else None)

    def count_jobs(self) -> tuple[Counter[str], int]:
        return self.job_table.counts()

    def failed_jobs(self) -> Iterator[JobView]:
        jobs: Iterable[JobView] = itertools.chain(self.job_table.failures.values(), self.jobs.values())
        return (job for job in jobs if job.status == "failed")

    def has_path(self, path: str) -> bool:
        return path in self.jobs or path in self.job_table.taken

    def local(self, factory: Callable[[], T]) -> T:
        """The run's one `factory()`: state that a higher layer keeps until the run ends."""
        if factory not in self._locals:
            self._locals[factory] = factory()
        found: T = self._locals[factory]
        return found

    @property
    def parked(self) -> bool:
        """The store keeps it as it was, whatever happens to it in memory."""
        return self.left_as is not None

    @property
    def status(self) -> RunStatus:
        if self.left_as is not None:
            return self.left_as
        if self.activity.paused and self.root.ending is None:
            return "paused"
        return "running" if self.root.result is None else self.root.result.status

    @property
    def forecast(self) -> Forecast | None:
        return None if self.root.ending is not None else self.session.services.factory.forecast(self)

    def save(self, *, caching: float = 0, batches: float = 0, reuse: float = 0) -> None:
        old = self.savings
        self.savings = Savings(old.caching + caching, old.batches + batches, old.reuse + reuse)

    @property
    def result(self) -> Any:
        return None if self.root.result is None else self.root.result.output

    def choose(self, race: str, winner: Job) -> None:
        self.winners[race] = winner.path
        if winner.item is not None:
            winner.item.on_release(lambda: self._forget_race(race))
        if self.journal is not None:
            self.journal.choose(race, winner.path)

    def _forget_race(self, race: str) -> None:
        self.winners.pop(race, None)
        self.races.pop(race.rpartition(".")[0], None)

    def will_announce(self, question: str) -> bool:
        job = self.jobs.get(question)
        return question in self.unasked or (job is not None and job.is_untold)

    def receive(self, answers: Answers) -> None:
        self.answers.update(answers)
        for path, _ in answers:
            if (job := self.jobs.get(path)) is not None:
                job.check_answers()

    def fail(self, error: Exception) -> None:
        """End the run at once, for a reason that is not the workflow's."""
        self.root.fail(Failure.of(error))

    def give_up(self, error: Exception) -> None:
        """Fail the run as if its workflow had raised, so that what is already paid for finishes."""
        failure = self.root.failure = self.root.failure or Failure.of(error)
        self.root.stop()
        if self.root.ending is None:
            self.root.failure = failure

    def emit(self, type: str, job: Job, at: float | None = None, data: Mapping[str, Any] | None = None) -> None:
        if self.news is not None:
            self.wake_readers()
        if self.left_as is not None:  # it unwinds in memory, but nothing has happened to it
            return
        entry = (type, job, at or time.time(), data)
        self.entries += entry
        if self.journal is not None:
            self.journal.note(job)
        if self.session.traces is not None:
            self.trace(type, job, data)
        if self._is_logged:
            debugging.tell(type, job, data)
        if self.session.on_event is not None:
            self.session.on_event.send((*entry, self.last_event))

    def emit_text(self, job: Job, text: str) -> None:
        """A reply that came whole. Like streamed text, it is not stored as an event."""
        entry = ("text", job, time.time(), text)
        self.add_speech(entry)
        if self.news is not None:
            self.wake_readers()
        if self.session.on_event is not None:
            self.session.on_event.send((*entry, None))

    def add_speech(self, entry: Entry) -> None:
        self.entries += entry
        self._speech += 1

    @property
    def last_event(self) -> int:
        """The number of the latest event."""
        return self.earlier_events + self.log_length - self._speech

    @property
    def log_length(self) -> int:
        """How many entries the log has ever had."""
        return self.trimmed.count + len(self.entries) // WIDTH

    def trim_log(self, upto: int) -> None:
        """Drop the entries before this position."""
        end = max(upto - self.trimmed.count, 0) * WIDTH
        self.trimmed.add(self.entries[:end])
        del self.entries[:end]

    def wake_readers(self) -> None:
        if self.news is not None:
            self.news.set()
            self.news = None

    def trace(self, type: str, job: Job, data: Any) -> None:
        if self.session.traces is not None and not self.parked:
            try:
                self.session.traces.observe(type, job, time.time(), data)
            except Exception:
                logging.getLogger("subflows").exception("tracing failed")

    def hold(self, sha256: str, content: bytes) -> None:
        """Keep an attachment's bytes, once however many jobs attach them."""
        if sha256 not in self.blobs:
            self.blobs[sha256] = content
            self.attached.add(sha256)
            if self.journal is not None:
                self.journal.keep(attachment_row(sha256), content)

    def let_go(self, sha256: str) -> None:
        """No job in memory needs this attachment any more."""
        if sha256 in self.attached:
            self.attached.remove(sha256)
            self.blobs.pop(sha256, None)

    def log(self, job: Job, message: str) -> None:
        self.report("log", job, {"message": message})

    def report(self, type: str, job: Job, data: Mapping[str, Any]) -> None:
        """An event of the workflow's own. A thread that outlasts the run adds nothing."""
        if self.root.ending is None:
            self.emit(type, job, None, data)

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        """Ctrl-C landed in one of this run's tasks."""
        self.root.cancel("interrupted")
        if self.background:
            self.tasks.interrupt()
        else:
            self.interrupt = interrupt

    def end(self) -> None:
        self.deps = None
        self._locals.clear()
        if self.journal is not None:  # without a store, a later `reuse` finds them only here
            self.blobs, self.replay = {}, None
        self.eviction.close()
        self.done.set()
        self.done = ALREADY_SET
        self.session.retire(self)
        self.emit("run.ended", self.root, self.root.ended_at)
        self.session.announce(self)

    async def changed(self) -> None:
        """Wait for the next event."""
        if self.news is None:
            self.news = self.tasks.signal()
        await self.news.wait()

    async def value(self) -> Any:
        """Wait in the foreground: return the workflow's value or raise. The run ends before the caller leaves."""
        try:
            await self.done.wait()
        except GeneratorExit:
            raise
        except BaseException:
            self.root.cancel()
            await self.tasks.outlast(self.done)
            raise
        result = self.root.result
        assert result is not None
        if self.interrupt is not None:
            raise self.interrupt
        return output_of(self.id, result, "parked, and can be resumed" if self.parked else "cancelled")


def output_of(id: str, result: Result[Any], cancelled_as: str) -> Any:
    """What a foreground run gives its caller: the workflow's value, or its exception, or `RunCancelled`."""
    if result.status == "cancelled":
        raise RunCancelled(f"{id} was {cancelled_as}")
    if (cause := cause_of(result)) is not None:
        cause.add_note(f"in subflows run {id}")
        raise cause
    return result.output
