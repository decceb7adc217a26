"""A script's reads of its session's records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from subflows.core.records import JobRecord, WorkflowRecord, WorkflowRecords
from subflows.core.usage import Usage
from subflows.scripts.values import as_json, citations_json, usage_json

_MISSING = object()


def read(records: WorkflowRecords, steps: list[Any], step: str | int) -> tuple[str, Any]:
    """What is one `step` further than `steps`. A view goes as the step that leads to it again."""
    value = _follow(records, [*steps, step])
    if value is _MISSING:
        return "missing", None
    if isinstance(value, WorkflowRecord | JobRecord):
        return "record", value.path if isinstance(value, JobRecord) else value.id
    if isinstance(value, Usage):
        return "usage", usage_json(value)
    if step == "citations" and isinstance(value, tuple):
        return "citations", citations_json(value)
    if step in ("jobs", "agents"):
        return "records", step
    return "json", as_json(value)


def keys(records: WorkflowRecords, steps: list[Any]) -> list[str]:
    value = _follow(records, steps)
    return list(value) if isinstance(value, Mapping) else []


def _follow(value: Any, steps: list[Any]) -> Any:
    """Only by the keys of the mappings of records, and the public properties of records."""
    for index, step in enumerate(steps):
        if index % 2 == 0 and isinstance(value, Mapping) and type(step) in (str, int):
            value = value.get(step, _MISSING)
        elif isinstance(value, WorkflowRecord | JobRecord) and type(step) is str and not step.startswith("_"):
            last = index == len(steps) - 1
            public = isinstance(getattr(type(value), step, None), property)
            value = getattr(value, step) if public and (last or step in ("jobs", "agents")) else _MISSING
        else:
            return _MISSING
    return value
