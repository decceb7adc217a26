"""What each budget has spent, and what is held of it. The model client decides how much a request holds."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, Protocol

from subflows.core.details import BatchClaim
from subflows.core.errors import StoreError
from subflows.core.limits import Limits
from subflows.core.usage import Usage

if TYPE_CHECKING:
    from subflows.core.scheduling.tasks import Signal


class Claim(Protocol):
    """A request that waits for room in a ledger."""

    def attempt(self) -> Ledger | None:
        """Try again. Returns the ledger that it still has to wait for, if any."""


class Grant:
    """A store's answer to the requests that asked, in one commit, for room in a budget that other processes share."""

    def __init__(self, decided: Signal) -> None:
        self.decided = decided
        self.is_given = False
        self.error: StoreError | None = None


class Ledger:
    """One budget: a child session's, a run's or a subflow's. A `Budget` has a subclass.

    Invariants:
    - `committed` is the part of `held` whose requests may have been sent.
    - `waiting` is empty while nothing is held, since only the end of a hold makes room.
    """

    name: str | None = None
    """A `Budget`'s. A ledger without one is kept in its run's own rows."""
    may_be_stale = False
    """Others may have made room since it last looked, so it refuses nothing before it has looked again."""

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

    def hold_again(self, claim: BatchClaim) -> None:
        """An earlier attempt reserved so much for a request whose reply can still be had. It was carried as spent."""
        tokens, cost = claim.reserved
        back = min(tokens, self._unsettled[0]), min(cost, self._unsettled[1])
        self._unsettled = self._unsettled[0] - back[0], self._unsettled[1] - back[1]
        self.spent.add(-back[0], -back[1])
        self.held.add(tokens, cost)
        self.committed.add(tokens, cost)

    def renew(self) -> None:
        """Begin a new period, if one is due."""

    def commit(self, tokens: int, cost: float) -> Grant | None:
        """So much of what is held is about to be sent. With a `Grant`, it may be sent only once that is given."""
        self.committed.add(tokens, cost)
        return None

    def uncommit(self, tokens: int, cost: float, grant: Grant | None) -> None:
        """The request has ended, or will not be sent. `grant` is what `commit` gave."""
        self.committed.remove(tokens, cost)

    def charge(self, usage: Usage) -> None:
        self.spent.add(usage.input_tokens + usage.output_tokens, usage.cost)

    def enqueue(self, claim: Claim) -> None:
        self.waiting.append(claim)

    def advice(self, limit: str) -> str:
        """The end of the error for a request that this limit has refused."""
        return f"The host sets {limit}."

    def serve(self) -> None:
        """Let the waiting claims try again in order, until one still has to wait for this ledger."""
        while self.waiting:
            blocker = self.waiting[0].attempt()
            if blocker is self:
                return
            claim = self.waiting.popleft()
            if blocker is not None:
                blocker.enqueue(claim)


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
