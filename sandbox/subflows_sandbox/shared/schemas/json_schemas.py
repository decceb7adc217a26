"""Checks a JSON Schema, and answers against it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import TYPE_CHECKING, Any

from subflows_sandbox.shared.schemas.ecma import with_python_patterns
from subflows_sandbox.shared.schemas.formats import EXAMPLES, format_checker
from subflows_sandbox.shared.schemas.strict_json import (
    Answer,
    Invalid,
    canonical,
    clip,
    format_path,
    invalid,
    parse,
    show,
)

if TYPE_CHECKING:
    from jsonschema import ValidationError


class BadSchema(Exception):
    """A schema can't be used. The message gives the cause and the fix."""


class Checker:
    """A JSON Schema, given as text, that is known to be usable. Draft 2020-12 unless `$schema` names another."""

    def __init__(self, schema_text: str, checks_formats: bool = True) -> None:
        from jsonschema.validators import Draft202012Validator, validator_for
        from referencing import Registry

        try:
            schema = with_python_patterns(json.loads(schema_text))
            draft: Any = Draft202012Validator
            if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
                _check_draft(schema)
                draft = validator_for(schema, default=draft)
                # jsonschema goes back to its stock class wherever it meets `$schema`, as it would at `"$ref": "#"`.
                del schema["$schema"]
            _check_keywords(schema, draft)
            _check_references(schema, draft)
        except RecursionError:
            raise BadSchema("it is nested too deeply. Move inner parts to $defs.") from None
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise BadSchema(f"{clip(str(error), 200)}. Check its $schema, $id, $ref and pattern values.") from error
        formats = format_checker() if checks_formats else None
        # Without a registry of our own, jsonschema would fetch references that it doesn't know.
        self._errors = _improved(draft)(schema, registry=Registry(), format_checker=formats).iter_errors

    def validate(self, text: str) -> Answer[Any]:
        """The answer in the JSON `text`. Raises `Invalid`."""
        value, compact = parse(text)
        try:
            errors = self._errors(value)
            first = next(errors, None)
            if first is None:
                return Answer(value, compact)
            raise invalid(map(_explain, chain([first], errors)))
        except RecursionError:
            raise Invalid("output: nested too deeply to check against the schema") from None


