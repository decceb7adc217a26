"""What runs that are driven elsewhere have done since the last look. All of it blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.journal import JobRow
from subflows.store.rows import RunRow
from subflows.store.snapshots import StoredRun
from subflows.store.tables import Tables


@dataclass(slots=True)
class Bookmark:
    number: int
    owner: str | None
    events: int
    version: tuple[float, int] | None = None
    subflows: set[str] = field(default_factory=set)
    """The unsettled ones, whose usage changes without an event of their own."""


@dataclass(slots=True)
class Change:
    version: tuple[float, int]
    run: StoredRun
    """Its result, questions and artifacts are loaded, and its jobs too once it is no longer live."""
    events: list[list[Any]]
    jobs: list[JobRow]
    """While it is live, those that the events touch, in start order."""
    answered: bool


def changes(tables: Tables, bookmarks: Sequence[Bookmark]) -> dict[int, Change | None]:
    """By number, for the runs that have changed; `None` for one that was deleted. Those at rest share one query."""
    versions = tables.versions([bookmark.number for bookmark in bookmarks])
    found: dict[int, Change | None] = {}
    for bookmark in bookmarks:
        version = versions.get(bookmark.number)
        if version is None:
            found[bookmark.number] = None
        elif version != bookmark.version:
            try:
                found[bookmark.number] = _change(tables, bookmark, version, tables.run(bookmark.owner, bookmark.number))
            except UsageError:
                found[bookmark.number] = None
    return found


def _change(tables: Tables, bookmark: Bookmark, version: tuple[float, int], row: RunRow) -> Change:
    events: list[list[Any]] = []
    wanted = row.data["events"] - bookmark.events
    while len(events) < wanted and (more := tables.events(row.number, bookmark.events + len(events))):
        events += more[: wanted - len(events)]
    run = StoredRun(tables, row)
    if not row.live:
        return Change(version, run.load(), events, [], False)
    run.load("questions", "artifacts")
    paths = {path for _, path, *_ in events if path is not None} | bookmark.subflows
    # After the questions, so that one that has just been answered is never missing from both.
    answered = row.status == "paused" and tables.answered(row)
    return Change(version, run, events, tables.jobs_named(row.number, list(paths)), answered)
