"""The SQL that the store's readers and writers share, for both SQLite and PostgreSQL. All of it blocks."""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from subflows.core.errors import error_text
from subflows.core.jobs.messages import SentMessage
from subflows.core.results import ErrorKind
from subflows.core.rows import JobRow
from subflows.core.usage import usage_json
from subflows.store.database import Database, Transaction, chunks, marks, repeated, select_among
from subflows.store.format.codec import (
    EventRow,
    compressed,
    dumps,
    key,
    loads,
    pack_events,
    pack_summary,
    unpack_summary,
)
from subflows.store.format.drafts import DraftColumns, delete_drafts, write_drafts
from subflows.store.format.job_rows import COLUMNS, IS_SUBFLOW, JobColumns, ids_of, read_jobs
from subflows.store.format.texts import write_texts
from subflows.store.overviews import Overview
from subflows.store.rows import ENDED, Raised, RunRow, RunSummary, id_of, unknown_run

SELECT_RUNS = "SELECT number, owner, status, attempt, driver, updated, data FROM runs"
_SAME_QUESTION = "answers.run = jobs.run AND answers.path = jobs.path AND answers.request = jobs.request"
_IS_WAITING = "jobs.kind = 'ask' AND jobs.status = 'running'"  # in the words of the indexes that it needs
IS_OPEN_QUESTION = f"{_IS_WAITING} AND NOT EXISTS (SELECT 1 FROM answers WHERE {_SAME_QUESTION})"
ANSWERED_QUESTIONS = f"answers CROSS JOIN jobs WHERE answers.run = ? AND {_SAME_QUESTION} AND {_IS_WAITING}"
"""Of one run: those whose answer no driver has taken. SQLite goes through a cross join in this order."""


Attempt = tuple[int, int]
"""A run's number, and which of its attempts."""


class Tables:
    """A database, and what this process alone knows of its rows."""

    def __init__(self, database: Database) -> None:
        self.database = database
        # An attempt stays here after its row has been handed back, because a reader may have read the row before that.
        self._abandoned: set[Attempt] = set()
        self._to_hand_back: set[Attempt] = set()

    def time(self) -> float:
        return self.database.clock.time()

    @repeated
    def all(self, sql: str, *parameters: Any) -> list[Any]:
        with self.database.read() as db:
            return db.execute(sql, parameters).fetchall()

    @repeated
    def all_among(self, sql: str, values: Sequence[Any], *first: Any) -> list[Any]:
        if not values:
            return []
        with self.database.read() as db:
            return select_among(db, sql, values, *first)

    @repeated
    def jobs(self, where: str, *parameters: Any, first: int = 0, conversations: bool = False) -> list[JobRow]:
        with self.database.read() as db:
            return read_jobs(db, where, parameters, first, conversations=conversations)

    def messages(self, run: int, *, only_undecided: bool) -> list[tuple[SentMessage, Any]]:
        """Oldest first, each with its outcome if it has one."""
        where = "run = ? AND outcome IS NULL" if only_undecided else "run = ?"
        rows = self.all(f"SELECT number, data, outcome FROM messages WHERE {where} ORDER BY number", run)
        return [(SentMessage(number, *loads(data)), outcome and loads(outcome)) for number, data, outcome in rows]

    def find(self, db: Transaction, owner: str | None, number: int) -> RunRow:
        found = self.select_runs(db, "number = ? AND owner = ?", number, json.dumps(owner))
        if not found:
            raise unknown_run(id_of(number))
        return found[0]

    def select_runs(self, db: Transaction, where: str, *parameters: Any) -> list[RunRow]:
        found = db.execute(f"{SELECT_RUNS} WHERE {where}", parameters).fetchall()
        drivers = {columns[4] for columns in found} - {None}
        living = set(filter(self.database.is_alive, drivers))
        rows = []
        for number, owner, status, attempt, driver, updated, data in found:
            has_driver = driver in living and (number, attempt) not in self._abandoned
            row = RunRow(number, json.loads(owner), status, attempt, has_driver, updated, unpack_summary(data))
            is_parked = status == "paused" and driver is None
            if not (row.live or is_parked or status in ENDED):
                row = replace(row, status="interrupted")
            rows.append(row)
        return rows

    def abandon(self, attempt: Attempt) -> None:
        """This process has given the attempt up, and could not write that down. Here it no longer counts as live."""
        self._abandoned.add(attempt)
        self._to_hand_back.add(attempt)

    def hand_back_abandoned(self) -> None:
        """Let other processes see that too."""
        change = "status = 'running', driver = NULL, wake = 0"
        sql = f"UPDATE runs SET {change} WHERE number = ? AND attempt = ? AND driver = ?"
        for attempt in list(self._to_hand_back):
            driver = self.database.driver()
            with self.database.write() as db:
                db.execute(sql, (*attempt, driver))
            self._to_hand_back.discard(attempt)


