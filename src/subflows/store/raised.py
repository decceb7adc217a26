"""The exception that ended a run, as far as another process can have it. No class is ever found by a stored name."""

from __future__ import annotations

from typing import Any

from subflows.core.errors import GraphError, JobError, LimitError, ScriptError, StoreError, SubflowsError, UsageError

_OURS: dict[str, type[SubflowsError]] = {
    kind.__name__: kind for kind in (GraphError, JobError, LimitError, StoreError, UsageError)
}


def pack_raised(error: BaseException | None) -> list[Any] | None:
    if isinstance(error, ScriptError):
        return ["ScriptError", error.message, error.line, error.column, error.hint]
    return next(([name] for name, kind in _OURS.items() if isinstance(error, kind)), None)


def unpack_raised(summary: dict[str, Any]) -> SubflowsError:
    name, *fields = summary.get("raised") or [None]
    return ScriptError(*fields) if name == "ScriptError" else _OURS.get(name, SubflowsError)(summary.get("error"))
