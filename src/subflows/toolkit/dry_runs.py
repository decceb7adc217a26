"""What a dry run shows about a workflow."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from subflows.backends.requests import RunRequest
from subflows.core.jobs.functions import Workflow
from subflows.core.limits import Limits
from subflows.core.records import JobRecord, first_failures
from subflows.session import Session, dry_session, parts_of
from subflows.toolkit.reports import PAGE_CHARACTERS, PAGE_LINES, job_line
from subflows.workflows.dry_runs import DryRunFactory
from subflows_sandbox.shared.channel import CORRECT_THE_LINE

SECONDS = 30
_UNUSED_NUMBER = 10**9
_BLAME = f"\nHint: {CORRECT_THE_LINE}"
_MAY_BE_INVENTED = (
    "The workflow had been given invented answers by then, so this may be their doing. "
    "It needs no change unless real answers would fail here too."
)


async def dry_run(
    session: Session,
    workflow: Workflow,
    input: Any,
    *,
    reuse: str | None = None,
    resume: str | None = None,
    untrusted: bool = False,
    sees_store: bool = True,
) -> dict[str, Any]:
    """Invented answers come at once, so a run that takes long is asleep or looping, and is stopped."""
    real = parts_of(session)
    limits = Limits(timeout=min(real.limits.timeout or SECONDS, SECONDS), confirm_cost=None)
    replay = None
    if reuse is not None:
        request = await real.resolve_reuse(
            RunRequest(workflow, reuse=reuse, sees_store=sees_store), real.origin_of(workflow)
        )
        replay = await real.backend.dry_replay(real.state, request)
    elif resume is not None:
        replay = await real.backend.dry_replay(real.state, RunRequest(workflow, reuse=resume))
    async with dry_session(session) as dry:
        parts = parts_of(dry)
        # For the conversations of earlier jobs, and so that the file tools hide the store's files as ever.
        parts.state.services = replace(parts.state.services, archive=real.backend.store)
        parts.state.runs.update(real.state.runs)  # for a script's `workflows`
        parts.state.numbers = itertools.count(_UNUSED_NUMBER)
        run = parts.state.prepare(workflow, input, limits, None, untrusted=untrusted)
        if replay is not None:
            run.serve_from(replay)
        parts.state.launch(run, background=True)
        record = await dry.wait(run.id)
        assert isinstance(parts.factory, DryRunFactory)
        input_tokens, input_cost = await parts.factory.bill()
    error = record.error and record.error[:PAGE_CHARACTERS]
    if error and parts.factory.has_invented:
        error = f"{error.removesuffix(_BLAME)}\n{_MAY_BE_INVENTED}"
    return {
        "dry_run": True,
        "note": "Files were read, but all else was invented, so a real run may start many more jobs.",
        "status": record.status,
        "jobs": len(record.jobs),
        "agents": len(record.agents),
        "reused": run.job_table.counts()[1],
        "input_tokens": input_tokens,
        "input_cost": None if input_cost is None else round(input_cost, 6),
        "error": error,
        "failed_jobs": [job_line(JobRecord(job)) for job in first_failures(run, PAGE_LINES)],
    }
