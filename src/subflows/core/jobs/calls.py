"""Calling the user's functions from a job: async ones on the loop, sync ones in a thread."""

from __future__ import annotations

import contextvars
import functools
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import anyio

from subflows.core.jobs.states import STOPPED, Failure
from subflows.core.jobs.tree import Job
from subflows.core.scheduling.tasks import StrayCancellation
from subflows.core.values import as_text

_callers: contextvars.ContextVar[tuple[tuple[object, str], ...]] = contextvars.ContextVar("subflows", default=())
"""The jobs whose functions the calling code lies in, each as its run's `token` and its path."""


class Graces(dict[Job, Callable[[], float]]):
    """For a run's jobs that may be in a hurry: the most of `cancel_grace` that each can wait for now."""


def calling_jobs(token: object) -> list[str]:
    return [path for run, path in _callers.get() if run is token]


async def call(job: Job, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    activity = job.run.activity
    if activity.is_draining and job not in activity.calls:  # else it is part of what is under way already
        await anyio.sleep_forever()
    if (caller := (job.run.token, job.path)) not in _callers.get():
        _callers.set((*_callers.get(), caller))
    activity.begin_call(job)
    try:
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            return await function(*args, **kwargs)
        (value,) = await _in_thread(job, functools.partial(function, *args, **kwargs))
        return await value if inspect.isawaitable(value) else value
    except BaseException as error:
        if job.run.tasks.is_stray_cancellation(error):
            raise StrayCancellation from error
        raise
    finally:
        activity.end_call(job)


def _grace_of(job: Job) -> float | None:
    assert job.parent is not None
    grace, hurry = job.parent.limits.cancel_grace, job.run.local(Graces).get(job)
    if hurry is None or hurry() == math.inf:
        return grace
    return hurry() if grace is None else min(grace, hurry())


async def _in_thread(job: Job, function: functools.partial[Any]) -> Any:
    tasks = job.run.tasks
    claim = threading.Lock()  # taken by the thread to begin, or by a cancellation to keep it from beginning
    done = tasks.signal()
    returned = False

    def work() -> Any:
        nonlocal returned
        if job.interruption is not None or not claim.acquire(blocking=False):
            raise Failure("cancelled", STOPPED)
        try:
            return (function(),)  # bare, trio would refuse a coroutine
        finally:
            returned = True
            tasks.from_thread(done.set)

    try:
        return await tasks.in_thread(work, abandon_on_cancel=True, limiter=tasks.threads)
    except tasks.cancelled:
        if not claim.acquire(blocking=False):
            grace = _grace_of(job)
            await tasks.outlast(done, grace)
            if not returned:
                name = as_text(getattr(function.func, "__name__", function.func))
                message = (
                    f"abandoned the thread of {name} in job {job.path!r}: still running {grace:g} s after a cancel"
                )
                job.run.warn(job, message)
        raise
