"""What is known of each variant, and which cases to run next. It depends on the scores and costs alone, not on time."""

from __future__ import annotations

import math
import statistics
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from subflows.agents.overrides import Overrides
from subflows.evaluations.intervals import Scores

Stop = Literal["passed", "failed", "dearer", "cases", "limit", "unavailable", "errors", "unmatched"]

ERROR = 0.05
"""The chance that any of a report's intervals is wrong."""
PILOT = 10
"""The cases that every variant runs first, which show what it costs. No later wave is smaller."""
_ALL_FAILING = 50  # cases
_COSTS_COMPARED = 1000  # cases
_STANDARD_ERRORS = 3
_KINDS_OF_ERROR = 20


@dataclass(frozen=True, slots=True)
class Outcome:
    """Of one case."""

    score: float | None
    cost: float | None = None
    error: str | None = None


class Variant:
    def __init__(self, name: str, overrides: Overrides, among: int) -> None:
        self.name = name
        self.overrides = overrides
        self.scores = Scores(ERROR / among)
        self.position = 0
        """How far it has come in the order of the cases."""
        self.stopped: Stop | None = None
        self.limit: Stop | None = None
        """Set once it can run no more, whatever its scores."""
        self.wrong = array("L")
        self.errors: Counter[str] = Counter()
        self.failures = 0
        self._lost_in_a_row = 0
        self._spent: float | None = 0.0
        self._costs: dict[int, float] = {}

    def add(self, case: int, outcome: Outcome) -> None:
        if outcome.error is not None and (outcome.error in self.errors or len(self.errors) < _KINDS_OF_ERROR):
            self.errors[outcome.error] += 1
        if outcome.score is None:
            self.scores.add_unscored()
            self._lost_in_a_row += 1
            return
        self.scores.add(outcome.score)
        self._lost_in_a_row = 0
        self.failures += outcome.error is not None
        if outcome.score < 1:
            self.wrong.append(case)
        if outcome.cost is None or self._spent is None:
            self._spent = None
            return
        self._spent += outcome.cost
        if len(self._costs) < _COSTS_COMPARED:
            self._costs[case] = outcome.cost

    @property
    def cost(self) -> float | None:
        if self._spent is None or not self.scores.count:
            return None
        return self._spent / self.scores.count

    def is_dearer_than(self, other: Variant) -> bool:
        """Case by case, so that long cases don't hide a difference in price."""
        theirs = other._costs
        gaps = [cost - theirs[case] for case, cost in self._costs.items() if case in theirs]
        if self.cost is None or other.cost is None or len(gaps) < PILOT // 2:
            return False
        noise = max(_STANDARD_ERRORS * statistics.stdev(gaps) / math.sqrt(len(gaps)), other.cost * 1e-9)
        return statistics.fmean(gaps) > noise

    def why_stop(self, at_least: float | None, cases: int) -> Stop | None:
        if self.scores.count == self.failures >= _ALL_FAILING:
            return "errors"
        if at_least is not None and self.scores.is_above(at_least):
            return "unmatched" if self.overrides.unfitted else "passed"
        if at_least is not None and self.scores.is_below(at_least):
            return "failed"
        if self._lost_in_a_row >= min(PILOT, cases):
            return self.limit or "unavailable"
        return self.limit or ("cases" if self.position == cases else None)

    def wave(self, at_least: float | None) -> int:
        """How many cases to run at once. Those past the one that settles it are wasted, so it slows near that."""
        if at_least is None:
            return max(PILOT, 4 * self.position)
        needed = self.scores.cases_to_settle(at_least)
        size = self.position // 2
        if needed is not None:
            size = min(size, (needed - self.position) // 2)
        return max(PILOT, self.position // 10, size)


def by_cost(variant: Variant) -> float:
    """An unknown price is never taken for a low one."""
    return math.inf if variant.cost is None else variant.cost


def next_variant(variants: Sequence[Variant], at_least: float | None, end: int) -> Variant | None:
    """Of those that have not come to `end`. With a bar, the cheapest: if it passes, the others need not run."""
    passed = [variant for variant in variants if variant.stopped == "passed"]
    for variant in variants:
        if variant.stopped is None and any(map(variant.is_dearer_than, passed)):
            variant.stopped = "dearer"
    due = [variant for variant in variants if variant.stopped is None and variant.position < end]
    if at_least is None or any(not variant.position for variant in due):
        return min(due, key=lambda variant: variant.position, default=None)
    return min(due, key=by_cost, default=None)
