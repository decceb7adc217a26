"""Serving a run's jobs from the results of an earlier one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from subflows.core.fingerprints import difference
from subflows.core.jobs.artifacts import take_over_artifacts
from subflows.core.jobs.states import Failure
from subflows.core.jobs.tree import Job
from subflows.core.rows import FORCED, JobRow

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Run

Reuse = Literal["latest", "run"]

QUIET = 0.25

SERVED_KINDS = ("agent", "step", "tool")
"""The jobs that another run may be served."""

_WHY = {"failed": "failed before", "cancelled": "cancelled before", "running": "interrupted"}


def is_decisive(status: str, reason: str | None) -> bool:
    """Whether a row hides the older ones of its request."""
    return status == "completed" or reason == FORCED


class Replay:
    """Rows are found by path and fingerprint, never by position, so the order in which jobs start doesn't matter.

    `rows` are those of the run itself and of the one that it reuses. Older runs are searched one request at a time.

    A job that was left unfinished may be the loser of a race, which the workflow is about to cancel again. So it is
    held back until someone waits for it, its workflow ends, or nothing has been served for `QUIET` seconds.
    """

    reuse: Reuse | None = None
    """How the run was asked to reuse others, even if there was none yet."""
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
        self.held: dict[Job, None] = {}
        self.checking: set[Job] = set()  # stored outputs that are being validated in another process
        self._served = 0
        self._ticking = False

    async def fetch(self, items: Sequence[str]) -> None:
        """Have the rows of these items of a map ready, by their paths. Call it before they start."""

    def forget(self, item: str) -> None:
        """The item has settled, so the rows that were fetched for it and not used may go."""

    def look_up(self, job: Job) -> JobRow | None:
        """The row that this job continues. Notes on the job why it runs again, if it does."""
        rows = self.rows.pop(job.path, [])
        row = next(filter(job.matches, rows), None)
        if job.kind == "workflow":
            return row
        if self.forces(job):
            job.reason = FORCED if rows or self.has_older_runs else None
            return None
        if row is None and rows:
            job.reason = difference(_latest(rows).fingerprint, job.fingerprint())
        elif row is not None and job.kind not in ("ask", "sleep"):
            job.reason = _WHY.get(row.status)
        return row

    def latest_row(self, path: str) -> JobRow | None:
        """`None` also once the job has been looked up."""
        rows = self.rows.get(path)
        return _latest(rows) if rows else None

    def repeat_failure(self, job: Job, row: JobRow) -> bool:
        """Fail the job as this row did. Returns False if it must run again instead."""
        if row.attempt <= self.completed_in or not job.matches(row) or self.forces(job):
            return False
        job.reason = None
        job.fail(Failure(row.error_kind or "exception", row.error or ""))
        return True

    def forces(self, job: Job) -> bool:
        """A glob that fits a subflow covers its jobs."""
        if not self.rerun or job.parent is None:
            return False
        return any(glob == job.path or fnmatchcase(job.path, glob) for glob in self.rerun) or self.forces(job.parent)

    def starts_afresh(self, subflow: Job, row: JobRow) -> bool:
        """Whether `rerun` takes back what this subflow has done to its worktree."""
        return self.forces(subflow)

    def launch(self, job: Job, row: JobRow | None) -> None:
        is_settled = row is not None and (row.status == "completed" or bool(row.attempt and row.started_at))
        if self.has_older_runs and not is_settled and job.kind in SERVED_KINDS and job.reason != FORCED:
            self.search(job, row)
        else:
            self.take_up(job, row)

    def search(self, job: Job, row: JobRow | None) -> None:
        """Look for the job's request in older runs, and then call `take_up`, now or later."""
        raise NotImplementedError

    async def searched(self) -> None:
        """Wait until each job that has been started so far is served, held back or launched."""

    def choose(self, job: Job, row: JobRow | None, older: JobRow | None) -> JobRow | None:
        """Between the row that was at hand and the one that `search` found."""
        if older is None or older.path != job.path or not job.matches(older):
            return row
        if row is not None and older.status != "completed":
            return row
        if older.has_effects and job.row(0).has_effects:  # its workflow repeats those, and has not been told of them
            return row
        job.reason = _WHY.get(older.status)
        job.run.last_rank = max(job.run.last_rank, older.rank)
        return older

    def take_up(self, job: Job, row: JobRow | None) -> None:
        if row is not None and row.artifacts:
            take_over_artifacts(job, row)
        if row is not None and job.restore(row):
            self._served += 1
        else:
            self.run_again(job, row)

    def run_again(self, job: Job, row: JobRow | None) -> None:
        if row is None or row.status in ("completed", "failed") or job.kind in ("ask", "sleep"):
            job.launch()
        else:
            self.held[job] = None
            self._tick(job.run)

    def release(self, jobs: Iterable[Job]) -> None:
        for job in [job for job in jobs if job in self.held]:
            self.held.pop(job, None)
            if job.ending is None:
                job.launch()

    def _tick(self, run: Run) -> None:
        if self._ticking:
            return
        self._ticking = True
        served = self._served

        def check() -> None:
            self._ticking = False
            if self._served == served and all(job.ending for job in self.checking):
                self.release(self.held)
            elif self.held:
                self._tick(run)

        cancel_timer = run.tasks.timer(QUIET, check)
        run.root.watch(lambda _: cancel_timer())


def _latest(rows: list[JobRow]) -> JobRow:
    return max(rows, key=lambda row: row.attempt)
