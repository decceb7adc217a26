"""Any JSON Schema in the small subset that every provider takes.

The result only steers a model: answers are validated against the original. So a rule that the subset lacks is never an
error. It is dropped, and said in words instead. A node of the subset has a `description` and one of: nothing more (any
value), `$ref` into the root's `$defs`, `anyOf`, or a single `type` with that type's few keywords.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from subflows.models.protocol import JsonSchema

Node = dict[str, Any]

DEFS = "#/$defs/"
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_KEPT = {"array": ("minItems", "maxItems"), "integer": ("minimum", "maximum"), "number": ("minimum", "maximum")}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_IN_WORDS = (
    "format", "pattern", "minLength", "maxLength", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems",
    "maxItems", "uniqueItems", "minProperties", "maxProperties", "dependentRequired", "default", "examples",
)  # fmt: skip
_UNSAID = {
    "not", "if", "contains", "propertyNames", "patternProperties", "dependentSchemas", "dependencies", "$dynamicRef",
    "$recursiveRef",
}  # fmt: skip
_ADDS_KEYS = {"patternProperties", "if", "dependentSchemas", "dependencies"}
_COUNTS_KEYS = {"minProperties", "maxProperties", "dependentRequired"}
_IMPLIED = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}
_MOST_ITEMS = 100  # servers unroll a bound on length into their grammar, and refuse a large one
_MOST_DEFINITIONS = 500
_MOST_COPIED = 1_000_000  # characters; a few definitions that each merge the last twice would fill the memory


@dataclass(frozen=True, slots=True)
class Plain:
    root: Node
    defs: dict[str, Node]
    lossy: bool
    """A rule was dropped that its descriptions don't tell, so the model should see the original too."""
    counts_keys: bool = False
    """A dropped rule is about which keys are present. A strict mode, which fixes the keys, may then allow no answer."""


def simplify(schema: JsonSchema) -> Plain:
    try:
        simplifier = _Simplifier(schema)
        root = simplifier.node(schema)
        if "$ref" in root and (target := simplifier.resolved(root)).get("type") == "object":
            root = target
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return Plain({}, {}, lossy=True)  # a tool's or a script's schema may be malformed, or made to be huge
    used = reachable(root, simplifier.defs)
    defs = {name: node for name, node in simplifier.defs.items() if name in used}
    return Plain(root, defs, simplifier.lossy, simplifier.counts_keys)


def children(node: Node, *, properties: bool = True) -> Iterator[Node]:
    yield from node.get("anyOf", ())
    if properties:
        yield from node.get("properties", {}).values()
    yield from (node[key] for key in ("items", "additionalProperties") if isinstance(node.get(key), dict))


def reachable(node: Node, defs: dict[str, Node], *, properties: bool = True) -> set[str]:
    """The names of the definitions that a node leads to."""
    names, waiting = set(), [node]
    while waiting:
        node = waiting.pop()
        waiting += children(node, properties=properties)
        if "$ref" in node and (name := name_of(node)) not in names:
            names.add(name)
            waiting.append(defs[name])
    return names


def name_of(reference: Node) -> str:
    return str(reference["$ref"]).removeprefix(DEFS)


def any_of(branches: list[Node]) -> Node:
    flat = [each for branch in branches for each in (branch["anyOf"] if branch.keys() == {"anyOf"} else [branch])]
    unique = list({json.dumps(branch): branch for branch in flat}.values())
    return {} if not unique or {} in unique else unique[0] if len(unique) == 1 else {"anyOf": unique}


