"""What a profile's runner needs around its job's turns."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from subflows.agents.acp.agent import ACPAgent, conversation_with
from subflows.agents.loop.calling import JobCaller
from subflows.core.jobs.tree import Job
from subflows.models.protocol import Request
from subflows.tools.job_files import JobFiles


@contextlib.asynccontextmanager
async def at_work(
    job: Job, caller: JobCaller, runner: Callable[[Request], Any] | None, files: JobFiles
) -> AsyncIterator[None]:
    """A coding agent's process lasts for all of them."""
    if runner is not None:
        files.hand_out()
    if not isinstance(runner, ACPAgent):
        yield
        return
    files.footprint.needs_tree = True
    conversation = conversation_with(runner)
    conversation.job, conversation.files = job, files
    conversation.keep_to_budgets = caller.keep_to_budgets
    caller.runner = conversation.reply
    try:
        yield
    finally:
        await conversation.aclose()
        job.spend(conversation.take_usage())  # of a turn that failed or was cancelled; the budgets have it already
