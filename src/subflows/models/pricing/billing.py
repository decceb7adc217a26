"""What a call can be billed for beyond its prompt and its capped answer at the list price, whichever class sends it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from subflows.models.profiles.table import profile_of

SHORT_PROMPT = 127_999
"""Tokens. The dearer rates for long prompts mostly begin above this."""
BATCH_SHARE = 0.5
"""Of the list price, for a request in a batch."""
REGIONAL = 1.1
"""What Anthropic and OpenAI multiply every rate by when a request stays in one region."""

_OPENROUTER = 1.05  # its fee on top of the provider's bill, with the user's own key


@dataclass(frozen=True, slots=True)
class Billing:
    thinks: bool = False
    """It reasons even if the request doesn't ask it to."""
    reasons_past_cap: bool = False
    """Its output cap covers only the answer."""
    fee: float = 0.0
    """US dollars for each call."""
    markup: float = 1.0
    """What an account's settings, which no request shows, can multiply its rates by."""
    short_price: tuple[float, float] | None = None
    """The highest rates for a prompt of up to `SHORT_PROMPT` tokens."""
    search_fee: float | None = None
    """The most US dollars for each web search that a request allows, if that is known."""
    own_searches: int = 0
    """The most searches that a tool among the model's own options allows each request."""

    @staticmethod
    def of(
        model: str, served_by: str, options: Mapping[str, Any], short_price: tuple[float, float] | None = None
    ) -> Billing:
        """Without `short_price` the user's own price, or none, applies, and nothing is added to it."""
        profile = profile_of(model)
        thinks = profile.reasoning == "by default" or _is_told_to_think(options)
        if short_price is None:
            return Billing(thinks, profile.reasons_past_cap)
        markup = 1.0
        if served_by == "openrouter":
            markup = _OPENROUTER
        elif profile.family == "claude" and profile.is_dearer_in_a_region and "inference_geo" not in options:
            markup = REGIONAL  # a workspace may be set to one region. A region in the options is in the price already
        return Billing(thinks, profile.reasons_past_cap, profile.search_fee, markup, short_price)

    def rates(self, highest: tuple[float, float], input_tokens: int) -> tuple[float, float]:
        """The most that an input token and an output token can cost in a request of this size."""
        rates = highest
        if self.short_price and input_tokens <= SHORT_PROMPT:
            rates = self.short_price
        return rates[0] * self.markup, rates[1] * self.markup


def _is_told_to_think(options: Mapping[str, Any]) -> bool:
    asked = (options.get(name) for name in ("reasoning_effort", "reasoning", "thinking"))
    return any(value and value not in ("none", {"effort": "none"}, {"type": "disabled"}) for value in asked)
