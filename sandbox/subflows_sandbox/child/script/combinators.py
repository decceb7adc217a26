"""The functions and classes of asyncio that start, gather and time tasks."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from types import CoroutineType
from typing import Any, NoReturn, Self

from subflows_sandbox.child.language.sealing import is_genuine, sealed
from subflows_sandbox.child.script.link import link
from subflows_sandbox.child.script.scheduler import (
    CancelledError,
    Checkpoint,
    Future,
    Task,
    Waiters,
    error_of,
    loop,
    withdraw_cancellation,
)

FIRST_COMPLETED = "FIRST_COMPLETED"
FIRST_EXCEPTION = "FIRST_EXCEPTION"
ALL_COMPLETED = "ALL_COMPLETED"


def create_task(coro: Awaitable[Any], *, name: str | None = None) -> Task:
    if not hasattr(coro, "__await__"):
        raise TypeError(f"a coroutine or a handle was expected, got {type(coro).__name__}")
    return Task(coro, name=name)


def ensure_future(awaitable: Awaitable[Any]) -> Future:
    return awaitable if is_genuine(awaitable, Future) else create_task(awaitable)


def current_task() -> Task | None:
    return loop.task


def iscoroutine(value: object) -> bool:
    return isinstance(value, CoroutineType)


def run(main: object) -> NoReturn:
    raise RuntimeError("a script is already inside an event loop. Remove asyncio.run(...): main is called for you.")


async def sleep(delay: float, result: Any = None) -> Any:
    if not delay > 0:
        await Checkpoint()
    elif delay == float("inf"):
        link.endless_sleeps += 1
        try:
            await Future()
        finally:
            link.endless_sleeps -= 1
    else:
        link.timers += 1
        try:
            await link.wait("pause", float(delay))
        finally:
            link.timers -= 1
    return result


@sealed
class _Gathering(Future):
    def __init__(self, awaitables: Iterable[Awaitable[Any]], return_exceptions: bool) -> None:
        super().__init__()
        given = list(awaitables)
        futures: dict[int, Future] = {}  # an awaitable that is given twice runs once
        for each in given:
            if id(each) not in futures:
                futures[id(each)] = ensure_future(each)
        children = self._children = [futures[id(each)] for each in given]
        self._return_exceptions = return_exceptions
        self._left = len(children)
        self._cancelling = False
        for child in children:
            child.add_done_callback(self._arrive)
        if not children:
            self.set_result([])

    def cancel(self, msg: object = None) -> bool:
        if self._done:
            return False
        accepted = [child.cancel() for child in self._children]
        self._cancelling = any(accepted)
        return self._cancelling

    def _arrive(self, child: Future) -> None:
        self._left -= 1
        if self._done:
            return
        error = error_of(child)
        if error is not None and not self._return_exceptions:
            self.set_exception(error)
        elif not self._left and self._cancelling:
            self.set_exception(CancelledError())
        elif not self._left:
            self.set_result([_outcome(each) for each in self._children])


def _outcome(future: Future) -> Any:
    """A finished future's error, or else its value."""
    error = error_of(future)
    return future.result() if error is None else error


def gather(*awaitables: Awaitable[Any], return_exceptions: bool = False) -> Future:
    return _Gathering(awaitables, return_exceptions)


async def wait(
    tasks: Iterable[Awaitable[Any]], *, timeout: float | None = None, return_when: str = ALL_COMPLETED
) -> tuple[set[Future], set[Future]]:
    futures = [ensure_future(each) for each in tasks]
    if not futures:
        raise ValueError("Set of Tasks/Futures is empty.")
    if return_when not in (FIRST_COMPLETED, FIRST_EXCEPTION, ALL_COMPLETED):
        raise ValueError(f"Invalid return_when value: {return_when}")
    over, left = Future(), set(futures)
    timer = None if timeout is None else Task(sleep(timeout))

    def arrive(future: Future) -> None:
        left.discard(future)
        failed = error_of(future) is not None and not future.cancelled()
        early = return_when == FIRST_COMPLETED or (return_when == FIRST_EXCEPTION and failed)
        if (early or not left or future is timer) and not over.done():
            over.set_result(None)

    for future in [*futures, timer] if timer else futures:
        future.add_done_callback(arrive)
    try:
        await over
    finally:
        if timer is not None:
            timer.cancel()
        for future in left:
            future.remove_done_callback(arrive)
    return {each for each in futures if each.done()}, {each for each in futures if not each.done()}


@sealed
class Timeout:
    def __init__(self, delay: float | None) -> None:
        self._delay = delay
        self._timer: Task | None = None
        self._expired = False

    def expired(self) -> bool:
        return self._expired

    async def _expire(self, delay: float, task: Task) -> None:
        await sleep(delay)
        self._expired = True
        task.cancel()

    async def __aenter__(self) -> Self:
        if self._delay is not None and loop.task is not None:
            self._timer = Task(self._expire(self._delay, loop.task))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._expired and isinstance(error, CancelledError):
            raise TimeoutError from None


async def wait_for(awaitable: Awaitable[Any], timeout: float | None) -> Any:
    async with Timeout(timeout):
        return await awaitable


async def shield(awaitable: Awaitable[Any]) -> Any:
    future = ensure_future(awaitable)
    await wait([future])
    return future.result()


def as_completed(
    awaitables: Iterable[Awaitable[Any]], *, timeout: float | None = None
) -> Iterator[Coroutine[Any, Any, Any]]:
    left = dict.fromkeys(ensure_future(each) for each in dict.fromkeys(awaitables))
    timer = Future() if timeout is None else Task(sleep(timeout))
    ready: deque[Future] = deque()
    waiters = Waiters()

    def arrive(future: Future) -> None:
        del left[future]
        if not timer.done():
            ready.append(future)
        if not left:
            timer.cancel()
        waiters.wake()

    async def take() -> Any:
        while not ready:
            if timer.done():
                raise TimeoutError
            await waiters.wait()
        return ready.popleft().result()

    timer.add_done_callback(waiters.wake)
    for future in left:
        future.add_done_callback(arrive)
    return (take() for _ in range(len(left)))


@sealed
class TaskGroup:
    def __init__(self) -> None:
        self._tasks: dict[Task, None] = {}
        self._errors: list[BaseException] = []
        self._body: Task | None = None
        self._interrupted = False
        self._waiters = Waiters()

    async def __aenter__(self) -> Self:
        self._body = loop.task
        return self

    def create_task(self, coro: Awaitable[Any], *, name: str | None = None) -> Task:
        task = create_task(coro, name=name)
        self._tasks[task] = None
        task.add_done_callback(self._arrive)
        return task

    def _arrive(self, task: Task) -> None:
        del self._tasks[task]
        error = error_of(task)
        if error is not None and not task.cancelled():
            self._errors.append(error)
            self._abort()
            if self._body is not None and not self._interrupted:
                self._interrupted = self._body.cancel()
        self._waiters.wake()

    def _abort(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._body is not None and self._interrupted:
            withdraw_cancellation(self._body)
        self._body = None
        if error is not None:
            self._abort()
            if not isinstance(error, CancelledError):
                self._errors.append(error)
        cancelled = None
        while self._tasks:
            try:
                await self._waiters.wait()
            except CancelledError as raised:
                cancelled = raised
                self._abort()
        if self._errors:
            raise BaseExceptionGroup("unhandled errors in a TaskGroup", self._errors) from None
        if cancelled is not None:
            raise cancelled
