"""Tasks, timers, threads, the time and chance, on asyncio or trio.

Whatever could make two runs of one program differ comes from here. So a test that puts its own `Tasks` in
`replacement` decides all of it, and patches nothing.

Jobs don't run in task groups. `ctx.agent` is synchronous, a job ends by other rules than a group's child does, and a
child session may be closed from any task. So tasks are spawned free here, and the job tree bounds their lifetime:
a flow settles only after its jobs, and a session closes only after its runs.
"""

from __future__ import annotations

import contextlib
import contextvars
import random
import signal
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol, TypeVar, TypeVarTuple

import anyio
import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")
Args = TypeVarTuple("Args")
Callback = Callable[[], object]
Body = Callable[[], Coroutine[Any, Any, None]]

MAX_THREADS = 64


class StrayCancellation(Exception):
    """Stands for an `asyncio.CancelledError` that reached a task which nobody had cancelled."""

    def __str__(self) -> str:
        return "something that it awaited was cancelled (asyncio.CancelledError)"


class Signal(Protocol):
    """What `asyncio.Event` and `trio.Event` have in common."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class _AlreadySet:
    def set(self) -> None:
        return

    def is_set(self) -> bool:
        return True

    def wait(self) -> Awaitable[object]:
        return anyio.lowlevel.checkpoint_if_cancelled()


ALREADY_SET: Signal = _AlreadySet()
"""To keep in place of a signal that has been set, which takes nearly a kilobyte."""


class Clock:
    """The date, and chance. It needs no event loop, so it is the part of `Tasks` that blocking code is given."""

    random: random.Random = random.SystemRandom()

    def time(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    def token(self, size: int) -> str:
        """So many random bytes, in hexadecimal."""
        return self.random.randbytes(size).hex()


SYSTEM_CLOCK = Clock()


class Tasks(Clock, ABC):
    """The event loop of a root session."""

    signal: Callable[[], Signal]
    now: Callable[[], float]
    """The loop's own seconds, which never go back."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.cancelled = anyio.get_cancelled_exc_class()
        self.scope = type(anyio.CancelScope())  # the backend's own class, which needn't find out each time which it is
        self.live: set[object] = set()

    @cached_property
    def threads(self) -> anyio.CapacityLimiter:
        return anyio.CapacityLimiter(MAX_THREADS)

    @abstractmethod
    def spawn(self, body: Body, context: contextvars.Context, lost: Callback) -> None:
        """Start `body`, which must not raise. `lost` is called if the loop cancels it before its first line."""

    @abstractmethod
    def later(self, callback: Callback) -> None:
        """Call back after the tasks that are being woken now have run."""

    @abstractmethod
    def timer(self, seconds: float, callback: Callback) -> Callback:
        """Call back after a delay. Returns the function that cancels it."""

    @abstractmethod
    def from_thread(self, callback: Callback) -> None:
        """Call back on the loop, unless it has ended."""

    @abstractmethod
    def interrupt(self) -> None:
        """Hand a `KeyboardInterrupt` that landed in one of our tasks back to the program."""

    def in_thread(
        self,
        function: Callable[[*Args], T],
        *args: *Args,
        abandon_on_cancel: bool = False,
        limiter: anyio.CapacityLimiter | None = None,
    ) -> Awaitable[T]:
        return anyio.to_thread.run_sync(function, *args, abandon_on_cancel=abandon_on_cancel, limiter=limiter)

    def worker(self, name: str) -> Executor:
        """A thread that makes calls one at a time, in the order in which they were submitted."""
        return ThreadPoolExecutor(1, f"subflows-{name}")

    def when_done(self, call: Future[Any]) -> Signal:
        done = self.signal()
        call.add_done_callback(lambda _: self.from_thread(done.set))
        return done

    async def result_of(self, call: Future[T]) -> T:
        """Wait for a worker's call. It goes on if the caller is cancelled."""
        await self.when_done(call).wait()
        return call.result()

    def is_stray_cancellation(self, error: BaseException) -> bool:
        """Whether this is an `asyncio.CancelledError`, although nobody has cancelled the calling task."""
        asyncio = sys.modules.get("asyncio")
        return asyncio is not None and isinstance(error, asyncio.CancelledError)

    def on_loop(self, callback: Callback) -> None:
        """Call back now, or soon if this is another thread."""
        if threading.get_ident() == self.thread:
            callback()
        else:
            self.from_thread(callback)

    def interruptible(self, work: Awaitable[T]) -> Awaitable[T]:
        """Let Ctrl-C land in the user's code, which may be blocking the loop."""
        return work

    async def outlast(self, done: Signal, seconds: float | None = None) -> None:
        """Wait for `done`, or `seconds` and then set it, however the caller is cancelled meanwhile."""
        cancel_timer = None if seconds is None else self.timer(seconds, done.set)
        postponed = None
        with anyio.CancelScope(shield=True):
            while not done.is_set():
                try:
                    await done.wait()
                except (self.cancelled, KeyboardInterrupt) as error:  # no shield stops Task.cancel() or Ctrl-C
                    postponed = error
        if cancel_timer is not None:
            cancel_timer()
        if postponed is not None:
            raise postponed

    async def drain(self) -> None:
        """Let tasks that have done their work leave the loop."""
        for _ in range(4):
            if self.live:
                await anyio.lowlevel.cancel_shielded_checkpoint()


