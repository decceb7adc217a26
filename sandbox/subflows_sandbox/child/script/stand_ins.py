"""What `import asyncio` and `import subflows` give a script."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from subflows_sandbox.child.script import combinators, context, locks, loops, scheduler, values
from subflows_sandbox.child.script.errors import ERRORS


def _module(name: str, homes: dict[ModuleType, str], **others: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(others, **{each: getattr(home, each) for home in homes for each in homes[home].split()})
    return module


MODULES: dict[str, object] = {
    "asyncio": _module(
        "asyncio",
        {
            combinators: "ALL_COMPLETED FIRST_COMPLETED FIRST_EXCEPTION TaskGroup as_completed create_task "
            "current_task ensure_future gather iscoroutine run shield sleep wait wait_for",
            locks: "BoundedSemaphore Condition Event LifoQueue Lock PriorityQueue Queue QueueEmpty QueueFull Semaphore",
            loops: "get_running_loop iscoroutinefunction to_thread",
            scheduler: "CancelledError Future InvalidStateError Task",
        },
        TimeoutError=TimeoutError,
        get_event_loop=loops.get_running_loop,
        timeout=combinators.Timeout,
    ),
    "subflows": _module("subflows", {context: "Context Handle", values: "Citation Limits Result Usage"}, **ERRORS),
}
