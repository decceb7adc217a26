"""Forecasting a run's cost from the jobs that it has in memory. No job does any work for it until it is asked for.

An open agent is priced from its prompt and its finished siblings: those with the same model and options, whose prompts
have the same template. A map's items are priced from those of them that have finished, or else from their agents.
"""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from subflows.agents.conversation.assignments import Assignment
from subflows.agents.costs.templates import by_template
from subflows.agents.settings import Settings
from subflows.core.bills import Forecast
from subflows.core.jobs.items import Item, ItemSource
from subflows.core.jobs.tree import Flow, Job, Run
from subflows.core.kinds import KINDS
from subflows.core.limits import fixed_concurrency
from subflows.core.scheduling.slots import FIRST_WIDTH
from subflows.core.usage import Usage
from subflows.models.client.endpoints import Endpoint
from subflows.models.client.estimates import rough_tokens
from subflows.models.pricing.billing import BATCH_SHARE
from subflows.models.pricing.searches import tokens_with_searches
from subflows.models.profiles.pictures import USUAL_IMAGE_TOKENS

LONG_ANSWER = 2000
"""Tokens. For `cost_high`, while nothing is known of an agent's answers."""
DEVIATIONS = 3
"""Of `cost_high` above `cost`. A normal spread would need fewer, but a few long jobs make much of a bill."""
DRIFT = 0.1
"""By how much more unread items may cost. The first items of an input are no random sample of it."""
ENOUGH_TEMPLATES = 3
"""Once so many have finished jobs, the middle one stands for a template that has none."""
_BYTES_LIKE_AN_IMAGE = 50_000  # so much of any other file that is not text is taken to cost as an image does


class Agent(Protocol):
    """What a forecast reads of an agent."""

    parent: Flow
    assignment: Assignment
    usage: Usage
    status: str
    ending: object


@dataclass(slots=True)
class _Sample:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value * value

    @property
    def mean(self) -> float:
        return self.total / self.count

    def variance_of_sum(self, more: float, each: float) -> float:
        """Of so many more values, with the doubt about their mean. A sample of one varies as much as `each`."""
        spread = max(self.squares - self.total * self.mean, 0)
        return (spread + each * each) / self.count * (more + more * more / self.count)


@dataclass(slots=True)
class _Rest:
    """What is still to come."""

    cost: float = 0.0
    variance: float = 0.0
    unknown: float = 0.0
    """What may come on top, of a kind that has not been seen yet."""
    agents: float = 0.0

    def add(self, other: _Rest, times: float = 1) -> None:
        self.cost += other.cost * times
        self.variance += other.variance * times * times
        self.unknown += other.unknown * times
        self.agents += other.agents * times


class _NoPrice(Exception):
    pass


def unpriced_endpoints(run: Run) -> set[Endpoint]:
    """Those of its open agents whose prices have not been looked up."""
    agents = (cast(Agent, job) for job in run.jobs.values() if KINDS[job.kind].calls_model and job.ending is None)
    endpoints = {agent.assignment.settings.endpoint for agent in agents}
    return {endpoint for endpoint in endpoints if endpoint.known_info is None}


class Outlook(NamedTuple):
    forecast: Forecast
    agents: float
    """How many have yet to finish."""


def forecast_of(run: Run) -> Forecast | None:
    outlook = outlook_of(run)
    return None if outlook is None else outlook.forecast


def outlook_of(run: Run) -> Outlook | None:
    groups: defaultdict[tuple[ItemSource | None, Endpoint], list[Agent]] = defaultdict(list)
    items: defaultdict[ItemSource, list[Item[Job]]] = defaultdict(list)
    seconds = _Sample()
    for job in run.jobs.values():
        if KINDS[job.kind].calls_model:
            agent = cast(Agent, job)
            key = (None if job.item is None else _outermost(job.item).window, agent.assignment.settings.endpoint)
            if job.ending is None and not job.reused:
                groups[key].append(agent)
            elif job.started_at and job.ended_at and _has_paid(agent):
                groups[key].append(agent)
                seconds.add(job.ended_at - job.started_at)
        if job.item is not None and job.item.outer is None and job.item.jobs[0] is job:
            items[job.item.window].append(job.item)
    if not groups:
        return None

    by_window: defaultdict[ItemSource | None, _Rest] = defaultdict(_Rest)
    try:
        for (window, endpoint), agents in groups.items():
            by_window[window].add(_rest_of_agents(agents, endpoint))
    except _NoPrice:
        return None
    rest = by_window[None]
    for window, its_items in items.items():
        rest.add(_rest_of_map(window, its_items, by_window[window]))

    cost = run.root.usage.cost + rest.cost
    is_batched = all(endpoint.traits.is_batched for _, endpoint in groups)
    high = cost + rest.unknown + DEVIATIONS * math.sqrt(rest.variance)
    return Outlook(Forecast(cost, high, _seconds(run, rest, seconds, is_batched)), rest.agents)


