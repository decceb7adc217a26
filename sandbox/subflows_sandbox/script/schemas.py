"""A script's schemas on their way to the host."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from subflows_sandbox.channel import dumps
from subflows_sandbox.script.errors import UsageError
from subflows_sandbox.script.link import link

_FIX = 'In a script, a schema is a JSON Schema as a dict, such as {"type": "string"}.'
_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_MAX_PLAIN_DEPTH = 12

_seen: set[str] = set()


def schema_text(schema: Any) -> str | None:
    """The schema as JSON.

    A call must fail if its schema is bad, and the child that checks schemas is slow to start. Most schemas are plainly
    good, so the host is told of those, and the model works while that child starts. It still checks them in full.
    """
    if schema is None:
        return None
    if not isinstance(schema, dict | bool | Mapping):
        raise UsageError(f"invalid schema: got {repr(schema)[:60]}. {_FIX}")
    try:
        text = dumps(schema if isinstance(schema, dict | bool) else dict(schema))
    except RecursionError:
        raise UsageError(
            "invalid schema: it contains itself or is nested too deeply. Use $ref for recursion."
        ) from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"invalid schema: {error}. {_FIX}") from None
    if text not in _seen:
        _seen.add(text)
        if is_plain(json.loads(text)):
            link.note("vouch", text)
    return text


def is_plain(schema: Any, room: int = _MAX_PLAIN_DEPTH) -> bool:
    """Whether it has only the commonest keywords, each used rightly. `False` does not mean that it is bad."""
    if type(schema) is not dict or not room:
        return type(schema) is bool
    for keyword, value in schema.items():
        if keyword in ("items", "additionalProperties"):
            good = is_plain(value, room - 1)
        elif keyword == "properties":
            good = type(value) is dict and all(is_plain(each, room - 1) for each in value.values())
        elif keyword == "anyOf":
            good = type(value) is list and bool(value) and all(is_plain(each, room - 1) for each in value)
        else:
            good = keyword in _LEAVES and _LEAVES[keyword](value)
        if not good:
            return False
    return True


def _are_names(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value) and len(set(value)) == len(value)


_LEAVES: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in _TYPES or (_are_names(value) and bool(value) and set(value) <= set(_TYPES)),
    "required": _are_names,
    "enum": lambda value: type(value) is list,
    **dict.fromkeys(("const", "default"), lambda value: True),
    **dict.fromkeys(("title", "description"), lambda value: type(value) is str),
    **dict.fromkeys(("minimum", "maximum"), lambda value: type(value) in (int, float)),
    **dict.fromkeys(
        ("minItems", "maxItems", "minLength", "maxLength"), lambda value: type(value) is int and value >= 0
    ),
}
