"""Tokens and dollars, as the command line shows them."""

from __future__ import annotations

from subflows.core.bills import cost_text
from subflows.core.usage import Usage


def usage_text(usage: Usage) -> str:
    cost = cost_text(usage)
    return f"{tokens_text(usage)} | {cost if usage.cost_known else f'cost {cost} (see --price)'}"


def tokens_text(usage: Usage) -> str:
    counts = {
        "read from cache": usage.cache_read_tokens,
        "written to cache": usage.cache_write_tokens,
        "reasoning": usage.reasoning_tokens,
    }
    total = f"{usage.input_tokens + usage.output_tokens:,} tokens"
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return f"{total} ({parts})" if parts else total
