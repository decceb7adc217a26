"""Read-only views of runs and jobs. They are live: a field read later gives the later state."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any, Literal, Protocol

from subflows.core.bills import Forecast, Savings
from subflows.core.counts import Counts
from subflows.core.kinds import KINDS, JobKind
from subflows.core.limits import Bottleneck
from subflows.core.results import Citation, ErrorKind, JobStatus, Limited, Result
from subflows.core.usage import Usage

RunStatus = Literal["running", "paused", "completed", "failed", "cancelled", "interrupted"]

PAGE = 500
"""Jobs that are read from a store at once."""


@dataclass(frozen=True, slots=True)
class Question:
    """An open question. `name` is its job's path, and `schema` is JSON Schema, or `None` for text."""

    name: str
    text: str
    schema: dict[str, Any] | bool | None


class JobView(Protocol):
    """What a record shows of a job, which may be in memory, in a store or on a worker."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...
    @property
    def kind(self) -> JobKind: ...
    @property
    def id(self) -> str | None: ...
    @property
    def status(self) -> JobStatus: ...
    @property
    def shown(self) -> str | None: ...
    @property
    def error(self) -> str | None: ...
    @property
    def error_kind(self) -> ErrorKind | None: ...
    @property
    def usage(self) -> Usage: ...
    @property
    def reused(self) -> bool: ...
    @property
    def reason(self) -> str | None: ...
    @property
    def cuts(self) -> tuple[str, ...]: ...
    @property
    def citations(self) -> tuple[Citation, ...]: ...
    @property
    def limited(self) -> Limited | None: ...
    @property
    def created_at(self) -> float: ...
    @property
    def started_at(self) -> float | None: ...
    @property
    def ended_at(self) -> float | None: ...
    @property
    def result(self) -> Result[Any] | None:
        """Only a job that ran in this process has one, and the root of a run that this session saw end."""


@dataclass(slots=True, eq=False)
class JobSnapshot:
    """The `JobView` of a job that is not in memory: one that has left it, or one that was read from a store."""

    name: str
    path: str
    kind: JobKind
    status: JobStatus
    usage: Usage
    error: str | None
    error_kind: ErrorKind | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    id: str | None = None
    reused: bool = False
    reason: str | None = None
    cuts: tuple[str, ...] = ()
    citations: tuple[Citation, ...] = ()
    limited: Limited | None = None
    shown: str | None = None
    result: Result[Any] | None = None

    @staticmethod
    def without_output(job: JobView) -> JobSnapshot:
        return JobSnapshot(*(getattr(job, name) for name in _FACTS if name not in ("shown", "result")))

    def update(self, later: JobSnapshot) -> None:
        """In place, so that its records stay live."""
        for name in _FACTS:
            setattr(self, name, getattr(later, name))


_FACTS = [field.name for field in fields(JobSnapshot)]


def was_served(job: JobView) -> bool:
    """A subflow is `reused` if it had completed before, but it has been entered again."""
    return job.reused and not KINDS[job.kind].has_jobs


def distinct_failures(failed: Iterable[JobView]) -> list[JobView]:
    """These failed jobs, but for each subflow that only passes on the error of another among them."""
    jobs = {job.path: job for job in failed}
    repeats = set()
    for path, job in jobs.items():
        while path := path.rpartition("/")[0]:
            if path in jobs and str(job.error) in str(jobs[path].error):
                repeats.add(path)
    return [job for path, job in jobs.items() if path not in repeats]


def first_failures(run: RunView, most: int) -> list[JobView]:
    if not run.endings["failed"]:
        return []
    return distinct_failures(itertools.islice(run.job_table.failed(), PAGE))[:most]


class JobSource(Protocol):
    """A run's jobs. A job's position is its place in start order. Reading one that is only in a store blocks."""

    def positions(self, *, only_agents: bool) -> Sequence[int]:
        """It counts those too that nothing has kept."""

    def read(self, positions: Sequence[int]) -> Sequence[JobView]:
        """Those of these jobs that are kept anywhere."""

    def find(self, path: str) -> JobView | None: ...

    def counts(self) -> tuple[Counter[str], int]:
        """How many agents have each status, and how many jobs were served. It never blocks."""

    def failed(self) -> Iterator[JobView]:
        """The first ones, of every kind. A large run may have more."""


class RunView(Protocol):
    """What records and reports show of a run, which may be in memory, in a store or on a worker."""

    @property
    def id(self) -> str: ...
    @property
    def status(self) -> RunStatus: ...
    @property
    def result(self) -> Any: ...
    @property
    def root(self) -> JobView: ...
    @property
    def tool_call_id(self) -> str | None: ...
    @property
    def job_table(self) -> JobSource: ...
    @property
    def endings(self) -> Counter[str]:
        """How many of its jobs have each final status."""

    @property
    def counts(self) -> Counts:
        """What people and models are told."""

    @property
    def questions(self) -> Mapping[str, Question]: ...
    @property
    def artifacts(self) -> Mapping[str, dict[str, Any]]: ...
    @property
    def forecast(self) -> Forecast | None: ...
    @property
    def limited_by(self) -> Bottleneck | None: ...
    @property
    def savings(self) -> Savings: ...


class _Record:
    __slots__ = ("_job",)

    def __init__(self, job: JobView) -> None:
        self._job = job

    @property
    def name(self) -> str:
        """The name of the job, or of the run's workflow."""
        return self._job.name

    @property
    def error(self) -> str | None:
        """Why it did not complete."""
        return self._job.error

    @property
    def error_kind(self) -> ErrorKind | None:
        """The kind of that error, as in a `Result`."""
        return self._job.error_kind

    @property
    def usage(self) -> Usage:
        """What it has spent so far."""
        return self._job.usage

    @property
    def started_at(self) -> float | None:
        """When it began to work. Times are seconds since the epoch."""
        return self._job.started_at

    @property
    def ended_at(self) -> float | None:
        """When it ended, or `None`."""
        return self._job.ended_at

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Record) and other._job is self._job

    def __hash__(self) -> int:
        return hash(self._job)


