"""What a reply of the Messages API used: the passes of its models, and the tools that Anthropic ran."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from subflows.models.pricing.counts import Counts, count_at, lifetimes, stated_cost, value_at
from subflows.models.protocol import ProviderCall
from subflows.models.search import WEB_SEARCH
from subflows.models.wire.sources import objects_in, paid_uses, provider_call
from subflows.models.wire.streams import Item

_CODE = "code_execution"
_IN_THE_TOTALS = ("message", "fallback_message")
_FREE_TOOLS = ("web_fetch", "advisor", "tool_search_tool_regex", "tool_search_tool_bm25")
# By Anthropic's page on the price of refusals: one that comes before any output is free, except in these categories.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


def provider_calls(blocks: Sequence[Item]) -> Iterator[ProviderCall]:
    results = {block["tool_use_id"]: block for block in blocks if "tool_use_id" in block}
    for block in blocks:
        if block["type"] not in ("server_tool_use", "mcp_tool_use"):
            continue
        name = block.get("name")
        if block["type"] == "mcp_tool_use":
            name = f"{block.get('server_name')}.{name}"
        result = results.get(block.get("id"), {})
        error = value_at(result, "content.error_code")
        if result.get("is_error"):
            error = result.get("content") or "failed"
        yield provider_call(name, block.get("input"), error)


def counts_in(usage: Mapping[str, Any], message: Mapping[str, Any], blocks: Sequence[Item]) -> Counts | None:
    """The totals that Anthropic gives leave out compaction and an advisor, which only `iterations` lists."""
    totals = _tokens_in(usage, usage)
    if not message.get("stop_reason"):  # the output is counted only then
        totals = replace(totals, output=0)
    if iterations := objects_in(usage.get("iterations")):
        totals = _with_passes(totals, iterations, usage, blocks)
    elif message.get("stop_reason") == "refusal" and not _is_billed(totals, value_at(message, "stop_details.category")):
        totals = replace(totals, billed=())
    if totals.input <= 0:
        return None
    uses, cost = _uses(usage, blocks), stated_cost(usage)
    return replace(totals, uses=uses, cost=cost) if uses or cost is not None else totals


def _tokens_in(counted: Mapping[str, Any], usage: Mapping[str, Any]) -> Counts:
    read = counted.get("cache_read_input_tokens") or 0
    written = counted.get("cache_creation_input_tokens") or 0
    return Counts(
        (counted.get("input_tokens") or 0) + read + written,
        max(0, counted.get("output_tokens") or 0),
        cache_read=read,
        cache_write=written,
        **lifetimes(counted.get("cache_creation")),
        reasoning=(counted.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
        speed=usage.get("speed"),
        region=usage.get("inference_geo"),
    )


def _with_passes(totals: Counts, iterations: list[Item], usage: Mapping[str, Any], blocks: Sequence[Item]) -> Counts:
    kinds = {entry.get("type") for entry in iterations}
    has_fallen_back = "fallback_message" in kinds
    declined_for = {value_at(block, "from.model"): value_at(block, "trigger.category") for block in blocks}
    billed = [totals] if kinds.isdisjoint(_IN_THE_TOTALS) else []
    for entry in iterations:
        kind, model, counts = entry.get("type"), entry.get("model"), _tokens_in(entry, usage)
        if kind == "advisor_message":
            counts = replace(counts, model=model, speed="standard")
        elif has_fallen_back:
            counts = replace(counts, model=model)
        if kind != "message" or not has_fallen_back or _is_billed(counts, declined_for.get(model)):
            billed.append(counts)
        if kind not in _IN_THE_TOTALS:
            totals = replace(
                totals,
                input=totals.input + counts.input,
                output=totals.output + counts.output,
                cache_read=totals.cache_read + counts.cache_read,
                cache_write=totals.cache_write + counts.cache_write,
            )
    return replace(totals, billed=tuple(billed))


def _is_billed(attempt: Counts, refused_for: object) -> bool:
    return attempt.output > 0 or refused_for in _BILLED_REFUSALS


def _uses(usage: Mapping[str, Any], blocks: Sequence[Item]) -> dict[str, int]:
    """Anthropic's own count of searches goes first, since a search at the end of a reply runs in the next request."""
    own_tools = [block for block in blocks if block["type"] not in ("text", "mcp_tool_use")]
    if not own_tools and not usage.get("server_tool_use"):
        return {}
    uses = paid_uses(provider_calls(own_tools), _FREE_TOOLS)
    if isinstance(value_at(usage, "server_tool_use.web_search_requests"), int):
        uses[WEB_SEARCH] = count_at(usage, "server_tool_use.web_search_requests")
    runs = sum(uses.pop(name) for name in list(uses) if name.endswith(_CODE))
    if not any(_is_web_call_from_code(block) for block in own_tools):  # code that filters the web's pages is free
        uses[_CODE] = runs
    return +uses


def _is_web_call_from_code(block: Item) -> bool:
    is_web_call = block["type"] == "server_tool_use" and block.get("name") in (WEB_SEARCH, "web_fetch")
    return is_web_call and str(value_at(block, "caller.type")).startswith(_CODE)