def _outermost(item: Item[Job]) -> Item[Job]:
    while item.outer is not None:
        item = item.outer
    return item


def _has_paid(agent: Agent) -> bool:
    """One that was cancelled says nothing of what a whole job takes."""
    return agent.usage.input_tokens + agent.usage.output_tokens > 0 and agent.status != "cancelled"


def _seconds(run: Run, rest: _Rest, durations: _Sample, is_batched: bool) -> float | None:
    if not durations.count:
        return None
    at_once = min(fixed_concurrency(run.root.limits) or max(run.root.gate.used, FIRST_WIDTH), max(rest.agents, 1))
    if is_batched:  # they take no slots
        at_once = max(rest.agents, 1)
    return run.tasks.time() - run.root.created_at + rest.agents * durations.mean / at_once


def _rest_of_agents(agents: list[Agent], endpoint: Endpoint) -> _Rest:
    rest = _Rest()
    finished = [agent for agent in agents if agent.ending is not None]
    input_price, output_price = _price_of(endpoint, finished)  # a map's next items need one, though none is open
    if len(finished) == len(agents):
        return rest
    means, unseen = [], []
    for siblings in _as_siblings(agents) if finished else [agents]:
        open = [agent for agent in siblings if agent.ending is None]
        beyond_prompt = _Sample()  # answers, tool turns and the system prompt, less what a cache saved
        for agent in siblings:
            if agent.ending is not None:
                beyond_prompt.add(agent.usage.cost - _own_tokens(agent) * input_price)
        if not beyond_prompt.count:
            unseen += open
            continue
        means.append(beyond_prompt.mean)
        if open:
            rest.add(_rest_of_seen(open, beyond_prompt, input_price))
    usual = statistics.median_low(means) if len(means) >= ENOUGH_TEMPLATES else 0
    rest.add(_rest_of_unseen(unseen, usual, input_price, output_price))
    return rest


def _as_siblings(agents: list[Agent]) -> Iterable[list[Agent]]:
    by_options = defaultdict(list)
    for agent in agents:
        settings = agent.assignment.settings
        options = (
            id(agent.assignment.schema),
            settings.reasoning,
            bool(agent.assignment.history),
            bool(agent.assignment.attachments),
            *settings.tools,
        )
        by_options[options].append(agent)
    by_system = by_template(by_options.values(), lambda agent: agent.assignment.settings.system or "")
    return by_template(by_system, lambda agent: agent.assignment.prompt)


def _rest_of_seen(open: list[Agent], beyond_prompt: _Sample, input_price: float) -> _Rest:
    cost = sum(_left(_own_tokens(agent) * input_price + beyond_prompt.mean, agent.usage.cost) for agent in open)
    return _Rest(cost, beyond_prompt.variance_of_sum(len(open), cost / len(open)), agents=len(open))


def _rest_of_unseen(open: list[Agent], usual_beyond_prompt: float, input_price: float, output_price: float) -> _Rest:
    """Of agents with no finished sibling."""
    rest = _Rest(agents=len(open))
    shared: dict[int, float] = {}
    for agent in open:
        if id(agent.assignment.settings) not in shared:
            shared[id(agent.assignment.settings)] = _shared_tokens(agent.assignment.settings)
        beyond_prompt = max(shared[id(agent.assignment.settings)] * input_price, usual_beyond_prompt)
        rest.cost += max(_own_tokens(agent) * input_price + beyond_prompt - agent.usage.cost, 0)
        rest.unknown += (agent.parent.limits.max_output_tokens or LONG_ANSWER) * output_price
        if (search := agent.assignment.settings.web_search) is not None:
            usual = _cost_of_searches(agent, 1, input_price)
            rest.cost += max(usual - usual_beyond_prompt, 0)
            rest.unknown += _cost_of_searches(agent, search.max_uses, input_price) - usual
    rest.unknown += rest.cost / 2  # tokenizers differ
    return rest


