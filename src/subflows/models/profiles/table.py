"""The one table of what each model takes, is billed for beyond its list price, and caches.

Its rows come from the makers' SDKs and model pages. No other module of a provider matches a model's name.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, Self

from subflows.models.profiles import pictures
from subflows.models.profiles.cache_marks import CacheRules

_MODEL_INFO = {
    "max_input_tokens": "context_tokens",
    "max_output_tokens": "max_output_tokens",
    "supports_vision": "images",
    "supports_pdf_input": "pdfs",
    "supports_response_schema": "takes_schema",
    "supports_function_calling": "takes_tools",
    "supports_web_search": "web_search",
}


@dataclass(frozen=True, slots=True)
class Abilities:
    """What depends on the server as well as the model. The defaults are assumed where nothing is known."""

    context_tokens: int | None = None
    max_output_tokens: int | None = None
    images: bool = True
    pdfs: bool = True
    takes_schema: bool = False
    takes_tools: bool = True
    web_search: bool = False

    def corrected(self, model_info: Mapping[str, Any]) -> Self:
        """With what the option `model_info` states, or a row of litellm's table, which has the same keys."""
        stated = {ability: model_info[key] for key, ability in _MODEL_INFO.items() if model_info.get(key) is not None}
        return replace(self, **stated)


@dataclass(frozen=True, slots=True)
class ModelProfile(Abilities):
    """A model, whoever serves it. Its abilities are those that it has in its maker's own API."""

    family: str | None = None
    can_be_forced: bool = True
    """It can be made to call a tool."""
    takes_sampling: bool = True
    searches_alone: bool = False
    """It can't search in a request that has functions or a schema."""
    is_chat_only: bool = False
    """OpenAI doesn't have it in the Responses API."""

    reasoning: Literal["never", "on request", "by default"] = "on request"
    thinking: Literal["budget", "adaptive", "always"] = "budget"
    """In the Messages API: within a number of tokens, by an effort, or by an effort and with no way to turn it off."""
    efforts: Mapping[str, str] = field(default_factory=dict)
    """The nearest effort that it has, for each that it lacks."""
    binds_thinking: bool = False
    """It refuses its signed thinking once the system prompt, the tools or an earlier message has changed."""

    reasons_past_cap: bool = False
    """Its output cap covers only the answer."""
    search_fee: float = 0.0
    """US dollars for each call, since it always searches the web."""
    is_dearer_in_a_region: bool = False
    image_tokens: Callable[[pictures.Size], float] = pictures.any_model
    cache: CacheRules | None = None
    """`None` if it takes no marks for a prompt cache."""


def _row(names: str, **facts: Any) -> tuple[str, dict[str, Any]]:
    return names, facts


def _limits(context: int, output: int) -> dict[str, Any]:
    return {"context_tokens": context, "max_output_tokens": output}


CLAUDE_CACHE = CacheRules(least_tokens=1024, lifetime=300)
_GPT_CACHE = CacheRules(least_tokens=1024, lifetime=1800, unmarkable=("tools", "assistant"))
_MILLION = _limits(1_000_000, 128_000)
_BEFORE_5_1 = {"binds_thinking": False, "can_be_forced": True}  # by Anthropic's page on preserved thinking
_TEXT_ONLY = {"images": False, "pdfs": False}
_NO_MINOR = r"(?![-.]\d\b)"  # though a date may follow
_O = r"(^|[/:])o"  # OpenAI's o1, o3 and so on

