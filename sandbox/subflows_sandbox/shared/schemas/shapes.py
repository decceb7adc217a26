"""What kinds of value a JSON Schema expects at each place, without validating anything.

Recovery asks this before it reinterprets a value. It runs no pattern, so it is safe on a schema that nobody trusts.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

ALL_KINDS = frozenset({"null", "boolean", "number", "string", "array", "object"})
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_MAX_REMEMBERED = 1000


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def resolve(root: Any, reference: str) -> Any:
    """The target of a pointer, `$anchor` or `$id` in `root`; `True`, which allows anything, if there is none."""
    base, _, fragment = reference.partition("#")
    node = _find(root, "$id", base) if base else root
    if fragment and not fragment.startswith("/"):
        return _find(node, "$anchor", fragment)
    try:
        for step in unquote(fragment).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return True
    return node


def _find(root: Any, keyword: str, name: str) -> Any:
    nodes = [root]
    for node in nodes:
        if isinstance(node, dict):
            if isinstance(found := node.get(keyword), str) and (found == name or found.endswith(f"/{name}")):
                return node
            nodes.extend(node.values())
        elif isinstance(node, list):
            nodes.extend(node)
    return True


def positional_items(schema: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest, in any draft's spelling."""
    items = schema.get("items", True)
    if isinstance(items, list):
        return items, schema.get("additionalItems", True)
    first = schema.get("prefixItems")  # older drafts don't know it, so it may be anything
    return first if isinstance(first, list) else [], items


class Shape:
    """One place in an answer, and every subschema that may apply there."""

    def __init__(self, root: Any, schemas: list[Any] | None = None) -> None:
        self._root = root
        self._schemas = [root] if schemas is None else schemas
        self._children: dict[str | int | None, Shape] = {}
        self._known: dict[frozenset[int], Shape] = {}

    @cached_property
    def _parts(self) -> list[dict[str, Any]]:
        parts: dict[int, dict[str, Any]] = {}
        pending = list(self._schemas)
        for node in pending:
            if isinstance(node, dict) and id(node) not in parts:
                parts[id(node)] = node
                pending.extend(self._always(node))
                pending.extend([*node.get("anyOf", ()), *node.get("oneOf", ()), node.get("then"), node.get("else")])
        return list(parts.values())

    def _always(self, node: dict[str, Any]) -> Iterator[Any]:
        yield from node.get("allOf", ())
        if "$ref" in node:
            yield resolve(self._root, node["$ref"])

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The JSON kinds that may be valid here. Integers count as numbers."""
        seen: dict[int, frozenset[str]] = {}
        return frozenset().union(*(self._kinds(node, seen) for node in self._schemas or [True]))

    def _kinds(self, node: Any, seen: dict[int, frozenset[str]]) -> frozenset[str]:
        if not isinstance(node, dict):
            return frozenset() if node is False else ALL_KINDS
        if id(node) not in seen:
            kinds = seen[id(node)] = ALL_KINDS
            if declared := node.get("type"):
                names = [declared] if isinstance(declared, str) else declared
                kinds &= {"number" if name == "integer" else str(name) for name in names}
            if "const" in node or "enum" in node:
                kinds &= set(map(kind_of, _choices(node)))
            for part in self._always(node):
                kinds &= self._kinds(part, seen)
            for branches in filter(None, (node.get("anyOf"), node.get("oneOf"))):
                kinds &= frozenset().union(*(self._kinds(branch, seen) for branch in branches))
            seen[id(node)] = kinds
        return seen[id(node)]

    @cached_property
    def names(self) -> frozenset[str]:
        """The properties that the schema names here."""
        return frozenset(name for part in self._parts for name in part.get("properties", ()))

    @cached_property
    def words(self) -> frozenset[str]:
        """The strings that an `enum` or `const` lists here."""
        return frozenset(word for part in self._parts for word in _choices(part) if isinstance(word, str))

    @cached_property
    def _positions(self) -> int:
        return max((len(positional_items(part)[0]) for part in self._parts), default=0)

    def child(self, step: str | int) -> Shape:
        """The shape of a property or an item."""
        # Keys come from answers, so all unnamed ones share an entry, as do all items past the positional ones.
        key: str | int | None = None
        if isinstance(step, int):
            key = min(step, self._positions)
        elif step in self.names:
            key = step
        if key not in self._children:
            schemas = [schema for part in self._parts for schema in _member(part, key)]
            identity = frozenset(map(id, schemas))
            # Sharing equal shapes keeps a recursive schema's graph finite.
            shape = self._known.get(identity)
            if shape is None:
                shape = Shape(self._root, schemas)
                shape._known = self._known
                if len(self._known) >= _MAX_REMEMBERED:
                    return shape
                self._known[identity] = shape
            self._children[key] = shape
        return self._children[key]


def _choices(node: dict[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else node.get("enum", [])


def _member(part: dict[str, Any], key: str | int | None) -> list[Any]:
    if isinstance(key, int):
        first, rest = positional_items(part)
        if key < len(first):
            return [first[key]]
        return [rest] if "items" in part else []
    if key in part.get("properties", ()):
        return [part["properties"][key]]
    others = [part["additionalProperties"]] if "additionalProperties" in part else []
    return [*part.get("patternProperties", {}).values(), *others]
