"""The rows that an attempt may be served from.

Those that its own run and the run that it reuses had are read ahead. A request that they lack is searched for in older
runs, off the event loop. Before it refers to a run's rows, a run lists that one in `sources`, and `prune` keeps them.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, TypeVar, TypeVarTuple

import anyio

from subflows.core.details import AgentDetails
from subflows.core.errors import UsageError
from subflows.core.fingerprints import stored_forms
from subflows.core.jobs.replay import Replay
from subflows.core.jobs.states import Failure
from subflows.core.jobs.tree import Job, Run
from subflows.core.kinds import KINDS
from subflows.core.rows import FORCED, JobRow
from subflows.core.scheduling.tasks import Signal
from subflows.store.database import Transaction, chunks, marks, repeated, select_among
from subflows.store.format import codec
from subflows.store.format.job_rows import KEYS, has_key, hash_of, ids_of, item_paths_of, read_jobs
from subflows.store.format.lineages import SERIALS, Finder, Lineage
from subflows.store.format.tables import Tables
from subflows.store.reading.snapshots import RunSnapshot

T = TypeVar("T")
Args = TypeVarTuple("Args")

READ_AT_ONCE = 5000
"""Rows. With no more than this, the items of maps are read at the start too, and not as they come."""

_MOST_SOURCES = 8
"""Of the runs that the reused run refers to, how many are read ahead for a map's items. The rest are searched."""

_REFERRED = "SELECT source FROM jobs WHERE id BETWEEN ? AND ? AND source < ?"
_REFERS = has_key("served.key", f"(jobs.id & {KEYS - 1}) - {2 * KEYS}")
_IS_REFERRED = f"EXISTS (SELECT 1 FROM jobs AS served WHERE served.run = ? AND {_REFERS} AND served.source = jobs.id)"
"""By the run with this number. It spells out `reference_key`."""


class Threads(Protocol):
    """An `AsyncStore`."""

    async def read(self, function: Callable[[*Args], T], /, *args: *Args) -> T: ...

    async def write(self, function: Callable[[*Args], T], /, *args: *Args) -> T: ...


def add_parent(db: Transaction, run: int, parent: Lineage) -> None:
    """List the run that a new one reuses among its sources, with those whose rows it was served."""
    _add_source(db, run, parent.run)
    if parent.reach:
        lowest, highest = ids_of(parent.run)
        sql = f"INSERT INTO sources SELECT DISTINCT ?, source / {SERIALS} FROM ({_REFERRED}) AS served"
        db.execute(sql, (run, lowest, highest, lowest))


def _add_source(db: Transaction, run: int, source: int) -> None:
    db.execute("INSERT INTO sources VALUES (?, ?) ON CONFLICT DO NOTHING", (run, source))
    inherited = "SELECT ?, name, sha256, data, 1 FROM artifacts WHERE run = ? AND inherited = 1"
    db.execute(f"INSERT INTO artifacts {inherited} ON CONFLICT DO NOTHING", (run, source))


