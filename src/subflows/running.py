"""One run in a session of its own."""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack

import anyio

from subflows.agents.profiles import Profile
from subflows.core.errors import unknown
from subflows.core.events import Event
from subflows.core.flows import Workflow
from subflows.core.hosts import Tracer
from subflows.core.limits import Limits
from subflows.core.notifications import Notification
from subflows.models.protocol import Model
from subflows.session import Session

T = TypeVar("T")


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
    deps: Any
    reuse: str | None
    rerun: Iterable[str]


async def run(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """Run a workflow and return its value. The options are those of `Session` and of `Session.run`."""
    for option in options.keys() - Options.__optional_keys__:
        raise unknown("option", option, Options.__annotations__)
    for_session: dict[str, Any] = dict(options)
    for_run = {name: for_session.pop(name) for name in ("deps", "reuse", "rerun") if name in for_session}
    async with Session(**for_session) as session:
        return await session.run(workflow, input, **for_run)


def run_sync(workflow: Callable[..., Awaitable[T]], input: Any = None, **options: Unpack[Options]) -> T:
    """`run`, from sync code. Where this thread already has an event loop, as in a notebook, it uses another thread."""
    main = functools.partial(run, workflow, input, **options)
    return _in_thread(main) if _loop_is_running() else anyio.run(main)


def _loop_is_running() -> bool:
    asyncio, trio = sys.modules.get("asyncio"), sys.modules.get("trio")
    return bool((asyncio and asyncio._get_running_loop()) or (trio and trio.lowlevel.in_trio_run()))


def _in_thread(main: Callable[[], Any]) -> Any:
    import asyncio

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    task = loop.create_task(main(), context=context)
    done = threading.Event()

    def drive() -> None:
        try:
            with runner:
                runner.run(asyncio.wait([task]))
        except (KeyboardInterrupt, SystemExit):  # the task holds it too, and the caller raises it
            pass
        finally:
            done.set()

    threading.Thread(target=drive, name="subflows", daemon=True).start()
    try:
        done.wait()
    except BaseException:
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)
        done.wait()
        raise
    return task.result()
