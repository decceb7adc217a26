"""A run: the tree of jobs under one call of a workflow, and the log of what they did."""

from __future__ import annotations

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from subflows.core import logs
from subflows.core.artifacts import attachment_row
from subflows.core.bills import NO_SAVINGS, Forecast, Savings
from subflows.core.errors import RunCancelled
from subflows.core.events import WIDTH, Entry, Trimmed
from subflows.core.eviction import Eviction
from subflows.core.flows import Flow, Workflow, name_of
from subflows.core.job_table import JobList, JobTable
from subflows.core.jobs import Failure, Job
from subflows.core.limits import Limits
from subflows.core.pauses import Activity
from subflows.core.records import JobView, Question, RunStatus, RunView, WorkflowRecord, run_of
from subflows.core.results import Result, cause_of
from subflows.core.tasks import ALREADY_SET
from subflows.core.waits import Wait

if TYPE_CHECKING:
    from subflows.core.journal import Answers, Journal
    from subflows.core.ledgers import Ledger
    from subflows.core.mail import Letter
    from subflows.core.replay import Replay
    from subflows.core.session_state import SessionState
    from subflows.core.tasks import Signal

T = TypeVar("T")


class CountedRun(RunView, Protocol):
    """What a report needs of a run, in memory or in a store. A run in memory reads nothing from a store for it."""

    @property
    def tool_call_id(self) -> str | None: ...

    @property
    def endings(self) -> Counter[str]:
        """How many of its jobs have each final status."""

    def count_jobs(self) -> tuple[Counter[str], int]:
        """How many agents have each status, and how many jobs were served."""

    def failed_jobs(self) -> Iterator[JobView]:
        """The first ones, of every kind. A large run may have more."""


class SessionRun(CountedRun, Protocol):
    """What a session needs of each of its runs: a `Run` in this process, or one that it follows on a worker."""

    done: Signal
    unannounced: bool
    """A notification of its ending is still due."""
    listeners: int
    """Callers that wait to report its ending themselves. No notification is sent while there are any."""
    unasked: list[str]
    """The paths of the questions that `notify` has not been told of."""

    def will_announce(self, question: str) -> bool:
        """Whether it is yet to tell `notify` of a question that the store has."""

    async def changed(self) -> None:
        """Wait for the next event."""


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
        self._is_logged = logs.is_debugging()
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
        return question in self.unasked or (isinstance(job, Wait) and job.is_untold)

    def receive(self, answers: Answers) -> None:
        self.answers.update(answers)
        for path, _ in answers:
            if isinstance(job := self.jobs.get(path), Wait):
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
            logs.tell(type, job, data)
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


def counted_run_of(record: WorkflowRecord) -> CountedRun:
    return cast(CountedRun, run_of(record))


def output_of(id: str, result: Result[Any], cancelled_as: str) -> Any:
    """What a foreground run gives its caller: the workflow's value, or its exception, or `RunCancelled`."""
    if result.status == "cancelled":
        raise RunCancelled(f"{id} was {cancelled_as}")
    if (cause := cause_of(result)) is not None:
        cause.add_note(f"in subflows run {id}")
        raise cause
    return result.output
