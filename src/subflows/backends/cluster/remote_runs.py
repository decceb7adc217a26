"""A run on a worker, as the session that started it sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, cast

from subflows.backends.cluster.changes import Bookmark, Change
from subflows.backends.requests import RunRequest
from subflows.core.events.readers import Event
from subflows.core.jobs.table import count_jobs
from subflows.core.jobs.tree import output_of
from subflows.core.kinds import KINDS
from subflows.core.records import Question, RunStatus
from subflows.core.results import Result, Status
from subflows.core.scheduling.tasks import Signal
from subflows.core.sessions.state import SessionState
from subflows.store.reading.cursors import Cursor
from subflows.store.reading.snapshots import RunSnapshot, StoredJob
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
        self.savings, self.forecast = stored.savings, stored.forecast
        self.status: RunStatus = "running"
        self.root = stored.root
        self._mirror: dict[str, StoredJob] = {}
        self._large: RunSnapshot | None = None
        self._started: list[StoredJob] = []
        self._agents: list[StoredJob] = []
        self._counts = _EventCounts()
        self.endings: Counter[str] = Counter()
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

    @property
    def jobs(self) -> Mapping[str, StoredJob]:
        return self._mirror if self._large is None else self._large.jobs

    @property
    def started(self) -> Sequence[StoredJob]:
        return self._started if self._large is None else self._large.started

    @property
    def agents(self) -> Sequence[StoredJob]:
        return self._agents if self._large is None else self._large.agents

    def find_job(self, path: str) -> StoredJob | None:
        return self.jobs.get(path)

    def count_jobs(self) -> tuple[Counter[str], int]:
        return count_jobs(self._started) if self._large is None else (+self._counts.agents, self._counts.reused)

    def failed_jobs(self) -> Iterator[StoredJob]:
        return (job for job in self._started if job.status == "failed")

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
        _copy_into(self.root, stored.root)
        self.artifacts = stored.artifacts
        self.savings, self.forecast = stored.savings, stored.forecast
        self.questions = {
            path: self.questions[path] if self.questions.get(path) == question else question
            for path, question in stored.questions.items()
        }
        self.endings = Counter(stored.summary.endings)
        self._update(change.jobs)
        self._large = stored if stored.is_large else None
        if stored.is_large or not stored.live:
            self._keep_only(change.jobs)  # those of the last attempt
        if not stored.live:
            self.result = stored.result
            self._conclude(stored.summary.exception() if stored.status == "failed" else None)
        for event in change.events:
            self._notice(event)
        for path in self.questions:
            self.session.outbox.announce_question(self, path)
        if self.done.is_set():
            self.session.announce(self)
        self._wake_readers()

    def _keep_only(self, jobs: Sequence[StoredJob]) -> None:
        self._mirror = {job.path: self._mirror[job.path] for job in jobs}
        self._started[:] = self._mirror.values()
        self._agents[:] = [job for job in self._started if KINDS[job.kind].calls_model]
        self.bookmark.subflows.intersection_update(self._mirror)

    def _update(self, jobs: Iterable[StoredJob]) -> None:
        for job in jobs:
            if job.path not in self._mirror:
                self._mirror[job.path] = job
                self._started.append(job)
                if KINDS[job.kind].calls_model:
                    self._agents.append(job)
            _copy_into(self._mirror[job.path], job)
            if job.status in ENDED:
                self.bookmark.subflows.discard(job.path)
            elif KINDS[job.kind].has_jobs:
                self.bookmark.subflows.add(job.path)

    def _notice(self, event: Event) -> None:
        if event.type == "run.started":
            self._counts = _EventCounts()
        self._counts.add(event)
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
        if self._large is None:
            self.endings = Counter(job.status for job in self._started)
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


class _EventCounts:
    """One attempt's agents by status, and its served jobs, as its events tell."""

    def __init__(self) -> None:
        self.agents: Counter[str] = Counter()
        self.reused = 0
        self._unsettled: dict[str | None, str] = {}

    def add(self, event: Event) -> None:
        if event.type not in ("job.queued", "job.started", "job.ended"):
            return
        self.reused += bool(event.data.get("reused"))
        if event.data["kind"] != "agent":
            return
        if event.path in self._unsettled:
            self.agents[self._unsettled.pop(event.path)] -= 1
        if event.type == "job.ended":
            status = event.data["status"]
        else:
            status = self._unsettled[event.path] = "queued" if event.type == "job.queued" else "running"
        self.agents[status] += 1


def _copy_into(job: StoredJob, latest: StoredJob) -> None:
    for field in fields(latest):
        setattr(job, field.name, getattr(latest, field.name))
