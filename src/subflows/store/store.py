"""The store: every owner's runs, in SQLite or PostgreSQL. All of it blocks; `AsyncStore` gives it threads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from subflows.core.errors import UsageError, how_to_install
from subflows.core.jobs.replay import Reuse
from subflows.core.rows import Answers, GivenAnswer, JobRow, Stamp
from subflows.core.scheduling.budgets import Budget
from subflows.core.scheduling.tasks import SYSTEM_CLOCK, Clock
from subflows.core.usage import Usage
from subflows.store.coordination import spend
from subflows.store.coordination.leases import Leases, request_wake
from subflows.store.coordination.messages import StoredMessages
from subflows.store.coordination.orphans import Orphans
from subflows.store.coordination.pruning import hold_off_pruning, sweep, unlist
from subflows.store.database import Database, Transaction, chunks, marks, repeated
from subflows.store.format.codec import dumps, key, loads, pack_definition, pack_summary
from subflows.store.format.lineages import descend, family_of, newest_runs, read_lineage, write_lineage
from subflows.store.format.tables import (
    IS_OPEN_QUESTION,
    Attempt,
    Batch,
    Tables,
    begin_attempt,
    cancel_run,
    write_batches,
)
from subflows.store.reading.replays import StoredReplay, Threads, add_parent
from subflows.store.reading.snapshots import RunSnapshot, preload
from subflows.store.rows import ENDED, NOBODY, Definition, Lease, NotResumable, RunRow, RunSummary, id_of, number_of

Version = tuple[float, int]
"""Changes whenever a run is written, answered or asked to cancel."""

_UNLISTED_AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class Signals:
    """What other processes have asked of a run whose driver is this one."""

    number: int
    count: int
    """Grows with each answer, each message, and each request to cancel."""
    cancel: bool


@dataclass(slots=True)
class Commit:
    batches: list[Batch] = field(default_factory=list)
    budgets: list[spend.BudgetUpdate] = field(default_factory=list)
    delivered: list[tuple[int, str | None]] = field(default_factory=list)
    """Notifications to forget, by run and question."""


@dataclass(slots=True)
class Committed:
    lost: set[Attempt] = field(default_factory=set)
    """The attempts that were left out, because this is no longer their driver."""
    balances: dict[str, spend.Balance] = field(default_factory=dict)


class Store:
    """A run is found only by its owner. Any other is told that it is unknown."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        self._database, path = _database_at(place)
        self._tables = Tables(self._database)
        self.path = path
        """The file, if the store is one."""
        self.leases = Leases(self._tables)
        self.messages = StoredMessages(self._tables)
        self.orphans = Orphans(self._tables)

    def open(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._database.open(clock)

    def close(self) -> None:
        self._database.close()

    # Reading

    def run(self, owner: str | None, id: str) -> RunSnapshot:
        row = self._row(owner, number_of(id))
        if row.status == "interrupted":  # or it ended, and its driver left, between the look at each
            row = self._row(owner, row.number)
        return RunSnapshot(self._tables, row)

    @repeated
    def _row(self, owner: str | None, number: int) -> RunRow:
        with self._database.read() as db:
            return self._tables.find(db, owner, number)

    @repeated
    def runs(
        self, owner: str | None, status: str | None = None, limit: int | None = None, before: str | None = None
    ) -> list[RunSnapshot]:
        """Newest first, from the one after the id `before`."""
        where = "owner = ? AND number < ?"
        parameters = [json.dumps(owner), 2**62 if before is None else number_of(before)]
        depends_on_drivers = status is not None and status not in ENDED
        if depends_on_drivers:
            where += " AND status IN ('running', 'paused')"
        elif status is not None:
            where += " AND status = ?"
            parameters.append(status)
        where += " ORDER BY number DESC"
        if limit is not None and not depends_on_drivers:
            where += f" LIMIT {limit:d}"
        with self._database.read() as db:
            rows = self._tables.select_runs(db, where, *parameters)
        wanted = [row for row in rows if status in (None, row.status)]
        return [RunSnapshot(self._tables, row) for row in wanted[:limit]]

    def unended(self, owner: str | None) -> list[str]:
        sql = "SELECT number FROM runs WHERE owner = ? AND status IN ('running', 'paused') ORDER BY number"
        return [id_of(number) for (number,) in self._tables.all(sql, json.dumps(owner))]

    def others_list_batch(self, owner: str | None, id: str, token: str, statuses: Sequence[str]) -> bool:
        """Whether any run but this one, stored with one of these statuses, may still collect the batch."""
        others = f"owner = ? AND status IN ({marks(len(statuses))}) AND number != ?"
        sql = f"SELECT 1 FROM runs WHERE {others} AND data LIKE ? LIMIT 1"
        return bool(self._tables.all(sql, json.dumps(owner), *statuses, number_of(id), f"%{token}%"))

    @repeated
    def numbered(self, number: int) -> RunSnapshot | None:
        """For a worker, which serves every owner."""
        with self._database.read() as db:
            rows = self._tables.select_runs(db, "number = ?", number)
        return RunSnapshot(self._tables, rows[0]) if rows else None

    def preload(self, runs: Sequence[RunSnapshot]) -> None:
        """Read what these runs' records show, in a few queries, as far as that is little."""
        preload(self._tables, runs)

    def versions(self, numbers: Sequence[int]) -> dict[int, Version]:
        """A run that was deleted has none."""
        rows = self._tables.all_among("SELECT number, updated, signals FROM runs WHERE number IN ({})", numbers)
        return {number: (updated, signals) for number, updated, signals in rows}

    def answers(self, number: int, after: Stamp = (0, -1)) -> Answers:
        sql = "SELECT request, value, attempt, signals FROM answers WHERE run = ? AND (attempt, signals) > (?, ?)"
        answers = {}
        for fingerprint, value, attempt, signals in self._tables.all(sql, number, *after):
            path, *answer = loads(value)
            answers[path, fingerprint] = GivenAnswer(*answer)._replace(stamp=(attempt, signals))
        return answers

    @repeated
    def spent(self, budget: Budget) -> Usage:
        with self._database.read() as db:
            return spend.spent(db, budget, self._tables.time(), self._database.is_alive)

    def find_job(self, owner: str | None, id: str, path: str) -> JobRow | None:
        try:
            return self.run(owner, id).job(path)
        except UsageError:
            return None

    def conversation(self, id: int) -> JobRow | None:
        """The row that one of the caller's own jobs was served from, or written to."""
        return next(iter(self._tables.jobs("jobs.id = ?", id, conversations=True)), None)

    def replay(self, run: RunSnapshot, rerun: Sequence[str], threads: Threads) -> StoredReplay:
        return StoredReplay(self._tables, run, run.lineage, rerun, threads)

    def dry_replay(self, run: RunSnapshot, families: Sequence[str], threads: Threads) -> StoredReplay:
        """What a run that reused this one would be served. It writes nothing."""
        reach = descend(run.number + 1, run.lineage.family, run.lineage, families).reach
        return StoredReplay(self._tables, run, replace(run.lineage, reach=reach), (), threads, is_dry=True)

    @repeated
    def newest_runs(self, owner: str | None, origins: Sequence[str]) -> dict[str, RunSnapshot]:
        """That of each family that has had one of these keys."""
        with self._database.read() as db:
            numbers = newest_runs(db, owner, origins)
            return {each: RunSnapshot(self._tables, self._tables.find(db, owner, n)) for each, n in numbers.items()}

    def blob(self, owner: str | None, sha256: str) -> bytes | None:
        """The content of an artifact or attachment of one of the owner's runs."""
        is_owned = "SELECT 1 FROM artifacts JOIN runs ON number = run WHERE sha256 = ? AND owner = ?"
        sql = f"SELECT content FROM blobs WHERE sha256 = ? AND EXISTS ({is_owned})"
        rows = self._tables.all(sql, sha256, sha256, json.dumps(owner))
        return bytes(rows[0][0]) if rows else None

    # As a run's driver

    @repeated
    def create(
        self,
        owner: str | None,
        definition: Definition,
        tool_call_id: str | None = None,
        reuse: str | None = None,
        lease: Lease | None = None,
        origins: tuple[str, ...] = (),
        notifies: bool = False,
        reuse_kind: Reuse | None = None,
        families: Sequence[str] = (),
    ) -> RunSnapshot:
        """Store a new run. This process is its driver, for good or until the cluster of `lease` has it.

        With `notifies`, its notifications are stored until this process has delivered them. Every earlier run of
        `families` may serve it.
        """
        now, driver = self._tables.time(), self._database.driver()
        summary = RunSummary(definition.workflow.name, tool_call_id, now, lease=lease)
        summary = _as_taken(replace(summary, reuse=reuse_kind), driver if notifies else None)
        with self._database.write() as db:
            parent = None
            if reuse is not None:
                hold_off_pruning(db)
                source = self._tables.find(db, owner, number_of(reuse))
                summary, parent = replace(summary, last_rank=source.summary.last_rank), read_lineage(db, source.number)
                if source.status != "completed":
                    batches, requests = source.summary.batches, source.summary.batched_requests
                    summary = replace(summary, batches=batches, batched_requests=requests)
            ((number,),) = db.execute(
                "INSERT INTO runs (owner, status, attempt, driver, updated, data) "
                "VALUES (?, 'running', 1, ?, ?, ?) RETURNING number",
                (json.dumps(owner), driver, now, pack_summary(summary)),
            ).fetchall()
            db.execute("INSERT INTO definitions (run, document) VALUES (?, ?)", (number, pack_definition(definition)))
            lineage = descend(number, family_of(owner, origins), parent, families)
            write_lineage(db, lineage, owner, origins)
            if parent is not None:
                add_parent(db, number, parent)
        stored = RunSnapshot(self._tables, RunRow(number, owner, "running", 1, True, now, summary))
        stored.lineage = lineage
        return stored

    @repeated
    def claim(
        self,
        owner: str | None,
        id: str,
        definition: Definition,
        lease: Lease | None = None,
        notifies: bool = False,
        recovers: int | None = None,
    ) -> RunSnapshot:
        """Begin a stored run's next attempt, as `create` begins its first. Raises unless it can be resumed.

        Args:
            recovers: The attempt that it must still be left in. Its tries then count on.
        """
        number, driver = number_of(id), self._database.driver()
        with self._database.write(number) as db:
            before = self._tables.find(db, owner, number)
            before.check_resumable()
            if recovers is not None and (before.attempt != recovers or before.status in ENDED):
                raise NotResumable(f"{id} has gone on in another process.")
            summary = replace(before.summary, error=None, error_kind=None, ended_at=None, raised=None, lease=lease)
            if before.status == "completed":
                hold_off_pruning(db)
                summary = replace(summary, completed_in=before.attempt)
            if recovers is None:
                summary = replace(summary, tries=0)
            someone = None if summary.notifier is None else NOBODY
            summary = _as_taken(begin_attempt(db, number, summary), driver if notifies else someone)
            row = RunRow(number, owner, "running", before.attempt + 1, True, self._tables.time(), summary)
            db.execute(
                "UPDATE runs SET status = 'running', attempt = ?, driver = ?, signals = 0, cancel = 0, wake = NULL, "
                "updated = ?, data = ? WHERE number = ?",
                (row.attempt, driver, row.updated_at, pack_summary(summary), number),
            )
            db.execute("UPDATE definitions SET document = ? WHERE run = ?", (pack_definition(definition), number))
        return RunSnapshot(self._tables, row)

    @repeated
    def commit(self, commit: Commit) -> Committed:
        """Write it all together."""
        driver, batches = self._database.driver(), commit.batches
        with self._database.write() as db:
            now = self._tables.time()
            for number, question in commit.delivered:
                db.execute("DELETE FROM notifications WHERE run = ? AND name = ?", (number, key(question or "")))
            lost = {(batch.number, batch.attempt) for batch in batches if not _write_summary(db, batch, driver, now)}
            write_batches(db, [batch for batch in batches if (batch.number, batch.attempt) not in lost])
            updates = sorted(commit.budgets, key=lambda each: each.name)  # every process locks them in one order
            balances = {each.name: spend.apply(db, each, driver, now, self._database.is_alive) for each in updates}
        return Committed(lost, balances)

    def abandon(self, number: int, attempt: int) -> None:
        """Give up an attempt that can't be ended by a commit. This does not block; `signals` writes it down."""
        self._tables.abandon((number, attempt))

    @repeated
    def signals(self) -> list[Signals]:
        """A driver polls this. It also hands back the attempts that were abandoned."""
        self._tables.hand_back_abandoned()
        sql = "SELECT number, signals, cancel FROM runs WHERE driver = ? AND signals > 0"
        rows = self._tables.all(sql, self._database.driver())
        return [Signals(number, count, bool(cancel)) for number, count, cancel in rows]

    # From any process

    @repeated
    def answer(self, owner: str | None, id: str, path: str, fingerprint: str, answer: GivenAnswer) -> GivenAnswer:
        """Gives it with its stamp."""
        number = number_of(id)
        question = (number, key(path), fingerprint)
        is_open = f"SELECT 1 FROM jobs WHERE run = ? AND path = ? AND request = ? AND {IS_OPEN_QUESTION}"
        with self._database.write(number) as db:
            row = self._tables.find(db, owner, number)
            if row.status in ENDED or not db.execute(is_open, question).fetchall():
                raise UsageError(f"question {path!r} of {id} has just been answered or withdrawn.")
            sql = "UPDATE runs SET signals = signals + 1, wake = ? WHERE number = ? RETURNING signals"
            ((signals,),) = db.execute(sql, (None if row.live else 0, number)).fetchall()
            columns = (*question, dumps([path, answer.json, answer.reason]), row.attempt, signals)
            db.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", columns)
            request_wake(db, row)
        return answer._replace(stamp=(row.attempt, signals))

    @repeated
    def cancel(self, owner: str | None, id: str) -> bool:
        """Ask the run's driver to cancel it, or do so here if it has none. True once it has ended."""
        if self.run(owner, id).status in ENDED:
            return True
        number = number_of(id)
        with self._database.write(number) as db:
            row = self._tables.find(db, owner, number)
            if row.has_driver:
                db.execute("UPDATE runs SET cancel = 1, signals = signals + 1 WHERE number = ?", (number,))
            elif row.status not in ENDED:
                request_wake(db, row)
                cancel_run(db, row, self._tables.time())
        return not row.has_driver

    def prune(self, owner: str | None, before: float, statuses: Sequence[str]) -> list[str]:
        """Delete the runs of these statuses that were last written before a time, but no live one. Gives their ids."""
        sql = "SELECT number FROM runs WHERE owner = ? AND updated < ? ORDER BY number"
        idle = [number for (number,) in self._tables.all(sql, json.dumps(owner), before)]
        pruned: list[int] = []
        for numbers in chunks(idle, _UNLISTED_AT_ONCE):
            pruned += unlist(self._tables, numbers, before, statuses)
        if self._tables.all("SELECT 1 FROM pruned LIMIT 1"):
            sweep(self._tables)
            self._database.shrink()
        return list(map(id_of, pruned))


def is_part_of_a_store(path: Path) -> bool:
    """Whether writing this file would damage a SQLite store."""
    from subflows.store.databases import sqlite

    return sqlite.is_part_of_a_store(path)


def _as_taken(summary: RunSummary, notifier: str | None) -> RunSummary:
    """A cluster's run has no attempt under way until a worker takes it up."""
    runs_here = summary.lease is None
    return replace(summary, notifier=notifier, is_open=runs_here, tries=summary.tries + runs_here)


def _write_summary(db: Transaction, batch: Batch, driver: str, now: float) -> bool:
    """False if the run is no longer in this attempt, under this driver."""
    next_driver = None if batch.release else driver
    wake = 0 if batch.release and batch.status not in ENDED else None
    changed = db.execute(
        "UPDATE runs SET status = ?, driver = ?, wake = ?, updated = ?, data = ? "
        "WHERE number = ? AND attempt = ? AND driver = ?",
        (batch.status, next_driver, wake, now, batch.summary, batch.number, batch.attempt, driver),
    )
    return bool(changed.rowcount)


def _database_at(place: str | os.PathLike[str]) -> tuple[Database, Path | None]:
    """The database, and its file if it is one."""
    if not isinstance(place, str | os.PathLike) or os.fspath(place).strip() in ("", ":memory:"):
        raise UsageError(f"store must be a file's path, a postgresql:// URL, or None for memory; got {place!r}.")
    scheme, marked, _ = os.fspath(place).partition("://")
    if not marked and re.match(r"postgres(ql)?:/", scheme, re.IGNORECASE):
        raise UsageError(
            "the store's URL has lost a slash. Give it as a string, not a Path: postgresql://host/database."
        )
    if not marked:
        from subflows.store.databases.sqlite import SQLite

        file = SQLite(place)
        return file, file.path
    if scheme.strip().lower() not in ("postgresql", "postgres"):
        raise UsageError(f"a store can't be a {scheme}:// address. Give a file's path, or a postgresql:// URL.")
    try:
        from subflows.store.databases.postgres import PostgreSQL
    except ImportError as error:
        raise UsageError(f"a PostgreSQL store needs psycopg. {how_to_install('postgres')}") from error
    return PostgreSQL(os.fspath(place)), None
