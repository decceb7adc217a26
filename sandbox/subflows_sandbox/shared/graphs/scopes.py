"""What templates and expressions have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class BadCode(Exception):
    """A template or expression can't be compiled, or failed on these values."""


def lookup(state: Mapping[str, Any], path: str, default: Any = None) -> Any:
    """The value at a dotted path, or `default` if any step of it is missing."""
    if path in state:
        return state[path]
    value: Any = state
    for step in path.split("."):
        if not isinstance(value, Mapping) or step not in value:
            return default
        value = value[step]
    return value


def truthy(value: Any) -> bool:
    """Like `bool`, but it also understands a person's "no"."""
    return value.strip().lower() not in ("", "false", "0", "no") if isinstance(value, str) else bool(value)
