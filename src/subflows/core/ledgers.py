"""What each budget has spent, and what is held of it. `models/reservations.py` decides how much a request holds."""

from __future__ import annotations

import math
from collections import deque
from typing import Protocol

from subflows.core.limits import Limits
from subflows.core.results import Usage


class Claim(Protocol):
    """A request that waits for room in a ledger."""

    def attempt(self) -> Ledger | None:
        """Try again. Returns the ledger that it still has to wait for, if any."""


class Ledger:
    """One budget: a child session's, a run's or a subflow's.

    Invariants:
    - `committed` is the part of `held` whose requests may have been sent.
    - `waiting` is empty while nothing is held, since only the end of a hold makes room.
    """

    def __init__(self, limits: Limits) -> None:
        self.max_tokens = math.inf if limits.token_budget is None else limits.token_budget
        self.max_cost = math.inf if limits.cost_budget is None else limits.cost_budget
        self.spent = Tally()
        self.held = Tally()
        self.committed = Tally()
        self._unsettled = (0, 0.0)  # the part of `spent` that earlier attempts had only reserved
        self.waiting: deque[Claim] = deque()

    @property
    def charged(self) -> tuple[int, float]:
        """The tokens and dollars that must count as spent if the process dies now."""
        return self.spent.tokens + self.committed.tokens, self.spent.cost + self.committed.cost

    def carry(self, usage: Usage, charged: tuple[int, float] | None) -> None:
        """Start from what earlier attempts spent."""
        tokens, cost = charged or (0, 0.0)
        self.spent.add(max(usage.input_tokens + usage.output_tokens, int(tokens)), max(usage.cost, cost))
        self._unsettled = (self.spent.tokens - usage.input_tokens - usage.output_tokens, self.spent.cost - usage.cost)

    def hold_again(self, tokens: int, cost: float) -> None:
        """An earlier attempt reserved so much for a request whose reply can still be had. It was carried as spent."""
        back = min(tokens, self._unsettled[0]), min(cost, self._unsettled[1])
        self._unsettled = self._unsettled[0] - back[0], self._unsettled[1] - back[1]
        self.spent.add(-back[0], -back[1])
        self.held.add(tokens, cost)
        self.committed.add(tokens, cost)

    def serve(self) -> None:
        """Let the waiting claims try again in order, until one still has to wait for this ledger."""
        while self.waiting:
            blocker = self.waiting[0].attempt()
            if blocker is self:
                return
            claim = self.waiting.popleft()
            if blocker is not None:
                blocker.waiting.append(claim)


class Tally:
    """The tokens and dollars of so many requests."""

    __slots__ = ("cost", "count", "tokens")

    def __init__(self) -> None:
        self.count = self.tokens = 0
        self.cost = 0.0

    def add(self, tokens: int, cost: float) -> None:
        self.count += 1
        self.tokens += tokens
        self.cost += cost

    def remove(self, tokens: int, cost: float) -> None:
        self.count -= 1
        self.tokens -= tokens
        self.cost = self.cost - cost if self.count else 0.0  # so that rounding leaves nothing behind


def ledger_for(limits: Limits, above: Limits | None = None) -> tuple[Ledger, ...]:
    """A ledger, unless there is no budget or it is only the one above."""
    budgets = (limits.token_budget, limits.cost_budget)
    inherited = (None, None) if above is None else (above.token_budget, above.cost_budget)
    return () if budgets in (inherited, (None, None)) else (Ledger(limits),)
