"""Handles, and the ways to wait on them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from anyio.lowlevel import checkpoint

from subflows.core.errors import UsageError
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
        tasks = self._job.run.tasks
        if threading.get_ident() == tasks.thread:
            self._job.cancel()
        else:
            tasks.from_thread(self._job.cancel)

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
    try:
        await woken.wait()
    finally:
        for job in jobs:
            job.unwatch(watcher)
    return settled[0]


async def result_of(job: Job) -> Result[Any]:
    if job.result is None:
        await next_settled((job,))
    else:
        await checkpoint()
    assert job.result is not None
    return job.result


async def wait_all(handles: list[Handle[T]]) -> list[Result[T]]:
    await checkpoint()
    for handle in reversed(handles):  # jobs mostly settle in order, so this mostly wakes once
        if handle._job.result is None:
            await next_settled((handle._job,))
    return [handle._job.result for handle in handles]  # type: ignore[misc]


async def wait_first(handles: list[Handle[T]]) -> tuple[Result[T] | None, list[Handle[T]]]:
    jobs = [handle._job for handle in handles]
    winner = next((job for job in jobs if job.result is not None), None)
    if winner is None and jobs:
        winner = await next_settled(jobs)
    else:
        await checkpoint()
    return winner.result if winner else None, [handle for handle in handles if handle._job is not winner]


class Completions(Generic[T]):
    """Results in the order of settling. Not a generator, so that leaving the loop early needs no clean-up."""

    def __init__(self, run: Run, handles: list[Handle[T]]) -> None:
        jobs = dict.fromkeys(handle._job for handle in handles)
        self._tasks = run.tasks
        self._left = len(jobs)
        self._ready = deque(sorted((job for job in jobs if job.result is not None), key=lambda job: job.rank))
        self._woken: Signal | None = None
        arrive = self._arrive
        for job in jobs:
            if job.result is None:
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
            await checkpoint()
        while self._left and not self._ready:
            self._woken = self._woken or self._tasks.signal()
            await self._woken.wait()
        if not self._left:
            raise StopAsyncIteration
        self._left -= 1
        return self._ready.popleft().result  # type: ignore[return-value]

    async def aclose(self) -> None:
        self._left = 0