@cache
def _improved(draft: Any) -> Any:
    from jsonschema import ValidationError, validators

    def multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
        # In binary floats, which jsonschema divides, 19.99 is no multiple of 0.01.
        if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def unique_items(validator: Any, unique: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
        # jsonschema compares every pair of objects.
        if unique and isinstance(value, list) and len(set(map(canonical, value))) < len(value):
            yield ValidationError(f"{value!r} has repeated items")

    extend: Any = validators.extend
    return extend(draft, {"multipleOf": multiple_of, "uniqueItems": unique_items})


def _check_draft(schema: dict[str, Any]) -> None:
    if "/draft-03/" in str(schema.get("$schema")):
        raise BadSchema("draft 3 is not supported. Remove $schema, or name draft 4 or a later one.")


def _check_keywords(schema: Any, draft: Any, root: str = "schema") -> None:
    from jsonschema import FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    meta = draft(draft.META_SCHEMA, format_checker=FormatChecker(["regex"]), registry=Registry())
    error = best_match(meta.iter_errors(schema))
    if error is None:
        return
    where = format_path(error.absolute_path, root)
    if error.validator == "format":
        raise _bad_pattern(where, error.instance, error.cause)
    keyword = error.absolute_path[-1] if error.absolute_path else ""
    fix = _KEYWORD_FIXES.get(keyword, "Correct or remove it.")
    raise BadSchema(f"{where}: {_message(error)}. {fix}")


_KEYWORD_FIXES = {
    "type": "Choose from 'string', 'integer', 'number', 'boolean', 'object', 'array' and 'null'.",
    "required": 'List the names on the object that has them: "required": ["name"].',
    "items": "Give one schema for all items, or use prefixItems for one per position.",
}


def _bad_pattern(where: str, pattern: str, cause: object) -> BadSchema:
    return BadSchema(f"{where}: bad pattern {show(pattern)} ({cause}). Use the syntax of Python's re module.")


def _check_references(schema: Any, draft: Any) -> None:
    """Follow every reference now, so that none fails or loops after a model has been paid."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    dialect = specification_with(draft.ID_OF(draft.META_SCHEMA))
    same_value: dict[int, list[int]] = {}
    references: list[tuple[Any, str, Any]] = []

    def visit(node: Any, resolver: Any) -> None:
        if not isinstance(node, dict) or id(node) in same_value:
            return
        _check_draft(node)
        same_value[id(node)] = [id(child) for child in _applied_in_place(node)]
        references.extend((node, node[key], resolver) for key in ("$ref", "$dynamicRef") if key in node)
        if patterns := node.get("patternProperties"):
            joined = "|".join(patterns)  # as jsonschema does for additionalProperties
            try:
                re.compile(joined)
            except re.error as error:
                raise _bad_pattern("patternProperties", joined, error) from None
        for child in dialect.subresources_of(node):
            if isinstance(child, dict):
                visit(child, resolver.in_subresource(dialect.create_resource(child)))

    visit(schema, REGISTRY.resolver_with_root(dialect.create_resource(schema)))
    bundled = {id(resource.contents) for resource in REGISTRY.values()}
    names: dict[int, str] = {}
    while references:
        node, reference, resolver = references.pop()
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError):
            cause = "points to nothing" if str(reference).startswith("#") else "is not in it, and is never fetched"
            raise BadSchema(
                f'$ref {show(reference, 150)} {cause}. Put that schema under "$defs" and refer to "#/$defs/name".'
            ) from None
        if id(target.contents) not in same_value and id(target.contents) not in bundled:
            _check_keywords(target.contents, draft, reference)
            visit(target.contents, target.resolver)
        same_value[id(node)].append(id(target.contents))
        names[id(node)] = reference
    try:
        TopologicalSorter(same_value).prepare()
    except CycleError as error:
        reference = next(names[node] for node in error.args[1] if node in names)
        raise BadSchema(
            f"$ref {show(reference, 150)} loops back to itself. A schema can recur only inside properties or items."
        ) from None


def _applied_in_place(node: dict[str, Any]) -> Iterator[Any]:
    for key in ("allOf", "anyOf", "oneOf"):
        yield from node.get(key, ())
    for key in ("dependentSchemas", "dependencies"):
        yield from node.get(key, {}).values()
    yield from (node[key] for key in ("not", "if", "then", "else") if key in node)


def _explain(error: ValidationError) -> tuple[list[str | int], str]:
    """Where and why. In a union, that is in the branch which the answer came closest to."""
    while error.context:
        branches: dict[object, list[ValidationError]] = {}
        for cause in error.context:
            branches.setdefault(cause.relative_schema_path[0] if cause.relative_schema_path else None, []).append(cause)
        near = [causes for causes in branches.values() if not any(map(_is_other_kind, causes))]
        if not near:
            reasons = dict.fromkeys(_reason(next(filter(_is_other_kind, causes))) for causes in branches.values())
            return list(error.absolute_path), "fits none of the choices: " + ", or ".join(reasons)
        error = min(near, key=len)[0]
    return list(error.absolute_path), _message(error)


def _is_other_kind(error: ValidationError) -> bool:
    """Whether a branch failed on the value's type or on a tag field."""
    depth = len(error.relative_path)
    return (error.validator in ("type", "enum") and depth == 0) or (error.validator == "const" and depth <= 1)


def _reason(error: ValidationError) -> str:
    return "".join(f"{clip(str(step))}: " for step in error.relative_path) + _message(error)


def _message(error: ValidationError) -> str:
    if error.validator == "format":
        format = str(error.validator_value)
        return f"{show(error.instance)} is not a valid {format}, such as {EXAMPLES[format].format(n=3, day=28)}"
    # jsonschema quotes the whole value, in Python's spelling.
    quoted = repr(error.instance)
    if error.validator != "required" and error.message.startswith(quoted):
        return show(error.instance) + clip(error.message[len(quoted) :], 240)
    return clip(error.message, 300)
