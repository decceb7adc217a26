"""What a call can be billed for beyond its prompt and its capped answer at the list price, whichever class sends it."""

from __future__ import annotations

import re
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

# For a search tool with no limit of its own. Anthropic pauses a turn after ten rounds of its tools. The others state no
# limit, and none ran more in the recorded traffic.
_MOST_SEARCHES = 10
_SEARCH_TOOL = re.compile(r"web_search|google_?search|enterprise_?web_?search|nova_grounding", re.IGNORECASE)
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
    bills_one_search: bool = False
    """A request's searches after the first are free."""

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
        return Billing(thinks, profile.reasons_past_cap, markup=markup, short_price=short_price)

    def fees_for(self, searches: int) -> float:
        """As far as they are known."""
        billed = min(searches, 1) if self.bills_one_search else searches
        return billed * (self.search_fee or 0)

    def rates(self, highest: tuple[float, float], input_tokens: int) -> tuple[float, float]:
        """The most that an input token and an output token can cost in a request of this size."""
        rates = highest
        if self.short_price and input_tokens <= SHORT_PROMPT:
            rates = self.short_price
        return rates[0] * self.markup, rates[1] * self.markup


def own_tools(options: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The tools among a model's options, by their type. Gemini's have none, and are named by their keys."""
    tools = options.get("tools")
    listed = [tool for tool in tools if isinstance(tool, Mapping)] if isinstance(tools, list | tuple) else []
    return {str(tool.get("type") or " ".join(tool)): tool for tool in listed}


def own_searches(options: Mapping[str, Any]) -> int:
    limits = [tool.get("max_uses") for kind, tool in own_tools(options).items() if _SEARCH_TOOL.search(kind)]
    if options.get("web_search_options") is not None:
        limits.append(None)
    for_all_tools = options.get("max_tool_calls")
    if not isinstance(for_all_tools, int):
        return sum(limit if isinstance(limit, int) else _MOST_SEARCHES for limit in limits)
    return min(for_all_tools, sum(limit if isinstance(limit, int) else for_all_tools for limit in limits))


def _is_told_to_think(options: Mapping[str, Any]) -> bool:
    asked = (options.get(name) for name in ("reasoning_effort", "reasoning", "thinking"))
    return any(value and value not in ("none", {"effort": "none"}, {"type": "disabled"}) for value in asked)
