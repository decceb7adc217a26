"""Reading one stored run. Records, the command line and the inspector all show a `RunSnapshot`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

from subflows.core.events import Event
from subflows.core.jobs import JobStatus
from subflows.core.journal import JobKind, JobRow
from subflows.core.records import Question
from subflows.core.results import ErrorKind, Result, Usage
from subflows.store.codec import events_pattern, key, loads, unpack_definition, unpack_events, unpack_job
from subflows.store.database import repeated
from subflows.store.rows import ENDED, Definition, JobHeading, RunRow, StoredEvent, id_of, unknown_run
from subflows.store.tables import IS_OPEN_QUESTION, JOB_COLUMNS, Tables, is_answered, marks

PRELOADED_ROWS = 5000
"""Runs and jobs that a listing reads ahead. It bounds the listing's time and memory, however large the store is."""

_LATEST_JOBS = "FROM jobs WHERE run = ? AND attempt = ?"
_COMMITS_AT_ONCE = 8
_COMMITS_SEARCHED_AT_ONCE = 32


@dataclass(slots=True, eq=False)
class StoredJob:
    """The `JobView` of a stored job."""

    name: str
    path: str
    kind: JobKind
    status: JobStatus
    usage: Usage
    error: str | None
    error_kind: ErrorKind | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    id: str | None = None
    shown: str | None = None
    reused: bool = False
    reason: str | None = None
    cuts: tuple[str, ...] = ()
    result: Result[Any] | None = None


