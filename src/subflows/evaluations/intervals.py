"""Intervals for a mean score that stay valid however often they are looked at, and whenever one stops.

They are the betting confidence sequences of Waudby-Smith and Ramdas, "Estimating means of bounded random variables by
betting" (JRSS B, 2024), with the capital spread over a fixed grid of constant bets. A gambler bets that each score will
be above m. If the true mean is at most m, no bet pays on average, so by Ville's inequality the chance that the capital
ever grows by 1 / error is at most `error`. Every m at which it has is ruled out. The upper end mirrors this.

Constant bets make the capital a function of how often each score has come, so memory and time don't grow with cases.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping

_STAKES = tuple(1 / (1 + 2.0**power) for power in range(-4, 8))
"""The share of its capital that each bet risks: from 94%, for scores that hardly vary, to 0.8%, for a close call."""
_STEPS = 100
"""A score counts in part for the two hundredths around it. That keeps its mean, and can only widen the interval."""
_HALVINGS = 40
_MOST_CASES = 10_000_000
"""That `cases_to_settle` looks ahead."""


class Scores:
    """Independent scores from 0 to 1. The true mean ever leaves the interval with a chance of at most `error`.

    A case that has no score counts as 0 for the lower end and as 1 for the upper, so it may be lost for any reason.
    """

    def __init__(self, error: float) -> None:
        self.count = 0
        self.unscored = 0
        self._sum = 0.0
        self._goal = math.log(len(_STAKES) * 2 / error)  # each bet has an equal share, and each end half of the error
        self._gains: defaultdict[float, float] = defaultdict(float)
        self._losses: defaultdict[float, float] = defaultdict(float)  # of 1 - score

    def add(self, score: float) -> None:
        self.count += 1
        self._sum += score
        step, rest = divmod(score * _STEPS, 1)
        for value, weight in ((step / _STEPS, 1 - rest), ((step + 1) / _STEPS, rest)):
            if weight:
                self._gains[value] += weight
                self._losses[1 - value] += weight

    def add_unscored(self) -> None:
        self.unscored += 1
        self._gains[0] += 1
        self._losses[0] += 1

    @property
    def mean(self) -> float | None:
        return self._sum / self.count if self.count else None

    def interval(self) -> tuple[float, float]:
        return self._lowest(self._gains), 1 - self._lowest(self._losses)

    def is_above(self, bar: float) -> bool:
        return _log_capital(self._gains, bar) >= self._goal

    def is_below(self, bar: float) -> bool:
        return _log_capital(self._losses, 1 - bar) >= self._goal

    def cases_to_settle(self, bar: float) -> int | None:
        """How many in all would put the interval on one side of `bar`, if the scores went on as they have."""
        seen = self.count + self.unscored
        if not self.count:
            return None
        growths = _growths(self._gains, bar), _growths(self._losses, 1 - bar)

        def settles(cases: int) -> bool:
            return any(_log_sum([growth * cases / seen for growth in side]) >= self._goal for side in growths)

        cases = bisect.bisect_left(range(_MOST_CASES), True, lo=min(seen, _MOST_CASES), key=settles)
        return cases if cases < _MOST_CASES else None

    def _lowest(self, counts: Mapping[float, float]) -> float:
        """The capital falls as the mean that it bets against rises."""
        ruled_out, possible = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (ruled_out + possible) / 2
            if _log_capital(counts, middle) >= self._goal:
                ruled_out = middle
            else:
                possible = middle
        return ruled_out


def _log_capital(counts: Mapping[float, float], mean: float) -> float:
    return _log_sum(_growths(counts, mean))


def _growths(counts: Mapping[float, float], mean: float) -> list[float]:
    """The logarithm of what each bet has made of 1."""
    return [sum(count * math.log1p(stake * (value / mean - 1)) for value, count in counts.items()) for stake in _STAKES]


def _log_sum(logs: list[float]) -> float:
    largest = max(logs)
    return largest + math.log(sum(math.exp(each - largest) for each in logs))
