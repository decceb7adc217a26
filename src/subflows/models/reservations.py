"""Budgets that hold under any concurrency: a request reserves the most that it can cost before it is sent."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from subflows.core.errors import LimitError, UsageError
from subflows.core.ledgers import Ledger
from subflows.core.results import NO_USAGE, Usage

FIRST_GUESS = 512
"""The smallest output cap worth sending while nothing is known of a run's answers, and others could make room."""
ROOMY = 16384
"""The largest cap that a request gets unasked, since one that is cancelled in flight keeps its whole reservation."""


class BudgetExceeded(LimitError):
    """No wait could make room for the request."""

    def __init__(self, message: str, ledger: Ledger | None = None) -> None:
        super().__init__(message)
        self.ledger = ledger


class PriceUnknown(UsageError):
    """A cost budget can't be kept with this model."""


@dataclass(slots=True)
class UsageStats:
    """What a run's calls to one model have shown so far."""

    shortest: int | None = None
    longest: int | None = None
    extra_tokens: int = 0
    """The most by which an input estimate fell short."""
    extra_cost: float = 0.0
    """The most by which a bill passed its tokens' price."""
    needs_probe: bool = False
    """The model has no price and has not answered yet, so under a cost budget its calls go one at a time."""
    probe: Reservation | None = None
    """That one call."""

    def learn(self, usage: Usage, needs: Needs) -> None:
        output = usage.output_tokens
        self.shortest = output if self.shortest is None else min(self.shortest, output)
        self.longest = max(self.longest or 0, output)
        self.extra_tokens = max(self.extra_tokens, usage.input_tokens - needs.input_tokens)
        listed = usage.input_tokens * needs.price[0] + output * needs.price[1]
        self.extra_cost = max(self.extra_cost, usage.cost - listed)


@dataclass(slots=True)
class Needs:
    """What is known of a request before it is sent."""

    input_tokens: int
    """A high estimate."""
    price: tuple[float, float]
    max_output: int
    wanted_output: int
    """A cap that is worth waiting for, whatever earlier answers took."""
    cut_at: int
    """A cap that proved too small for this very request, or 0."""
    concurrency: int
    """How many requests should be able to fly together."""


class _State(enum.Enum):
    """WAITING -> HELD -> COMMITTED, or WAITING -> REFUSED. Each may become CLOSED."""

    WAITING = enum.auto()
    HELD = enum.auto()
    """It takes room in every ledger, in memory only. A crash charges nothing for it."""
    COMMITTED = enum.auto()
    """Its request is about to be sent, so a crash charges all of it."""
    REFUSED = enum.auto()
    CLOSED = enum.auto()


