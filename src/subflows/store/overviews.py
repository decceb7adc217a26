"""What is counted as a run goes, so that showing one with a million jobs needs to read none of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from subflows.core.counts import Counts, MapCount
from subflows.core.jobs.log import Entry
from subflows.core.jobs.tree import Job
from subflows.core.kinds import KINDS
from subflows.core.records import was_served
from subflows.core.usage import NO_USAGE, Tally

# Every commit rewrites the overview, so each of its lists is bounded.
MOST_SPANS = 100
MOST_MODELS = 20


@dataclass(slots=True)
class Overview:
    """Of the latest attempt, but for `models`."""

    agents: Counter[str] = field(default_factory=Counter)
    """How many have each status."""
    running: int = 0
    waits: int = 0
    """Open questions and timers."""
    reused: int = 0
    run_again: int = 0
    counts: Counts = field(default_factory=Counts)
    spans: list[list[int]] | None = field(default_factory=list)
    """The positions of the jobs outside `maps`, as `[first, end]`. `None` if they are too scattered."""
    models: dict[str, Tally] = field(default_factory=dict)
    """What the agents that have ended spent, in every attempt."""

    @property
    def maps(self) -> list[MapCount]:
        """The counted maps that have no subflow to stand for them."""
        return [each for each in self.counts.maps if not each.is_subflow]


class OverviewBuilder:
    """Keeps one attempt's overview up to date from its log."""

    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._begun: set[Job] = set()

    def read(self, entries: Iterable[Entry[Job]], counts: Counts) -> None:
        overview = self._overview
        overview.counts = counts
        maps = {each.path for each in overview.maps}
        for type, job, _, _ in entries:
            if type == "job.queued":
                self._queued(job, maps)
            elif type == "job.started":
                self._begun.add(job)
                overview.run_again += job.reason is not None  # while it is queued, an older run may yet serve it
                self._count_open(job, 1)
                self._move_agent(job, "queued", "running")
            elif type == "job.ended":
                self._ended(job)

    def _queued(self, job: Job, maps: set[str]) -> None:
        overview, spans = self._overview, self._overview.spans
        overview.agents["queued"] += KINDS[job.kind].calls_model
        if job.item is not None and job.item.outermost.window.path in maps:
            return
        if spans and spans[-1][1] == job.order:
            spans[-1][1] += 1
        elif spans is not None and len(spans) < MOST_SPANS:
            spans.append([job.order, job.order + 1])
        else:
            overview.spans = None

    def _count_open(self, job: Job, change: int) -> None:
        if KINDS[job.kind].only_waits:
            self._overview.waits += change
        else:
            self._overview.running += change

    def _move_agent(self, job: Job, before: str, after: str) -> None:
        if KINDS[job.kind].calls_model:
            self._overview.agents[before] -= 1
            self._overview.agents[after] += 1

    def _ended(self, job: Job) -> None:
        assert job.ending is not None
        overview, status, usage = self._overview, job.ending.status, job.ending.usage
        self._move_agent(job, "running" if job in self._begun else "queued", status)
        if job in self._begun:
            self._begun.remove(job)
            self._count_open(job, -1)
        else:
            overview.run_again += job.reason is not None
        overview.reused += was_served(job)
        if (model := job.model_label) is not None and usage is not NO_USAGE:
            if model in overview.models:
                overview.models[model].add(usage)
            elif len(overview.models) < MOST_MODELS:
                overview.models[model] = Tally(usage)
