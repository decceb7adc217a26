"""A run on a worker, as the session that started it sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

from subflows.core.events import Event
from subflows.core.records import Question, RunStatus
from subflows.core.results import Result, Status
from subflows.core.runs import Run, output_of
from subflows.core.session_state import SessionState
from subflows.core.tasks import Signal
from subflows.store.changes import Bookmark, Change
from subflows.store.raised import unpack_raised
from subflows.store.rows import ENDED
from subflows.store.snapshots import StoredJob, StoredRun, stored_job


class RemoteJob:
    """One object for a job's whole life, so that a record of it stays live."""

    def __init__(self, run: RemoteRun, latest: StoredJob) -> None:
        self.run = run
        self.latest = latest
        self.result: Result[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.latest, name)


class RemoteRun:
    """Takes a `Run`'s place in its host, with the part of it that records, notifications and the toolkit read."""

    def __init__(self, session: SessionState, stored: StoredRun, background: bool, detached: bool) -> None:
        self.session = session
        self.id = stored.id
        self.bookmark = Bookmark(stored.row.number, session.owner, stored.row.data["events"])
        self.tool_call_id: str | None = stored.row.data["tool_call_id"]
        self.detached = detached
        self.unannounced = background
        self.listeners = 0
        self.status: RunStatus = "running"
        self.activity = SimpleNamespace(paused=False)
        self.root = RemoteJob(self, stored.root)
        self.jobs: dict[str, RemoteJob] = {}
        self.started: list[RemoteJob] = []
        self.agents: list[RemoteJob] = []
        self.endings: Counter[str] = Counter()
        self.result: Any = None
        self.questions: dict[str, Question] = {}
        self.asked: dict[str, Question] = {}  # each drive repeats the open ones, and the host is told only once
        self.unasked: list[str] = []
        self.artifacts: dict[str, dict[str, Any]] = {}
        self.done = session.tasks.signal()
        self.news: Signal | None = None
        if session.runs.pop(self.id, None) is not None:  # its earlier drive
            session.ended.remove(self.id)
        session.runs[self.id] = session.live[self.id] = self.as_run

    @property
    def as_run(self) -> Run:
        return cast(Run, self)

    async def changed(self) -> None:
        self.news = self.news or self.session.tasks.signal()
        await self.news.wait()

    def _stir(self) -> None:
        if self.news is not None:
            self.news.set()
            self.news = None

    def apply(self, change: Change) -> None:
        stored, row = change.run, change.run.row
        self.bookmark.version = change.version
        self.bookmark.events += len(change.events)
        self.status = "running" if change.answered else stored.status  # a pause whose answer is stored is over
        self.activity.paused = self.status == "paused"
        self.root.latest, self.artifacts = stored.root, stored.artifacts
        self.questions = {
            path: self.questions[path] if self.questions.get(path) == question else question
            for path, question in stored.questions.items()
        }
        if row.live:
            self._update([stored_job(row, job) for job in change.jobs])
        else:
            self._update(stored.started)
            self.jobs = {job.path: self.jobs[job.path] for job in stored.started}  # only those of the last drive
            self.started[:] = self.jobs.values()
            self.agents[:] = [job for job in self.started if job.kind == "agent"]
            self.result = stored.result
            self._conclude(unpack_raised(row.data) if stored.status == "failed" else None)
        for type, path, time, data in change.events:
            self._notice(Event(type, self.id, path, time, data, self.tool_call_id))
        self.session.announce_questions(self.as_run)
        self.session.announce(self.as_run)
        self._stir()

    def _update(self, jobs: list[StoredJob]) -> None:
        for job in jobs:
            if job.path not in self.jobs:
                self.jobs[job.path] = RemoteJob(self, job)
                self.started.append(self.jobs[job.path])
                if job.kind == "agent":
                    self.agents.append(self.jobs[job.path])
            self.jobs[job.path].latest = job
            if job.kind == "workflow":
                (self.bookmark.subflows.discard if job.status in ENDED else self.bookmark.subflows.add)(job.path)

    def _notice(self, event: Event) -> None:
        if event.path is not None and event.type == "question":
            question = Question(event.path, event.data["text"], event.data["schema"])
            if self.asked.get(event.path) != question:
                self.asked[event.path] = question
                self.unasked.append(event.path)
        elif event.path is not None and event.type in ("log", "job.ended"):  # a question logs a refused answer
            self.asked.pop(event.path, None)
        if self.session.on_event is not None:
            self.session.on_event.send(cast(Any, event))

    def _conclude(self, error: Exception | None) -> None:
        root = self.root
        status = cast(Status, self.status if self.status in ENDED else "cancelled")
        root.result = Result(
            root.name, root.path, status, self.result, None, root.error, root.error_kind, usage=root.usage, _cause=error
        )
        self.endings = Counter(job.status for job in self.started)
        self.done.set()
        self.session.retire(self.as_run)

    def drop(self, deleted: bool = False) -> None:
        """Stop following a run that has not been seen to end."""
        if deleted:
            self.status = "cancelled"
            self.root.latest = replace(self.root.latest, error="it was deleted from the store", error_kind="cancelled")
        self._conclude(None)
        self._stir()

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