class Reservation:
    """Picks a request's output cap, and holds its cost in every ledger above the job.

    The cap is a fair share of what is left. It is never under twice the longest answer so far while waiting for other
    requests could make that room, and only the last calls get the crumbs.
    """

    def __init__(self, ledgers: Sequence[Ledger], stats: UsageStats, needs: Needs, wake: Callable[[], object]) -> None:
        """Holds the room at once if it can. `wake` is called when it is held or refused."""
        self.ledgers = ledgers
        self.cap = 0
        self._stats = stats
        self._needs = needs
        self._wake = wake
        self._state = _State.WAITING
        self._refusal = ""
        self._refused_by: Ledger | None = None
        self._tokens, self._cost = 0, 0.0
        blocker = next((ledger for ledger in ledgers if ledger.waiting), None) or self.attempt()
        if blocker is not None:
            blocker.waiting.append(self)

    def check(self) -> None:
        """Raise if it was refused."""
        if self._state is _State.REFUSED:
            cut = "the answer was cut off; " if self._needs.cut_at else ""
            raise BudgetExceeded(f"budget exceeded: {cut}{self._refusal}", self._refused_by)

    def attempt(self) -> Ledger | None:
        """Hold the room or refuse the request, or else return the ledger to wait for."""
        if self._state is not _State.WAITING:
            return None
        needs, stats = self._needs, self._stats
        usual = FIRST_GUESS if stats.longest is None else 2 * stats.longest + 32
        enough = min(needs.max_output, max(usual, needs.wanted_output, 4 * needs.cut_at))
        least = min(needs.max_output, max(stats.shortest or 1, needs.cut_at + 1))
        if self._refuse_unless_left(least):
            return None
        cap = min(needs.max_output, max(ROOMY, enough))
        shares = 2 * needs.concurrency + 2
        for ledger in self.ledgers:
            tokens = ledger.max_tokens - (ledger.spent.tokens + ledger.held.tokens)
            cost = ledger.max_cost - (ledger.spent.cost + ledger.held.cost)
            free = self._affords(tokens, cost)
            if free < enough and ledger.held.count:
                return ledger
            if stats.probe is not None and ledger.max_cost < math.inf and ledger in stats.probe.ledgers:
                return ledger
            share = self._affords(tokens / shares, cost / shares)
            cap = int(min(cap, free, max(share, enough)))
        self._hold(cap)
        return None

    def _refuse_unless_left(self, least: int) -> bool:
        """Refuse if a ledger could not pay for so many output tokens even with nothing else in flight."""
        for ledger in self.ledgers:
            tokens, cost = ledger.max_tokens - ledger.spent.tokens, ledger.max_cost - ledger.spent.cost
            if self._affords(tokens, math.inf) < least:
                self._refusal = (
                    f"it needs {self._input_tokens + least:,} tokens or more, and {max(tokens, 0):,.0f} of "
                    f"{ledger.max_tokens:,} are left. Raise token_budget."
                )
            elif self._affords(tokens, cost) < least:
                self._refusal = (
                    f"it needs ${self._input_cost + least * self._needs.price[1]:.4g} or more, and "
                    f"${max(cost, 0):.4g} of ${ledger.max_cost:g} is left. Raise cost_budget."
                )
            else:
                continue
            self._state, self._refused_by = _State.REFUSED, ledger
            self._wake()
            return True
        return False

    def _hold(self, cap: int) -> None:
        self._state, self.cap = _State.HELD, cap
        self._tokens = self._input_tokens + cap
        self._cost = self._input_cost + cap * self._needs.price[1]
        for ledger in self.ledgers:
            ledger.held.add(self._tokens, self._cost)
        if self._stats.needs_probe and self._stats.probe is None:
            self._stats.probe = self
        self._wake()

    @property
    def _input_tokens(self) -> int:
        return self._needs.input_tokens + self._stats.extra_tokens

    @property
    def _input_cost(self) -> float:
        return self._input_tokens * self._needs.price[0] + self._stats.extra_cost

    def _affords(self, tokens: float, cost: float) -> float:
        """The output tokens that so much pays for, beside the input."""
        tokens -= self._input_tokens
        cost -= self._input_cost
        if output_price := self._needs.price[1]:
            return min(tokens, cost / output_price)
        return tokens if cost >= 0 else -1

    def commit(self) -> None:
        assert self._state is _State.HELD
        self._state = _State.COMMITTED
        for ledger in self.ledgers:
            ledger.committed.add(self._tokens, self._cost)

    def close(self, usage: Usage | None = NO_USAGE, *, answered: bool = False) -> None:
        """Swap the reservation for what was spent. `None`, for a call that reported nothing, keeps all of it."""
        state, self._state = self._state, _State.CLOSED
        if state not in (_State.HELD, _State.COMMITTED):
            return
        if answered:
            self._stats.needs_probe = False
        if self._stats.probe is self:
            self._stats.probe = None
        tokens, cost = self._tokens, self._cost
        if usage is not None:
            tokens, cost = usage.input_tokens + usage.output_tokens, usage.cost
            if tokens or cost:
                self._stats.learn(usage, self._needs)
        for ledger in self.ledgers:
            ledger.held.remove(self._tokens, self._cost)
            if state is _State.COMMITTED:
                ledger.committed.remove(self._tokens, self._cost)
            ledger.spent.add(tokens, cost)
        for ledger in self.ledgers:
            ledger.serve()
