"""Runs and jobs as the store holds them, and their way to and from columns."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from subflows.core.errors import StoreError, UsageError
from subflows.core.journal import JobRow

MAX_VALUE = 200_000_000
"""Characters in one job's output or conversation. Both must fit a row, which databases cap at a gigabyte."""

ENDED = ("completed", "failed", "cancelled")

_ID = re.compile(r"workflow-([1-9][0-9]{0,17})")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class RunRow:
    number: int
    status: str
    """`interrupted` if it is stored as live and its driver is dead."""
    attempt: int
    live: bool
    """It has a living driver, or a cluster that will give it one."""
    data: dict[str, Any]
    driven: bool = True


@dataclass(slots=True)
class Batch:
    """What one drive of a run has to write, as columns."""

    number: int
    attempt: int
    status: str
    summary: str
    release: bool
    result: str | None = None
    jobs: list[tuple[Any, ...]] = field(default_factory=list)
    events: tuple[int, str] | None = None
    races: list[tuple[Any, ...]] = field(default_factory=list)
    artifacts: list[tuple[dict[str, Any], bytes]] = field(default_factory=list)
    unanswered: list[tuple[Any, ...]] = field(default_factory=list)


def id_of(number: int) -> str:
    return f"workflow-{number}"


def number_of(id: object) -> int:
    if isinstance(id, str) and (found := _ID.fullmatch(id)):
        return int(found[1])
    raise unknown_run(id)


def unknown_run(id: object) -> UsageError:
    return UsageError(f"unknown run {id!r}. Ids look like 'workflow-1'; list the stored runs to see this owner's.")


def dumps(value: Any) -> str:
    """JSON that any database takes, also for text with half a surrogate pair in it, as odd file names have."""
    text = _encode(value)
    return text if text.isascii() else _SURROGATE.sub(_escaped, text)


def loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError):
        raise StoreError("the store is damaged: a row is not JSON. Restore a backup, or name another file.") from None


def key(name: str) -> str:
    """A name as a column that is searched. PostgreSQL indexes no more than 2,700 bytes."""
    text = name if name.isprintable() else _UNSTORABLE.sub(_escaped, name)
    return text if len(text) <= 500 else f"{text[:400]}#{hashlib.sha256(text.encode()).hexdigest()}"


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def pack(number: int, row: JobRow) -> tuple[Any, ...]:
    """Raises `ValueError` with the reason, for a row that can't be stored."""
    if (path := key(row.path)) != row.path:
        row.data["path"] = row.path
    try:
        data, messages = dumps(row.data), None if row.messages is None else dumps(row.messages)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if len(data) + len(messages or "") > MAX_VALUE:
        raise ValueError(f"it is over {MAX_VALUE:,} characters; keep so much data in a file")
    return number, path, row.request, row.attempt, row.position, row.kind, row.status, data, messages


def unpack(columns: tuple[Any, ...]) -> JobRow:
    path, request, attempt, position, kind, status, text, messages = columns
    data = loads(text)
    return JobRow(data.get("path", path), request, attempt, position, kind, status, data, messages and loads(messages))
