"""What scripts ask of asyncio's event loop and its threads."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from subflows_sandbox.child.language.sealing import sealed
from subflows_sandbox.child.script.combinators import create_task
from subflows_sandbox.child.script.scheduler import Checkpoint, Future, Task

_CO_COROUTINE = 0x80


@sealed
class EventLoop:
    def time(self) -> float:
        return time.monotonic()

    def create_future(self) -> Future:
        return Future()

    def create_task(self, coro: Awaitable[Any], *, name: str | None = None) -> Task:
        return create_task(coro, name=name)


_event_loop = EventLoop()


def get_running_loop() -> EventLoop:
    return _event_loop


async def to_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A script has one thread, and nothing to block on."""
    await Checkpoint()
    return function(*args, **kwargs)


def iscoroutinefunction(function: Any) -> bool:
    while (kind := type(function)) is partial or kind is MethodType:
        function = function.func if kind is partial else function.__func__
    return type(function) is FunctionType and bool(function.__code__.co_flags & _CO_COROUTINE)