class AsyncioTasks(Tasks):
    def __init__(self) -> None:
        import asyncio

        super().__init__()
        self.loop = asyncio.get_running_loop()
        self.signal = asyncio.Event
        self.now = self.loop.time
        self.task = asyncio.Task
        self.current_task = asyncio.current_task

    def spawn(self, body: Body, context: contextvars.Context, lost: Callback) -> None:
        # A task that is cancelled before its first step runs none of its code, not even a `finally`. So that step is
        # taken here, which is cheaper than a done callback. No eager task factory may take the second.
        running = self._run(body, lost)
        running.send(None)
        self.live.add(self.task(running, loop=self.loop, name="subflows", context=context))

    async def _run(self, body: Body, lost: Callback) -> None:
        try:
            await _FIRST_STEP
        except self.cancelled:
            lost()
        else:
            await body()
        self.live.discard(self.current_task(self.loop))

    def is_stray_cancellation(self, error: BaseException) -> bool:
        task = self.current_task(self.loop)
        return isinstance(error, self.cancelled) and task is not None and not task.cancelling()

    def later(self, callback: Callback) -> None:
        self.loop.call_soon(self.loop.call_soon, callback)

    def timer(self, seconds: float, callback: Callback) -> Callback:
        return self.loop.call_later(seconds, callback).cancel

    def from_thread(self, callback: Callback) -> None:
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback)

    def interrupt(self) -> None:
        self.loop.call_soon(signal.default_int_handler, signal.SIGINT, None)


class _Step:
    """Awaiting it yields to the loop once. A tuple's iterator does that for a third of a generator's cost."""

    __await__: Any = (None,).__iter__


_FIRST_STEP = _Step()


class TrioTasks(Tasks):
    def __init__(self) -> None:
        import trio

        super().__init__()
        self.trio = trio
        self.signal = trio.Event
        self.now = trio.current_time
        self.trio_token = trio.lowlevel.current_trio_token()

    def spawn(self, body: Body, context: contextvars.Context, lost: Callback) -> None:
        self.live.add(self.trio.lowlevel.spawn_system_task(self._run, body, context=context, name="subflows"))

    async def _run(self, body: Body) -> None:
        try:
            await body()
        finally:
            self.live.discard(self.trio.lowlevel.current_task())

    def later(self, callback: Callback) -> None:
        async def later() -> None:
            await self.trio.lowlevel.cancel_shielded_checkpoint()
            callback()

        self.spawn(later, contextvars.Context(), callback)

    def timer(self, seconds: float, callback: Callback) -> Callback:
        scope = self.trio.CancelScope()
        deadline = self.trio.current_time() + seconds

        async def timer() -> None:
            with scope:
                await self.trio.sleep_until(deadline)
                if not scope.cancel_called:
                    callback()

        self.spawn(timer, contextvars.copy_context(), callback)
        return scope.cancel

    def from_thread(self, callback: Callback) -> None:
        with contextlib.suppress(self.trio.RunFinishedError):
            self.trio_token.run_sync_soon(callback)

    def interrupt(self) -> None:
        signal.raise_signal(signal.SIGINT)  # in a system task, trio's handler passes it to the main task

    def interruptible(self, work: Awaitable[T]) -> Awaitable[T]:
        return self.trio.lowlevel.disable_ki_protection(_awaiting)(work)


async def _awaiting(work: Awaitable[T]) -> T:
    return await work


replacement: contextvars.ContextVar[Callable[[], Tasks]] = contextvars.ContextVar("subflows_tasks")
"""For tests: gives the `Tasks` of the sessions that open in this context."""


def current_tasks() -> Tasks:
    if (replaced := replacement.get(None)) is not None:
        return replaced()
    trio = sys.modules.get("trio")
    return TrioTasks() if trio and anyio.get_cancelled_exc_class() is trio.Cancelled else AsyncioTasks()
