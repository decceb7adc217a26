"""The tools that a provider runs, as each API takes them: those in a model's `extra_body`, and a request's search."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from subflows.core.errors import ProviderError, UsageError
from subflows.models.search import WEB_SEARCH, WebSearch

Tool = Mapping[str, Any]

_CLAUDE_SEARCH = "web_search_20250305"  # later ones search from inside code execution, which not every model has
_MOST_OPENAI_DOMAINS = 100
_GEMINI_SEARCH = ("googleSearch", "google_search")


def given_in(options: Mapping[str, Any]) -> list[Tool]:
    """The tools in a model's `extra_body`."""
    extra = options.get("extra_body")
    tools = extra.get("tools") if isinstance(extra, Mapping) else None
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise UsageError("the tools in extra_body must be a list of dicts, each as the provider's API takes it.")
    return list(tools)


def unsendable(why: str) -> ProviderError:
    return ProviderError(why, retry=False, billed=False)


def no_search(model: str) -> ProviderError:
    return unsendable(
        f"{model} can't be given WebSearch through this class. Use Anthropic, OpenAI, or a Gemini through LiteLLM."
    )


def for_claude(given: Sequence[Tool], search: WebSearch | None) -> list[Tool]:
    if search is None:
        return list(given)
    others, own = _apart(given, _is_typed_search)
    tool = {"type": _CLAUDE_SEARCH, "name": WEB_SEARCH, **own, **_filters(search, own)}
    tool["max_uses"] = min(search.max_uses, own.get("max_uses") or search.max_uses)
    return [*others, tool]


def for_openai(given: Sequence[Tool], search: WebSearch | None, model: str) -> list[Tool]:
    if search is None:
        return list(given)
    domains = [*search.allowed_domains, *search.blocked_domains]
    if len(domains) > _MOST_OPENAI_DOMAINS or any("/" in domain for domain in domains):
        raise unsendable(
            f"{model} filters a search by at most {_MOST_OPENAI_DOMAINS} whole domains, with no paths. "
            "Give WebSearch such a list, or choose a Claude."
        )
    others, own = _apart(given, _is_typed_search)
    tool = {**own, "type": WEB_SEARCH}  # the preview would ignore a filter
    if filters := _filters(search, own.get("filters") or {}):
        tool["filters"] = filters
    return [*others, tool]


def for_gemini(given: Sequence[Tool], search: WebSearch | None, model: str, *, is_vertex: bool) -> list[Tool]:
    """Gemini has no cap on its searches."""
    if search is None:
        return list(given)
    if search.allowed_domains:
        raise unsendable(f"{model} can't keep a search to allowed_domains. Leave them out, or choose a Claude or GPT.")
    if search.blocked_domains and (not is_vertex or any("/" in domain for domain in search.blocked_domains)):
        raise unsendable(
            f"{model} takes blocked_domains only on Vertex, and with no paths. "
            "Leave them out, or choose a Claude or GPT."
        )
    others = [{key: value for key, value in tool.items() if key not in _GEMINI_SEARCH} for tool in given]
    settings = dict(next((tool[key] for tool in given for key in _GEMINI_SEARCH if tool.get(key)), {}))
    if search.blocked_domains:
        own = [*settings.pop("exclude_domains", ()), *settings.get("excludeDomains", ())]
        settings["excludeDomains"] = list(dict.fromkeys([*own, *search.blocked_domains]))
    return [*filter(None, others), {"googleSearch": settings}]


def has_gemini_search(tools: Sequence[Tool]) -> bool:
    return any(key in tool for tool in tools for key in _GEMINI_SEARCH)


def _is_typed_search(tool: Tool) -> bool:
    return str(tool.get("type")).startswith(WEB_SEARCH)


def _apart(tools: Sequence[Tool], is_search: Callable[[Tool], bool]) -> tuple[list[Tool], Tool]:
    """The other tools, and the search among them, whose settings are kept."""
    return [tool for tool in tools if not is_search(tool)], next(filter(is_search, tools), {})


def _filters(search: WebSearch, own: Tool) -> dict[str, list[str]]:
    """The request's filter, or that of the model's own search. Neither may undo the other."""
    names = ("allowed_domains", "blocked_domains")
    asked = {name: list(getattr(search, name)) for name in names if getattr(search, name)}
    given = {name: list(own[name]) for name in names if own.get(name)}
    if asked and given and asked != given:
        raise unsendable("WebSearch and the search in the model's extra_body filter differently. Keep one filter.")
    return asked or given
