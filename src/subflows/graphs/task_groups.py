"""Tasks that run side by side inside one workflow function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.abc

from subflows.core.context import Context
from subflows.core.internal import Busy


class TaskGroup:
    """Unlike anyio's, it keeps only the first exception, and the run can't pause while a task has yet to start."""

    def __init__(self, ctx: Context, group: anyio.abc.TaskGroup) -> None:
        self._busy = Busy(ctx)
        self._group = group
        self.error: Exception | None = None

    def start(self, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        self._busy.begin()
        self._group.start_soon(self._run, work, arguments)

    async def _run(self, work: Callable[..., Awaitable[None]], arguments: tuple[Any, ...]) -> None:
        self._busy.end()
        if self.error is not None:
            return
        try:
            await work(*arguments)
        except Exception as error:
            self.error = self.error or error
            self._group.cancel_scope.cancel()


async def run_tasks(ctx: Context, begin: Callable[[TaskGroup], None]) -> None:
    """Wait for the tasks that `begin` starts, and for theirs. The first exception cancels the rest, and is raised."""
    async with anyio.create_task_group() as group:
        tasks = TaskGroup(ctx, group)
        begin(tasks)
    if tasks.error is not None:
        raise tasks.error
