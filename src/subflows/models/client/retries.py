"""Whether a failed request is sent again, and when. No other layer retries."""

from __future__ import annotations

import math

from subflows.core.errors import ProviderError
from subflows.core.limits import Limits, given
from subflows.core.scheduling.tasks import Clock

MAX_RETRY_AFTER = 900
RETRIES_BEFORE_FALLBACK = 2


def back_off(failures: int, clock: Clock) -> float:
    """Seconds to wait after so many failures: from a quarter of a second up to 16, with jitter."""
    return min(0.25 * 2.0 ** min(failures, 8), 16) * clock.random.uniform(0.5, 1)


def is_retryable(error: ProviderError) -> bool:
    return error.retry and (error.retry_after or 0) <= MAX_RETRY_AFTER


class Retries:
    """One call's failures at one endpoint.

    `max_retries` is for failures that are the request's own. Those of an endpoint that answers nobody use up
    `outage_timeout` instead, unless the user set `max_retries` or gave the model a fallback.
    """

    def __init__(self, limits: Limits, has_fallback: bool, answers: int) -> None:
        chosen = given(limits)
        self._has_fallback = has_fallback
        self._allowed = math.inf if limits.max_retries is None else limits.max_retries
        if has_fallback:
            self._allowed = min(self._allowed, RETRIES_BEFORE_FALLBACK)
        self.has_own_limit = chosen.get("max_retries") is not None
        """The user chose a number of retries, so the call spends them and never queues behind a probe."""
        self.outage_timeout = math.inf if limits.outage_timeout is None else limits.outage_timeout
        if "max_retries" in chosen and "outage_timeout" not in chosen:
            self.outage_timeout = math.inf
        self.failures = 0
        self.fails_alone = False
        """The endpoint has answered others between two of this request's failures."""
        self._used = 0
        self._answers = answers  # the endpoint's count, when this call began or last failed
        self._failing_since = math.inf

    def failing_since(self, answers: int) -> float:
        """When it first failed after the endpoint's last answer. Infinite if it has not."""
        return self._failing_since if answers == self._answers else math.inf

    def count(self, error: ProviderError, now: float, answers: int, in_outage: bool) -> None:
        others_got_answers = answers != self._answers
        is_rate_limit = error.status == 429
        if self.failures and others_got_answers and not is_rate_limit:
            self.fails_alone = True
        self._failing_since = min(self.failing_since(answers), now)
        self._answers = answers
        self.failures += 1

        if self._has_fallback or error.billed:  # waiting out an outage must not run up a bill
            self._used += 1
        elif is_rate_limit:
            is_queue_pressure = others_got_answers
            self._used += self.has_own_limit and not is_queue_pressure
        elif self.has_own_limit or self.failures == 1 or (self.fails_alone and not in_outage):
            self._used += 1

    @property
    def are_used_up(self) -> bool:
        return self._used > self._allowed
