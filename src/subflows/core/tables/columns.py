"""The columns that an item's result adds to its row."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Container, Mapping
from typing import Any

from subflows.core.results import Result
from subflows.core.values import plain


def result_columns(result: Result[Any], taken: Container[Any] = ()) -> dict[str, Any]:
    """The output's fields as plain values, then `error` and `cost`. An output that has no fields is `output`.

    None of them gets a name in `taken`, the input's columns. A field then has `output_` before its name, as has one
    that is called `error` or `cost`, and those two have `map_`. The cost is `None` where a model's price is unknown.
    """
    error, cost = own_columns(taken)
    fields = {} if result.output is None else fields_of(result.output, "output")
    columns: dict[str, Any] = {}
    for field, value in fields.items():
        name = field
        while name in taken or name in ("error", "cost", error, cost) or (name != field and name in fields):
            name = f"output_{name}"
        columns[name] = value
    columns[error] = result.error
    columns[cost] = result.usage.cost if result.usage.cost_known else None
    return columns


def own_columns(taken: Container[Any] = ()) -> tuple[str, str]:
    """What `error` and `cost` are called beside these columns."""
    error, cost = "error", "cost"
    while error in taken:
        error = f"map_{error}"
    while cost in taken:
        cost = f"map_{cost}"
    return error, cost


def fields_of(value: Any, otherwise: str) -> dict[str, Any]:
    """Those of a mapping, a model, a dataclass or a named tuple. Anything else is one field, with this name."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    value = _unpacked(value)
    if isinstance(value, dict):
        return {str(name): member for name, member in value.items()}
    return {otherwise: value}


def _unpacked(value: Any) -> Any:
    """Models and dataclasses as dicts, at any depth. Dates and decimals stay, since a table has types for them."""
    if hasattr(type(value), "model_dump"):
        value = value.model_dump(by_alias=False, warnings=False)
    elif dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return _unpacked(value.value)
    if isinstance(value, Mapping):
        return {name: _unpacked(member) for name, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_unpacked(member) for member in value]
    return plain(value)
