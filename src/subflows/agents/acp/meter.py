"""What a coding agent says that it has used."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from subflows.core.usage import NO_USAGE, Usage, unpriced

TURN_USAGE = "turn_usage"
"""Our name for the `usage` in a prompt's response, which agents from before `token_usage` send."""
USAGE_UPDATES = ("usage_update", "token_usage", TURN_USAGE)

_PARTS = {"cachedReadTokens": "read", "cachedWriteTokens": "written", "thoughtTokens": "thought"}


class Meter:
    """The same tokens may come for each call, for each turn and as a running total. The largest sum counts."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by the kind of update
        self._running: Counter[str] = Counter()  # the last running total
        self._counted: Counter[str] = Counter()
        self._dollars = 0.0
        self._untaken = NO_USAGE

    def note(self, update: dict[str, Any]) -> Usage:
        """What this update adds."""
        kind = update["sessionUpdate"]
        if kind != "usage_update":
            self._sums[kind] += _counts(update["usage"])
        elif "cumulativeUsage" in update:
            before, self._running = self._running, _counts(update["cumulativeUsage"])
            was_reset = self._running["total"] < before["total"]
            self._sums[kind] += self._running if was_reset else self._running - before
        spent, cost = self._dollars, update.get("cost", {})
        if cost.get("currency") == "USD":
            self._dollars = max(spent, cost["amount"])
        more = self._count(self._dollars - spent)
        self._untaken += more
        return more

    def take(self) -> Usage:
        """What it has reported since the last time."""
        usage, self._untaken = self._untaken, NO_USAGE
        return usage if self._dollars else unpriced(usage)

    def _count(self, dollars: float) -> Usage:
        """What was charged can't be taken back, so a part grows by no more than its whole does."""
        more: Counter[str] = Counter()
        for sums in self._sums.values():
            more |= sums - self._counted
        more["output"] = min(more["output"], more["total"])
        input_tokens = more["total"] - more["output"]
        more["read"] = min(more["read"], input_tokens)
        more["written"] = min(more["written"], input_tokens - more["read"])
        more["thought"] = min(more["thought"], more["output"])
        self._counted += more
        return Usage(input_tokens, more["output"], dollars, more["read"], more["written"], more["thought"])


def _counts(tokens: dict[str, Any]) -> Counter[str]:
    """Only the total is required. All of it that is not output is input, which some agents report without its cache."""
    total = max(tokens["totalTokens"], tokens.get("inputTokens", 0) + tokens.get("outputTokens", 0))
    output = tokens.get("outputTokens", total - tokens.get("inputTokens", total))
    parts = {ours: tokens.get(theirs, 0) for theirs, ours in _PARTS.items()}
    return Counter(total=total, output=output, **parts)
