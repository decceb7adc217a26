"""Queries for looking at a run without reading all of it, in SQL that SQLite and PostgreSQL share. All of it blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from subflows.core.journal import JobRow
from subflows.store.database import Database, repeated
from subflows.store.rows import RunRow, loads, unpack

_DRIVE = "FROM jobs WHERE run = ? AND attempt = ?"
_JOB = "SELECT path, request, attempt, position, kind, status, data"
_COMMITS_AT_ONCE = 32


class Views:
    """Jobs are those of a run's latest drive. Every method is for a run that was found by its owner."""

    def __init__(self, database: Database) -> None:
        self.database = database

    @repeated
    def _all(self, sql: str, *parameters: Any) -> list[Any]:
        with self.database.read() as db:
            return db.execute(sql, parameters).fetchall()

    def updated(self, run: RunRow) -> float:
        rows = self._all("SELECT updated FROM runs WHERE number = ?", run.number)
        return float(rows[0][0] if rows else run.data["started_at"])

    def counts(self, run: RunRow) -> list[tuple[str, str, int]]:
        """How many jobs there are of each kind and status."""
        return self._all(f"SELECT kind, status, count(*) {_DRIVE} GROUP BY kind, status", run.number, run.attempt)

    def length(self, run: RunRow) -> int:
        return int(self._all(f"SELECT coalesce(max(position) + 1, 0) {_DRIVE}", run.number, run.attempt)[0][0])

    def is_nested(self, run: RunRow) -> bool:
        return bool(self._all(f"SELECT 1 {_DRIVE} AND kind = 'workflow' LIMIT 1", run.number, run.attempt))

    def index(self, run: RunRow) -> list[tuple[int, str, str, str]]:
        """Each job's position, path, kind and status, in start order. No JSON is read."""
        return self._all(f"SELECT position, path, kind, status {_DRIVE} ORDER BY position", run.number, run.attempt)

    def jobs_at(self, run: RunRow, positions: Sequence[int], conversations: bool = False) -> dict[int, JobRow]:
        if not positions:
            return {}
        among = f"position IN ({','.join('?' * len(positions))})"
        sql = f"{_JOB}, {'messages' if conversations else 'NULL'} {_DRIVE} AND {among}"
        return {row.position: row for row in map(unpack, self._all(sql, run.number, run.attempt, *positions))}

    def events(self, run: RunRow, after: int, types: Sequence[str], limit: int) -> tuple[list[list[Any]], int]:
        """Events of these types (or of any) past the `after`th, each led by its number, and how far that has looked."""
        # The pattern only spares the parsing of commits that can't hold one.
        likely = " OR ".join(["data LIKE ?"] * len(types)) or "1 = 1"
        sql = f"SELECT upto, data FROM events WHERE run = ? AND upto > ? AND ({likely}) ORDER BY upto LIMIT ?"
        patterns = [f'%["{type}",%' for type in types]
        found: list[list[Any]] = []
        while commits := self._all(sql, run.number, after, *patterns, _COMMITS_AT_ONCE):
            for upto, data in commits:
                events = loads(data)
                for number, event in enumerate(events, upto - len(events) + 1):
                    if number > after and (not types or event[0] in types):
                        found.append([number, *event])
                        if len(found) == limit:
                            return found, number
                after = upto
        return found, max(after, run.data["events"])
