"""Everything that is read from or written to a store, in SQL that SQLite and PostgreSQL share. All of it blocks."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.journal import JobRow
from subflows.store.database import Database, Transaction, repeated
from subflows.store.rows import ENDED, Batch, RunRow, dumps, id_of, key, loads, unknown_run, unpack

_RUN = "SELECT number, status, attempt, driver, data FROM runs"
_JOB_COLUMNS = "path, request, attempt, position, kind, status, data"
_SAME_QUESTION = "answers.run = jobs.run AND answers.path = jobs.path AND answers.request = jobs.request"
_OPEN = f"kind = 'ask' AND status = 'running' AND NOT EXISTS (SELECT 1 FROM answers WHERE {_SAME_QUESTION})"
_CHILD_TABLES = ("definitions", "jobs", "events", "races", "answers", "artifacts")


class Tables:
    """Methods that take an owner check it. Those that take only a number are for a run that was found by one."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.abandoned: set[tuple[int, int]] = set()
        """Drives that this process gave up without being able to say so: each run's number and attempt."""

    def _row(self, columns: Sequence[Any], alive: dict[str, bool]) -> RunRow:
        number, status, attempt, driver, data = columns
        if driver is not None and driver not in alive:
            alive[driver] = self.database.is_alive(driver)
        driven = driver is not None and alive[driver] and (number, attempt) not in self.abandoned
        summary = loads(data)
        live = driven or (status not in ENDED and summary.get("cluster", {}).get("sent", False))
        parked = status == "paused" and driver is None
        status = status if live or parked or status in ENDED else "interrupted"
        return RunRow(number, status, attempt, live, summary, driven)

    def _find(self, db: Transaction, owner: str | None, number: int) -> RunRow:
        found = db.execute(f"{_RUN} WHERE number = ? AND owner = ?", (number, json.dumps(owner))).fetchone()
        if found is None:
            raise unknown_run(id_of(number))
        return self._row(found, {})

    # Reading

    @repeated
    def run(self, owner: str | None, number: int) -> RunRow:
        with self.database.read() as db:
            row = self._find(db, owner, number)
        if row.status == "interrupted":  # or it ended, and its driver left, between the two looks
            with self.database.read() as db:
                row = self._find(db, owner, number)
        return row

    @repeated
    def runs(self, owner: str | None, status: str | None, limit: int | None, before: int | None) -> list[RunRow]:
        """Newest first."""
        exact = status is None or status in ENDED
        sql, parameters = f"{_RUN} WHERE owner = ? AND number < ?", [json.dumps(owner), before or 2**62]
        if status is not None:
            sql += " AND status = ?" if exact else " AND status IN ('running', 'paused')"
            parameters += [status] * exact
        sql += " ORDER BY number DESC" + (f" LIMIT {limit:d}" if exact and limit is not None else "")
        alive: dict[str, bool] = {}
        with self.database.read() as db:
            rows = [self._row(columns, alive) for columns in db.execute(sql, parameters).fetchall()]
        return [row for row in rows if status in (None, row.status)][:limit]

    @repeated
    def _all(self, sql: str, *parameters: Any) -> list[Any]:
        with self.database.read() as db:
            return db.execute(sql, parameters).fetchall()

    def _among(self, sql: str, values: Sequence[Any], *first: Any) -> list[Any]:
        chunks = (values[start : start + 500] for start in range(0, len(values), 500))
        return [row for chunk in chunks for row in self._all(sql.format(",".join("?" * len(chunk))), *first, *chunk)]

    def definition(self, number: int) -> dict[str, Any]:
        rows = self._all("SELECT data FROM definitions WHERE run = ?", number)
        if not rows:
            raise unknown_run(id_of(number))
        return dict(loads(rows[0][0]))

    def result(self, number: int) -> Any:
        rows = self._all("SELECT result FROM definitions WHERE run = ? AND result IS NOT NULL", number)
        return loads(rows[0][0]) if rows else None

    def jobs(self, run: RunRow, start: int = 0, stop: int = 2**31 - 1) -> list[JobRow]:
        """The latest drive's, in start order and without their conversations."""
        where = "run = ? AND attempt = ? AND position >= ? AND position < ?"
        sql = f"SELECT {_JOB_COLUMNS}, NULL FROM jobs WHERE {where} ORDER BY position"
        return list(map(unpack, self._all(sql, run.number, run.attempt, start, stop)))

    def job(self, number: int, path: str) -> JobRow | None:
        sql = f"SELECT {_JOB_COLUMNS}, messages FROM jobs WHERE run = ? AND path = ? ORDER BY attempt DESC LIMIT 1"
        return next(map(unpack, self._all(sql, number, key(path))), None)

    def jobs_named(self, number: int, paths: Sequence[str]) -> list[JobRow]:
        """The latest row of each, in start order and without its conversation."""
        sql = f"SELECT {_JOB_COLUMNS}, NULL FROM jobs WHERE run = ? AND path IN ({{}})"
        rows = map(unpack, self._among(sql, list(map(key, paths)), number))
        return list({row.path: row for row in sorted(rows, key=lambda row: (row.attempt, row.position))}.values())

    def versions(self, numbers: Sequence[int]) -> dict[int, tuple[float, int]]:
        """For each run, something that changes whenever it is written or spoken to."""
        rows = self._among("SELECT number, updated, signals FROM runs WHERE number IN ({})", numbers)
        return {number: (updated, signals) for number, updated, signals in rows}

    def questions(self, run: RunRow) -> list[JobRow]:
        """The open ones. Those of earlier drives count until this one has got as far as a pause."""
        if run.status in ENDED:
            return []
        sql = f"SELECT {_JOB_COLUMNS}, NULL FROM jobs WHERE run = ? AND {_OPEN}"
        rows = sorted(map(unpack, self._all(sql, run.number)), key=lambda row: (row.attempt, row.position))
        return [row for row in rows if row.attempt == run.attempt or run.status != "paused"]

    @repeated
    def answered(self, run: RunRow) -> bool:
        """Whether an answer is waiting for the run's driver."""
        with self.database.read() as db:
            return is_answered(db, run)

    def answers(self, number: int) -> dict[tuple[str, str], str]:
        rows = self._all("SELECT request, value FROM answers WHERE run = ?", number)
        return {(path, request): text for request, value in rows for path, text in [loads(value)]}

    def artifacts(self, number: int) -> dict[str, dict[str, Any]]:
        rows = sorted(self._all("SELECT name, data FROM artifacts WHERE run = ?", number))
        references = (loads(data) for _, data in rows)
        return {each["artifact"]: each for each in references if not each.get("attachment")}

    def blob(self, owner: str | None, sha256: str) -> bytes | None:
        mine = "SELECT 1 FROM artifacts JOIN runs ON number = run WHERE sha256 = ? AND owner = ?"
        sql = f"SELECT content FROM blobs WHERE sha256 = ? AND EXISTS ({mine})"
        return next((bytes(row[0]) for row in self._all(sql, sha256, sha256, json.dumps(owner))), None)

    def events(self, number: int, after: int) -> list[list[Any]]:
        """Some of those that follow the first `after`; none if there are no more."""
        rows = self._all(
            "SELECT upto, data FROM events WHERE run = ? AND upto > ? ORDER BY upto LIMIT 8", number, after
        )
        events = [event for _, data in rows for event in loads(data)]
        return events[len(events) - (rows[-1][0] - after) :] if rows else []

    def history(self, number: int) -> tuple[list[JobRow], dict[str, str]]:
        """All that a new drive may be served from: every job's row, and the winners of races."""
        jobs = self._all(f"SELECT {_JOB_COLUMNS}, messages FROM jobs WHERE run = ?", number)
        races = self._all("SELECT race, winner FROM races WHERE run = ?", number)
        return list(map(unpack, jobs)), {race: loads(winner) for race, winner in races}

    # Driving

    @repeated
    def create(self, owner: str | None, definition: str, summary: dict[str, Any], reuse: int | None) -> RunRow:
        driver = self.database.driver()
        with self.database.write() as db:
            if reuse is not None:
                self._find(db, owner, reuse)
            ((number,),) = db.execute(
                "INSERT INTO runs (owner, status, attempt, driver, updated, data) "
                "VALUES (?, 'running', 1, ?, ?, ?) RETURNING number",
                (json.dumps(owner), driver, time.time(), dumps(summary)),
            ).fetchall()
            db.execute("INSERT INTO definitions (run, data) VALUES (?, ?)", (number, definition))
            if reuse is not None:  # copied, so that the new run outlives the old one
                for sql in (
                    "jobs SELECT ?, path, request, 0, position, kind, status, data, messages FROM jobs "
                    "WHERE kind NOT IN ('ask', 'sleep') AND",
                    "races SELECT ?, race, winner FROM races WHERE",
                    "artifacts SELECT ?, name, sha256, data FROM artifacts WHERE",
                ):
                    db.execute(f"INSERT INTO {sql} run = ?", (number, reuse))
        return RunRow(number, "running", 1, True, summary)

    @repeated
    def claim(self, owner: str | None, number: int, definition: str, cluster: dict[str, Any] | None = None) -> RunRow:
        """Become the run's one driver, for good or until it is handed to this cluster."""
        driver = self.database.driver()
        with self.database.write(number) as db:
            row = self._find(db, owner, number)
            check_resumable(row)
            row.status, row.attempt, row.live = "running", row.attempt + 1, True
            row.data.update(error=None, error_kind=None, ended_at=None, raised=None)
            row.data.pop("cluster", None)
            row.data.update({} if cluster is None else {"cluster": cluster})
            db.execute(
                "UPDATE runs SET status = 'running', attempt = ?, driver = ?, signals = 0, cancel = 0, updated = ?, "
                "data = ? WHERE number = ?",
                (row.attempt, driver, time.time(), dumps(row.data), number),
            )
            db.execute("UPDATE definitions SET data = ? WHERE run = ?", (definition, number))
        return row

    @repeated
    def write(self, batches: Sequence[Batch]) -> set[tuple[int, int]]:
        """Commit them together. Returns the drives that were left out because this is no longer their driver."""
        driver, lost = self.database.driver(), set()
        with self.database.write() as db:
            for batch in batches:
                fenced = db.execute(
                    "UPDATE runs SET status = ?, driver = ?, updated = ?, data = ? "
                    "WHERE number = ? AND attempt = ? AND driver = ?",
                    (batch.status, None if batch.release else driver, time.time(), batch.summary, batch.number,
                     batch.attempt, driver),
                )  # fmt: skip
                if not fenced.rowcount:
                    lost.add((batch.number, batch.attempt))
            _write(db, [batch for batch in batches if (batch.number, batch.attempt) not in lost])
        return lost

    @repeated
    def signals(self) -> list[tuple[int, int, int]]:
        """For each of this driver's runs that another has spoken to: its number, how often, and whether to cancel."""
        for drive in list(self.abandoned):
            with self.database.write() as db:
                sql = (
                    "UPDATE runs SET status = 'running', driver = NULL WHERE number = ? AND attempt = ? AND driver = ?"
                )
                db.execute(sql, (*drive, self.database.driver()))
            self.abandoned.discard(drive)
        sql = "SELECT number, signals, cancel FROM runs WHERE driver = ? AND signals > 0"
        return self._all(sql, self.database.driver())

    # From any process

    @repeated
    def answer(self, owner: str | None, number: int, path: str, request: str, text: str) -> None:
        question = (number, key(path), request)
        with self.database.write(number) as db:
            sql = f"SELECT 1 FROM jobs WHERE run = ? AND path = ? AND request = ? AND {_OPEN}"
            if (row := self._find(db, owner, number)).status in ENDED or not db.execute(sql, question).fetchall():
                raise UsageError(f"question {path!r} of {id_of(number)} has just been answered or withdrawn.")
            db.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", (*question, dumps([path, text])))
            db.execute("UPDATE runs SET signals = signals + 1 WHERE number = ?", (number,))
            _wake(db, row)

    @repeated
    def cancel(self, owner: str | None, number: int) -> bool:
        """Ask the run's driver to cancel it, or do so here if it has none. True once it has ended."""
        if self.run(owner, number).status in ENDED:
            return True
        with self.database.write(number) as db:
            row = self._find(db, owner, number)
            if row.driven:
                db.execute("UPDATE runs SET cancel = 1, signals = signals + 1 WHERE number = ?", (number,))
            elif row.status not in ENDED:
                _wake(db, row)
                end(db, row, "cancelled", "cancelled", "cancelled")
            return not row.driven

    def prune(self, owner: str | None, before: float, statuses: Sequence[str]) -> list[int]:
        """Delete the runs of these statuses that were last written before a time. Never a live one."""
        pruned: list[int] = []
        candidates = self._all("SELECT number FROM runs WHERE owner = ? AND updated < ?", json.dumps(owner), before)
        for start in range(0, len(candidates), 200):  # in short transactions, so that live runs can commit between
            with self.database.write() as db:
                for (number,) in candidates[start : start + 200]:
                    found = db.execute(f"{_RUN} WHERE number = ? AND updated < ?", (number, before)).fetchone()
                    if found and not (row := self._row(found, {})).live and row.status in statuses:
                        sql = "DELETE FROM runs WHERE number = ? AND updated < ?"
                        if not db.execute(sql, (number, before)).rowcount:  # it has just been resumed
                            continue
                        for table in _CHILD_TABLES:
                            db.execute(f"DELETE FROM {table} WHERE run = ?", (number,))
                        pruned.append(number)
        if pruned:
            with self.database.write(alone=("blobs", "artifacts")) as db:
                db.execute("DELETE FROM blobs WHERE sha256 NOT IN (SELECT sha256 FROM artifacts)")
            self.database.shrink()
        return sorted(pruned)


