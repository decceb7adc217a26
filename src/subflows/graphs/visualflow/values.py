"""How a flow reads its values: as text, as JSON, and by dotted paths."""

from __future__ import annotations

import ast
import contextlib
import copy
import json
import re
from typing import Any

Pins = dict[str, Any]
"""By id. A pin that is absent has no key, which is not the same as null."""

MISSING: Any = object()

_FENCE = re.compile(r"\A```[\w-]*\s*(.*?)\s*(?:```)?\Z", re.DOTALL)
_MOST_OPENINGS = 100
_LONGEST_LITERAL = 100_000


def text_of(value: Any) -> str:
    return "" if value is None else str(value)


def unescaped(separator: Any) -> str:
    return text_of(separator).replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r")


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_object(value: Any) -> Pins:
    return value if isinstance(value, dict) else {}


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def at_path(value: Any, path: Any) -> Any:
    """`a.b[0]` or `a.b.0`. Gives `MISSING` if there is nothing there."""
    if isinstance(value, dict) and isinstance(path, str) and path in value:
        return value[path]
    for step in re.findall(r"[^.\[\]]+", text_of(path).strip()) or [MISSING]:
        if isinstance(value, dict) and step in value:
            value = value[step]
        elif isinstance(value, list) and step is not MISSING and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return MISSING
    return value


def with_path(target: Pins, path: str, value: Any) -> Pins:
    """A copy with this dotted key set, and the objects above it made."""
    key, dot, rest = path.partition(".")
    if not dot:
        return {**target, key: value}
    return {**target, key: with_path(as_object(target.get(key)), rest, value)}


def parsed(text: str) -> Any:
    """The value in a model's text, or `MISSING`."""
    text = _FENCE.sub(r"\1", text.strip())
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    for opening, _ in zip(re.finditer(r"[\[{]", text), range(_MOST_OPENINGS), strict=False):
        with contextlib.suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, opening.start())[0]
    if len(text) <= _LONGEST_LITERAL:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return MISSING


def parsed_if_text(value: Any) -> Any:
    found = parsed(value) if isinstance(value, str) else MISSING
    return value if found is MISSING else found


def fresh(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, dict | list) else value