class RunSnapshot:
    """A run as one look at the store found it. It is the `RunView` of a stored run.

    The attributes come from that look, so listing runs costs nothing for their jobs. Each cached property reads the
    store when it is first used, and each method whenever it is called. Both block, so code on an event loop has them
    read through `AsyncStore.read`. Jobs are those of the latest attempt, unless a method says otherwise.
    """

    def __init__(self, tables: Tables, row: RunRow) -> None:
        self._tables = tables
        self._row = row
        self.id = id_of(row.number)
        self.number = row.number
        self.owner = row.owner
        self.status = row.status
        self.attempt = row.attempt
        self.live = row.live
        self.updated_at = row.updated_at
        self.summary = summary = row.summary
        self.root = StoredJob(
            summary.name, summary.name, "workflow", cast(JobStatus, row.status), summary.usage,
            summary.error, summary.error_kind, summary.started_at, summary.started_at, summary.ended_at,
        )  # fmt: skip

    def check_resumable(self) -> None:
        self._row.check_resumable()

    # What a record shows

    def load(self, *, jobs: bool = True) -> Self:
        """Read these parts now, so that a record never has to."""
        _ = self.result, self.questions, self.artifacts
        if jobs:
            _ = self.jobs, self.agents
        return self

    @cached_property
    def started(self) -> list[StoredJob]:
        sql = f"SELECT {JOB_COLUMNS}, NULL {_LATEST_JOBS} ORDER BY position"
        return [self.view_of(row) for row in self._job_rows(sql, self.number, self.attempt)]

    @cached_property
    def jobs(self) -> dict[str, StoredJob]:
        return {job.path: job for job in self.started}

    @cached_property
    def agents(self) -> list[StoredJob]:
        return [job for job in self.started if job.kind == "agent"]

    @cached_property
    def result(self) -> Any:
        return _read_results(self._tables, [self]).get(self.number)

    @cached_property
    def questions(self) -> dict[str, Question]:
        return _as_questions(self.question_rows())

    @cached_property
    def artifacts(self) -> dict[str, dict[str, Any]]:
        return _read_artifacts(self._tables, [self])[self.number]

    @cached_property
    def definition(self) -> Definition:
        rows = self._tables.all("SELECT data FROM definitions WHERE run = ?", self.number)
        if not rows:
            raise unknown_run(self.id)
        return unpack_definition(rows[0][0])

    def view_of(self, row: JobRow) -> StoredJob:
        """A job that was left unsettled counts as cancelled, but for a question or timer that a resume would find."""
        status, error, error_kind = row.status, row.error, row.error_kind
        still_waits = row.kind in ("ask", "sleep") and self.status not in ENDED
        if status not in ENDED and not still_waits and self.status not in ("running", "paused"):
            status, error, error_kind = "cancelled", f"its run was {self.status}", "cancelled"
        has_conversation = row.kind == "agent" and not row.is_runner
        id = f"{self.id}:{row.path}" if has_conversation else None
        return StoredJob(
            row.name, row.path, row.kind, cast(JobStatus, status), row.usage, error, error_kind,
            row.created_at, row.started_at, row.ended_at, id, row.output, row.reused, row.reason, row.cuts,
        )  # fmt: skip

    # Some of its jobs

    def _job_rows(self, sql: str, *parameters: Any) -> list[JobRow]:
        return list(map(unpack_job, self._tables.all(sql, *parameters)))

    def job(self, path: str) -> JobRow | None:
        """The latest row of any attempt, with its conversation."""
        sql = f"SELECT {JOB_COLUMNS}, messages FROM jobs WHERE run = ? AND path = ? ORDER BY attempt DESC LIMIT 1"
        return next(iter(self._job_rows(sql, self.number, key(path))), None)

    def jobs_named(self, paths: Iterable[str]) -> list[JobRow]:
        """The latest row of each, of any attempt, in start order and without its conversation."""
        sql = f"SELECT {JOB_COLUMNS}, NULL FROM jobs WHERE run = ? AND path IN ({{}})"
        rows = map(unpack_job, self._tables.all_among(sql, list(map(key, paths)), self.number))
        latest = {row.path: row for row in sorted(rows, key=_start_order)}
        return list(latest.values())

    def jobs_at(self, positions: Sequence[int], *, conversations: bool = False) -> dict[int, JobRow]:
        if not positions:
            return {}
        messages = "messages" if conversations else "NULL"
        sql = f"SELECT {JOB_COLUMNS}, {messages} {_LATEST_JOBS} AND position IN ({marks(len(positions))})"
        return {row.position: row for row in self._job_rows(sql, self.number, self.attempt, *positions)}

    def question_rows(self) -> list[JobRow]:
        """Those of the open questions."""
        return _read_questions(self._tables, [self])[self.number]

    @repeated
    def is_answered(self) -> bool:
        """Whether an answer is waiting for the run's driver."""
        with self._tables.database.read() as db:
            return is_answered(db, self._row)

    # All its jobs, without reading their JSON

    def job_counts(self) -> list[tuple[JobKind, str, int]]:
        """How many there are of each kind and stored status."""
        sql = f"SELECT kind, status, count(*) {_LATEST_JOBS} GROUP BY kind, status"
        return self._tables.all(sql, self.number, self.attempt)

    def next_position(self) -> int:
        sql = f"SELECT coalesce(max(position) + 1, 0) {_LATEST_JOBS}"
        return int(self._tables.all(sql, self.number, self.attempt)[0][0])

    def has_subflows(self) -> bool:
        sql = f"SELECT 1 {_LATEST_JOBS} AND kind = 'workflow' LIMIT 1"
        return bool(self._tables.all(sql, self.number, self.attempt))

    def headings(self) -> list[JobHeading]:
        """In start order."""
        sql = f"SELECT position, path, kind, status {_LATEST_JOBS} ORDER BY position"
        return list(map(JobHeading._make, self._tables.all(sql, self.number, self.attempt)))

    # What the next attempt is served from

    def history(self, *, conversations: bool = True) -> list[JobRow]:
        """The rows of every attempt, and those that `reuse` brought in."""
        messages = "messages" if conversations else "NULL"
        return self._job_rows(f"SELECT {JOB_COLUMNS}, {messages} FROM jobs WHERE run = ?", self.number)

    def winners(self) -> dict[str, str]:
        """The path that won each race."""
        rows = self._tables.all("SELECT race, winner FROM races WHERE run = ?", self.number)
        return {race: loads(winner) for race, winner in rows}

    # Events

    def as_event(self, stored: StoredEvent) -> Event:
        return Event(stored.type, self.id, stored.path, stored.time, stored.data, self.summary.tool_call_id)

    def events_after(self, after: int) -> list[StoredEvent]:
        """Those of the next few commits. There are none only at the end."""
        sql = "SELECT upto, data FROM events WHERE run = ? AND upto > ? ORDER BY upto LIMIT ?"
        commits = self._tables.all(sql, self.number, after, _COMMITS_AT_ONCE)
        return [event for commit in commits for event in unpack_events(*commit) if event.number > after]

    def find_events(self, types: Sequence[str], after: int = 0, limit: int | None = None) -> list[StoredEvent]:
        """Those of these types, or of any type if none is given."""
        # The patterns only spare the parsing of commits that can't hold one.
        may_hold_one = " OR ".join(["data LIKE ?"] * len(types)) or "1 = 1"
        patterns = list(map(events_pattern, types))
        sql = f"SELECT upto, data FROM events WHERE run = ? AND upto > ? AND ({may_hold_one}) ORDER BY upto LIMIT ?"
        found: list[StoredEvent] = []
        while commits := self._tables.all(sql, self.number, after, *patterns, _COMMITS_SEARCHED_AT_ONCE):
            for upto, data in commits:
                later = [event for event in unpack_events(upto, data) if event.number > after]
                found += [event for event in later if not types or event.type in types]
                if limit is not None and len(found) >= limit:
                    return found[:limit]
                after = upto
        return found