def check_resumable(row: RunRow) -> None:
    id = id_of(row.number)
    if row.live:
        raise UsageError(f"{id} is already running, and a run has one driver at a time. Wait for it, or cancel it.")
    if row.status == "completed":
        raise UsageError(
            f"{id} has completed, so it can't be resumed. To go on from its results, reuse it in a new run."
        )


def is_answered(db: Transaction, run: RunRow) -> bool:
    where = "jobs.run = ? AND attempt = ? AND kind = 'ask' AND status = 'running'"
    sql = f"SELECT 1 FROM jobs JOIN answers ON {_SAME_QUESTION} WHERE {where}"
    return bool(db.execute(sql, (run.number, run.attempt)).fetchall())


def end(db: Transaction, row: RunRow, status: str, error: str, error_kind: str) -> None:
    """End a run without driving it. A driver that only seemed dead can write no more."""
    now, data = time.time(), row.data
    data.update(error=error, error_kind=error_kind, ended_at=now, events=data["events"] + 1)
    usage = dict(zip(("input_tokens", "output_tokens", "cost"), data["usage"], strict=True))
    ended = {"status": status, "error": error, "error_kind": error_kind, "usage": usage}
    db.execute(
        "INSERT INTO events VALUES (?, ?, ?)", (row.number, data["events"], dumps([["run.ended", None, now, ended]]))
    )
    sql = "UPDATE runs SET status = ?, driver = NULL, updated = ?, data = ? WHERE number = ?"
    db.execute(sql, (status, now, dumps(data), row.number))


