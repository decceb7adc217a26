"""A schema as one provider needs it, and a value back in the shape of the original."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

from subflows.models.protocol import JsonSchema
from subflows.models.wire.schemas import Node, any_of, children, name_of, reachable, simplify

Dialect = Literal["plain", "openai", "claude", "gemini"]
"""`openai` is its strict mode and `claude` its structured outputs. A schema that they can't hold stays `plain`."""

_ENVELOPE_START = re.compile(r'\s*\{\s*"result"\s*:\s*')
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # Anthropic refuses a tool with any other
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


@dataclass(frozen=True, slots=True)
class Form:
    """A schema on the wire. Forms are cached and shared: don't edit one."""

    schema: Node
    text: str
    wrapped: bool
    """Providers take only a plain object as the root, so any other value travels as `{"result": ...}`."""
    strict: bool
    """The provider can hold a model to it."""
    footnote: str
    """What the model should be told besides; usually nothing."""
    _unfilled: Node | None
    """The schema before its optional fields were made required and nullable, if they were."""

    def restore(self, text: str) -> str:
        """A value's JSON in the shape of the original. Text that is no such value is kept, for the model to repair."""
        if self._unfilled is not None and "null" in text:
            try:
                value = json.loads(text)
                if _drop_fillers(value, [self._unfilled], self._unfilled.get("$defs", {})):
                    text = json.dumps(value, ensure_ascii=False)
            except (ValueError, RecursionError):
                pass
        return _open(text) if self.wrapped else text


def form(schema: JsonSchema, dialect: Dialect) -> Form:
    return _form(json.dumps(schema, ensure_ascii=False), dialect)


@lru_cache(maxsize=256)
def _form(original: str, dialect: Dialect) -> Form:
    plain = simplify(json.loads(original))
    root, defs = plain.root, plain.defs
    wrapped = root.get("type") != "object" or not all(map(_ARGUMENT_NAME.fullmatch, root["properties"]))
    if wrapped:
        root = {"type": "object", "properties": {"result": root}, "required": ["result"], "additionalProperties": False}
    schema = {**root, "$defs": defs} if defs else root
    strict, unfilled = False, None
    if dialect == "gemini":
        schema = _for_gemini(schema)
    elif dialect == "claude" and not plain.counts_keys and _claude_holds(root, defs):
        strict, schema = True, _each(_each(schema, _close), _bounds_in_words)
    elif dialect == "openai" and not plain.counts_keys and _openai_holds(root, defs):
        strict, closed = True, _each(schema, _close)
        schema = _each(closed, lambda node: _fill(node, defs))
        unfilled = None if schema == closed else closed
    subject = 'The value of "result"' if wrapped else "The JSON"
    footnote = f"{subject} must fit this JSON Schema:\n{original}" if plain.lossy else ""
    return Form(schema, json.dumps(schema, ensure_ascii=False), wrapped, strict, footnote, unfilled)


