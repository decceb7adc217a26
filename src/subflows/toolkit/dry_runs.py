"""What a dry run shows about a workflow."""

from __future__ import annotations

from typing import Any

from subflows.backends.protocol import RunRequest
from subflows.core.flows import Workflow
from subflows.core.limits import Limits
from subflows.session import Session, dry_session, parts_of
from subflows.toolkit.reports import PAGE_CHARACTERS, PAGE_LINES, job_line

SECONDS = 30


async def dry_run(session: Session, workflow: Workflow, input: Any, *, untrusted: bool = False) -> dict[str, Any]:
    """Invented answers come at once, so a run that takes long is asleep or looping, and is stopped."""
    limits = Limits(timeout=min(parts_of(session).limits.timeout or SECONDS, SECONDS))
    async with dry_session(session) as dry:
        run = await parts_of(dry).start(RunRequest(workflow, input, limits, untrusted=untrusted))
        record = await dry.wait(run.id)
    return {
        "dry_run": True,
        "status": record.status,
        "jobs": len(record.jobs),
        "agents": len(record.agents),
        "error": record.error and record.error[:PAGE_CHARACTERS],
        "failed_jobs": [job_line(job) for job in record.jobs.values() if job.status == "failed"][:PAGE_LINES],
    }
