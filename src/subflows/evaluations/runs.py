"""Starting an evaluation's run, or taking up a stored one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from subflows.agents.registry import Registry
from subflows.backends.local import LocalBackend
from subflows.backends.requests import RunRequest
from subflows.core.errors import UsageError
from subflows.core.records import WorkflowRecord
from subflows.core.sessions.state import SessionRun, SessionState
from subflows.evaluations.evaluator import Evaluator
from subflows.evaluations.plans import Plan, described_in


async def begin(
    plan: Plan,
    request: RunRequest,
    resume: str | None,
    session: SessionState,
    backend: LocalBackend,
    registry: Registry,
    start: Callable[[RunRequest], Awaitable[SessionRun]],
) -> SessionRun | WorkflowRecord:
    """Gives the record of a run that has nothing left to do. `request` has all but the workflow and its input."""
    if backend.has_workers:
        raise UsageError(
            "an evaluation can't run on a cluster, whose workers have neither its cases nor its score. "
            "Use a session with the same store and no cluster."
        )
    described = plan.as_json(is_stored=backend.store is not None)
    request = replace(request, workflow=Evaluator(plan, registry), input=described)
    if resume is None:
        return await start(request)
    if backend.store is None:
        raise UsageError("resume needs a store. Give Session(store=...) one.")
    from subflows.store.rows import is_final

    stored = await backend.store.run(session.owner, resume)
    _check_same(resume, described_in(await backend.store.read(lambda: stored.definition)), described)
    if is_final(stored.status, stored.endings):
        return await backend.inspect(session, resume)
    await backend.resume(session, resume, request)
    return session.runs[resume]


def _check_same(id: str, stored: dict[str, Any] | None, described: dict[str, Any]) -> None:
    if stored is None:
        raise UsageError(f"{id} is not an evaluation. Give the id of one, or leave resume out.")
    if changed := [name for name, value in described.items() if stored.get(name) != value]:
        raise UsageError(f"{id} had other {' and '.join(changed)}. Give the same to resume it, or start a new one.")
