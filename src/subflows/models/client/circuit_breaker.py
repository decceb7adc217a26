"""An endpoint's circuit breaker: while it answers nobody, one request probes it and the others wait.

The breaker is shared by every run that calls the endpoint, but no run is failed on another's evidence. Each has its
own `ErrorStreak`: it sends a request of its own before it waits, counts its own time, and is shown only its own errors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from subflows.core.errors import ProviderError
from subflows.core.scheduling.tasks import Callback, Signal, Tasks
from subflows.models.client.retries import back_off

TRIP_AT = 3
"""Different requests that fail in a row. One or two may just be requests that the provider chokes on."""
FORBIDDEN_TO_GIVE_UP = 16
"""403s in a row from an endpoint that has never answered. Moderation and firewalls give 403 for single requests."""
PROBE_SECONDS = 60.0
"""How long a probe may go unanswered before another joins it. It may hang until its model's `stall_timeout`."""
FORGET_SECONDS = 60.0
"""How long after its last failure an endpoint that nobody is calling counts as healthy again."""


@dataclass(slots=True, eq=False)
class ErrorStreak:
    """One run's errors at one endpoint since its last answer. It holds only while `epoch` is the breaker's."""

    epoch: int = -1
    since: float = math.inf
    error: ProviderError | None = None
    """The latest of its own."""
    has_probed: bool = False
    forbidden: int = 0
    is_permanent: bool = False
    """A bad key or an exhausted quota: its queued jobs fail unsent, unless a request in flight succeeds."""


class CircuitBreaker:
    """Closed, or open. Any success closes it, and ends every run's streak.

    Invariants:
    - `is_clear` means that no request has failed since the last success. It is then closed, and nobody waits.
    - The timer is set whenever it is open and a call waits.
    """

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self.is_clear = True
        self.is_open = False
        self.answers = 0
        self.in_flight = 0
        self._epoch = 0  # goes up whenever it becomes clear
        self._failing = 0
        self._failed_probes = 0
        self._next_probe = self._forget_at = 0.0
        self._probes: set[object] = set()
        self._waiting: dict[ErrorStreak, dict[object, Signal]] = {}
        self._cancel_timer: Callback | None = None

    # Before a request

    def admits(self, call: object, streak: ErrorStreak, *, queues: bool) -> bool:
        """Whether the call may send now. If it `queues`, it sends to an open breaker only as the probe."""
        now = self._tasks.now()
        if now > self._forget_at and not self._waiting and not self.in_flight:
            self._close()
        if self.is_permanent(streak):
            return False
        if not self.is_open or not queues or call in self._probes:
            return True
        self._join(streak)
        if streak.has_probed and now < self._next_probe:
            return False
        self._begin_probe(call, streak)
        return True

    def is_permanent(self, streak: ErrorStreak) -> bool:
        return streak.epoch == self._epoch and streak.is_permanent

    def streak_began(self, streak: ErrorStreak) -> float:
        return streak.since if streak.epoch == self._epoch else math.inf

    async def wait(self, call: object, streak: ErrorStreak) -> None:
        """Until the breaker closes, the call is picked to probe, or a permanent error is confirmed."""
        woken = self._waiting.setdefault(streak, {})[call] = self._tasks.signal()
        if self._cancel_timer is None:
            self._set_timer()
        try:
            await woken.wait()
        finally:
            self._remove(call, streak)

    # After a request

    def succeeded(self) -> None:
        self.answers += 1
        if not self.is_clear:
            self._close()

    def refused(self, error: ProviderError, streak: ErrorStreak) -> None:
        """The provider says that no request can succeed for now."""
        self._note(error, streak)
        if error.status == 403:
            streak.forbidden += 1
            streak.is_permanent |= not self.answers and streak.forbidden >= FORBIDDEN_TO_GIVE_UP
        else:
            streak.is_permanent = True

    def failed(self, call: object, error: ProviderError, streak: ErrorStreak, *, is_evidence: bool) -> None:
        """A passing fault. `is_evidence` if it is a further request to fail, and may not be failing on its own."""
        self._note(error, streak)
        self._failing += is_evidence
        if call in self._probes:
            self._probes.remove(call)
            self._plan_probe(error)
        elif self._failing >= TRIP_AT:
            self.trip(error)

    def trip(self, error: ProviderError) -> None:
        if not self.is_open:
            self.is_open = True
            self._plan_probe(error)

    def leave(self, call: object) -> None:
        """The call's turn is over. If it was to probe and has shown nothing, another may."""
        if call in self._probes:
            self._probes.remove(call)
            self._next_probe = self._tasks.now()
            self._set_timer()
        if not self.in_flight:  # so no success can overturn a permanent error any more
            self._wake([streak for streak in self._waiting if streak.is_permanent])

    def _note(self, error: ProviderError, streak: ErrorStreak) -> None:
        self.is_clear = False
        self._forget_at = max(self._forget_at, self._tasks.now() + (error.retry_after or 0) + FORGET_SECONDS)
        self._join(streak)
        streak.error, streak.has_probed = error, True

    def _join(self, streak: ErrorStreak) -> None:
        if streak.epoch != self._epoch:
            streak.epoch, streak.since = self._epoch, self._tasks.now()
            streak.error, streak.forbidden = None, 0
            streak.has_probed = streak.is_permanent = False

    def _close(self) -> None:
        self.is_clear, self.is_open = True, False
        self._epoch += 1
        self._failing = self._failed_probes = 0
        self._probes.clear()
        self._wake(list(self._waiting))

    # Probes

    def _begin_probe(self, call: object, streak: ErrorStreak) -> None:
        self._probes.add(call)
        streak.has_probed = True
        self._next_probe = self._tasks.now() + PROBE_SECONDS
        self._set_timer()

    def _plan_probe(self, error: ProviderError) -> None:
        self._failed_probes += 1
        self._next_probe = self._tasks.now() + max(error.retry_after or 0, back_off(self._failed_probes, self._tasks))
        self._set_timer()

    def _set_timer(self) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None
        if self.is_open and self._waiting:
            self._cancel_timer = self._tasks.timer(max(self._next_probe - self._tasks.now(), 0), self._pick_probe)

    def _pick_probe(self) -> None:
        """Runs take turns. Within one the pick is random, so that a stretch of bad requests can't hold up the rest."""
        self._cancel_timer = None
        streak = next(iter(self._waiting))
        calls = self._waiting[streak] = self._waiting.pop(streak)
        call = self._tasks.random.choice(list(calls))
        calls[call].set()
        self._remove(call, streak)
        self._begin_probe(call, streak)

    def _wake(self, streaks: list[ErrorStreak]) -> None:
        for streak in streaks:
            for woken in self._waiting.pop(streak).values():
                woken.set()
        if streaks:
            self._set_timer()

    def _remove(self, call: object, streak: ErrorStreak) -> None:
        calls = self._waiting.get(streak)
        if calls is not None:
            calls.pop(call, None)
            if not calls:
                del self._waiting[streak]
                self._set_timer()
