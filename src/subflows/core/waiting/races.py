"""`ctx.wait(handles, "first")`.

A loop passes what remains of one race to the next. That is recognised, and the `Race` goes on, so each result costs
one comparison and one copy of the list, and no Python code runs for the handles that are still in it.
"""

from __future__ import annotations

import bisect
import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable
from typing import Any

from subflows.core.jobs.states import JobState
from subflows.core.jobs.tree import Job, Run, calling_flow
from subflows.core.results import Result
from subflows.core.scheduling.pauses import Wakeup
from subflows.core.waiting.handles import Handle, job_of, listed, pass_turn, result_of, want

_SMALLEST_KEPT = 16  # a smaller race is quick to set up again
_MOST_KEPT = 16  # each holds its jobs in memory, and no race knows whether its loop has ended


class Race:
    """Jobs that are waited for together, and lose one member with each win. One task uses it at a time."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.handles: list[Handle[Any]] = []
        self._places: list[int] = []  # of each handle: they rise, and stay the same when others leave
        self._next_place = 0
        self._jobs: dict[Job, list[int]] = {}  # the places of each, since a handle may be given twice
        self._settled: list[tuple[int, Job]] = []  # a heap by place, in which past winners may linger
        self._sum = 0  # of the paths' hashes, so it doesn't depend on their order
        self._wakeup: Wakeup | None = None
        self._woken_by: Job | None = None

    def extend(self, handles: Iterable[Handle[Any]]) -> None:
        for handle in handles:
            job, place = job_of(handle), self._next_place
            self._next_place += 1
            self.handles.append(handle)
            self._places.append(place)
            self._sum += _hash(job.path)
            if job in self._jobs:
                self._jobs[job].append(place)
                continue
            self._jobs[job] = [place]
            if job.result is None:
                job.watch(self._arrive)
            else:
                self._arrive(job)

    def close(self) -> None:
        for job in self._jobs:
            job.unwatch(self._arrive)

    async def decide(self) -> Job:
        """Wait for the winner, record it, and take it out of the race."""
        run = self.run
        among = _name_of(self._sum)
        counts = run.local(_Races).counts
        counts[among] += 1
        name = f"{among}.{counts[among]}"  # the same in every attempt of the run
        winner = await self._earlier_winner(name) or await self._first_to_settle()
        self._record(name, winner)
        for place in self._jobs.pop(winner):
            index = bisect.bisect_left(self._places, place)
            del self.handles[index], self._places[index]
            self._sum -= _hash(winner.path)
        return winner

    def _record(self, name: str, winner: Job) -> None:
        run = self.run
        winners, counts = run.job_table.winners, run.local(_Races).counts
        winners[name] = winner.path
        if run.journal is not None:
            run.journal.choose(name, winner.path)

        def forget() -> None:
            winners.pop(name, None)
            counts.pop(name.rpartition(".")[0], None)

        if winner.item is not None:
            winner.item.on_release(forget)

    async def _earlier_winner(self, name: str) -> Job | None:
        """The job that won this race in an earlier attempt, if it is served and completes again."""
        replay = self.run.replay
        if replay is None:
            return None
        await replay.searched()
        path = replay.winners.get(name)
        winner = None if path is None else self.run.jobs.get(path)
        if winner is None or winner not in self._jobs or not (winner.reused or winner.state is JobState.LOADING):
            return None
        return winner if (await result_of(winner)).ok else None

    async def _first_to_settle(self) -> Job:
        """Of those that have settled already, the first in the list wins."""
        if (settled := self._first_settled()) is not None:
            await pass_turn(self.run)
            return settled
        want(self.run, self._jobs)
        return self._first_settled() or await self._next_settled()

    def _first_settled(self) -> Job | None:
        while self._settled:
            place, job = self._settled[0]
            if job in self._jobs and self._jobs[job][0] == place:
                return job
            heapq.heappop(self._settled)
        return None

    async def _next_settled(self) -> Job:
        wakeup = self._wakeup = Wakeup(self.run.tasks)
        await wakeup.wait(calling_flow(self.run))
        assert self._woken_by is not None
        return self._woken_by

    def _arrive(self, job: Job) -> None:
        heapq.heappush(self._settled, (self._jobs[job][0], job))
        if self._wakeup is not None:
            wakeup, self._wakeup, self._woken_by = self._wakeup, None, job
            wakeup.set()


class _Races:
    """A run's races that may go on, by their first handle. The one that was used last is last."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # how often each set of jobs has raced
        self._kept: dict[Handle[Any], Race] = {}

    def take(self, run: Run, given: Any) -> Race:
        """The race that these handles continue, perhaps with more at the end, or else a new one."""
        handles = _as_list(run, given)
        race = self._kept.pop(handles[0], None) if handles and isinstance(handles[0], Handle) else None
        if race is not None and not _starts_with(handles, race.handles):
            race.close()
            race = None
        race = race or Race(run)
        try:
            race.extend(listed(run, handles[len(race.handles) :]))
        except BaseException:
            race.close()
            raise
        return race

    def put_back(self, race: Race) -> None:
        if len(race.handles) < _SMALLEST_KEPT or race.handles[0] in self._kept:
            race.close()
            return
        self._kept[race.handles[0]] = race
        if len(self._kept) > _MOST_KEPT:
            self._kept.pop(next(iter(self._kept))).close()


async def wait_first(run: Run, given: Any) -> tuple[Result[Any] | None, list[Handle[Any]]]:
    races = run.local(_Races)
    race = races.take(run, given)
    if not race.handles:
        await pass_turn(run)
        return None, []
    try:
        winner = await race.decide()
        return winner.result, race.handles.copy()
    finally:
        races.put_back(race)


def _as_list(run: Run, given: Any) -> list[Any]:
    if type(given) is list:
        return given
    if isinstance(given, Iterable) and not isinstance(given, str | dict):
        return list(given)
    return listed(run, given)


def _starts_with(handles: list[Any], start: list[Handle[Any]]) -> bool:
    if len(handles) > len(start):
        handles = handles[: len(start)]
    return handles == start


def race_among(paths: Iterable[str]) -> str:
    """A race's name is this, a dot, and how often these jobs have raced. Stored winners are found by it."""
    return _name_of(sum(map(_hash, paths)))


def _name_of(sum_of_hashes: int) -> str:
    return f"#{sum_of_hashes % 2**96:x}"


def _hash(path: str) -> int:
    return int.from_bytes(hashlib.sha256(path.encode("utf-8", "surrogatepass")).digest()[:12])
