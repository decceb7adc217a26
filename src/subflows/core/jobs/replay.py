"""Serving a run's jobs from the results of an earlier one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Literal, Protocol, TypeVar

from subflows.core.fingerprints import difference, is_same_request
from subflows.core.jobs.paths import fits
from subflows.core.jobs.states import Failure
from subflows.core.kinds import KINDS, JobKind
from subflows.core.rows import FORCED, JobRow
from subflows.core.scheduling.tasks import Callback, Tasks

Reuse = Literal["latest", "run"]

HOLD_SECONDS = 0.25
"""A workflow may await what no run can see, even an effect of the held job, so no event says that it has caught up."""

_WHY = {"failed": "failed before", "cancelled": "cancelled before", "running": "interrupted"}


def is_decisive(status: str, reason: str | None) -> bool:
    """Whether a row hides the older ones of its request."""
    return status == "completed" or reason == FORCED


class _Run(Protocol):
    @property
    def tasks(self) -> Tasks: ...


class _Replayed(Protocol):
    """A `Job`, which describes each member."""

    path: str
    reason: str | None

    @property
    def kind(self) -> JobKind: ...
    @property
    def run(self) -> _Run: ...
    @property
    def parent(self) -> _Replayed | None: ...
    @property
    def ending(self) -> object: ...
    @property
    def has_effects(self) -> bool: ...
    def fingerprint(self) -> str: ...
    def note_reason(self, reason: str | None) -> None: ...
    def take_up(self, row: JobRow) -> bool: ...
    def launch(self) -> None: ...
    def fail(self, failure: Failure) -> None: ...


J = TypeVar("J", bound=_Replayed)


class Replay(Generic[J]):
    """Rows are found by path and fingerprint, never by position, so the order in which jobs start doesn't matter.

    `rows` are those of the run itself and of the one that it reuses. Older runs are searched one request at a time.

    A job that was left unfinished may be the loser of a race, which the workflow is about to cancel again. So it is
    held back until someone waits for it, its workflow ends, or nothing has been served for `HOLD_SECONDS`.
    """

    reuse: Reuse | None = None
    """How the run was asked to reuse others, even if there was none yet."""
    is_unasked = False
    """The host chose to reuse a run, and not the user, so a step that doesn't say `once` runs as in any new run."""
    has_older_runs = False
    completed_in = 0
    """The latest attempt that completed the run. Its failures are what the later ones are for."""

    def __init__(self, rows: Iterable[JobRow], winners: dict[str, str], rerun: Sequence[str]) -> None:
        self.rows: dict[str, list[JobRow]] = {}
        self.last_rank = 0
        for row in rows:
            self.rows.setdefault(row.path, []).append(row)
            self.last_rank = max(self.last_rank, row.rank)
        self.winners = winners
        self.rerun = rerun
        self.borrowed: set[str] = set()  # the paths that another run has served in an earlier attempt
        self.held: dict[J, None] = {}
        self.checking: set[J] = set()  # stored outputs that are being validated in another process
        self.stand_in: Callable[[J, JobRow | None], bool] | None = None
        """Sees each job first, with its row. It gives True if it has served, failed or launched the job."""
        self._served = 0
        self._redone: set[str] = set()  # paths that `rerun` has forced in an earlier attempt on a cluster
        self._cancel_tick: Callback | None = None

    async def fetch(self, items: Sequence[str]) -> None:
        """Have the rows of these items of a map ready, by their paths. Call it before they start."""

    def forget(self, item: str) -> None:
        """The item has settled, so the rows that were fetched for it and not used may go."""

    def look_up(self, job: J) -> JobRow | None:
        """The row that this job continues. Notes on the job why it runs again, if it does."""
        rows = self.rows.pop(job.path, [])
        row = next((row for row in rows if _is_of(job, row)), None)
        if KINDS[job.kind].has_jobs:
            return row
        if self.forces(job):
            job.note_reason(FORCED if rows or self.has_older_runs else None)
            return None
        if row is None and rows:
            job.note_reason(difference(_latest(rows).fingerprint, job.fingerprint()))
        elif row is not None and not KINDS[job.kind].only_waits:
            job.note_reason(_WHY.get(row.status))
        return row

    def may_borrow(self, job: J, *, is_whole: bool) -> bool:
        """Whether another run may serve this job, which has not been looked up. Only a whole job has a fingerprint."""
        rows = [row for row in self.rows.get(job.path, ()) if not is_whole or _is_of(job, row)]
        if self.forces(job) or (rows and rows[0].attempt):
            return False
        return self.has_older_runs or any(row.status == "completed" for row in rows)

    def latest_row(self, path: str) -> JobRow | None:
        """`None` also once the job has been looked up."""
        rows = self.rows.get(path)
        return _latest(rows) if rows else None

    def repeat_failure(self, job: J, row: JobRow) -> bool:
        """Fail the job as this row did. Returns False if it must run again instead."""
        if row.attempt <= self.completed_in or not _is_of(job, row) or self.forces(job):
            return False
        job.note_reason(None)
        job.fail(Failure(row.error_kind or "exception", row.error or ""))
        return True

    def forces(self, job: J) -> bool:
        """A glob that fits a subflow covers its jobs."""
        each: _Replayed = job
        while self.rerun and each.parent is not None and each.path not in self._redone:
            if any(fits(each.path, glob) for glob in self.rerun):
                return True
            each = each.parent
        return False

    def starts_afresh(self, subflow: J, row: JobRow) -> bool:
        """Whether `rerun` takes back what this subflow has done to its worktree."""
        return self.forces(subflow)

    def launch(self, job: J, row: JobRow | None) -> None:
        if self.stand_in is not None and self.stand_in(job, row):
            return
        is_settled = row is not None and (row.status == "completed" or bool(row.attempt and row.started_at))
        if self.has_older_runs and not is_settled and KINDS[job.kind].is_reusable and job.reason != FORCED:
            self.search(job, row)
        else:
            self.take_up(job, row)

    def search(self, job: J, row: JobRow | None) -> None:
        """Look for the job's request in older runs, and then call `take_up`, now or later."""
        raise NotImplementedError

    async def searched(self) -> None:
        """Wait until each job that has been started so far is served, held back or launched."""

    def choose(self, job: J, row: JobRow | None, older: JobRow | None) -> JobRow | None:
        """Between the row that was at hand and the one that `search` found."""
        if older is None or older.path != job.path or not _is_of(job, older):
            return row
        if row is not None and older.status != "completed":
            return row
        if older.details.has_effects and job.has_effects:  # its workflow repeats those, and was not told of them
            return row
        job.note_reason(_WHY.get(older.status))
        return older

    def take_up(self, job: J, row: JobRow | None) -> None:
        if row is not None and job.take_up(row):
            self._served += 1
        else:
            self.run_again(job, row)

    def run_again(self, job: J, row: JobRow | None) -> None:
        if row is None or row.status in ("completed", "failed") or KINDS[job.kind].only_waits:
            job.launch()
        else:
            self.held[job] = None
            self._tick(job.run.tasks)

    def release(self, jobs: Iterable[J]) -> None:
        for job in [job for job in jobs if job in self.held]:
            self.held.pop(job, None)
            if job.ending is None:
                job.launch()

    def close(self) -> None:
        """Its run has ended."""
        if self._cancel_tick is not None:
            self._cancel_tick()

    def _tick(self, tasks: Tasks) -> None:
        if self._cancel_tick is not None:
            return
        served = self._served

        def check() -> None:
            self._cancel_tick = None
            if self._served == served and all(job.ending for job in self.checking):
                self.release(self.held)
            elif self.held:
                self._tick(tasks)

        self._cancel_tick = tasks.timer(HOLD_SECONDS, check)


def _is_of(job: _Replayed, row: JobRow) -> bool:
    return is_same_request(row.fingerprint, job.fingerprint())


def _latest(rows: list[JobRow]) -> JobRow:
    return max(rows, key=lambda row: row.attempt)
