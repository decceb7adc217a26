"""The host's values as JSON for a script, and a script's arguments as values."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.internal import Workflow, typed_input
from subflows.core.limits import Limits
from subflows.core.results import Result, Usage
from subflows.core.values import as_text, explain

_RESULT_FIELDS = [field.name for field in dataclasses.fields(Result) if not field.name.startswith("_")]


def checked_input(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_jsonable))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"a script's input must be something that JSON can hold: {error}") from None


def _jsonable(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)


def input_for(workflow: Workflow, name: str, value: Any) -> Any:
    """A script's JSON as the type that a saved workflow's annotation asks for."""
    try:
        return typed_input(workflow, value)
    except ValueError as error:
        raise UsageError(f"the input does not fit {name!r}: {explain(error)}.") from None


def as_json(value: Any) -> Any:
    """What a record would show of it, decoded if that is JSON."""
    if value is None or isinstance(value, str):
        return value
    text = as_text(value)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def usage_json(usage: Usage) -> list[float]:
    return [
        usage.input_tokens, usage.output_tokens, usage.cost,
        usage.cache_read_tokens, usage.cache_write_tokens, usage.reasoning_tokens,
    ]  # fmt: skip


def result_json(result: Result[Any], output: Any, *, is_json: bool) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in _RESULT_FIELDS}
    fields["usage"] = usage_json(result.usage)
    fields["output"] = output if is_json else as_json(output)
    return fields


def limits_json(limits: Limits) -> dict[str, Any]:
    return {field.name: getattr(limits, field.name) for field in dataclasses.fields(limits)}


def argument(value: Any) -> Any:
    """An argument as the script gave it, as far as a check of it can tell."""
    if type(value) is list:
        return [argument(item) for item in value]
    if type(value) is not dict:
        return value
    name, shown = value.get("type"), str(value.get("repr"))
    name = name[:100] if isinstance(name, str) and name[:100].isidentifier() else "object"
    return type(name, (), {"__repr__": lambda self: shown})()


def weight(value: Any) -> int:
    """About as many bytes as this JSON value takes in memory, where one emoji makes each character of a text 4."""
    if isinstance(value, dict):
        return 200 + sum(50 + weight(key) + weight(member) for key, member in value.items())
    if isinstance(value, list):
        return 100 + sum(map(weight, value))
    return max(sys.getsizeof(value), 50)
