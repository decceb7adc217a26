"""Stored runs as the JSON that the API serves. Each is a function of a snapshot, and blocks."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from subflows.core.details import AgentDetails, BatchClaim, CallDetails, FlowDetails, QuestionDetails, TimerDetails
from subflows.core.errors import UsageError
from subflows.core.kinds import KINDS
from subflows.core.limits import given
from subflows.core.rows import JobRow
from subflows.core.usage import usage_json
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED, StoredEvent, StoredGraph, id_of
from subflows.store.store import Store
from subflows.web import drawings
from subflows.web.outline import STATES, STATUSES, folding, matching, outline, state_of, status_of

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
    run, stored = run.with_earlier_jobs(), run.summary
    endings = {"all": stored.jobs} | {status: stored.endings.get(status, 0) for status in ENDED}
    if run.has_earlier_jobs:
        states = Counter(line.state for line in outline(run))
        endings = {"all": states.total()} | {status: states[status] for status in ENDED}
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
        "jobs": endings,
        "progress": endings,
        "events": stored.events,
        # An answer may arrive between the two reads, and no question is both.
        "questions": [
            dataclasses.asdict(each) for name, each in run.questions.items() if name not in run.untaken_answers
        ],
        "answered": [
            {"name": path, "text": QuestionDetails.of(row).question, "json": answer.json, "reason": answer.reason}
            for path, (row, answer) in run.untaken_answers.items()
        ],
        "waits_for_batch": stored.poll_seconds is not None and run.status not in ENDED,
    }


def _job_counts(run: RunSnapshot) -> list[tuple[str, str, int]]:
    """By kind and stored status. From an overview, `agent` stands for every kind but questions and timers."""
    stored, overview = run.summary, run.overview
    if run.has_earlier_jobs:
        latest = {heading.path: heading for heading in run.headings()}.values()
        return [(*group, count) for group, count in Counter((each.kind, each.status) for each in latest).items()]
    if overview is None:
        return list(run.job_counts())
    queued = max(stored.jobs - sum(stored.endings.values()) - overview.running - overview.waits, 0)
    unsettled = [
        ("agent", "queued", queued),
        ("agent", "running", overview.running),
        ("ask", "running", overview.waits),
    ]
    return [*unsettled, *(("agent", status, count) for status, count in stored.endings.items())]


def _counts(run: RunSnapshot) -> tuple[Json, Json]:
    """By status, and by the page's states."""
    statuses, states = dict.fromkeys(("all", "agents", *STATUSES), 0), dict.fromkeys(STATES, 0)
    for kind, status, count in _job_counts(run):
        statuses["all"] += count
        statuses["agents"] += count if kind == "agent" else 0
        statuses[status_of(run, kind, status)] += count
        states[state_of(run, kind, status)] += count
    states["answered"] = min(len(run.untaken_answers), states["waiting"])
    states["waiting"] -= states["answered"]
    if run.overview is not None:
        statuses["agents"] = run.overview.agents
        states.update(reused=run.overview.reused, again=run.overview.run_again)
    elif not run.has_earlier_jobs:
        states.update({origin: len(run.find_positions(0, None, origin=origin)) for origin in ("reused", "again")})
    return statuses, states


def _batches(run: RunSnapshot) -> list[Json]:
    """Those that the run's first waiting agents are in."""
    if run.summary.poll_seconds is None or run.status in ENDED:
        return []
    rows = run.jobs_at(run.find_positions(0, None, ["running"], limit=500)).values()
    claims = filter(None, (AgentDetails.of(row).claim for row in rows))
    return list({claim.intent.token: _batch(claim) for claim in claims}.values())


def _batch(claim: BatchClaim) -> Json:
    intent = claim.intent
    return {"id": intent.id, "model": intent.model, "requests": intent.size, "submitted_at": intent.at}


