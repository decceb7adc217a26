"""Whether an output is the same answer as another output, or as a table's cell."""

from __future__ import annotations

import datetime
import json
import math
import unicodedata
from decimal import Decimal, InvalidOperation
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.values import as_json

_TRUTHS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_MOST_WORDS = 8
"""Of a text that two models can be expected to write alike, such as a label, a name or an address."""


def data_of(value: Any) -> Any:
    """As JSON has it: an enum is its value, a date its text, and a model a dict. Sets have one order."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and value.tzinfo is None:
        return value.date().isoformat()  # a workbook has no other kind of date
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, set | frozenset):
        return sorted(map(data_of, value), key=as_json)
    if isinstance(value, dict):
        return {str(name): data_of(member) for name, member in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        return list(map(data_of, value))
    try:
        return data_of(value._asdict()) if isinstance(value, tuple) else json.loads(as_json(value))  # type: ignore[attr-defined]
    except ValueError as error:
        raise UsageError(f"the workflow's output can't be compared ({error}). Have it return plain data.") from None


def is_same(one: Any, other: Any) -> bool:
    """Of two values from `data_of`. Letter case and spacing don't count, nor how a number or a truth is written."""
    if isinstance(other, str) and not isinstance(one, str):
        one, other = other, one
    if isinstance(one, str):
        return _says(one, other)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, float | int) and isinstance(other, float | int):
        return one == other or (float in (type(one), type(other)) and math.isclose(one, other, rel_tol=1e-12))
    return bool(one == other)


def _says(text: str, value: Any) -> bool:
    words = folded(text)
    if isinstance(value, str):
        return words == folded(value) or _is_same_number(words, folded(value))
    if value is None:
        return not words
    if isinstance(value, bool):
        return _TRUTHS.get(words) is value
    if isinstance(value, int | float):
        number = _number(words)
        return number is not None and is_same(float(number) if isinstance(value, float) else number, value)
    try:
        return is_same(json.loads(text), value)
    except ValueError:
        listed = [part for part in text.replace(";", ",").split(",") if part.strip()]
        return isinstance(value, list) and is_same(listed, value)


def _is_same_number(one: str, other: str) -> bool:
    """`12.5` is `12.50`, but the code `007` is not `7`."""
    if any(text[:1] == "0" and text[1:2].isdigit() for text in (one, other)):
        return False
    return _number(one) is not None and _number(one) == _number(other)


def _number(text: str) -> Decimal | None:
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fits_cell(output: Any, column: str, cell: Any) -> bool:
    """A structured output is compared by its field of the column's name, or by its only field."""
    answer, expected = data_of(output), data_of(cell)
    if isinstance(answer, dict):
        namesakes = [name for name in answer if _as_name(name) == _as_name(column)]
        if namesakes:
            answer = answer[namesakes[0]]
        elif isinstance(expected, dict) or str(expected).lstrip().startswith("{"):
            pass  # the cell has the whole of it
        elif len(answer) == 1:
            (answer,) = answer.values()
        else:
            raise UsageError(
                f"the workflow's output has the fields {', '.join(map(repr, answer))}, and none is named after the "
                f"column {column!r}. Rename one of the two, or have the workflow return only the answer."
            )
    return is_same(answer, expected)


def _as_name(text: str) -> str:
    return "".join(filter(str.isalnum, folded(text)))


def has_prose(data: Any) -> bool:
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        return any(map(has_prose, data))
    return isinstance(data, str) and len(data.split()) > _MOST_WORDS