def preload(tables: Tables, runs: Sequence[RunSnapshot]) -> None:
    """Read every run's questions, and all the rest of each run in turn that still fits in `PRELOADED_ROWS`."""
    questions = _read_questions(tables, runs)
    room, small = PRELOADED_ROWS, []
    for run in runs:
        run.questions = _as_questions(questions[run.number])
        if (size := 1 + run.summary.jobs) <= room:
            room -= size
            small.append(run)
    results, artifacts, jobs = _read_results(tables, small), _read_artifacts(tables, small), _read_jobs(tables, small)
    for run in small:
        run.result = results.get(run.number)
        run.artifacts = artifacts[run.number]
        run.started = [run.view_of(row) for row in jobs[run.number]]


def read_answers(tables: Tables, number: int) -> dict[tuple[str, str], str]:
    answers = {}
    for fingerprint, value in tables.all("SELECT request, value FROM answers WHERE run = ?", number):
        path, text = loads(value)
        answers[path, fingerprint] = text
    return answers


# Each of these reads one part of several runs, and gives it by the run's number.


def _read_results(tables: Tables, runs: Sequence[RunSnapshot]) -> dict[int, Any]:
    completed = [run.number for run in runs if run.status == "completed"]
    sql = "SELECT run, result FROM definitions WHERE result IS NOT NULL AND run IN ({})"
    return {number: loads(result) for number, result in tables.all_among(sql, completed)}


def _read_artifacts(tables: Tables, runs: Sequence[RunSnapshot]) -> defaultdict[int, dict[str, dict[str, Any]]]:
    rows = tables.all_among("SELECT run, name, data FROM artifacts WHERE run IN ({})", [run.number for run in runs])
    found: defaultdict[int, dict[str, dict[str, Any]]] = defaultdict(dict)
    for number, _, data in sorted(rows):
        reference = loads(data)
        if not reference.get("attachment"):
            found[number][reference["artifact"]] = reference
    return found


def _read_jobs(tables: Tables, runs: Sequence[RunSnapshot]) -> defaultdict[int, list[JobRow]]:
    # One query for each attempt number, of which there are few. Rows of other attempts may be very many.
    by_attempt: defaultdict[int, list[int]] = defaultdict(list)
    for run in runs:
        by_attempt[run.attempt].append(run.number)
    sql = f"SELECT run, {JOB_COLUMNS}, NULL FROM jobs WHERE attempt = ? AND run IN ({{}}) ORDER BY run, position"
    found: defaultdict[int, list[JobRow]] = defaultdict(list)
    for attempt, numbers in by_attempt.items():
        for columns in tables.all_among(sql, numbers, attempt):
            found[columns[0]].append(unpack_job(columns[1:]))
    return found


def _read_questions(tables: Tables, runs: Sequence[RunSnapshot]) -> defaultdict[int, list[JobRow]]:
    """An earlier attempt's questions count as open until the latest has got as far as a pause."""
    unended = {run.number: run for run in runs if run.status not in ENDED}
    sql = f"SELECT run, {JOB_COLUMNS}, NULL FROM jobs WHERE {IS_OPEN_QUESTION} AND run IN ({{}})"
    found: defaultdict[int, list[JobRow]] = defaultdict(list)
    for columns in tables.all_among(sql, list(unended)):
        run, row = unended[columns[0]], unpack_job(columns[1:])
        if row.attempt == run.attempt or run.status != "paused":
            found[run.number].append(row)
    for rows in found.values():
        rows.sort(key=_start_order)
    return found


def _as_questions(rows: Iterable[JobRow]) -> dict[str, Question]:
    return {row.path: Question(row.path, row.question or "", row.schema) for row in rows}


def _start_order(row: JobRow) -> tuple[int, int]:
    return row.attempt, row.position
