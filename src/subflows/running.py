"""`run` and `run_sync`: one workflow in a session of its own."""

from __future__ import annotations

import contextvars
import functools
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import anyio

from subflows.agents.profiles.profile import Profile
from subflows.core.errors import UsageError, unknown
from subflows.core.events.readers import Event
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.tree import Run, Tracer
from subflows.core.limits import Limits
from subflows.core.scheduling.budgets import Budget
from subflows.core.sessions.notifications import Notification
from subflows.models.protocol import Model
from subflows.session import Session, SessionParts, parts_of

T = TypeVar("T")

logger = logging.getLogger("subflows")

_STUCK_SECONDS = 1
_NOBODY = "Nothing can answer under run_sync with no store. Use a Session and its `answer`, or `subflows run`."


class Options(TypedDict, total=False):
    model: str | Model | None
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


async def run(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """Run a workflow in a session of its own, and return its value.

    Args:
        workflow: An async function, a `Script`, a `Graph`, or what `load` gave.
        input: What the workflow gets after `ctx`.
        **options: Any argument of `Session`, and the `deps`, `reuse` and `rerun` of `Session.run`.
    """
    for_session, for_run = _split(options)
    async with Session(**for_session) as session:
        return await session.run(workflow, input, **for_run)


def _split(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    for option in options.keys() - Options.__optional_keys__:
        raise unknown("option", option, Options.__annotations__)
    for_session: dict[str, Any] = dict(options)
    return for_session, {name: for_session.pop(name) for name in ("deps", "reuse", "rerun") if name in for_session}


def run_sync(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """Like `run`, from sync code. If this thread already has an event loop, as in a notebook, it uses another thread.

    The caller is blocked, and can't answer a question. So each question is logged as a warning, and a run that could
    never go on raises `UsageError`.
    """
    main = functools.partial(_run_unattended, workflow, input, options)
    value: T = _in_thread(main) if _loop_is_running() else anyio.run(main)
    return value


async def _run_unattended(workflow: Callable[..., Awaitable[T]], input: Any, options: Options) -> T:
    for_session, for_run = _split(options)
    if for_session.get("notify") is not None and for_session.get("store") is not None:
        return await run(workflow, input, **options)  # the host hears of each question, and can answer it elsewhere
    notify = for_session.get("notify")

    def on_question(notification: Notification) -> object:
        _warn_of(notification, parts_of(session))
        return None if notify is None else notify(notification)

    if notify is None or callable(notify):
        for_session["notify"] = on_question
    async with Session(**for_session) as session:
        return await session.run(workflow, input, **for_run)


def _warn_of(question: Notification, parts: SessionParts) -> None:
    if parts.backend.store is not None:
        logger.warning("%s Answer it from another process, with `subflows answer`.", question.text)
        return
    logger.warning("%s %s", question.text, _NOBODY)
    run = parts.state.find_local(question.id)
    run.local(_Watch).look_soon(run)


class _Watch:
    """A workflow may give a question up by a timeout of its own, so its run is stuck only once no timer is left."""

    def __init__(self) -> None:
        self._cancel_timer: Callable[[], object] = lambda: None

    def look_soon(self, run: Run) -> None:
        self._cancel_timer()
        self._cancel_timer = run.tasks.timer(_STUCK_SECONDS, lambda: self._look(run))

    def _look(self, run: Run) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        timers = getattr(loop, "_scheduled", None)  # asyncio has no public view of them
        due = getattr(loop, "_ready", ())  # a timer moves here before it fires
        if not run.questions or timers is None:
            return
        if run.status == "paused" and all(timer.cancelled() for timer in (*timers, *due)):
            run.fail(UsageError(f"{run.id} waits for an answer to {next(iter(run.questions))!r}. {_NOBODY}"))
        else:
            self.look_soon(run)


def _loop_is_running() -> bool:
    asyncio, trio = sys.modules.get("asyncio"), sys.modules.get("trio")
    if asyncio is not None:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return True
    return trio is not None and bool(trio.lowlevel.in_trio_run())


def _in_thread(main: Callable[[], Any]) -> Any:
    import asyncio

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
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
