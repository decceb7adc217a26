"""The tree of jobs: a `Job` is a node, a `Flow` is a job that has jobs, and a `Run` holds the root.

They refer to each other, so they share this module. All that they are made of lies beside it and names none of them.
A feature adds no field here: it is a kind of job, or it keeps its state in `Run.local`.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from subflows.core.bills import NO_SAVINGS, Forecast, Savings
from subflows.core.counts import Counts
from subflows.core.details import CallDetails, Details, FlowDetails
from subflows.core.errors import LimitError, RunCancelled, UsageError, traceback_text
from subflows.core.frozen import quick_maker
from subflows.core.jobs.artifact_table import Artifacts
from subflows.core.jobs.functions import Workflow, arguments_for, name_of
from subflows.core.jobs.items import Item
from subflows.core.jobs.journal import Journal
from subflows.core.jobs.log import Entry, EventLog
from subflows.core.jobs.quotas import AGENTS, BY_THE_HOST, OTHERS, Author, Authorship, Counted, Quota, Refusal
from subflows.core.jobs.replay import Replay
from subflows.core.jobs.states import STOPPED, Failure, Interruption, JobState
from subflows.core.jobs.table import JobTable
from subflows.core.kinds import KINDS, JobKind
from subflows.core.limits import EVERY_LIMIT, Bottleneck, Limits, Remaining, merge
from subflows.core.records import Question, RunStatus, was_served
from subflows.core.results import Citation, ErrorKind, JobStatus, Limited, Result, Status, cause_of
from subflows.core.rows import JobRow
from subflows.core.scheduling.ledgers import Ledger, ledger_for
from subflows.core.scheduling.pauses import Activity
from subflows.core.scheduling.slots import FlowGate, Gate
from subflows.core.scheduling.tasks import ALREADY_SET, Callback, Tasks
from subflows.core.usage import NO_USAGE, Tally, Usage
from subflows.core.values import as_data, as_text

if TYPE_CHECKING:
    import anyio

T = TypeVar("T")
Closer = Callable[[], Awaitable[None]]
Site = tuple[str, int]
"""A file and a line."""

_SHOWN_OF_A_FAILURE = 8000  # characters


# On Python 3.11, looking a member up on its class costs several times as much as reading a global.
_QUEUED, _RUNNING, _WAITING = JobState.QUEUED, JobState.RUNNING, JobState.WAITING
_LOADING, _COMMITTING, _SETTLED = JobState.LOADING, JobState.COMMITTING, JobState.SETTLED
_HALT = Interruption.HALT

_make_result = quick_maker(Result)


class Job:
    """Subclasses supply `work`. Its value becomes the output, unless it raises or the job is halted first.

    Only a job's own methods change its state. Others ask through `cancel`, `stop` and `fail`.
    """

    kind: ClassVar[JobKind]
    ends_with_function = False
    """It is cancelled when the function that started it ends."""

    __slots__ = (
        "cancel_timer", "context", "created_at", "ended_at", "ending", "failure", "has_task", "interruption",
        "item", "name", "order", "output", "parent", "path", "rank", "reason", "result", "reused", "run", "scope",
        "shown", "site", "started_at", "state", "usage", "watchers",
    )  # fmt: skip

    def __init__(self, run: Run, parent: Flow | None, name: str) -> None:
        self.run = run
        self.parent = parent
        self.name = name
        self.path = name if parent is None else parent.prefix + name
        self.item: Item[Job] | None = None if parent is None else parent.item  # the innermost that it is or is in
        self.site: Site | None = None  # where it was started
        self.order = run.job_table.count
        self.rank = 0  # its place in the order of settling, from 1
        self.state = _QUEUED
        self.interruption: Interruption | None = None
        self.created_at = run.tasks.time()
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

    # What records show

    @property
    def id(self) -> str | None:
        return None

    @property
    def cuts(self) -> tuple[str, ...]:
        return ()

    @property
    def citations(self) -> tuple[Citation, ...]:
        return ()

    @property
    def limited(self) -> Limited | None:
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

    def details(self) -> Details:
        """What its `restore` will need, and what people are shown."""
        raise NotImplementedError

    def restore(self, row: JobRow) -> bool:
        """Take up a row with this job's path and fingerprint. True if it is served from it, and needs no `launch`."""
        raise NotImplementedError

    @property
    def counted(self) -> Counted:
        """What it counts as in its workflow's quota."""
        return (OTHERS,)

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
        """The job as the store keeps it."""
        ending = self.ending
        status = self.status if ending is None else ending.status
        row = JobRow(
            self.path, self.fingerprint(), attempt, self.order, self.kind, status, self.name,
            self.created_at, self.started_at, self.ended_at, self.details(), self.usage,
        )  # fmt: skip
        if status == "completed":
            row.output = self.shown
        elif ending is not None:
            row.error, row.error_kind = ending.error, ending.error_kind
        if status == "completed" or self.reused:
            row.rank = self.rank
        row.reused = was_served(self)
        row.reason = self.reason
        if (kept := self.run.artifacts.by_job.get(self.path)) is not None:
            row.artifacts = tuple(kept.values())
        if self.item is not None:
            row.item = self.item.path
        return row

    @property
    def model_label(self) -> str | None:
        """What a bill calls its model, if it has one."""
        return None

    def note_failure(self, details: CallDetails, arguments: str | None) -> None:
        """For a job that called the user's function: keep what a person needs to see why that failed."""
        if self.ending is None or self.ending.status != "failed":
            return
        details.arguments = arguments and arguments[:_SHOWN_OF_A_FAILURE]
        if (cause := cause_of(self.ending)) is not None:
            details.traceback = traceback_text(cause)[-_SHOWN_OF_A_FAILURE:]

    @property
    def has_effects(self) -> bool:
        """Whether its tool calls act on its workflow."""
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

    def join_item(self, item: Item[Job]) -> None:
        """Call it before the job is admitted."""
        self.item = item

    def note_site(self, site: Site | None) -> None:
        self.site = site

    def note_reason(self, reason: str | None) -> None:
        """Why it runs again, although an earlier attempt or run had it."""
        self.reason = reason

    def loaded(self) -> None:
        self.state = _QUEUED
        if (replay := self.run.replay) is None:
            self.launch()
        else:
            replay.launch(self, replay.look_up(self))

    def take_up(self, row: JobRow) -> bool:
        """`restore`, and what that means for every kind of job."""
        self.run.job_table.rank_after(row.rank)
        if row.artifacts and row.status == "completed":
            self.watch(lambda _: self._take_over_artifacts(row) if self.reused else None)
        elif row.artifacts and row.details.messages:  # it goes on from its turns
            self._take_over_artifacts(row)
        return self.restore(row)

    def _take_over_artifacts(self, row: JobRow) -> None:
        run = self.run
        for reference in row.artifacts:
            content = None if run.journal else run.session.held_content(reference["sha256"])
            run.artifacts.add(reference, content, [self.path])

    def serve(self, row: JobRow, output: Any) -> None:
        """Settle with a stored result."""
        self.reused, self.rank = True, row.rank
        self.output, self.shown = output, row.output
        self.started_at = self.created_at
        if self.item is not None and KINDS[self.kind].calls_model:
            self.item.note_served()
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
            self.cancel_timer = self.run.activity.set_timeout(self, timeout, lambda: self._time_out(timeout))
        self.state = _RUNNING
        self.started_at = now = self.run.tasks.time()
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

    def stop_maps(self, error: Exception, depth: int = 0) -> None:
        """A limit of the flow at this depth has refused work here. Stop each map between the two."""
        for item in self.item.lineage() if self.item else ():
            if item.window.depth >= depth:
                item.meet_limit(error)

    def _time_out(self, seconds: float) -> None:
        what = "workflow" if KINDS[self.kind].has_jobs else "job"
        self.fail(Failure.of(LimitError(f"{what} timed out after {seconds:g} s"), "timeout"))

    # Settling

    def outcome(self, text: str | None = None, resumable: bool = False) -> Result[Any]:
        name, path, id, failure = self.name, self.path, self.id, self.failure
        if failure is None:
            return _make_result(name, path, "completed", self.output, text, None, None, id, resumable, self.usage)
        status: Status = "cancelled" if failure.is_cancel else "failed"
        return Result(
            name, path, status, None, text, failure.message, failure.kind, id, resumable, self.usage, failure.cause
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
        run = self.run
        self.ended_at = run.tasks.time()
        self.context = self.cancel_timer = self.output = self.failure = None
        if not self.reused:
            self.rank = run.job_table.next_rank()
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
        run.job_table.endings[result.status] += 1
        run.emit("job.ended", self, self.ended_at)
        if self.item is not None and self.item is not self.parent.item:
            self.item.window.retire(self.item)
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


class Flow(Job):
    """Settles when its function has ended and its last job has settled.

    It is WAITING while a task of its function waits for jobs, and while its jobs outlast the function.

    Args:
        untrusted: A script or a model wrote `input`, which limits what it and its subflows may attach.
    """

    kind = "workflow"

    __slots__ = (
        "arguments", "authorship", "closers", "function", "gate", "ledgers", "limits", "open", "prefix", "quota",
        "spent", "waits",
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
        self.function: Workflow | None = workflow  # until it has ended
        self.limits = limits
        self.open: dict[Job, None] = {}  # its own jobs that have not settled
        self.closers: tuple[Closer, ...] = ()
        self.waits = 0  # its tasks that wait for jobs
        self.prefix: str
        self.gate: FlowGate
        self.quota: Quota
        self.ledgers: tuple[Ledger, ...]
        self.authorship: Authorship
        if parent is None:
            self.prefix = ""
            self.gate = FlowGate(run.session.gate, limits.max_concurrency, self.order)
            self.quota = Quota(None, limits)
            self.ledgers = run.ledgers + ledger_for(limits)
            self.authorship = BY_THE_HOST.of_subflow(untrusted)
        else:
            self.prefix = self.path + "/"
            self.gate = FlowGate(parent.gate, limits.max_concurrency, self.order)
            self.quota = Quota(parent.quota, limits)
            self.ledgers = parent.ledgers + ledger_for(limits, parent.limits)
            self.authorship = parent.authorship.of_subflow(untrusted)

    @property
    def usage(self) -> Usage:
        return self.spent.total()

    @usage.setter
    def usage(self, usage: Usage) -> None:
        self.spent = Tally(usage)

    @property
    def confined(self) -> bool:
        return self.authorship.author is not Author.HOST

    @property
    def ledger(self) -> Ledger | None:
        """Of its own budget, if it has one."""
        above = self.run if self.parent is None else self.parent
        return self.ledgers[-1] if len(self.ledgers) > len(above.ledgers) else None

    def lineage(self) -> Iterator[Flow]:
        flow: Flow | None = self
        while flow is not None:
            yield flow
            flow = flow.parent

    @property
    def seconds_left(self) -> float:
        """Until the first timeout of this flow and those above it."""
        return min(map(self.run.activity.seconds_left, self.lineage()))

    def remaining(self) -> Remaining:
        cost = tokens = math.inf
        for ledger in self.ledgers:
            ledger.renew()
            cost, tokens = min(cost, ledger.left.cost), min(tokens, ledger.left.tokens)
        return Remaining(_if_limited(cost), _if_limited(tokens), _if_limited(self.seconds_left))

    def check(self, name: str) -> None:
        """Raise unless a job of this name may start now."""
        if threading.get_ident() != self.run.tasks.thread:
            raise UsageError("jobs can't be started from another thread. Start them in the workflow, or make it async.")
        if self.interruption is _HALT or self.function is None:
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
        is_whole_run = self.parent is None and host_jobs is None
        self.authorship = self.authorship._replace(
            author=Author.BOTH if host_jobs else Author.MODEL,
            holds_model_code=self.authorship.holds_model_code or is_whole_run,
        )
        self.quota.confine(host_jobs)

    def count_script(self) -> None:
        if (refusal := self.quota.count_script()) is not None:
            self._refuse(refusal)

    def check_room(self, job: Job) -> None:
        """Raise if this flow, or one above it, has as many such jobs as it may."""
        if (refusal := self.quota.refusal(job.counted)) is not None:
            self._refuse(refusal)

    def count(self, job: Job) -> None:
        """Count a job against this flow and those above it, or raise."""
        counted, replay = job.counted, self.run.replay
        if replay is not None and AGENTS in counted and replay.may_borrow(job, is_whole=job.state is not _LOADING):
            self.count_as((AGENTS,))
            borrowers = self.run.local(_Borrowers)
            borrowers.add(job)
            job.watch(borrowers.discard)
        else:
            self.count_as(counted)

    def count_unserved(self, job: Job) -> None:
        """The agent is about to work. If another run was expected to serve it, it counts now.

        With no room for it, the workflow fails as if the call that started it had raised.
        """
        borrowers = self.run.local(_Borrowers)
        if job not in borrowers:
            return
        borrowers.remove(job)
        try:
            self.count_as(tuple(count for count in job.counted if count != AGENTS))
        except LimitError as error:
            self.give_up(Failure.of(error))
            raise

    def count_as(self, counted: Counted) -> None:
        """Add to these counts, here and above, or raise."""
        if (refusal := self.quota.refusal(counted)) is not None:
            self._refuse(refusal)
        self.quota.count(counted)

    def _refuse(self, refusal: Refusal) -> None:
        self.stop_maps(refusal.error, refusal.depth)
        raise refusal.error

    def depth_of(self, ledger: Ledger | None) -> int:
        """The depth of the flow that has this budget. A session's counts as the run's."""
        return next((flow.quota.depth for flow in self.lineage() if flow.ledger is ledger), 0)

    def limits_for_subflow(self, name: str, own: Limits | None) -> Limits:
        """Raises unless a subflow of this name may start now."""
        self.check(name)
        self.quota.check_depth()
        return merge(self.limits, own, narrow_only=EVERY_LIMIT)

    def make_subflow(
        self, name: str, workflow: Workflow, input: Any, limits: Limits | None, untrusted: bool = False
    ) -> Flow:
        return Flow(self.run, self, name, workflow, input, self.limits_for_subflow(name, limits), untrusted)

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

    def child_settled(self, job: Job) -> None:
        del self.open[job]
        if self.function is None and not self.open:
            self.run.local(_Cascade).take([self.settle])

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

    def details(self) -> FlowDetails:
        return FlowDetails(charged=None if self.ledger is None else self.ledger.charged)

    def carry(self, usage: Usage, charged: tuple[int, float] | None) -> None:
        """Start from what its earlier attempts spent."""
        self.usage = usage
        if self.ledger is not None:
            self.ledger.carry(usage, charged)

    def restore(self, row: JobRow) -> bool:
        """A subflow is always entered again. It keeps its spend, and its place among its siblings' results."""
        if row.attempt:
            self.carry(row.usage, FlowDetails.of(row).charged)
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
        assert self.function is not None
        _current.set((self.run.token, None if self.parent is None else self.path))
        call = self.function(self.run.session.context_for(self), *self.arguments)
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
        if self.quota.counts[OTHERS]:  # so that a large fan-out of agents is not searched
            for job in [job for job in self.open if job.ends_with_function]:
                job.cancel("cancelled because its workflow ended")
        if self.run.replay is not None:
            self.run.replay.release(self.open)

    def halt(self) -> None:
        self._halt_function()  # first, or it would wake to its jobs' results and carry on
        why = "cancelled with its workflow"
        if self.failure is not None and self.failure.kind == "timeout":
            why = "cancelled because its workflow timed out"
        self.run.local(_Cascade).take([functools.partial(job.cancel, why) for job in self.open])

    def stop(self) -> None:
        if self.function is not None and not self.halted:
            self.failure = Failure("cancelled", STOPPED)
            self._halt_function()
        self._stop_jobs()

    def _halt_function(self) -> None:
        super().halt()
        self._update_idle()

    def _stop_jobs(self) -> None:
        self.run.local(_Cascade).take([job.stop for job in self.open])

    def give_up(self, failure: Failure) -> None:
        """Fail as if its function had raised."""
        failure = self.failure = self.failure or failure
        self.stop()
        if self.ending is None:
            self.failure = failure

    def settle(self) -> None:
        self.gate.clear()
        if self.parent is None and self.ending is None and self.failure is None and not self.halted:
            for callback in self.run.local(_LastSteps):
                callback()
        super().settle()


def _if_limited(left: float) -> Any:
    return None if left == math.inf else max(left, 0)


def _check_storable(result: Any) -> None:
    try:
        as_data(result)
    except ValueError as error:
        raise UsageError(
            f"the run's result can't be stored as JSON ({error}). Return plain data, a dataclass or a pydantic "
            "object, and keep bytes with ctx.artifact. Then resume the run: its jobs are stored."
        ) from None


class _Borrowers(set[Job]):
    """The unsettled agents that another run may serve, and that don't count as paid so far."""


class _LastSteps(list[Callback]):
    """What is done when a run's work is all done, while its events are still stored."""


class _Cascade:
    """What passes down or up the tree, such as a cancel, goes through this loop, so no nesting overflows the stack."""

    def __init__(self) -> None:
        self._levels: list[Iterator[Callback]] = []

    def take(self, steps: Iterable[Callback]) -> None:
        """Take these steps now, or if a step is asking, as soon as that one returns."""
        levels = self._levels
        levels.append(iter(steps))
        if len(levels) > 1:
            return
        try:
            while levels:
                if (step := next(levels[-1], None)) is None:
                    levels.pop()
                else:
                    step()
        finally:
            levels.clear()


class Tracer(Protocol):
    def observe(self, type: str, job: Job, time: float, data: Any, /) -> None: ...


class Host(Protocol):
    """What a run needs of its session. `session_of`, in `core/sessions/state.py`, gives all of that."""

    tasks: Tasks
    gate: Gate
    ledgers: tuple[Ledger, ...]
    context_for: Callable[[Flow], object]
    invent: Callable[[Any], Any] | None
    """Set in a dry run, where no job may act on the world or wait. It makes up a value of the given type."""
    has_listener: bool
    """Whether it wants `relay` to be called."""

    @property
    def backlog(self) -> int: ...
    def thin_backlog(self, run: Run) -> None: ...
    def tracers(self) -> tuple[Tracer, ...]: ...
    def relay(self, entry: Entry[Job], number: int | None) -> None: ...
    def held_content(self, sha256: str) -> bytes | None: ...
    def forecast(self, run: Run) -> Forecast | None: ...
    def bottleneck(self, run: Run) -> Bottleneck | None: ...
    def retire(self, run: Run) -> None: ...
    def announce(self, run: Run) -> None: ...


class Run:
    """One attempt of a run, in this process."""

    __slots__ = (
        "__weakref__", "_interrupt", "_locals", "activity", "artifacts", "background", "deps", "done", "events", "id",
        "job_table", "journal", "ledgers", "left_as", "questions", "replay", "root", "savings", "session", "tasks",
        "token", "tool_call_id", "tracers",
    )  # fmt: skip

    def __init__(
        self,
        session: Host,
        workflow: Workflow,
        input: Any,
        limits: Limits,
        deps: Any,
        tool_call_id: str | None,
        untrusted: bool = False,
        budgets: tuple[Ledger, ...] = (),
    ) -> None:
        self.session = session
        self.tasks = session.tasks
        self.tracers = session.tracers()
        self.ledgers = session.ledgers + tuple(budget for budget in budgets if budget not in session.ledgers)
        self.id = ""  # until it is stored or launched
        self.token = object()  # stands for the run in contexts, which may outlive it
        self.deps = deps
        self.tool_call_id = tool_call_id
        self.background = False
        self.job_table: JobTable[Job] = JobTable()
        self.events: EventLog[Job] = EventLog(self.tasks)
        self.artifacts = Artifacts()
        self.questions: dict[str, Question] = {}  # the open ones
        self.savings = NO_SAVINGS
        self.journal: Journal[Job] | None = None
        self.replay: Replay[Job] | None = None
        self.left_as: RunStatus | None = None  # set once it is parked: the status that the store keeps
        self.done = self.tasks.signal()
        self._locals: dict[Callable[..., Any], Any] = {}
        self._interrupt: KeyboardInterrupt | None = None
        self.root = Flow(self, None, name_of(workflow), workflow, input, limits, untrusted)
        self.activity: Activity[Job] = Activity(self.tasks, self.root, self._note_pause)

    def local(self, factory: Callable[..., T], *args: Any) -> T:
        """The run's one `factory(*args)`: state that a feature keeps until the run ends."""
        if factory not in self._locals:
            self._locals[factory] = factory(*args)
        found: T = self._locals[factory]
        return found

    # What records show

    @property
    def jobs(self) -> Mapping[str, Job]:
        """Only those in memory."""
        return self.job_table.by_path

    @property
    def endings(self) -> Counter[str]:
        return self.job_table.endings

    @property
    def counts(self) -> Counts:
        return self.job_table.counter.counts.when(self.status)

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
    def result(self) -> Any:
        return None if self.root.result is None else self.root.result.output

    @property
    def forecast(self) -> Forecast | None:
        return None if self.root.ending is not None else self.session.forecast(self)

    @property
    def limited_by(self) -> Bottleneck | None:
        return None if self.root.ending is not None else self.session.bottleneck(self)

    # Starting

    def serve_from(self, replay: Replay[Job]) -> None:
        self.replay = replay
        self.job_table.rank_after(replay.last_rank)
        self.root.watch(lambda _: replay.close())

    def store_in(self, id: str, journal: Journal[Job], events: int, savings: Savings) -> None:
        """It continues a stored run, which has so many events and has saved so much."""
        self.id = id
        self.journal = journal
        self.savings = savings
        self.events.continue_after(events)
        self.job_table.read_back_from(journal.snapshot())
        self.artifacts.store_with(journal.keep)

    def identify(self, id: str, *, background: bool) -> None:
        self.id = id
        self.background = background

    def add(self, job: Job) -> None:
        self.job_table.add(job)
        if job.item is not None:
            job.item.jobs.append(job)
        self.activity.add(1)
        self.emit("job.queued", job, job.created_at, {"reason": job.reason} if job.reason else None)

    def has_path(self, path: str) -> bool:
        return path in self.job_table.by_path or path in self.job_table.taken

    def save(self, *, caching: float = 0, batches: float = 0, reuse: float = 0) -> None:
        old = self.savings
        self.savings = Savings(old.caching + caching, old.batches + batches, old.reuse + reuse)

    # Events

    def emit(self, type: str, job: Job, at: float | None = None, data: Mapping[str, Any] | None = None) -> None:
        if self.left_as is not None:  # it unwinds in memory, but nothing has happened to it
            self.events.wake_readers()
            return
        entry = (type, job, at or self.tasks.time(), data)
        self.events.add(entry)
        self.job_table.counter.note(type, job)
        if self.journal is not None:
            self.journal.note(job)
        if self.tracers:
            self.trace(type, job, data)
        if self.session.has_listener:
            self.session.relay(entry, self.events.last_number)

    def emit_text(self, job: Job, text: str) -> None:
        """A reply that came whole. Like streamed text, it is not stored as an event."""
        entry = ("text", job, self.tasks.time(), text)
        self.events.add_delta(entry)
        if self.session.has_listener:
            self.session.relay(entry, None)

    def report(self, type: str, job: Job, data: Mapping[str, Any]) -> None:
        """An event of the workflow's own. A thread that outlasts the run adds nothing."""
        if self.root.ending is None:
            self.emit(type, job, None, data)

    def log(self, job: Job, message: str) -> None:
        self.report("log", job, {"message": message})

    def warn(self, job: Job, message: str) -> None:
        """In the host's log, and in the run's own for whoever follows it from elsewhere."""
        logging.getLogger("subflows").warning("%s: %s", self.id, message, extra={"is_event": True})
        self.log(job, message)

    def trace(self, type: str, job: Job, data: Any) -> None:
        if self.parked:
            return
        for tracer in self.tracers:
            try:
                tracer.observe(type, job, self.tasks.time(), data)
            except Exception:
                logging.getLogger("subflows").exception("tracing failed")

    async def changed(self) -> None:
        """Wait for the next event."""
        await self.events.changed()

    def _note_pause(self, is_paused: bool) -> None:
        self.emit("run.paused" if is_paused else "run.continued", self.root)

    # Ending

    def before_completing(self, callback: Callback) -> None:
        self.local(_LastSteps).append(callback)

    def fail(self, error: Exception) -> None:
        """End the run at once, for a reason that is not the workflow's."""
        self.root.fail(Failure.of(error))

    def leave_as(self, status: RunStatus) -> None:
        """Its journal has parked it."""
        self.trace("run.parked", self.root, None)
        self.left_as = status

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        """Ctrl-C landed in one of this run's tasks."""
        self.root.cancel("interrupted")
        if self.background:
            self.tasks.interrupt()
        else:
            self._interrupt = interrupt

    def end(self) -> None:
        self.deps = None
        self._locals.clear()
        if self.journal is not None:  # without a store, a later `reuse` finds them only here
            self.artifacts.unload_all()
            self.replay = None
        self.done.set()
        self.done = ALREADY_SET
        self.session.retire(self)
        self.emit("run.ended", self.root, self.root.ended_at)
        self.session.announce(self)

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
        if self._interrupt is not None:
            raise self._interrupt
        return output_of(self.id, result, "parked, and can be resumed" if self.parked else "cancelled")


def output_of(id: str, result: Result[Any], cancelled_as: str) -> Any:
    """What a foreground run gives its caller: the workflow's value, or its exception, or `RunCancelled`."""
    if result.status == "cancelled":
        raise RunCancelled(f"{id} was {cancelled_as}")
    if (cause := cause_of(result)) is not None:
        cause.add_note(f"in subflows run {id}")
        raise cause
    return result.output