class JobRecord(_Record):
    """One job of a run, from `record.jobs` or `record.agents`."""

    __slots__ = ()

    @property
    def path(self) -> str:
        """Its name, after those of the subflows above it, with `/` between them."""
        return self._job.path

    @property
    def kind(self) -> JobKind:
        """Such as `"agent"`, `"workflow"` or `"step"`."""
        return self._job.kind

    @property
    def id(self) -> str | None:
        """An agent's conversation, as `resume=` takes it."""
        return self._job.id

    @property
    def status(self) -> JobStatus:
        """`queued`, `running`, `completed`, `failed` or `cancelled`."""
        return self._job.status

    @property
    def output(self) -> str | None:
        """A completed job's output as text; compact JSON when it is structured."""
        return self._job.shown if self._job.status == "completed" else None

    @property
    def reused(self) -> bool:
        """Whether its result was served from an earlier run or attempt, at no cost."""
        return was_served(self._job)

    @property
    def reason(self) -> str | None:
        """Why it ran again, such as `"prompt changed"`. `None` if it is new or reused."""
        return self._job.reason

    @property
    def cuts(self) -> tuple[str, ...]:
        """What the model was not shown of an agent's attachments, each as `"name: note"`."""
        return self._job.cuts

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The sources that an agent's replies cite."""
        return self._job.citations

    @property
    def limited(self) -> Limited | None:
        """The limit that made an agent answer early, as in a `Result`."""
        return self._job.limited

    @property
    def created_at(self) -> float:
        """When the workflow started it."""
        return self._job.created_at

    def __repr__(self) -> str:
        return f"<JobRecord {self.path!r} {self.status}>"


