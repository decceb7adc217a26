"""Every job that a run has started: those in memory, and what is known of those that have left it."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, Protocol, TypeVar

from subflows.core.jobs.journal import StoredJobs
from subflows.core.jobs.paths import PathSet
from subflows.core.kinds import KINDS, JobKind
from subflows.core.records import JobView, was_served
from subflows.core.results import ErrorKind, JobStatus
from subflows.core.usage import Usage

FAILURES_KEPT = 50_000
"""Of the jobs that have left a run with no store. Each takes about 700 bytes."""
FAILURES_AT_HAND = 50
"""The same with a store, which has them all. A report names these without reading it."""

_PAGE = 200


@dataclass(slots=True, eq=False)
class FailedJob:
    """The `JobView` of a failed or cancelled job, without its request."""

    name: str
    path: str
    kind: JobKind
    id: str | None
    status: JobStatus
    error: str | None
    error_kind: ErrorKind | None
    usage: Usage
    reused: bool
    reason: str | None
    cuts: tuple[str, ...]
    created_at: float
    started_at: float | None
    ended_at: float | None
    shown: None = None
    result: None = None


_COPIED = [field.name for field in fields(FailedJob) if field.default is not None]


class _Listed(JobView, Protocol):
    order: int


J = TypeVar("J", bound=_Listed)


class JobTable(Generic[J]):
    """A job's position is its `order`.

    Invariant: each position below `count` is in `at`, or its job has left. Then the store has it as settled, or there
    is no store and it is at most among the `failures`.
    """

    def __init__(self) -> None:
        self._stored: StoredJobs | None = None
        self.count = 0
        self.at: dict[int, J] = {}
        self.by_path: dict[str, J] = {}
        self.agent_positions = array("I")
        self.taken = PathSet()  # the paths of maps, and of the jobs that have left
        self.failures: dict[int, FailedJob] = {}
        self._failures_by_path: dict[str, FailedJob] = {}
        self._left_agents: Counter[str] = Counter()
        self._left_reused = 0
        self.has_lost_results = False
        """A job that could be reused has left, and no store has it."""
        self.endings: Counter[str] = Counter()
        """How many jobs have each final status."""
        self.last_rank = 0
        self.winners: dict[str, str] = {}
        """The path that won each race."""

    def read_back_from(self, stored: StoredJobs) -> None:
        self._stored = stored

    def next_rank(self) -> int:
        self.last_rank += 1
        return self.last_rank

    def rank_after(self, rank: int) -> None:
        """Stored results come before those that settle from now on."""
        self.last_rank = max(self.last_rank, rank)

    def add(self, job: J) -> None:
        self.at[job.order] = self.by_path[job.path] = job
        self.count += 1
        if KINDS[job.kind].calls_model:
            self.agent_positions.append(job.order)

    def remove(self, job: J) -> None:
        del self.at[job.order], self.by_path[job.path]
        self.taken.add(job.path)
        status = job.status
        if KINDS[job.kind].calls_model:
            self._left_agents[status] += 1
        self._left_reused += was_served(job)
        is_stored = self._stored is not None
        if status == "completed":
            self.has_lost_results |= not is_stored and KINDS[job.kind].is_reusable
        elif len(self.failures) < (FAILURES_AT_HAND if is_stored else FAILURES_KEPT):
            failure = FailedJob(*(getattr(job, name) for name in _COPIED))
            self.failures[job.order] = self._failures_by_path[job.path] = failure

    def shrink(self) -> None:
        """Give back the room of the dicts, once every job has left."""
        self.at.clear()
        self.by_path.clear()

    def find(self, path: str) -> JobView | None:
        """This blocks if the job is only in the store, as `read` does."""
        if path in self.by_path:
            return self.by_path[path]
        if not isinstance(path, str) or path not in self.taken:
            return None
        if self._stored is None:
            return self._failures_by_path.get(path)
        return next(map(self._stored.view_of, self._stored.jobs_named([path])), None)

    def read(self, positions: Sequence[int]) -> list[JobView]:
        """Those of these jobs that are kept anywhere."""
        found: dict[int, JobView | None] = {each: self.at.get(each) or self.failures.get(each) for each in positions}
        missing = [position for position, job in found.items() if job is None]
        if missing and self._stored is not None:
            stored = self._stored
            found.update((position, stored.view_of(row)) for position, row in stored.jobs_at(missing).items())
        return [job for job in found.values() if job is not None]

    def counts(self) -> tuple[Counter[str], int]:
        """How many agents have each status, and how many jobs were served. It reads nothing from a store."""
        statuses, reused = count_jobs(list(self.at.values()))
        return self._left_agents + statuses, self._left_reused + reused


class JobList(Sequence[JobView]):
    """A run's jobs, or only its agents, in start order. Its length counts those too that nothing has kept."""

    def __init__(self, job_table: JobTable[Any], only_agents: bool) -> None:
        self.job_table = job_table
        self._only_agents = only_agents

    @property
    def _positions(self) -> Sequence[int]:
        return self.job_table.agent_positions if self._only_agents else range(self.job_table.count)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.job_table.read(self._positions[index])
        return self.job_table.read([self._positions[index]])[0]

    def __iter__(self) -> Iterator[JobView]:
        """Those that have started by now."""
        count = len(self)
        return (job for start in range(0, count, _PAGE) for job in self[start : min(start + _PAGE, count)])


def count_jobs(jobs: Sequence[JobView]) -> tuple[Counter[str], int]:
    """As `JobTable.counts`, by looking at each job."""
    statuses: Counter[str] = Counter()
    reused = 0
    for job in jobs:
        reused += was_served(job)
        if KINDS[job.kind].calls_model:
            statuses[job.status] += 1
    return statuses, reused
