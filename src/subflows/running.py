"""`run` and `run_sync`: one workflow in a session of its own."""

from __future__ import annotations

import contextvars
import functools
import logging
import os
import selectors
import stat
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack

import anyio
import anyio.to_thread

from subflows.agents.profiles.profile import Profile
from subflows.core.errors import UsageError, unknown
from subflows.core.events.readers import Event
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.tree import Run, Tracer
from subflows.core.limits import Limits
from subflows.core.scheduling.budgets import Budget
from subflows.core.sessions.notifications import Notification
from subflows.models.protocol import Model
from subflows.session import Session, parts_of

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

logger = logging.getLogger("subflows")

_THREAD_POLL_SECONDS = 0.1  # nothing tells the event loop that a thread has ended
_FOR_THE_RUN = ("deps", "reuse", "rerun", "overrides")
_NOBODY = "Nothing can answer under run_sync with no store. Use a Session and its `answer`, or `subflows run`."


class Options(TypedDict, total=False):
    model: str | Model | None
    models: Iterable[str | Model]
    profiles: Iterable[Profile]
    tools: Iterable[Any]
    limits: Limits | None
    store: str | os.PathLike[str] | None
    cluster: str | None
    owner: str | None
    notify: Callable[[Notification], object] | None
    on_event: Callable[[Event], object] | None
    saved: Mapping[str, Workflow] | str | os.PathLike[str] | None
    traces: Tracer | None
    workspace: str | os.PathLike[str] | None
    budget: Budget | None
    on_close: Literal["cancel", "suspend"]
    encoding: str | None
    deps: Any
    reuse: str | None
    rerun: Iterable[str]
    overrides: Mapping[str, Mapping[str, Any]] | None


async def run(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """Run a workflow in a session of its own, and return its value.

    Args:
        workflow: An async function, a `Script`, a `Graph`, or what `load` gave.
        input: What the workflow gets after `ctx`.
        **options: Any argument of `Session`, and the `deps`, `reuse`, `rerun` and `overrides` of `Session.run`.
    """
    for_session, for_run = _split(options)
    async with Session(**for_session) as session:
        return await session.run(workflow, input, **for_run)


def _split(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    for option in options.keys() - Options.__optional_keys__:
        raise unknown("option", option, Options.__annotations__)
    for_session: dict[str, Any] = dict(options)
    return for_session, {name: for_session.pop(name) for name in _FOR_THE_RUN if name in for_session}


def run_sync(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """Like `run`, from sync code. If this thread already has an event loop, as in a notebook, it uses another thread.

    The caller is blocked, and can't answer a question. So each question is logged as a warning, and a run that could
    never go on raises `UsageError`: one with no store, and no timer, thread or connection of its own.
    """
    watch = _DeadlockWatch()
    main = functools.partial(_run_unattended, workflow, input, options, watch)
    if _loop_is_running():
        return _in_thread(main, watch.new_loop)
    return anyio.run(main, backend_options={"loop_factory": watch.new_loop})


async def _run_unattended(
    workflow: Callable[..., Awaitable[T]], input: Any, options: Options, watch: _DeadlockWatch
) -> T:
    for_session, for_run = _split(options)
    notify = for_session.get("notify")
    if notify is not None and for_session.get("store") is not None:
        return await run(workflow, input, **options)  # the host hears of each question, and can answer it elsewhere

    def on_question(question: Notification) -> object:
        parts = parts_of(session)
        if parts.backend.store is not None:
            logger.warning("%s Answer it from another process, with `subflows answer`.", question.text)
        else:
            logger.warning("%s %s", question.text, _NOBODY)
            watch.run = parts.state.find_local(question.id)
        return None if notify is None else notify(question)

    if notify is None or callable(notify):
        for_session["notify"] = on_question
    async with Session(**for_session) as session:
        watch.begin()
        return await session.run(workflow, input, **for_run)


class _DeadlockWatch(selectors.DefaultSelector):
    """Fails a run that waits for an answer when nothing is left that could make its workflow give the question up.

    It is the event loop's selector, so it sees when the loop has no timer and is about to sleep for good.
    """

    run: Run | None = None
    """Set once it has asked a question."""

    def new_loop(self) -> asyncio.AbstractEventLoop:
        import asyncio

        if sys.platform == "win32":  # a loop with a selector can't start processes there
            self._loop = asyncio.new_event_loop()
        else:
            self._loop = asyncio.SelectorEventLoop(self)
        self._new_thread_pool()
        return self._loop

    def begin(self) -> None:
        """Threads and sockets that exist now are not the workflow's."""
        self._earlier_threads = set(threading.enumerate())
        self._earlier_sockets = self._sockets()
        self._anyio_threads = anyio.to_thread.current_default_thread_limiter()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        run = self.run
        if timeout is not None or run is None or run.status != "paused" or not run.questions:
            return super().select(timeout)
        if self._anyio_threads.borrowed_tokens or self._sockets() - self._earlier_sockets:
            return super().select(None)
        if self._has_working_threads():
            return super().select(_THREAD_POLL_SECONDS)
        events = super().select(0)
        if not events:
            error = UsageError(f"{run.id} waits for an answer to {next(iter(run.questions))!r}. {_NOBODY}")
            self._loop.call_soon(run.fail, error)
        return events

    def _sockets(self) -> set[int]:
        return {key.fd for key in self.get_map().values() if _is_socket(key.fd)}

    def _has_working_threads(self) -> bool:
        """As at Python's exit, nothing waits for a daemon."""
        self._thread_pool.shutdown(wait=False)  # each of its threads ends as soon as it is idle
        self._new_thread_pool()
        return any(not thread.daemon for thread in set(threading.enumerate()) - self._earlier_threads)

    def _new_thread_pool(self) -> None:
        self._thread_pool = ThreadPoolExecutor(thread_name_prefix="asyncio")
        self._loop.set_default_executor(self._thread_pool)


def _is_socket(descriptor: int) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except OSError:  # it was closed while the loop still watched it
        return False


def _loop_is_running() -> bool:
    asyncio, trio = sys.modules.get("asyncio"), sys.modules.get("trio")
    if asyncio is not None:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return True
    return trio is not None and bool(trio.lowlevel.in_trio_run())


def _in_thread(main: Callable[[], Coroutine[Any, Any, T]], new_loop: Callable[[], asyncio.AbstractEventLoop]) -> T:
    import asyncio

    runner = asyncio.Runner(loop_factory=new_loop)
    loop = runner.get_loop()
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    task = loop.create_task(main(), context=context)
    done = threading.Event()

    def run_loop() -> None:
        try:
            with runner:
                runner.run(asyncio.wait([task]))
        except (KeyboardInterrupt, SystemExit):  # the task holds it too, and the caller raises it
            pass
        finally:
            done.set()

    threading.Thread(target=run_loop, name="subflows", daemon=True).start()
    try:
        done.wait()
    except BaseException:
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)
        done.wait()
        raise
    return task.result()
