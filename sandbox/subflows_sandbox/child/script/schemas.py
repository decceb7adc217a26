"""A script's schemas on their way to the host."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from subflows_sandbox.child.script.errors import UsageError
from subflows_sandbox.child.script.link import link
from subflows_sandbox.shared.channel import dumps

_FIX = 'In a script, a schema is a JSON Schema as a dict, such as {"type": "string"}.'
_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_MAX_PLAIN_DEPTH = 12
_MAX_PLAIN_PATTERN = 200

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


def is_plain(schema: Any) -> bool:
    """Whether it has only the commonest keywords, each used rightly. `False` does not mean that it is bad."""
    if type(schema) is not dict:
        return type(schema) is bool
    rest = dict(schema)
    definitions = rest.pop("$defs", {})
    if type(definitions) is not dict:
        return False
    targets = {f"#/$defs/{name}" for name in definitions if name.isascii() and name.isidentifier()}

    def check(node: Any, room: int, may_refer: bool) -> bool:
        """A definition may refer to another only for a part of its value, so no reference can loop."""
        if type(node) is not dict or not room:
            return type(node) is bool
        for keyword, value in node.items():
            if keyword in ("items", "additionalProperties"):
                good = check(value, room - 1, True)
            elif keyword == "properties":
                good = type(value) is dict and all(check(each, room - 1, True) for each in value.values())
            elif keyword == "anyOf":
                good = type(value) is list and bool(value) and all(check(each, room - 1, may_refer) for each in value)
            elif keyword == "$ref":
                good = may_refer and type(value) is str and value in targets
            else:
                good = keyword in _LEAVES and _LEAVES[keyword](value)
            if not good:
                return False
        return True

    return check(rest, _MAX_PLAIN_DEPTH, True) and all(
        check(each, _MAX_PLAIN_DEPTH, False) for each in definitions.values()
    )


def _is_pattern(value: Any) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            return type(value) is str and len(value) <= _MAX_PLAIN_PATTERN and bool(re.compile(value))
    except (re.error, ValueError, OverflowError, RecursionError):
        return False


def _are_names(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value) and len(set(value)) == len(value)


_LEAVES: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in _TYPES or (_are_names(value) and bool(value) and set(value) <= set(_TYPES)),
    "required": _are_names,
    "pattern": _is_pattern,
    "enum": lambda value: type(value) is list,
    **dict.fromkeys(("const", "default"), lambda value: True),
    **dict.fromkeys(("title", "description", "format"), lambda value: type(value) is str),
    **dict.fromkeys(("minimum", "maximum"), lambda value: type(value) in (int, float)),
    **dict.fromkeys(
        ("minItems", "maxItems", "minLength", "maxLength"), lambda value: type(value) is int and value >= 0
    ),
}