# Every row whose pattern is found in a name applies, and a later row goes over an earlier one. A family's first row is
# for a name that is newer than this table: it has the latest models' rules, and limits that every current model has.
_TABLE = (
    _row(r"claude", family="claude", **_limits(200_000, 64_000), takes_schema=True, image_tokens=pictures.claude),
    _row(r"claude", thinking="always", efforts={"minimal": "low"}, binds_thinking=True, cache=CLAUDE_CACHE),
    _row(r"claude", can_be_forced=False, takes_sampling=False),
    _row(r"claude-([a-z]+-)?[34]\b", **_BEFORE_5_1, thinking="budget", takes_sampling=True),
    _row(r"claude-3", max_output_tokens=4096, takes_schema=False),
    _row(r"claude-3[-.]7", max_output_tokens=64_000),
    _row(rf"claude-(opus|sonnet)-4([-.][01])?{_NO_MINOR}", max_output_tokens=32_000, takes_schema=False),
    _row(r"claude-[a-z]+-4[-.][6-8]\b", **_MILLION, thinking="adaptive"),
    _row(r"claude-[a-z]+-4[-.]6\b", efforts={"minimal": "low", "xhigh": "high"}),
    _row(r"claude-[a-z]+-4[-.][7-9]\b", thinking="adaptive", takes_sampling=False),
    _row(rf"claude-(opus|sonnet)-5\b{_NO_MINOR}", **_MILLION, **_BEFORE_5_1, thinking="adaptive"),
    _row(rf"claude-(fable|mythos)-(5\b{_NO_MINOR}|preview)", **_MILLION, **_BEFORE_5_1),
    _row(r"claude-haiku-5[-.]5\b", **_MILLION, thinking="adaptive", can_be_forced=True),
    _row(r"claude-(fable|mythos)-5[-.][12]\b|claude-(opus|sonnet)-5[-.][56]\b", **_MILLION),
    _row(r"claude-([a-z]+-[5-9]|mythos)", reasoning="by default"),
    _row(r"claude-[a-z]+-(4[-.][6-9]|[5-9])", is_dearer_in_a_region=True),
    _row(r"claude-(fable|mythos|opus-5|\w+-5[-.]5\b)", cache=replace(CLAUDE_CACHE, least_tokens=512)),
    _row(r"claude-opus-4[-.]7\b", cache=replace(CLAUDE_CACHE, least_tokens=2048)),
    _row(r"claude-(haiku-4|opus-4[-.][56]\b)", cache=replace(CLAUDE_CACHE, least_tokens=4096)),
    _row(r"claude-(instant|v?2|3-(5-)?(haiku|sonnet|opus))", cache=None),  # the clouds refuse a mark for some of these
    _row(r"claude-([a-z]+-[4-9]|mythos)", web_search=True),
    # OpenAI
    _row(rf"gpt-\d|daybreak|(^|/)chat-latest|{_O}\d", family="gpt", takes_schema=True, reasoning="by default"),
    _row(r"gpt-\d|daybreak|(^|/)chat-latest", **_limits(272_000, 128_000)),
    _row(r"gpt-5\.6\b|gpt-6(\.[12])?-", context_tokens=922_000),
    _row(r"gpt-5\.[45]\b", context_tokens=1_050_000),
    _row(r"gpt-5\.[124]\b", reasoning="on request"),
    _row(r"gpt-5\.4-(mini|nano)", context_tokens=272_000),
    _row(r"gpt-5.*-(pro|codex|cyber)", context_tokens=272_000, reasoning="by default"),
    _row(r"gpt-5\.[45]-pro", context_tokens=1_050_000, takes_schema=False),
    _row(r"gpt-5.*-chat", **_limits(128_000, 16_384), reasoning="by default"),
    _row(rf"{_O}\d", **_limits(200_000, 100_000)),
    _row(rf"{_O}3-mini", **_TEXT_ONLY),
    _row(r"gpt-(3\.5|4)", reasoning="never"),
    _row(r"gpt-3\.5", **_limits(16_385, 4096), **_TEXT_ONLY, takes_schema=False),
    _row(r"gpt-4(?!o|\.1|-turbo)", **_limits(8192, 4096), **_TEXT_ONLY, takes_schema=False),
    _row(r"gpt-4\.1", **_limits(1_047_576, 32_768)),
    _row(r"gpt-4o", **_limits(128_000, 16_384)),
    _row(r"gpt-4-turbo|gpt-4o-2024-05", **_limits(128_000, 4096), takes_schema=False),
    _row(rf"gpt-.*(search-(preview|api)|audio|realtime|instruct)|{_O}1-(mini|preview)", is_chat_only=True),
    _row(r"gpt-.*-search-api", search_fee=0.01),
    _row(r"gpt-.*-search-preview", search_fee=0.025),
    _row(r"gpt-(5\.[4-9]|[6-9])", is_dearer_in_a_region=True),
    _row(r"gpt-(5\.[6-9]|[6-9])|daybreak", cache=_GPT_CACHE),  # earlier models cache by themselves, and for nothing
    _row(r"gpt-\d", image_tokens=pictures.unscaled_gpt),
    _row(r"gpt-\d.*-(mini|nano)", image_tokens=pictures.unscaled_small_gpt),
    _row(rf"gpt-4|gpt-5(?!\.)|{_O}[13]\b", image_tokens=pictures.gpt),
    _row(r"(gpt-4\.1|gpt-5|o4)-(mini|nano)", image_tokens=pictures.small_gpt),
    _row(r"gpt-4o-mini", image_tokens=pictures.gpt_4o_mini),
    _row(rf"gpt-(4o|4\.1|[5-9])|daybreak|(^|/)chat-latest|{_O}[34]\b", web_search=True),
    _row(rf"gpt-4\.1-nano|gpt-5.*-chat|{_O}3-mini", web_search=False),
    # Other makers
    _row(r"gemini-([2-9]|[a-z-]+-latest)", web_search=True),
    _row(r"gemini-[12]\b", searches_alone=True),
    _row(r"gemini", family="gemini", image_tokens=pictures.gemini),
    _row(r"gemini-(2\.5|[3-9])|deepseek-(r|v[4-9])|gpt-oss|qwq|qwen3|magistral|minimax-m", reasoning="by default"),
    _row(r"glm-(4\.[5-9]|[5-9])|kimi-k(2\.[5-9]|[3-9])|thinking|reasoning", reasoning="by default"),
    _row(r"grok-(3-mini|[4-9]|code)", reasoning="by default", reasons_past_cap=True),
    _row(r"non-reasoning", reasoning="never", reasons_past_cap=False),
)


@lru_cache(maxsize=1024)
def profile_of(name: str) -> ModelProfile:
    """The name may have a provider's prefix, and a cloud's region or version around it."""
    facts: dict[str, Any] = {}
    for names, row in _TABLE:
        if re.search(names, name, re.IGNORECASE):
            facts |= row
    return ModelProfile(**facts)
