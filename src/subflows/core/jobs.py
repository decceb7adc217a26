"""A job: named work that settles into one result, exactly once."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from subflows.core.errors import LimitError, error_text
from subflows.core.pauses import Countdown
from subflows.core.results import NO_USAGE, ErrorKind, Result, Status, Usage

if TYPE_CHECKING:
    import anyio

    from subflows.core.flows import Flow
    from subflows.core.journal import JobRow
    from subflows.core.runs import Run
    from subflows.core.tasks import Callback

JobKind = Literal["agent", "workflow", "step", "ask", "sleep"]
JobStatus = Literal["queued", "running"] | Status


class Failure(Exception):
    """Why a job did not complete. A job's `work` raises it to name the kind."""

    def __init__(self, kind: ErrorKind, message: str, cause: BaseException | None = None) -> None:
        self.kind = kind
        self.message = message
        self.cause = cause


class Job:
    """Subclasses supply `work`. Its value becomes the output, unless it raises or the job is halted first.

    There are two ways to end a job early. `cancel` interrupts it. `stop` lets what is already paid for finish.
    """

    kind: ClassVar[JobKind]
    ends_with_function = False

    __slots__ = (
        "busy", "call_off", "context", "created_at", "ended_at", "ending", "failure", "halted", "idle", "name", "order",
        "output", "parent", "path", "rank", "reason", "result", "reused", "run", "scope", "shown", "site", "started_at",
        "status", "stopping", "usage", "watchers",
    )  # fmt: skip

    def __init__(self, run: Run, parent: Flow | None, name: str) -> None:
        self.run = run
        self.parent = parent
        self.name = name
        self.path = name if parent is None else parent.prefix + name
        self.site: tuple[str, int] | None = None  # the line that started it
        self.order = len(run.started)
        self.rank = 0  # its place in the order of settling
        self.status: JobStatus = "queued"
        self.created_at = time.time()
        self.started_at: float | None = None
        self.ended_at: float | None = None
        self.usage = NO_USAGE
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.busy = False  # it has a task
        self.scope: anyio.CancelScope | None = None  # that task is inside `work`
        self.call_off: Callback | None = None
        self.halted = False
        self.stopping = False
        self.output: Any = None
        self.shown: str | None = None  # the output as text, for records
        self.failure: Failure | None = None
        self.idle = False  # it only waits for questions, timers or its own jobs
        self.reused = False  # it is being served from the store; a subflow, that it had completed there
        self.reason: str | None = None  # why it runs again
        self.ending: Result[Any] | None = None  # final, and the workflow sees it as `result` once it is committed
        self.result: Result[Any] | None = None
        self.watchers: list[Callable[[Job], object]] | None = None

    @property
    def id(self) -> str | None:
        return None

    @property
    def error(self) -> str | None:
        return None if self.result is None or self.status == "running" else self.result.error

    @property
    def error_kind(self) -> ErrorKind | None:
        return None if self.result is None or self.status == "running" else self.result.error_kind

    async def work(self) -> Any:
        raise NotImplementedError

    def request(self) -> str:
        """The fingerprint of all that shapes its result."""
        raise NotImplementedError

    def describe(self, row: JobRow) -> None:
        """Add what `restore` will need."""

    def restore(self, row: JobRow) -> bool:
        """Take up a row with this job's path and request. True if it is served from it, and needs no `launch`."""
        raise NotImplementedError

    def serve(self, row: JobRow, output: Any) -> bool:
        self.reused, self.rank = True, row.data["rank"]
        self.output, self.shown = output, row.data["output"]
        self.started_at = self.created_at
        self.settle()
        return True

    def launch(self) -> None:
        """Called once, when the job has joined its run."""
        self.start()

    def start(self, timeout: float | None = None) -> None:
        self.spawn()
        self.begin(timeout)

    def spawn(self) -> None:
        assert self.context is not None
        self.busy = True
        self.run.tasks.spawn(self._drive, self.context, self._lost)

    def begin(self, timeout: float | None = None) -> None:
        if timeout is not None:
            self.call_off = Countdown(self.run.activity, timeout, lambda: self.time_out(timeout)).call_off
        self.status = "running"
        self.started_at = now = time.time()
        if self.parent is None:
            self.run.emit("run.started", self, now, {"name": self.name})
        else:
            self.run.emit("job.started", self, now)

    def rest(self, idle: bool) -> None:
        if idle != self.idle:
            self.idle = idle
            self.run.activity.add(-1 if idle else 1)

    def commit_then(self, then: Callback) -> None:
        if self.run.journal is None:
            then()
        else:
            self.run.journal.commit(self, then)

    async def _drive(self) -> None:
        try:
            if not self.halted:
                with self.run.tasks.scope() as self.scope:
                    self.output = await self.work()
        except Failure as failure:
            self.failure = self.failure or failure.with_traceback(None)
        except self.run.tasks.cancelled:
            if not self.halted:
                self.cancel()
        except KeyboardInterrupt as interrupt:
            self.run.interrupted(interrupt)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = self.failure or Failure("exception", error_text(error), error)
        self.scope = None
        self.busy = False
        self.worked()

    def _lost(self) -> None:
        self.cancel()
        self.busy = False
        self.worked()

    def worked(self) -> None:
        """The job has no task, and will have none."""
        self.settle()

    def cancel(self, why: str = "cancelled") -> None:
        if self.ending is None:
            if self.failure is None or self.failure.kind != "cancelled":
                self.failure = Failure("cancelled", why)
            self.halt()

    def time_out(self, seconds: float) -> None:
        what = "workflow" if self.kind == "workflow" else "job"
        error = LimitError(f"{what} timed out after {seconds:g} s")
        self.failure = self.failure or Failure("timeout", str(error), error)
        self.halt()

    def halt(self) -> None:
        self.halted = self.stopping = True
        if self.scope is not None:
            self.scope.cancel()
        elif not self.busy:
            self.worked()

    def stop(self) -> None:
        """The workflow above has failed."""
        self.stopping = True
        if self.scope is None:
            self.cancel(STOPPED)

    def spend(self, usage: Usage) -> None:
        job: Job | None = self
        while job is not None:
            job.usage = usage if job.usage is NO_USAGE else job.usage + usage
            job = job.parent

    def outcome(self, text: str | None = None, resumable: bool = False) -> Result[Any]:
        name, path, failure = self.name, self.path, self.failure
        if failure is None:
            return Result(name, path, "completed", self.output, text, None, None, self.id, resumable, self.usage)
        status: Status = "cancelled" if failure.kind == "cancelled" else "failed"
        return Result(
            name, path, status, None, text, failure.message, failure.kind, self.id, resumable, self.usage, failure.cause
        )

    def settle(self) -> None:
        if self.ending is not None:
            return
        if self.call_off is not None:
            self.call_off()
        self.ending = self.outcome()
        self.ended_at = time.time()
        self.context = self.call_off = self.output = self.failure = None
        run = self.run
        if not self.reused:
            self.rank = run.last_rank = run.last_rank + 1
        if run.journal is None or (self.parent is not None and (self.reused or self.ending.status == "cancelled")):
            self.publish()
        else:
            run.journal.commit(self, self.publish)

    def refuse(self, error: Exception) -> None:
        """The job could not be committed."""
        if self.ending is None or (self.ending.ok and self.result is None):
            self.failure = Failure("exception", error_text(error), error)
            if self.ending is None:
                self.halt()
            else:
                self.ending, self.failure = self.outcome(), None

    def publish(self) -> None:
        assert self.ending is not None
        self.result = self.ending
        if not self.run.parked:
            self.status = self.result.status
        watchers, self.watchers = self.watchers, None
        for watcher in watchers or ():
            watcher(self)
        if self.parent is None:
            self.run.end()
        else:
            self.run.endings[self.status] += 1
            self.run.emit("job.ended", self, self.ended_at)
            self.parent.lose(self)
            self.rest(True)

    def watch(self, watcher: Callable[[Job], object]) -> None:
        if self.watchers is None:
            self.watchers = [watcher]
        else:
            self.watchers.append(watcher)

    def unwatch(self, watcher: Callable[[Job], object]) -> None:
        if self.watchers is not None:
            self.watchers.remove(watcher)


STOPPED = "cancelled because its workflow failed"