_TIDIED_JOBS = 20_000
_UNSTORED_EVENTS = 1 << 32
"""More than an attempt can have shown without storing them. Their numbers are skipped, so none is used twice."""


def _after_attempt(db: Transaction, number: int, summary: RunSummary) -> RunSummary:
    """Close an attempt whose driver could not."""
    if not summary.is_open:
        return summary
    delete_drafts(db, number)
    return replace(summary, is_open=False, events=summary.events + _UNSTORED_EVENTS)


def begin_attempt(db: Transaction, number: int, summary: RunSummary) -> RunSummary:
    """The summary for a run's next attempt, whose rows come after all that there are."""
    summary = _after_attempt(db, number, summary)
    tidied = summary.jobs <= _TIDIED_JOBS
    summary = replace(summary, jobs=0, endings={}, overview=Overview(models=summary.overview.models))
    lowest, highest = ids_of(number)
    (last,) = db.execute("SELECT max(id) FROM jobs WHERE id BETWEEN ? AND ?", (lowest, highest)).fetchone()
    first = lowest + summary.first_serial
    if tidied:  # a cluster makes many attempts, and a resume needs one reference to each result of another run
        latest = (
            f"SELECT max(id) FROM jobs WHERE id BETWEEN ? AND ? AND source < ? AND NOT {IS_SUBFLOW} GROUP BY source"
        )
        sql = f"DELETE FROM jobs WHERE id BETWEEN ? AND ? AND source IS NOT NULL AND id NOT IN ({latest})"
        db.execute(sql, (lowest, highest, lowest, highest, lowest))
    return summary if last is None or last < first else replace(summary, first_serial=last + 1 - lowest)


def is_answered(db: Transaction, run: RunRow) -> bool:
    """Whether an answer is waiting for the run's driver."""
    sql = f"SELECT 1 FROM {ANSWERED_QUESTIONS} AND jobs.attempt = ? LIMIT 1"
    return bool(db.execute(sql, (run.number, run.attempt)).fetchall())


# Ending a run from outside. A driver that only seemed dead can then write no more.


def cancel_run(db: Transaction, run: RunRow, now: float) -> None:
    _end_run(db, run.number, run.summary, now, "cancelled", "cancelled", "cancelled")


def fail_run(db: Transaction, run: RunRow, now: float, error: Exception) -> None:
    summary = replace(run.summary, raised=Raised.of(error))
    _end_run(db, run.number, summary, now, "failed", error_text(error), "exception")


def _end_run(
    db: Transaction, number: int, summary: RunSummary, now: float, status: str, error: str, kind: ErrorKind
) -> None:
    summary = _after_attempt(db, number, summary)
    summary = replace(summary, error=error, error_kind=kind, ended_at=now, events=summary.events + 1)
    ended = {"status": status, "error": error, "error_kind": kind, "usage": usage_json(summary.usage, short=True)}
    write_events(db, [(number, pack_events(summary.events, [("run.ended", None, now, ended)]))])
    sql = "UPDATE runs SET status = ?, driver = NULL, wake = NULL, updated = ?, data = ? WHERE number = ?"
    db.execute(sql, (status, now, pack_summary(summary), number))
    withdraw = f"UPDATE jobs SET status = 'cancelled' WHERE run = ? AND {_IS_WAITING}"
    db.execute(withdraw, (number,))  # as a driver would, so that a resume asks them anew, and notifies
    if status == "failed" and summary.notifier is not None:
        write_notifications(db, [(number, None, summary.notifier)])


# Commits

