"""A JSON Schema as grammars for the embedded model. They only steer it: answers are checked against the original."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from subflows.models.protocol import JsonSchema

# llguidance's settings: no free whitespace, in which a small model gets lost, and unsupported keywords are ignored.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
    "coerce_one_of": True,
}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}
_MAY_NEED_MORE_KEYS = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentRequired", "minProperties"}


def grammars(schema: JsonSchema) -> list[str]:
    """Grammars to try in turn, from the tightest to one that fixes only the answer's type."""
    root = schema if isinstance(schema, dict) else {}
    closed = _rewrite(root, _close)
    choices = [closed, _rewrite(closed, _drop_pattern), root, {"type": root["type"]} if "type" in root else {}]
    return list(dict.fromkeys(json.dumps({**choice, "x-guidance": _OPTIONS}) for choice in choices))


def _close(node: dict[str, Any]) -> dict[str, Any]:
    """Forbid keys that the schema doesn't name. Left free, a small model invents them until it is cut off."""
    named = node.get("properties")
    if not named or node.keys() & _MAY_NEED_MORE_KEYS or not named.keys() >= set(node.get("required", ())):
        return node
    return {"additionalProperties": False, **node}


def _drop_pattern(node: dict[str, Any]) -> dict[str, Any]:
    """The engine's regular expressions have no look-around or back-references."""
    return {key: value for key, value in node.items() if key != "pattern"}


def _rewrite(node: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(node, list):
        return [_rewrite(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key in node.keys() & _NAMED_SCHEMAS:
        copy[key] = {name: _rewrite(child, change) for name, child in node[key].items()}
    # Beside `properties`, a branch describes only a part of the object, so it must stay open.
    for key in node.keys() & (_SCHEMAS - {"anyOf", "oneOf"} if "properties" in node else _SCHEMAS):
        copy[key] = _rewrite(node[key], change)
    return change(copy)
