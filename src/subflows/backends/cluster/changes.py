"""What runs on workers have done since the last look. All of it blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from subflows.core.errors import UsageError
from subflows.core.events.readers import Event
from subflows.core.jobs.table import LoadedJobs
from subflows.core.records import JobSnapshot, Question
from subflows.store.reading.cursors import Cursor, read_on
from subflows.store.reading.snapshots import RunSnapshot, questions_in
from subflows.store.rows import id_of
from subflows.store.store import Store, Version


@dataclass(slots=True)
class Bookmark:
    number: int
    owner: str | None
    cursor: Cursor
    version: Version | None = None
    subflows: set[str] = field(default_factory=set)
    """The unsettled ones, whose usage changes without an event of their own."""
    asked_in: int = 1
    """If this is the run's attempt, each question that the follower has is of it, so it needs only what changes."""


@dataclass(slots=True)
class Change:
    version: Version
    run: RunSnapshot
    """Its result and artifacts are loaded."""
    events: list[Event]
    cursor: Cursor
    jobs: Sequence[JobSnapshot]
    """In start order. While the run is live, these are only the jobs that the events touch. A large run has none."""
    questions: dict[str, Question]
    """The open ones, of those in `touched`."""
    touched: set[str] | None
    """The questions that may have changed, or `None` for all."""
    is_pause_over: bool


def changes(store: Store, bookmarks: Sequence[Bookmark]) -> dict[int, Change | None]:
    """By number, for the runs that have changed; `None` for one that was deleted. Those at rest share one query."""
    versions = store.versions([bookmark.number for bookmark in bookmarks])
    found: dict[int, Change | None] = {}
    for bookmark in bookmarks:
        version = versions.get(bookmark.number)
        if version is None:
            found[bookmark.number] = None
        elif version != bookmark.version:
            try:
                found[bookmark.number] = _change(store, bookmark, version)
            except UsageError:
                found[bookmark.number] = None
    return found


def _change(store: Store, bookmark: Bookmark, version: Version) -> Change:
    """A write may leave a run paused, as parking does. Taken for running, it would be cancelled with its session."""
    change = _look(store, bookmark, version)
    while change.is_pause_over and change.run.is_outdated():
        change = _look(store, bookmark, version)
    return change


def _look(store: Store, bookmark: Bookmark, version: Version) -> Change:
    run = store.run(bookmark.owner, id_of(bookmark.number))
    events, cursor = read_on(run, bookmark.cursor, run.summary.events)
    while cursor.event < run.summary.events:
        more, cursor = read_on(run, cursor, run.summary.events)
        if not more:  # it has just been pruned
            break
        events += more
    if not run.live:
        run.load()
        jobs = list(run.job_table) if isinstance(run.job_table, LoadedJobs) else []
        return Change(version, run, events, cursor, jobs, run.questions, None, False)
    _ = run.artifacts
    touched = _touched_questions(store, run, bookmark, events)
    questions = run.questions if touched is None else questions_in(run.questions_named(touched).values())
    paths = {event.path for event in events if event.path is not None and event.number} | bookmark.subflows
    # After the questions, so that one that has just been answered is never missing from both.
    is_pause_over = run.status == "paused" and run.is_pause_over()
    rows = [] if run.is_large else run.jobs_named(paths)
    return Change(version, run, events, cursor, list(map(run.view_of, rows)), questions, touched, is_pause_over)


def _touched_questions(store: Store, run: RunSnapshot, bookmark: Bookmark, events: list[Event]) -> set[str] | None:
    if bookmark.version is None or bookmark.asked_in != run.attempt:
        return None
    _, signals = bookmark.version
    answered = {path for path, _ in store.answers(run.number, (run.attempt, signals))}
    return answered | {event.path for event in events if event.path and event.type in ("question", "job.ended")}
