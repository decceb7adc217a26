"""The jobs of one case under one variant: which are served from another variant, and what they say of the case."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from subflows.agents.conversation.state import Conversation
from subflows.agents.loop.agent import Agent
from subflows.core.errors import ProviderError
from subflows.core.jobs.messages import BY_A_PERSON
from subflows.core.jobs.replay import Replay
from subflows.core.jobs.states import Failure
from subflows.core.jobs.tree import Flow, Job, Run
from subflows.core.kinds import KINDS
from subflows.core.results import Result, cause_of
from subflows.core.rows import FORCED, JobRow
from subflows.core.usage import NO_USAGE, Usage, unpriced
from subflows.models.client.calls import Outage
from subflows.models.client.endpoints import Endpoint

_NO_ACCESS = (403, 404)


class Shared(NamedTuple):
    row: JobRow
    usage: Usage
    """What it cost the variant that ran it, in all attempts."""


class Request(NamedTuple):
    path: str
    """Within its case."""
    fingerprint: str
    profile: str | None
    model: Endpoint | None
    """If a variant gave it. A fingerprint can't tell apart two objects of one class with one name, or none."""


SharedAgents = dict[Request, Shared]
"""One case's."""


@dataclass(slots=True, eq=False)
class Trial:
    """One case under one variant. Invariant: no two trials of a case run at once, so nothing is paid for twice."""

    flow: Flow
    """Of the case's own workflow."""
    shared: SharedAgents
    varied: Container[Endpoint]
    """The models that the variants give."""
    lends: bool
    """Whether another variant may yet come to this case."""
    was_scored: bool
    """In an earlier attempt. Its failures then stand, or each resume would give it another chance."""
    lost_to: str | None = None
    """Why its result says nothing of the variant."""
    texts: list[str] = field(default_factory=list)
    """The answers of its agents that have no schema."""
    saved: float = 0.0
    is_priced: bool = True

    def request_of(self, agent: Agent) -> Request:
        settings = agent.assignment.settings
        model = settings.model if settings.model in self.varied else None
        return Request(agent.path.removeprefix(self.flow.prefix), agent.fingerprint(), settings.profile, model)

    @property
    def cost(self) -> float | None:
        """As if nothing were shared."""
        usage = self.flow.usage
        return usage.cost + self.saved if usage.cost_known and self.is_priced else None


class Sharing:
    """Sees each job of a run before it is served or launched."""

    def __init__(self, run: Run) -> None:
        self._trials: dict[Flow, Trial] = {}
        replay = run.replay
        if replay is None:
            run.serve_from(replay := Replay((), {}, ()))
        replay.stand_in = self._stand_in

    def add(self, trial: Trial) -> None:
        """Before its flow is admitted."""
        self._trials[trial.flow] = trial
        trial.flow.watch(lambda _: self._trials.pop(trial.flow))

    def _stand_in(self, job: Job, row: JobRow | None) -> bool:
        flow = job.parent
        while flow is not None and flow not in self._trials:
            flow = flow.parent
        if flow is None:
            return False
        trial = self._trials[flow]
        job.watch(partial(_note_ending, trial))
        if isinstance(job, Agent) and _share(trial, job, row):
            return True
        if row is None or row.status != "failed" or KINDS[job.kind].has_jobs or not _stands(trial, row):
            return False
        _fail_as(job, row)
        return True


def _share(trial: Trial, agent: Agent, own_row: JobRow | None) -> bool:
    """Whether it has taken up another variant's agent. One whose tools act on its workflow can't."""
    shared = None
    if not agent.has_effects and (trial.shared or trial.lends):
        request = trial.request_of(agent)
        shared = trial.shared.get(request)
        if shared is None and trial.lends:
            agent.watch(lambda _: _lend(trial, agent, request, own_row))
    agent.watch(lambda _: _note_cost(trial, agent, shared, own_row))
    if shared is None or agent.reason == FORCED or _has_worked(agent, own_row):
        return False
    if shared.row.status == "failed":
        _fail_as(agent, shared.row)
        return True
    agent.note_reason(None)
    if (settings := agent.assignment.settings).tools:
        agent.assignment.settings = dataclasses.replace(settings, doubts_tools=True)
    if not agent.take_up(shared.row.with_details()):
        agent.launch()
    return True


def _has_worked(agent: Agent, row: JobRow | None) -> bool:
    """In an earlier attempt. A mere copy is made again, since only the original is sure to have its conversation."""
    if row is None or row.started_at is None:
        return False
    return not row.reused or bool(agent.assignment.settings.tools)


def _lend(trial: Trial, agent: Agent, request: Request, own_row: JobRow | None) -> None:
    result = agent.result
    assert result is not None
    if result.status == "cancelled" or result.error_kind == "budget" or _loss_in(trial, agent, result):
        return
    if not result.ok and agent.assignment.settings.tools:  # they may give something else next time
        return
    row = agent.row(0)
    if own_row is not None and agent.reused:
        row = dataclasses.replace(own_row, attempt=0)
    trial.shared[request] = Shared(row, _spent(agent, own_row))


def _note_cost(trial: Trial, agent: Agent, shared: Shared | None, own_row: JobRow | None) -> None:
    """A shared agent whose tools gave other results has paid for some of its turns."""
    spent = _spent(agent, own_row)
    if shared is None:
        trial.is_priced &= spent.cost_known
    elif agent.status != "cancelled":
        trial.saved += max(shared.usage.cost - spent.cost, 0)
        trial.is_priced &= shared.usage.cost_known


def _spent(agent: Agent, own_row: JobRow | None) -> Usage:
    """A model or a runner that has no price and reports nothing is not thereby free."""
    usage = agent.usage if own_row is None else agent.usage + own_row.usage
    if agent.status == "completed" and usage == NO_USAGE and agent.assignment.settings.endpoint.usual_price is None:
        return unpriced(usage)
    return usage


def _stands(trial: Trial, failed: JobRow) -> bool:
    return trial.was_scored or failed.error_kind in ("output", "turns")


def _fail_as(job: Job, row: JobRow) -> None:
    if isinstance(job, Agent) and row.details.messages:  # its workflow may read its text, or continue it
        job.conversation = Conversation(len(job.assignment.history))
        job.conversation.go_on_from(row)
    job.note_reason(None)
    job.fail(Failure(row.error_kind or "exception", row.error or ""))


def _note_ending(trial: Trial, job: Job) -> None:
    """Each job is looked at, since a workflow may pass over one that failed."""
    assert job.result is not None
    trial.lost_to = trial.lost_to or _loss_in(trial, job, job.result)
    if isinstance(job, Agent) and job.assignment.schema is None and job.result.ok:
        trial.texts.append(job.shown or "")


def _loss_in(trial: Trial, job: Job, result: Result[Any]) -> str | None:
    assert job.parent is not None
    if result.limited == "budget" and job.parent.ledgers == trial.flow.ledgers:
        return "the evaluation's budget made an agent answer early"
    if result.status == "cancelled" and (result.error or "").endswith(BY_A_PERSON):
        return result.error
    if result.error_kind == "provider" and _is_outage(cause_of(result)):
        return result.error
    return None


def _is_outage(error: BaseException | None) -> bool:
    """As against a refusal of this very request, which the variant would meet in production too."""
    if isinstance(error, ProviderError):
        return isinstance(error, Outage) or error.retry or error.lasting or error.status in _NO_ACCESS
    return isinstance(error, OSError)
