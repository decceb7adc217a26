"""The ledger of a `Budget` that other processes share. It lives on the event loop, and joins the group commit."""

from __future__ import annotations

import math
from collections.abc import Callable

from subflows.core import usage as usages
from subflows.core.details import BatchClaim
from subflows.core.errors import StoreError
from subflows.core.scheduling.budgets import Budget, NamedLedger, day_of
from subflows.core.scheduling.ledgers import Claim, Grant, Tally
from subflows.core.scheduling.tasks import Tasks
from subflows.core.usage import NO_USAGE, Usage
from subflows.store.coordination.spend import NOTHING, Amount, Balance, Posting

IDLE_SECONDS = 0.05
"""While requests follow each other within this, the room of one that has ended is kept, and saves the next a commit."""
PEAK_SECONDS = 0.5
"""The room that is kept is the most that was in flight at once within this time."""


class StoredLedger(NamedLedger):
    """Reservations are sized by its last look at the store, which has the last word on each before it is sent.

    Invariants:
    - This driver's stored hold covers its unwritten spend, its requests that may be sent, and `_allowance`.
    - `spent` is the store's total at the last commit, and all that was spent here since.
    - `held` includes, as one request, what other drivers held then.

    Args:
        schedule: Has `take` called in a commit, at once if its second argument is true.
    """

    may_be_stale = True

    def __init__(self, name: str, tasks: Tasks, schedule: Callable[[StoredLedger, bool], None]) -> None:
        super().__init__(name)
        self._tasks = tasks
        self._schedule = schedule
        self._declared: Budget | None = None  # until the store has it
        self.has_looked = False  # since the amounts were last declared
        self._unwritten = usages.Tally(NO_USAGE)
        self._others = NOTHING
        self._allowance = Tally()
        self._peak, self._peak_at = NOTHING, -math.inf  # of `committed`
        self._busy_at = -math.inf
        self._grant: Grant | None = None  # the next commit's
        self._asked = Tally()  # the part of `committed` that waits for it
        self._sent: tuple[Posting, Grant | None] | None = None

    def declare(self, budget: Budget) -> None:
        self._set_amounts(budget)
        self._declared, self.has_looked = budget, False
        self._schedule(self, False)

    def renew(self) -> None:
        if self._tasks.time() >= self._renews_at:
            self._begin_period(day_of(self._tasks.time()))

    def enqueue(self, claim: Claim) -> None:
        if not self.waiting:
            self._schedule(self, True)
        super().enqueue(claim)

    def commit(self, tokens: int, cost: float) -> Grant | None:
        self.committed.add(tokens, cost)
        self._note_peak()
        if tokens <= self._allowance.tokens and cost <= self._allowance.cost + 1e-12:
            self._allowance.add(-tokens, -cost)
            return None
        self._asked.add(tokens, cost)
        return self._next_grant()

    def uncommit(self, tokens: int, cost: float, grant: Grant | None) -> None:
        self.committed.remove(tokens, cost)
        if grant is None or grant.is_given:
            self._allowance.add(tokens, cost)
        elif grant is self._grant:
            self._asked.remove(tokens, cost)

    def charge(self, usage: Usage) -> None:
        super().charge(usage)
        self._unwritten.add(usage)
        self._allowance.add(-usage.input_tokens - usage.output_tokens, -usage.cost)
        self._schedule(self, False)

    def hold_again(self, claim: BatchClaim) -> None:
        super().hold_again(claim)
        self._allowance.add(-claim.reserved[0], -claim.reserved[1])
        self._schedule(self, False)

    async def flush(self) -> None:
        """Write all that is unwritten, and look at the store."""
        grant = self._next_grant()
        await grant.decided.wait()
        if grant.error is not None:
            raise grant.error

    def _next_grant(self) -> Grant:
        if self._grant is None:
            self._grant = Grant(self._tasks.signal())
            self._schedule(self, True)
        return self._grant

    def _note_peak(self) -> None:
        now, committed, peak = self._tasks.now(), self.committed, self._peak
        if now - self._busy_at > IDLE_SECONDS or now - self._peak_at > PEAK_SECONDS:
            self._peak, self._peak_at = Amount(committed.tokens, committed.cost), now
        elif committed.tokens > peak.tokens or committed.cost > peak.cost:
            self._peak = _larger(peak, Amount(committed.tokens, committed.cost))
        self._busy_at = now

    # Commits

    def take(self, *, is_last: bool) -> Posting:
        """With `is_last`, the process may be about to end, so it keeps no room for later requests."""
        committed = wanted = Amount(self.committed.tokens, self.committed.cost)
        if not is_last and self._tasks.now() - self._busy_at <= IDLE_SECONDS:
            wanted = _larger(committed, self._peak)
        kept = NOTHING
        if not self._asked.count:
            spare = wanted.plus(-committed.tokens, -committed.cost)
            kept = _larger(NOTHING, _smaller(Amount(self._allowance.tokens, self._allowance.cost), spare))
        needed = committed.plus(*kept)
        least = _larger(NOTHING, needed.plus(-self._asked.tokens, -self._asked.cost))
        posting = Posting(self.name, self._declared, self._unwritten.total(), least, needed, wanted)
        self._sent = posting, self._grant
        self._allowance, self._asked, self._grant = Tally(), Tally(), None
        self._allowance.add(*kept)
        self._declared, self._unwritten = None, usages.Tally(NO_USAGE)
        return posting

    def written(self, outcome: Balance | StoreError) -> None:
        assert self._sent is not None
        (posting, grant), self._sent = self._sent, None
        if isinstance(outcome, StoreError):
            self._declared = self._declared or posting.declared
            self._unwritten.add(posting.spent)
        else:
            self._see(outcome, posting)
        if grant is not None:
            grant.error = outcome if isinstance(outcome, StoreError) else None
            grant.is_given = isinstance(outcome, Balance) and outcome.is_granted
            grant.decided.set()
        self.may_be_stale = False
        self.serve()
        self.may_be_stale = True
        holds_spare = isinstance(outcome, Balance) and outcome.hold.tokens > self.committed.tokens
        if holds_spare or (self.waiting and self._others != NOTHING):
            self._schedule(self, False)

    def _see(self, balance: Balance, posting: Posting) -> None:
        if self._declared is None:
            self._set_amounts(balance.budget)
            self.has_looked = True
        self._begin_period(balance.day, balance.spent, self._unwritten.total())
        if self._others != NOTHING:
            self.held.remove(*self._others)
        self._others = balance.others
        if self._others != NOTHING:
            self.held.add(*self._others)
        if balance.is_granted:
            self._allowance.add(*balance.hold.plus(-posting.needed.tokens, -posting.needed.cost))


def _larger(one: Amount, other: Amount) -> Amount:
    return Amount(max(one.tokens, other.tokens), max(one.cost, other.cost))


def _smaller(one: Amount, other: Amount) -> Amount:
    return Amount(min(one.tokens, other.tokens), min(one.cost, other.cost))