class StoredReplay(Replay[Job]):
    """Making one blocks. It reads a conversation only where the job will need it.

    A cluster makes many attempts of a run. `rerun` forces each job once, in whichever attempt comes to it.
    """

    def __init__(
        self,
        tables: Tables,
        stored: RunSnapshot,
        lineage: Lineage,
        rerun: Sequence[str],
        threads: Threads,
        *,
        is_dry: bool = False,
    ) -> None:
        super().__init__((), {}, rerun)
        self.last_rank = stored.summary.last_rank
        self.reuse = stored.summary.reuse
        self.completed_in = 0 if is_dry else stored.summary.completed_in
        self.has_older_runs = bool(lineage.reach)
        self._tables = tables
        self._threads = threads
        self._stored = stored
        self._lineage = lineage
        self._is_dry = is_dry
        self._run = stored.number
        self._since = stored.summary.lease and stored.summary.lease.since
        self._finished: set[str] = set()  # the paths of effects that have happened in this run
        self._fetched: dict[str, list[str]] = {}
        self._has_everything = False
        self._sources = set(stored.sources)
        self._kin = {self._run}  # those of its family, among the runs that it has rows of
        self._layers: list[tuple[int, list[int]]] = []  # a run, and those whose rows it refers to; the last one counts
        self._finder = Finder(lineage)
        self._searching: dict[Job, JobRow | None] = {}
        self._wanted: set[Job] = set()
        self._search_done: Signal | None = None
        self._search_scope: anyio.CancelScope | None = None
        self._add(self._first_rows())

    # Reading ahead

    @repeated
    def _first_rows(self) -> list[tuple[int, JobRow]]:
        with self._tables.database.read() as db:
            parent = self._lineage.parent if self._lineage.parent in self._sources else None
            near = [] if parent is None else [*self._most_referred(db, parent), parent]
            self._layers = [] if parent is None else [(parent, near[:-1])]
            has_rows = self._stored.summary.first_serial or self._is_dry
            self._layers += [(self._run, sorted(self._sources))] if has_rows else []
            self._kin |= self._of_family(db, self._sources)
            self.winners = _winners(db, [*near, self._run])
            self._has_everything = self._is_small(db)
            if not self._has_everything:
                return self._layered(db, f"jobs.key < 0 AND jobs.key > -{KEYS}", [])
            rows = []
            for run, _ in self._layers:
                lowest, highest = ids_of(run)
                served = self._rows(db, f"jobs.id IN ({_REFERRED})", [lowest, highest, lowest])
                own = self._rows(db, "jobs.id BETWEEN ? AND ? AND jobs.source IS NULL", [lowest, highest])
                rows += [(run, row) for row in served if _run_of(row) in self._sources] + [(run, row) for row in own]
            return rows

    def _most_referred(self, db: Transaction, parent: int) -> list[int]:
        others = self._sources - {parent}
        if len(others) > _MOST_SOURCES:
            lowest, highest = ids_of(parent)
            sql = f"SELECT source / {SERIALS} FROM ({_REFERRED}) AS served GROUP BY 1 ORDER BY count(*) DESC LIMIT ?"
            others &= {run for (run,) in db.execute(sql, (lowest, highest, lowest, _MOST_SOURCES)).fetchall()}
        return sorted(others)

    def _of_family(self, db: Transaction, runs: Iterable[int]) -> set[int]:
        sql = "SELECT run FROM lineages WHERE family = ? AND run IN ({})"
        return {run for (run,) in select_among(db, sql, list(runs), self._lineage.family)}

    def _is_small(self, db: Transaction) -> bool:
        room = READ_AT_ONCE
        for run, _ in self._layers:
            sql = "SELECT count(*) FROM (SELECT 1 FROM jobs WHERE id BETWEEN ? AND ? LIMIT ?) AS some_jobs"
            room -= db.execute(sql, (*ids_of(run), room + 1)).fetchone()[0]
            if room < 0:
                return False
        return True

    @repeated
    def _item_rows(self, items: Sequence[str]) -> list[tuple[int, JobRow]]:
        rows = []
        with self._tables.database.read() as db:
            for keys in chunks(sorted(set(map(hash_of, items)))):
                rows += self._layered(db, f"jobs.key > 0 AND jobs.key IN ({marks(len(keys))})", keys)
        return rows

    def _layered(self, db: Transaction, where: str, parameters: Sequence[Any]) -> list[tuple[int, JobRow]]:
        """Each row with the run that had it."""
        rows = []
        for run, sources in self._layers:
            among = ",".join(map(str, [run, *sources]))
            had = f"jobs.run IN ({among}) AND (jobs.run = ? OR {_IS_REFERRED})"
            rows += [(run, row) for row in self._rows(db, f"{where} AND {had}", [*parameters, run, run])]
        return rows

    def _rows(self, db: Transaction, where: str, parameters: Sequence[Any]) -> list[JobRow]:
        rows = []
        for row in read_jobs(db, where, parameters):
            if _run_of(row) != self._run:
                if KINDS[row.kind].only_waits:
                    continue
                row.attempt = 0
            rows.append(row)
        agents = [row for row in rows if KINDS[row.kind].calls_model]
        latest = {(row.path, row.fingerprint, _never_began(row)): row for row in agents}.values()
        needed = {row.id: row for row in latest if _needs_conversation(row)}
        for ids in chunks(list(needed)):
            for whole in read_jobs(db, f"jobs.id IN ({marks(len(ids))})", ids, conversations=True):
                AgentDetails.of(needed[whole.id]).messages = whole.details.messages
        return rows

    def _add(self, rows: list[tuple[int, JobRow]]) -> None:
        """They come oldest first. Each path's are kept newest first, one for each fingerprint."""
        for run, row in rows:
            known = self.rows.get(row.path)
            if run == self._run and not row.attempt:
                self.borrowed.add(row.path)
            if run == self._run and KINDS[row.kind].calls_function:
                if row.status == "completed":
                    self._finished.add(row.path)
                elif row.started_at is not None or row.reason == FORCED:
                    self._finished.discard(row.path)
                elif row.path in self._finished:  # it never began, so it changed nothing
                    continue
            if known and _never_began(row) and any(_is_unfinished_try(each, row.fingerprint) for each in known):
                continue  # it may have been stopped during its search, before it had that row's turns
            others = [each for each in known if each.fingerprint != row.fingerprint] if known else ()
            self.rows[row.path] = [row, *others]
            self.last_rank = max(self.last_rank, row.rank)
            if self.rerun and self._since and row.attempt >= self._since and not KINDS[row.kind].has_jobs:
                self._redone.add(row.path)

    async def fetch(self, items: Sequence[str]) -> None:
        if self._has_everything or not items:
            return
        wanted = set(items)
        rows = []
        for run, row in await self._threads.read(self._item_rows, items):
            item = next(filter(wanted.__contains__, item_paths_of(row.path)), None)
            if item is not None:  # else its item only has the same hash
                self._fetched.setdefault(item, []).append(row.path)
                rows.append((run, row))
        self._add(rows)

    def forget(self, item: str) -> None:
        for path in self._fetched.pop(item, ()):
            self.rows.pop(path, None)
            self._finished.discard(path)

    # Searching older runs

    def search(self, job: Job, row: JobRow | None) -> None:
        """The job is held back meanwhile. Those that start together are searched for together."""
        self._searching[job] = row
        self.held[job] = None
        if self._search_done is None:
            self._start_search(job.run)

    def _start_search(self, run: Run) -> None:
        done = self._search_done = run.tasks.signal()
        scope = self._search_scope = run.tasks.scope()

        async def search() -> None:
            try:
                with scope:
                    await self._search(run)
            except Exception as error:
                run.fail(error)
            finally:
                self._search_done = None
                done.set()
            if self._searching and run.root.failure is None and run.root.ending is None:
                self._start_search(run)

        run.tasks.spawn(search, contextvars.Context(), done.set)

    async def _search(self, run: Run) -> None:
        jobs = list(self._searching)
        requests = [(codec.key(job.path), list(stored_forms(job.fingerprint()))) for job in jobs]
        ids, rows = await self._threads.read(self._find, requests)
        if rows is None:
            rows = await self._meet(run, ids)
        found = sorted(zip(jobs, map(rows.get, ids), strict=True), key=_stored_order)
        served = self._served
        for job, older in found:
            row = self._searching.pop(job)
            del self.held[job]
            if job.ending is None:
                self.take_up(job, self.choose(job, row, older))
        wanted = self._wanted.intersection(jobs)
        self._wanted -= wanted
        if self._served == served:  # else they may be the losers of a race
            self.release(filter(wanted.__contains__, jobs))

    @repeated
    def _find(self, requests: list[tuple[str, list[str]]]) -> tuple[list[int], dict[int, JobRow] | None]:
        """The id of each one's row or 0, and those rows, unless one is of a run that is no source yet."""
        with self._tables.database.read() as db:
            ids = [0 if hit is None else hit.id for hit in self._finder.find(db, requests)]
            return ids, None if self._unmet(ids) else self._rows_with(db, ids)

    def _unmet(self, ids: Iterable[int]) -> list[int]:
        """Newest first."""
        return sorted({id // SERIALS for id in ids if id} - self._sources - {self._run}, reverse=True)

    def _rows_with(self, db: Transaction, ids: Collection[int]) -> dict[int, JobRow]:
        rows = []
        for some in chunks(list(filter(None, ids))):
            rows += self._rows(db, f"jobs.id IN ({marks(len(some))})", some)
        return {row.id: row for row in rows if row.id is not None and _has_its_artifacts(db, row)}

    async def _meet(self, run: Run, ids: list[int]) -> dict[int, JobRow]:
        """Make these rows' runs sources, and only then read the rows. One that was pruned meanwhile is left out."""
        sources = self._unmet(ids)

        @repeated
        def add() -> None:
            with self._tables.database.write() as db:
                for source in sources:
                    _add_source(db, self._run, source)

        def read() -> tuple[dict[int, JobRow], dict[str, str], dict[str, dict[str, Any]]]:
            with self._tables.database.read() as db:
                self._kin |= self._of_family(db, sources)
                rows, winners = self._rows_with(db, ids), _winners(db, sources[::-1])
            return rows, winners, self._stored.read_artifacts()

        if not self._is_dry and run.root.ending is None:
            await self._threads.write(add)
        found, winners, artifacts = await self._threads.read(read)
        self._sources.update(sources)
        self.winners = winners | self.winners
        run.artifacts.inherit(artifacts)
        return found

    def close(self) -> None:
        super().close()
        if self._search_scope is not None:  # or the search would outlive its run
            self._search_scope.cancel()

    async def searched(self) -> None:
        for job in list(self._searching):
            while job in self._searching and self._search_done is not None:
                await self._search_done.wait()

    def release(self, jobs: Iterable[Job]) -> None:
        if self._searching:
            jobs = list(jobs)
            self._wanted.update(job for job in jobs if job in self._searching)
            jobs = [job for job in jobs if job not in self._searching]
        super().release(jobs)

    # Serving

    def take_up(self, job: Job, row: JobRow | None) -> None:
        if row is not None and job.run.journal is not None:
            job.run.journal.note_source(job, row, is_foreign=_run_of(row) not in self._kin)
        super().take_up(job, row)

    def run_again(self, job: Job, row: JobRow | None) -> None:
        if self.completed_in and job.path in self._finished and job.reason != FORCED and not job.may_repeat:
            job.run.root.give_up(Failure.of(_would_repeat(job)))
        else:
            super().run_again(job, row)

    def starts_afresh(self, subflow: Job, row: JobRow) -> bool:
        has_done_so = bool(self._since and row.attempt >= self._since)
        return not has_done_so and super().starts_afresh(subflow, row)


def _would_repeat(job: Job) -> UsageError:
    return UsageError(
        f"{job.kind} {job.path!r} has finished in this run, and would now run a second time ({job.reason}). It was not "
        f"run, and every result is kept. To allow it, resume {job.run.id} with rerun=[{job.path!r}], or with --rerun "
        "on the command line. If it is always safe to repeat, declare it once=False."
    )


def _never_began(row: JobRow) -> bool:
    is_untried = row.started_at is None and row.status in ("queued", "cancelled") and row.reason != FORCED
    return is_untried and KINDS[row.kind].calls_model


def _is_unfinished_try(row: JobRow, fingerprint: str) -> bool:
    return row.fingerprint == fingerprint and row.status != "completed" and row.started_at is not None


def _needs_conversation(row: JobRow) -> bool:
    """Another run's agent with a footprint gets a full row of its own, which a resume then serves unchecked."""
    details = row.details
    return row.status != "completed" or details.has_effects or (details.footprint is not None and not row.attempt)


def _has_its_artifacts(db: Transaction, row: JobRow) -> bool:
    """A pruned run's row may outlast them."""
    return all(db.execute("SELECT 1 FROM blobs WHERE sha256 = ?", (a["sha256"],)).fetchall() for a in row.artifacts)


def _winners(db: Transaction, runs: Sequence[int]) -> dict[str, str]:
    """The path that won each race, in the last of these runs that had it."""
    sql = "SELECT race, winner FROM races WHERE run = ?"
    return {race: codec.loads(winner) for run in runs for race, winner in db.execute(sql, (run,)).fetchall()}


def _stored_order(found: tuple[Job, JobRow | None]) -> tuple[bool, int]:
    """Stored results come first, in the order in which they settled."""
    job, row = found
    return (False, row.rank) if row is not None and row.rank else (True, job.order)


def _run_of(row: JobRow) -> int:
    assert row.id is not None
    return row.id // SERIALS
