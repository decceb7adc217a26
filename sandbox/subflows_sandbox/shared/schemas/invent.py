"""Makes up a value that fits a JSON Schema, for fake models and dry runs."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import chain, count
from typing import Any

from subflows_sandbox.shared.schemas.ecma import python_pattern
from subflows_sandbox.shared.schemas.formats import EXAMPLES, fits
from subflows_sandbox.shared.schemas.json_schemas import BadSchema, Checker
from subflows_sandbox.shared.schemas.patterns import strings_matching
from subflows_sandbox.shared.schemas.shapes import positional_items, resolve
from subflows_sandbox.shared.schemas.strict_json import Invalid, canonical, dumps

ITEMS = 3
_FULL_DEPTH = 5
_MAX_DEPTH = 30
_MAX_STEPS = 20_000
_MAX_SIZE = 100_000
_ATTEMPTS = 24

_FORMATS = {
    **EXAMPLES,
    "name-email": "User <user{n}@example.com>",
    "ipvanyaddress": "192.0.2.{day}",
    "ipv4network": "192.0.2.{day}/32",
    "ipv6network": "2001:db8::{day}/128",
    "ipvanynetwork": "192.0.2.{day}/32",
    "ipv4interface": "192.0.2.{day}/24",
    "ipv6interface": "2001:db8::{day}/64",
    "ipvanyinterface": "192.0.2.{day}/24",
    **{f"uuid{version}": f"00000000-0000-{version}000-8000-{{n:012}}" for version in range(1, 9)},
    "base64": "dGV4dA==",
    "base64url": "dGV4dA==",
    "fraction": "1/{n}",
    "json-pointer": "/{n}",
    "zoneinfo": "UTC",
}
_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "contains"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")

Parts = list[dict[str, Any]]
"""Schemas that must all hold for one value, with their references and combinators already expanded."""


class CannotInvent(Exception):
    """No value was found. The message gives the cause and the fix."""


class _NoFit(Exception):
    pass


def invent(json_schema: dict[str, Any] | bool) -> Any:
    """A JSON value that fits the schema, the same each time. Raises `CannotInvent` if it finds none."""
    return json.loads(_invent_text(dumps(json_schema)))


@lru_cache(256)
def _invent_text(schema_text: str) -> str:
    try:
        checker = Checker(schema_text)
    except BadSchema:
        checker = None  # pydantic writes patterns that Python's `re` can't read
    root = json.loads(schema_text)
    reason = ""
    # Guessing and checking covers `not`, `oneOf` and `if` without reasoning about them.
    for attempt in range(_ATTEMPTS):
        inventor = _Inventor(root, attempt)
        try:
            text = dumps(inventor.value([root], "output", attempt // 2, ()))
            return checker.validate(text).json if checker else text
        except (_NoFit, Invalid) as error:
            reason = reason or str(error)
        if inventor.sparse and inventor.steps > _MAX_STEPS:
            break
    raise CannotInvent(f"can't invent an answer that fits the schema ({reason}). Give the FakeModel a reply function.")


class _Inventor:
    """One attempt. Even attempts fill in all they can, odd ones only what they must; later ones try other branches."""

    def __init__(self, root: Any, attempt: int) -> None:
        self._root = root
        self.sparse = attempt % 2 == 1
        self._turn = attempt // 2
        self.steps = 0

    def value(self, schemas: list[Any], name: str, index: int, above: tuple[frozenset[int], ...]) -> Any:
        """A value for all of `schemas`. `index` varies it, and `above` identifies the schemas of its ancestors."""
        if len(above) > _MAX_DEPTH:
            raise _NoFit("it recurs without end")
        failure = _NoFit(f"nothing is allowed for {name!r}")
        for parts in self._expand(schemas, []):
            identity = frozenset(id(part) for part in parts if "properties" in part or "items" in part)
            visits = above.count(identity) if identity else 0
            if visits > 1:
                failure = _NoFit("it recurs without end")
                continue
            if choices := _choices(parts):
                return choices[index % len(choices)]
            sparse = self.sparse or visits > 0 or len(above) >= _FULL_DEPTH
            for kind in self._types(parts):
                try:
                    return self._typed(kind, parts, name, index, (*above, identity), sparse)
                except _NoFit as error:
                    failure = error
        raise failure

    def _expand(self, pending: list[Any], parts: Parts) -> Iterator[Parts]:
        """Each way to pick one branch of every union."""
        self.steps += 1
        if self.steps > _MAX_STEPS:
            raise _NoFit("it is too large")
        if not pending:
            yield parts
            return
        node, *rest = pending
        if isinstance(node, tuple):
            for branch in sorted(self._rotated(list(node)), key=lambda branch: branch == {"type": "null"}):
                yield from self._expand([branch, *rest], parts)
        elif isinstance(node, dict) and not any(node is part for part in parts):
            rest += node.get("allOf", [])
            rest += [resolve(self._root, node["$ref"])] if "$ref" in node else []
            rest += [tuple(node[key]) for key in ("anyOf", "oneOf") if key in node]
            if "if" in node:
                rest.append(({"allOf": [node["if"], node.get("then", True)]}, node.get("else", True)))
            yield from self._expand(rest, [*parts, node])
        elif node is not False:
            yield from self._expand(rest, parts)

    def _rotated(self, options: list[Any]) -> list[Any]:
        turn = self._turn % len(options) if options else 0
        return options[turn:] + options[:turn]

    def _types(self, parts: Parts) -> list[str]:
        hinted = [kind for kind, keys in _KEYWORDS.items() if any(key in part for part in parts for key in keys)]
        kinds = list(dict.fromkeys([*hinted, *_TYPES]))
        for declared in _all(parts, "type"):
            names = [declared] if isinstance(declared, str) else declared
            kinds = [kind for kind in kinds if kind in names or (kind == "integer" and "number" in names)]
        if "number" in kinds:
            kinds = [kind for kind in kinds if kind != "integer"]
        return self._rotated(kinds)

    def _typed(
        self, kind: str, parts: Parts, name: str, index: int, above: tuple[frozenset[int], ...], sparse: bool
    ) -> Any:
        match kind:
            case "object":
                return self._object(parts, index, above, sparse)
            case "array":
                return self._array(parts, name, index, above, sparse)
            case "string":
                return _string(parts, name, index)
            case "integer" | "number":
                return _number(parts, name, index, whole=kind == "integer")
            case "boolean":
                return index % 2 == 0
        return None

    def _object(self, parts: Parts, index: int, above: tuple[frozenset[int], ...], sparse: bool) -> dict[str, Any]:
        named = [key for properties in _all(parts, "properties") for key in properties]
        required = [key for keys in _all(parts, "required") for key in keys]
        for key in required:
            for needs in _all(parts, "dependentRequired"):
                required += [other for other in needs.get(key, ()) if other not in required]
        least, most = _sizes(parts, "Properties")
        is_mapping = not named and any(map(_is_schema, _all(parts, "additionalProperties", "patternProperties")))
        usual = ITEMS if is_mapping else len({*named, *required})
        wanted = least if sparse else max(least, usual)
        spare = [self._key(parts, number, above) for number in range(wanted)] if is_mapping or least else []
        members: dict[str, Any] = {}
        for position, key in enumerate(dict.fromkeys([*named, *required, *spare])):
            if key not in required and len({*members, *required}) >= min(wanted, most):
                continue
            try:
                members[key] = self.value(_property(parts, key), key, index if named else index + position, above)
            except _NoFit:
                if key in required:
                    raise
        return members

    def _key(self, parts: Parts, index: int, above: tuple[frozenset[int], ...]) -> str:
        patterns = [{"pattern": pattern} for group in _all(parts, "patternProperties") for pattern in group]
        rules = [*_all(parts, "propertyNames"), *patterns[:1]]
        # Plain keys are digits because pydantic gives `dict[int, T]` and `dict[str, T]` the same schema.
        return str(self.value([{"type": "string"}, *rules], "key", index, above) if rules else index + 1)

    def _array(self, parts: Parts, name: str, index: int, above: tuple[frozenset[int], ...], sparse: bool) -> list[Any]:
        layouts = [positional_items(part) for part in parts]
        least, most = _sizes(parts, "Items")
        contains = _all(parts, "contains")
        matches = max(_all(parts, "minContains"), default=1) if contains else 0
        least = max(least, matches)
        positions = max((len(first) for first, _ in layouts), default=0)
        wanted = min(most, least if sparse else max(least, positions or ITEMS))
        unique = any(_all(parts, "uniqueItems"))
        items: list[Any] = []
        seen: set[str] = set()
        for offset in count(index * ITEMS):
            if len(items) >= wanted or offset > index * ITEMS + 2 * wanted + ITEMS:
                break
            schemas = [first[len(items)] if len(items) < len(first) else rest for first, rest in layouts]
            try:
                item = self.value(schemas + (contains if len(items) < matches else []), name, offset, above)
            except _NoFit:
                if len(items) < least:
                    raise
                break
            if not unique or canonical(item) not in seen:
                seen.add(canonical(item))
                items.append(item)
        return items


def _all(parts: Parts, *keywords: str) -> list[Any]:
    return [part[keyword] for part in parts for keyword in keywords if keyword in part]


def _is_schema(node: Any) -> bool:
    return isinstance(node, dict) and bool(node)


def _sizes(parts: Parts, noun: str) -> tuple[int, int]:
    least = int(max(_all(parts, f"min{noun}"), default=0))
    most = int(min([*_all(parts, f"max{noun}"), _MAX_SIZE]))
    if least > most:
        raise _NoFit(f"min{noun} {least} is more than {most}")
    return least, most


def _choices(parts: Parts) -> list[Any]:
    groups = [[value] for value in _all(parts, "const")] + _all(parts, "enum")
    allowed = [set(map(canonical, group)) for group in groups]
    return [value for value in groups[0] if all(canonical(value) in each for each in allowed)] if groups else []


def _property(parts: Parts, key: str) -> list[Any]:
    schemas = []
    for part in parts:
        own = [schema for pattern, schema in part.get("patternProperties", {}).items() if _matches(pattern, key)]
        own += [part["properties"][key]] if key in part.get("properties", ()) else []
        schemas += own or [part.get("additionalProperties", True)]
    return schemas


def _matches(pattern: str, text: str) -> bool:
    try:
        return re.search(python_pattern(pattern), text) is not None
    except re.error:
        return False


def _string(parts: Parts, name: str, index: int) -> str:
    least, most = _sizes(parts, "Length")
    patterns = _all(parts, "pattern")
    plain = f"{name} {index + 1}"
    formats = [form for form in _all(parts, "format") if isinstance(form, str) and form in _FORMATS]
    samples = [_FORMATS[form].format(n=index + 1, day=index % 28 + 1) for form in formats]
    options = [
        *samples,
        *(
            dumps(invent(inner))
            for inner in _all(parts, "contentSchema")
            if "application/json" in _all(parts, "contentMediaType") and "$ref" not in dumps(inner)
        ),
        plain[max(len(plain) - most, 0) :].lstrip().ljust(least, "x"),
    ]
    generated = (text for pattern in patterns for text in strings_matching(python_pattern(pattern), index, least))
    pieces = chain(generated, ["", "x" * (least // 2)] if samples else [])
    for text in chain(options, (blend for piece in pieces for blend in _blends(piece, samples))):
        is_formatted = all(fits(form, text) for form in formats)
        if is_formatted and least <= len(text) <= most and all(_matches(pattern, text) for pattern in patterns):
            return text
    for text in chain.from_iterable(_all(parts, "examples")):
        if isinstance(text, str):
            return text
    rules = " and ".join([*formats, *patterns])
    raise _NoFit(f"found no string for {name!r} that matches {rules}; add one under `examples`")


def _blends(piece: str, samples: list[str]) -> Iterator[str]:
    """The piece, and then each sample of a format with the piece in place of its start or its end."""
    yield piece
    for sample in samples:
        for cut in range(len(sample) + 1):
            yield piece + sample[cut:]
            yield sample[: len(sample) - cut] + piece


def _number(parts: Parts, name: str, index: int, *, whole: bool) -> float:
    def exact(*keywords: str) -> list[Fraction]:
        return [Fraction(repr(value)) for value in _all(parts, *keywords) if not isinstance(value, bool)]

    low = max(exact("minimum", "exclusiveMinimum"), default=None)
    high = min(exact("maximum", "exclusiveMaximum"), default=None)
    excluded = exact("exclusiveMinimum", "exclusiveMaximum")
    step = Fraction(1)
    if factors := exact("multipleOf") + [step] * whole:
        step = Fraction(math.lcm(*(f.numerator for f in factors)), math.gcd(*(f.denominator for f in factors)))
    elif low is not None and high is not None and high - low <= ITEMS:
        step = (high - low) / 4 or abs(low) or step
    if step <= 0:
        raise _NoFit(f"no number is within the bounds of {name!r}")
    # Count in steps, from 1 where the bounds allow it.
    first = -math.inf if low is None else math.ceil(low / step) + (low in excluded and low % step == 0)
    last = math.inf if high is None else math.floor(high / step) - (high in excluded and high % step == 0)
    if first > last:
        raise _NoFit(f"no number is within the bounds of {name!r}")
    multiple = max(first, 1) + index
    if multiple > last:
        multiple = last - (multiple - last) % min(last - first + 1, _MAX_SIZE)
    number = int(multiple) * step
    return int(number) if number.denominator == 1 else float(number)
