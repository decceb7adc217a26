"""The host's values as JSON for a script, and a script's arguments as values."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from subflows.core import values
from subflows.core.errors import UsageError
from subflows.core.internal import Workflow, typed_input
from subflows.core.limits import Limits
from subflows.core.results import Citation, Result
from subflows.core.usage import Usage

_RESULT_FIELDS = [field.name for field in dataclasses.fields(Result) if not field.name.startswith("_")]


def checked_input(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_jsonable))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"a script's input must be something that JSON can hold: {error}") from None


def _jsonable(value: Any) -> Any:
    if isinstance(value, Iterator):
        return list(value)
    return dict(value) if isinstance(value, Mapping) else json.loads(values.encode(value))


def input_for(workflow: Workflow, name: str, value: Any) -> Any:
    """A script's JSON as the type that a saved workflow's annotation asks for."""
    try:
        return typed_input(workflow, value)
    except ValueError as error:
        raise UsageError(f"the input does not fit {name!r}: {values.explain(error)}.") from None


def as_json(value: Any) -> Any:
    """A job's output as plain JSON. Raises `UsageError` if it is no data."""
    if value is None or isinstance(value, str):
        return value
    try:
        return json.loads(values.as_json(value))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"its output can't be passed on as JSON ({error}). Have it return plain data.") from None


def usage_json(usage: Usage) -> list[float]:
    return [
        usage.input_tokens, usage.output_tokens, usage.cost,
        usage.cache_read_tokens, usage.cache_write_tokens, usage.reasoning_tokens, usage.cost_known,
    ]  # fmt: skip


def citations_json(citations: Sequence[Citation]) -> list[list[str]]:
    return [[each.url, each.title, each.text] for each in citations]


def result_json(result: Result[Any], output: Any, *, is_json: bool) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in _RESULT_FIELDS}
    fields["usage"] = usage_json(result.usage)
    fields["citations"] = citations_json(result.citations)
    try:
        fields["output"] = output if is_json else as_json(output)
    except UsageError as error:
        fields.update(status="failed", output=None, error=str(error), error_kind="output")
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
    if type(value) is str:  # `getsizeof` takes several times as long
        return value.__sizeof__()
    if isinstance(value, dict):
        return 200 + sum(50 + weight(key) + weight(member) for key, member in value.items())
    if isinstance(value, list):
        return 100 + sum(map(weight, value))
    return max(sys.getsizeof(value), 50)
