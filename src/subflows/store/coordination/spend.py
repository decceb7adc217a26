"""The tables `budgets`, `spend` and `holds`. All of it blocks.

A driver's *hold* is what it may spend of a budget before its next commit. Invariant: a hold grows only while the
period's spend and all holds together stay within the budget. A dead driver's hold becomes spend.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from subflows.core.scheduling.budgets import Budget, Period, day_of, first_day
from subflows.core.usage import NO_USAGE, UnpricedUsage, Usage
from subflows.store.database import Transaction, marks
from subflows.store.format.codec import key

_COUNTS = ("input_tokens", "output_tokens", "cost", "cache_read", "cache_write", "reasoning", "unpriced")
_ADD = f"INSERT INTO spend VALUES (?, ?, {marks(len(_COUNTS))}) ON CONFLICT (budget, day) DO UPDATE SET " + ", ".join(
    f"{name} = spend.{name} + excluded.{name}" for name in _COUNTS
)
_SUM = f"SELECT {', '.join(f'coalesce(sum({name}), 0)' for name in _COUNTS)} FROM spend WHERE budget = ? AND day >= ?"
_ROUNDING = 1e-9  # dollars


class Amount(NamedTuple):
    tokens: int = 0
    cost: float = 0.0

    def plus(self, tokens: int, cost: float) -> Amount:
        return Amount(self.tokens + tokens, self.cost + cost)


NOTHING = Amount()


@dataclass(frozen=True, slots=True)
class Posting:
    """What one driver tells of one budget in one commit, and the hold that it asks for."""

    name: str
    declared: Budget | None
    spent: Usage
    least: Amount
    """What it holds in any case, since its requests are under way."""
    needed: Amount
    """The same with the requests that wait for this commit."""
    wanted: Amount
    """The same with those that are likely to follow at once."""


@dataclass(frozen=True, slots=True)
class Balance:
    budget: Budget
    day: int
    spent: Usage
    others: Amount
    """What other living drivers hold."""
    hold: Amount
    is_granted: bool
    """The hold covers what was needed."""


def post(db: Transaction, posting: Posting, driver: str, now: float, is_alive: Callable[[str], bool]) -> Balance:
    name, day = key(posting.name), day_of(now)
    budget = _lock(db, posting)
    others = NOTHING
    for holder, tokens, cost in _holds(db, name):
        if holder == driver:
            continue
        if is_alive(holder):
            others = others.plus(tokens, cost)
        else:
            db.execute("DELETE FROM holds WHERE budget = ? AND driver = ?", (name, holder))
            _add(db, name, day, Usage(tokens, 0, cost))
    if posting.spent != NO_USAGE:
        _add(db, name, day, posting.spent)
    spent = _sum(db, name, budget.per, day)
    taken = others.plus(spent.input_tokens + spent.output_tokens, spent.cost)
    fitting = next((each for each in (posting.wanted, posting.needed) if _fits(taken.plus(*each), budget)), None)
    hold = posting.least if fitting is None else fitting
    if hold == NOTHING:
        db.execute("DELETE FROM holds WHERE budget = ? AND driver = ?", (name, driver))
    else:
        change = "ON CONFLICT (budget, driver) DO UPDATE SET tokens = excluded.tokens, cost = excluded.cost"
        db.execute(f"INSERT INTO holds VALUES (?, ?, ?, ?) {change}", (name, driver, *hold))
    return Balance(budget, day, spent, others, hold, fitting is not None)


def spent(db: Transaction, budget: Budget, now: float, is_alive: Callable[[str], bool]) -> Usage:
    """In the current period, with what dead drivers had in flight."""
    name = key(budget.name)
    lost = [Usage(tokens, 0, cost) for holder, tokens, cost in _holds(db, name) if not is_alive(holder)]
    return sum(lost, _sum(db, name, budget.per, day_of(now)))


def _lock(db: Transaction, posting: Posting) -> Budget:
    """Gives the latest amounts. No other transaction changes the budget until this one ends."""
    name, new = key(posting.name), posting.declared
    if new is None:
        sql = "UPDATE budgets SET per = per WHERE name = ? RETURNING cost, tokens, per"
        cost, tokens, per = next(iter(db.execute(sql, (name,)).fetchall()), (None, None, None))
        return Budget(posting.name, cost=cost, tokens=None if tokens is None else int(tokens), per=per)
    change = "ON CONFLICT (name) DO UPDATE SET cost = excluded.cost, tokens = excluded.tokens, per = excluded.per"
    tokens = None if new.tokens is None else float(new.tokens)
    db.execute(f"INSERT INTO budgets VALUES (?, ?, ?, ?) {change}", (name, new.cost, tokens, new.per))
    return new


def _holds(db: Transaction, name: str) -> list[tuple[str, int, float]]:
    return db.execute("SELECT driver, tokens, cost FROM holds WHERE budget = ?", (name,)).fetchall()


def _add(db: Transaction, name: str, day: int, usage: Usage) -> None:
    totals = (usage.input_tokens, usage.output_tokens, usage.cost)
    parts = (usage.cache_read_tokens, usage.cache_write_tokens, usage.reasoning_tokens)
    db.execute(_ADD, (name, day, *totals, *parts, int(not usage.cost_known)))


def _sum(db: Transaction, name: str, per: Period, day: int) -> Usage:
    read, written, cost, *parts, unpriced = db.execute(_SUM, (name, first_day(per, day))).fetchone()
    kind = UnpricedUsage if unpriced else Usage
    return kind(int(read), int(written), max(float(cost), 0.0), *map(int, parts))


def _fits(total: Amount, budget: Budget) -> bool:
    if budget.tokens is not None and total.tokens > budget.tokens:
        return False
    return budget.cost is None or total.cost <= budget.cost + _ROUNDING