class JobRecords(Mapping[str, JobRecord]):
    """Jobs by path, or by index from 0. Iterates over paths in start order."""

    __slots__ = ("_current", "_only_agents", "_run")

    def __init__(self, run: RunView, only_agents: bool) -> None:
        self._run = run
        self._only_agents = only_agents
        self._current: JobView | None = None  # where an iteration stands, so that `values` reads no job twice

    def __getitem__(self, key: str | int) -> JobRecord:
        if self._current is not None and self._current.path == key:
            return JobRecord(self._current)
        jobs = self._run.job_table
        if isinstance(key, int):
            try:
                return JobRecord(jobs.read([jobs.positions(only_agents=self._only_agents)[key]])[0])
            except IndexError:
                raise _NoSuchIndex(key) from None
        job = jobs.find(key) if isinstance(key, str) else None
        if job is None or (self._only_agents and not KINDS[job.kind].calls_model):
            raise KeyError(key)
        return JobRecord(job)

    def __iter__(self) -> Iterator[str]:
        jobs = self._run.job_table
        return self._paths(jobs, jobs.positions(only_agents=self._only_agents)[:])  # those that have started by now

    def _paths(self, jobs: JobSource, positions: Sequence[int]) -> Iterator[str]:
        try:
            for start in range(0, len(positions), PAGE):
                for job in jobs.read(positions[start : start + PAGE]):
                    self._current = job
                    yield job.path
        finally:
            self._current = None

    def __len__(self) -> int:
        return len(self._run.job_table.positions(only_agents=self._only_agents))


class _NoSuchIndex(KeyError, IndexError):
    pass


class WorkflowRecord(_Record):
    """One run. One that was read from the store shows the run as it was then."""

    __slots__ = ("_run",)

    def __init__(self, run: RunView) -> None:
        super().__init__(run.root)
        self._run = run

    @property
    def id(self) -> str:
        """Such as `"workflow-3"`."""
        return self._run.id

    @property
    def status(self) -> RunStatus:
        """`running`, `paused`, `completed`, `failed`, `cancelled` or `interrupted`."""
        return self._run.status

    @property
    def result(self) -> Any:
        """A copy of what the workflow returned, once the run has completed. From the store, it is plain JSON."""
        try:
            return copy.deepcopy(self._run.result)
        except Exception:  # a lock, a connection: there is only the one
            return self._run.result

    @property
    def forecast(self) -> Forecast | None:
        """What its known jobs will have come to when they end. `None` once it has ended, or with no known price."""
        return self._run.forecast

    @property
    def limited_by(self) -> Bottleneck | None:
        """What keeps it from sending more requests at once, such as `"rate_limit"`. `None` if nothing does."""
        return self._run.limited_by

    @property
    def agents(self) -> JobRecords:
        """The `JobRecord` of each agent, by path or by index from 0."""
        return JobRecords(self._run, only_agents=True)

    @property
    def jobs(self) -> JobRecords:
        """The same for jobs of every kind."""
        return JobRecords(self._run, only_agents=False)

    @property
    def questions(self) -> Mapping[str, Question]:
        """The open questions, by name."""
        return MappingProxyType(copy.deepcopy(dict(self._run.questions)))

    @property
    def artifacts(self) -> Mapping[str, dict[str, Any]]:
        """References by name. `session.artifact` reads one."""
        return MappingProxyType(
            {name: dict(kept) for name, kept in self._run.artifacts.items() if "attachment" not in kept}
        )

    def __repr__(self) -> str:
        return f"<WorkflowRecord {self.id!r} {self.status}>"


def run_of(record: WorkflowRecord) -> RunView:
    """The run behind a record. A workflow never sees it."""
    return record._run  # noqa: SLF001 - the record is exported, so a public member would be a promise to users


class WorkflowRecords(Mapping[str, WorkflowRecord]):
    """A session's live runs and its last ended ones, by id, in start order."""

    __slots__ = ("_runs",)

    def __init__(self, runs: Mapping[str, RunView]) -> None:
        self._runs = runs

    def __getitem__(self, id: str) -> WorkflowRecord:
        return WorkflowRecord(self._runs[id])

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._runs))

    def __len__(self) -> int:
        return len(self._runs)
