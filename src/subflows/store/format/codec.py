"""The way between typed rows and the store's columns and JSON keys. A job's `Details` declare their own keys.

This reads what every release has written. So a key keeps its name, and a new one is optional.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import operator
import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from subflows.core.bills import NO_SAVINGS, Forecast, Savings
from subflows.core.counts import Counts, Errors, ItemCount, MapCount
from subflows.core.details import BatchIntent, Details, Stored
from subflows.core.kinds import KINDS, JobKind
from subflows.core.limits import from_given, given
from subflows.core.rows import JobRow
from subflows.core.usage import NO_USAGE, Tally, UnpricedUsage, Usage
from subflows.store.database import chunks
from subflows.store.format.texts import MARK, TextReader, damaged, unzipped
from subflows.store.overviews import Overview
from subflows.store.rows import (
    Definition,
    Lease,
    Raised,
    RunSummary,
    StoredEvent,
    StoredFunction,
    StoredGraph,
    StoredModel,
    StoredScript,
    StoredWorkflow,
)

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def dumps(value: Any) -> str:
    """JSON that any database takes, also for text with half a surrogate pair in it, as odd file names have."""
    text = _encode(value)
    return text if text.isascii() else _SURROGATE.sub(_escaped, text)


def loads(text: str, texts: TextReader | None = None, row_text: str | None = None) -> Any:
    """With `texts`, the strings that were shortened are whole again."""

    def restored(value: dict[str, Any]) -> Any:
        if MARK not in value or texts is None:
            return value
        return texts.joined(value[MARK]) if value[MARK] else row_text

    try:
        if texts is not None and "\\u0000" in text:
            return json.loads(text, object_hook=restored)
        return json.loads(text)
    except (TypeError, ValueError):
        raise damaged("a row is not JSON") from None


def key(name: str) -> str:
    """A name as a column that is searched. PostgreSQL indexes no more than 2,700 bytes."""
    text = name if name.isprintable() else _UNSTORABLE.sub(_escaped, name)
    return text if len(text) <= 500 else f"{text[:400]}#{hashlib.sha256(text.encode()).hexdigest()}"


def may_be_changed(stored: str) -> bool:
    """Whether `key` may have made this of another name."""
    return len(stored) > 400 or "\\u" in stored


def _escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _usage_numbers(usage: Usage) -> tuple[float, ...]:
    """Three numbers, or all six. A seventh says that the cost is not known."""
    totals = (usage.input_tokens, usage.output_tokens, usage.cost)
    parts = (usage.cache_read_tokens, usage.cache_write_tokens, usage.reasoning_tokens)
    if not usage.cost_known:
        return *totals, *parts, 0
    return totals + parts if any(parts) else totals


def _usage_from(numbers: Sequence[Any]) -> Usage:
    return UnpricedUsage(*numbers[:6]) if len(numbers) > 6 else Usage(*numbers)


# A run's summary


def pack_summary(summary: RunSummary) -> str:
    usage, raised = summary.usage, summary.raised
    fields: dict[str, Any] = {
        "name": summary.name,
        "tool_call_id": summary.tool_call_id,
        "started_at": summary.started_at,
        "usage": _usage_numbers(usage),
        "events": summary.events,
        "jobs": {"all": summary.jobs, **summary.endings},
    }
    if summary.first_serial:
        fields["first"] = summary.first_serial
    if summary.savings != NO_SAVINGS:
        fields["saved"] = astuple(summary.savings)
    if summary.forecast is not None:
        fields["forecast"] = astuple(summary.forecast)
    if summary.limited_by is not None:
        fields["limited_by"] = summary.limited_by
    if summary.last_rank:
        fields["rank"] = summary.last_rank
    if summary.charged is not None:
        fields["charged"] = summary.charged
    if summary.ended_at is not None:
        fields.update(error=summary.error, error_kind=summary.error_kind, ended_at=summary.ended_at)
        fields["raised"] = None if raised is None else [raised.kind, *raised.arguments]
    if summary.lease is not None:
        fields["cluster"] = _lease_fields(summary.lease)
    if summary.poll_seconds is not None:
        fields["poll"] = summary.poll_seconds
    if summary.batches:
        fields["batches"] = (summary.batched_requests, [intent.as_json() for intent in summary.batches])
    if summary.reuse is not None:
        fields["reuse"] = summary.reuse
    if summary.completed_in:
        fields["completed_in"] = summary.completed_in
    if summary.is_open or summary.tries or summary.most_completed:
        fields["tries"] = (summary.is_open, summary.tries, summary.most_completed)
    if summary.notifier is not None:
        fields["notifier"] = summary.notifier
    fields["overview"] = _overview_fields(summary.overview)
    return dumps(fields)


def unpack_summary(text: str) -> RunSummary:
    fields = loads(text)
    endings = fields["jobs"]
    jobs = endings.pop("all")
    charged, raised, lease = fields.get("charged"), fields.get("raised"), fields.get("cluster")
    is_open, tries, most_completed = fields.get("tries", (False, 0, 0))
    batched_requests, batches = fields.get("batches", (0, ()))
    return RunSummary(
        fields["name"],
        fields["tool_call_id"],
        fields["started_at"],
        usage=_usage_from(fields["usage"]),
        charged=charged and tuple(charged),
        events=fields["events"],
        jobs=jobs,
        endings=endings,
        ended_at=fields.get("ended_at"),
        error=fields.get("error"),
        error_kind=fields.get("error_kind"),
        raised=raised and Raised(raised[0], tuple(raised[1:])),
        lease=lease and _lease_from(lease),
        first_serial=fields.get("first", 0),
        last_rank=fields.get("rank", 0),
        reuse=fields.get("reuse"),
        completed_in=fields.get("completed_in", 0),
        savings=Savings(*fields.get("saved", ())),
        forecast=Forecast(*fields["forecast"]) if "forecast" in fields else None,
        limited_by=fields.get("limited_by"),
        poll_seconds=fields.get("poll"),
        batches=tuple(BatchIntent(*intent) for intent in batches),
        batched_requests=batched_requests,
        is_open=is_open,
        tries=tries,
        most_completed=most_completed,
        notifier=fields.get("notifier"),
        overview=_overview_from(fields["overview"], jobs, endings),
    )


def _overview_fields(overview: Overview) -> list[Any]:
    counts = (+overview.agents, overview.running, overview.waits, overview.reused, overview.run_again)
    models = {name: _usage_numbers(spent.total()) for name, spent in overview.models.items()}
    told = overview.counts
    totals = [+told.jobs, told.reused, _item_numbers(told.items), told.reused_in_items, told.errors.commonest()]
    return [counts, list(map(_map_fields, told.maps)), overview.spans, models, totals]


_item_numbers = operator.attrgetter("total", "started", "completed", "failed", "cancelled", "failed_jobs")


def _map_fields(counted: MapCount) -> list[Any]:
    total, *items = _item_numbers(counted.items)
    place = [counted.path, total, counted.began_at, counted.first, counted.end]
    spent = _usage_numbers(counted.spent.total())
    return [*place, *items, counted.ended_at, spent, counted.is_subflow, counted.errors.commonest()]


def _map_from(fields: list[Any]) -> MapCount:
    path, total, began_at, first, end, *items, ended_at, spent = fields[:12]
    counted = ItemCount(total, *items)
    if len(fields) == 12:  # it was stored when the jobs in failed items were counted too
        counted.failed_jobs = max(counted.failed_jobs - counted.failed, 0)
    is_subflow, errors = fields[12:] or (False, {})
    tally = Tally(_usage_from(spent))
    return MapCount(path, counted, began_at, first, end, is_subflow, ended_at, tally, Errors(errors))


def _overview_from(fields: list[Any], jobs: int, endings: dict[str, int]) -> Overview:
    (agents, *counts), maps, spans, models = fields[:4]
    overview = Overview(Counter(agents), *counts)
    overview.spans = spans
    overview.models = {name: Tally(_usage_from(spent)) for name, spent in models.items()}
    if len(fields) > 4:
        others, reused, items, reused_in_items, errors = fields[4]
        overview.counts = Counts(Counter(others), reused, ItemCount(*items), reused_in_items, errors=Errors(errors))
    else:  # it was stored when every job was counted
        every_job = Counter({**endings, "running": overview.running, "waiting": overview.waits})
        every_job["queued"] = jobs - every_job.total()
        overview.counts = Counts(+every_job, overview.reused)
    overview.counts.maps = list(map(_map_from, maps))
    return overview


def _lease_fields(lease: Lease) -> dict[str, Any]:
    fields: dict[str, Any] = {"queue": lease.queue, "ticket": lease.ticket, "sent": lease.sent, "rerun": lease.rerun}
    if lease.turn is not None:
        fields.update(turn=lease.turn, since=lease.since)
    return fields


def _lease_from(fields: dict[str, Any]) -> Lease:
    turn = fields.get("turn")
    return Lease(
        fields["queue"],
        fields["ticket"],
        rerun=tuple(fields["rerun"]),
        sent=fields["sent"],
        turn=turn and tuple(turn),
        since=fields.get("since"),
    )


# A run's definition


def pack_definition(definition: Definition) -> str:
    fields: dict[str, Any] = {
        "workflow": _workflow_fields(definition.workflow),
        "input": definition.input,
        "limits": given(definition.limits),
        "own_limits": given(definition.own_limits),
        "model": definition.model.name,
        "own_server": definition.model.own_server,
    }
    if definition.untrusted:
        fields["untrusted"] = True
    if definition.budgets:
        fields["budgets"] = definition.budgets
    if definition.overrides:
        fields["overrides"] = definition.overrides
    if definition.model.config is not None:
        fields["recipe"] = definition.model.config
    if definition.model.refusal is not None:
        fields["no_recipe"] = definition.model.refusal
    return json.dumps(fields)


def unpack_definition(text: str) -> Definition:
    fields = loads(text)
    return Definition(
        _workflow_from(fields["workflow"]),
        fields["input"],
        limits=from_given(fields["limits"]),
        own_limits=from_given(fields.get("own_limits", fields["limits"])),
        model=_model_from(fields),
        untrusted="untrusted" in fields,
        budgets=tuple(fields.get("budgets", ())),
        overrides=fields.get("overrides", {}),
    )


def _workflow_fields(workflow: StoredWorkflow) -> dict[str, Any]:
    if isinstance(workflow, StoredScript):
        return {"kind": "script", "source": workflow.source, "name": workflow.name}
    if isinstance(workflow, StoredGraph):
        return {"kind": "graph", "definition": workflow.document, "name": workflow.name, "saved": workflow.saved}
    return {"kind": "python", "name": workflow.name, "saved": workflow.saved}


def _workflow_from(fields: dict[str, Any]) -> StoredWorkflow:
    if fields["kind"] == "script":
        return StoredScript(fields["name"], fields["source"])
    if fields["kind"] == "graph":
        return StoredGraph(fields["name"], fields["definition"], fields["saved"])
    return StoredFunction(fields["name"], fields["saved"])


def _model_from(fields: dict[str, Any]) -> StoredModel:
    return StoredModel(
        fields.get("model"), fields.get("own_server", False), fields.get("recipe"), fields.get("no_recipe")
    )


# Events


FlatEvent = tuple[str, str | None, float, dict[str, Any]]
"""Type, path, time and data."""

_EVENTS_IN_A_ROW = 500

# zlib's dictionary, so that a few events compress as well as many. It is part of the format: never change it.
_EVENT_WORDS = (
    b'"run.started","run.ended","job.retrying","tool.started","tool.ended","tool":"call_id":"arguments":"message":'
    b'"job.queued","job.started","job.ended",{"kind":"workflow"},{"kind":"agent"},{"kind":"agent","status":"completed",'
    b'"error":null,"error_kind":null,"usage":{"input_tokens":0,"output_tokens":0,"cost":0.0},"reused":true},'
)


class EventRow(NamedTuple):
    upto: int
    """The number of its last event."""
    types: str
    content: bytes


def pack_events(upto: int, events: Sequence[FlatEvent]) -> list[EventRow]:
    """Events are stored field by field, and their times as doubles with like bytes together, to compress well."""
    rows, number = [], upto - len(events)
    for some in chunks(events, _EVENTS_IN_A_ROW):
        types, paths, times, data = zip(*some, strict=True)
        doubles = struct.pack(f">{len(times)}d", *times)
        content = b"".join([dumps([types, paths, data]).encode(), b"\n", *(doubles[at::8] for at in range(8))])
        number += len(some)
        rows.append(EventRow(number, f",{','.join(sorted(set(types)))},", content))
    return rows


def compressed(events: EventRow) -> bytes:
    compressor = zlib.compressobj(3, zdict=_EVENT_WORDS)
    return compressor.compress(events.content) + compressor.flush()


def unpack_events(upto: int, content: bytes) -> list[StoredEvent]:
    """`upto` is the number of the last one."""
    text, _, planes = unzipped(content, _EVENT_WORDS).partition(b"\n")
    types, paths, data = loads(text.decode())
    count, doubles = len(types), bytearray(len(planes))
    for at in range(8):
        doubles[at::8] = planes[at * count : (at + 1) * count]
    numbers = range(upto - count + 1, upto + 1)
    return list(map(StoredEvent, numbers, types, paths, struct.unpack(f">{count}d", doubles), data))


def events_pattern(type: str) -> str:
    """A LIKE pattern for the column `types`, that fits each row with an event of this type and maybe others."""
    return f"%,{type},%"


# Jobs

Shorten = Callable[[str], Any]
"""Gives what stands for a text that is kept once for the whole store."""

ORIGIN_PATTERNS = {"reused": '%"reused":true%', "again": '%,"reason":"%'}
"""LIKE patterns for the column `data`. Inside a text each quote has a backslash, so no text fits them."""


def pack_reference(row: JobRow) -> str | None:
    """The `data` of a served job: for a subflow, the microseconds to its start and its end, and what it carries."""
    if not KINDS[row.kind].has_jobs:
        return None
    times = [None if at is None else round((at - row.created_at) * 1e6) for at in (row.started_at, row.ended_at)]
    return dumps(times if row.usage == NO_USAGE else [*times, _usage_numbers(row.usage)])


def apply_reference(row: JobRow, created: float, data: str | None) -> None:
    """Turn the row that a job was served from into that job's own."""
    started, ended, *usage = loads(data) if data else (0, 0)
    row.created_at = created
    row.started_at, row.ended_at = (None if at is None else created + at / 1e6 for at in (started, ended))
    row.usage = _usage_from(usage[0]) if usage else NO_USAGE
    row.reused = not KINDS[row.kind].has_jobs
    row.reason = row.error = row.error_kind = None
    if row.status != "completed":
        row.output = None