def _cost_of_searches(agent: Agent, searches: int, input_price: float) -> float:
    endpoint, prompt = agent.assignment.settings.endpoint, math.ceil(_own_tokens(agent))
    if endpoint.traits.stands_in or endpoint.known_info is None:
        return 0
    added = tokens_with_searches(prompt, searches, endpoint.traits.name or "") - prompt
    return added * input_price + endpoint.known_info.billing.fees_for(searches)


def _left(expected: float, spent: float) -> float:
    """A job that has not ended will spend some more, however much it has spent."""
    return max(expected - spent, expected / 4, 0)


def _rest_of_map(window: ItemSource, items: list[Item[Job]], of_agents: _Rest) -> _Rest:
    open = [item for item in items if any(job.ending is None for job in _outermost_jobs(item))]
    finished = [item for item in items if all(job.status in ("completed", "failed") for job in _outermost_jobs(item))]
    costs = list(map(_cost_of, finished))
    paid = _Sample()
    for cost in filter(None, costs):
        paid.add(cost)
    rest = _Rest()
    if not paid.count:
        begun = [item for item in open if any(not KINDS[job.kind].has_jobs for job in item.jobs)]
        rest.add(of_agents)
        if begun:
            like_them = (window.unread + len(open) - len(begun)) / len(begun)
            rest.add(of_agents, like_them)
            rest.cost += like_them * sum(_cost_of(item) for item in begun)
        return rest

    # Long items are the last to finish, so those under way count too, at what they are expected to come to.
    mean = paid.mean
    for item in open:
        if spent := _cost_of(item):
            paid.add(spent + _left(mean, spent))

    # Served items are free. On a resume they all come first, so only the latest say how many more there will be.
    latest = [cost > 0 for cost in costs[-100:]]
    unread = window.unread * sum(latest) / len(latest)
    of_open = sum(_left(paid.mean, _cost_of(item)) for item in open)
    rest.cost = max(of_agents.cost, of_open) + unread * paid.mean
    rest.variance = paid.variance_of_sum(len(open) + unread, paid.mean)
    rest.unknown = unread * paid.mean * DRIFT
    agents = sum(KINDS[job.kind].calls_model for item in finished for job in item.jobs) / len(finished)
    rest.agents = max(of_agents.agents, len(open) * agents) + unread * agents
    return rest


def _outermost_jobs(item: Item[Job]) -> list[Job]:
    """Its subflow, or in a graph each try of its node."""
    return [job for job in item.jobs if job.parent is item.jobs[0].parent]


def _cost_of(item: Item[Job]) -> float:
    return sum(job.usage.cost for job in _outermost_jobs(item))


def _price_of(endpoint: Endpoint, finished: Iterable[Agent]) -> tuple[float, float]:
    if (price := endpoint.usual_price) is not None:
        share = BATCH_SHARE if endpoint.traits.is_batched else 1
        return price.input * share, price.output * share
    usages = [agent.usage for agent in finished if agent.usage.cost_known]
    if usages:  # output mostly costs five times as much as input
        rate = sum(each.cost for each in usages) / sum(each.input_tokens + 5 * each.output_tokens for each in usages)
        return rate, 5 * rate
    if endpoint.traits.is_runner:
        return 0, 0
    raise _NoPrice


def _shared_tokens(settings: Settings) -> float:
    tools = json.dumps(list(settings.definitions)) if settings.tools else ""
    return rough_tokens(settings.system or "") + rough_tokens(tools)


def _own_tokens(agent: Agent) -> float:
    tokens = rough_tokens(agent.assignment.prompt)
    for message in agent.assignment.history:
        tokens += rough_tokens(message["content"] or "")
    for attachment in agent.assignment.attachments:
        kind = attachment["media_type"]
        if kind.startswith("image/"):
            tokens += USUAL_IMAGE_TOKENS
        elif kind.startswith("text/") or kind.endswith(("json", "xml")):
            tokens += attachment["size"] / 4
        else:
            tokens += USUAL_IMAGE_TOKENS * math.ceil(attachment["size"] / _BYTES_LIKE_AN_IMAGE)
    return tokens
