"""Runs and jobs as the store holds them, and their way to and from columns."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from subflows.core.errors import StoreError, UsageError
from subflows.core.journal import JobRow
from subflows.core.results import Usage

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
    """A job's columns. Raises `ValueError` with the reason, for a row that can't be stored."""
    path, fields = key(row.path), _fields_of(row)
    if path != row.path:
        fields["path"] = row.path
    try:
        data = dumps(fields)
        messages = None if row.messages is None else dumps(row.messages)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if len(data) + len(messages or "") > MAX_VALUE:
        raise ValueError(f"it is over {MAX_VALUE:,} characters; keep so much data in a file")
    return number, path, row.fingerprint, row.attempt, row.position, row.kind, row.status, data, messages


def _fields_of(row: JobRow) -> dict[str, Any]:
    """The JSON of the `data` column. A field that has its default is left out."""
    fields: dict[str, Any] = {"name": row.name, "times": (row.created_at, row.started_at, row.ended_at)}
    usage = row.usage
    if row.status == "completed":
        fields["output"] = row.output
    if row.error_kind is not None:
        fields["error"], fields["error_kind"] = row.error, row.error_kind
    if usage.input_tokens or usage.output_tokens or usage.cost:
        fields["usage"] = (usage.input_tokens, usage.output_tokens, usage.cost)
    if row.rank:
        fields["rank"] = row.rank
    if row.reused:
        fields["reused"] = True
    if row.reason:
        fields["reason"] = row.reason
    if row.kind == "agent":
        if row.system or row.model or row.reasoning:
            fields["settings"] = (row.system, row.model, row.reasoning)
        if row.private_model is not None:
            fields["private_model"] = row.private_model
        if row.is_runner:
            fields["runner"] = True
        if row.retrying:
            fields["retrying"] = True
    elif row.kind == "ask":
        fields["question"], fields["schema"] = row.question, row.schema
        if row.untrusted_schema:
            fields["untrusted"] = True
    elif row.kind == "sleep":
        fields["deadline"] = row.deadline
    elif row.returns_text:
        fields["text"] = True
    elif row.charged is not None:
        fields["charged"] = row.charged
    return fields


def unpack(columns: tuple[Any, ...]) -> JobRow:
    path, fingerprint, attempt, position, kind, status, data, messages = columns
    fields = loads(data)
    get = fields.get
    created_at, started_at, ended_at = fields["times"]
    system, model, reasoning = get("settings", (None, None, None))
    charged = get("charged")
    return JobRow(
        get("path", path), fingerprint, attempt, position, kind, status, fields["name"],
        created_at, started_at, ended_at,
        usage=Usage(*get("usage", ())),
        output=get("output"),
        error=get("error"),
        error_kind=get("error_kind"),
        rank=get("rank", 0),
        reused="reused" in fields,
        reason=get("reason"),
        messages=messages and loads(messages),
        system=system,
        model=model,
        reasoning=reasoning,
        private_model=get("private_model"),
        is_runner="runner" in fields,
        retrying="retrying" in fields,
        charged=charged and tuple(charged),
        returns_text="text" in fields,
        question=get("question"),
        schema=get("schema"),
        untrusted_schema="untrusted" in fields,
        deadline=get("deadline"),
    )  # fmt: skip
