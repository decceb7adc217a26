"""What a run will cost, and what it has saved. `agents/costs/forecasts.py` makes the forecast."""

from __future__ import annotations

from dataclasses import dataclass

from subflows.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Forecast:
    """What a run's known jobs will have come to when they end, with all that it has spent so far."""

    cost: float
    """In US dollars."""
    cost_high: float
    """A cost that is seldom passed."""
    seconds: float | None
    """Since the run started, or was last resumed. `None` until a job has finished."""


@dataclass(frozen=True, slots=True)
class Savings:
    """US dollars, against list prices."""

    caching: float = 0.0
    """Less what writing to the cache has added, so it may be negative."""
    batches: float = 0.0
    reuse: float = 0.0

    def __str__(self) -> str:
        amounts = {"caching": self.caching, "batches": self.batches, "reuse": self.reuse}
        parts = [f"${amount:.4f} by {name}" for name, amount in amounts.items() if amount >= 0.00005]
        return f"saved {', '.join(parts)}" if parts else ""


NO_SAVINGS = Savings()


def cost_text(usage: Usage) -> str:
    if usage.cost_known:
        return f"${usage.cost:.4f}"
    return f"${usage.cost:.4f} + unknown" if usage.cost else "unknown"
