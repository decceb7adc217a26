"""What is counted as a run goes, so that showing one with a million jobs needs to read none of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from subflows.core.jobs.log import Entry
from subflows.core.jobs.tree import Job
from subflows.core.kinds import KINDS
from subflows.core.records import was_served
from subflows.core.usage import NO_USAGE, Tally

# Every commit rewrites the overview, so each of its lists is bounded.
MOST_MAPS = 20
MOST_SPANS = 100
MOST_MODELS = 20


@dataclass(slots=True)
class MapCount:
    """A map that lies in no other."""

    path: str
    total: int | None
    """Its items, if their number is known."""
    began_at: float
    first: int
    """Its jobs lie among the positions from this up to `end`."""
    end: int
    started: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    failed_jobs: int = 0
    """Inside its items. An item may complete all the same."""
    ended_at: float | None = None
    """Of the item that ended last."""
    spent: Tally = field(default_factory=lambda: Tally(NO_USAGE))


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
    maps: list[MapCount] = field(default_factory=list)
    spans: list[list[int]] | None = field(default_factory=list)
    """The positions of the jobs outside those maps, as `[first, end]`. `None` if they are too scattered."""
    models: dict[str, Tally] = field(default_factory=dict)
    """What the agents that have ended spent, in every attempt."""


class OverviewBuilder:
    """Keeps one attempt's overview up to date from its log."""

    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._begun: set[Job] = set()
        self._maps: dict[str, MapCount] = {}
        self._next = 0

    def read(self, entries: Iterable[Entry[Job]]) -> None:
        overview = self._overview
        for type, job, at, data in entries:
            if type == "job.queued":
                self._queued(job)
            elif type == "job.started":
                self._begun.add(job)
                overview.run_again += job.reason is not None  # while it is queued, an older run may yet serve it
                self._count_open(job, 1)
                self._move_agent(job, "queued", "running")
            elif type == "job.ended":
                self._ended(job, at)
            elif type == "map.started" and job.item is None and len(overview.maps) < MOST_MAPS:
                assert isinstance(data, dict)
                self._maps[data["name"]] = MapCount(data["name"], data["total"], at, self._next, self._next)
                overview.maps.append(self._maps[data["name"]])

    def _map_of(self, job: Job) -> tuple[MapCount | None, bool]:
        """The counted map that a job lies in, and whether it is one of its items."""
        item = job.item
        if item is None:
            return None, False
        while item.outer is not None:
            item = item.outer
        return self._maps.get(item.window.path), item.path == job.path

    def _queued(self, job: Job) -> None:
        overview, spans = self._overview, self._overview.spans
        overview.agents["queued"] += KINDS[job.kind].calls_model
        self._next = job.order + 1
        counted, is_item = self._map_of(job)
        if counted is not None:
            counted.end = self._next
            counted.started += is_item
        elif spans and spans[-1][1] == job.order:
            spans[-1][1] = self._next
        elif spans is not None and len(spans) < MOST_SPANS:
            spans.append([job.order, self._next])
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

    def _ended(self, job: Job, at: float) -> None:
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
        counted, is_item = self._map_of(job)
        if counted is None:
            return
        if is_item:
            setattr(counted, status, getattr(counted, status) + 1)
            counted.spent.add(usage)
            counted.ended_at = at
        elif status == "failed" and not KINDS[job.kind].has_jobs:
            counted.failed_jobs += 1