def job_fields(row: JobRow, shorten: Shorten) -> dict[str, Any]:
    """The JSON of the `data` column. A field that has its default is left out."""
    fields: dict[str, Any] = {"name": row.name, "times": (row.created_at, row.started_at, row.ended_at)}
    usage = row.usage
    if row.status == "completed":
        fields["output"] = row.output and shorten(row.output)
    if row.error_kind is not None:
        fields["error"], fields["error_kind"] = row.error, row.error_kind
    if usage.input_tokens or usage.output_tokens or usage.cost:
        fields["usage"] = _usage_numbers(usage)
    if row.rank:
        fields["rank"] = row.rank
    if row.reused:
        fields["reused"] = True
    if row.reason:
        fields["reason"] = row.reason
    if row.artifacts:
        fields["artifacts"] = row.artifacts
    _layout_of(row.kind).write(row.details, row.output, fields, shorten)
    return fields


def job_from(
    fields: dict[str, Any], path: str, fingerprint: str, attempt: int, position: int, kind: JobKind, status: str
) -> JobRow:
    get = fields.get
    created_at, started_at, ended_at = fields["times"]
    return JobRow(
        get("path", path), fingerprint, attempt, position, kind, status, fields["name"],
        created_at, started_at, ended_at, _layout_of(kind).read(fields),
        usage=_usage_from(get("usage", ())),
        output=get("output"),
        error=get("error"),
        error_kind=get("error_kind"),
        rank=get("rank", 0),
        reused="reused" in fields,
        reason=get("reason"),
        artifacts=tuple(get("artifacts", ())),
    )  # fmt: skip


