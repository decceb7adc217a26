"""A run's work as people count it: a map by its items, other jobs one by one, and each failure once."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from subflows.core.usage import NO_USAGE, Tally

ERRORS_SHOWN = 3
OPEN = ("queued", "running", "waiting")

_ERRORS_KEPT = 100
_ERROR_WIDTH = 200
_OTHER = ""
_PASSED_ON = re.compile(r"""^(?:(?:JobError: )?job (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*") failed: )+""")


class Errors(Counter[str]):
    """How often each has come. Those after the first hundred are counted together."""

    @staticmethod
    def of(error: str | None) -> Errors:
        return Errors({own_error(error or "failed")[:_ERROR_WIDTH]: 1})

    def add(self, others: Errors) -> None:
        for error, count in others.items():
            has_room = error in self or len(self) < _ERRORS_KEPT
            self[error if has_room else _OTHER] += count

    def take_back(self, others: Errors) -> None:
        for error, count in others.items():
            self[error if error in self else _OTHER] -= count

    def commonest(self) -> dict[str, int]:
        named = [(error, count) for error, count in self.most_common(ERRORS_SHOWN + 1) if count and error != _OTHER]
        return dict(named[:ERRORS_SHOWN])


@dataclass(slots=True)
class ItemCount:
    """The items of one map, or of several."""

    total: int | None = 0
    """`None` if their number is not known."""
    started: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    failed_jobs: int = 0
    """Inside items that did not fail. An item of an inner map counts as one job."""

    @property
    def ended(self) -> int:
        return self.completed + self.failed + self.cancelled

    def __str__(self) -> str:
        done = self.completed + self.failed
        parts = [plural(done, "item")]
        if self.total is not None:
            parts = [f"{done:,} of {plural(max(self.total, self.started), 'item')}"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.cancelled:
            parts.append(f"{self.cancelled:,} cancelled")
        if self.failed_jobs:
            parts.append(f"{plural(self.failed_jobs, 'failure')} inside items that went on")
        return ", ".join(parts)


@dataclass(slots=True)
class MapCount:
    """A map that lies in no other."""

    path: str
    items: ItemCount
    began_at: float
    first: int
    """Its jobs lie among the positions from this up to `end`."""
    end: int
    is_subflow: bool = False
    """A subflow with its path stands for it, as in a graph."""
    ended_at: float | None = None
    """Of the item that ended last."""
    spent: Tally = field(default_factory=lambda: Tally(NO_USAGE))
    errors: Errors = field(default_factory=Errors)


@dataclass(slots=True)
class Counts:
    """Of a run's latest attempt. Its size is bounded, since every commit rewrites it."""

    jobs: Counter[str] = field(default_factory=Counter)
    """Those outside maps, by status. A subflow that fails after a failure inside it is left out."""
    reused: int = 0
    """Of those jobs."""
    items: ItemCount = field(default_factory=ItemCount)
    """Of all the maps that lie in no other."""
    reused_in_items: int = 0
    maps: list[MapCount] = field(default_factory=list)
    """The first of those maps."""
    errors: Errors = field(default_factory=Errors)

    @property
    def failures(self) -> int:
        return self.jobs["failed"] + self.items.failed + self.items.failed_jobs

    def progress(self) -> dict[str, int]:
        """Items and other jobs together, for one meter."""
        items, jobs = self.items, self.jobs
        endings = {status: jobs[status] + getattr(items, status) for status in ("completed", "failed", "cancelled")}
        return {"all": jobs.total() + max(items.total or 0, items.started), **endings}

    def when(self, status: str) -> Counts:
        """As they read in a run with this status, in which what has not ended may be waiting, or never will end."""
        if status == "running":
            return self
        jobs = Counter({name: count for name, count in self.jobs.items() if name not in OPEN})
        jobs["waiting" if status == "paused" else "cancelled"] += self.jobs.total() - jobs.total()
        return replace(self, jobs=+jobs)

    def text(self, jobs: str | None = None) -> str:
        """In a line, with these words for the jobs outside maps."""
        if jobs is None:
            jobs = self._jobs_text()
        if not self.items.started:
            return jobs or "no jobs"
        line = str(self.items)
        if self.reused_in_items:
            line += f", {plural(self.reused_in_items, 'job')} reused"
        return f"{line} | other jobs: {jobs}" if jobs else line

    def _jobs_text(self) -> str:
        jobs = {**self.jobs, "reused": self.reused, "completed": self.jobs["completed"] - self.reused}
        statuses = (*OPEN, "reused", "completed", "failed", "cancelled")
        return ", ".join(f"{jobs[status]:,} {status}" for status in statuses if jobs.get(status))


def own_error(error: str) -> str:
    """Without the paths that `unwrap` puts in front, which would make every item's error a different one."""
    return _PASSED_ON.sub("", error)


def is_passed_on(error: str) -> bool:
    """Whether a subflow with this error has only unwrapped a job that failed."""
    return _PASSED_ON.match(error) is not None


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
