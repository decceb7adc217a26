"""What `recover` looks for: runs that nothing drives, and notifications that nothing will deliver. It all blocks."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import NamedTuple

from subflows.core.errors import LimitError
from subflows.store.coordination.leases import still_parked
from subflows.store.database import marks, repeated
from subflows.store.format.codec import key, loads
from subflows.store.format.tables import Tables, cancel_run, fail_run
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED, NOBODY

MAX_TRIES = 5
"""Attempts in a row that die without completing a new job. Then the run fails."""


class Candidate(NamedTuple):
    """A run that may need a driver. It is another `Candidate` once the run has changed."""

    number: int
    owner: str | None
    attempt: int
    signals: int


class Undelivered(NamedTuple):
    number: int
    owner: str | None
    question: str | None
    driver: str


class Orphans:
    """Where a method takes `owners`, `None` stands for all."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._database = tables.database

    def candidates(self, owners: list[str | None] | None) -> list[Candidate]:
        mine, parameters = _among(owners)
        select = "SELECT number, owner, attempt, signals FROM runs"
        rows = self._tables.all(f"{select} WHERE wake <= ? AND {mine}", self._tables.time(), *parameters)
        rows += self._tables.all_among(f"{select} WHERE {mine} AND driver IN ({{}})", self._dead("runs"), *parameters)
        return [Candidate(number, json.loads(owner), *rest) for number, owner, *rest in sorted(set(rows))]

    @repeated
    def examine(self, candidate: Candidate) -> RunSnapshot | None:
        """The run, if it is to be resumed now. Else this does what it needs instead."""
        with self._database.write(candidate.number) as db:
            found = self._tables.select_runs(db, "number = ?", candidate.number)
            if not found:
                return None
            row, wake = found[0], None
            if row.live or row.status in ENDED:
                pass
            elif db.execute("SELECT 1 FROM runs WHERE number = ? AND cancel = 1", (row.number,)).fetchall():
                cancel_run(db, row, self._tables.time())
            elif (parked := still_parked(db, row, self._tables.time())) is not None:
                wake = parked.deadline
            elif row.summary.tries >= MAX_TRIES:
                summary = replace(row.summary, notifier=None if row.summary.notifier is None else NOBODY)
                why = (
                    f"{MAX_TRIES} attempts in a row died without completing a new job, so the run was given up. "
                    "See the logs of their processes, then resume it."
                )
                fail_run(db, replace(row, summary=summary), self._tables.time(), LimitError(why))
            else:
                return RunSnapshot(self._tables, row)
            db.execute("UPDATE runs SET wake = ? WHERE number = ?", (wake, row.number))
        return None

    def undelivered(self, owners: list[str | None] | None, *, own_too: bool) -> list[Undelivered]:
        """Those whose driver has died, and with `own_too` this driver's."""
        drivers = self._dead("notifications") + ([self._database.driver()] if own_too else [])
        mine, parameters = _among(owners)
        sql = (
            "SELECT number, owner, question, notifications.driver FROM notifications JOIN runs ON number = run "
            f"WHERE {mine} AND notifications.driver IN ({{}}) ORDER BY number"
        )
        rows = self._tables.all_among(sql, drivers, *parameters)
        return [Undelivered(number, json.loads(owner), loads(path), driver) for number, owner, path, driver in rows]

    @repeated
    def adopt(self, notification: Undelivered) -> bool:
        """Make it this driver's to deliver. False if another was quicker."""
        number, _, question, before = notification
        driver = self._database.driver()
        sql = "UPDATE notifications SET driver = ? WHERE run = ? AND name = ? AND driver = ?"
        with self._database.write() as db:
            return bool(db.execute(sql, (driver, number, key(question or ""), before)).rowcount)

    @repeated
    def drop_notifications(self, owner: str | None) -> None:
        with self._database.write() as db:
            is_owners = "EXISTS (SELECT 1 FROM runs WHERE number = run AND owner = ?)"
            db.execute(f"DELETE FROM notifications WHERE {is_owners}", (json.dumps(owner),))

    def _dead(self, table: str) -> list[str]:
        drivers = self._tables.all(f"SELECT DISTINCT driver FROM {table} WHERE driver IS NOT NULL")
        return [driver for (driver,) in drivers if driver == NOBODY or not self._database.is_alive(driver)]


def _among(owners: list[str | None] | None) -> tuple[str, list[str]]:
    if owners is None:
        return "1 = 1", []
    return f"owner IN ({marks(len(owners))})", list(map(json.dumps, owners))
