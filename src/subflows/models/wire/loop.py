"""An asyncio loop in a thread of its own, for libraries that can't run on the host's loop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread

T = TypeVar("T")
Piece = TypeVar("Piece")

_MAIN = "subflows-main"

on_loop_thread = contextvars.ContextVar("on_loop_thread", default=False)
"""True in a `LoopThread`'s tasks, and in the worker threads that they use."""


def is_on_asyncio() -> bool:
    """Whether the calling task can use an asyncio library directly, with no `LoopThread`."""
    return isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop)


def other_work() -> set[asyncio.Task[Any]]:
    """On a `LoopThread`: its tasks, but for the calling one and the one that keeps it alive."""
    return {task for task in asyncio.all_tasks() if task.get_name() != _MAIN} - {asyncio.current_task()}


class LoopThread:
    """Runs coroutines for a host on asyncio or trio. The thread lives from construction until `aclose`."""

    def __init__(self) -> None:
        self._loop = _TidyLoop()
        self._closing = asyncio.Event()
        # Not a copy of the host's context: that may say "this is trio", and anyio would believe it.
        self._context = contextvars.Context()
        self._context.run(on_loop_thread.set, True)
        self._thread = threading.Thread(target=self._context.copy().run, args=[self._serve], daemon=True)
        self._thread.name = "subflows-loop"
        self._thread.start()

    async def run(
        self, work: Callable[[Callable[[Piece], None]], Coroutine[Any, Any, T]], receive: Callable[[Piece], None]
    ) -> T:
        """Await `work(send)` on the thread. What it sends reaches `receive` in order, in the calling task.

        If the caller is cancelled or `receive` raises, the work is cancelled and has ended when this returns.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        call: _ThreadTask[T, Piece] = _ThreadTask()
        self._loop.call_soon_threadsafe(call.start, work, context=self._context.copy())
        try:
            await call.relay(receive)
        except BaseException as error:
            self._loop.call_soon_threadsafe(call.cancel)
            if not isinstance(error, GeneratorExit):
                with anyio.CancelScope(shield=True):
                    await call.relay(lambda piece: None)
            raise
        return call.task.result()

    async def aclose(self) -> None:
        """Cancel what still runs, close every connection, and wait for the threads."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._closing.set)
        with anyio.CancelScope(shield=True):
            # A limiter of its own, since abandoned tools may hold all of the default one.
            await anyio.to_thread.run_sync(self._thread.join, limiter=anyio.CapacityLimiter(1))

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._main())

    async def _main(self) -> None:
        if task := asyncio.current_task():
            task.set_name(_MAIN)
        await self._closing.wait()
        for connection in list(self._loop.connections):
            if not connection.is_closing():
                connection.abort()


class _ThreadTask(Generic[T, Piece]):
    """One piece of work. `relay` runs on the host; the other methods run on the thread."""

    task: asyncio.Task[T]

    def __init__(self) -> None:
        # anyio's own way back to the host blocks until the host answers, which would stall every other stream.
        host: Any = anyio.lowlevel.current_token().native_token
        self._post = host.call_soon_threadsafe if is_on_asyncio() else host.run_sync_soon
        self._pieces: deque[Piece] = deque()
        self._ended = False
        self._news = anyio.Event()

    def start(self, work: Callable[[Callable[[Piece], None]], Coroutine[Any, Any, T]]) -> None:
        self.task = asyncio.create_task(work(self._send))
        self.task.add_done_callback(self._end)

    def cancel(self) -> None:
        self.task.cancel()

    async def relay(self, receive: Callable[[Piece], None]) -> None:
        while True:
            self._news = anyio.Event()
            ended = self._ended  # read first: no piece comes after it
            while self._pieces:
                receive(self._pieces.popleft())
            if ended:
                return
            await self._news.wait()

    def _send(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._wake()

    def _end(self, task: asyncio.Task[T]) -> None:
        self._ended = True
        self._wake()

    def _wake(self) -> None:
        self._post(lambda: self._news.set())


class _TidyLoop(asyncio.SelectorEventLoop):
    """A loop that clears up after the code that it runs."""

    def __init__(self) -> None:
        super().__init__()
        self.connections: weakref.WeakSet[asyncio.Transport] = weakref.WeakSet()
        self.set_default_executor(ThreadPoolExecutor(thread_name_prefix="subflows-loop"))
        self.set_exception_handler(_log_stray)

    async def create_connection(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().create_connection(*args, **kwargs)
        self.connections.add(transport)
        return transport, protocol

    def run_in_executor(self, executor: Executor | None, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        # litellm builds each request's coroutine in a worker thread. If its task is cancelled meanwhile, nobody
        # awaits that coroutine, and Python warns unless it is closed.
        def close_orphan(work: asyncio.Future[T]) -> None:
            if not work.cancelled() and not work.exception() and asyncio.iscoroutine(result := work.result()):
                result.close()

        work = super().run_in_executor(executor, partial(contextvars.copy_context().run, func, *args))
        if task := asyncio.current_task(self):
            task.add_done_callback(lambda done: work.add_done_callback(close_orphan) if done.cancelled() else None)
        return asyncio.shield(work)


def _log_stray(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # Only the type: the text of a provider's error may quote a key.
    logging.getLogger("subflows").debug("ignored a background %s", type(context.get("exception")).__name__)