NotificationRow = tuple[int, str | None, str]
"""The run, the question if it is about one, and the driver that is to deliver it."""


@dataclass(slots=True)
class Batch:
    """What one attempt of a run has to write, as columns."""

    number: int
    attempt: int
    status: str
    summary: str
    release: bool
    """The run has no driver after this."""
    result: str | None = None
    jobs: JobColumns = field(default_factory=JobColumns)
    events: list[EventRow] = field(default_factory=list)
    races: list[tuple[Any, ...]] = field(default_factory=list)
    artifacts: list[tuple[dict[str, Any], bytes | None]] = field(default_factory=list)
    unanswered: list[tuple[Any, ...]] = field(default_factory=list)
    notifications: list[NotificationRow] = field(default_factory=list)
    message_outcomes: list[tuple[str, int]] = field(default_factory=list)
    """The outcome of each message, as JSON, and its number."""
    drafts: DraftColumns | None = None


def write_batches(db: Transaction, batches: Sequence[Batch]) -> None:
    write_jobs(db, [(batch.number, batch.jobs) for batch in batches])
    write_events(db, [(batch.number, batch.events) for batch in batches])
    _upsert(db, "races", "run, race", ("winner",), [row for batch in batches for row in batch.races])
    write_notifications(db, [row for batch in batches for row in batch.notifications])
    for batch in batches:
        if batch.drafts is not None:
            write_drafts(db, batch.number, batch.drafts)
            if batch.release:
                delete_drafts(db, batch.number)
        for outcome in batch.message_outcomes:
            db.execute("UPDATE messages SET outcome = ? WHERE number = ?", outcome)
        for question in batch.unanswered:
            is_void = "run = ? AND path = ? AND request = ? AND (attempt, signals) <= (?, ?)"
            db.execute(f"DELETE FROM answers WHERE {is_void}", question)
        for reference, content in batch.artifacts:
            if content is not None:
                db.execute("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", (reference["sha256"], content))
            row = (batch.number, key(reference["artifact"]), reference["sha256"], dumps(reference), 0)
            _upsert(db, "artifacts", "run, name", ("sha256", "data", "inherited"), [row])
        if batch.result is not None:
            db.execute("UPDATE definitions SET result = ? WHERE run = ?", (batch.result, batch.number))


def write_notifications(db: Transaction, rows: Sequence[NotificationRow]) -> None:
    columns = [(run, key(question or ""), dumps(question), driver) for run, question, driver in rows]
    _upsert(db, "notifications", "run, name", ("driver",), columns)


def write_jobs(db: Transaction, runs: Sequence[tuple[int, JobColumns]], names: Sequence[str] = COLUMNS) -> None:
    for number, columns in runs:
        write_texts(db, number, columns.texts)
        for ids in chunks(columns.replaced):
            db.execute(f"DELETE FROM jobs WHERE id IN ({marks(len(ids))})", ids)
    _upsert(db, "jobs", "id", names[3:], sorted((row for _, columns in runs for row in columns.jobs), key=_first))
    _upsert(db, "turns", "job, number", ("data",), [row for _, columns in runs for row in columns.turns])


def write_events(db: Transaction, runs: Sequence[tuple[int, list[EventRow]]]) -> None:
    rows = [(run, row.upto, row.types, compressed(row)) for run, events in runs for row in events]
    _upsert(db, "events", "run, upto", ("types", "data"), rows)


_first = operator.itemgetter(0)


def _upsert(db: Transaction, table: str, unique: str, changes: Sequence[str], rows: list[tuple[Any, ...]]) -> None:
    """Many rows to a statement: after each statement this thread has to win the interpreter back from a busy loop."""
    tail = f"ON CONFLICT ({unique}) DO UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in changes)
    width = unique.count(",") + 1
    rows = list({row[:width]: row for row in rows}.values())  # PostgreSQL changes a row only once in a statement
    start = 0
    while start < len(rows):
        count = min(512, 1 << (len(rows) - start).bit_length() - 1)  # few sizes, so that statements stay prepared
        tuples = ",".join([f"({marks(len(rows[0]))})"] * count)
        values = [value for row in rows[start : start + count] for value in row]
        db.execute(f"INSERT INTO {table} VALUES {tuples} {tail}", values)
        start += count
