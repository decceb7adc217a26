"""`reuse` without a store: serving a run from the runs that its session has in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from subflows.core.errors import UsageError
from subflows.core.jobs.replay import Replay, is_decisive
from subflows.core.jobs.tree import Job, Run
from subflows.core.kinds import KINDS
from subflows.core.rows import JobRow
from subflows.core.sessions.state import SessionState

_SWEEP_EVERY = 100  # runs

_Request = tuple[str, str]
"""A path and a fingerprint."""


@dataclass(slots=True, eq=False)
class _Kept:
    id: str
    serial: int
    bit: int
    ancestors: int
    """It and the runs that it may be served from."""
    requests: list[_Request] = field(default_factory=list)


class RecentRuns:
    """A session's latest runs. A set of them is an int with a bit for each, so passing one on copies almost nothing.

    A run's rows are indexed when another may first be served from them. A run that has left the session frees its bit.
    """

    def __init__(self, session: SessionState) -> None:
        self._session = session
        self.count = 0
        self._taken = self._unindexed = 0
        self._by_id: dict[str, _Kept] = {}
        self._by_bit: dict[int, _Kept] = {}
        self._by_origin: dict[str, int] = {}
        self._rows: dict[_Request, dict[_Kept, JobRow]] = {}

    def add(self, run: Run, origins: Iterable[str]) -> None:
        bit = ~self._taken & (self._taken + 1)  # the lowest that is free
        reached = run.replay.among if isinstance(run.replay, MemoryReplay) else 0
        self._by_id[run.id] = self._by_bit[bit] = _Kept(run.id, self.count, bit, reached | bit)
        self._taken |= bit
        self._unindexed |= bit
        for key in origins:
            self._by_origin[key] = self._by_origin.get(key, 0) | bit
        self.count += 1
        if self.count % _SWEEP_EVERY == 0:
            self._sweep()

    def _sweep(self) -> None:
        for kept in [kept for id, kept in self._by_id.items() if id not in self._session.runs]:
            del self._by_id[kept.id], self._by_bit[kept.bit]
            self._taken ^= kept.bit
            for request in kept.requests:
                del self._rows[request][kept]
                if not self._rows[request]:
                    del self._rows[request]
        for kept in self._by_id.values():
            kept.ancestors &= self._taken
        self._unindexed &= self._taken
        self._by_origin = {key: runs & self._taken for key, runs in self._by_origin.items() if runs & self._taken}

    def replay(self, parent: Run, rerun: Sequence[str], latest: Iterable[str]) -> Replay[Job]:
        """`latest` are the keys of the workflow whose every run counts."""
        if parent.job_table.has_lost_results:
            raise UsageError(
                f"can't reuse {parent.id}: its map's finished items have left memory, and would be paid for again. "
                "Leave reuse= out, unless the host gives the session a store."
            )
        kept = self._by_id[parent.id]
        among = kept.ancestors
        for key in latest:
            among |= self._by_origin.get(key, 0)
        for bit in _bits_of(among & self._unindexed & ~kept.bit):
            self._index(self._by_bit[bit])
        return MemoryReplay(self, among, self._index(kept), dict(parent.job_table.winners), rerun)

    def _index(self, kept: _Kept) -> list[JobRow]:
        run = self._session.runs.get(kept.id)
        if not isinstance(run, Run):
            return []
        rows = [job.row(0) for job in run.jobs.values() if not KINDS[job.kind].only_waits]
        for row in rows:
            if KINDS[row.kind].is_reusable:
                known = self._rows.setdefault((row.path, row.fingerprint), {})
                if kept not in known:
                    kept.requests.append((row.path, row.fingerprint))
                known[kept] = row
        if run.done.is_set():
            self._unindexed &= ~kept.bit
        return rows

    def find(self, job: Job, among: int, before: int) -> tuple[JobRow, Run] | None:
        """The newest decisive row if that completed, else the newest. A run from `before` on may have a freed bit."""
        rows = self._rows.get((job.path, job.fingerprint()), {})
        runs = [kept for kept in rows if kept.bit & among and kept.serial < before and kept.id in self._session.runs]
        if not runs:
            return None
        runs.sort(key=lambda kept: -kept.serial)
        decisive = next((kept for kept in runs if is_decisive(rows[kept].status, rows[kept].reason)), runs[0])
        chosen = decisive if rows[decisive].status == "completed" else runs[0]
        return rows[chosen], self._session.find_local(chosen.id)


class MemoryReplay(Replay[Job]):
    def __init__(
        self, recent: RecentRuns, among: int, rows: list[JobRow], winners: dict[str, str], rerun: Sequence[str]
    ) -> None:
        super().__init__(rows, winners, rerun)
        self.has_older_runs = among.bit_count() > 1
        self.among = among
        self._recent = recent
        self._before = recent.count
        self._met: set[str] = set()

    def search(self, job: Job, row: JobRow | None) -> None:
        older = None
        if (found := self._recent.find(job, self.among, self._before)) is not None:
            older, run = found
            if run.id not in self._met:
                self._met.add(run.id)
                self.winners = run.job_table.winners | self.winners
        self.take_up(job, self.choose(job, row, older))


def _bits_of(runs: int) -> Iterator[int]:
    while runs:
        lowest = runs & -runs
        yield lowest
        runs ^= lowest
