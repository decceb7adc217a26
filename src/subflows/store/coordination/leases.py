"""A cluster's runs in the store: handing one over, taking it up, and asking for it to be woken. All of it blocks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from subflows.core.details import TimerDetails
from subflows.core.errors import LimitError, StoreError
from subflows.store.database import Transaction, marks, repeated
from subflows.store.format.codec import pack_summary, unpack_summary
from subflows.store.format.job_rows import IS_TIMER, ids_of, read_jobs
from subflows.store.format.tables import Tables, begin_attempt, cancel_run, fail_run, is_answered
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED, Lease, Parked, RunRow

MAX_DEATHS = 10
"""Attempts in a row that die or freeze without completing a new job. Then the run fails."""
MAX_STORE_FAILURES = 3
"""The same, when the latest of them could not commit."""


@dataclass(frozen=True, slots=True)
class _Leased:
    row: RunRow
    """Its `has_driver` says only that it names one. Temporal decides whether that one lives."""
    lease: Lease
    must_cancel: bool


class Leases:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._database = tables.database

    @repeated
    def settle(self, number: int, ticket: str, error: Exception | None) -> bool:
        """Say whether the ticket reached Temporal. Until now the run was its starter's. True if the cluster has it."""
        with self._database.write(number) as db:
            found = _find(db, number, ticket)
            if found is None or found.lease.sent:  # a worker was quicker
                return True
            if error is not None:
                fail_run(db, found.row, self._tables.time(), error)
                return False
            summary = replace(found.row.summary, lease=replace(found.lease, sent=True))
            db.execute("UPDATE runs SET driver = NULL, data = ? WHERE number = ?", (pack_summary(summary), number))
            return True

    @repeated
    def take(self, number: int, ticket: str, turn: tuple[int, int]) -> RunSnapshot | Parked | None:
        """Become the run's driver, by force, if it has anything to do. `None` if it never will for this ticket."""
        driver = self._database.driver()
        with self._database.write(number) as db:
            if (found := _find(db, number, ticket)) is None:
                return None
            row, lease = found.row, found.lease
            if lease.turn is not None and turn < lease.turn:
                return Parked(0)
            if found.must_cancel:
                cancel_run(db, row, self._tables.time())
                return None
            if (parked := still_parked(db, row, self._tables.time())) is not None:
                return parked

            attempt = row.attempt
            if lease.turn is not None:  # else its starter has counted this attempt already
                attempt += 1
            if row.summary.tries >= MAX_DEATHS:
                why = f"{MAX_DEATHS} workers in a row died or froze on this run. See their logs, then resume it."
                fail_run(db, row, self._tables.time(), LimitError(why))
                return None
            lease = replace(lease, sent=True, turn=turn, since=lease.since or attempt)
            summary = begin_attempt(db, number, row.summary)
            summary = replace(summary, lease=lease, is_open=True, tries=summary.tries + 1)
            row = RunRow(number, row.owner, "running", attempt, True, self._tables.time(), summary)
            db.execute(
                "UPDATE runs SET status = 'running', attempt = ?, driver = ?, signals = 0, wake = NULL, updated = ?, "
                "data = ? WHERE number = ?",
                (attempt, driver, row.updated_at, pack_summary(row.summary), number),
            )
        return RunSnapshot(self._tables, row)

    @repeated
    def refuse(self, taken: RunSnapshot, ticket: str, error: Exception) -> None:
        """Fail a run that was taken up and can't be started."""
        with self._database.write(taken.number) as db:
            found = _find(db, taken.number, ticket)
            if found is not None and found.row.attempt == taken.attempt:
                fail_run(db, found.row, self._tables.time(), error)

    @repeated
    def give_up(self, taken: RunSnapshot, ticket: str, error: StoreError) -> bool:
        """An attempt could not commit. Fail the run with that cause if it has had its tries, and say so."""
        with self._database.write(taken.number) as db:
            found = _find(db, taken.number, ticket)
            if found is None or found.row.attempt != taken.attempt or found.row.summary.tries < MAX_STORE_FAILURES:
                return False
            fail_run(
                db,
                found.row,
                self._tables.time(),
                StoreError(f"{MAX_STORE_FAILURES} attempts in a row got nowhere: {error}"),
            )
            return True

    def tickets(self, queue: str, after: int, limit: int) -> tuple[list[tuple[int, str]], int]:
        """The queue's tickets among the next unended runs, and the number to go on from: 0 after the last."""
        sql = "SELECT number, data FROM runs WHERE status IN ('running', 'paused') AND number > ? ORDER BY number"
        rows = self._tables.all(f"{sql} LIMIT ?", after, limit)
        leases = [(number, unpack_summary(data).lease) for number, data in rows]
        found = [(number, lease.ticket) for number, lease in leases if lease and lease.sent and lease.queue == queue]
        return found, rows[-1][0] if len(rows) == limit else 0

    @repeated
    def orphan(self, number: int, ticket: str) -> bool:
        """Temporal has lost or ended the ticket, so the run is `interrupted`. False if it had ended too."""
        with self._database.write(number) as db:
            if (found := _find(db, number, ticket)) is None:
                return False
            summary = pack_summary(replace(found.row.summary, lease=None))
            change = "status = 'running', driver = NULL, wake = 0, updated = ?, data = ?"
            db.execute(f"UPDATE runs SET {change} WHERE number = ?", (self._tables.time(), summary, number))
            return True

    def wakes(self, queue: str) -> list[tuple[int, str]]:
        """The oldest requests to wake a run: each one's own number, and the run's ticket."""
        return self._tables.all("SELECT number, ticket FROM wakes WHERE queue = ? ORDER BY number LIMIT 100", queue)

    @repeated
    def woken(self, wakes: Sequence[int]) -> None:
        with self._database.write() as db:
            db.execute(f"DELETE FROM wakes WHERE number IN ({marks(len(wakes))})", wakes)


def request_wake(db: Transaction, run: RunRow) -> None:
    """If it is a cluster's run with no driver, have a worker look at it."""
    lease = run.summary.lease
    if lease is not None and not run.has_driver:
        db.execute("INSERT INTO wakes (queue, ticket) VALUES (?, ?)", (lease.queue, lease.ticket))


def _find(db: Transaction, number: int, ticket: str) -> _Leased | None:
    """`None` if the run is gone, has ended, or is another ticket's."""
    sql = "SELECT owner, status, attempt, driver, updated, data, cancel FROM runs WHERE number = ?"
    found = db.execute(sql, (number,)).fetchall()
    if not found:
        return None
    owner, status, attempt, driver, updated, data, cancel = found[0]
    summary = unpack_summary(data)
    if status in ENDED or summary.lease is None or summary.lease.ticket != ticket:
        return None
    row = RunRow(number, json.loads(owner), status, attempt, driver is not None, updated, summary)
    return _Leased(row, summary.lease, bool(cancel))


def still_parked(db: Transaction, row: RunRow, now: float) -> Parked | None:
    if row.status != "paused" or row.has_driver or is_answered(db, row):
        return None
    lowest, highest = ids_of(row.number)
    where = f"jobs.id BETWEEN ? AND ? AND {IS_TIMER} AND jobs.status = 'running'"
    timers = read_jobs(db, where, (lowest + row.summary.first_serial, highest))
    deadlines = [at for timer in timers if (at := TimerDetails.of(timer).deadline) is not None]
    if row.summary.poll_seconds is not None:
        deadlines.append(row.updated_at + row.summary.poll_seconds)
    deadline = min(deadlines, default=None)
    if deadline is not None and deadline <= now:
        return None
    return Parked(deadline)
