"""Taking the finished items of maps out of a run's memory, oldest first."""

from __future__ import annotations

from collections import deque

from subflows.core.jobs.items import Item
from subflows.core.jobs.tree import Job, Run
from subflows.core.scheduling.tasks import Signal

JOBS_KEPT = 1000
"""Those of the newest finished items. So a small map stays whole, and a reader of events may lag a little."""
BYTES_AS_A_JOB = 50_000
"""A larger job counts as several, so what is kept stays under about 50 MB."""
JOBS_AT_ONCE = 250
BACKLOG = 750
"""Finished jobs beyond `JOBS_KEPT`, past which maps wait for the store. Served jobs would outrun it otherwise."""


class Eviction:
    """With a store, an item leaves only after a commit that began when it had settled."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._finished: deque[tuple[Item[Job], int, int]] = deque()  # each with its jobs, and the log's length by then
        self._jobs = 0  # of those items
        self._commit: Signal | None = None  # exists while one is waited for
        run.root.watch(self._close)

    def add(self, item: Item[Job]) -> None:
        """The item has settled, and its last event is in the log."""
        run = self._run
        jobs = sum(1 + job.size() // BYTES_AS_A_JOB for job in item.jobs)
        self._finished.append((item, jobs, len(run.events)))
        self._jobs += jobs
        for job in item.jobs:
            job.drop_cause()  # the result that the map gives has it
        if run.journal is not None:
            item.release()
        self._plan()

    def _close(self, root: Job) -> None:
        """The run has ended, so its last items stay. Their values need not."""
        while self._finished:
            item, _, _ = self._finished.pop()
            item.drop_value()

    async def wait_for_room(self) -> None:
        while self._commit is not None and self._jobs > JOBS_KEPT + BACKLOG:
            await self._commit.wait()

    def _plan(self) -> None:
        run = self._run
        if self._jobs < JOBS_KEPT + JOBS_AT_ONCE or self._commit is not None or self._is_over:
            return
        count = len(self._finished)
        if run.journal is None:
            self._evict(count)
        else:
            self._commit = run.tasks.signal()
            run.journal.commit(None, lambda: self._committed(count))

    @property
    def _is_over(self) -> bool:
        """A journal that has failed or was parked calls back too, without having written anything."""
        run = self._run
        return run.parked or run.root.halted or run.root.ending is not None

    def _committed(self, count: int) -> None:
        assert self._commit is not None
        self._commit.set()
        self._commit = None
        if not self._is_over:
            self._evict(count)
            self._plan()

    def _evict(self, count: int) -> None:
        """Take out at most so many items."""
        run, log_length = self._run, 0
        for _ in range(count):
            if self._jobs <= JOBS_KEPT:
                break
            item, jobs, log_length = self._finished.popleft()
            self._jobs -= jobs
            for job in item.jobs:
                run.job_table.remove(job)
            item.jobs.clear()
            item.release()
        run.events.trim(log_length)
        run.session.thin_backlog(run)


def evict_all(run: Run) -> None:
    """For a run that has completed, and whose store has it."""
    for job in list(run.jobs.values()):
        run.job_table.remove(job)
    run.job_table.shrink()
    run.events.trim(len(run.events) - 1)  # but for its ending