def _each(node: Node, change: Callable[[Node], Node]) -> Node:
    copy = dict(node)
    for key in node.keys() & {"properties", "$defs"}:
        copy[key] = {name: _each(child, change) for name, child in node[key].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            copy[key] = _each(node[key], change)
    if "anyOf" in node:
        copy["anyOf"] = [_each(branch, change) for branch in node["anyOf"]]
    return change(copy)


def _close(node: Node) -> Node:
    return {**node, "additionalProperties": False} if "properties" in node else node


def _bounds_in_words(node: Node) -> Node:
    """Claude's structured outputs refuse every bound but a `minItems` of 0 or 1."""
    bounds = [key for key in ("minimum", "maximum", "minItems", "maxItems") if key in node]
    bounds = [key for key in bounds if key != "minItems" or node[key] > 1]
    if not bounds:
        return node
    rules = "; ".join(f"{key}: {node[key]}" for key in bounds)
    description = f"{node.get('description', '')} ({rules})".lstrip()
    return {**{key: value for key, value in node.items() if key not in bounds}, "description": description}


def _is_free(node: Node) -> bool:
    """Whether it is any value, or an object with keys of the model's choosing. No strict mode has those."""
    if "properties" in node:
        return node.get("additionalProperties", not node["properties"]) is not False
    return not node.keys() & {"type", "anyOf", "$ref"}


def _optional(node: Node) -> set[str]:
    return set(node.get("properties", ())) - set(node.get("required", ()))


def _openai_holds(root: Node, defs: dict[str, Node]) -> bool:
    properties = values = 0
    characters = sum(map(len, defs))
    waiting = [(node, 1) for node in (root, *defs.values())]
    while waiting:
        node, depth = waiting.pop()
        names, choices = node.get("properties", ()), [str(value) for value in node.get("enum", ())]
        spelled = "".join([*names, *choices])
        properties, values, characters = properties + len(names), values + len(choices), characters + len(spelled)
        if _is_free(node) or depth > 10 or (len(choices) > 250 and len(spelled) > 15_000) or set(spelled) & set('"\n'):
            return False
        waiting += [(child, depth + ("type" in node)) for child in children(node)]
    return properties <= 5000 and values <= 1000 and characters <= 120_000


def _claude_holds(root: Node, defs: dict[str, Node]) -> bool:
    """litellm writes every reference out in full, so that is how they count. Recursion passes any count.

    Claude publishes limits of 24 optional fields and 16 unions, and refuses a schema that only reaches them.
    """
    counts: Counter[str] = Counter()
    waiting = [root]
    while waiting:
        node = waiting.pop()
        counts.update(nodes=1, optional=len(_optional(node)), unions=len(node.get("anyOf", ())) > 1)
        if _is_free(node) or counts["nodes"] > 500 or counts["optional"] >= 24 or counts["unions"] >= 16:
            return False
        waiting += [defs[name_of(node)]] if "$ref" in node else children(node)
    return True


def _for_gemini(schema: Node) -> Node:
    """Gemini takes a cycle of references only if it passes through a property that is not required."""
    defs = schema.get("$defs", {})
    ends: dict[str, Node] = {name: {} for name in defs}
    leads = {name: {name} | reachable(node, defs) for name, node in defs.items()}
    leads_bare = {name: {name} | reachable(node, defs, properties=False) for name, node in defs.items()}

    def cut(node: Node, name: str) -> Node:
        if "$ref" in node:
            return {} if name in leads_bare[name_of(node)] else node
        return {
            key: [cut(branch, name) for branch in value] if key == "anyOf"
            else cut(value, name) if key in ("items", "additionalProperties") and isinstance(value, dict)
            else value
            for key, value in node.items()
        }  # fmt: skip

    def relax(node: Node, name: str) -> Node:
        if "required" not in node:
            return node
        refs = {key: reachable(node["properties"][key], ends) for key in node["required"]}
        return {**node, "required": [key for key in refs if not any(name in leads[ref] for ref in refs[key])]}

    defs = {name: _each(cut(node, name), partial(relax, name=name)) for name, node in defs.items()}
    return {**schema, "$defs": defs} if defs else schema


def _fill(node: Node, defs: dict[str, Node]) -> Node:
    """Strict mode has no optional fields, so `null` stands for one that is left out."""
    if "properties" not in node:
        return node
    properties = dict(node["properties"])
    for name in _optional(node):
        if not _takes_null(part := dict(properties[name]), defs):
            words = {"description": part.pop("description")} if "description" in part else {}
            properties[name] = any_of([part, {"type": "null"}]) | words
    return {**node, "properties": properties, "required": list(properties)}


def _drop_fillers(value: Any, schemas: Iterable[Node], defs: dict[str, Node]) -> bool:
    """Remove the nulls that stand for absent fields, and say whether there were any.

    All of a union's likely branches are followed at once, since trying them in turn can take exponential time.
    """
    if not isinstance(value, dict | list):
        return False
    nodes = [node for node in _branches(schemas, defs) if node["type"] == _KINDS[type(value)]]
    if isinstance(value, list):
        items = [node["items"] for node in nodes]
        return sum(_drop_fillers(item, items, defs) for item in value) > 0
    nodes = [node for node in nodes if _resembles(value, node, defs)] or nodes
    dropped = False
    for name in list(value):
        parts = [node["properties"][name] for node in nodes if name in node["properties"]]
        if value[name] is not None:
            dropped |= _drop_fillers(value[name], parts, defs)
        elif any(name in _optional(node) for node in nodes) and not any(_takes_null(part, defs) for part in parts):
            del value[name]
            dropped = True
    return dropped


def _resembles(value: dict[str, Any], node: Node, defs: dict[str, Node]) -> bool:
    def may_be(item: Any, branch: Node) -> bool:
        kind = "number" if branch["type"] == "integer" else branch["type"]
        return kind == _KINDS.get(type(item), "null") and item in branch.get("enum", [item])

    optional = _optional(node)
    return value.keys() == node["properties"].keys() and all(
        (item is None and name in optional) or any(may_be(item, b) for b in _branches([node["properties"][name]], defs))
        for name, item in value.items()
    )


def _takes_null(node: Node, defs: dict[str, Node]) -> bool:
    return any(branch["type"] == "null" for branch in _branches([node], defs))


def _branches(nodes: Iterable[Node], defs: dict[str, Node]) -> list[Node]:
    """The typed nodes that these stand for."""
    seen: dict[int, Node] = {}
    waiting = list(nodes)
    while waiting:
        if id(node := waiting.pop()) not in seen:
            seen[id(node)] = node
            waiting += [defs[name_of(node)]] if "$ref" in node else node.get("anyOf", ())
    return [node for node in seen.values() if "type" in node]


def _open(text: str) -> str:
    """The text inside an envelope, cut out rather than parsed so that no number is rounded. Other text is kept."""
    if start := _ENVELOPE_START.match(text):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError):
            return text
        if text[end:].strip() == "}":
            return text[start.end() : end]
    return text
