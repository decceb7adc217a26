"""The rows that an attempt may be served from: those of its own run, and of the runs that it reuses."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from subflows.core.jobs import Job
from subflows.core.journal import JobRow
from subflows.core.replay import Replay
from subflows.store.database import Transaction, chunks, marks, repeated
from subflows.store.job_rows import IN_LINEAGE, KEYS, SERIALS, JobWriting, hash_of, ids_of, origin_of, read_jobs
from subflows.store.snapshots import RunSnapshot
from subflows.store.tables import Tables

READ_AT_ONCE = 5000
"""Rows. With no more than this, the items of maps are read at the start too, and not as they come."""

Read = Callable[..., Awaitable[Any]]


class StoredReplay(Replay):
    """Making one blocks. It reads a conversation only where the job will need it.

    A cluster makes many attempts of a run. `rerun` forces each job once, in whichever attempt comes to it.
    """

    def __init__(self, tables: Tables, stored: RunSnapshot, rerun: Sequence[str], read: Read) -> None:
        super().__init__((), stored.winners(), rerun)
        self.last_rank = stored.summary.last_rank
        self.reuse = stored.summary.reuse
        self._tables = tables
        self._read = read
        self._run = stored.number
        self._runs = [self._run, *stored.sources]
        self._since = stored.summary.lease and stored.summary.lease.since
        self._redone: set[str] = set()
        self._fetched: dict[str, list[str]] = {}
        self._has_everything = False
        self._add(self._first_rows())

    @repeated
    def _first_rows(self) -> list[JobRow]:
        with self._tables.database.read() as db:
            self._has_everything = self._is_small(db)
            rows = []
            for run in self._runs:
                if self._has_everything:
                    rows += self._rows(db, "jobs.id BETWEEN ? AND ? AND jobs.source IS NULL", ids_of(run))
                else:
                    rows += self._rows(db, f"jobs.run = ? AND jobs.key < 0 AND jobs.key > -{KEYS}", [run])
            return rows

    def _is_small(self, db: Transaction) -> bool:
        room = READ_AT_ONCE
        for run in self._runs:
            sql = "SELECT count(*) FROM (SELECT 1 FROM jobs WHERE id BETWEEN ? AND ? LIMIT ?) AS some_jobs"
            room -= db.execute(sql, (*ids_of(run), room + 1)).fetchone()[0]
            if room < 0:
                return False
        return True

    @repeated
    def _item_rows(self, items: Sequence[str]) -> list[JobRow]:
        rows = []
        with self._tables.database.read() as db:
            for keys in chunks(sorted(set(map(hash_of, items)))):
                where = f"jobs.key > 0 AND jobs.key IN ({marks(len(keys))}) AND {IN_LINEAGE}"
                rows += self._rows(db, where, [*keys, self._run, self._run])
        return rows

    def _rows(self, db: Transaction, where: str, parameters: Sequence[Any]) -> list[JobRow]:
        rows = []
        for row in read_jobs(db, where, parameters):
            assert row.id is not None
            if row.id // SERIALS != self._run:
                if row.kind in ("ask", "sleep"):
                    continue
                row.attempt = 0
            rows.append(row)
        rows = list({(row.path, row.fingerprint): row for row in rows}.values())  # the latest of each request
        needed = {row.id: row for row in rows if row.kind == "agent" and _needs_conversation(row)}
        for ids in chunks(list(needed)):
            for whole in read_jobs(db, f"jobs.id IN ({marks(len(ids))})", ids, conversations=True):
                needed[whole.id].messages = whole.messages
        return rows

    def _add(self, rows: list[JobRow]) -> None:
        """Each path's rows are kept newest first, one for each fingerprint."""
        for row in rows:
            known = self.rows.setdefault(row.path, [])
            known.append(row)
            if len(known) > 1:
                known.sort(key=lambda each: each.id or 0)
                known[:] = reversed({each.fingerprint: each for each in known}.values())
            self.last_rank = max(self.last_rank, row.rank)
            if self.rerun and self._since and row.attempt >= self._since and row.kind != "workflow":
                self._redone.add(row.path)

    async def fetch(self, items: Sequence[str]) -> None:
        if self._has_everything or not items:
            return
        wanted = set(items)
        rows = []
        for row in await self._read(self._item_rows, items):
            item = _item_among(row.path, wanted)
            if item is not None:  # else its item only has the same hash
                self._fetched.setdefault(item, []).append(row.path)
                rows.append(row)
        self._add(rows)

    def forget(self, item: str) -> None:
        for path in self._fetched.pop(item, ()):
            self.rows.pop(path, None)

    def look_up(self, job: Job) -> JobRow | None:
        if rows := self.rows.get(job.path):
            same = next(filter(job.matches, rows), None)
            if same is not None:
                job.writing = JobWriting(origin_of(same))
        return super().look_up(job)

    def starts_afresh(self, subflow: Job, row: JobRow) -> bool:
        has_done_so = bool(self._since and row.attempt >= self._since)
        return not has_done_so and super().starts_afresh(subflow, row)

    def forces(self, job: Job) -> bool:
        return job.path not in self._redone and super().forces(job)


def _needs_conversation(row: JobRow) -> bool:
    """Another run's agent with a footprint gets a full row of its own, which a resume then serves unchecked."""
    return row.status != "completed" or row.has_effects or (row.footprint is not None and not row.attempt)


def _item_among(path: str, items: set[str]) -> str | None:
    while path and path not in items:
        path = path.rpartition("/")[0]
    return path or None
