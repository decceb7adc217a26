"""Turns what a user passes as `output_schema` into a `Schema`."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, get_origin

from subflows.core.errors import UsageError, error_text
from subflows.core.fingerprints import digest_value
from subflows_sandbox.shared.schemas.answers import Schema
from subflows_sandbox.shared.schemas.json_schemas import BadSchema, Checker
from subflows_sandbox.shared.schemas.shapes import Shape
from subflows_sandbox.shared.schemas.strict_json import Answer, Invalid, clip, dumps, invalid, parse, show

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

__all__ = ["Answer", "Invalid", "Schema", "compile_schema"]

T = TypeVar("T")

CACHE_SIZE = 256

_ENVELOPE_KEYS = {"name", "description", "strict"}
_SCHEMA_KEYS = {"schema", "json_schema", "parameters", "input_schema", "inputSchema"}


class RemoteSchema:
    """A checked schema that is not safe to apply in this process."""

    json_schema: dict[str, Any] | bool
    envelope: dict[str, Any] | None = None

    async def read(self, text: str) -> Answer[Any]:
        """As `read_answer`."""
        raise NotImplementedError


class RemoteDocument(dict[str, Any]):
    """The `json_schema` of a `RemoteSchema`. A fake model must not invent an answer from it here, so it asks."""

    invent: Callable[[], Awaitable[str]]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy must not drag a process along


@lru_cache(CACHE_SIZE)
def _digest(schema: Schema[Any]) -> str:
    return digest_value(schema.envelope or schema.json_schema)


def schema_digest(schema: Schema[Any] | RemoteSchema | None) -> str:
    if schema is None:
        return ""
    if isinstance(schema, RemoteSchema):
        return digest_value(schema.envelope or schema.json_schema)
    return _digest(schema)


def compile_schema(source: object, *, checks_formats: bool = True) -> Schema[Any]:
    """The `Schema` for a JSON Schema or for a type that pydantic can validate. Raises `UsageError`."""
    if isinstance(source, type):
        return _cached_type(source)
    if isinstance(source, (dict, bool, Mapping)):
        try:
            text = dumps(source if isinstance(source, (dict, bool)) else dict(source))
        except RecursionError:
            raise _refusal("it contains itself or is nested too deeply. Use $ref for recursion.") from None
        except (TypeError, ValueError) as error:
            raise _refusal(
                f'{error}. A dict must be a JSON Schema, such as {{"type": "string"}}; for Python types, pass a class.'
            ) from None
        return _from_json(text, checks_formats)
    if isinstance(source, Schema):
        return source
    try:
        hash(source)
    except TypeError:
        return _from_type(source)
    # Unions and literals are equal in any order, but the order matters to pydantic and to a model.
    return _cached_type(source, repr(source))


def _refusal(reason: str) -> UsageError:
    return UsageError(f"invalid schema: {reason}")


@lru_cache(CACHE_SIZE)
def _from_json(text: str, checks_formats: bool) -> Schema[Any]:
    given = json.loads(text)
    document = out_of_envelope(given)
    envelope = None
    if document is not given:
        envelope, text = given, dumps(document)
    try:
        checker = Checker(text, checks_formats)
    except BadSchema as error:
        raise _refusal(str(error)) from None
    return Schema(document, checker.validate, Shape(json.loads(text)), envelope)


def out_of_envelope(given: Any) -> Any:
    """The schema in `{name, description, schema}`, a `response_format` or a tool's definition.

    Taken as a schema itself, such an envelope has no keyword, so it would let any answer pass.
    """
    inner = given
    if isinstance(inner, dict) and inner.get("type") in ("json_schema", "function"):
        inner = inner.get(inner["type"]) or {key: value for key, value in inner.items() if key != "type"}
    if not isinstance(inner, dict):
        return given
    keys = inner.keys() - _ENVELOPE_KEYS
    if len(keys) != 1 or not keys <= _SCHEMA_KEYS:
        return given
    schema = inner[keys.pop()]
    if isinstance(schema, dict) and isinstance(inner.get("description"), str):
        return {"description": inner["description"], **schema}
    return schema if isinstance(schema, dict | bool) else given


@lru_cache(CACHE_SIZE)
def _cached_type(source: object, spelling: str = "") -> Schema[Any]:
    return _from_type(source)


def _from_type(source: Any) -> Schema[Any]:
    from pydantic import TypeAdapter

    name = source.__name__ if isinstance(source, type) else clip(repr(source))
    if isinstance(source, str):
        raise _refusal(f"{name} is a string. Pass a type, or a JSON Schema as a dict (json.loads reads one).")
    if not (isinstance(source, TypeAdapter) or _is_annotation(source)):
        raise _refusal(
            f"{name} is an instance of {type(source).__name__}. "
            "Pass a class, a type such as list[str], or a JSON Schema as a dict."
        )
    try:
        adapter = source if isinstance(source, TypeAdapter) else TypeAdapter(source)
        text = json.dumps(adapter.json_schema())
    except Exception as error:
        cause = clip(str(error).partition("\n")[0].partition(". Set ")[0].rstrip("."), 300)
        raise _refusal(
            f"pydantic can't read {name} from JSON ({cause}). "
            "Use a BaseModel, dataclass or TypedDict whose fields all have JSON forms."
        ) from error
    # A default of infinity is fine in Python, but no provider would take it.
    wire = json.loads(text, parse_constant=lambda _: None)
    shape = Shape(json.loads(text))
    has_numbers = '"integer"' in text or '"number"' in text
    return Schema(wire, _type_validator(adapter, shape, has_numbers), shape, is_type=True)


def _is_annotation(source: object) -> bool:
    if source is None or isinstance(source, type) or get_origin(source) is not None:
        return True
    return type(source).__module__ in ("typing", "typing_extensions")


def _type_validator(adapter: TypeAdapter[T], shape: Shape, has_numbers: bool) -> Callable[[str], Answer[T]]:
    from pydantic import ValidationError

    validate_json = adapter.validator.validate_json

    def validate(text: str) -> Answer[T]:
        # pydantic's own parser takes NaN and lets the last of two keys win.
        data, compact = parse(text)
        # Lax mode reads `true` as 1. Strict mode is no cure: it also refuses dates that pass a before-validator.
        if has_numbers and ("true" in compact or "false" in compact) and (path := _misplaced_boolean(data, shape)):
            raise invalid([(path[:0:-1], f"{show(path[0])} is not a number")])
        try:
            value = validate_json(compact)
        except ValidationError as error:
            raise invalid(_problems(error.errors(include_url=False), data)) from None
        except Exception as error:
            # A user's validator that trips over an odd answer; the model may well do better next turn.
            raise invalid([((), f"a validator raised {error_text(error)}")]) from error
        if type(data) is dict and len(data) == 1 and _ignored_a_wrapper(value, data, shape):
            raise invalid([(data, "the fields belong at the top level, not under this key")])
        if type(data) is dict and len(data) > 1 and shape.names.isdisjoint(data) and _ignored_every_key(value):
            raise invalid([((), "it has none of the fields that were asked for")])
        return Answer(value, compact)

    return validate


def _ignored_a_wrapper(value: object, data: dict[str, Any], shape: Shape) -> bool:
    """Whether a model made only of defaults took `{"result": {...}}` as an unknown field, and so lost the answer."""
    (inner,) = data.values()
    return (
        isinstance(inner, dict)
        and getattr(value, "model_fields_set", None) == set()
        and not shape.names.isdisjoint(inner)
    )


def _ignored_every_key(value: object) -> bool:
    """Whether a model made only of defaults took something else for its answer, such as a tool call."""
    return getattr(value, "model_fields_set", None) == set() and bool(getattr(type(value), "model_fields", None))


def _misplaced_boolean(value: Any, shape: Shape) -> list[Any] | None:
    """A boolean that stands where a number belongs, followed by its path from the inside out."""
    if isinstance(value, bool):
        return [value] if "boolean" not in shape.kinds and "number" in shape.kinds else None
    if isinstance(value, (dict, list)):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for step, member in members:
            if isinstance(member, (bool, dict, list)) and (path := _misplaced_boolean(member, shape.child(step))):
                return [*path, step]
    return None


def _problems(errors: list[ErrorDetails], data: Any) -> Iterator[tuple[list[str | int], str]]:
    for error in errors:
        missing = error["type"].startswith("missing")
        steps = error["loc"][:-1] if missing else error["loc"]
        path, node = [], data
        # pydantic mixes the labels of union branches into a location; only steps that exist in the answer are kept.
        for step in steps:
            is_key = isinstance(node, dict) and step in node
            is_index = isinstance(node, list) and step in range(len(node))
            if is_key or is_index:
                path.append(step)
                node = node[step]
        if missing:
            yield [*path, *error["loc"][-1:]], error["msg"]
        elif steps[-1:] == ("[key]",):
            yield path, f"bad key: {error['msg']}"
        elif isinstance(node, (dict, list)):
            yield path, error["msg"]
        else:
            yield path, f"{error['msg']} (got {show(node)})"
