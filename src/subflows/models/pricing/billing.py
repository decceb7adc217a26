"""What a call can be billed for beyond its prompt and its capped answer at the list price, whichever class sends it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from subflows.models.profiles.sdk_quirks import GPT, quirks_of

SHORT_PROMPT = 127_999
"""Tokens. The dearer rates for long prompts mostly begin above this."""
BATCH_SHARE = 0.5
"""Of the list price, for a request in a batch."""
REGIONAL = 1.1
"""What Anthropic and OpenAI multiply every rate by when a request stays in one region."""

_THINKS_UNASKED = re.compile(
    r"claude-([a-z]+-[5-9]|mythos)|gemini-(2\.5|[3-9])|grok-(3-mini|[4-9]|code)|deepseek-(r|v[4-9])|gpt-oss|qwq|qwen3"
    r"|magistral|minimax-m|glm-(4\.[5-9]|[5-9])|kimi-k(2\.[5-9]|[3-9])|thinking|reasoning"
)
_REASONS_PAST_CAP = re.compile(r"grok-(3-mini|[4-9]|code)")
_MARKUPS = (
    (r"openrouter", 1.05),  # its fee on top of the provider's bill, with the user's own key
    (r"claude-[a-z]+-(4[-.][6-9]|[5-9])", REGIONAL),  # a workspace may be set to one region
)
_REGIONAL_HOST = re.compile(r"[a-z]+\.api\.openai\.com")
_REGIONAL_MODELS = re.compile(r"gpt-(5\.[4-9]|[6-9])")
_SEARCH_FEES = ((r"gpt-.*-search-api", 0.01), (r"gpt-.*-search-preview", 0.025))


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

    @staticmethod
    def of(
        model: str, served_by: str, options: Mapping[str, Any], short_price: tuple[float, float] | None = None
    ) -> Billing:
        """Without `short_price` the user's own price, or none, applies, and nothing is added to it."""
        model = model.lower()
        can_reason = "non-reasoning" not in model
        thinks = _is_told_to_think(options) or (can_reason and _thinks_unasked(model))
        reasons_past_cap = can_reason and bool(_REASONS_PAST_CAP.search(model))
        if short_price is None:
            return Billing(thinks, reasons_past_cap)
        markup = next((markup for names, markup in _MARKUPS if re.search(names, f"{served_by}/{model}")), 1.0)
        if markup == REGIONAL and "inference_geo" in options:  # the price has it already
            markup = 1.0
        return Billing(thinks, reasons_past_cap, search_fee(model), markup, short_price)

    def rates(self, highest: tuple[float, float], input_tokens: int) -> tuple[float, float]:
        """The most that an input token and an output token can cost in a request of this size."""
        rates = self.short_price if self.short_price and input_tokens <= SHORT_PROMPT else highest
        return rates[0] * self.markup, rates[1] * self.markup


def search_fee(model: str) -> float:
    """What a model that always searches the web adds to each call."""
    return next((fee for names, fee in _SEARCH_FEES if re.search(names, model)), 0.0)


def is_regional(model: str, host: str | None) -> bool:
    """Whether this is one of OpenAI's addresses for data residency, and a model that costs more there."""
    return bool(_REGIONAL_HOST.fullmatch(host or "") and _REGIONAL_MODELS.search(model))


def asks_for_long_cache(options: Mapping[str, Any]) -> bool:
    """Whether the options, at any depth, keep a cache entry for hours, which makes writing it dearer."""
    return bool(re.search(r"'ttl': '\d+h", repr(dict(options))))


def _thinks_unasked(model: str) -> bool:
    return bool(_THINKS_UNASKED.search(model)) or quirks_of(model.rpartition("/")[2], GPT).reasoning == "by default"


def _is_told_to_think(options: Mapping[str, Any]) -> bool:
    asked = (options.get(name) for name in ("reasoning_effort", "reasoning", "thinking"))
    return any(value and value not in ("none", {"effort": "none"}, {"type": "disabled"}) for value in asked)
