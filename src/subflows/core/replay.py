"""Serving a run's jobs from the results of an earlier one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from subflows.core.errors import UsageError
from subflows.core.fingerprints import difference
from subflows.core.jobs import Failure, Job
from subflows.core.journal import JobRow

if TYPE_CHECKING:
    from subflows.core.runs import Run

Reuse = Literal["latest", "run"]

QUIET = 0.25
INVALID = "stored output no longer valid"
EACH_RUN = "once=False"

_WHY = {"failed": "failed before", "cancelled": "cancelled before", "running": "interrupted"}


class Replay:
    """Rows are found by path and fingerprint, never by position, so the order in which jobs start doesn't matter.

    A job that was left unfinished may be the loser of a race, which the workflow is about to cancel again. So it is
    held back until someone waits for it, its workflow ends, or nothing has been served for `QUIET` seconds.
    """

    reuse: Reuse | None = None
    """How the run was asked to reuse others, even if there was none yet."""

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

    @classmethod
    def of_run(cls, run: Run, rerun: Sequence[str]) -> Replay:
        """For `reuse` without a store. As with one, what the run could have reused and never reached is passed on."""
        if run.job_table.has_lost_results:
            raise UsageError(
                f"can't reuse {run.id}: its map's finished items have left memory, and would be paid for again. "
                "Leave reuse= out, unless the host gives the session a store."
            )
        rows = [job.row(0) for job in run.jobs.values() if job.kind not in ("ask", "sleep")]
        if run.replay is None:
            return cls(rows, dict(run.winners), rerun)
        rows += [row for unreached in run.replay.rows.values() for row in unreached]
        return cls(rows, run.replay.winners | run.winners, rerun)

    async def fetch(self, items: Sequence[str]) -> None:
        """Have the rows of these items of a map ready, by their paths. Call it before they start."""

    def forget(self, item: str) -> None:
        """The item has settled, so the rows that were fetched for it and not used may go."""

    def look_up(self, job: Job) -> JobRow | None:
        """The row that this job continues. Notes on the job why it runs again, if it does."""
        rows = self.rows.pop(job.path, None)
        if not rows:
            return None
        row = next(filter(job.matches, rows), None)
        if job.kind == "workflow":
            return row
        if self.forces(job):
            job.reason = "forced by rerun"
            return None
        if row is None:
            job.reason = difference(_latest(rows).fingerprint, job.fingerprint())
        elif job.kind not in ("ask", "sleep"):
            job.reason = _WHY.get(row.status)
        return row

    def latest_row(self, path: str) -> JobRow | None:
        """`None` also once the job has been looked up."""
        rows = self.rows.get(path)
        return _latest(rows) if rows else None

    def repeat_failure(self, job: Job, row: JobRow) -> bool:
        """Fail the job as this row did. Returns False if it must run again instead."""
        if not job.matches(row) or self.forces(job):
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
        if row is None:
            job.launch()
        elif job.restore(row):
            self._served += 1
        elif row.status in ("completed", "failed") or job.kind in ("ask", "sleep"):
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
