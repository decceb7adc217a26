"""Tasks that run side by side inside one workflow function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import anyio.abc

from subflows.core.context import Context
from subflows.core.handles import Handle
from subflows.core.results import Result

T = TypeVar("T")


class Crew:
    """A task counts as the run's activity unless it is in `result_of`, so that the run never looks paused too soon."""

    def __init__(self, ctx: Context, group: anyio.abc.TaskGroup) -> None:
        self._activity = ctx._flow.run.activity
        self._group = group
        self.error: Exception | None = None

    def start(self, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        self._activity.add(1)
        self._group.start_soon(self._run, work, arguments)

    async def _run(self, work: Callable[..., Awaitable[None]], arguments: tuple[Any, ...]) -> None:
        try:
            if self.error is None:
                await work(*arguments)
        except Exception as error:
            self.error = self.error or error
            self._group.cancel_scope.cancel()
        finally:
            self._activity.add(-1)


async def run_crew(ctx: Context, begin: Callable[[Crew], None]) -> None:
    """Wait for all that `begin` leads to. The first exception cancels the rest, and is raised as it is."""
    async with anyio.create_task_group() as group:
        begin(crew := Crew(ctx, group))
    if crew.error is not None:
        raise crew.error


async def result_of(handle: Handle[T]) -> Result[T]:
    activity = handle._job.run.activity
    activity.add(-1)
    try:
        return await handle
    finally:
        activity.add(1)
