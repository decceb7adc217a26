"""Handles, and the ways to wait on them."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from anyio.lowlevel import checkpoint

from subflows.core.errors import UsageError
from subflows.core.jobs.tree import Job, calling_flow
from subflows.core.results import Result, Settled
from subflows.core.scheduling.pauses import Waiter, Wakeup

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Run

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
        """The name that the job was given."""
        return self._job.name

    @property
    def path(self) -> str:
        """Its name, after those of the subflows above it, with `/` between them."""
        return self._job.path

    @property
    def result(self) -> Settled[T_co] | None:
        """The result, or `None` while the job is unsettled."""
        return cast("Settled[T_co] | None", self._job.result)

    def cancel(self) -> None:
        """Stop the job. Does nothing to one that has settled."""
        self._job.run.tasks.on_loop(self._job.cancel)

    def __await__(self) -> Generator[Any, Any, Settled[T_co]]:
        return result_of(self._job).__await__()  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"<Handle {self.path!r} {self._job.status}>"


job_of: Callable[[Handle[Any]], Job] = operator.attrgetter("_job")
"""The job behind a handle. `Handle` is exported, so a public member would be a promise to users."""


def listed(run: Run, handles: Handle[T] | Iterable[Handle[T]]) -> list[Handle[T]]:
    """The handles as a list. Raises unless each is a handle of this run."""
    found = list(handles) if isinstance(handles, Iterable) and not isinstance(handles, str) else [handles]
    for handle in found:
        if not isinstance(handle, Handle):
            hint = " For a dict of handles, pass its .values()." if isinstance(handles, dict) else ""
            raise UsageError(f"expected handles, as ctx.agent returns them; got {type(handle).__name__}.{hint}")
        if (owner := job_of(handle).run) is not run:
            raise UsageError(f"handle {handle.path!r} belongs to another run ({owner.id}), not to {run.id}.")
    return found


async def next_settled(jobs: Sequence[Job], waiter: Waiter | None = None) -> Job:
    """Wait for one of these unsettled jobs. The waiter is the calling flow, unless another is given."""
    run = jobs[0].run
    wakeup = Wakeup(run.tasks)
    settled: list[Job] = []

    def watcher(job: Job) -> None:
        settled.append(job)
        wakeup.set()

    for job in jobs:
        job.watch(watcher)
    try:
        await wakeup.wait(waiter or calling_flow(run))
    finally:
        for job in jobs:
            job.unwatch(watcher)
    return settled[0]


async def pass_turn(run: Run) -> None:
    """Let other tasks run, when there is nothing to wait for."""
    run.activity.note_move()
    await checkpoint()


def want(run: Run, jobs: Iterable[Job]) -> None:
    """Someone waits for these jobs, so the replay may not hold them back any longer."""
    if run.replay is not None and run.replay.held:
        run.replay.release(jobs)


async def result_of(job: Job, waiter: Waiter | None = None) -> Result[Any]:
    want(job.run, (job,))
    if job.result is None:
        await next_settled((job,), waiter)
    else:
        await pass_turn(job.run)
    assert job.result is not None
    return job.result


async def wait_all(run: Run, handles: list[Handle[T]]) -> list[Result[T]]:
    jobs = list(map(job_of, handles))
    want(run, jobs)
    await pass_turn(run)
    for job in reversed(jobs):  # jobs mostly settle in order, so this mostly wakes once
        if job.result is None:
            await next_settled((job,))
    return [job.result for job in jobs]  # type: ignore[misc]


class Completions(Generic[T]):
    """Results in the order of settling, stored ones first.

    Not a generator, so that leaving the loop early needs no clean-up.
    """

    def __init__(self, run: Run, handles: list[Handle[T]]) -> None:
        jobs = dict.fromkeys(map(job_of, handles))
        self._run = run
        self._left = len(jobs)
        known = [job for job in jobs if job.result is not None or job.reused]
        self._ready = deque(sorted(known, key=lambda job: job.rank))
        self._unwanted = [job for job in jobs if job.result is None and not job.reused]
        self._wakeups: list[Wakeup] = []
        arrive = self._arrive
        for job in self._unwanted:
            job.watch(arrive)

    def _arrive(self, job: Job) -> None:
        self._ready.append(job)
        while self._wakeups:
            self._wakeups.pop().set()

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
            elif self._unwanted:
                want(self._run, self._unwanted)
                self._unwanted = []
            else:
                wakeup = Wakeup(self._run.tasks)
                self._wakeups.append(wakeup)
                await wakeup.wait(calling_flow(self._run))
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._left = 0
