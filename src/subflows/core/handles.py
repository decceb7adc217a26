"""Handles, and the ways to wait on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from anyio.lowlevel import checkpoint

from subflows.core.errors import UsageError
from subflows.core.flows import Flow, current_subflow
from subflows.core.jobs import Job
from subflows.core.results import Result

if TYPE_CHECKING:
    from subflows.core.runs import Run
    from subflows.core.tasks import Signal

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """A started job, made by a `Context`. Await it for its `Result`, as often as you like.

    Cancelling a task that awaits a handle never cancels the job.
    """

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def path(self) -> str:
        return self._job.path

    @property
    def result(self) -> Result[T_co] | None:
        """The result, or `None` while the job is unsettled."""
        return self._job.result

    def cancel(self) -> None:
        """Stop the job. Does nothing to one that has settled."""
        self._job.run.tasks.on_loop(self._job.cancel)

    def __await__(self) -> Generator[Any, Any, Result[T_co]]:
        return result_of(self._job).__await__()

    def __repr__(self) -> str:
        return f"<Handle {self.path!r} {self._job.status}>"


def gather(run: Run, handles: Handle[T] | Iterable[Handle[T]]) -> list[Handle[T]]:
    """The handles as a list, checked."""
    found = list(handles) if isinstance(handles, Iterable) and not isinstance(handles, str) else [handles]
    for handle in found:
        if not isinstance(handle, Handle):
            hint = " For a dict of handles, pass its .values()." if isinstance(handles, dict) else ""
            raise UsageError(f"expected handles, as ctx.agent returns them; got {type(handle).__name__}.{hint}")
        if handle._job.run is not run:
            raise UsageError(f"handle {handle.path!r} belongs to another run ({handle._job.run.id}), not to {run.id}.")
    return found


async def next_settled(jobs: Sequence[Job]) -> Job:
    """Wait for one of these unsettled jobs."""
    woken = jobs[0].run.tasks.signal()
    settled: list[Job] = []

    def watcher(job: Job) -> None:
        settled.append(job)
        woken.set()

    for job in jobs:
        job.watch(watcher)
    waiter = _outsider(jobs[0].run, jobs[0].parent)
    try:
        await (woken.wait() if waiter is None else _wait_outside(waiter, woken))
    finally:
        for job in jobs:
            job.unwatch(watcher)
    return settled[0]


def _outsider(run: Run, starter: Flow | None) -> Flow | None:
    """The calling subflow, unless it is the one that started what it waits for."""
    caller = current_subflow.get()
    if caller is None or caller[0] is not run.token:
        return None
    flow = run.jobs[caller[1]]
    return flow if flow is not starter and isinstance(flow, Flow) else None


async def _wait_outside(flow: Flow, woken: Signal) -> None:
    flow.wait_outside(1)
    try:
        await woken.wait()
    finally:
        flow.wait_outside(-1)


async def pass_turn(run: Run) -> None:
    run.activity.stirs += 1
    await checkpoint()


def want(run: Run, jobs: Iterable[Job]) -> None:
    if run.replay is not None and run.replay.held:
        run.replay.release(jobs)


async def result_of(job: Job) -> Result[Any]:
    want(job.run, (job,))
    if job.result is None:
        await next_settled((job,))
    else:
        await pass_turn(job.run)
    assert job.result is not None
    return job.result


async def wait_all(run: Run, handles: list[Handle[T]]) -> list[Result[T]]:
    want(run, (handle._job for handle in handles))
    await pass_turn(run)
    for handle in reversed(handles):  # jobs mostly settle in order, so this mostly wakes once
        if handle._job.result is None:
            await next_settled((handle._job,))
    return [handle._job.result for handle in handles]  # type: ignore[misc]


async def wait_first(run: Run, handles: list[Handle[T]]) -> tuple[Result[T] | None, list[Handle[T]]]:
    jobs = [handle._job for handle in handles]
    race = run.name_race(jobs)
    earlier = None if run.replay is None else run.replay.winners.get(race)
    winner = next((job for job in jobs if job.path == earlier and job.reused), None) if earlier else None
    if winner is None or not (await result_of(winner)).ok:
        winner = next((job for job in jobs if job.result is not None), None)
        if winner is None and jobs:
            want(run, jobs)
            winner = next((job for job in jobs if job.result is not None), None) or await next_settled(jobs)
        else:
            await pass_turn(run)
    if winner is None:
        return None, []
    run.choose(race, winner)
    return winner.result, [handle for handle in handles if handle._job is not winner]


class Completions(Generic[T]):
    """Results in the order of settling, stored ones first.

    Not a generator, so that leaving the loop early needs no clean-up.
    """

    def __init__(self, run: Run, handles: list[Handle[T]]) -> None:
        jobs = dict.fromkeys(handle._job for handle in handles)
        self._run = run
        self._left = len(jobs)
        known = [job for job in jobs if job.result is not None or job.reused]
        self._ready = deque(sorted(known, key=lambda job: job.rank))
        self._open = [job for job in jobs if job.result is None and not job.reused]
        self._woken: Signal | None = None
        arrive = self._arrive
        for job in self._open:
            job.watch(arrive)

    def _arrive(self, job: Job) -> None:
        self._ready.append(job)
        if self._woken is not None:
            self._woken.set()
            self._woken = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result[T]:
        if self._ready:
            await pass_turn(self._run)
        while self._left:
            if self._ready and (result := self._ready[0].result) is not None:
                self._left -= 1
                self._ready.popleft()
                return result
            if self._ready:  # a subflow that is being replayed keeps its place
                await next_settled((self._ready[0],))
            elif self._open:
                want(self._run, self._open)
                self._open = []
            else:
                self._woken = self._woken or self._run.tasks.signal()
                waiter = _outsider(self._run, None)
                await (self._woken.wait() if waiter is None else _wait_outside(waiter, self._woken))
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._left = 0
