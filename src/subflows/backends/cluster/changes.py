"""What runs on workers have done since the last look. All of it blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from subflows.core.errors import UsageError
from subflows.core.events.readers import Event
from subflows.store.reading.cursors import Cursor, read_on
from subflows.store.reading.snapshots import RunSnapshot, StoredJob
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


@dataclass(slots=True)
class Change:
    version: Version
    run: RunSnapshot
    """Its result, questions and artifacts are loaded."""
    events: list[Event]
    cursor: Cursor
    jobs: Sequence[StoredJob]
    """In start order. While the run is live, these are only the jobs that the events touch. A large run has none."""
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
                found[bookmark.number] = _change(store.run(bookmark.owner, id_of(bookmark.number)), bookmark, version)
            except UsageError:
                found[bookmark.number] = None
    return found


def _change(run: RunSnapshot, bookmark: Bookmark, version: Version) -> Change:
    events, cursor = read_on(run, bookmark.cursor, run.summary.events)
    while cursor.event < run.summary.events:
        more, cursor = read_on(run, cursor, run.summary.events)
        if not more:  # it has just been pruned
            break
        events += more
    run.load(jobs=not run.live)
    if not run.live:
        return Change(version, run, events, cursor, [] if run.is_large else run.started, False)
    paths = {event.path for event in events if event.path is not None and event.number} | bookmark.subflows
    # After the questions, so that one that has just been answered is never missing from both.
    is_pause_over = run.status == "paused" and run.is_pause_over()
    rows = [] if run.is_large else run.jobs_named(paths)
    return Change(version, run, events, cursor, list(map(run.view_of, rows)), is_pause_over)
