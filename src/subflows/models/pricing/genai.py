"""A model's rates in the list of genai-prices."""

from __future__ import annotations

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from subflows.core.imports import load
from subflows.core.scheduling.tasks import current_tasks
from subflows.models.pricing.counts import Counts
from subflows.models.search import WEB_SEARCH

_FEES = {WEB_SEARCH: "web_searches_kcount", "file_search": "storage_searches_kcount"}
_FOR_12_HOURS = 2.5  # times the input rate. The list lacks it, and litellm's has this for every model that offers it


class GenaiPrice:
    """Adds up the list's rates. Its own `calc_price` checks them all again each time, for a tenth of a call's CPU.

    Making one takes long, and raises `LookupError` if the model is not listed.
    """

    def __init__(self, model: str, provider: str | None, address: str | None) -> None:
        genai_prices = load("genai_prices")
        where = {"provider_id": provider} if provider else {"provider_api_url": address}
        found = genai_prices.calc_price(genai_prices.Usage(), model, **where)
        self._model = found.model
        self._standard = vars(found.model_price)
        self._variants: list[dict[str, str]] = []
        if any(listed is found.model for listed in found.provider.models):  # or they are another provider's
            self._variants = [variant.when for variant in found.model.price_variants or ()]
        self.context_tokens: int | None = found.model.context_window
        self.call_fee = _rate_for(self._standard.get("requests_kcount") or Decimal(0), 0) / 1e3

    def has_rates_for(self, counts: Counts) -> bool:
        if counts.cache_write_1h and self._standard.get("cache_write_1h_mtok") is None:
            return False
        if counts.batch:
            return True
        return all({key: value} in self._variants or value == "flex" for key, value in _context(counts).items())

    def cost_of(self, counts: Counts) -> float:
        now = datetime.fromtimestamp(current_tasks().time(), UTC)
        listed = vars(self._model.get_prices(now, _context(counts) if self._variants else None))

        def rate(*keys: str) -> float:
            """The first that is listed."""
            for key in keys:
                if (price := listed.get(key)) is not None:
                    return _rate_for(price, counts.input)
            return 0.0

        plain = rate("input_mtok")
        per_million = (counts.input - counts.cache_read - counts.cache_write) * plain
        per_million += counts.cache_read * rate("cache_read_mtok", "input_mtok") + counts.output * rate("output_mtok")
        if counts.cache_write:
            for_12_hours = min(counts.cache_write_12h or 0, counts.cache_write)
            for_an_hour = min(counts.cache_write_1h, counts.cache_write - for_12_hours)
            per_million += for_12_hours * plain * _FOR_12_HOURS
            per_million += for_an_hour * rate("cache_write_1h_mtok", "cache_write_mtok", "input_mtok")
            per_million += (counts.cache_write - for_12_hours - for_an_hour) * rate("cache_write_mtok", "input_mtok")
        return per_million / 1e6

    def fee(self, tool: str, uses: int) -> float | None:
        price = self._standard.get(_FEES.get(tool, ""))
        return None if price is None else uses * _rate_for(price, 0) / 1e3


def _context(counts: Counts) -> dict[str, str]:
    """What picks among a model's variants."""
    if counts.batch:
        return {"processing": "batch"}
    context = {}
    if tier := counts.special_tier:
        context["service_tier"] = tier
    if counts.speed and counts.speed != "standard":
        context["speed"] = counts.speed
    return context


def _rate_for(price: Any, input_tokens: int) -> float:
    """A price with tiers has a dearer rate, for all of the tokens, once the prompt is past a tier's start."""
    if isinstance(price, Decimal):
        return float(price)
    passed = [tier.price for tier in price.tiers if input_tokens > tier.start]
    return float(passed[-1] if passed else price.base)
