"""A model request that belongs to no workflow, and still takes a slot, is retried and counts against budgets."""

from __future__ import annotations

from collections.abc import Callable

from subflows.agents.calling import Caller
from subflows.agents.settings import Settings
from subflows.core.context import Context
from subflows.core.errors import ProviderError, SubflowsError
from subflows.core.events import Event
from subflows.core.flows import Flow
from subflows.core.handles import result_of
from subflows.core.limits import Limits
from subflows.core.results import Result
from subflows.core.session_state import SessionState
from subflows.models.protocol import Reply, Request


class _Errand(Caller):
    kind = "agent"

    __slots__ = ("sent",)

    def __init__(self, flow: Flow, settings: Settings, request: Request) -> None:
        super().__init__(flow, request.name, settings, None)
        self.sent = request

    async def work(self) -> Reply:
        return await self.ask(self.sent)


async def send(
    session: SessionState, settings: Settings, request: Request, on_event: Callable[[Event], object]
) -> Result[Reply]:
    """Runs in a child of `host` that has no store, so it shows among no one's runs. Raises if it fails."""

    async def errand(ctx: Context) -> Result[Reply]:
        job = _Errand(ctx._flow, settings, request)
        ctx._flow.admit(job)
        return await result_of(job)

    aside = SessionState(session, session.services, session.limits, session.owner, None, on_event)
    run = aside.prepare(errand, None, Limits(max_jobs=None, timeout=None), None)
    run.id = request.name
    aside.launch(run, background=False)
    result: Result[Reply] = await run.value()
    if not result.ok:
        raise result._cause if isinstance(result._cause, SubflowsError) else ProviderError(str(result.error))
    return result
