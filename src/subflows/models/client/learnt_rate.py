"""The rate that a provider allows, as learnt from its 429s.

It starts from what the provider just accepted, and grows with the cube of the time since: slowly near the known limit,
where a miss costs a whole pause, and quickly once that is old news. The factors were tuned against the simulated
providers of `tests/models/test_retries.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# What is kept of the rate that met a 429.
_AFTER_A_NEAR_MISS = 0.9
_AFTER_A_SEARCH = 0.55  # it was growing fast, so it had overshot further
_AFTER_NO_ANSWER = 0.8

# The first wave gives two estimates of the limit. These keep a little under each.
_OF_THE_LOW_ESTIMATE = 0.92
_OF_THE_HIGH_ESTIMATE = 0.94

_SECONDS_TO_DOUBLE = 36
_CLIMB_PER_SECOND = 0.8  # toward the high estimate, as a share of the starting rate
_ENOUGH_ACCEPTED = 8  # fewer requests than this don't show the limit, so it is searched for
_SEARCH_GROWTH = 3  # each second
_LONGEST_SEARCH = 20  # seconds; this only keeps the power finite
_COSTLY_PAUSE = 0.5  # seconds; after a shorter one, it is cheap to start again from what was measured

SHORTEST_SPAN = 0.05
"""Seconds. No rate is measured over less."""


@dataclass(frozen=True, slots=True)
class Wave:
    """The requests that led to a pause."""

    sent: list[float]
    """When each went, in order."""
    accepted: int
    refused_at: float
    """When the request went whose 429 began the pause."""
    retry_after: float
    """What that 429 asked for."""
    resumed_at: float

    @property
    def lead_up(self) -> float:
        return self.refused_at - self.sent[0]

    @property
    def pause(self) -> float:
        return self.resumed_at - self.refused_at

    @property
    def accepted_rate(self) -> float:
        return max(self.accepted, 1) / max(self.resumed_at - self.sent[0], SHORTEST_SPAN)


@dataclass(frozen=True, slots=True)
class LearntRate:
    """In requests a second."""

    start: float
    high_estimate: float = 0.0
    """A rate that the first wave leaves possible, and that is reached sooner."""
    is_searching: bool = False

    def after(self, seconds: float) -> float:
        if self.is_searching:
            growth: float = _SEARCH_GROWTH ** min(seconds, _LONGEST_SEARCH)
        else:
            growth = 1 + (seconds / _SECONDS_TO_DOUBLE) ** 3
        climbing = min(self.high_estimate, self.start * (1 + _CLIMB_PER_SECOND * seconds))
        return max(self.start * growth, climbing)

    @staticmethod
    def first(wave: Wave) -> LearntRate:
        """From requests that were not spaced.

        A busy client is slow to send them and to read the 429s, which stretches the pause. So what went before the
        first 429 is taken to have fitted one of the provider's windows, and the rest the whole windows since.
        """
        window = wave.retry_after
        windows = max(1, wave.pause // window)
        early = min(wave.accepted, sum(time < wave.refused_at for time in wave.sent))
        low = max(early / (wave.lead_up + window), wave.accepted / (wave.lead_up + windows * window))
        high = max(early, wave.accepted / windows) / max(wave.lead_up, window)
        return LearntRate(
            start=max(wave.accepted_rate, _OF_THE_LOW_ESTIMATE * low),
            high_estimate=_OF_THE_HIGH_ESTIMATE * high,
            is_searching=wave.accepted < _ENOUGH_ACCEPTED,
        )

    def lowered(self, wave: Wave, age: float) -> LearntRate:
        """This rate met a 429 when it had grown for `age` seconds."""
        refused_rate = self.after(age)
        if not wave.accepted:  # the pause was too short, which says little about the rate
            return LearntRate(refused_rate * _AFTER_NO_ANSWER)
        has_held_for_a_while = wave.lead_up >= wave.pause / 2
        if has_held_for_a_while:
            return LearntRate(refused_rate * (_AFTER_A_SEARCH if self.is_searching else _AFTER_A_NEAR_MISS))
        if wave.pause <= _COSTLY_PAUSE:
            return LearntRate(wave.accepted_rate)
        halfway = math.sqrt(wave.accepted_rate * refused_rate)
        return LearntRate(max(wave.accepted_rate, halfway))
