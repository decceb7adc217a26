"""A cluster's runs in the store: handing one over, taking it up, and asking for it to be woken. All of it blocks.

Such a run has a `cluster` entry in its summary:

    queue, ticket   the Temporal task queue and workflow that answer for it; no other may take it up
    sent            that workflow exists, so the run is live whether or not it has a driver
    turn            the latest activity to take it up; an earlier one, from a worker that was frozen, may not
    deaths          drivers in a row that never let go of it
    rerun, since    the globs to run again, and the first drive that did so
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from subflows.core.errors import LimitError, error_text
from subflows.store.database import Transaction, repeated
from subflows.store.raised import pack_raised
from subflows.store.rows import ENDED, RunRow, dumps, loads
from subflows.store.tables import Tables, end, is_answered

MAX_DEATHS = 10


@dataclass(frozen=True, slots=True)
class Taken:
    row: RunRow
    owner: str | None
    definition: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Parked:
    deadline: float | None


class Leases:
    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.database = tables.database

    def _find(self, db: Transaction, number: int, ticket: str) -> tuple[RunRow, str | None, str | None, bool] | None:
        """The row, its owner, its driver and whether to cancel it, unless it has ended or is another ticket's."""
        sql = "SELECT status, attempt, data, owner, driver, cancel FROM runs WHERE number = ?"
        for status, attempt, data, owner, driver, cancel in db.execute(sql, (number,)).fetchall():
            row = RunRow(number, status, attempt, True, loads(data))
            if status not in ENDED and row.data.get("cluster", {}).get("ticket") == ticket:
                return row, json.loads(owner), driver, bool(cancel)
        return None

    @repeated
    def settle(self, number: int, ticket: str, error: Exception | None) -> bool:
        """Say whether the ticket reached Temporal. Until now the run was its starter's. True if the cluster has it."""
        with self.database.write(number) as db:
            found = self._find(db, number, ticket)
            if found is None or (row := found[0]).data["cluster"]["sent"]:  # a worker was quicker
                return True
            if error is not None:
                _fail(db, row, error)
                return False
            row.data["cluster"]["sent"] = True
            db.execute("UPDATE runs SET driver = NULL, data = ? WHERE number = ?", (dumps(row.data), number))
            return True

    @repeated
    def take(self, number: int, ticket: str, turn: list[int]) -> Taken | Parked | None:
        """Become the run's driver, by force, if it has anything to do. `None` if it never will for this ticket."""
        me = self.database.driver()
        with self.database.write(number) as db:
            if (found := self._find(db, number, ticket)) is None:
                return None
            row, owner, driver, cancel = found
            place = row.data["cluster"]
            if turn < place.get("turn", turn):
                return Parked(0)
            if cancel:
                end(db, row, "cancelled", "cancelled", "cancelled")
                return None
            if row.status == "paused" and driver is None and not is_answered(db, row):
                deadline = _earliest_deadline(db, row)
                if deadline is None or deadline > time.time():
                    return Parked(deadline)
            if "turn" in place:  # else its starter has counted this drive already
                row.attempt += 1
                place["deaths"] = 0 if driver is None else place.get("deaths", 0) + 1
            if place.get("deaths", 0) >= MAX_DEATHS:
                why = f"{MAX_DEATHS} workers in a row died or froze on this run. See their logs, then resume it."
                row.attempt -= 1
                _fail(db, row, LimitError(why))
                return None
            row.status = "running"
            place.update(sent=True, turn=turn, since=place.get("since", row.attempt))
            db.execute(
                "UPDATE runs SET status = 'running', attempt = ?, driver = ?, signals = 0, updated = ?, data = ? "
                "WHERE number = ?",
                (row.attempt, me, time.time(), dumps(row.data), number),
            )
            (definition,) = db.execute("SELECT data FROM definitions WHERE run = ?", (number,)).fetchone()
        return Taken(row, owner, loads(definition))

    @repeated
    def refuse(self, taken: RunRow, error: Exception) -> None:
        """Fail a run that was taken up and can't be started."""
        with self.database.write(taken.number) as db:
            found = self._find(db, taken.number, taken.data["cluster"]["ticket"])
            if found is not None and found[0].attempt == taken.attempt:
                _fail(db, found[0], error)

    @repeated
    def wakes(self, queue: str) -> list[tuple[int, str]]:
        with self.database.read() as db:
            sql = "SELECT number, ticket FROM wakes WHERE queue = ? ORDER BY number LIMIT 100"
            return db.execute(sql, (queue,)).fetchall()

    @repeated
    def woken(self, numbers: Sequence[int]) -> None:
        with self.database.write() as db:
            db.execute(f"DELETE FROM wakes WHERE number IN ({','.join('?' * len(numbers))})", numbers)


def _fail(db: Transaction, row: RunRow, error: Exception) -> None:
    row.data["raised"] = pack_raised(error)
    end(db, row, "failed", error_text(error), "exception")


def _earliest_deadline(db: Transaction, row: RunRow) -> float | None:
    sql = "SELECT data FROM jobs WHERE run = ? AND attempt = ? AND kind = 'sleep' AND status = 'running'"
    timers = db.execute(sql, (row.number, row.attempt)).fetchall()
    return min((loads(data)["deadline"] for (data,) in timers), default=None)
