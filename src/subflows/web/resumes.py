"""Runs that were resumed from the page, which this process then runs."""

from __future__ import annotations

from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup, TaskStatus

from subflows.session import Session
from subflows.store.rows import Definition

SessionFor = Callable[[Definition], Session]
"""Makes a session on the same store and owner, for a run's stored model and limits."""


class Resumes:
    """A session has one model, so each run gets a session of its own, which lasts until the run or the group ends."""

    def __init__(self, group: TaskGroup, session_for: SessionFor) -> None:
        self.group = group
        self.session_for = session_for

    async def start(self, id: str, stored: Definition) -> None:
        await self.group.start(self._resume, self.session_for(stored), id)

    async def _resume(
        self, session: Session, id: str, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        async with session:
            await session.resume(id)
            task_status.started()
            await session.wait(id)
