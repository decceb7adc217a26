"""A run on a worker, as the session that started it sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, cast

from subflows.backends.cluster.changes import Bookmark, Change
from subflows.backends.requests import RunRequest
from subflows.core.counts import Counts
from subflows.core.events.readers import Event
from subflows.core.jobs.table import LoadedJobs
from subflows.core.jobs.tree import output_of
from subflows.core.kinds import KINDS
from subflows.core.records import JobSource, Question, RunStatus
from subflows.core.results import Result, Status
from subflows.core.scheduling.tasks import Signal
from subflows.core.sessions.state import SessionState
from subflows.store.reading.cursors import Cursor
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED


class RemoteRun:
    """A `SessionRun` that is kept up to date from the store. Its jobs change in place, so their records stay live.

    A large run's jobs are not mirrored. They are read from the store when they are used.
    """

    def __init__(
        self, session: SessionState, stored: RunSnapshot, request: RunRequest, asked: dict[str, Question]
    ) -> None:
        self.session = session
        self.id = stored.id
        self.bookmark = Bookmark(stored.number, session.owner, Cursor(stored.summary.events))
        self.tool_call_id: str | None = stored.summary.tool_call_id
        self.detached = request.detach
        self.savings, self.forecast, self.limited_by = stored.savings, stored.forecast, stored.limited_by
        self.status: RunStatus = "running"
        self.root = stored.root
        self._mirror = LoadedJobs()
        self.job_table: JobSource = self._mirror
        self.endings: Counter[str] = Counter()
        self.counts = Counts()
        self.result: Any = None
        self.questions: dict[str, Question] = {}
        self.asked = dict(asked)  # each attempt repeats the open ones, and the host is told only once
        self.artifacts: dict[str, dict[str, Any]] = {}
        self.done = session.tasks.signal()
        self.news: Signal | None = None
        session.add(self)
        if request.background:
            session.outbox.expect(self.id)
        if session.outbox.relay is not None:
            session.outbox.claims.follow(self.id, self.asked)

    async def changed(self) -> None:
        if self.news is None:
            self.news = self.session.tasks.signal()
        await self.news.wait()

    def _wake_readers(self) -> None:
        if self.news is not None:
            self.news.set()
            self.news = None

    def apply(self, change: Change) -> None:
        stored = change.run
        self.bookmark.version = change.version
        self.bookmark.cursor = change.cursor
        self.status = "running" if change.is_pause_over else stored.status
        self.root.update(stored.root)
        self.artifacts = stored.artifacts
        self.savings, self.forecast, self.limited_by = stored.savings, stored.forecast, stored.limited_by
        self._update_questions(change)
        self.endings = Counter(stored.summary.endings)
        self.counts = stored.counts
        self._update_jobs(change)
        if not stored.live:
            self.result = stored.result
            self._conclude(stored.summary.exception() if stored.status == "failed" else None)
        for event in change.events:
            self._notice(event)
        for path in change.questions:
            self.session.outbox.announce_question(self, path)
        if self.done.is_set():
            self.session.announce(self)
        self._wake_readers()

    def _update_questions(self, change: Change) -> None:
        """One that has not changed stays the same object."""
        for path in set(self.questions if change.touched is None else change.touched) - change.questions.keys():
            self.questions.pop(path, None)
        for path, question in change.questions.items():
            if self.questions.get(path) != question:
                self.questions[path] = question
        if change.run.status == "paused":
            self.bookmark.asked_in = change.run.attempt

    def _update_jobs(self, change: Change) -> None:
        stored, subflows = change.run, self.bookmark.subflows
        jobs = list(map(self._mirror.put, change.jobs))
        if stored.is_large or not stored.live:  # only those of the last attempt stay
            self._mirror = LoadedJobs(jobs)
            subflows.clear()
        self.job_table = stored.job_table if stored.is_large else self._mirror
        for job in jobs:
            if job.status in ENDED:
                subflows.discard(job.path)
            elif KINDS[job.kind].has_jobs:
                subflows.add(job.path)

    def _notice(self, event: Event) -> None:
        if event.path is not None and event.type == "question":
            question = Question(event.path, event.data["text"], event.data["schema"])
            if self.asked.get(event.path) != question:
                self.asked[event.path] = question
                self.session.outbox.expect(self.id, event.path)
        elif event.path is not None and event.type in ("log", "job.ended"):  # a question logs a refused answer
            self.asked.pop(event.path, None)
        if self.session.on_event is not None:
            self.session.on_event.send(event)

    def _conclude(self, error: Exception | None) -> None:
        root = self.root
        status = cast(Status, self.status if self.status in ENDED else "cancelled")
        root.result = Result(
            root.name, root.path, status, self.result, None, root.error, root.error_kind, usage=root.usage, _cause=error
        )
        if self.job_table is self._mirror:
            self.endings = Counter(job.status for job in self._mirror)
        self.done.set()
        self.session.retire(self)
        self.session.outbox.claims.unfollow(self.id)

    def drop(self, deleted: bool = False) -> None:
        """Stop following a run that has not been seen to end."""
        if deleted:
            self.status = "cancelled"
            self.root.error, self.root.error_kind = "it was deleted from the store", "cancelled"
        self._conclude(None)
        self.session.outbox.abandon(self.id)
        self._wake_readers()

    async def value(self, cancel: Callable[[], Awaitable[None]]) -> Any:
        """Wait in the foreground. The run ends before the caller leaves."""
        try:
            await self.done.wait()
        except GeneratorExit:
            raise
        except BaseException:
            await cancel()
            raise
        result = self.root.result
        assert result is not None
        return output_of(self.id, result, "parked" if self.status == "paused" else "cancelled")