def _wake(db: Transaction, row: RunRow) -> None:
    if not row.driven and (place := row.data.get("cluster")):
        db.execute("INSERT INTO wakes (queue, ticket) VALUES (?, ?)", (place["queue"], place["ticket"]))


def _write(db: Transaction, batches: Sequence[Batch]) -> None:
    changes = ("attempt", "position", "status", "data", "messages")
    _upsert(db, "jobs", "run, path, request", changes, [row for batch in batches for row in batch.jobs])
    _upsert(db, "events", "run, upto", ("data",), [(batch.number, *batch.events) for batch in batches if batch.events])
    _upsert(db, "races", "run, race", ("winner",), [row for batch in batches for row in batch.races])
    for batch in batches:
        for question in batch.unanswered:
            db.execute("DELETE FROM answers WHERE run = ? AND path = ? AND request = ?", question)
        for reference, content in batch.artifacts:
            db.execute("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", (reference["sha256"], content))
            row = (batch.number, key(reference["artifact"]), reference["sha256"], dumps(reference))
            _upsert(db, "artifacts", "run, name", ("sha256", "data"), [row])
        if batch.result is not None:
            db.execute("UPDATE definitions SET result = ? WHERE run = ?", (batch.result, batch.number))


def _upsert(db: Transaction, table: str, unique: str, changes: Sequence[str], rows: list[tuple[Any, ...]]) -> None:
    """Many rows to a statement: after each statement this thread has to win the interpreter back from a busy loop."""
    tail = f"ON CONFLICT ({unique}) DO UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in changes)
    width = unique.count(",") + 1
    rows = list({row[:width]: row for row in rows}.values())  # PostgreSQL changes a row only once in a statement
    start = 0
    while start < len(rows):
        count = min(512, 1 << (len(rows) - start).bit_length() - 1)  # few sizes, so that statements stay prepared
        marks = ",".join(["(" + ",".join("?" * len(rows[0])) + ")"] * count)
        values = [value for row in rows[start : start + count] for value in row]
        db.execute(f"INSERT INTO {table} VALUES {marks} {tail}", values)
        start += count
