"""Runs that were resumed from the page, which this process then runs."""

from __future__ import annotations

import re
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup, TaskStatus

from subflows.core.errors import UsageError
from subflows.session import Session, parts_of
from subflows.store.rows import Definition, StoredFunction
from subflows.toolkit.dry_runs import dry_run
from subflows.workflows import definitions

SessionFor = Callable[[Definition], Session]
"""Makes a session on the same store and owner, for a run's stored model and limits."""

_LACKING = re.compile(r"unknown (tool|profile|model|saved workflow) .*")
_CHECK_SECONDS = 10


class Resumes:
    """A session has one model, so each run gets a session of its own, which lasts until the run or the group ends."""

    def __init__(self, group: TaskGroup, session_for: SessionFor) -> None:
        self.group = group
        self.session_for = session_for

    async def start(self, id: str, stored: Definition) -> None:
        await self.group.start(self._resume, self.session_for(stored), id, stored)

    async def _resume(
        self, session: Session, id: str, stored: Definition, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        async with session:
            await _check_offers(session, id, stored)
            await session.resume(id)
            task_status.started()
            await session.wait(id)


async def _check_offers(session: Session, id: str, stored: Definition) -> None:
    """Raise if a dry run of a script or graph names something that this session lacks. Python's code is not run."""
    if isinstance(stored.workflow, StoredFunction):
        return
    workflow = definitions.recall(id, stored.workflow, parts_of(session).registry)
    with anyio.move_on_after(_CHECK_SECONDS):
        report = await dry_run(session, workflow, definitions.rebuild_input(stored.input, workflow), resume=id)
        if lacking := _LACKING.search("\n".join([report["error"] or "", *report["failed_jobs"]])):
            raise UsageError(f"{id} was not resumed, and is as it was. Resume it from its own host: {lacking[0]}")