def details(run: RunSnapshot) -> Json:
    definition, shown = run.definition, run.with_earlier_jobs()
    counts, states = _counts(shown)
    first = run.jobs_at([0]) if run.attempt > 1 and not shown.has_earlier_jobs else {}
    refused = {row.path: why for row in run.question_rows() if (why := QuestionDetails.of(row).refused)}
    line = re.match(r"(?:\w+: )?line (\d+)", run.summary.error or "")
    return summary(run) | {
        "jobs": counts,
        "states": states,
        "has_earlier_jobs": shown.has_earlier_jobs,
        "refused": {path: {"json": given, "why": why} for path, (given, why) in refused.items()},
        "cancelling": run.is_being_cancelled(),
        "error_line": line and int(line[1]),
        "savings": dataclasses.asdict(run.savings),
        "forecast": run.forecast and dataclasses.asdict(run.forecast),
        "batches": _batches(run),
        "reuses": None if run.lineage.parent is None else id_of(run.lineage.parent),
        "kind": definition.workflow.kind,
        "model": definition.model.name,
        "limits": given(definition.limits),
        "resumable": run.is_resumable and not definition.needs_code,
        "artifacts": list(run.artifacts.values()),
        "resumed_at": first[0].created_at if first else None,
        "updated_at": run.updated_at,
        "now": time.time(),
    }


def values(run: RunSnapshot) -> Json:
    return {"input": json.loads(run.definition.input), "result": run.result}


def value_texts(run: RunSnapshot) -> Json:
    """The same as JSON text, since a browser would reorder keys and drop a `.0`."""
    return {"input": run.definition.input, "result": json.dumps(run.result, ensure_ascii=False)}


def workflow(run: RunSnapshot) -> Json:
    stored = run.definition.workflow
    if isinstance(stored, StoredGraph):
        lines = [] if run.has_earlier_jobs else outline(run)
        return drawings.graph(run, stored.document, run.find_events(drawings.EVENTS), lines)
    return {"kind": stored.kind, **dataclasses.asdict(stored)}


def jobs(run: RunSnapshot, offset: int, limit: int, status: str | None, path: str, folded: Collection[int]) -> Json:
    if status or path or run.has_earlier_jobs or run.has_subflows():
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
    state = state_of(run, row.kind, row.status, row.path)
    return {
        "index": row.position,
        "name": row.name,
        "path": row.path,
        "kind": row.kind,
        "status": status,
        "state": state,
        "in_batch": state in ("running", "waiting") and AgentDetails.of(row).claim is not None,
        "reused": row.reused,
        "retrying": status in ("queued", "running") and AgentDetails.of(row).retrying,
        "reason": row.reason,
        "cuts": list(row.details.cuts),
        "error": view.error and view.error[:_PREVIEW],
        "error_kind": view.error_kind,
        "usage": usage_json(row.usage),
        "created_at": row.created_at,
        "started_at": row.started_at,
        "ended_at": row.ended_at,
    }


def in_full(run: RunSnapshot, row: JobRow, retries: Sequence[StoredEvent]) -> Json:
    """Of the retries at its path, those from before it was made are an earlier attempt's."""
    is_open, answered = row.status not in ENDED, run.untaken_answers.get(row.path) if row.kind == "ask" else None
    agent, call, tree = AgentDetails.of(row), CallDetails.of(row), FlowDetails.of(row).tree
    return brief(run, row) | {
        "answer": answered and answered[1].json,
        "arguments": call.arguments,
        "traceback": call.traceback,
        "diff": tree and tree.diff,
        "batch": _batch(agent.claim) if agent.claim is not None and is_open else None,
        "draft": run.draft_of(row.path) if KINDS[row.kind].calls_model and is_open and run.live else {},
        "takes_messages": KINDS[row.kind].calls_model and agent.takes_messages and is_open and run.status not in ENDED,
        "error": run.view_of(row).error,
        "system": agent.system,
        "model": agent.model,
        "reasoning": agent.reasoning,
        "runner": agent.is_runner,
        "messages": list(map(_message, agent.messages or ())),
        "retries": [{"time": event.time, **event.data} for event in retries if event.time >= row.created_at],
        "output": row.output,
        "question": QuestionDetails.of(row).question,
        "schema": QuestionDetails.of(row).schema,
        "deadline": TimerDetails.of(row).deadline,
    }


def _message(message: Json) -> Json:
    """Without the fields that providers add, such as signatures, and with attachments only named."""
    kept: Json = {name: message[name] for name in ("role", "content", "tool_calls", "tool_call_id") if name in message}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = "\n".join(part.get("text") or f"[{part.get('type')}]" for part in parts)
    if "attachments" in message:
        kept["attachments"] = [{"name": each["name"], "size": each["size"]} for each in message["attachments"]]
    return kept


def encode(value: Any) -> str:
    """JSON that a browser takes: ASCII, so that half a surrogate pair survives, and with NaN as text."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return encode(json.loads(json.dumps(value), parse_constant=str))
