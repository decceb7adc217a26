"""Every job that a run has started: those in memory, and what is known of those that have left it."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from subflows.core.jobs.counting import JobCounter
from subflows.core.jobs.journal import StoredJobs
from subflows.core.jobs.paths import PathSet
from subflows.core.kinds import KINDS
from subflows.core.records import JobSnapshot, JobView, was_served

FAILURES_KEPT = 50_000
"""Of the jobs that have left a run with no store. Each takes about 700 bytes."""
FAILURES_AT_HAND = 50
"""The same with a store, which has them all. A report names these without reading it."""


class _Listed(JobView, Protocol):
    order: int


J = TypeVar("J", bound=_Listed)


class JobTable(Generic[J]):
    """The `JobSource` of a run in this process. A job's position is its `order`.

    Invariant: each position below `count` is in `at`, or its job has left. Then the store has it as settled, or there
    is no store and it is at most among the `failures`.
    """

    def __init__(self) -> None:
        self._stored: StoredJobs | None = None
        self.count = 0
        self.at: dict[int, J] = {}
        self.by_path: dict[str, J] = {}
        self._agent_positions = array("I")
        self.taken = PathSet()  # the paths of maps, and of the jobs that have left
        self._failures: dict[int, JobSnapshot] = {}
        self._failures_by_path: dict[str, JobSnapshot] = {}
        self._left_agents: Counter[str] = Counter()
        self._left_reused = 0
        self.has_lost_results = False
        """A job that could be reused has left, and no store has it."""
        self.endings: Counter[str] = Counter()
        """How many jobs have each final status."""
        self.counter = JobCounter()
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
            self._agent_positions.append(job.order)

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
        elif len(self._failures) < (FAILURES_AT_HAND if is_stored else FAILURES_KEPT):
            failure = JobSnapshot.without_output(job)
            self._failures[job.order] = self._failures_by_path[job.path] = failure

    def shrink(self) -> None:
        """Give back the room of the dicts, once every job has left."""
        self.at.clear()
        self.by_path.clear()

    def positions(self, *, only_agents: bool) -> Sequence[int]:
        return self._agent_positions if only_agents else range(self.count)

    def find(self, path: str) -> JobView | None:
        if path in self.by_path:
            return self.by_path[path]
        if path not in self.taken:
            return None
        if self._stored is None:
            return self._failures_by_path.get(path)
        return next(map(self._stored.view_of, self._stored.jobs_named([path])), None)

    def read(self, positions: Sequence[int]) -> list[JobView]:
        found: dict[int, JobView | None] = {each: self.at.get(each) or self._failures.get(each) for each in positions}
        missing = [position for position, job in found.items() if job is None]
        if missing and self._stored is not None:
            stored = self._stored
            found.update((position, stored.view_of(row)) for position, row in stored.jobs_at(missing).items())
        return [job for job in found.values() if job is not None]

    def counts(self) -> tuple[Counter[str], int]:
        statuses, reused = _count(list(self.at.values()))
        return self._left_agents + statuses, self._left_reused + reused

    def failed(self) -> Iterator[JobView]:
        jobs: Iterable[JobView] = itertools.chain(self._failures.values(), self.at.values())
        return (job for job in jobs if job.status == "failed")


class LoadedJobs:
    """The `JobSource` of a run elsewhere that is small enough to be held whole."""

    def __init__(self, jobs: Iterable[JobSnapshot] = ()) -> None:
        self._jobs: list[JobSnapshot] = []
        self._by_path: dict[str, JobSnapshot] = {}
        self._agent_positions: list[int] = []
        for job in jobs:
            self.put(job)

    def put(self, job: JobSnapshot) -> JobSnapshot:
        """Add a job, or update the one that has its path. Gives the one that is kept."""
        if (known := self._by_path.get(job.path)) is not None:
            known.update(job)
            return known
        if KINDS[job.kind].calls_model:
            self._agent_positions.append(len(self._jobs))
        self._jobs.append(job)
        self._by_path[job.path] = job
        return job

    def __iter__(self) -> Iterator[JobSnapshot]:
        return iter(self._jobs)

    def positions(self, *, only_agents: bool) -> Sequence[int]:
        return self._agent_positions if only_agents else range(len(self._jobs))

    def read(self, positions: Sequence[int]) -> list[JobSnapshot]:
        return [self._jobs[position] for position in positions]

    def find(self, path: str) -> JobSnapshot | None:
        return self._by_path.get(path)

    def counts(self) -> tuple[Counter[str], int]:
        return _count(self._jobs)

    def failed(self) -> Iterator[JobSnapshot]:
        return (job for job in self._jobs if job.status == "failed")


def _count(jobs: Sequence[JobView]) -> tuple[Counter[str], int]:
    statuses: Counter[str] = Counter()
    reused = 0
    for job in jobs:
        reused += was_served(job)
        if KINDS[job.kind].calls_model:
            statuses[job.status] += 1
    return statuses, reused
