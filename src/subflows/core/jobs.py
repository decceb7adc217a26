"""A job: named work that settles into one result, exactly once."""

from __future__ import annotations

import contextvars
import dataclasses
import enum
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from subflows.core.errors import JobError, LimitError, error_text, traceback_text
from subflows.core.journal import BatchClaim, JobKind, JobRow
from subflows.core.mail import NO_AGENT, Letter
from subflows.core.pauses import Countdown
from subflows.core.results import NO_USAGE, ErrorKind, Result, Status, Usage, cause_of

if TYPE_CHECKING:
    import anyio

    from subflows.core.flows import Flow
    from subflows.core.items import Item
    from subflows.core.runs import Run
    from subflows.core.tasks import Callback

JobStatus = Literal["queued", "running"] | Status

STOPPED = "cancelled because its workflow failed"
_SHOWN_OF_A_FAILURE = 8000  # characters


class JobState(enum.Enum):
    """Where a job is in its life.

        LOADING -> QUEUED -> RUNNING <-> WAITING
           |         |          |           |
           +---------+----+-----+-----------+
                          v
                      COMMITTING -> SETTLED or PARKED

    Invariants:
    - `job.started_at` is set from RUNNING on. A job that ends while it is LOADING or QUEUED has cost nothing.
    - `job.ending` is set from COMMITTING on, and the job then has no task, slot or timer.
    - `job.result` is set only in SETTLED and PARKED, so no workflow sees a result that a crash could lose.
    - The run counts the job as working in every state but WAITING, SETTLED and PARKED.
    """

    LOADING = enum.auto()
    """Part of its request is still being read from the store, so it has no fingerprint and no row yet."""
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    WAITING = enum.auto()
    """It waits only for a person, a deadline, a batch or other jobs."""
    COMMITTING = enum.auto()
    SETTLED = enum.auto()
    PARKED = enum.auto()
    """It was unwound in memory, and the store still has it as unsettled."""


class Interruption(enum.Enum):
    """How a job has been told to end early. STOP may become HALT, and neither is ever taken back."""

    STOP = enum.auto()
    """Let what is already paid for finish, and start nothing more."""
    HALT = enum.auto()
    """End now. The job's `failure` says why."""


# On Python 3.11, looking a member up on its class costs several times as much as reading a global.
_QUEUED, _RUNNING, _WAITING = JobState.QUEUED, JobState.RUNNING, JobState.WAITING
_COMMITTING, _SETTLED, _HALT = JobState.COMMITTING, JobState.SETTLED, Interruption.HALT


class Failure(Exception):
    """Why a job did not complete. A job's `work` raises it to name the kind."""

    def __init__(self, kind: ErrorKind, message: str, cause: BaseException | None = None) -> None:
        self.kind = kind
        self.message = message
        self.cause = cause

    @staticmethod
    def of(error: BaseException, kind: ErrorKind | None = None) -> Failure:
        return Failure(kind or kind_of(error), error_text(error), error)

    @property
    def is_cancel(self) -> bool:
        """A workflow that unwraps a cancelled job has that kind too, but it has failed."""
        return self.kind == "cancelled" and self.cause is None


def kind_of(error: BaseException | None) -> ErrorKind:
    """What `unwrap()` raises keeps the kind of its job, also on its way out of a task group."""
    if isinstance(error, BaseExceptionGroup):
        return kind_of(error.exceptions[0])
    if isinstance(error, JobError) and error.result is not None:
        return error.result.error_kind or "exception"
    return "exception"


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
