"""Checks of the options that a call and a profile give an agent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from subflows.core.errors import UsageError, unknown
from subflows.models.protocol import Message

_SAMPLING = {
    "temperature": "a number of 0 or more",
    "top_p": "a number from 0 to 1",
    "top_k": "a whole number of 0 or more",
    "seed": "a whole number",
    "stop": "a non-empty string, or a list of them",
}
_TURN = '{"role": "user" or "assistant", "content": text}'


def checked_sampling(sampling: object) -> dict[str, Any]:
    """A copy without the settings that are `None`, and with `stop` as a list."""
    if not isinstance(sampling, Mapping):
        raise UsageError(f'sampling is a dict, such as {{"temperature": 0}}; got {type(sampling).__name__}.')
    checked = {}
    for name, value in sampling.items():
        if name not in _SAMPLING:
            raise unknown("sampling setting", name, _SAMPLING)
        if value is None:
            continue
        if not _fits(name, value):
            raise UsageError(f"{name} must be {_SAMPLING[name]}; got {value!r:.100}.")
        if name == "stop":
            value = [value] if isinstance(value, str) else list(value)
        elif name in ("temperature", "top_p"):
            value = float(value)  # so that 0 and 0.0 have one fingerprint
        checked[name] = value
    return checked


def _fits(name: str, value: object) -> bool:
    if name == "stop":
        texts = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(text, str) and text for text in texts)
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) >= 2**63 or math.isnan(value):
        return False
    if name == "seed":
        return isinstance(value, int)
    if name == "top_k":
        return isinstance(value, int) and value >= 0
    return value >= 0 and (name != "top_p" or value <= 1)


def checked_history(history: object) -> list[Message]:
    """A copy with only roles and texts. Blank turns are left out, because providers refuse them."""
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise UsageError(f"history is a list of turns, each {_TURN}; got {type(history).__name__}.")
    turns = []
    for place, turn in enumerate(history):
        if not isinstance(turn, Mapping):
            raise UsageError(f"history[{place}] must be {_TURN}; got {type(turn).__name__}.")
        role, content = turn.get("role"), turn.get("content")
        if role == "system":
            raise UsageError(f"history[{place}] is a system prompt. Give that as `system`.")
        if role not in ("user", "assistant") or not isinstance(content, str) or turn.get("tool_calls"):
            raise UsageError(f"history[{place}] must be {_TURN}. To go on after tool calls, use `resume`.")
        if content.strip():
            turns.append({"role": role, "content": content})
    return turns
