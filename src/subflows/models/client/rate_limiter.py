"""When the next request to a model may go. One limiter serves every run and child session that calls it."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from subflows.core.scheduling.tasks import Callback, Signal, Tasks
from subflows.core.usage import Usage
from subflows.models.client.learnt_rate import SHORTEST_SPAN, LearntRate, Wave

_SAMPLE = 10.0  # seconds of history that a rate is measured over
_FORGET = 120.0  # seconds without a 429, after which there is no learnt rate
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # seconds
_CALL_SECONDS = 0.01  # how long a woken job has to take its turn before the next is woken too


@dataclass(slots=True, eq=False)
class Ticket:
    """A request that was sent."""

    time: float
    tokens: int


@dataclass(slots=True, eq=False)
class _Waiter:
    called: Signal
    tokens: int
    gone: bool = False


class RateLimiter:
    """Free until the first 429. That stops every job for `Retry-After`, and from then on requests are spaced.

    It spaces requests and does not count those in flight, because providers limit a rate, which few quick calls can
    pass as easily as many slow ones.
    """

    def __init__(self, tasks: Tasks, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self.tasks = tasks
        self.spacing = 60 / requests_per_minute if requests_per_minute else 0.0
        self.token_limit = tokens_per_minute
        self.limited = bool(requests_per_minute or tokens_per_minute)
        self._sent: deque[float] = deque(maxlen=4096)
        self._refused: deque[float] = deque(maxlen=4096)
        self._minute: deque[Ticket] = deque()
        self._minute_tokens = 0.0
        self._next = -math.inf  # when the next request may go
        self._refused_at = -math.inf  # when the request was sent whose 429 began the last pause
        self._resumed_at = -math.inf  # when the last pause ended
        self._rate: LearntRate | None = None  # as learnt then
        self._paused = False
        self._pauses = 0  # pauses since the last answer
        self._first_paused_at = 0.0
        self._retry_after = 0.0  # the seconds that the 429 which began the pause asked for
        self._waiting: dict[object, deque[_Waiter]] = {}
        self._cancel_timer: Callback | None = None

    def delay(self, tokens: int) -> float:
        """Seconds until a request of this size may go."""
        now = self.tasks.now()
        ready = self._next
        if self.token_limit is not None:
            while self._minute and self._minute[0].time <= now - 60:
                self._minute_tokens -= self._minute.popleft().tokens
            over = self._minute_tokens + tokens - self.token_limit
            for ticket in self._minute:
                if over <= 0:
                    break
                over -= ticket.tokens
                ready = max(ready, ticket.time + 60)
        return ready - now if ready - now > 1e-6 else 0.0

    def must_wait(self, tokens: int, was_called: bool) -> bool:
        """A request that has not been called from the queue may not pass those in it."""
        if not self.limited:
            return False
        return (bool(self._waiting) and not was_called) or self.delay(tokens) > 0

    @property
    def is_stuck(self) -> bool:
        """Whether a whole pause has brought no answer."""
        return self._pauses > 1

    def take(self, tokens: int) -> Ticket:
        """A request goes now. Returns its ticket."""
        now = self.tasks.now()
        ticket = Ticket(now, tokens)
        if self.limited:
            if self._paused:
                self._end_pause(now)
            # The learnt rate may make up for one late wake-up. One that the user set is strict.
            if self._rate is None:
                self._next = now + self.spacing
            else:
                gap = 1 / self._rate.after(now - self._resumed_at)
                due = max(self._next, now - gap, self._resumed_at)
                self._next = max(due + gap, now + self.spacing)
            if self.token_limit is not None:
                self._minute.append(ticket)
                self._minute_tokens += tokens
            if now - self._resumed_at > _FORGET and not self._waiting:
                self._rate, self.limited = None, bool(self.spacing or self.token_limit)
            self._set_timer(0)
        self._sent.append(now)
        return ticket

    def answered(self, ticket: Ticket, usage: Usage | None) -> None:
        if self._pauses:
            self._pauses = 0
            if self.tasks.now() - self._first_paused_at > _FORGET:  # that was a usage limit, and says nothing of a rate
                self._rate, self._next = None, ticket.time + self.spacing
                self._set_timer(0)
        if usage is not None and self._minute and ticket.time >= self._minute[0].time:
            tokens = usage.input_tokens + usage.output_tokens
            self._minute_tokens += tokens - ticket.tokens
            ticket.tokens = tokens
            self._set_timer(0)

    def refused(self, ticket: Ticket, retry_after: float | None) -> float:
        """The request got a 429. Returns the seconds for which all are stopped."""
        now = self.tasks.now()
        self._refused.append(ticket.time)
        is_straggler = self._paused or ticket.time < self._resumed_at  # it was sent before the last pause
        if not is_straggler:
            if not self._pauses:
                self._first_paused_at = now
            self._pauses += 1
            self._refused_at, self._paused = ticket.time, True
            if retry_after is None:
                retry_after = self._back_off()
            self._retry_after = max(retry_after, SHORTEST_SPAN)
        self.limited = True
        self._next = max(self._next, now + (retry_after or 0))
        return self._next - now

    def _back_off(self) -> float:
        """For a 429 that names no time."""
        doubled: float = _FIRST_PAUSE * 2 ** min(self._pauses - 1, 6)
        return min(doubled, _LONGEST_PAUSE) * self.tasks.random.uniform(1, 1.1)

    def _end_pause(self, now: float) -> None:
        """The answers to all that was sent before it are likely in, so the rate is measured."""
        start = max(self._resumed_at, self._refused_at - _SAMPLE)
        sent = [time for time in self._sent if time >= start] or [self._refused_at]
        accepted = len(sent) - sum(time >= start for time in self._refused)
        wave = Wave(sent, accepted, self._refused_at, self._retry_after, now)
        if self._rate is None:
            self._rate = LearntRate.first(wave)
        else:
            self._rate = self._rate.lowered(wave, max(self._refused_at - self._resumed_at, 0))
        self._resumed_at, self._paused = now, False

    async def wait(self, group: object, tokens: int, goes_first: bool) -> bool:
        """Queue until called. Groups take turns, so that no run's backlog holds up another run."""
        waiter = _Waiter(self.tasks.signal(), tokens)
        queue = self._waiting.setdefault(group, deque())
        if goes_first:
            queue.appendleft(waiter)
        else:
            queue.append(waiter)
        if self._cancel_timer is None:
            self._set_timer(0)
        try:
            await waiter.called.wait()
        finally:
            self._leave(group, waiter)
        return True

    def wake_all(self) -> None:
        for queue in self._waiting.values():
            for waiter in queue:
                waiter.called.set()

    def _leave(self, group: object, waiter: _Waiter) -> None:
        waiter.gone = True
        queue = self._waiting.get(group)
        while queue and queue[0].gone:
            queue.popleft()
        if queue is not None and not queue:
            del self._waiting[group]
            if not self._waiting:
                self._set_timer(0)

    def _set_timer(self, at_least: float) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None
        if self._waiting:
            first = next(iter(self._waiting.values()))[0]
            self._cancel_timer = self.tasks.timer(max(self.delay(first.tokens), at_least), self._call_next)

    def _call_next(self) -> None:
        self._cancel_timer = None
        group = next(iter(self._waiting))
        waiter = self._waiting[group][0]
        if self.delay(waiter.tokens):
            self._set_timer(0)
            return
        self._waiting[group] = self._waiting.pop(group)
        self._leave(group, waiter)
        waiter.called.set()
        self._set_timer(_CALL_SECONDS)
