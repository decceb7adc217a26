"""Stored runs as the JSON that the API serves. Each is a function of a snapshot, and blocks."""

from __future__ import annotations

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.journal import JobRow
from subflows.core.limits import given
from subflows.core.results import usage_json
from subflows.store.rows import ENDED, StoredEvent, StoredGraph
from subflows.store.snapshots import RunSnapshot
from subflows.store.store import Store
from subflows.web import drawings
from subflows.web.outline import STATUSES, folding, matching, outline, status_of

Json = dict[str, Any]

_PREVIEW = 300
_RUNS_AT_ONCE = 500


class NotFound(UsageError):
    pass


def listing(store: Store, owner: str | None, status: str | None, name: str, before: str | None, limit: int) -> Json:
    found: list[RunSnapshot] = []
    step = _RUNS_AT_ONCE if name else limit + 1
    while len(found) <= limit:
        page = store.runs(owner, status, step, before)
        found += [run for run in page if name.casefold() in f"{run.summary.name}\0{run.id}".casefold()]
        if len(page) < step:
            break
        before = page[-1].id
    return {
        "runs": list(map(summary, found[:limit])),
        "next": found[limit - 1].id if len(found) > limit else None,
        "now": time.time(),
    }


def summary(run: RunSnapshot) -> Json:
    stored = run.summary
    return {
        "id": run.id,
        "name": stored.name,
        "status": run.status,
        "live": run.live,
        "attempt": run.attempt,
        "started_at": stored.started_at,
        "ended_at": stored.ended_at,
        "error": stored.error,
        "error_kind": stored.error_kind,
        "usage": usage_json(stored.usage),
        "jobs": {"all": stored.jobs} | {status: stored.endings.get(status, 0) for status in ENDED},
        "events": stored.events,
        "questions": list(map(dataclasses.asdict, run.questions.values())),
    }


def details(run: RunSnapshot) -> Json:
    definition = run.definition
    counts = Counter(dict.fromkeys(("all", "agents", *STATUSES), 0))
    for kind, status, count in run.job_counts():
        counts["all"] += count
        counts[status_of(run, kind, status)] += count
        if kind == "agent":
            counts["agents"] += count
    first = run.jobs_at([0]) if run.attempt > 1 else {}
    return summary(run) | {
        "jobs": dict(counts),
        "kind": definition.workflow.kind,
        "model": definition.model.name,
        "limits": given(definition.limits),
        "resumable": not run.live and run.status != "completed" and not definition.needs_code,
        "artifacts": list(run.artifacts.values()),
        "resumed_at": first[0].created_at if first else None,
        "updated_at": run.updated_at,
        "now": time.time(),
    }


def values(run: RunSnapshot) -> Json:
    return {"input": json.loads(run.definition.input), "result": run.result}


def workflow(run: RunSnapshot) -> Json:
    stored = run.definition.workflow
    if isinstance(stored, StoredGraph):
        return drawings.graph(run, stored.document, run.find_events(drawings.EVENTS), outline(run))
    return {"kind": stored.kind, **dataclasses.asdict(stored)}


def jobs(run: RunSnapshot, offset: int, limit: int, status: str | None, path: str, folded: Collection[int]) -> Json:
    if status or path or run.has_subflows():
        lines, part = outline(run), path.casefold()
        if status or path:
            lines = matching(lines, lambda line: status in (None, line.status) and part in line.path.casefold())
        if folded:
            lines = folding(lines, folded)
        total = len(lines)
        depths = {line.position: line.depth for line in lines[offset : offset + limit]}
    else:
        total = run.next_position()
        depths = dict.fromkeys(range(total)[offset : offset + limit], 0)
    found = run.jobs_at(list(depths))
    page = [brief(run, found[at]) | {"depth": depth} for at, depth in depths.items() if at in found]
    return {"total": total, "offset": offset, "jobs": page}


def job(run: RunSnapshot, index: int) -> Json:
    row = run.jobs_at([index], conversations=True).get(index)
    if row is None:
        raise NotFound(f"{run.id} has no job {index}. Jobs are numbered from 0, in start order.")
    return in_full(run, row, [event for event in run.find_events(["job.retrying"]) if event.path == row.path])


def events(run: RunSnapshot, after: int, types: Sequence[str], limit: int | None = None) -> Json:
    """`next` is how far it has looked."""
    found = run.find_events(types, after, limit)
    reached = found[-1].number if found else after
    if len(found) != limit:
        reached = max(reached, run.summary.events)
    return {"events": list(map(dataclasses.asdict, found)), "next": reached}


def artifact(run: RunSnapshot, store: Store, sha256: str) -> bytes:
    is_its_own = any(reference["sha256"] == sha256 for reference in run.artifacts.values())
    content = store.blob(run.owner, sha256) if is_its_own else None
    if content is None:
        raise NotFound(f"{run.id} has no such artifact. Give the sha256 of one of its references.")
    return content


def brief(run: RunSnapshot, row: JobRow) -> Json:
    view, status = run.view_of(row), status_of(run, row.kind, row.status)
    return {
        "index": row.position,
        "name": row.name,
        "path": row.path,
        "kind": row.kind,
        "status": status,
        "reused": row.reused,
        "retrying": status in ("queued", "running") and row.retrying,
        "reason": row.reason,
        "cuts": list(row.cuts),
        "error": view.error and view.error[:_PREVIEW],
        "error_kind": view.error_kind,
        "usage": usage_json(row.usage),
        "created_at": row.created_at,
        "started_at": row.started_at,
        "ended_at": row.ended_at,
    }


def in_full(run: RunSnapshot, row: JobRow, retries: Sequence[StoredEvent]) -> Json:
    return brief(run, row) | {
        "error": run.view_of(row).error,
        "system": row.system,
        "model": row.model,
        "reasoning": row.reasoning,
        "runner": row.is_runner,
        "messages": list(map(_message, row.messages or ())),
        "retries": [{"time": event.time, **event.data} for event in retries],
        "output": row.output,
        "question": row.question,
        "schema": row.schema,
        "deadline": row.deadline,
    }


def _message(message: Json) -> Json:
    """Without the fields that providers add, such as signatures, and with attachments only named."""
    kept: Json = {name: message[name] for name in ("role", "content", "tool_calls", "tool_call_id") if name in message}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = "\n".join(part.get("text") or f"[{part.get('type')}]" for part in parts)
    return kept


def encode(value: Any) -> str:
    """JSON that a browser takes: ASCII, so that half a surrogate pair survives, and with NaN as text."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return encode(json.loads(json.dumps(value), parse_constant=str))