class _Simplifier:
    def __init__(self, document: JsonSchema) -> None:
        self.defs: dict[str, Node] = {}
        self.lossy = False
        self.counts_keys = False
        self._document = document
        self._names: dict[str, str] = {}
        self._copied = 0

    def node(self, schema: Any) -> Node:
        if isinstance(schema, bool):
            self.lossy |= not schema
            return {}
        if "$id" in schema and schema is not self._document:  # its references start from another root
            self.lossy = True
            return {}
        self.lossy |= not _UNSAID.isdisjoint(schema)
        parts = [self._own(schema), *map(self.node, schema.get("allOf", ()))]
        if "$ref" in schema:
            parts.append(self._reference(schema["$ref"]))
        for union in ("anyOf", "oneOf"):
            if union in schema:
                parts.append(any_of([self.node(branch) for branch in schema[union] if branch is not False]))
                self.lossy |= not parts[-1]
        node: Node = {}
        for part in parts:
            if part.keys() - {"description"}:
                node = self._both(node, part) if node else part
        if "required" in schema:
            self.lossy |= "type" not in schema and node.get("type") != "object"
            self.counts_keys |= not node
            node = self._all_requiring(node, schema["required"])
        if isinstance(tag := schema.get("discriminator"), dict) and "propertyName" in tag:
            node = self._all_requiring(node, [tag["propertyName"]])  # pydantic needs it, even if it has a default
        self.counts_keys |= not _COUNTS_KEYS.isdisjoint(schema) or "required" in _as_dict(schema.get("not"))
        return _described(node, schema)

    def resolved(self, node: Node) -> Node:
        """What a reference stands for; any value, if that is still being worked out."""
        for _ in self._names:
            if "$ref" in node:
                node = self.defs.get(name_of(node), {})
        return {} if "$ref" in node else node

    def _own(self, schema: Node) -> Node:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and all(type(value) in _TYPES for value in values):
            groups: dict[str, list[Any]] = {}
            for value in values:
                groups.setdefault(_TYPES[type(value)], []).append(value)
            self.lossy |= len(groups.get("boolean", ())) == 1
            bare = ("null", "boolean")  # Gemini lists only strings and numbers
            return any_of(
                [{"type": kind} | ({} if kind in bare else {"enum": group}) for kind, group in groups.items()]
            )
        self.lossy |= values is not None
        kinds = schema.get("type") or [kind for key, kind in _IMPLIED.items() if key in schema]
        return any_of(
            [self._typed(schema, kind) for kind in dict.fromkeys([kinds] if isinstance(kinds, str) else kinds)]
        )

    def _typed(self, schema: Node, kind: str) -> Node:
        node: Node = {"type": kind}
        for key in _KEPT.get(kind, ()):
            if key in schema and (kind != "array" or schema[key] <= _MOST_ITEMS):
                node[key] = schema[key]
        if kind == "string" and schema.get("format") in _FORMATS:
            node["format"] = schema["format"]
        elif kind == "array":
            first, rest = schema.get("prefixItems", []), schema.get("items", True)
            if isinstance(rest, list):  # a tuple, before draft 2020-12
                first, rest = rest, schema.get("additionalItems", True)
            more = rest is not False and schema.get("maxItems", len(first) + 1) > len(first)
            items = [self.node(item) for item in [*first, *([rest] if more else [])]]
            node["items"] = any_of(items)
            self.lossy |= any(item != items[0] for item in items)  # their order
        elif kind == "object":
            properties = schema.get("properties", {})
            node["properties"] = {name: self.node(part) for name, part in properties.items() if part is not False}
            rest = schema.get("additionalProperties", None if "properties" in schema else True)
            if not _ADDS_KEYS.isdisjoint(schema):
                rest = True
            if rest is not None:
                node["additionalProperties"] = rest if isinstance(rest, bool) else self.node(rest) or True
            node = _requiring(node, schema.get("required", ()))
        return node

    def _reference(self, ref: str) -> Node:
        if ref != "#" and not ref.startswith("#/"):
            self.lossy = True
            return {}
        if ref not in self._names:
            if len(self._names) == _MOST_DEFINITIONS:
                raise OverflowError
            target: Any = self._document
            step = "root"
            for step in unquote(ref).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            name = re.sub(r"[^A-Za-z0-9_]", "_", step) or "_"
            while name in self._names.values():
                name += "_"
            self._names[ref] = name
            self.defs[name] = self.node(target)
        return {"$ref": DEFS + self._names[ref]}

    def _branches(self, node: Node) -> list[Node]:
        """The nodes that a union stands for, however deeply its unions and references nest."""
        branches: list[Node] = []
        seen, waiting = set(), [node]
        while waiting:
            each = self.resolved(waiting.pop())
            if "anyOf" not in each:
                branches.append(each)
            elif id(each) not in seen:
                seen.add(id(each))
                waiting += reversed(each["anyOf"])
        return branches

    def _all_requiring(self, node: Node, names: Any) -> Node:
        if node.get("type") == "object":
            return _requiring(node, names)
        objects = [each for each in self._branches(node) if each.get("type") == "object"]
        if all(set(names) <= set(each.get("required", ())) for each in objects):
            return node
        return any_of([_requiring(each, names) if each in objects else each for each in self._branches(node)])

    def _both(self, first: Node, second: Node) -> Node:
        """A node that takes at least what both take, also once a strict mode has closed its objects."""
        self.lossy = True
        pairs = [(one, other) for one in self._branches(first) for other in self._branches(second)]
        possible = [(one, other) for one, other in pairs if _may_overlap(one, other)]
        return any_of([self._merged(*pair) for pair in possible or pairs[:1]])

    def _merged(self, first: Node, second: Node) -> Node:
        self._copied += len(_compact([first, second]))
        if self._copied > _MOST_COPIED:
            raise OverflowError
        if "type" not in first or "type" not in second:  # any value, or a reference that is still being worked out
            known = first if "type" in first else second
            return {**known, "additionalProperties": True} if known.get("type") == "object" else known
        if first["type"] != second["type"]:
            return first
        merged = {**second, **first}
        if shared := [value for value in first.get("enum", ()) if value in second.get("enum", ())]:
            merged["enum"] = shared
        if first["type"] == "array":
            merged["items"] = self._both_parts(first["items"], second["items"])
        elif first["type"] == "object":
            own, other = first["properties"], second["properties"]
            merged["properties"] = {name: self._both_parts(own.get(name), other.get(name)) for name in other | own}
            merged = _requiring(merged, second.get("required", ()))
        return merged

    def _both_parts(self, first: Node | None, second: Node | None) -> Node:
        if first is None or not first.keys() - {"description"} or first == second:
            return second or first or {}
        if second is None or not second.keys() - {"description"}:
            return first
        return self._both(second, first)  # the second is the more particular, as a union's tag is


def _as_dict(schema: Any) -> Node:
    return schema if isinstance(schema, dict) else {}


def _may_overlap(first: Node, second: Node) -> bool:
    kinds = {node["type"] for node in (first, second) if "type" in node}
    return len(kinds) < 2 or kinds == {"integer", "number"}


def _requiring(node: Node, names: Any) -> Node:
    required = list(dict.fromkeys([*node.get("required", ()), *names]))
    unlisted: Node = {name: {} for name in required if name not in node["properties"]}
    return {**node, "properties": node["properties"] | unlisted, "required": required} if required else node


def _described(node: Node, schema: Node) -> Node:
    rules = [f"{key}: {_compact(schema[key])}" for key in _IN_WORDS if schema.get(key) is not None and key not in node]
    words = [schema.get("description"), node.get("description"), f"({'; '.join(rules)})" if rules else None]
    if not (description := " ".join(dict.fromkeys(filter(None, words)))):
        return node
    # Nothing may stand beside a reference.
    return {**({"anyOf": [node]} if "$ref" in node else node), "description": description}


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
