"""How many jobs a workflow may start, and who wrote it, since code that a model wrote may start fewer."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from subflows.core.errors import LimitError
from subflows.core.limits import Limits

OTHER_JOBS_PER_AGENT = 32


class Author(enum.Enum):
    HOST = enum.auto()
    BOTH = enum.auto()
    """The host wrote it, and a model has changed it."""
    MODEL = enum.auto()


class Authorship(NamedTuple):
    """Who wrote a flow's function and its input."""

    author: Author = Author.HOST
    holds_model_code: bool = False
    """The run is a script or a graph that a model wrote, and no saved workflow lies between that and this flow."""
    untrusted: bool = False
    """A script or a model wrote the input, here or above, which limits what the flow may attach."""

    def of_subflow(self, untrusted: bool) -> Authorship:
        if self is BY_THE_HOST and not untrusted:
            return self
        return Authorship(Author.HOST, self.holds_model_code and not untrusted, self.untrusted or untrusted)


BY_THE_HOST = Authorship()


class Refusal(NamedTuple):
    error: LimitError
    depth: int
    """Of the outermost flow that has no room."""


class Quota:
    """The jobs under one flow, its subflows' included. Each counts against every quota above it too."""

    __slots__ = ("agents", "depth", "limits", "max_agents", "max_others", "others", "parent", "scripts")

    def __init__(self, parent: Quota | None, limits: Limits) -> None:
        self.parent = parent
        self.limits = limits
        self.max_agents = limits.max_jobs
        self.scripts: int | None = None  # if the flow runs the outermost script, the other scripts under it
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.agents = self.others = 0
        self.max_others: int | None = None

    def _lineage(self) -> Iterator[Quota]:
        quota: Quota | None = self
        while quota is not None:
            yield quota
            quota = quota.parent

    def confine(self, host_jobs: int | None) -> None:
        """Apply `max_script_jobs`. With `host_jobs`, those and the jobs so far come on top."""
        cap = self.limits.max_script_jobs
        if cap is None:
            return
        self.max_agents = cap
        self.max_others = max(cap, 32) * OTHER_JOBS_PER_AGENT
        if host_jobs is not None:
            self.max_agents += self.agents + host_jobs
            self.max_others += self.others + host_jobs
        if self.limits.max_jobs is not None:
            self.max_agents = min(self.max_agents, self.limits.max_jobs)

    def check_depth(self) -> None:
        for quota in self._lineage():
            cap = quota.limits.max_depth
            if cap is not None and self.depth - quota.depth >= cap:
                raise LimitError(
                    f"subflows are nested too deeply (max_depth is {cap}). Flatten them; the host sets it."
                )

    def refusal(self, is_agent: bool) -> Refusal | None:
        """Why there is no room for one more job, if so."""
        refusal = None
        quota: Quota | None = self
        while quota is not None:
            if is_agent:
                count, cap = quota.agents, quota.max_agents
            else:
                count, cap = quota.others, quota.max_others
            if cap is not None and count >= cap:
                error = refusal.error if refusal else quota.too_many(is_agent, cap)
                refusal = Refusal(error, quota.depth)
            quota = quota.parent
        return refusal

    def count(self, is_agent: bool) -> None:
        quota: Quota | None = self
        while quota is not None:
            if is_agent:
                quota.agents += 1
            else:
                quota.others += 1
            quota = quota.parent

    def count_script(self) -> Refusal | None:
        """Each script takes a process, so the scripts under one script are capped as its agents are."""
        for quota in self._lineage():
            if quota is self or quota.scripts is None:
                continue
            quota.scripts += 1
            cap = self.limits.max_script_jobs
            if cap is None or quota.scripts <= cap:
                return None
            error = LimitError(f"a script can start {cap} other scripts; the host sets max_script_jobs.")
            return Refusal(error, quota.depth)
        self.scripts = 0
        return None

    def too_many(self, is_agent: bool, cap: int) -> LimitError:
        what, limit = "tool calls, subflows, questions and timers", "max_script_jobs"
        if is_agent:
            what = "agents: give each several items in one prompt, and use ctx.tool for what needs no model"
        if is_agent and cap == self.limits.max_jobs:
            limit = "max_jobs"
        return LimitError(f"workflow job limit exceeded (max {cap}). Start fewer {what}; the host sets {limit}.")
