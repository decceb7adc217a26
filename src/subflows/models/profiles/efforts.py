"""Efforts of reasoning, which no two models have quite the same of."""

from __future__ import annotations

from collections.abc import Collection

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest(effort: str, available: Collection[str]) -> str:
    """Of two that are as near, the less extreme. An effort is kept if it, or what the model has, is not known."""
    if effort not in EFFORTS or not available:
        return effort

    def distance(one: str, other: str) -> int:
        return abs(EFFORTS.index(one) - EFFORTS.index(other))

    return min(available, key=lambda each: (distance(each, effort), distance(each, "medium")))
