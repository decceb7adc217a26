"""Deleting runs, in transactions so short that live runs commit in between. All of it blocks.

A run is first taken off the list, and noted in `pruned`. Then `sweep` deletes what it left, but for the rows that
another run refers to. An interrupted sweep is finished by the next one.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from subflows.store.database import Cursor, Database, Transaction, chunks, marks, repeated
from subflows.store.format.job_rows import ids_of
from subflows.store.format.lineages import delete_lineage
from subflows.store.format.tables import Attempt, Tables
from subflows.store.format.texts import ids_in

_SLICE_SECONDS = 0.05
_ROWS_AT_ONCE = 200
_LOCKED = ("sources", "texts", "blobs", "origins")
"""Whoever begins to refer to a row, a text, a blob or a family writes to one of these first."""


class _Slices:
    """A series of transactions that looks like one. Whatever is done between two calls of `rest` is atomic."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._open = contextlib.ExitStack()
        self._db: Transaction | None = None
        self._began = 0.0

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        if self._db is None:
            self._db = self._open.enter_context(self._database.write(alone=_LOCKED))
            self._began = time.monotonic()
        return self._db.execute(sql, parameters)

    def column(self, sql: str, *parameters: Any) -> list[Any]:
        return [value for (value,) in self.execute(sql, parameters).fetchall()]

    def rest(self) -> None:
        if self._db is not None and time.monotonic() - self._began > _SLICE_SECONDS:
            self._db = None
            self._open.close()
            time.sleep(_SLICE_SECONDS / 2)

    def __enter__(self) -> _Slices:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open.__exit__(*exception)


def hold_off_pruning(db: Transaction) -> None:
    """Wait for a sweep's transaction, and keep its next one waiting."""
    db.execute("DELETE FROM sources WHERE run < 0")


@repeated
def unlist(tables: Tables, numbers: Sequence[int], before: float, statuses: Sequence[str]) -> list[int]:
    """Take off the list those that are still idle, of these statuses and not live. Gives their numbers."""
    unlisted = []
    is_idle = "number = ? AND updated < ?"
    with tables.database.write() as db:
        for number in numbers:
            found = tables.select_runs(db, is_idle, number, before)
            if not found or found[0].live or found[0].status not in statuses:
                continue
            if db.execute(f"DELETE FROM runs WHERE {is_idle}", (number, before)).rowcount:  # else it was just resumed
                db.execute("INSERT INTO pruned VALUES (?)", (number,))
                db.execute("DELETE FROM sources WHERE run = ?", (number,))
                unlisted.append(number)
    return unlisted


@repeated
def sweep(tables: Tables) -> None:
    pruned = [run for (run,) in tables.all("SELECT run FROM pruned ORDER BY run")]
    reusing = "SELECT sources.run FROM sources JOIN pruned ON source = pruned.run"
    sql = f"SELECT number, attempt FROM runs WHERE status = 'completed' AND number IN ({reusing})"
    completed = {(run, attempt) for run, attempt in tables.all(sql)}  # one may be resumed meanwhile
    referred = _referred_by(tables, {run for run, _ in completed})
    with _Slices(tables.database) as db:
        for run in pruned:
            _delete_own_rows(db, run)
            kept_texts = _delete_jobs(db, run, completed, referred)
            if kept_texts is not None:
                _delete_texts(db, run, kept_texts)
                _delete_shared_rows(db, run)
                if not db.column("SELECT 1 FROM jobs WHERE id BETWEEN ? AND ? LIMIT 1", *ids_of(run)):
                    db.execute("DELETE FROM sources WHERE source = ?", (run,))
                    delete_lineage(db, run)
                    db.execute("DELETE FROM pruned WHERE run = ?", (run,))
            db.rest()


def _referred_by(tables: Tables, runs: set[int]) -> set[int]:
    """The rows of other runs that were served to these."""
    sql = "SELECT source FROM jobs WHERE id BETWEEN ? AND ? AND source < ?"
    return {id for run in runs for (id,) in tables.all(sql, *ids_of(run), ids_of(run)[0])}


def _delete_own_rows(db: _Slices, run: int) -> None:
    """All that no other run can refer to."""
    for table in ("definitions", "answers", "notifications", "messages", "drafts"):
        db.execute(f"DELETE FROM {table} WHERE run = ?", (run,))
    _delete_in_slices(db, run, "events", "upto")


def _delete_in_slices(db: _Slices, run: int, table: str, column: str) -> None:
    some = f"SELECT {column} FROM {table} WHERE run = ? LIMIT {_ROWS_AT_ONCE}"
    while db.execute(f"DELETE FROM {table} WHERE run = ? AND {column} IN ({some})", (run, run)).rowcount:
        db.rest()


def _delete_shared_rows(db: _Slices, run: int) -> None:
    """What a run takes over for itself as it is served."""
    _delete_in_slices(db, run, "races", "race")
    unused = "NOT EXISTS (SELECT 1 FROM artifacts WHERE artifacts.sha256 = blobs.sha256)"
    sql = f"SELECT name, sha256 FROM artifacts WHERE run = ? LIMIT {_ROWS_AT_ONCE}"
    while artifacts := db.execute(sql, (run,)).fetchall():
        for name, sha256 in artifacts:
            db.execute("DELETE FROM artifacts WHERE run = ? AND name = ?", (run, name))
            db.execute(f"DELETE FROM blobs WHERE sha256 = ? AND {unused}", (sha256,))
            db.rest()


def _delete_jobs(db: _Slices, run: int, completed: set[Attempt], referred: set[int]) -> set[str] | None:
    """Gives the texts of the rows that stay. `None` while an unfinished run may be served from any row."""
    kept_texts: set[str] = set()
    lowest, highest = ids_of(run)
    referring = "SELECT number, attempt FROM sources JOIN runs ON number = run WHERE source = ?"
    while set(map(tuple, db.execute(referring, (run,)).fetchall())) <= completed:
        sql = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? ORDER BY id LIMIT {_ROWS_AT_ONCE}"
        ids = db.column(sql, lowest, highest)
        if not ids:
            return kept_texts
        lowest = ids[-1] + 1
        if kept := [id for id in ids if id in referred]:
            among = marks(len(kept))
            for columns in db.execute(f"SELECT data, messages FROM jobs WHERE id IN ({among})", kept).fetchall():
                kept_texts |= ids_in(columns)
            kept_texts |= ids_in(db.column(f"SELECT data FROM turns WHERE job IN ({among})", *kept))
        if gone := [id for id in ids if id not in referred]:
            db.execute(f"DELETE FROM turns WHERE job IN ({marks(len(gone))})", gone)
            db.execute(f"DELETE FROM jobs WHERE id IN ({marks(len(gone))})", gone)
        db.rest()
    return None


def _delete_texts(db: _Slices, run: int, kept: set[str]) -> None:
    gone = [id for id in db.column("SELECT text FROM uses WHERE run = ?", run) if id not in kept]
    unused = "NOT EXISTS (SELECT 1 FROM uses WHERE uses.text = texts.id)"
    for ids in chunks(gone, 50):
        db.execute(f"DELETE FROM uses WHERE run = ? AND text IN ({marks(len(ids))})", [run, *ids])
        db.execute(f"DELETE FROM texts WHERE id IN ({marks(len(ids))}) AND {unused}", ids)
        db.rest()
