"""What a provider says that a reply used, and the fields in which several APIs say it alike."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

_USUAL_TIERS = (None, "auto", "default", "standard", "standard_only", "on_demand", "unspecified")
_HOURS = re.compile(r"_(\d+)([hd])_")
_TICKS = 1e10  # in a dollar, at xAI


@dataclass(frozen=True, slots=True)
class Counts:
    input: int
    output: int = 0
    cache_read: int = 0
    """Part of `input`, as `cache_write` is."""
    cache_write: int = 0
    cache_write_1h: int = 0
    """Part of `cache_write`, as `cache_write_12h` is."""
    cache_write_12h: int | None = None
    """`None` if the reply doesn't say how long its writes are kept."""
    has_other_lifetime: bool = False
    """Some of `cache_write` is kept for a time that no list has a rate for."""
    reasoning: int = 0
    """Part of `output`."""
    cost: float | None = None
    """In US dollars, with all fees, if the server states it."""
    service_tier: str | None = None
    speed: str | None = None
    region: str | None = None
    batch: bool = False
    uses: Mapping[str, int] | None = None
    """How often the provider ran each tool that costs more than its tokens."""
    billed: tuple[Counts, ...] | None = None
    """The tokens to price, where they are not the totals above: each pass of a model, or only those that are billed."""
    model: str | None = None
    """In `billed`, the model that made this pass, if it may be another than the request's."""

    @property
    def special_tier(self) -> str | None:
        """The service tier, if it has rates of its own."""
        return None if self.batch or self.service_tier in _USUAL_TIERS else self.service_tier

    def within_input(self) -> Counts:
        """Some servers count more cached tokens than input."""
        if self.cache_read + self.cache_write <= self.input:
            return self
        cache_read = min(self.cache_read, self.input)
        return replace(self, cache_read=cache_read, cache_write=self.input - cache_read)


def value_at(value: object, path: str) -> object:
    for field in path.split("."):
        value = value.get(field) if isinstance(value, dict) else None
    return value


def count_at(usage: object, *paths: str) -> int:
    """The first of these fields that counts something."""
    return next((count for path in paths if isinstance(count := value_at(usage, path), int) and count > 0), 0)


def lifetimes(written: object) -> dict[str, Any]:
    """The fields of `Counts` for a breakdown of cache writes, whose keys are like `ttl_12h_tokens`."""
    if not isinstance(written, dict):
        return {}
    kept = {found[1] + found[2]: count for key, count in written.items() if count and (found := _HOURS.search(key))}
    return {
        "cache_write_1h": count_at(kept, "1h"),
        "cache_write_12h": count_at(kept, "12h"),
        "has_other_lifetime": bool(kept.keys() - {"1h", "12h"}),
    }


def stated_cost(usage: Mapping[str, Any]) -> float | None:
    """In US dollars. With the user's own key, OpenRouter's `cost` is only its fee."""
    if isinstance(ticks := usage.get("cost_in_usd_ticks"), int) and 0 <= ticks < 1e6 * _TICKS:
        return ticks / _TICKS
    if "cost" not in usage:
        return None
    paths = ["cost", "cost.total_cost"]
    if usage.get("is_byok"):
        paths.append("cost_details.upstream_inference_cost")
    stated = (value_at(usage, path) for path in paths)
    amounts = [amount for amount in stated if isinstance(amount, int | float) and 0 <= amount < 1e6]
    return float(sum(amounts)) if amounts else None