class _Layout:
    """Writes and reads one type of `Details`, as its fields declare."""

    def __init__(self, details: type[Any]) -> None:
        self._details = details
        declared = [(each, each.metadata[Stored]) for each in dataclasses.fields(details) if Stored in each.metadata]
        self._by_key: dict[str, list[tuple[str, Stored]]] = {}
        for each, how in declared:
            self._by_key.setdefault(how.key, []).append((each.name, how))
        self._like_output = [each.name for each, how in declared if how.like_output]
        self._fields = [(each.name, _left_out(each.default, how), how) for each, how in declared]

    def write(self, details: Details, output: str | None, fields: dict[str, Any], shorten: Shorten) -> None:
        for name, left_out, how in self._fields:
            value = getattr(details, name)
            if value is left_out or value == left_out or (how.like_output and value == output):
                continue
            members = self._by_key[how.key]
            if len(members) == 1:
                fields[how.key] = _written(value, how, shorten)
            elif value and how.key not in fields:
                fields[how.key] = [_written(getattr(details, name), how, shorten) for name, how in members]

    def read(self, fields: dict[str, Any]) -> Details:
        details: Details = self._details()
        for name in self._like_output:
            setattr(details, name, fields.get("output"))
        for stored_key in fields.keys() & self._by_key.keys():
            members, stored = self._by_key[stored_key], fields[stored_key]
            values = [stored] if len(members) == 1 else stored
            for (name, how), value in zip(members, values, strict=False):
                setattr(details, name, value if how.read is None else how.read(value))
        return details


def _left_out(default: Any, how: Stored) -> Any:
    """The value that is never written, or else one that no field has."""
    return dataclasses.MISSING if how.always or how.like_output else default


@functools.cache
def _layout_of(kind: JobKind) -> _Layout:
    return _Layout(KINDS[kind].details)


def _written(value: Any, how: Stored, shorten: Shorten) -> Any:
    if how.write is not None:
        value = how.write(value)
    if not how.shared or not value:
        return value
    if isinstance(value, str):
        return shorten(value)
    return [part and shorten(part) for part in value]
