"""Budgets that hold under any concurrency: a request reserves the most that it can cost before it is sent."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from subflows.core.limits import Limits
from subflows.core.results import Usage

FIRST_GUESS = 512
"""The smallest output cap worth sending while nothing is known of a run's answers, and others could make room."""
ROOMY = 16384
"""The largest cap that a request gets unasked, since one that is cancelled in flight keeps its whole reservation."""


class Ledger:
    """One budget: a child session's, a run's or a subflow's."""

    def __init__(self, limits: Limits) -> None:
        self.max_tokens = math.inf if limits.token_budget is None else limits.token_budget
        self.max_cost = math.inf if limits.cost_budget is None else limits.cost_budget
        self.tokens = self.held_tokens = 0
        self.cost = self.held_cost = 0.0
        self.holds = 0
        self.waiting: deque[Reservation] = deque()  # only ever while there are holds, whose end serves it

    @property
    def charged(self) -> tuple[int, float]:
        """What it must count as spent if the process dies now."""
        return self.tokens + self.held_tokens, self.cost + self.held_cost

    def carry(self, usage: Usage, charged: Sequence[float] | None) -> None:
        """Start from what earlier drives spent."""
        tokens, cost = charged or (0, 0)
        self.tokens, self.cost = max(usage.input_tokens + usage.output_tokens, int(tokens)), max(usage.cost, cost)

    def serve(self) -> None:
        while self.waiting:
            first = self.waiting[0]
            blocker = None if first.closed else first.attempt()
            if blocker is self:
                return
            self.waiting.popleft()
            if blocker is not None:
                blocker.waiting.append(first)
            elif not first.closed:
                first.wake()


def ledger_for(limits: Limits, above: Limits | None = None) -> tuple[Ledger, ...]:
    """A purse, unless there is no budget or it is only the one above."""
    budgets = (limits.token_budget, limits.cost_budget)
    inherited = (None, None) if above is None else (above.token_budget, above.cost_budget)
    return () if budgets in (inherited, (None, None)) else (Ledger(limits),)


@dataclass(slots=True)
class UsageStats:
    """What a run's calls to one model have shown so far."""

    shortest: int | None = None
    longest: int | None = None
    extra_tokens: int = 0
    """The most by which an input estimate fell short."""
    extra_cost: float = 0.0
    """The most by which a bill passed its tokens' price."""
    blind: bool = False
    """It has no price and has not answered yet, so under a cost budget its calls go one at a time."""
    probe: Reservation | None = None
    """That one call."""


class Reservation:
    """Picks a request's output cap, and holds its cost in every purse above the job.

    The cap is a fair share of what is left, so that `ways` requests can fly together. It is never under twice the
    longest answer so far while waiting for other requests could make that room, and only the last calls get the crumbs.
    """

    def __init__(
        self,
        ledgers: Sequence[Ledger],
        experience: UsageStats,
        estimate: int,
        price: tuple[float, float],
        ceiling: int,
        ways: int,
        cut_at: int,
        wanted: int,
    ) -> None:
        self.ledgers = ledgers
        self.experience = experience
        self.estimate = estimate
        self.price = price
        self.ceiling = ceiling
        self.ways = ways
        self.cut_at = cut_at  # a cap that proved too small for this very request
        self.wanted = wanted
        self.cap = 0
        self.refusal: str | None = None
        self.tokens, self.cost = 0, 0.0
        self.closed = False
        self.wake: Callable[[], object] = lambda: None

    def begin(self) -> bool:
        """True if it has its `cap` or `refusal` now. Otherwise `wake` is called when it has."""
        blocker = next((ledger for ledger in self.ledgers if ledger.waiting), None) or self.attempt()
        if blocker is not None:
            blocker.waiting.append(self)
        return blocker is None

    def attempt(self) -> Ledger | None:
        """Take the reservation or refuse it, or else return the purse to wait for."""
        known = self.experience
        usual = FIRST_GUESS if known.longest is None else 2 * known.longest + 32
        enough = min(self.ceiling, max(usual, self.wanted, 4 * self.cut_at))
        least = min(self.ceiling, max(known.shortest or 1, self.cut_at + 1))
        cap = min(self.ceiling, max(ROOMY, enough))
        for ledger in self.ledgers:
            tokens, cost = ledger.max_tokens - ledger.tokens, ledger.max_cost - ledger.cost
            if self._affords(tokens, cost) < least:
                short_of_tokens = self._affords(tokens, math.inf) < least
                self.refusal = (
                    f"it needs {self._input + least:,} tokens or more, and {max(tokens, 0):,.0f} of "
                    f"{ledger.max_tokens:,} are left. Raise token_budget."
                    if short_of_tokens
                    else f"it needs ${self._input_cost + least * self.price[1]:.4g} or more, and "
                    f"${max(cost, 0):.4g} of ${ledger.max_cost:g} is left. Raise cost_budget."
                )
                return None
        for ledger in self.ledgers:
            tokens, cost = ledger.max_tokens - ledger.charged[0], ledger.max_cost - ledger.charged[1]
            free = self._affords(tokens, cost)
            if free < enough and ledger.holds:
                return ledger
            if known.probe is not None and ledger.max_cost < math.inf and ledger in known.probe.ledgers:
                return ledger
            share = self._affords(tokens / (2 * self.ways + 2), cost / (2 * self.ways + 2))
            cap = int(min(cap, free, max(share, enough)))
        self.cap = cap
        if known.blind and known.probe is None:
            known.probe = self
        self.tokens, self.cost = self._input + cap, self._input_cost + cap * self.price[1]
        for ledger in self.ledgers:
            ledger.holds += 1
            ledger.held_tokens += self.tokens
            ledger.held_cost += self.cost
        return None

    @property
    def _input(self) -> int:
        return self.estimate + self.experience.extra_tokens

    @property
    def _input_cost(self) -> float:
        return self._input * self.price[0] + self.experience.extra_cost

    def _affords(self, tokens: float, cost: float) -> float:
        """The output tokens that so much pays for, beside the input."""
        cost -= self._input_cost
        return min(tokens - self._input, cost / self.price[1] if self.price[1] else math.inf if cost >= 0 else -1)

    def close(self, usage: Usage | None) -> None:
        """Swap the reservation for what was spent. `None`, for a call that reported nothing, keeps all of it."""
        self.closed = True
        if not self.cap:
            return
        if self.experience.probe is self:
            self.experience.probe = None
        tokens, cost = self.tokens, self.cost
        if usage is not None:
            tokens, cost = usage.input_tokens + usage.output_tokens, usage.cost
            if tokens or cost:
                self._learn(usage)
        for ledger in self.ledgers:
            ledger.holds -= 1
            ledger.held_tokens -= self.tokens
            ledger.held_cost = ledger.held_cost - self.cost if ledger.holds else 0.0
            ledger.tokens += tokens
            ledger.cost += cost
        for ledger in self.ledgers:
            ledger.serve()

    def _learn(self, usage: Usage) -> None:
        known, output = self.experience, usage.output_tokens
        known.shortest = output if known.shortest is None else min(known.shortest, output)
        known.longest = max(known.longest or 0, output)
        known.extra_tokens = max(known.extra_tokens, usage.input_tokens - self.estimate)
        listed = usage.input_tokens * self.price[0] + output * self.price[1]
        known.extra_cost = max(known.extra_cost, usage.cost - listed)
